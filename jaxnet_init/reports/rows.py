"""What is known of each row of a report before any number is."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxnet_init.core.param import WEIGHT_ROLES, Param
from jaxnet_init.core.wiring import Signal, Wiring
from jaxnet_init.graph.jaxprs import Call, Var
from jaxnet_init.graph.layers import FoundLayer, slice_at
from jaxnet_init.reports.gauges import COLUMNS, Gauge

type Index = tuple[int, ...]


def label(path: str, index: Sequence[int], fallback: str = "") -> str:
    """A row's name: its path, and its place in any stacks."""
    return (path or fallback) + (str(list(index)) if index else "")


def numbered(labels: Sequence[str]) -> Iterator[str]:
    """With a number on each that comes again, as that of a layer that is called twice does."""
    counts = collections.Counter[str]()
    for label in labels:
        counts[label] += 1
        yield label + f"#{counts[label]}" * (counts[label] > 1)


class ParamFacts(NamedTuple):
    """What a report needs of a Param.

    Attributes:
        usual: the spread of a slice that keeps the size of a signal, or 0 if that is not known.
        unit_axes: a kernel's output axes, if they are known and its units all share their inputs.
        is_by_design: whether the model sets it for reasons of its own, as it does a rate.
    """

    role: str
    frozen: bool
    stack_axes: Index
    stack: Index
    usual: float
    unit_axes: Index
    is_by_design: bool

    @classmethod
    def of(cls, param: Param) -> ParamFacts:
        stack = tuple(param.shape[axis] for axis in param.stack_axes)
        usual, unit_axes = float(param.role != "weight"), tuple[int, ...]()
        if param.role == "weight" and (fan_in := param.fans()[0]):
            usual = fan_in**-0.5 / getattr(param, "factor", 1.0)
            if param.usage.has_axes and param._has_both_sides() and param.groups == 1:
                unit_axes = param._axis_order()[2]
        is_by_design = getattr(param, "is_by_design", False) and param.role == "bias"
        return cls(
            param.role, param.frozen, param.stack_axes, stack, usual, unit_axes, is_by_design
        )


class LayerRow(NamedTuple):
    """A layer, or one slice of a repeated one.

    Attributes:
        activation: the name of its function, `"custom"` for a user's own, or None.
        branch: the number of the branch that it lies in, and its slice, or None on the main path.
        is_last: whether no weight layer comes after it.
        params: the positions of its parameters among the rows for parameters.
        factors: those of them that are trained and are not biases.
        site: the place of its last operation among all of the model's.
    """

    path: str
    slice: Index
    kind: type
    activation: str | None
    size: int
    batch: int
    branch: tuple[int, Index] | None
    is_last: bool
    params: tuple[int, ...]
    factors: tuple[int, ...]
    has_weights: bool
    is_trained: bool
    units: int
    site: int

    @property
    def label(self) -> str:
        return label(self.path, self.slice, self.kind.__name__)


class ParamRow(NamedTuple):
    """A parameter, or one slice of a stacked one."""

    path: str
    slice: Index

    @property
    def label(self) -> str:
        return label(self.path, self.slice)


class GaugeRow(NamedTuple):
    """A gauge, or one slice of a repeated one.

    Attributes:
        after: how many rows of layers come before it.
    """

    path: str
    slice: Index
    paths: tuple[str, ...]
    size: int
    factor: float
    is_masked: bool
    after: int
    site: int

    @property
    def label(self) -> str:
        return label(self.path, self.slice)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Rows:
    """The rows of a report, in execution order.

    Attributes:
        orders: by table, each row's position when all slices of a path lie together.
        unused: the paths of the parameters that reach no output.
        unmeasured: those of the gauges that cannot be reached.
        one_class: the sites of softmaxes over one class. One in the loss has none.
        sources: by site, the user's line, if it is known.
    """

    layers: tuple[LayerRow, ...]
    params: tuple[ParamRow, ...]
    gauges: Mapping[str, tuple[GaugeRow, ...]]
    facts: Mapping[str, ParamFacts]
    orders: Mapping[str, Index]
    is_spec: bool = False
    unused: tuple[str, ...] = ()
    unmeasured: tuple[str, ...] = ()
    one_class: tuple[int | None, ...] = ()
    sources: Mapping[int, str | None] = dataclasses.field(default_factory=dict, compare=False)

    def __hash__(self) -> int:
        return hash((self.layers[:1], len(self.layers)))

    def of(self, table: str) -> Sequence[LayerRow | ParamRow | GaugeRow]:
        own: Mapping[str, Sequence[LayerRow | ParamRow]] = {
            "layers": self.layers,
            "params": self.params,
        }
        return own[table] if table in own else self.gauges[table]


