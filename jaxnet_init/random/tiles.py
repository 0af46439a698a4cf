"""Draw shards into host buffers, a tile of rows at a time, on all the host's cores."""

import bisect
import collections
import functools
import itertools
import os
import weakref
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import jax
import numpy as np
from jax.extend.core import Jaxpr

from jaxnet_init.base.destinations import Shard, host_device, is_host
from jaxnet_init.base.host import host_buffer, page_in, staging_buffers
from jaxnet_init.base.runtime import WIDE_VECTORS, own_transfers
from jaxnet_init.random.counted import Counted, Formula
from jaxnet_init.random.rows import ROW, blocks_of, layout, rows, rows_in

# Rows in a tile: enough to hide dispatch while staying in cache, or few for a small request.
_LARGE_TILE, _SMALL_TILE = 512, 16
# XLA splits each tile between cores too, so more threads than this only wait for each other.
_MOST_THREADS = 8

type _Kind = tuple[Formula, tuple[np.dtype, ...]]

_jitted_rows = jax.jit(rows, static_argnums=0)
_PROGRAMS = weakref.WeakKeyDictionary[Jaxpr, Future[jax.stages.Compiled]]()


class _Program(NamedTuple):
    compiled: Future[jax.stages.Compiled]
    rows: int


class Tiles:
    """The programs for some arrays. They start to compile at once, side by side.

    Args:
        has_gaps: whether shards will be asked for that are not whole arrays.
    """

    def __init__(self, arrays: Sequence[Counted], has_gaps: bool) -> None:
        self._has_gaps, totals = has_gaps, collections.Counter[_Kind]()
        for array in arrays:
            slices = array.words.size // 2
            totals[_kind(array)] += slices * rows_in(array.shape[array.stacked :])
        self._programs = {kind: self._program(kind, total) for kind, total in totals.items()}

    def draw(self, arrays: Sequence[Counted], shards: Sequence[Shard]) -> list[np.ndarray]:
        """A new buffer that holds shard i of array i."""
        pairs = list(zip(arrays, shards, strict=True))
        wanted = [(shard.shape, array.dtype) for array, shard in pairs]
        # On the host's own device a buffer becomes the parameter, and must be freed by itself.
        stays = all(map(is_host, {holder for shard in shards for holder in shard.holders}))
        buffers = [host_buffer(*each) for each in wanted] if stays else staging_buffers(wanted)
        members = collections.defaultdict(list)
        for (array, shard), buffer in zip(pairs, buffers, strict=True):
            if buffer.size:
                members[_kind(array)].append((array, shard, buffer))
        page_in(
            buffers, until=lambda: all(self._programs[kind].compiled.done() for kind in members)
        )
        tiles = [tile for kind, each in members.items() for tile in self._tiles(kind, each)]
        run = functools.partial(_run, jax.enable_x64.value)
        if (threads := min(len(tiles) // 4, os.process_cpu_count() or 1, _MOST_THREADS)) < 2:
            run(iter(tiles))
        else:
            with ThreadPoolExecutor(threads) as pool:
                list(pool.map(run, [iter(tiles)] * threads))
        return buffers

    def _program(self, kind: _Kind, total_rows: int) -> _Program:
        formula, dtypes = kind
        size = _SMALL_TILE if total_rows <= 4 * _SMALL_TILE else _LARGE_TILE
        tables = [np.empty((size, width), np.uint32) for width in (2, 5 if self._has_gaps else 2)]
        # Tracing reads JAX's settings, which other threads do not inherit.
        with jax.set_mesh(None), jax.default_device(host_device()), jax.disable_jit(False):
            traced = _jitted_rows.trace(formula, *tables, *(np.empty(size, d) for d in dtypes))
            if traced.jaxpr not in _PROGRAMS:
                pool = ThreadPoolExecutor(1)
                _PROGRAMS[traced.jaxpr] = pool.submit(traced.lower().compile, WIDE_VECTORS)
                pool.shutdown(wait=False)
        return _Program(_PROGRAMS[traced.jaxpr], size)

    def _tiles(
        self, kind: _Kind, members: Sequence[tuple[Counted, Shard, np.ndarray]]
    ) -> Iterator[_Tile]:
        blocks, targets, tables = [], [], []
        for array, shard, buffer in members:
            each = blocks_of(array.shape[array.stacked :], shard.spans[array.stacked :])
            stack = slice(array.stacked)
            keys = shard.cut(array.words, stack).reshape(-1, 2)
            own: list[np.ndarray] = [keys, *(shard.cut(s, stack).ravel() for s in array.scalars)]
            tables.append([table.repeat(len(each.starts), axis=0) for table in own])
            blocks += [each] * len(keys)
            targets += list(buffer.reshape(-1, each.length))
        owners, lines = layout(blocks, self._has_gaps)
        firsts = list(itertools.accumulate((rows_in(t.shape) * ROW for t in targets), initial=0))
        program = self._programs[kind]
        # The last tile repeats its last row, which keeps one shape.
        padded = np.minimum(np.arange(len(owners) + -len(owners) % program.rows), len(owners) - 1)
        words, *scalars = (
            np.concatenate(each)[owners[padded]] for each in zip(*tables, strict=True)
        )
        arguments, compiled = [words, lines[padded], *scalars], program.compiled.result()
        for row in range(0, len(padded), program.rows):
            mine = [table[row : row + program.rows] for table in arguments]
            yield _Tile(compiled, mine, row * ROW, targets, firsts)


def draw_whole(arrays: Sequence[Counted]) -> list[np.ndarray]:
    """Each array in a new host buffer."""
    return Tiles(arrays, has_gaps=False).draw(arrays, [Shard.whole(each.shape) for each in arrays])


class _Tile(NamedTuple):
    """`start` and `firsts` are where the tile and each target begin, in all the rows end to end."""

    compiled: jax.stages.Compiled
    arguments: Sequence[np.ndarray]
    start: int
    targets: Sequence[np.ndarray]
    firsts: Sequence[int]

    def store(self, values: np.ndarray) -> None:
        for index in range(bisect.bisect(self.firsts, self.start) - 1, len(self.targets)):
            if (offset := self.firsts[index] - self.start) >= len(values):
                break
            target, source = self.targets[index][max(-offset, 0) :], values[max(offset, 0) :]
            target[: len(source)] = source[: len(target)]


def _run(x64: bool, tiles: Iterator[_Tile]) -> None:
    with jax.enable_x64(x64), own_transfers(), jax.disable_jit(False), jax.debug_nans(False):
        launched = ((tile, tile.compiled(*tile.arguments)) for tile in tiles)
        # Pairing keeps the next tile computing while this one is copied.
        for current, _ in itertools.pairwise(itertools.chain(launched, [None])):
            assert current is not None
            current[0].store(np.asarray(current[1]).reshape(-1))


def _kind(array: Counted) -> _Kind:
    return array.formula, tuple(scalar.dtype for scalar in array.scalars)
