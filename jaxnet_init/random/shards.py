"""Draw an array on its own devices. Each hashes only the counters of its own share."""

import contextlib
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding

from jaxnet_init.base import shards
from jaxnet_init.base.destinations import Destination
from jaxnet_init.base.runtime import own_transfers, vector_jit
from jaxnet_init.base.types import Array, Shape
from jaxnet_init.random.counted import Counted, Formula
from jaxnet_init.random.threefry import counters


def draw_in_shards(array: Counted, destination: Destination) -> jax.Array:
    """One program serves all the arrays of one formula, shape and destination."""
    tables = array.words, *array.scalars
    with own_transfers():
        if isinstance(destination, NamedSharding):
            with shards.mesh_of(destination):
                return _on_mesh(array.formula, array.shape, destination, *tables)
        with jax.set_mesh(None):
            tables = jax.device_put(tables, destination)
            return _share(array.formula, array.shape, array.shape, jax.P(), *tables)


@vector_jit("formula", "shape", "sharding")
def _on_mesh(formula: Formula, shape: Shape, sharding: NamedSharding, *tables: Array) -> jax.Array:
    def share(*tables: Array) -> jax.Array:
        return _share(formula, shape, sharding.shard_shape(shape), sharding.spec, *tables)

    mesh, spec = sharding.mesh, sharding.spec
    return jax.shard_map(share, mesh=mesh, in_specs=jax.P(), out_specs=spec, check_vma=False)(
        *tables
    )


@vector_jit("formula", "shape", "local", "spec")
def _share(
    formula: Formula, shape: Shape, local: Shape, spec: jax.P, words: Array, *scalars: Array
) -> jax.Array:
    stacked = words.ndim - 1

    def own(table: Array) -> jax.Array:
        for axis, names in enumerate(spec[:stacked]):
            if names:
                first = lax.axis_index(names) * local[axis]
                table = lax.dynamic_slice_in_dim(table, first, local[axis], axis)
        return jnp.expand_dims(table, range(stacked, len(shape)))

    words_of_counters = _counters(shape[stacked:], local[stacked:], jax.P(*spec[stacked:]))
    high, low = (jnp.broadcast_to(word, local) for word in words_of_counters)
    key0, key1, *rest = map(own, (*jnp.unstack(words, axis=-1), *scalars))
    return jnp.broadcast_to(formula(key0, key1, high, low, *rest), local)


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
