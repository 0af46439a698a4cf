"""The layers of a traced model: those that a spec has marked, and those that its uses show."""

import collections
import dataclasses
import itertools
import math
import posixpath
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from jaxnet_init.base.types import Shape
from jaxnet_init.core import marks
from jaxnet_init.core.param import WEIGHT_ROLES
from jaxnet_init.core.paths import join
from jaxnet_init.graph.constants import is_root
from jaxnet_init.graph.jaxprs import Call, Op, Var, every_op, sites_of
from jaxnet_init.graph.model import Origin
from jaxnet_init.graph.moves import MOVES, makers, result
from jaxnet_init.graph.products import Use
from jaxnet_init.graph.table import layer_like
from jaxnet_init.graph.uses import Uses
from jaxnet_init.graph.views import View, as_output, leaf_axes
from jaxnet_init.layers.activation import ACTIVATIONS, Activation
from jaxnet_init.layers.normalization import Norm

_USUAL_LEAVES = ("kernel", "weight", "w", "embedding", "embeddings", "bias", "offset", "scale")
_PRIMITIVE_ACTIVATIONS = {"tanh": "tanh", "logistic": "sigmoid"}
_AFTER_A_SUM = (*MOVES, "add", "div", "max", "mul", "select_n", "sub")

# For each stacked axis that a layer's parameters are indexed along: its place, and the index.
type Picks = tuple[tuple[int, int], ...]


class Tap(NamedTuple):
    """Where one call of a layer gives its output: in `var`, once `step` has run.

    Attributes:
        features: the axes that hold the layer's own units.
        batch_axis: of the others, the one that is the input's first axis, or else the first.
    """

    step: Call
    var: Var
    features: Shape
    batch_axis: int | None
    mask: Var | None

    @property
    def loops(self) -> list[Op]:
        """The scans around it, outermost first."""
        return self.step.scans

    @property
    def units(self) -> int:
        return math.prod(self.var.shape[axis] for axis in self.features if axis >= 0)


@dataclasses.dataclass(eq=False)
class FoundLayer:
    """A layer, with a tap for each time that the model calls it.

    Attributes:
        activation: the name of its function, `"custom"` for a user's own, or None.
        paths: those of its parameters and statistics.
        stacks: the scans around it whose steps are layers of their own.
        picks: which slice it is, if the model takes it from a stack by an index.
        shapes: those of all the arrays that it gives.
    """

    path: str
    kind: type
    activation: str | None
    paths: list[str]
    taps: list[Tap]
    stacks: tuple[Op, ...] = ()
    picks: Picks = ()
    shapes: tuple[Shape, ...] = ()

    @property
    def part(self) -> Shape:
        return slice_at((), self.picks)


def slice_at(steps: Shape, picks: Picks) -> Shape:
    """A layer's place in its stacks, at these steps of the scans among them."""
    index = list(steps)
    for place, picked in picks:
        index.insert(place, picked)
    return tuple(index)


def mask_shape(mask: Shape, shape: Shape, features: Shape) -> Shape | None:
    """The shape in which a mask broadcasts against an output, or None if it does not fit."""
    others = [axis for axis in range(len(shape)) if axis not in features]
    for sizes in (mask, (math.prod(mask),)):  # batch and time may have been folded into one
        if tuple(shape[axis] for axis in others[: len(sizes)]) == sizes:
            return tuple(n if a in others[: len(sizes)] else 1 for a, n in enumerate(shape))
    return None


def features_of(view: View) -> Shape:
    """The axes of an output that come from the layer's parameters."""
    return tuple(index for index, axis in enumerate(view.axes) if leaf_axes(axis))


def stacks_around(step: Call, uses: Uses) -> tuple[Op, ...]:
    """The scans around it whose steps have parameters of their own, or none at all."""

    def has_parameters(variables: Iterable[Var]) -> bool:
        return any(uses.model.origin(var) == Origin.PARAMETERS for var in variables)

    return tuple(
        scan
        for scan in step.scans
        if scan in uses.stepping
        or has_parameters(scan.inputs[sum(scan.scan_layout()) :])
        or not has_parameters(scan.inputs)
    )


def find_layers(uses: Uses) -> list[FoundLayer]:
    """Each layer, in the order of first calls."""
    finder, ops = _Finder(uses), list(every_op(uses.model.graph))
    ends = sites_of(ops)
    calls = [*finder.declared(ops), *finder.inferred(ops)]
    layers: dict[object, FoundLayer] = {}
    for call in sorted(
        calls, key=lambda call: (ends[call.taps[0].step], -len(call.taps[0].step.calls))
    ):
        layer = layers.setdefault((call.path, call.kind, call.stacks, call.picks), call)
        layer.paths = list(dict.fromkeys(layer.paths + call.paths))
        if call.taps[0] not in layer.taps:
            layer.taps += call.taps
    return list(layers.values())


