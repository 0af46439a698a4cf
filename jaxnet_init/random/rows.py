"""Cut any arrays, or shards of them, into rows of one width, which can share a program.

Compiling is most of a first init, and this leaves one compile for each distribution.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxnet_init.base.runtime import vector_jit
from jaxnet_init.base.types import Array, Shape
from jaxnet_init.random.counted import Formula
from jaxnet_init.random.whole import materialised

# A power of two, so that no row of a whole array straddles a carry into the counter's high word.
ROW = 1024

# A longer run wastes little as a block of its own, and then no row's gaps add up to 2³².
_LONGEST_RUN = 64 * ROW


class Blocks(NamedTuple):
    """A shard's counters, as blocks of `length` elements that begin at `starts`.

    In a block they count up through runs of `run` elements, and skip `gap` after each run.
    """

    starts: np.ndarray
    length: int
    run: int
    gap: int


def rows_in(shape: Shape) -> int:
    """How many rows an array takes."""
    return -(-math.prod(shape) // ROW)


def blocks_of(shape: Shape, spans: Sequence[range] | None = None) -> Blocks:
    """The counters of these indices on each axis, or of the whole array."""
    local = shape if spans is None else tuple(map(len, spans))
    if spans is None or local == shape:
        return Blocks(np.zeros(1, np.int64), math.prod(shape), max(math.prod(shape), 1), 0)
    *others, last = (axis for axis, size in enumerate(shape) if local[axis] != size)
    run = max(math.prod(local[last:]), 1)
    outer = last if run > _LONGEST_RUN else max(others, default=0)
    firsts = [span if axis < outer else span[:1] for axis, span in enumerate(spans)]
    starts = np.ravel_multi_index(np.ix_(*firsts), shape).ravel()
    gap = 0 if outer == last else math.prod(shape[last:]) - run
    return Blocks(starts, math.prod(local[outer:]), run, gap)


def layout(blocks: Sequence[Blocks], has_gaps: bool) -> tuple[np.ndarray, np.ndarray]:
    """For each row, the index of its block among all of these, and its line for `rows`."""
    sizes = np.array([each[1:] for each in blocks], np.int64)
    lengths, runs, gaps = np.repeat(sizes, [len(each.starts) for each in blocks], axis=0).T
    counts = -(-lengths // ROW)
    owners = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
    offsets = (np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]) * ROW
    firsts = np.concatenate([each.starts for each in blocks])[owners] + offsets
    skips = []
    if has_gaps:
        run, gap = runs[owners], gaps[owners]
        passed, phase = np.divmod(offsets, run)
        firsts += passed * gap
        skips = [np.minimum(run - phase, ROW), np.minimum(run, ROW), gap]
    return owners, np.stack([firsts >> 32, firsts, *skips], axis=1).astype(np.uint32)


def rows(formula: Formula, words: Array, lines: Array, *scalars: Array) -> jax.Array:
    """One row of values for each key, line of the layout and set of scalars."""
    high, first, *skips = _columns(lines)
    step = lax.broadcasted_iota(np.uint32, (len(words), ROW), 1)
    low = first + step
    if skips:
        left, run, gap = skips
        # The runs that ended before each element, in floats: vectors cannot divide integers.
        past = (step + run - left).astype(np.int32).astype(np.float32) + 0.5
        low += (past * (1 / run.astype(np.float32))).astype(np.int32).astype(np.uint32) * gap
        high += (low < first).astype(np.uint32)
    return formula(*_columns(words), high, low, *(jnp.expand_dims(each, 1) for each in scalars))


@vector_jit("formula", "shapes")
def draw_together(
    formula: Formula, words: Array, args: Array, shapes: Sequence[Shape]
) -> list[jax.Array]:
    """Array i from key i and the scalars `args[i]`, inside a program: one tile, sliced up."""
    owners, lines = layout([blocks_of(shape) for shape in shapes], has_gaps=False)
    words, scalars = words[owners], jnp.unstack(args[owners], axis=1)
    tile = materialised(lambda: rows(formula, words, lines, *scalars)).reshape(-1)
    firsts = itertools.accumulate((rows_in(shape) * ROW for shape in shapes), initial=0)
    return [
        lax.slice(tile, [first], [first + math.prod(shape)]).reshape(shape)
        for first, shape in zip(firsts, shapes, strict=False)
    ]


def _columns(table: Array) -> Sequence[jax.Array]:
    return lax.split(table, [1] * table.shape[1], axis=1)
