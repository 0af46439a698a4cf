"""Draw an array across a mesh. Each device hashes only the counters of its own share."""

import contextlib
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding
from jax.typing import ArrayLike

from jaxnet_init.base.runtime import vector_jit, working_dtype
from jaxnet_init.base.types import Shape
from jaxnet_init.random.rows import Distribution
from jaxnet_init.random.threefry import counters, unit_floats


@vector_jit("distribution", "shape", "dtype", "sharding")
def draw_in_shards(
    words: Any,
    distribution: Distribution | None,
    args: tuple[ArrayLike, ...],
    shape: Shape,
    dtype: np.dtype,
    sharding: NamedSharding,
) -> jax.Array:
    """`distribution(u, *args)` under a key's two words, or the constant `args[0]`."""
    local, working = sharding.shard_shape(shape), working_dtype(dtype)

    def share(words: jax.Array, *args: jax.Array) -> jax.Array:
        if distribution is None:
            return jnp.full(local, args[0].astype(dtype))
        u = unit_floats(words[0], words[1], *_counters(shape, local, sharding.spec), working)
        return distribution(u, *args).astype(dtype)

    each = jax.shard_map(
        share, mesh=sharding.mesh, in_specs=jax.P(), out_specs=sharding.spec, check_vma=False
    )
    return each(words, *(jnp.asarray(arg, working) for arg in args))


def _counters(shape: Shape, local: Shape, spec: jax.P) -> tuple[jax.Array | np.uint32, jax.Array]:
    """The high and low words of the counters in this device's share."""
    is_huge = math.prod(shape) >= 2**32
    kind = np.uint64 if is_huge else np.uint32
    with jax.enable_x64(True) if is_huge else contextlib.nullcontext():
        indices = counters(local, shape, kind)
        for axis, names in enumerate(spec):
            if names:
                step = local[axis] * math.prod(shape[axis + 1 :])
                indices = indices + lax.axis_index(names).astype(kind) * kind(step)
        high = (indices >> kind(32)).astype(np.uint32) if is_huge else np.uint32(0)
        return high, indices.astype(np.uint32)
