"""The SELU that has a given mean and variance as its fixed point (Klambauer et al., 2017)."""

import functools
import math
import statistics

from jaxnet_init.base import checks

STANDARD = (0.0, 1.0)

# Outside these ranges the closed forms below cancel or overflow.
_variance = checks.within(1e-6, 100.0, "a variance from 1e-6 to 100")
_FARTHEST_MEAN = 3


def as_fixed_point(value: object, name: str) -> tuple[float, float]:
    """Check a (mean, variance) pair."""
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise TypeError(f"{name} is {checks.brief(value)}; pass (mean, variance)")
    pair = checks.finite(value[0], f"{name}'s mean"), _variance(value[1], f"{name}'s variance")
    if not all(isinstance(number, float) for number in pair):
        raise TypeError(f"{name} is traced, but must be static; pass Python numbers")
    saturation(*pair)
    return pair


@functools.lru_cache(maxsize=64)
def saturation(mean: float, variance: float) -> float:
    """α′ = -λα, the limit at -∞ of the SELU that keeps N(mean, variance)'s mean and variance."""
    normal, std = statistics.NormalDist(), math.sqrt(variance)
    if abs(mean) > _FARTHEST_MEAN * std:
        raise ValueError(
            f"the fixed point {(mean, variance)} lies almost wholly on one side of SELU; "
            f"keep the mean within {_FARTHEST_MEAN} standard deviations of 0"
        )

    def exp_moment(power: int) -> float:
        """E[exp(power × z); z < 0]."""
        tail = math.erfc((mean / std + power * std) / math.sqrt(2)) / 2
        return math.exp(power * mean + power**2 * variance / 2) * tail

    # The first two moments of z where it is positive, and of exp(z) - 1 where it is negative.
    right1 = mean * normal.cdf(mean / std) + std * normal.pdf(mean / std)
    right2 = mean * right1 + variance * normal.cdf(mean / std)
    left1 = exp_moment(1) - exp_moment(0)
    left2 = exp_moment(2) - 2 * exp_moment(1) + exp_moment(0)
    # With s = λα: λ right1 + s left1 = mean, and λ² right2 + s² left2 = variance + mean².
    # Eliminating λ leaves a quadratic in s.
    ratio = right2 / right1**2
    a, half_b = ratio * left1**2 + left2, -ratio * mean * left1
    return (half_b - math.sqrt(half_b**2 - a * ((ratio - 1) * mean**2 - variance))) / a
