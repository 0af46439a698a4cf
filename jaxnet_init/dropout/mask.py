"""Replace elements at random, under the mask that `jax.random.bernoulli` would draw."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxnet_init.random.whole import map_uniform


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
    shared_axes: tuple[int, ...], primals: tuple[Any, ...], tangents: tuple[Any, ...]
) -> tuple[jax.Array, jax.Array]:
    # The ordinary derivative. It is spelled out because here the mask has two readers, and storing
    # it is cheaper, to run and to compile, than hashing twice.
    key, keep_prob, x, fill = primals
    _, _, x_dot, fill_dot = tangents
    mask = _mask(shared_axes, key, keep_prob, x, reused=True)
    return jnp.where(mask, x, fill), jnp.where(mask, x_dot, fill_dot)


def _mask(
    shared_axes: tuple[int, ...],
    key: jax.Array,
    keep_prob: jax.Array,
    x: jax.Array,
    *,
    reused: bool,
) -> jax.Array:
    shape = tuple(1 if axis in shared_axes else size for axis, size in enumerate(x.shape))
    sharding = jax.typeof(x).sharding
    spec = (None if axis in shared_axes else part for axis, part in enumerate(sharding.spec))
    sharding = sharding.update(spec=jax.P(*spec))
    return map_uniform(
        lambda u: u < keep_prob, key, shape, np.dtype(np.float32), sharding, reused=reused
    )
