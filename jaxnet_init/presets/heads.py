"""Which units of which kernels make up the heads of attention."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxnet_init.base.errors import listing
from jaxnet_init.core.node import Table
from jaxnet_init.core.param import Param
from jaxnet_init.core.paths import join
from jaxnet_init.graph.jaxprs import Op, Var, every_op
from jaxnet_init.graph.model import Origin
from jaxnet_init.graph.moves import Takers, made_from
from jaxnet_init.graph.products import Use
from jaxnet_init.graph.softmaxes import (
    ADJUSTMENTS,
    Attention,
    Softmax,
    attention_at,
    factors_back,
    find_softmaxes,
)
from jaxnet_init.graph.uses import Uses
from jaxnet_init.initializers.target import Target
from jaxnet_init.presets.units import (
    IN_PLACE,
    NO_UNIT,
    REARRANGING,
    summed_over,
    through_product,
    units_at,
)

HOW_TO_STATE = (
    "name the kernels of its queries, keys, values and output, as in "
    "mimetic(kernels=('q/kernel', 'k/kernel', 'v/kernel', 'o/kernel'), head_dim=64)"
)
_FOLLOWED = (*IN_PLACE, *REARRANGING)


class Heads(NamedTuple):
    """One attention layer. A unit is an index among a kernel's outputs, or the last one's inputs.

    Attributes:
        paths: those of the kernels that make the queries, keys and values, and of the output's.
        queries: their units as (heads of keys, queries that share those, size).
        keys: theirs as (heads of keys, size).
        values: theirs, in one row.
        outputs: the units that take each value, as (queries that share it, values).
    """

    paths: tuple[str, ...]
    queries: np.ndarray
    keys: np.ndarray
    values: np.ndarray
    outputs: np.ndarray

    @property
    def units(self) -> tuple[np.ndarray, ...]:
        return self.queries, self.keys, self.values, self.outputs


def sides(kernel: Target) -> tuple[int, int]:
    """A kernel's counts of inputs and of outputs."""
    window, inputs, parts, outputs = kernel.kernel()
    return math.prod(window) * inputs, parts * outputs


