"""What is known of each row of a report before any number is."""

import dataclasses
import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxnet_init.core.outline import Outline, Table
from jaxnet_init.core.param import WEIGHT_ROLES, Param
from jaxnet_init.core.paths import join
from jaxnet_init.layers.activation import Activation
from jaxnet_init.reports.probes import Log, Place, places

type Index = tuple[int, ...]


def label(path: str, index: Sequence[int], fallback: str = "") -> str:
    """A row's name: its path, and its place in any stacks."""
    return (path or fallback) + (str(list(index)) if index else "")


class Spot(NamedTuple):
    """A layer, before the repeats around it are unrolled.

    Attributes:
        shape: that of its output, with the batch first.
        paths: those of its parameters.
        stack: the length of each of `repeats`.
        branch: the branch that it lies in and the count of repeats outside that, or None.
    """

    path: str
    kind: type
    activation: str | None
    shape: tuple[int, ...]
    paths: tuple[str, ...]
    repeats: tuple[object, ...]
    stack: Index
    branch: tuple[str, int] | None


class LayerRow(NamedTuple):
    """A layer, or one slice of a repeated one.

    Attributes:
        activation: the name of its function, `"custom"` for a user's own, or None.
        branch: the branch that it lies in, and its slice, or None on the main path.
        params: the positions of its parameters among the rows for parameters.
        factors: those of them that are trained and are not biases.
    """

    path: str
    slice: Index
    kind: type
    activation: str | None
    size: int
    batch: int
    branch: tuple[str, Index] | None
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


def rows_of(outline: Outline, log: Log) -> Rows:
    """Lay out the layers that a traced call of a spec ran, and all the parameters."""
    by_path = {place.node.path: place for place in places(outline.root)}
    spots = [_spot(by_path[path], shapes) for path, shapes in log.shapes.items()]
    return lay_out(spots, outline.params, outline.root.table, is_spec=True)


def _spot(place: Place, shapes: list[tuple[int, ...]]) -> Spot:
    node = place.node
    function = node.spec.function if isinstance(node.spec, Activation) else None
    outside = sum(len(repeat.path) < len(place.branch or "") for repeat in place.repeats)
    return Spot(
        path=node.path,
        kind=type(node.spec),
        activation="custom" if callable(function) else function,
        shape=next(iter(shapes), ()),
        paths=tuple(join(node.path, inner) for inner in node.table),
        repeats=place.repeats,
        stack=place.stack,
        branch=None if place.branch is None else (place.branch, outside),
    )


def lay_out(spots: Sequence[Spot], params: Table, known: Table, *, is_spec: bool) -> Rows:
    """Unroll layers and parameters into slices. `known` also has statistics and tied Params."""
    stacks = {path: p.shape[: p.stacked] for path, p in params.items()}
    declared = [ParamRow(path, i) for path, stack in stacks.items() for i in np.ndindex(stack)]
    grouped = [(number, i) for number, spot in enumerate(spots) for i in np.ndindex(spot.stack)]
    in_turn = list(_in_turn(list(enumerate(spots)), ()))
    met: dict[ParamRow, int] = {}
    layers = []
    for number, index in in_turn:
        spot = spots[number]
        own = {
            met.setdefault(ParamRow(path, (index + rest)[: len(stack)]), len(met)): params[path]
            for path in spot.paths
            if (stack := stacks.get(path)) is not None
            for rest in np.ndindex(stack[len(index) :])
        }
        layers.append(_layer_row(spot, index, own, [known[p] for p in spot.paths if p in known]))
    ordered = tuple(dict.fromkeys([*met, *declared]))
    orders = _positions(in_turn, grouped), _positions(ordered, declared)
    return Rows(tuple(layers), ordered, *orders, is_spec)


def _layer_row(spot: Spot, index: Index, own: dict[int, Param], used: list[Param]) -> LayerRow:
    return LayerRow(
        path=spot.path,
        slice=index,
        kind=spot.kind,
        activation=spot.activation,
        size=math.prod(spot.shape),
        batch=spot.shape[0] if len(spot.shape) > 1 else 1,
        branch=spot.branch and (spot.branch[0], index[: spot.branch[1]]),
        params=tuple(own),
        factors=tuple(at for at, p in own.items() if p.role != "bias" and not p.frozen),
        has_weights=any(param.role in WEIGHT_ROLES for param in used),
        is_trained=any(param.role != "statistic" and not param.frozen for param in used),
    )


def _in_turn(numbered: Sequence[tuple[int, Spot]], index: Index) -> Iterator[tuple[int, Index]]:
    """Unroll the repeats: all the layers of one slice come before the next slice."""
    depth = len(index)

    def repeat(item: tuple[int, Spot]) -> int | None:
        return id(item[1].repeats[depth]) if len(item[1].repeats) > depth else None

    for key, group in itertools.groupby(numbered, repeat):
        members = list(group)
        if key is None:
            yield from ((number, index) for number, _ in members)
        else:
            for step in range(members[0][1].stack[depth]):
                yield from _in_turn(members, (*index, step))


def _positions(wanted: Sequence[Hashable], given: Sequence[Hashable]) -> Index:
    position = {row: number for number, row in enumerate(given)}
    return tuple(position[row] for row in wanted)
