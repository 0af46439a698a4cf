"""Statistics of one array, in float32 or wider. Values are scaled first, so that none overflows."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxnet_init.base.runtime import placed_by_compiler, working_dtype
from jaxnet_init.core import masks

OF_OUTPUTS = ("mean", "std", "mean_abs", "batch_std", "zero_units")
OF_PARAMS = ("mean_abs", "std", "grad_mean_abs")

# XLA's CPU backend vectorises several sums at once only if they are this short.
_SHORT_SUM = 8


@jax.jit
def mean_abs(x: jax.Array, mask: masks.Mask = None) -> jax.Array:
    """The mean of the absolute values, of the real steps if there is a mask."""
    count: Any = max(x.size, 1)
    if mask is not None:
        count = jnp.maximum(mask.sum(dtype=_wide(x).dtype), 1) * (x.size / max(mask.size, 1))
    return (jnp.abs(_wide(masks.blank(x, mask))) * (1 / count)).sum()


@jax.jit
def of_output(y: jax.Array, mask: masks.Mask) -> jax.Array:
    """`OF_OUTPUTS`. A unit is one entry of an example, and a vector is a single example."""
    return placed_by_compiler(_of_output, jax.P(), y, mask)


def _of_output(y: jax.Array, mask: masks.Mask) -> jax.Array:
    size = mean_abs(y, mask)
    if not y.size:
        return jnp.zeros(len(OF_OUTPUTS), size.dtype)
    scale = _scale(size)
    z = (_wide(y) if y.ndim > 1 else _wide(y).reshape(1, -1)) * (1 / scale)
    means, variances, shares = _by_unit(z) if mask is None else _by_masked_unit(z, mask)
    # Taken from one unit's mean, so that a large common offset cancels before it is squared.
    first = means[0] if mask is None else (means * shares).sum()
    offsets, is_zero = means - first, ((variances == 0) & (means == 0)).astype(z.dtype)
    terms = (offsets, offsets * offsets + variances, jnp.sqrt(variances), is_zero)
    offset, square, batch_std, zero_units = _sums([term * shares for term in terms])
    std = jnp.sqrt(jnp.maximum(square - offset * offset, 0))
    return jnp.stack([(first + offset) * scale, std * scale, size, batch_std * scale, zero_units])


@functools.partial(jax.jit, static_argnames="stacked")
def of_slices(values: jax.Array, grads: jax.Array, stacked: int) -> jax.Array:
    """A row of `OF_PARAMS` for each slice."""

    def of_slice(value: jax.Array, grad: jax.Array) -> jax.Array:
        size = mean_abs(value)
        z = _wide(value) * (1 / _scale(size))
        return jnp.stack([size, z.std() * _scale(size) if z.size else size, mean_abs(grad)])

    for _ in range(stacked):
        of_slice = jax.vmap(of_slice)
    return placed_by_compiler(of_slice, jax.P(), values, grads).reshape(-1, len(OF_PARAMS))


def _wide(x: jax.Array) -> jax.Array:
    x = jnp.abs(x) if jnp.iscomplexobj(x) else x
    return x.astype(working_dtype(x.dtype) if jnp.issubdtype(x.dtype, jnp.floating) else np.float32)


def _scale(size: jax.Array) -> jax.Array:
    info = np.finfo(size.dtype)
    return jnp.clip(size, float(info.tiny) * 2**10, float(info.max) / 2**10)


def _by_unit(z: jax.Array) -> tuple[jax.Array, jax.Array, Any]:
    """Each unit's mean and variance over the batch, in one pass, and its share of the values."""
    z = z.reshape(len(z), -1)
    moved = z - z[:1]
    terms = [moved, moved * moved]
    if (short := math.gcd(len(z), _SHORT_SUM)) == len(z):
        total, square = _sums(terms)
    else:
        parts = _sums([term.reshape(short, len(z) // short, -1) for term in terms])
        total, square = (part.sum(0) for part in parts)
    mean = total / len(z)
    return z[0] + mean, jnp.maximum(square / len(z) - mean * mean, 0), 1 / z.shape[1]


def _by_masked_unit(z: jax.Array, mask: jax.Array) -> tuple[jax.Array, jax.Array, Any]:
    means = masks.mean(z, (0,), mask)
    variances = masks.mean(jnp.square(z - means), (0,), mask)
    counts = jnp.broadcast_to(masks.spread(mask, z), z.shape).sum(0, z.dtype).ravel()
    return means.ravel(), variances.ravel(), counts / jnp.maximum(counts.sum(), 1)


def _sums(terms: Sequence[jax.Array]) -> Sequence[jax.Array]:
    """The sum of each over its first axis, in one pass."""
    if terms[0].ndim == 1 and len(terms[0]) > 2**10:
        # In two steps, or a long sum would lose its small terms.
        rows = -(-len(terms[0]) // _SHORT_SUM)
        padded = (jnp.pad(term, (0, rows * _SHORT_SUM - len(term))) for term in terms)
        return [part.sum() for part in _sums([term.reshape(_SHORT_SUM, rows) for term in padded])]
    zeros = [np.zeros((), term.dtype) for term in terms]
    return lax.reduce(list(terms), zeros, lambda a, b: list(map(lax.add, a, b, strict=True)), (0,))
