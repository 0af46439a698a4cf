"""A float32 uniform has only 2²³ values, so the fitted quantiles are checked on all of them."""

import jax
import numpy as np
import pytest
from scipy import special, stats

from jaxnet_init.random import distributions


@pytest.fixture(scope="module")
def every_uniform():
    return np.arange(2**23, dtype=np.float32) / np.float32(2**23)


def standard(distribution, u, *bounds):
    return np.asarray(jax.jit(distribution)(u, np.float32(1), np.float32(0), *bounds))


def test_normal_on_every_input(every_uniform):
    ours = standard(distributions.normal, every_uniform)
    true = special.ndtri(every_uniform.astype(np.float64) + 2.0**-25)
    by_jax = jax.jit(distributions.exact_standard_normal)(every_uniform)
    assert np.abs(ours - true).max() < 3e-6
    assert np.abs(ours - by_jax).max() < 1e-4


def test_two_sigma_normal_on_every_input(every_uniform):
    ours = standard(distributions.two_sigma_normal, every_uniform)
    true = special.ndtri(stats.norm.cdf(-2) + every_uniform * np.float64(special.erf(2**0.5)))
    assert np.abs(ours - true).max() < 2e-6
    assert np.abs(ours).max() < 2


@pytest.mark.parametrize("bounds", [(-1.0, 3.0), (-40.0, 40.0)])
def test_any_truncation_on_every_input(every_uniform, bounds):
    ours = standard(distributions.truncated_normal, every_uniform, *bounds)
    low, high = special.ndtr(bounds)
    true = special.ndtri(low + every_uniform * (high - low))
    # Further out, rounding the probability moves the value.
    assert np.abs(ours - true)[np.abs(true) < 3].max() < 3e-5
    assert bounds[0] < ours.min() < ours.max() < bounds[1]


def test_the_exact_normal_is_jaxs_to_the_bit(key):
    ours = jax.jit(distributions.exact_standard_normal)(jax.random.uniform(key, (10**5,)))
    np.testing.assert_array_equal(ours, jax.random.normal(key, (10**5,)))
