"""What is known of each row of a report before any number is."""

import dataclasses
import itertools
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxnet_init.core.param import WEIGHT_ROLES, Param
from jaxnet_init.core.wiring import Signal, Wiring
from jaxnet_init.graph.jaxprs import Call
from jaxnet_init.graph.layers import FoundLayer

type Index = tuple[int, ...]


def label(path: str, index: Sequence[int], fallback: str = "") -> str:
    """A row's name: its path, and its place in any stacks."""
    return (path or fallback) + (str(list(index)) if index else "")


class ParamFacts(NamedTuple):
    """What a report needs of a Param."""

    role: str
    frozen: bool
    stack_axes: Index
    stack: Index

    @classmethod
    def of(cls, param: Param) -> ParamFacts:
        stack = tuple(param.shape[axis] for axis in param.stack_axes)
        return cls(param.role, param.frozen, param.stack_axes, stack)


class LayerRow(NamedTuple):
    """A layer, or one slice of a repeated one.

    Attributes:
        activation: the name of its function, `"custom"` for a user's own, or None.
        branch: the number of the branch that it lies in, and its slice, or None on the main path.
        is_last: whether no weight layer comes after it.
        params: the positions of its parameters among the rows for parameters.
        factors: those of them that are trained and are not biases.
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

    @property
    def label(self) -> str:
        return label(self.path, self.slice, self.kind.__name__)


class ParamRow(NamedTuple):
    """A parameter, or one slice of a stacked one."""

    path: str
    slice: Index


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Rows:
    """The rows of a report, in execution order.

    Attributes:
        layer_order, param_order: each row's position when all slices of a path lie together.
    """

    layers: tuple[LayerRow, ...]
    params: tuple[ParamRow, ...]
    layer_order: tuple[int, ...]
    param_order: tuple[int, ...]
    is_spec: bool

    def __hash__(self) -> int:
        return hash((self.layers[:1], len(self.layers)))


def lay_out(
    layers: Sequence[FoundLayer],
    signals: Sequence[Signal | None],
    wiring: Wiring,
    params: Mapping[str, ParamFacts],
    is_spec: bool,
) -> Rows:
    """Unroll layers, which come with the signals that they give, and parameters into slices."""
    declared = [ParamRow(path, i) for path, p in params.items() for i in np.ndindex(p.stack)]
    grouped = [(number, i) for number, layer in enumerate(layers) for i in np.ndindex(layer.stack)]
    in_turn = list(_in_turn(list(enumerate(layers)), ()))
    met: dict[ParamRow, int] = {}
    branches: dict[object, int] = {}
    rows = []
    for number, step in in_turn:
        layer, signal = layers[number], signals[number]
        index, tap, branch = (*step, *layer.part), layer.taps[0], None
        own = {
            met.setdefault(ParamRow(path, (index + rest)[: len(param.stack)]), len(met)): param
            for path in layer.paths
            if (param := params.get(path))
            for rest in np.ndindex(param.stack[len(index) :])
        }
        if signal not in wiring.main_path:
            term = signal and wiring.terms.get(signal)
            outside = len(term.total.loops) if term else 0
            branch = branches.setdefault(term, len(branches)), step[:outside]
        rows.append(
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
            )
        )
    ordered = tuple(dict.fromkeys([*met, *declared]))
    orders = _positions(in_turn, grouped), _positions(ordered, declared)
    return Rows(tuple(rows), ordered, *orders, is_spec)


def _in_turn(
    numbered: Sequence[tuple[int, FoundLayer]], index: Index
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