def in_order(paths: Sequence[str], head_dim: int, table: Table) -> Heads:
    """For kernels that hold one head after another, and any fused projections in turn."""
    query, key, value, out = paths
    widths = {path: sides(table[path])[1] for path in paths[:3]}
    wide = sides(table[out])[0]
    narrow = (sum(widths.values()) - wide) // 2
    units, taken = [], dict.fromkeys(widths, 0)
    for path, count in ((query, wide), (key, narrow), (value, narrow)):
        units.append(taken[path] + np.arange(count))
        taken[path] += count
    if taken != widths or narrow < 1 or narrow % head_dim or wide % narrow:
        raise ValueError(
            f"{listing(list(widths))} have {listing(list(widths.values()))} outputs and {out!r} "
            f"has {wide} inputs, which do not make heads of {head_dim}; check kernels and head_dim"
        )
    grouped = (narrow // head_dim, wide // narrow, head_dim)
    outputs = np.arange(wide).reshape(grouped).swapaxes(0, 1).reshape(-1, narrow)
    queries, keys, values = units
    return Heads(
        tuple(paths), queries.reshape(grouped), keys.reshape(-1, head_dim), values, outputs
    )


def in_function(uses: Uses, prefix: str, table: Table) -> Iterator[Heads]:
    """Those of an adopted model that lies at `prefix`, from where its operations send each unit."""
    takers = Takers(ops := list(every_op(uses.model.graph)))
    for softmax in find_softmaxes(ops, takers):
        if (attention := attention_at(softmax, takers, uses)) is not None:
            try:
                yield _Reader(uses, takers, prefix, table).heads(softmax, attention)
            except _LostTrack:
                paths = [join(prefix, path) for path in attention.paths]
                raise ValueError(
                    f"mimetic cannot follow the heads of the attention of {listing(paths)} from "
                    f"four kernels to its output; {HOW_TO_STATE}"
                ) from None


class _LostTrack(Exception):
    """The function does something with the heads that cannot be followed."""


def _only[Item](items: Sequence[Item]) -> Item:
    if len(items) != 1:
        raise _LostTrack
    return items[0]


def _rectangle(rows: Sequence[Sequence[object]]) -> np.ndarray:
    try:
        return np.array(rows, int)
    except ValueError:
        raise _LostTrack from None


class _Reader(NamedTuple):
    uses: Uses
    takers: Takers
    prefix: str
    table: Table

    def heads(self, softmax: Softmax, attention: Attention) -> Heads:
        before = factors_back(softmax.logits, lambda op: op.name in ADJUSTMENTS)
        scores = next(op for var in before if (op := var.source) and self._is_of_signals(op))
        left, right = (self._heads_at(scores, position) for position in (0, 1))
        # Where no keys are shared, the two sides are alike.
        (query, of_queries), (key, of_keys) = sorted(
            (left, right), key=lambda side: -len({*itertools.chain(*side[1])})
        )
        groups: dict[tuple[int, ...], dict[tuple[int, ...], None]] = {}
        for asking, asked in zip(of_queries, of_keys, strict=True):
            if asking and asked:  # neither is all padding
                groups.setdefault(_only(asked), {}).update(dict.fromkeys(asking))
        queries, keys = _rectangle([[*each] for each in groups.values()]), _rectangle([*groups])
        if not queries.shape[2:] == keys.shape[1:] == (attention.size,):
            raise _LostTrack
        value, out, values, outputs = self._values(attention.mix, attention.values)
        paths = tuple(join(self.prefix, use.path) for use in (query, key, value, out))
        return Heads(paths, queries, keys, values, outputs)

    def _is_of_signals(self, op: Op) -> bool:
        origins = {self.uses.model.origin(var) for var in op.inputs}
        return op.name == "dot_general" and origins == {Origin.DATA}

    def _heads_at(self, scores: Op, position: int) -> tuple[Use, list[list[tuple[int, ...]]]]:
        """One side's kernel, and for each of the product's batch the heads that it holds there."""
        use, units = self._projection(scores.inputs[position])
        return use, [_distinct_rows(rows) for rows in summed_over(scores, position, units)]

    def _values(self, mix: Op, position: int) -> tuple[Use, Use, np.ndarray, np.ndarray]:
        value, units = self._projection(mix.inputs[position])
        # What follows an addition may be the residual stream.
        later = self.takers.of(mix.outputs[0], {*_FOLLOWED} - {"add", "sub"})
        out = _only([use for op, _ in later for use in self._kernels_in(op)])
        mixed = {mix.outputs[0]: through_product(mix, position, _only(units))}
        at = out.stop.position
        arriving = _only(units_at(out.op.inputs[1 - at], mixed))
        carried = summed_over(out.op, 1 - at, [arriving]).max((0, 1))
        inputs = summed_over(out.op, at, [self._numbered(out, are_inputs=True)]).max((0, 1))
        values = np.unique(carried[carried != NO_UNIT])
        return value, out, values, _rectangle([inputs[carried == each] for each in values]).T

    def _projection(self, operand: Var) -> tuple[Use, list[np.ndarray]]:
        """The kernel that made an operand, and the operand's units."""
        sources = {var.source for var in made_from(operand, _FOLLOWED) if var.source}
        use = _only([use for op in sources for use in self._kernels_in(op)])
        made = through_product(use.op, use.stop.position, self._numbered(use, are_inputs=False))
        if not (units := units_at(operand, {use.op.outputs[0]: made})):
            raise _LostTrack
        return use, units

    def _kernels_in(self, op: Op) -> list[Use]:
        is_plain = op.name in ("dot_general", "conv_general_dilated")
        return [use for use in self.uses.by_op.get(op, ()) if use.role == "weight" and is_plain]

    def _numbered(self, use: Use, *, are_inputs: bool) -> np.ndarray:
        """The kernel as the product takes it, filled with the numbers of its inputs or outputs."""
        param = self.table[join(self.prefix, use.path)]
        if not param.usage.has_axes:
            raise _LostTrack
        window, inputs, outputs = param._axis_order()
        order, (rows, columns) = window + inputs + outputs, sides(param)
        numbers = np.indices((rows, columns), np.int32, sparse=True)[0 if are_inputs else 1]
        ordered = np.broadcast_to(numbers, (rows, columns)).reshape(
            [param.slice_shape[axis] for axis in order]
        )
        one = np.moveaxis(ordered, range(len(order)), order)
        # Inside a scan, the operand is made from one slice.
        operand, known = use.op.inputs[use.stop.position], {}
        for var in made_from(operand, _FOLLOWED):
            if var is self.uses.model.var(use.path):
                stack = _own_stack(param, var)
                known[var] = np.broadcast_to(np.expand_dims(one, stack), var.shape)
            elif var.source is None and var.constant is None and var.shape == one.shape:
                known[var] = one
        return _only(units_at(operand, known))


def _own_stack(param: Param, var: Var) -> list[int]:
    """The stacked axes that the model itself has, without those that a `Repeat` adds."""
    added = len(param.shape) - len(var.shape)
    return [axis - added for axis in param.stack_axes if axis >= added]


def _distinct_rows(rows: np.ndarray) -> list[tuple[int, ...]]:
    """Each without repeats. Rows that hold no unit, such as those of a cache, are left out."""
    distinct = (np.frombuffer(row, rows.dtype) for row in dict.fromkeys(map(bytes, rows)))
    return [tuple(dict.fromkeys(row.tolist())) for row in distinct if NO_UNIT not in row]
