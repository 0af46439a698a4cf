"""The layers of a function that is not a spec, found in its jaxpr."""

import collections
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxnet_init.core.outline import Table
from jaxnet_init.core.param import WEIGHT_ROLES
from jaxnet_init.layers.activation import ACTIVATIONS, Activation
from jaxnet_init.layers.normalization import Norm
from jaxnet_init.reports.rows import Spot
from jaxnet_init.tracing.graph import Graph, Op, Var, Walker, needed
from jaxnet_init.tracing.infer import layer_like, sites
from jaxnet_init.tracing.model import Model, Origin
from jaxnet_init.tracing.uses import Use, Uses, as_output
from jaxnet_init.tracing.views import View, leaf_axes

_USUAL_LEAVES = ("kernel", "weight", "w", "embedding", "embeddings", "bias", "offset")
_PRIMITIVE_ACTIVATIONS = {"tanh": "tanh", "logistic": "sigmoid"}


class Found(NamedTuple):
    """A layer, and the axis of its output that holds the batch."""

    spot: Spot
    batch_axis: int


class _Point(NamedTuple):
    """The operation that gives a layer's output, and the paths of the layer's parameters."""

    op: Op
    view: View
    path: str
    kind: type
    paths: tuple[str, ...] = ()
    activation: str | None = None

    @property
    def batch_axis(self) -> int:
        """The first that is not the parameters'. Under `vmap` it may lie anywhere."""
        return next((i for i, axis in enumerate(self.view.axes) if not leaf_axes(axis)), 0)


class KeepingDerivatives(Walker):
    """Inlined, a function would lose its own derivative, and an activation its name."""

    def keeps(self, eqn: Any) -> bool:
        return eqn.primitive.name in ("custom_jvp_call", "custom_vjp_call") or bool(_named(eqn))


def find_layers(model: Model, params: Any) -> tuple[dict[Op, Found], Table]:
    """Each layer, by the operation that gives its output, in order; and the parameters."""
    uses = Uses(model)
    table = _table(model, uses, params)
    given = [var for var in model.graph.inputs if model.origin(var) == Origin.DATA]
    layers, branch = {}, None
    for point, scans, is_main in _in_order(model, model.graph, _points(uses, table), given, ()):
        # All that lies between two layers of the main path counts as one branch.
        branch = None if is_main else branch or (point.path, 0)
        sizes, axis = point.op.outputs[0].shape, point.batch_axis
        shape = (*sizes[axis : axis + 1], *sizes[:axis], *sizes[axis + 1 :])
        stack = tuple(scan.params["length"] for scan in scans)
        spot = Spot(
            point.path, point.kind, point.activation, shape, point.paths, scans, stack, branch
        )
        layers[point.op] = Found(spot, axis)
    return layers, table


def _table(model: Model, uses: Uses, params: Any) -> Table:
    """The parameters. Only leading axes count as a stack, since rows index them in order."""
    table = {}
    for path, param, _, _ in sites(model, uses, params):
        is_leading = getattr(param, "stack_axes", ()) == tuple(range(param.stacked))
        if param.role != "statistic":
            table[path] = param if is_leading else param._unchecked(stacked=0)
    return table


def _points(uses: Uses, table: Table) -> dict[Op, list[_Point]]:
    """Each layer, followed by its activation if one takes its output directly."""
    biases = {use.layer: use for use in uses if use.role == "bias"}
    scales = {_layer_path(p, "scale"): p for p, param in table.items() if param.role == "scale"}
    layers: dict[Op, _Point] = {}
    for use in uses:
        if use.path not in table or use.shared_over or use.cell:
            continue
        if point := _weighted(use, biases.get(use), uses) or _norm(use, scales):
            fused = layers.setdefault(point.op, point)
            layers[point.op] = fused._replace(paths=tuple(dict.fromkeys(fused.paths + point.paths)))
    return {op: [point, *_activation_after(point, uses)] for op, point in layers.items()}


def _weighted(use: Use, bias: Use | None, uses: Uses) -> _Point | None:
    if use.role not in WEIGHT_ROLES or use.result is None:
        return None
    path, kind = _layer_path(use.path), type(layer_like(use, uses))
    if bias is None:
        return _Point(use.op, use.result, path, kind, (use.path,))
    stop = next(stop for term, stop in uses.additions[bias.op] if term is use)
    return _Point(bias.op, as_output(stop), path, kind, (use.path, bias.path))


def _norm(use: Use, scales: dict[str, str]) -> _Point | None:
    """A norm is known by a bias that lies beside a scale."""
    path = _layer_path(use.path)
    if use.role != "bias" or path not in scales or (use.layer and use.layer.role != "scale"):
        return None
    return _Point(use.op, as_output(use.stop), path, Norm, (scales[path], use.path))


def _layer_path(path: str, *more_leaves: str) -> str:
    layer, _, leaf = path.rpartition("/")
    return layer if leaf in _USUAL_LEAVES + more_leaves else path


def _activation_after(point: _Point, uses: Uses) -> list[_Point]:
    stops = uses.next_uses(point.op.outputs[0], point.view)
    if len(stops) != 1 or stops[0].view.inside != point.view.inside:
        return []
    op, _, view = stops[0]
    name = op.eqn and (_PRIMITIVE_ACTIVATIONS.get(op.name) or _named(op.eqn))
    path = f"{point.path}/{name}".removeprefix("/")
    return [_Point(op, view, path, Activation, (), name)] if name else []


def _named(eqn: Any) -> str | None:
    """The name of the activation of `jax.nn` that this calls."""
    if eqn.primitive.name == "custom_jvp_call" and len(inner := eqn.params["call_jaxpr"].eqns) == 1:
        return _named(inner[0])
    is_named = eqn.primitive.name == "jit" and eqn.params["name"] in ACTIVATIONS
    return eqn.params["name"] if is_named and len(eqn.outvars) == 1 else None


def _in_order(
    model: Model,
    graph: Graph,
    points: dict[Op, list[_Point]],
    starts: Sequence[Var],
    scans: tuple[Op, ...],
) -> Iterator[tuple[_Point, tuple[Op, ...], bool]]:
    """Each point, the scans around it, and whether the signal from `starts` has to cross it."""
    main = _unavoidable(graph, starts)
    for op in needed(graph.ops, graph.outputs):
        if op.name == "scan" and not op.params["reverse"]:
            carried = [v for v in op.carries() if op in main and model.origin(v) == Origin.DATA]
            yield from _in_order(model, op.bodies[0], points, carried, (*scans, op))
        yield from ((point, scans, point.op in main) for point in points.get(op, ()))


def _unavoidable(graph: Graph, starts: Sequence[Var]) -> set[Op]:
    """The operations on every way from `starts` to the first output that they reach.

    No way leads through bools, which hold a mask and not the signal.
    """

    def carriers(variables: Iterable[Var]) -> list[Var]:
        return [var for var in variables if getattr(var.aval, "dtype", None) != np.bool_]

    ways_in = collections.Counter(carriers(starts))
    for op in graph.ops:
        ways_in.update(dict.fromkeys(carriers(op.outputs), sum(ways_in[v] for v in op.inputs)))
    ends = [var for var in graph.outputs if ways_in[var]][:1]
    ways_out, found = collections.Counter(ends), set()
    for op in reversed(graph.ops):
        onward = sum(ways_out[var] for var in carriers(op.outputs))
        for var in op.inputs:
            ways_out[var] += onward
        if ends and onward * sum(ways_in[var] for var in op.inputs) == ways_in[ends[0]]:
            found.add(op)
    return found
