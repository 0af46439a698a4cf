import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen

import jaxnet_init as jx
from tests.support import assert_close, assert_like_flax, normals, run, scrambled, with_gradients

NORMS = [jx.LayerNorm(8), jx.RMSNorm(8), jx.GroupNorm(8, 2), jx.BatchNorm(8)]


@pytest.mark.parametrize("shape", [(5, 64), (2, 3, 4, 64)])
@pytest.mark.parametrize(
    ("spec", "module"),
    [
        (jx.LayerNorm(64), linen.LayerNorm()),
        (jx.LayerNorm(64, epsilon=0.1, use_bias=False), linen.LayerNorm(0.1, use_bias=False)),
        (jx.LayerNorm(64, use_scale=False), linen.LayerNorm(use_scale=False)),
        (jx.RMSNorm(64), linen.RMSNorm()),
        (jx.GroupNorm(64, 4), linen.GroupNorm(4)),
    ],
)
def test_norms_are_flaxs(key, spec, module, shape):
    x = normals(*shape) / 100  # small enough for epsilon to show
    assert_like_flax(spec, module, x, tolerance=2e-4)
    with jax.numpy_rank_promotion("allow"):
        chex.assert_trees_all_equal(jx.init(spec, key), module.init(key, x)["params"])


@pytest.mark.parametrize("train", [True, False])
@pytest.mark.parametrize("shape", [(5, 4), (2, 3, 5, 4)])
def test_batch_norm_is_flaxs(key, shape, train):
    spec, module, x = jx.BatchNorm(4), linen.BatchNorm(not train), normals(*shape) + 1
    chex.assert_trees_all_equal(jx.init_state(spec), module.init(key, x)["batch_stats"])
    params, state = scrambled(jx.init(spec, key)), jax.tree.map(abs, scrambled(jx.init_state(spec)))

    def ours(params, x):
        return jx.apply_with_state(spec, params, state, x, train=train)

    def flaxs(params, x):
        y, moved = module.apply({"params": params, "batch_stats": state}, x, mutable="batch_stats")
        return y, moved["batch_stats"]

    assert_close(ours(params, x), flaxs(params, x), 1e-5)
    assert_close(*(with_gradients(lambda *a, f=f: f(*a)[0], params, x) for f in (ours, flaxs)))


@pytest.mark.parametrize("spec", [NORMS[0], *NORMS[2:]])
def test_a_large_mean_does_not_cancel_the_variance(key, spec):
    params, x = jx.init(spec, key), normals(16, 3, 8)
    assert_close(run(spec, params, x + 5000, train=True), run(spec, params, x, train=True), 0.01)


@pytest.mark.parametrize("spec", NORMS)
def test_float16_squares_do_not_overflow(key, spec):
    x = normals(16, 3, 8)
    y = run(spec, jx.init(spec, key, dtype=jnp.float16), np.float16(x * 10000), train=True)
    assert_close(np.float32(y), run(spec, jx.init(spec, key), x, train=True), 0.01)


def test_statistics_stay_float32_beside_half_parameters(key):
    spec = jx.BatchNorm(1, momentum=0.999)
    params, x = jx.init(spec, key, dtype=jnp.bfloat16), jnp.ones((2, 1), jnp.bfloat16)
    _, state = jx.apply_with_state(spec, params, jx.init_state(spec), x, train=True)
    assert state["var"].item() == pytest.approx(0.999)


@pytest.mark.parametrize("batch", [0, 2])
def test_a_batch_without_real_steps_leaves_the_statistics(key, batch):
    spec, mask = jx.BatchNorm(4), np.zeros((batch, 3), bool) if batch else None
    state = scrambled(jx.init_state(spec))
    x = normals(batch, 3, 4)
    y, after = jx.apply_with_state(spec, jx.init(spec, key), state, x, train=True, mask=mask)
    chex.assert_trees_all_equal(after, state)
    assert not y.any()


def test_bad_input(key):
    with pytest.raises(ValueError, match="num_groups is 32; make it divide features, 8"):
        jx.GroupNorm(8)
    with pytest.raises(ValueError, match=r"momentum is 1\.5"):
        jx.BatchNorm(8, momentum=1.5)
    for spec in NORMS:
        with pytest.raises(ValueError, match=r"shape \(3, 1\), but features is 8"):
            run(spec, jx.init(spec, key), normals(3, 1))
    with pytest.raises(ValueError, match=r"shape \(8,\); pass \(batch"):
        run(NORMS[3], jx.init(NORMS[3], key), normals(8), train=True)