class _Finder:
    def __init__(self, uses: Uses) -> None:
        self._uses, self._model, self._users = uses, uses.model, uses.follower.users
        self._biases = {use.layer: use for use in uses if use.role == "bias"}
        self._in_loop = collections.defaultdict[Op, list[str]](list)
        for use in uses:
            if use.cell:
                self._in_loop[use.cell.shared_over[-1]].append(use.path)
        self._unnamed_norms = itertools.count()

    def declared(self, ops: list[Op]) -> Iterator[FoundLayer]:
        """A spec's own layers. In a larger model, its parameters tell where the spec lies."""
        found, paths, known = [], [], self._model.indices
        for note, group in itertools.groupby(ops, lambda op: op.note):
            members = list(group)
            if not isinstance(note, marks.Output) or members[0].is_in_layer:
                paths += [u.path for op in members for u in self._at(op) if op.is_in_layer]
                continue
            own = [join(note.path, leaf) for leaf in note.leaves]
            prefixes = (p.removesuffix(o) for p in paths for o in own if f"/{p}".endswith(f"/{o}"))
            found.append((note, members, paths, next(prefixes, None)))
            paths = []
        prefix = next((each for *_, each in found if each is not None), "")
        for note, members, paths, own_prefix in found:
            prefix = prefix if own_prefix is None else own_prefix
            path = (prefix + note.path).rstrip("/")
            paths = [at for leaf in note.leaves if (at := join(path, leaf)) in known] + paths
            op = next((op for op in members if op.inputs[0].is_inexact), members[0])
            last = len(op.inputs[0].shape) - 1
            for layer in self._layer(path, note.kind, paths, op, op.inputs[0], (last,)):
                layer.activation, layer.shapes = (
                    note.activation,
                    tuple(m.inputs[0].shape for m in members),
                )
                yield layer

    def inferred(self, ops: list[Op]) -> Iterator[FoundLayer]:
        """The layers outside any spec's own."""
        for op in ops:
            own = [use for use in self._at(op) if use.role in WEIGHT_ROLES and use.result]
            if not (own or is_root(op)) or op not in self._uses.follower.live or op.is_in_layer:
                continue
            if not own:
                yield from self._norm(op)
            elif not own[0].cell:
                yield from self._weighted(own)
            elif own[0].cell is own[0]:
                yield from self._recurrent(own[0])

    def _at(self, op: Op) -> list[Use]:
        return self._uses.by_op.get(op, [])

    def _weighted(self, fused: list[Use]) -> Iterator[FoundLayer]:
        use, paths = fused[0], [use.path for use in fused]
        op, var, view = use.op, use.op.outputs[0], use.result
        if (bias := self._biases.get(use)) and self._covers(bias, use):
            stop = next(stop for term, stop in self._uses.additions[bias.op] if term is use)
            op, var, view = bias.op, bias.op.outputs[0], as_output(stop)
            paths += [each.path for each in self._at(op)]
        elif use.scaled and (scaled := use.scaled.op.inputs[use.scaled.position]).source:
            op, var, view = scaled.source, scaled, use.scaled.view
        assert view is not None
        path, kind = _layer_path(use.path), type(layer_like(use, self._uses))
        for layer in self._layer(path, kind, paths, op, var, features_of(view), self._picks(use)):
            yield layer
            yield from self._activation(layer, op, var, view)

    def _picks(self, use: Use) -> Picks:
        shape, spans = self._model.var(use.path).shape, use.view.spans
        axes = enumerate(use.stack_axes)
        return tuple((at, int(spans[axis][0] * shape[axis])) for at, axis in axes if axis in spans)

    def _covers(self, bias: Use, use: Use) -> bool:
        """Whether a bias is added to all of a layer's outputs."""
        is_whole = bias.view.spans.keys() <= bias.view.picked.keys()
        return is_whole and math.prod(bias.op.outputs[0].shape) >= math.prod(
            use.op.outputs[0].shape
        )

    def _recurrent(self, cell: Use) -> Iterator[FoundLayer]:
        loop = cell.shared_over[-1]
        paths = self._in_loop[loop]
        path = posixpath.commonpath([path.rpartition("/")[0] for path in paths]) or cell.path
        var = self._main_output(loop)
        is_stacked = loop.outputs.index(var) >= len(loop.carries()) and len(var.shape) > 2
        features = (0, len(var.shape) - 1)[not is_stacked :]  # time comes before the batch
        kind = type(layer_like(cell, self._uses))
        return self._layer(path, kind, paths, loop, var, features, self._picks(cell))

    def _norm(self, root: Op) -> Iterator[FoundLayer]:
        last, own = self._after_root(root) if self._is_of_variance(root) else (None, [])
        if last is None:
            return
        path = _layer_path(own[0].path) if own else f"norm_{next(self._unnamed_norms)}"
        var, views = last.outputs[0], (as_output(use.stop) for use in own if use.op is last)
        plain = View.of(var.shape[-1:]).placed(var.shape, range(len(var.shape))[-1:])
        view, picks = next(views, plain), self._picks(own[0]) if own else ()
        paths = [use.path for use in own]
        for layer in self._layer(path, Norm, paths, last, var, features_of(view), picks):
            yield layer
            yield from self._activation(layer, last, var, view)

    def _is_of_variance(self, root: Op) -> bool:
        if self._model.origin(root.inputs[0]) == Origin.DATA:
            return any(op.name == "reduce_sum" for op in makers(root.inputs[0], _AFTER_A_SUM))
        return any(self._uses.role(use.path) == "statistic" for use in self._at(root))

    def _after_root(self, root: Op) -> tuple[Op | None, list[Use]]:
        """Where a root has met the signal, a scale and a bias; and the uses of those two."""
        var, last, own = root.outputs[0], None, list[Use]()
        while users := self._users[var]:
            op, position = users[0]
            is_inverse = not last and op.name == "integer_pow" and op.params["y"] == -1
            if (
                (last and len(users) > 1)
                or op.bodies
                or not (is_inverse or op.name in _AFTER_A_SUM)
            ):
                break
            var = result(op, position)
            if op.name in MOVES:
                continue
            meets = self._model.origin(*op.inputs[:position], *op.inputs[position + 1 :])
            if meets == Origin.DATA and (last or op.name not in ("mul", "div")):
                break
            if last and (meets == Origin.CONSTANT or last.name == "add"):
                break
            own += [use for use in self._at(op) if self._uses.role(use.path) != "statistic"]
            last = op if last or meets == Origin.DATA else None
        return last, own

    def _activation(
        self, layer: FoundLayer, after: Op, var: Var, view: View
    ) -> Iterator[FoundLayer]:
        """An activation of `jax.nn` that alone takes a layer's output, unless it makes a gate."""
        stops = self._uses.next_uses(var, view)
        steps = {_named(stop.op) if stop.view.inside == view.inside else None for stop in stops}
        if len(steps) != 1 or (step := steps.pop()) is None or layer.taps[0].var is not var:
            return
        name, output = _PRIMITIVE_ACTIVATIONS.get(step.name) or step.params["name"], step.outputs[0]
        if name in ("sigmoid", "softplus"):
            later = (stop.op for stop in self._uses.next_uses(output, View.of(output.shape)))
            if not any(
                op.name == "return" or any(u.role == "weight" for u in self._at(op)) for op in later
            ):
                return
        path, features = join(layer.path, name), features_of(stops[0].view)
        for each in self._layer(path, Activation, [], step, output, features, layer.picks):
            each.activation = name
            yield each

    def _layer(
        self,
        path: str,
        kind: type,
        paths: list[str],
        step: Call,
        var: Var,
        features: Shape,
        picks: Picks = (),
    ) -> Iterator[FoundLayer]:
        """One call of a layer. Where it cannot be measured, the output around it stands in."""
        mask = self._model.masks.get(var.source or step if step.name != "mark" else step)
        if around := step.closed_by:
            if var not in around.outputs:
                if not (paths and any(each.is_inexact for each in around.outputs)):
                    return
                var = self._main_output(around)
                features, mask = (len(var.shape) - 1,), None
            step = around
        if mask and mask_shape(mask.shape, var.shape, features) is None:
            mask = None
        others = [axis for axis in range(len(var.shape)) if axis not in features]
        batch = self._model.batch_axes.get(var)
        tap = Tap(
            step, var, features, batch if batch in others else min(others, default=None), mask
        )
        stacks = stacks_around(step, self._uses)
        yield FoundLayer(path, kind, None, paths, [tap], stacks, picks, (var.shape,))

    def _main_output(self, step: Call) -> Var:
        def rank(var: Var) -> tuple[bool, bool, int]:
            return var.is_inexact, bool(self._users[var]), math.prod(var.shape)

        return max(step.outputs, key=rank)


def _layer_path(path: str) -> str:
    layer, _, leaf = path.rpartition("/")
    return layer if leaf in _USUAL_LEAVES else path


def _named(op: Op) -> Call | None:
    """The activation of `jax.nn` that an operation is, or is part of."""
    calls = (call for call in op.calls if call.params.get("name") in ACTIVATIONS)
    call = next((call for call in calls if len(call.outputs) == 1), None)
    return call or (op if op.name in _PRIMITIVE_ACTIVATIONS else None)
