"""The last axis of an input, which holds its features."""

import jax
import jax.numpy as jnp

from jaxnet_init.base import checks
from jaxnet_init.base.types import PyTree
from jaxnet_init.core import masks


def with_width(x: PyTree, width: int, name: str) -> jax.Array:
    """`x` as an array, if its last axis is as long as the field called `name` says."""
    x = checks.as_array(x)
    if x.shape[-1:] != (width,):
        repair = f"make {name} and the input's last axis equal"
        if x.ndim > 2 and x.shape[1] == width:
            repair += ", or move the channels last with jnp.moveaxis(x, 1, -1)"
        raise ValueError(f"the input has shape {x.shape}, but {name} is {width}; {repair}")
    return x


def as_sequence(x: PyTree, width: int, name: str, mask: masks.Mask) -> jax.Array:
    """`with_width`, for an input that has to be (batch, time, features)."""
    x = with_width(x, width, name)
    if x.ndim != 3:
        repair = "add the missing axis" if x.ndim < 3 else "wrap the layer in jx.TimeDistributed"
        raise ValueError(f"the input has shape {x.shape}, not (batch, time, features); {repair}")
    masks.check_fit(mask, x)
    return x


def per_feature(values: jax.Array, x: jax.Array) -> jax.Array:
    """`values` with leading axes added, so that it broadcasts against `x`."""
    return jnp.expand_dims(values, range(x.ndim - values.ndim))


def promoted(*arrays: PyTree) -> PyTree:
    """Trees of arrays, all cast to the dtype that JAX's promotion rules give them together."""
    dtype = jnp.result_type(*jax.tree.leaves(arrays))
    return jax.tree.map(lambda array: array.astype(dtype), arrays)
