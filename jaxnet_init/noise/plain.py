"""Ordinary dropout, and Gaussian noise that multiplies or adds."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxnet_init.base import checks
from jaxnet_init.base.checks import Scalar
from jaxnet_init.base.runtime import vector_jit
from jaxnet_init.noise.draws import keep_or_fill, one_or_nan, standard_normals
from jaxnet_init.noise.perturb import perturb


def dropout(
    key: jax.Array | None,
    x: jax.typing.ArrayLike,
    rate: Scalar,
    *,
    train: bool = True,
    broadcast_dims: Sequence[int] = (),
) -> jax.Array:
    """Zero each unit with probability `rate`, and divide the rest by 1 - rate.

    From Srivastava et al. (2014). A rate of 1 gives zeros.

    Args:
        key: A PRNG key. The mask is `jax.random.bernoulli(key, 1 - float32(rate), shape)`.
        x: An array of floats. Its dtype is kept, and half precision is computed in float32.
        rate: The probability of dropping a unit. A traced rate outside [0, 1] gives NaN.
        train: If it is false, `x` is returned as it is, and `key` may be None.
        broadcast_dims: The axes along which all units share one draw.

    >>> sorted(set(jx.dropout(jax.random.key(0), jnp.ones(100), 0.5).tolist()))
    [0.0, 2.0]
    """
    return perturb(_dropout, key, x, checks.probability(rate, "rate"), train, broadcast_dims)


def gaussian_dropout(
    key: jax.Array | None,
    x: jax.typing.ArrayLike,
    rate: Scalar,
    *,
    train: bool = True,
    broadcast_dims: Sequence[int] = (),
) -> jax.Array:
    """Multiply by normal noise with the mean and variance of `dropout`'s: 1 and rate / (1 - rate).

    A rate of 1 gives zeros.

    Args:
        key: A PRNG key. The noise is made from what `jax.random.normal` draws for it.
        x: An array of floats. Its dtype is kept, and half precision is computed in float32.
        rate: The rate of the `dropout` to imitate. A traced rate outside [0, 1] gives NaN.
        train: If it is false, `x` is returned as it is, and `key` may be None.
        broadcast_dims: The axes along which all units share one draw.

    >>> round(float(jx.gaussian_dropout(jax.random.key(0), jnp.ones(10**6), 0.2).var()), 2)
    0.25
    """
    rate = checks.probability(rate, "rate")
    return perturb(_gaussian_dropout, key, x, rate, train, broadcast_dims)


def gaussian_noise(
    key: jax.Array | None,
    x: jax.typing.ArrayLike,
    stddev: Scalar,
    *,
    train: bool = True,
    broadcast_dims: Sequence[int] = (),
) -> jax.Array:
    """Add normal noise with mean 0 to each unit.

    Args:
        key: A PRNG key. The noise is made from what `jax.random.normal` draws for it.
        x: An array of floats. Its dtype is kept, and half precision is computed in float32.
        stddev: The standard deviation of the noise. A traced negative one gives NaN.
        train: If it is false, `x` is returned as it is, and `key` may be None.
        broadcast_dims: The axes along which all units share one draw.

    >>> round(float(jx.gaussian_noise(jax.random.key(0), jnp.ones(10**6), 0.5).std()), 2)
    0.5
    """
    stddev = checks.non_negative(stddev, "stddev")
    return perturb(_gaussian_noise, key, x, stddev, train, broadcast_dims)


@vector_jit("shared_axes")
def _dropout(
    key: jax.Array, x: jax.Array, rate: jax.Array, shared_axes: tuple[int, ...]
) -> jax.Array:
    keep_prob, zero = 1 - rate.astype(jnp.float32), jnp.zeros_like(rate)
    kept = keep_or_fill(shared_axes, key, keep_prob, x.astype(rate.dtype), zero)
    return jnp.where(rate == 0, x, (kept * _inverse_keep(rate)).astype(x.dtype))


@vector_jit("shared_axes")
def _gaussian_dropout(
    key: jax.Array, x: jax.Array, rate: jax.Array, shared_axes: tuple[int, ...]
) -> jax.Array:
    # The root's derivative is infinite at 0, so neither end of the range may reach it.
    stddev = jnp.sqrt(jnp.where((rate == 0) | (rate == 1), 1, rate * _inverse_keep(rate)))
    noise = 1 + stddev * standard_normals(shared_axes, key, x)
    y = jnp.where(rate == 1, 0, x.astype(rate.dtype)) * noise
    return jnp.where(rate == 0, x, y.astype(x.dtype))


@vector_jit("shared_axes")
def _gaussian_noise(
    key: jax.Array, x: jax.Array, stddev: jax.Array, shared_axes: tuple[int, ...]
) -> jax.Array:
    stddev = stddev * one_or_nan(stddev >= 0, stddev.dtype)
    return (x.astype(stddev.dtype) + stddev * standard_normals(shared_axes, key, x)).astype(x.dtype)


def _inverse_keep(rate: jax.Array) -> jax.Array:
    """1 / (1 - rate), but finite at rate 1, where nothing is left to scale."""
    return one_or_nan((rate >= 0) & (rate <= 1), rate.dtype) / jnp.where(rate < 1, 1 - rate, 1)
