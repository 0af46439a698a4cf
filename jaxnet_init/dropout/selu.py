"""The SELU that has a given mean and variance as its fixed point (Klambauer et al., 2017)."""

import functools
import math
from typing import Any

from jaxnet_init.base import checks

STANDARD = (0.0, 1.0)

# Outside this range the closed forms below cancel or overflow.
_variance = checks.within(1e-6, 300.0, "a variance from 1e-6 to 300")


def as_fixed_point(value: Any, name: str) -> tuple[float, float]:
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
    """α′ = -λα, the limit at -∞ of the SELU that maps N(0, variance) to this mean and variance."""

    def negative_part(power: int) -> float:
        """E[exp(power × z); z < 0]."""
        exponent = power**2 * variance / 2
        return math.exp(exponent) * math.erfc(math.sqrt(exponent)) / 2

    # With s = λα, the mean is λ√(variance / 2π) + s × first, and the second moment is
    # λ² × variance / 2 + s² × second. Eliminating λ leaves a quadratic in s.
    first = negative_part(1) - 1 / 2
    second = negative_part(2) - 2 * negative_part(1) + 1 / 2
    a, half_b = math.pi * first**2 + second, -math.pi * mean * first
    discriminant = half_b**2 - a * ((math.pi - 1) * mean * mean - variance)
    s = (math.sqrt(discriminant) - half_b) / a if discriminant >= 0 else math.nan
    if not (s > 0 and mean - s * first > 0):
        raise ValueError(
            f"no SELU has the fixed point {(mean, variance)}; "
            "move the mean nearer to 0, or raise the variance"
        )
    return -s
