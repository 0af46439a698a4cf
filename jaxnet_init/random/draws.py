"""Requests for arrays, and the choice of the fastest route for each. All routes agree."""

import collections
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxnet_init.base.host import host_copy
from jaxnet_init.base.runtime import is_eager, own_transfers, vector_jit, working_dtype
from jaxnet_init.base.types import Shape
from jaxnet_init.random.keys import Keys, as_key, is_counter_based
from jaxnet_init.random.rows import ROW, Distribution, draw_in_tiles, draw_together, rows_in
from jaxnet_init.random.shards import draw_in_shards
from jaxnet_init.random.whole import map_uniform

# Inside a program, sharing a tile saves compiling but costs a copy and the tile's memory.
_MOST_SHARED_ROWS = 2**23 // ROW
# Up to this size, the detour through NumPy costs more than an array that is asked for alone.
_LARGEST_SMALL_DRAW = 2**19


class Draw(NamedTuple):
    """An array of `distribution(u, *args)` for uniform `u`, or of `args[0]` if there is none."""

    distribution: Distribution | None
    args: tuple[Any, ...]
    shape: Shape
    dtype: np.dtype

    @property
    def has_scalar_args(self) -> bool:
        """Whether every element has the same arguments."""
        return not any(getattr(arg, "ndim", 0) for arg in self.args)


def draw_shards(key: Any, draw: Draw, sharding: Any) -> jax.Array | None:
    """Make one array, each device its share, if the draw can be divided so."""
    if not (draw.has_scalar_args and isinstance(sharding, jax.NamedSharding)):
        return None
    if draw.distribution is None:
        return draw_in_shards(None, *draw, sharding)
    keys = Keys.of(key)
    return draw_in_shards(keys.words[0], *draw, sharding) if is_counter_based(keys.impl) else None


def draw_one(key: Any, draw: Draw) -> jax.Array:
    """Make one array. A constant ignores `key`."""
    distribution, args, shape, dtype = draw
    is_large = distribution is not None and math.prod(shape) > _LARGEST_SMALL_DRAW
    if is_large and (keys := Keys.of(key)).on_host:
        return draw_many(keys, [draw])[0]
    with own_transfers():
        if distribution is not None:
            return _whole(as_key(key), distribution, args, shape, dtype)
        if isinstance(args[0], jax.Array):
            return _filled(args[0], shape, dtype)
        value = _cast(args[0], dtype)
        return _filled(value, shape, dtype) if is_eager() else jnp.full(shape, value)


def draw_many(keys: Keys, draws: Sequence[Draw]) -> list[jax.Array]:
    """Make array i with key i."""
    arrays: dict[int, Any] = {}
    for (distribution, dtype), indices in _sharing_a_program(keys, draws).items():
        shapes = tuple(draws[index].shape for index in indices)
        args = _table([draws[index].args for index in indices], working_dtype(dtype))
        if keys.on_host:
            drawn: list[Any] = draw_in_tiles(distribution, keys.take(indices), args, shapes, dtype)
        else:
            drawn = draw_together(distribution, keys.take(indices).words, args, shapes, dtype)
        arrays.update(zip(indices, drawn, strict=True))
    for index, draw in enumerate(draws):
        if draw.distribution is None:
            arrays[index] = _host_constant(draw) if keys.on_host else draw_one(None, draw)
        elif index not in arrays:
            arrays[index] = _whole(
                keys[index], draw.distribution, draw.args, draw.shape, draw.dtype
            )
    ordered = [arrays[index] for index in range(len(draws))]
    return jax.device_put(ordered, keys.device) if keys.on_host else ordered


def _sharing_a_program(
    keys: Keys, draws: Sequence[Draw]
) -> dict[tuple[Distribution, np.dtype], list[int]]:
    """Group the draws that go by rows: on the host all that can, elsewhere the smallest."""
    groups = collections.defaultdict(list)
    rows_left = math.inf if keys.on_host else _MOST_SHARED_ROWS
    if is_counter_based(keys.impl):
        for index, draw in sorted(enumerate(draws), key=lambda item: rows_in(item[1].shape)):
            if draw.distribution is None or not draw.has_scalar_args:
                continue
            if (rows_left := rows_left - rows_in(draw.shape)) >= 0:
                groups[draw.distribution, draw.dtype].append(index)
    return groups


@vector_jit("distribution", "shape", "dtype")
def _whole(
    key: jax.Array,
    distribution: Distribution,
    args: tuple[Any, ...],
    shape: Shape,
    dtype: np.dtype,
) -> jax.Array:
    working = working_dtype(dtype)
    args = tuple(jnp.asarray(arg, working) for arg in args)
    if not any(arg.ndim for arg in args):
        return map_uniform(lambda u: distribution(u, *args).astype(dtype), key, shape, working)
    u = map_uniform(lambda u: u, key, shape, working)
    return distribution(u, *(jnp.broadcast_to(arg, shape) for arg in args)).astype(dtype)


@functools.partial(jax.jit, static_argnums=(1, 2), inline=True)
def _filled(value: jax.Array, shape: Shape, dtype: np.dtype) -> jax.Array:
    # A copy, or the array could be the initializer's own.
    return jnp.array(jnp.broadcast_to(value.astype(working_dtype(dtype)).astype(dtype), shape))


def _host_constant(draw: Draw) -> np.ndarray:
    return host_copy(_cast(draw.args[0], draw.dtype), draw.shape, draw.dtype)


def _cast(value: object, dtype: np.dtype) -> np.ndarray:
    """A copy of a constant, rounded once and not for each element."""
    value = np.array(value, working_dtype(dtype))
    return value if value.dtype == dtype else host_copy(value, value.shape, dtype)


def _table(rows: Sequence[tuple[Any, ...]], dtype: np.dtype) -> Any:
    is_traced = any(isinstance(arg, jax.core.Tracer) for row in rows for arg in row)
    if is_traced:
        return jnp.array([[jnp.asarray(arg, dtype) for arg in row] for row in rows])
    return np.array(rows, dtype)
