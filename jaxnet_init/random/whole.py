"""Draw one whole array inside a JAX program."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Sharding

from jaxnet_init.base.runtime import quicker_on_cpu
from jaxnet_init.random.keys import is_counter_based
from jaxnet_init.random.threefry import counters, unit_floats

# XLA's CPU backend vectorises along the last axis only, and not at all if it splits that axis
# unevenly between threads. Other arrays are drawn as rows of `_ROW` and reshaped.
_NARROWEST_VECTORISED = 48
_ROW = 256
_TOO_SMALL_TO_MATTER = 2048


def map_uniform(
    function: Callable[[jax.Array], jax.Array],
    key: jax.Array,
    shape: tuple[int, ...],
    dtype: np.dtype,
    sharding: jax.NamedSharding | None = None,
    *,
    reused: bool = False,
) -> jax.Array:
    """`function(jax.random.uniform(key, shape, dtype, out_sharding=sharding))`, but sooner on CPU.

    `function` is elementwise. Set `reused` if each element of the result is read more than once.
    """

    def by_jax(key: jax.Array) -> jax.Array:
        return function(jax.random.uniform(key, shape, dtype, out_sharding=if_split(sharding)))

    def unrolled(key: jax.Array) -> jax.Array:
        key0, key1 = jax.random.key_data(key)

        def draw(shape: tuple[int, ...]) -> jax.Array:
            indices = counters(shape, shape, np.uint32, if_split(sharding))
            return function(unit_floats(key0, key1, np.uint32(0), indices, dtype))

        if if_split(sharding) is not None or _spans_devices(sharding):
            return draw(shape)
        if _vectorises(shape):
            return materialised(lambda: draw(shape)) if reused else draw(shape)
        rows = materialised(lambda: draw((-(-size // _ROW), _ROW)))
        return rows.reshape(-1)[:size].reshape(shape)

    size = math.prod(shape)
    has_small_counters = not jax.export.is_symbolic_dim(size) and size <= 2**32 - _ROW
    if not (has_small_counters and is_counter_based(jax.random.key_impl(key))):
        return by_jax(key)
    # On accelerators JAX unrolls the rounds itself.
    return quicker_on_cpu(by_jax, unrolled, key)


def materialised[Result](compute: Callable[[], Result]) -> Result:
    """`compute()`, stored once, where XLA would repeat it inside each of its consumers.

    The CPU backend fuses through an optimization barrier, but not through a branch whose predicate
    it cannot see.
    """
    if jax.sharding.get_abstract_mesh().manual_axes:  # there, branches must vary alike
        return compute()
    traced = jax.jit(compute)
    result = traced.eval_shape()
    return lax.cond(
        lax.optimization_barrier(np.True_), traced, lambda: jax.tree.map(jnp.zeros_like, result)
    )


def _vectorises(shape: tuple[int, ...]) -> bool:
    size = math.prod(shape)
    return size <= _TOO_SMALL_TO_MATTER or _NARROWEST_VECTORISED <= shape[-1] < size


def if_split(sharding: Any) -> jax.NamedSharding | jax.P | None:
    """`sharding` if it splits any axis, else None."""
    return sharding if any(getattr(sharding, "spec", sharding) or ()) else None


def _spans_devices(sharding: Sharding | None) -> bool:
    return bool(getattr(sharding, "mesh", jax.sharding.get_abstract_mesh()).size > 1)
