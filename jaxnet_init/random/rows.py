"""Draw many arrays with one program, whatever their shapes.

Element i of a draw depends only on its key and on i. So each array is cut into rows of a fixed
width, and rows from any arrays can share a program. Compiling is most of a first init, and this
leaves one compile for each distribution.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax import lax

from jaxnet_init.base.host import host_buffer, paging_in
from jaxnet_init.base.runtime import vector_jit
from jaxnet_init.base.types import Array, Shape
from jaxnet_init.random.keys import Keys
from jaxnet_init.random.threefry import unit_floats
from jaxnet_init.random.whole import materialised

type Distribution = Callable[..., jax.Array]

# A power of two, so that no row straddles a carry into the counter's high word.
ROW = 1024

# Rows in a tile: enough to hide dispatch while staying in cache, or few for a small request.
_LARGE_TILE, _SMALL_TILE = 512, 16


def rows_in(shape: Shape) -> int:
    """How many rows an array takes."""
    return -(-math.prod(shape) // ROW)


def draw_in_tiles(
    distribution: Distribution,
    keys: Keys,
    args: np.ndarray,
    shapes: Sequence[Shape],
    dtype: np.dtype,
) -> list[np.ndarray]:
    """Fill host buffers tile by tile. Array i has key i and the scalars `args[i]`."""
    arrays = [host_buffer(shape, dtype) for shape in shapes]
    fill_in_tiles(arrays, functools.partial(_rows, distribution, dtype=dtype), keys, args)
    return arrays


def fill_in_tiles(
    arrays: Sequence[np.ndarray], program: Callable[..., jax.Array], keys: Keys, *tables: np.ndarray
) -> None:
    """Fill array i with the rows of `program(words, starts, *tables)` for key i and table row i."""
    owners, starts = _layout([array.shape for array in arrays])
    tile_rows = _SMALL_TILE if len(owners) <= 4 * _SMALL_TILE else _LARGE_TILE

    def launch(first: int) -> jax.Array:
        # The last tile repeats its last row, which keeps one shape.
        rows = np.minimum(np.arange(first, first + tile_rows), len(owners) - 1)
        mine = owners[rows]
        return program(keys.words[mine], starts[rows], *(table[mine] for table in tables))

    if not len(owners):
        return
    with jax.default_device(keys.device or jax.default_device.value), jax.transfer_guard("allow"):
        with paging_in(arrays):  # the first launch may have to compile
            first = launch(0)
        rest = map(launch, range(tile_rows, len(owners), tile_rows))
        # Pairing keeps the next tile computing while this one is copied.
        tiles = (tile for tile, _ in itertools.pairwise(itertools.chain([first], rest, [first])))
        unread = np.empty(0)
        for array in arrays:
            unfilled = array.reshape(-1)
            while unfilled.size:
                if not unread.size:
                    unread = np.asarray(next(tiles)).reshape(-1)
                length = min(unfilled.size, unread.size)
                unfilled[:length] = unread[:length]
                unfilled, unread = unfilled[length:], unread[rows_in((length,)) * ROW :]


@vector_jit("distribution", "shapes", "dtype")
def draw_together(
    distribution: Distribution, words: Array, args: Array, shapes: Sequence[Shape], dtype: np.dtype
) -> list[jax.Array]:
    """`draw_in_tiles` for a trace or an accelerator: a single tile, sliced into the arrays."""
    owners, starts = _layout(shapes)
    words, args = words[owners], args[owners]
    tile = materialised(lambda: _rows(distribution, words, starts, args, dtype)).reshape(-1)
    firsts = itertools.accumulate((rows_in(shape) * ROW for shape in shapes), initial=0)
    return [
        lax.slice(tile, [first], [first + math.prod(shape)]).reshape(shape)
        for first, shape in zip(firsts, shapes, strict=False)
    ]


@vector_jit("distribution", "dtype")
def _rows(
    distribution: Distribution, words: Array, starts: Array, args: Array, dtype: np.dtype
) -> jax.Array:
    """One row of values for each row of key words, first counter and scalars."""
    u = unit_floats(*row_counters(words, starts), args.dtype)
    return distribution(u, *_columns(args)).astype(dtype)


def row_counters(words: Array, starts: Array) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    """The arguments of `threefry` for each element of these rows."""
    (key0, key1), (high, low) = _columns(words), _columns(starts)
    return key0, key1, high, low + lax.broadcasted_iota(np.uint32, (len(words), ROW), 1)


def _columns(table: Array) -> Sequence[jax.Array]:
    return lax.split(table, [1] * table.shape[1], axis=1)


def _layout(shapes: Sequence[Shape]) -> tuple[np.ndarray, np.ndarray]:
    """For each row, the array that owns it and its first counter as (high, low) words."""
    counts = np.array([rows_in(shape) for shape in shapes], np.int64)
    owners = np.repeat(np.arange(len(shapes), dtype=np.int32), counts)
    starts = (np.arange(len(owners), dtype=np.int64) - (np.cumsum(counts) - counts)[owners]) * ROW
    return owners, np.stack(np.divmod(starts, 2**32), axis=1).astype(np.uint32)
