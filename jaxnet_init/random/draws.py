"""Requests for arrays, and the choice of the fastest route for each. All routes agree."""

import collections
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxnet_init.base.host import host_copy, on_host
from jaxnet_init.base.runtime import is_eager, vector_jit, working_dtype
from jaxnet_init.random.keys import Keys, as_key, is_counter_based
from jaxnet_init.random.rows import ROW, Distribution, Shape, draw_in_tiles, draw_together, rows_in
from jaxnet_init.random.whole import map_uniform

# Inside a program, sharing a tile saves compiling but costs a copy and the tile's memory.
_LARGEST_SHARED_ARRAY, _LARGEST_SHARED_TILE = 2**22, 2**24


class Draw(NamedTuple):
    """An array of `distribution(u, *args)` for uniform `u`, or of `args[0]` if there is none."""

    distribution: Distribution | None
    args: tuple[Any, ...]
    shape: Shape
    dtype: np.dtype


def draw_one(key: Any, draw: Draw, sharding: Any = None) -> jax.Array:
    """Make one array. A constant ignores `key`."""
    if draw.distribution is None:
        if sharding is None and on_host(*draw.args):
            return jax.device_put(_host_constant(draw))
        value = jnp.asarray(draw.args[0], working_dtype(draw.dtype)).astype(draw.dtype)
        return jnp.array(jnp.broadcast_to(value, draw.shape, out_sharding=sharding))
    if sharding is None and is_eager() and (keys := Keys.of(key)).on_host:
        return draw_many(keys, [draw])[0]
    return _whole(as_key(key), draw.distribution, draw.args, draw.shape, draw.dtype, sharding)


def draw_many(keys: Keys, draws: Sequence[Draw]) -> list[jax.Array]:
    """Make array i with key i."""
    arrays: dict[int, Any] = {}
    alike = collections.defaultdict(list)
    for index, draw in enumerate(draws):
        if draw.distribution is None:
            arrays[index] = _host_constant(draw) if keys.on_host else draw_one(None, draw)
        elif _can_share(keys, draw):
            alike[draw.distribution, draw.dtype].append(index)
        else:
            arrays[index] = _whole(
                keys[index], draw.distribution, draw.args, draw.shape, draw.dtype
            )
    for (distribution, dtype), indices in alike.items():
        for batch in [indices] if keys.on_host else _batches(indices, draws):
            shapes = tuple(draws[index].shape for index in batch)
            args = _table([draws[index].args for index in batch], working_dtype(dtype))
            if keys.on_host:
                drawn: list[Any] = draw_in_tiles(
                    distribution, keys.take(batch), args, shapes, dtype
                )
            else:
                drawn = draw_together(distribution, keys.take(batch).words, args, shapes, dtype)
            arrays.update(zip(batch, drawn, strict=True))
    ordered = [arrays[index] for index in range(len(draws))]
    return jax.device_put(ordered, keys.device) if keys.on_host else ordered


@vector_jit("distribution", "shape", "dtype", "sharding")
def _whole(
    key: jax.Array,
    distribution: Distribution,
    args: tuple[Any, ...],
    shape: Shape,
    dtype: np.dtype,
    sharding: Any = None,
) -> jax.Array:
    working = working_dtype(dtype)
    args = tuple(jnp.asarray(arg, working) for arg in args)
    if not any(arg.ndim for arg in args):
        return map_uniform(
            lambda u: distribution(u, *args).astype(dtype), key, shape, working, sharding
        )
    u = map_uniform(lambda u: u, key, shape, working, sharding)
    return distribution(u, *(jnp.broadcast_to(arg, shape) for arg in args)).astype(dtype)


def _host_constant(draw: Draw) -> np.ndarray:
    return host_copy(np.asarray(draw.args[0], working_dtype(draw.dtype)), draw.shape, draw.dtype)


def _can_share(keys: Keys, draw: Draw) -> bool:
    return (
        is_counter_based(keys.impl)
        and not any(getattr(arg, "ndim", 0) for arg in draw.args)
        and (keys.on_host or math.prod(draw.shape) <= _LARGEST_SHARED_ARRAY)
    )


def _batches(indices: Sequence[int], draws: Sequence[Draw]) -> Iterator[list[int]]:
    batch: list[int] = []
    size = 0
    for index in indices:
        padded = rows_in(draws[index].shape) * ROW
        if size + padded > _LARGEST_SHARED_TILE:
            yield batch
            batch, size = [], 0
        batch.append(index)
        size += padded
    yield batch


def _table(rows: Sequence[tuple[Any, ...]], dtype: np.dtype) -> Any:
    is_traced = any(isinstance(arg, jax.core.Tracer) for row in rows for arg in row)
    if is_traced:
        return jnp.array([[jnp.asarray(arg, dtype) for arg in row] for row in rows])
    return np.array(rows, dtype)
