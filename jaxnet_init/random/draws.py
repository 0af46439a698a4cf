"""Requests for arrays, and the choice of the fastest route for each. All routes agree."""

import collections
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxnet_init.base.destinations import Destination, home_of, host_device, is_host
from jaxnet_init.base.host import host_copy
from jaxnet_init.base.runtime import is_eager, own_transfers, vector_jit, working_dtype
from jaxnet_init.base.types import Array, Shape
from jaxnet_init.random.counted import Counted, Distribution, OfUniform
from jaxnet_init.random.keys import Keys, as_key, is_counter_based
from jaxnet_init.random.routes import Source, make
from jaxnet_init.random.rows import ROW, draw_together, rows_in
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

    def is_counted(self, keys: Keys) -> bool:
        """Whether any part of it can be drawn alone."""
        return (
            self.distribution is not None and self.has_scalar_args and is_counter_based(keys.impl)
        )

    def goes_by_host(self, keys: Keys) -> bool:
        """Whether `draw_from_host` can make it."""
        return keys.on_host and (self.distribution is None or self.is_counted(keys))

    def counted(self, words: Array) -> Counted:
        """This array under a key's two words."""
        scalars = _table([self.args], working_dtype(self.dtype))[0]
        formula = OfUniform(self.distribution, self.dtype)
        return Counted(formula, words, list(scalars), self.shape, self.dtype)


def draw_shards(key: Any, draw: Draw, sharding: jax.sharding.Sharding) -> jax.Array | None:
    """Make one array, each device its share, if the draw can be divided so."""
    keys = _keys_for(key, draw)
    if draw.goes_by_host(keys):
        return draw_from_host(keys, [draw], [sharding])[0]
    is_divisible = draw.is_counted(keys) or (draw.distribution is None and draw.has_scalar_args)
    if not (is_divisible and isinstance(sharding, jax.NamedSharding)):
        return None
    return draw_in_shards(draw.counted(keys.words[0]), sharding)


def draw_one(key: Any, draw: Draw) -> jax.Array:
    """Make one array. A constant ignores `key`."""
    distribution, args, shape, dtype = draw
    is_large = distribution is not None and math.prod(shape) > _LARGEST_SMALL_DRAW
    is_for_tiles = is_eager() and (is_large or not is_host(home_of(distribution and key)))
    if is_for_tiles and draw.goes_by_host(keys := _keys_for(key, draw)):
        return draw_from_host(keys, [draw], [keys.home])[0]
    with own_transfers():
        if distribution is not None:
            return _whole(as_key(key), distribution, args, shape, dtype)
        if isinstance(args[0], jax.Array):
            return _filled(args[0], shape, dtype)
        value = _cast(args[0], dtype)
        return _filled(value, shape, dtype) if is_eager() else jnp.full(shape, value)


def draw_from_host(
    keys: Keys, draws: Sequence[Draw], destinations: Sequence[Destination]
) -> list[jax.Array]:
    """Make array i with key i. Each draw `goes_by_host`."""

    def source(words: Array, draw: Draw) -> Source:
        if draw.distribution is None:
            return np.broadcast_to(_cast(draw.args[0], draw.dtype), draw.shape)
        return draw.counted(words)

    with own_transfers():
        return make(list(map(source, keys.words, draws, strict=True)), destinations)


def draw_many(keys: Keys, draws: Sequence[Draw]) -> list[jax.Array]:
    """Make array i with key i, in JAX's programs."""
    arrays: dict[int, jax.Array] = {}
    for formula, indices in _sharing_a_program(keys, draws).items():
        shapes = tuple(draws[index].shape for index in indices)
        args = _table([draws[index].args for index in indices], working_dtype(formula.dtype))
        drawn = draw_together(formula, keys.take(indices).words, args, shapes)
        arrays.update(zip(indices, drawn, strict=True))
    return [
        arrays[index] if index in arrays else draw_one(draw.distribution and keys[index], draw)
        for index, draw in enumerate(draws)
    ]


def _keys_for(key: Any, draw: Draw) -> Keys:
    """A constant needs no key, so any will do."""
    if draw.distribution is not None:
        return Keys.of(key)
    if is_eager() and host_device() is not None:
        return Keys(np.zeros((1, 2), np.uint32), None, home_of(*draw.args))
    return Keys(jnp.zeros((1, 2), np.uint32), None)


def _sharing_a_program(keys: Keys, draws: Sequence[Draw]) -> dict[OfUniform, list[int]]:
    """Group the smallest of the draws that can go by rows."""
    groups, rows_left = collections.defaultdict(list), _MOST_SHARED_ROWS
    for index, draw in sorted(enumerate(draws), key=lambda item: rows_in(item[1].shape)):
        if draw.is_counted(keys) and (rows_left := rows_left - rows_in(draw.shape)) >= 0:
            groups[OfUniform(draw.distribution, draw.dtype)].append(index)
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


def _cast(value: object, dtype: np.dtype) -> np.ndarray:
    """A copy of a constant, rounded once and not for each element."""
    value = np.array(value, working_dtype(dtype))
    return value if value.dtype == dtype else host_copy(value, value.shape, dtype)


def _table(rows: Sequence[tuple[Any, ...]], dtype: np.dtype) -> Any:
    is_traced = any(isinstance(arg, jax.core.Tracer) for row in rows for arg in row)
    if is_traced:
        return jnp.array([[jnp.asarray(arg, dtype) for arg in row] for row in rows])
    return np.array(rows, dtype)
