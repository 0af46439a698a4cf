"""What is known of each row of a report before any number is."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxnet_init.core.outline import Outline
from jaxnet_init.core.param import WEIGHT_ROLES, Param
from jaxnet_init.core.paths import join
from jaxnet_init.layers.activation import Activation
from jaxnet_init.reports.probes import Log, Place, places

Index = tuple[int, ...]


def label(path: str, index: Sequence[int], fallback: str = "") -> str:
    """A row's name: its path, and its place in any stacks."""
    return (path or fallback) + (str(list(index)) if index else "")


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

    def __hash__(self) -> int:
        return hash((self.layers[:1], len(self.layers)))


def rows_of(outline: Outline, log: Log) -> Rows:
    """Lay out the layers that a traced call ran, and all the parameters."""
    by_path = {place.node.path: place for place in places(outline.root)}
    ran = [by_path[path] for path in log.shapes]
    stacks = {path: p.shape[: p.stacked] for path, p in outline.params.items()}
    declared = [ParamRow(path, i) for path, stack in stacks.items() for i in np.ndindex(stack)]
    grouped = [(place.node.path, index) for place in ran for index in np.ndindex(place.stack)]
    params: dict[ParamRow, int] = {}
    layers = []
    for place, index in _in_turn(ran, ()):
        paths = [join(place.node.path, inner) for inner in place.node.table]
        own = {
            params.setdefault(ParamRow(path, index + rest), len(params)): outline.params[path]
            for path in paths
            if path in stacks
            for rest in np.ndindex(stacks[path][len(index) :])
        }
        used = [param for param in map(outline.root.table.get, paths) if param]
        layers.append(_layer_row(place, index, log, own, used))
    ordered = tuple(dict.fromkeys([*params, *declared]))
    return Rows(
        tuple(layers),
        ordered,
        _positions([(row.path, row.slice) for row in layers], grouped),
        _positions(ordered, declared),
    )


def _layer_row(
    place: Place, index: Index, log: Log, own: dict[int, Param], used: list[Param]
) -> LayerRow:
    """`own` are its parameters by row. `used` also has its statistics and what it borrows."""
    node = place.node
    shape = next(iter(log.shapes[node.path]), ())
    function = node.spec.function if isinstance(node.spec, Activation) else None
    outside = [repeat for repeat in place.repeats if len(repeat.path) < len(place.branch or "")]
    return LayerRow(
        path=node.path,
        slice=index,
        kind=type(node.spec),
        activation="custom" if callable(function) else function,
        size=math.prod(shape),
        batch=shape[0] if len(shape) > 1 else 1,
        branch=None if place.branch is None else (place.branch, index[: len(outside)]),
        params=tuple(own),
        factors=tuple(at for at, p in own.items() if p.role != "bias" and not p.frozen),
        has_weights=any(param.role in WEIGHT_ROLES for param in used),
        is_trained=any(param.role != "statistic" and not param.frozen for param in used),
    )


def _in_turn(ran: Sequence[Place], index: Index) -> Iterator[tuple[Place, Index]]:
    """Unroll the repeats: all the layers of one slice come before the next slice."""
    depth = len(index)

    def repeat(place: Place) -> int | None:
        return id(place.repeats[depth]) if len(place.repeats) > depth else None

    for key, group in itertools.groupby(ran, repeat):
        members = list(group)
        if key is None:
            yield from ((place, index) for place in members)
        else:
            for step in range(members[0].stack[depth]):
                yield from _in_turn(members, (*index, step))


def _positions(wanted: Sequence[tuple[str, Index]], given: Sequence[tuple[str, Index]]) -> Index:
    position = {row: number for number, row in enumerate(given)}
    return tuple(position[row] for row in wanted)
