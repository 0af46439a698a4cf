"""The rarest draws: keys are chosen so that a uniform number is at an end of its range."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from jaxnet_init import initializers

SEEDS = (780233, 385443, 43692, 493805, 262581)
SHAPE = (8, 8)

# Half the gap between two uniform numbers in float32. No draw can be rarer.
RAREST = 2.0**-25


def draws(init, dtype=jnp.float32):
    return np.float64([init(jax.random.key(seed), SHAPE, dtype) for seed in SEEDS])


def test_these_keys_reach_both_ends():
    u = draws(jax.random.uniform)
    assert (u.min(), u.max()) == (0, 1 - 2.0**-23)


@pytest.mark.parametrize(
    ("init", "law"),
    [
        (initializers.normal(2.0, mean=1.0), stats.norm(1, 2)),
        (initializers.uniform(3.0), stats.uniform(0, 3)),
        (initializers.log_normal(0.5), stats.lognorm(0.5)),
        (initializers.truncated_normal(1.0), stats.truncnorm(-2, 2)),
        (initializers.truncated_normal(1e-3, lower=-2000, upper=2000), stats.norm(0, 1e-3)),
        (initializers.truncated_normal(1.0, lower=0, upper=50), stats.halfnorm()),
        (initializers.truncated_normal(1.0, lower=-50, upper=1), stats.truncnorm(-50, 1)),
        (initializers.binomial(1000, 0.5), stats.binom(1000, 0.5)),
        (initializers.binomial(100_000, 1e-5), stats.binom(100_000, 1e-5)),
        (initializers.sparse(0.1, 1.0), stats.norm()),
        (initializers.variance_scaling(8.0, "fan_in", "normal"), stats.norm()),
        (initializers.he_uniform(), stats.uniform(-(0.75**0.5), 2 * 0.75**0.5)),
        (initializers.he_normal(), stats.truncnorm(-2, 2, scale=0.5 / 0.87962566)),
    ],
    ids=lambda each: repr(each) if callable(each) else "",
)
@pytest.mark.parametrize("compiled", [False, True])
def test_no_draw_is_further_out_than_its_chance_allows(init, law, compiled):
    values = draws(jax.jit(init, static_argnums=(1, 2)) if compiled else init)
    slack = 1e-3 * law.std()
    assert law.ppf(RAREST) - slack <= values.min() < values.max() <= law.isf(RAREST) + slack


@pytest.mark.parametrize(
    "make",
    [
        initializers.normal,
        lambda size: initializers.uniform(4 * size),
        lambda size: initializers.log_normal(np.log(5 * size) / 5),
        lambda size: initializers.truncated_normal(size, lower=-9, upper=9),
        lambda size: initializers.sparse(0.1, size),
        lambda size: initializers.variance_scaling(8 * size**2, "fan_in", "normal"),
    ],
)
def test_a_tail_that_the_dtype_cannot_hold_is_refused_for_every_key(key, make):
    with pytest.raises(ValueError, match=r"overflow float16.*wider dtype"):
        make(2e4)(key, SHAPE, jnp.float16)
    assert np.isfinite(draws(make(2e3), jnp.float16)).all()


def test_counts_that_the_dtype_cannot_hold_are_refused(key):
    with pytest.raises(ValueError, match="overflow int8"):
        initializers.binomial(240, 0.5)(key, SHAPE, jnp.int8)
