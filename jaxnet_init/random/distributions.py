"""Distributions as elementwise functions of uniform numbers in [0, 1).

JAX builds its samplers on the same uniform numbers, so these give its values. Each takes `u`, then
scalars of the same dtype, and is a module-level function so that one compiled program serves it.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxnet_init.base.checks import Scalar

Array = jax.Array

# Minimax rational fits, lowest power first, of z / x where x = erf(z / √2). Both are within float32
# rounding of the true quantile, at a fraction of the cost of `erf_inv`.
_CENTRE = (  # in t = 1 - x², for |z| ≤ 2
    (3.1153066957, 134.12718097, 784.87715310, 783.32181133, 73.056810163),
    (1.0, 58.380360870, 467.33327321, 723.17692909, 169.14561532),
)
_WHOLE = (  # in t = -log(1 - x²), for every float32 x in (-1, 1)
    (1.2533141547, 0.43373375061, 0.084328570923, 0.010989845337, 9.1110093540e-4, 3.4275182520e-5),
    (1.0, 0.084270464867, 0.032188750836, 1.8811298445e-3, 1.7924135278e-4, 1.2850899881e-6),
)


def normals_follow_uniforms() -> bool:
    """Whether `jax.random.normal` is a function of `jax.random.uniform`, as it is by default."""
    return bool(jax.config.jax_random_normal_mode == "low")


def uniform(u: Array, width: Array, low: Array) -> Array:
    """Uniform on [low, low + width)."""
    return u * width + low


def symmetric_uniform(u: Array, limit: Array) -> Array:
    """Uniform on ±limit."""
    return (2 * u - 1) * limit


def normal(u: Array, stddev: Array, mean: Array) -> Array:
    """Normal."""
    if u.dtype != np.float32:
        return exact_standard_normal(u) * stddev + mean
    return _quantile(_open_interval(u)) * stddev + mean


def log_normal(u: Array, stddev: Array, mean: Array) -> Array:
    """The exponential of a normal."""
    return jnp.exp(normal(u, stddev, mean))


def exact_standard_normal(u: Array) -> Array:
    """JAX's normal to the bit, for a use that would amplify rounding errors."""
    return math.sqrt(2) * lax.erf_inv(_open_interval(u))


def truncated_normal(u: Array, stddev: Array, mean: Array, lower: Scalar, upper: Scalar) -> Array:
    """A standard normal cut to (lower, upper), then scaled and shifted."""
    lower, upper = jnp.asarray(lower, u.dtype), jnp.asarray(upper, u.dtype)
    low, high = lax.erf(lower / math.sqrt(2)), lax.erf(upper / math.sqrt(2))
    # A far bound's erf rounds to ±1, whose quantile is infinite. JAX then gives the bound itself.
    edge = _below_one(u.dtype)
    x = jnp.clip(u * (high - low) + low, -edge, edge)
    z = _quantile(x) if u.dtype == np.float32 else math.sqrt(2) * lax.erf_inv(x)
    lower, upper = lax.stop_gradient((lower, upper))
    return jnp.clip(z, jnp.nextafter(lower, upper), jnp.nextafter(upper, lower)) * stddev + mean


def two_sigma_normal(u: Array, stddev: Array, mean: Array) -> Array:
    """`truncated_normal` at ±2, which needs no logarithm."""
    if u.dtype != np.float32:
        return truncated_normal(u, stddev, mean, -2.0, 2.0)
    x = (2 * u - 1) * math.erf(math.sqrt(2))
    edge = np.nextafter(np.float32(2), np.float32(0))
    return lax.clamp(-edge, x * _rational(_CENTRE, (1 - x) * (1 + x)), edge) * stddev + mean


# No normal is drawn further out: this is the quantile of the last float32 below 1, rounded up.
_FARTHEST = 5.42

# From a distribution's arguments, the largest size that its values can have.
REACH: dict[Callable[..., Array], Callable[..., float | np.ndarray]] = {
    uniform: lambda width, low: np.maximum(abs(low), abs(low + width)),
    symmetric_uniform: abs,
    normal: lambda stddev, mean: _FARTHEST * abs(stddev) + abs(mean),
    log_normal: lambda stddev, mean: np.exp(np.minimum(_FARTHEST * stddev + mean, 700.0)),
    two_sigma_normal: lambda stddev, mean: 2 * abs(stddev) + abs(mean),
    truncated_normal: lambda stddev, mean, lower, upper: (
        min(max(-lower, upper), _FARTHEST) * stddev + abs(mean)
    ),
}


def _quantile(x: Array) -> Array:
    """√2 erf_inv(x), for float32 in (-1, 1)."""
    return x * _rational(_WHOLE, -jnp.log((1 - x) * (1 + x)))


def _open_interval(u: Array) -> Array:
    """Map [0, 1) into (-1, 1), where quantiles are finite."""
    return 2 * u - _below_one(u.dtype)


def _below_one(dtype: np.dtype) -> np.floating:
    return np.nextafter(dtype.type(1), dtype.type(0))


def _rational(fit: tuple[Sequence[float], Sequence[float]], t: Array) -> Array:
    return _polynomial(fit[0], t) / _polynomial(fit[1], t)


def _polynomial(coefficients: Sequence[float], t: Array) -> Array:
    total: Any = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = total * t + coefficient
    return total