def lay_out(
    parts: Sequence[FoundLayer | Gauge],
    sites: Mapping[Call, int],
    signals: Mapping[Var, Signal],
    wiring: Wiring,
    params: Mapping[str, ParamFacts],
) -> Rows:
    """Unroll layers and gauges, which come in order, and parameters into slices."""
    met: dict[ParamRow, int] = {}
    branches: dict[object, int] = {}
    layers, gauges = list[LayerRow](), {name: list[GaugeRow]() for name in COLUMNS}
    turns: dict[str, list[tuple[int, Index]]] = {name: [] for name in ("layers", *COLUMNS)}
    for number, step in _in_turn(list(enumerate(parts)), ()):
        if isinstance(layer := parts[number], Gauge):
            facts = (
                layer.paths,
                layer.size,
                layer.factor,
                layer.is_masked,
                len(layers),
                sites[layer.op],
            )
            gauges[layer.table].append(GaugeRow(layer.path, slice_at(step, layer.picks), *facts))
            turns[layer.table].append((number, step))
            continue
        index, tap, branch = slice_at(step, layer.picks), layer.taps[0], None
        own = {
            met.setdefault(ParamRow(path, (index + rest)[: len(param.stack)]), len(met)): param
            for path in layer.paths
            if (param := params.get(path))
            for rest in np.ndindex(param.stack[len(index) :])
        }
        if (signal := signals.get(tap.var)) not in wiring.main_path:
            term = signal and wiring.terms.get(signal)
            outside = len(term.total.loops) if term else 0
            branch = branches.setdefault(term, len(branches)), step[:outside]
        turns["layers"].append((number, step))
        layers.append(
            LayerRow(
                path=layer.path,
                slice=index,
                kind=layer.kind,
                activation=layer.activation,
                size=math.prod(tap.var.shape),
                batch=1 if tap.batch_axis is None else tap.var.shape[tap.batch_axis],
                branch=branch,
                is_last=signal not in wiring.before_weights
                and step == tuple(_steps(scan)[-1] for scan in layer.stacks),
                params=tuple(own),
                factors=tuple(at for at, p in own.items() if p.role != "bias" and not p.frozen),
                has_weights=any(param.role in WEIGHT_ROLES for param in own.values()),
                is_trained=not all(param.frozen for param in own.values()),
                units=tap.units,
                site=sites[tap.step],
            )
        )
    declared = [ParamRow(path, i) for path, p in params.items() for i in np.ndindex(p.stack)]
    ordered = tuple(dict.fromkeys([*met, *declared]))
    orders = {name: _positions(turn, sorted(turn)) for name, turn in turns.items()}
    orders["params"] = _positions(ordered, declared)
    return Rows(
        tuple(layers), ordered, {n: tuple(rows) for n, rows in gauges.items()}, params, orders
    )


def _in_turn(
    numbered: Sequence[tuple[int, FoundLayer | Gauge]], index: Index
) -> Iterator[tuple[int, Index]]:
    """Unroll the stacks: all the layers of one slice come before the next slice."""
    depth = len(index)
    for scans, group in itertools.groupby(numbered, lambda item: item[1].stacks[depth : depth + 1]):
        members = list(group)
        if not scans:
            yield from ((number, index) for number, _ in members)
            continue
        for step in _steps(scans[0]):
            yield from _in_turn(members, (*index, step))


def _steps(scan: Call) -> range:
    return range(scan.params["length"])[:: -1 if scan.params["reverse"] else 1]


def _positions(wanted: Sequence[Hashable], given: Sequence[Hashable]) -> Index:
    position = {row: number for number, row in enumerate(given)}
    return tuple(position[row] for row in wanted)
