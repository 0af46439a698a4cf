"""Distributions at a stated scale."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxnet_init.base import checks
from jaxnet_init.base.checks import Scalar
from jaxnet_init.base.runtime import working_dtype
from jaxnet_init.base.values import leaf, static
from jaxnet_init.initializers.protocol import (
    Compiled,
    Initializer,
    elementwise,
    is_complex,
    require_floats,
    require_room,
)
from jaxnet_init.initializers.target import Target
from jaxnet_init.random import distributions
from jaxnet_init.random.draws import Draw
from jaxnet_init.random.whole import map_uniform

_stddev = checks.or_array(checks.non_negative)
_location = checks.or_array(checks.finite)

_MOST_TRIALS = 10**6
_FEWEST_DISTINCT_VALUES = 256


class uniform(Initializer):
    """Uniform on [minval, scale).

    Attributes:
        scale: the upper end, which is not drawn itself.
        dtype: the dtype when the caller names none.
        minval: the lower end.

    >>> values = jx.initializers.uniform(0.5, minval=-0.5)(jax.random.key(0), (1000,))
    >>> bool(-0.5 <= values.min() < -0.49 and 0.49 < values.max() < 0.5)
    True
    """

    scale: Scalar = leaf(default=1e-2, check=_location)
    dtype: DTypeLike | None = static(default=None, check=checks.dtype)
    minval: Scalar = leaf(default=0.0, check=_location, kw_only=True)

    def check(self) -> None:
        ends = (self.minval, self.scale)
        # Without minval, a negative scale is JAX's way to draw from (scale, 0].
        if all(isinstance(end, float) for end in ends) and 0 != self.minval > self.scale:
            raise ValueError(f"minval is {self.minval}; keep it below the upper end, {self.scale}")

    def plan(self, target: Target) -> Draw:
        return elementwise(target, distributions.uniform, self.scale - self.minval, self.minval)


class normal(Initializer):
    """Normal with this standard deviation and mean.

    Attributes:
        stddev: the standard deviation.
        dtype: the dtype when the caller names none.
        mean: the mean.
    """

    stddev: Scalar = leaf(default=1e-2, check=_stddev)
    dtype: DTypeLike | None = static(default=None, check=checks.dtype)
    mean: Scalar = leaf(default=0.0, check=_location, kw_only=True)

    def plan(self, target: Target) -> Draw | None:
        if is_complex(target):
            return None
        return elementwise(target, distributions.normal, self.stddev, self.mean)

    def draw(self, key: jax.Array, target: Target) -> jax.Array:
        centred = jax.nn.initializers.normal(self.stddev)(key, target.shape, target.dtype)
        return centred + jnp.asarray(self.mean, target.dtype)


def _bound(value: object, name: str) -> float:
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{name} is traced, but picks the sampler; pass a Python number")
    return float(checks.real(value, name))


class truncated_normal(Initializer):
    """A standard normal cut to (lower, upper), times `stddev`, plus `mean`.

    As in JAX, the cut shrinks the spread: at ±2 the values have 0.88 of `stddev`. `exact_std=True`
    makes up for that. The bounds count standard deviations, where PyTorch's are absolute.

    Attributes:
        stddev: the standard deviation before the cut, or after it if `exact_std` is true.
        dtype: the dtype when the caller names none.
        lower: the lower bound, in standard deviations of the normal before the cut.
        upper: the upper bound, likewise.
        mean: what is added to each value.
        exact_std: whether the values themselves have the standard deviation `stddev`.

    >>> init = jx.initializers.truncated_normal(1.0, exact_std=True)
    >>> round(float(init(jax.random.key(0), (10**6,)).std()), 2)
    1.0
    """

    stddev: Scalar = leaf(default=1e-2, check=_stddev)
    dtype: DTypeLike | None = static(default=None, check=checks.dtype)
    lower: float = static(default=-2.0, check=_bound)
    upper: float = static(default=2.0, check=_bound)
    mean: Scalar = leaf(default=0.0, check=_location, kw_only=True)
    exact_std: bool = static(default=False, check=checks.flag, kw_only=True)

    def check(self) -> None:
        if not self.lower < self.upper:
            raise ValueError(
                f"lower is {self.lower} and upper is {self.upper}; keep lower below upper"
            )

    def plan(self, target: Target) -> Draw:
        require_floats(target)
        bounds = (self.lower, self.upper)
        low, high = (math.erf(bound / math.sqrt(2)) for bound in bounds)
        step = np.finfo(working_dtype(target.dtype)).eps * max(abs(low), abs(high))
        if high - low < _FEWEST_DISTINCT_VALUES * step:
            raise ValueError(
                f"the interval {bounds} holds too little of a normal to draw from in "
                f"{target.dtype}; widen it, or move it nearer to 0 and use mean="
            )
        stddev = self.stddev / _truncated_std(*bounds) if self.exact_std else self.stddev
        if bounds == (-2, 2):
            return elementwise(target, distributions.two_sigma_normal, stddev, self.mean)
        return elementwise(target, distributions.truncated_normal, stddev, self.mean, *bounds)


@functools.lru_cache(maxsize=64)
def _truncated_std(lower: float, upper: float) -> float:
    """The standard deviation of a standard normal cut to (lower, upper)."""
    # Quadrature, since the closed form cancels on narrow intervals. Past ±12 there is no mass.
    nodes, weights = np.polynomial.legendre.leggauss(64)
    low, high = max(lower, -12.0), min(upper, 12.0)
    z = (low + high + nodes * (high - low)) / 2
    density = weights * np.exp(-(z**2) / 2)
    return math.sqrt(np.cov(z, aweights=density, ddof=0))


class log_normal(Initializer):
    """exp(x), for normal x with this standard deviation and mean.

    Attributes:
        stddev: the standard deviation of the values' logarithm.
        dtype: the dtype when the caller names none.
        mean: the mean of that logarithm.
    """

    stddev: Scalar = leaf(default=1.0, check=_stddev)
    dtype: DTypeLike | None = static(default=None, check=checks.dtype)
    mean: Scalar = leaf(default=0.0, check=_location, kw_only=True)

    def plan(self, target: Target) -> Draw:
        return elementwise(target, distributions.log_normal, self.stddev, self.mean)


class binomial(Compiled):
    """The successes in `n` trials (at most a million), each with probability `p`.

    Attributes:
        n: the number of trials.
        p: the probability that one trial succeeds.
        dtype: the dtype when the caller names none.
    """

    n: int = static(check=checks.count)
    p: Scalar = leaf(check=checks.probability)
    dtype: DTypeLike | None = static(default=None, check=checks.dtype)

    def check(self) -> None:
        if self.n > _MOST_TRIALS:
            raise ValueError(f"n is {self.n}; pass at most {_MOST_TRIALS}, or use normal(mean=)")

    def _fill_slices(self, key: jax.Array, target: Target) -> jax.Array:
        if isinstance(self.p, float):  # a rare success has a longer tail than a normal's
            mean = self.n * self.p
            require_room(target, min(self.n, mean + 6 * math.sqrt(mean * (1 - self.p)) + 10))
        return super()._fill_slices(key, target)

    def draw(self, key: jax.Array, target: Target) -> jax.Array:
        dtype = np.dtype(np.float64 if target.dtype == np.float64 else np.float32)
        k, p = jnp.arange(self.n, dtype=dtype), jnp.asarray(self.p, dtype)
        log_ratios = jnp.log((self.n - k) * p) - jnp.log((k + 1) * (1 - p))
        # Summing outward from the mode keeps the likely terms small, and so exact.
        falling = jnp.pad(jnp.cumsum(jnp.minimum(log_ratios, 0)), (1, 0))
        rising = jnp.pad(jax.lax.cumsum(jnp.maximum(log_ratios, 0), reverse=True), (0, 1))
        mass = jnp.exp(falling - rising)
        mass /= mass.sum()
        # Each tail is summed from its own end, where rounding cannot swamp it.
        below, above = jnp.cumsum(mass)[:-1], jax.lax.cumsum(mass, reverse=True)[1:]
        totals = jnp.where(below < 0.5, below, 1 - above)
        # At 0 the search would end at the first count whose chance does not underflow.
        least = float(jnp.finfo(dtype).epsneg) / 2
        u = map_uniform(lambda u: jnp.maximum(u, least), key, target.shape, dtype, reused=True)
        method = "scan_unrolled" if self.n < 16 else "scan"  # only a short search fuses
        return jnp.searchsorted(totals, u, side="right", method=method)
