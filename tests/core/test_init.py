import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnet_init as jx
from jaxnet_init import initializers
from tests.support import by_path


def test_each_parameter_is_jaxs_draw_with_its_own_key(key):
    net = jx.Sequential(jx.Dense(30, 20), jx.Activation("selu"), jx.Dense(20, 10, name="head"))
    params = jx.init(net, key)
    assert list(params) == ["dense_0", "head"]
    for name, shape in {"dense_0": (30, 20), "head": (20, 10)}.items():
        expected = jax.nn.initializers.lecun_normal()(jx.key_for(key, f"{name}/kernel"), shape)
        np.testing.assert_allclose(params[name]["kernel"], expected, atol=1e-6)
        np.testing.assert_array_equal(params[name]["bias"], np.zeros(shape[1]))
    assert all(isinstance(array, jax.Array) for array in jax.tree.leaves(params))


def test_neighbours_and_wrappers_change_nothing(key):
    dense = jx.Dense(5, 5)
    alone = jx.init(jx.Sequential(dense), key)["dense_0"]
    crowd = jx.Sequential(
        jx.Dense(900, 900, name="a"), jx.AlphaDropout(0.1), jx.Frozen(dense), dense, name="root"
    )
    chex.assert_trees_all_equal(jx.init(crowd, key)["dense_0"], alone)


def test_similar_paths_and_one_initializer_give_independent_weights(key):
    param = jx.Param((2500,), initializers.normal())
    spec = {"block1": {"11": param, "1": param}, "block11": {"1": param}, "block111": param}
    correlations = np.corrcoef(jax.tree.leaves(jx.init(spec, key)))
    assert np.abs(correlations - np.eye(4)).max() < 0.08


def test_a_legacy_key_gives_the_same_parameters(key):
    spec = jx.Dense(3, 3)
    for run in (jx.init, jax.jit(jx.init)):
        chex.assert_trees_all_close(run(spec, jax.random.PRNGKey(7)), jx.init(spec, key))


def test_the_nearest_dtype_wins(key):
    spec = {
        "own": jx.Param((2, 2), initializers.normal(dtype=jnp.bfloat16), dtype=jnp.float32),
        "init": jx.Param((2, 2), initializers.normal(dtype=jnp.bfloat16)),
        "open": jx.Param((2, 2)),
    }
    for dtype, expected in [
        (None, ["bfloat16", "float32", "float32"]),
        ("float16", ["float16", "float16", "float32"]),
    ]:
        assert [a.dtype.name for a in jax.tree.leaves(jx.init(spec, key, dtype=dtype))] == expected
        assert [p.dtype.name for p in jx.describe(spec, dtype=dtype).values()] == expected


def test_float64_is_opt_in_and_full_precision(key, x64):
    spec = jx.Param((50, 50))
    assert jx.init(spec, key).dtype == np.float32
    expected = jax.nn.initializers.lecun_normal()(jx.key_for(key, ""), (50, 50), np.float64)
    for run in (jx.init, jax.jit(jx.init, static_argnames="dtype")):
        np.testing.assert_allclose(
            run(spec, key, dtype=np.float64), expected, atol=1e-14, strict=True
        )


def test_float64_without_x64_is_refused(key):
    with pytest.raises(ValueError, match=r"^kernel: dtype is float64.*jax_enable_x64"):
        jx.init(jx.Dense(2, 2), key, dtype=np.float64)


def test_vmap_sweeps_scales(key):
    def make(scale):
        inits = [
            initializers.normal(scale),
            initializers.uniform(scale),
            initializers.constant(scale),
            initializers.orthogonal(scale),
            initializers.identity(scale),
            initializers.variance_scaling(scale**2, "fan_in", "truncated_normal"),
        ]
        return jx.init([jx.Param((3, 3), init) for init in inits], key)

    scales = np.float32([0.5, 1, 2])
    expected = [scales[:, None, None] * np.asarray(array) for array in make(1.0)]
    np.testing.assert_allclose(jax.vmap(make)(scales), expected, atol=1e-6)


def test_a_new_scale_or_rate_does_not_retrace(key):
    traces = []
    run = jax.jit(lambda spec: traces.append(1) or jx.init(spec, key))
    for scale in (0.1, 0.2):
        run([jx.Dense(2, 2, kernel_init=initializers.normal(scale)), jx.AlphaDropout(scale)])
    assert traces == [1]


def test_nothing_is_drawn_while_tracing(key):
    spec = jx.Dense(10**5, 10**5)
    assert jax.eval_shape(lambda: jx.init(spec, key))["kernel"].shape == (10**5, 10**5)


def test_ten_thousand_layers(key):
    net = jx.Sequential(*[jx.Dense(2, 2)] * 10_000)
    arrays = by_path(jx.init(net, key))
    assert len(arrays) == len(jx.param_keys(net)) == 20_000
    last = initializers.lecun_normal()(jx.key_for(key, "dense_9999/kernel"), (2, 2))
    np.testing.assert_array_equal(arrays["dense_9999/kernel"], last)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_init_lowers_for_accelerators(key, platform):
    spec = [jx.Dense(3, 5), jx.Dense(5000, 5000), jx.Param((4, 4), initializers.orthogonal())]
    exported = jax.export.export(jax.jit(lambda key: jx.init(spec, key)), platforms=[platform])(key)
    assert sum(aval.size for aval in exported.out_avals) == jx.num_params(spec)
