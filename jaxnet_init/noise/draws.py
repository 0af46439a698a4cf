"""Masks and normals with JAX's numbers, shaped and sharded like the array they perturb."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxnet_init.base.runtime import working_dtype
from jaxnet_init.base.types import Shape
from jaxnet_init.random.distributions import normal, normals_follow_uniforms
from jaxnet_init.random.whole import if_split, map_uniform


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def keep_or_fill(
    shared_axes: tuple[int, ...],
    key: jax.Array,
    keep_prob: jax.Array,
    x: jax.Array,
    fill: jax.Array,
) -> jax.Array:
    """`x` with probability `keep_prob` (float32), else `fill`. One draw serves `shared_axes`."""
    return jnp.where(_mask(shared_axes, key, keep_prob, x, reused=bool(shared_axes)), x, fill)


@keep_or_fill.defjvp
def _keep_or_fill_jvp(
    shared_axes: tuple[int, ...], primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]
) -> tuple[jax.Array, jax.Array]:
    # The ordinary derivative. It is spelled out because here the mask has two readers, and storing
    # it is cheaper, to run and to compile, than hashing twice.
    key, keep_prob, x, fill = primals
    _, _, x_dot, fill_dot = tangents
    mask = _mask(shared_axes, key, keep_prob, x, reused=True)
    return jnp.where(mask, x, fill), jnp.where(mask, x_dot, fill_dot)


def standard_normals(shared_axes: tuple[int, ...], key: jax.Array, x: jax.Array) -> jax.Array:
    """`jax.random.normal` for `x`, in float32 or wider. One draw serves `shared_axes`."""
    dtype = working_dtype(x.dtype)
    shape, sharding = _layout(shared_axes, x)
    if not normals_follow_uniforms():
        return jax.random.normal(key, shape, dtype, out_sharding=if_split(sharding))
    one, zero = jnp.ones((), dtype), jnp.zeros((), dtype)
    return map_uniform(lambda u: normal(u, one, zero), key, shape, dtype, sharding, reused=True)


def one_or_nan(is_valid: jax.Array, dtype: DTypeLike) -> jax.Array:
    """A factor that spoils a bad call. A literal NaN would trip jax_debug_nans on good ones too."""
    return jnp.sqrt(jnp.where(is_valid, 1, -1).astype(dtype))


def _mask(
    shared_axes: tuple[int, ...],
    key: jax.Array,
    keep_prob: jax.Array,
    x: jax.Array,
    *,
    reused: bool,
) -> jax.Array:
    (shape, sharding), dtype = _layout(shared_axes, x), np.dtype(np.float32)
    return map_uniform(lambda u: u < keep_prob, key, shape, dtype, sharding, reused=reused)


def _layout(shared_axes: tuple[int, ...], x: jax.Array) -> tuple[Shape, jax.NamedSharding]:
    """The shape and the sharding of the draw."""
    shape = tuple(1 if axis in shared_axes else size for axis, size in enumerate(x.shape))
    sharding = jax.typeof(x).sharding
    spec = (None if axis in shared_axes else part for axis, part in enumerate(sharding.spec))
    return shape, sharding.update(spec=jax.P(*spec))
