"""`Scaled` and `Constrained` in half precision, and under optimizers with a state of their own."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import contrib

import jaxnet_init as jx
from jaxnet_init import constraints
from tests.support import assert_close, normals

DENSE = jx.Dense(4, 3, use_bias=False)
START, GOAL = normals(4, 3), 3 * normals(4, 3, seed=1)

pytestmark = pytest.mark.usefixtures("users_settings")


def loss(params):
    return jnp.square(params["kernel"] - GOAL).mean()


def train(tx, steps=12, start=START, grad=lambda params, _: jax.value_and_grad(loss)(params)):
    @jax.jit
    def step(params, state):
        value, grads = grad(params, state)
        updates, state = tx.update(grads, state, params, value=value, grad=grads, value_fn=loss)
        return optax.apply_updates(params, updates), state

    tx = optax.with_extra_args_support(tx)
    params = {"kernel": jnp.asarray(start)}
    state = tx.init(params)
    for _ in range(steps):
        params, state = step(params, state)
    return params, state


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
@pytest.mark.parametrize("size", [1e-4, 1, 300])
@pytest.mark.parametrize(
    ("constraint", "low", "high"),
    [
        (constraints.unit_norm(), 1, 1),
        (constraints.max_norm(0.5), 0, 0.5),
        (constraints.min_max_norm(0.25, 2.0), 0.25, 2),
    ],
)
def test_a_constraint_lands_within_one_rounding(dtype, size, constraint, low, high):
    start = (size * START).astype(dtype)
    after = train(jx.optimizer(jx.Constrained(DENSE, constraint), optax.sgd(0.0)), 1, start)[0]
    norms = np.linalg.norm(np.float64(start), axis=0, keepdims=True)
    expected = np.float64(start) * norms.clip(low, high) / norms
    assert after["kernel"].dtype == dtype
    np.testing.assert_allclose(np.float64(after["kernel"]), expected, jnp.finfo(dtype).eps, 1e-4)


def test_a_factor_too_small_for_float16_still_counts():
    tx = jx.optimizer(jx.Scaled(DENSE, lr=1e-8), optax.sgd(1.0))
    grads = {"kernel": jnp.full((4, 3), 5e4, jnp.float16)}
    update = tx.update(grads, tx.init(grads))[0]["kernel"]
    np.testing.assert_allclose(update, -5e-4, rtol=2e-3)


@pytest.mark.parametrize(
    "make",
    [
        contrib.schedule_free_sgd,
        contrib.schedule_free_adamw,
        lambda rate: optax.chain(optax.clip(1.0), contrib.schedule_free_adamw(rate, 3)),
        lambda rate: optax.MultiSteps(contrib.schedule_free_sgd(rate), 2),
        contrib.dog,
        contrib.muon,
        optax.adafactor,
        optax.lion,
    ],
)
def test_scaled_is_a_factor_on_the_rate(make):
    ours = train(jx.optimizer(jx.Scaled(DENSE, lr=0.1), make(0.5)))[0]
    assert_close(ours, train(make(0.05))[0], 1e-5)


@pytest.mark.parametrize("make", [contrib.prodigy, contrib.cocob, contrib.madgrad])
def test_scaled_is_refused_where_it_could_not_be(make):
    with pytest.raises(ValueError, match=r"keeps a copy of 'kernel'.*optax\.partition"):
        train(jx.optimizer(jx.Scaled(DENSE, lr=0.1), make(1.0)))
    undecayed = jx.optimizer(jx.Scaled(DENSE, decay=False), make(1.0))
    assert_close(train(undecayed)[0], train(make(1.0))[0])


def test_a_schedule_free_average_stays_inside_a_constraint_and_finds_the_best_point_there():
    spec = jx.Constrained(DENSE, constraints.non_negative())
    params, state = train(jx.optimizer(spec, contrib.schedule_free_sgd(3.0)), 400, abs(START))
    average = contrib.schedule_free_eval_params(state, params)["kernel"]
    assert average.min() > -1e-4
    np.testing.assert_allclose(average, GOAL.clip(0), atol=0.05)


def test_a_line_search_does_not_reuse_the_gradient_of_a_point_that_was_not_taken():
    tx, stored = (
        jx.optimizer(jx.Scaled(DENSE, lr=0.5), optax.lbfgs()),
        optax.value_and_grad_from_state,
    )
    reusing = train(tx, 4, grad=lambda params, state: stored(loss)(params, state=state))[0]
    assert_close(reusing, train(tx, 4)[0])


def test_half_precision_around_a_transformation_that_may_skip_a_step():
    spec = jx.Constrained(DENSE, constraints.unit_norm())
    tx = jx.optimizer(spec, optax.apply_if_finite(optax.sgd(0.1), 1))
    kernel = train(tx, 2, START.astype(jnp.bfloat16))[0]["kernel"]
    np.testing.assert_allclose(np.linalg.norm(np.float32(kernel), axis=0), 1, atol=0.01)
