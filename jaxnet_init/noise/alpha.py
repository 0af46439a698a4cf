"""Alpha dropout: the dropout that keeps a self-normalising network's mean and variance."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxnet_init.base import checks
from jaxnet_init.base.checks import Scalar
from jaxnet_init.base.runtime import device_scalar, vector_jit, working_dtype
from jaxnet_init.noise.draws import keep_or_fill, one_or_nan
from jaxnet_init.noise.perturb import perturb
from jaxnet_init.noise.selu import STANDARD, as_fixed_point, saturation
from jaxnet_init.random.keys import as_key


def alpha_dropout(
    key: jax.Array | None,
    x: jax.typing.ArrayLike,
    rate: Scalar,
    *,
    train: bool = True,
    broadcast_dims: Sequence[int] = (),
    fixed_point: tuple[float, float] = STANDARD,
) -> jax.Array:
    """Drop units to SELU's saturation value, then restore the mean and variance.

    From Klambauer et al. (2017), "Self-Normalizing Neural Networks". With p = 1 - rate and the
    fixed point (0, 1), the result is `a * (x if kept else α′) + b`, where α′ ≈ -1.7581,
    a = 1 / √(p + α′² p (1 - p)) and b = -a (1 - p) α′. PyTorch's `p` is `rate`; Deeplearning4j's
    is 1 - rate.

    Args:
        key: A PRNG key. The mask is `jax.random.bernoulli(key, 1 - float32(rate), shape)`.
        x: An array of floats. Its dtype is kept, and half precision is computed in float32.
        rate: The probability of dropping a unit. A traced rate outside [0, 1] gives NaN.
        train: If it is false, `x` is returned as it is, and `key` may be None.
        broadcast_dims: The axes along which all units share one draw.
        fixed_point: The (mean, variance) that the input has, and that the output keeps.

    Returns:
        An array like `x`: `x` itself at rate 0, and the fixed point's mean at rate 1.

    >>> x = jax.random.normal(jax.random.key(0), (1000, 1000))
    >>> y = jx.alpha_dropout(jax.random.key(1), x, 0.2)
    >>> round(abs(float(y.mean())), 2), round(float(y.var()), 2)
    (0.0, 1.0)
    """
    rate = checks.probability(rate, "rate")
    if fixed_point is not STANDARD:
        fixed_point = as_fixed_point(fixed_point, "fixed_point")
    return perturb(_alpha_dropout, key, x, rate, train, broadcast_dims, fixed_point)


def alpha_dropout_affine(
    key: jax.Array,
    x: jax.typing.ArrayLike,
    keep_prob: Scalar,
    a: Scalar,
    alpha_prime: Scalar,
    b: Scalar,
) -> jax.Array:
    """Compute `a * (x if kept else alpha_prime) + b`, the operation under `alpha_dropout`.

    All four numbers may be traced.

    Args:
        key: A PRNG key. The mask is `jax.random.bernoulli(key, float32(keep_prob), x.shape)`.
        x: An array of floats. Its dtype is kept, and half precision is computed in float32.
        keep_prob: The probability of keeping a unit. A traced one outside [0, 1] gives NaN.
        a: The factor on every unit, kept or dropped.
        alpha_prime: The value that replaces a dropped unit, before `a` and `b` apply.
        b: The offset that is added last.

    >>> jx.alpha_dropout_affine(jax.random.key(0), jnp.ones(2), 0.0, 2.0, -1.0, 0.5).tolist()
    [-1.5, -1.5]
    """
    x = checks.floats(x, "x")
    numbers = (
        checks.probability(keep_prob, "keep_prob"),
        checks.real(a, "a"),
        checks.real(alpha_prime, "alpha_prime"),
        checks.real(b, "b"),
    )
    dtype = working_dtype(x.dtype)
    keep_prob, a, alpha_prime, b = (device_scalar(number, dtype) for number in numbers)
    return _affine(as_key(key), x, keep_prob, a, alpha_prime, b, ())


@vector_jit("shared_axes", "fixed_point")
def _alpha_dropout(
    key: jax.Array,
    x: jax.Array,
    rate: jax.Array,
    shared_axes: tuple[int, ...],
    fixed_point: tuple[float, float],
) -> jax.Array:
    mean, variance = fixed_point
    alpha_prime = saturation(mean, variance)
    keep = 1 - rate
    # At rate 1 no variance is left to restore, and both the value and its gradient must be finite.
    spread = jnp.where(keep > 0, keep * (1 + rate * ((alpha_prime - mean) ** 2 / variance)), 1)
    a = jnp.where(keep > 0, jax.lax.rsqrt(spread), 0)
    b = mean - a * (keep * mean + rate * alpha_prime)
    keep_prob = jnp.where(rate < 0, 2, 1 - rate.astype(jnp.float32))
    y = _affine(key, x, keep_prob, a, jnp.asarray(alpha_prime, rate.dtype), b, shared_axes)
    return jnp.where(rate == 0, x, y)


@vector_jit("shared_axes")
def _affine(
    key: jax.Array,
    x: jax.Array,
    keep_prob: jax.Array,
    a: jax.Array,
    alpha_prime: jax.Array,
    b: jax.Array,
    shared_axes: tuple[int, ...],
) -> jax.Array:
    a = a * one_or_nan((keep_prob >= 0) & (keep_prob <= 1), a.dtype)
    kept = keep_or_fill(
        shared_axes, key, keep_prob.astype(jnp.float32), x.astype(a.dtype), alpha_prime
    )
    return (a * kept + b).astype(x.dtype)
