"""`apply`, and the protocol that users' layers and wrappers see."""

import chex
import flax
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnet_init as jx
from tests.support import Centre, Jitter, Stack, normals

NET = jx.Sequential(jx.Sequential(jx.Dense(4, 3), jx.AlphaDropout(0.5), name="body"))
X = normals(6, 4)


def test_a_tree_that_does_not_fit_is_refused_by_path(key):
    params = jx.init(NET, key)
    params["body"]["dense_0"] = {"weight": jnp.ones((4, 3)), "bias": jnp.ones(1)}
    with pytest.raises(ValueError, match="params does not fit the spec") as raised:
        jx.apply(NET, params, X)
    assert "lacks 'body/dense_0/kernel'" in str(raised.value)
    assert "no place for 'body/dense_0/weight'" in str(raised.value)
    assert "float32[1] at 'body/dense_0/bias', where shape (3,)" in str(raised.value)


def test_any_mapping_of_any_arrays_fits(key):
    params = jx.init(NET, key)
    stored = flax.core.freeze(jax.device_get(params))
    np.testing.assert_array_equal(jx.apply(NET, stored, X), jx.apply(NET, params, X))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"train": True}, ValueError, "^body/alpha_dropout_0: .*pass key="),
        ({"key": 0}, TypeError, r"key is 0.*jax\.random\.key\(0\)"),
        ({"x": X[:, :3]}, ValueError, r"^body/dense_0: .*shape \(6, 3\), but in_features is 4"),
        ({"params": None}, ValueError, "lacks 'body/dense_0/kernel'"),
        ({"spec": [NET]}, TypeError, r"no forward pass.*jx\.Sequential"),
        ({"spec": jx.Frozen(jx.Param(()))}, TypeError, "no forward pass"),
    ],
)
@pytest.mark.parametrize("transform", [lambda f: f(), jax.make_jaxpr], ids=["eager", "traced"])
def test_bad_input(key, transform, changes, error, message):
    arguments = {"spec": NET, "params": jx.init(NET, key), "x": X, **changes}
    with pytest.raises(error, match=message):
        transform(lambda: jx.apply(**arguments))()


def test_statistics_live_apart_and_move_only_in_training(key):
    net = jx.Sequential(Centre(4), jx.Frozen(Centre(4, name="fixed")))
    params, state = jx.init(net, key), jx.init_state(net)
    assert jx.param_keys(net) == ["centre_0/scale", "fixed/scale"]
    with pytest.raises(ValueError, match=r"'centre_0/mean'.*apply_with_state"):
        jx.apply(net, params, X)
    chex.assert_trees_all_equal(jx.apply_with_state(net, params, state, X)[1], state)
    run = jax.jit(jx.apply_with_state, static_argnames="train")
    _, moved = run(net, params, state, X, train=True)
    np.testing.assert_allclose(moved["centre_0"]["mean"], X.mean(0) / 2, atol=1e-6)
    assert not moved["fixed"]["mean"].any()
    y, _ = run(net, params, moved, X)
    np.testing.assert_allclose(y, X - X.mean(0) / 2, atol=1e-6)


def test_the_mask_reaches_every_layer(key):
    net, mask = jx.Sequential(jx.TimeDistributed(Centre(4, 0.0))), np.arange(6)[None] < 2
    _, state = jx.apply_with_state(
        net, jx.init(net, key), jx.init_state(net), X[None], train=True, mask=mask
    )
    np.testing.assert_allclose(jax.tree.leaves(state)[0], X[:2].mean(0), atol=1e-6)


def test_each_wrapper_has_its_own_key_and_leaves_the_layers_alone(key):
    x = np.zeros(5000, np.float32)
    specs = [jx.AlphaDropout(0.5)]
    specs += [Jitter(specs[0]), Jitter(Jitter(specs[0]))]
    outputs = [jx.apply(spec, {}, x, key=key, train=True) for spec in specs]
    draws = np.diff(outputs, axis=0, prepend=0)
    np.testing.assert_allclose(draws[1:].std(axis=1), 1, atol=0.04)
    np.testing.assert_allclose(np.corrcoef(draws), np.eye(3), atol=0.05)


def test_a_wrapper_can_stack_and_scan(key):
    block = jx.Sequential(jx.Dense(4, 4), jx.AlphaDropout(0.5))
    params, expected = jx.init(Stack(block, 3), key), X
    assert jx.describe(Stack(block, 3))["dense_0/kernel"].fan_in == 4
    for index, slice_key in enumerate(jax.random.split(jx.key_for(key, "/"), 3)):
        share = jax.tree.map(lambda array, index=index: array[index], params)
        expected = jx.apply(block, share, expected, key=slice_key, train=True)
    np.testing.assert_allclose(
        jx.apply(Stack(block, 3), params, X, key=key, train=True), expected, atol=1e-5
    )


def test_a_wrapper_can_fill_in_add_and_drop_params(key):
    class Edited(jx.Wrapper):
        def edit(self, table):
            ones = jx.initializers.ones
            kept = {
                path: p.replace(init=p.init or ones) for path, p in table.items() if path != "bias"
            }
            return kept | {"extra/gain": jx.Param((), ones)}

    assert jx.init(Edited(jx.Dense(1, 1)), key) == {"kernel": 1, "extra": {"gain": 1}}
    assert jx.init(Edited(jx.Dense(1, 1, kernel_init=jx.initializers.zeros)), key)["kernel"] == 0


def test_a_layer_can_hold_params_and_layers(key):
    class Gated(jx.Layer):
        body: jx.Layer = jx.leaf()

        def parts(self):
            return {"gate": jx.Param((), jx.initializers.constant(2.0)), "body": self.body}

        def forward(self, params, x, ctx):
            return x + params["gate"] * ctx.call("body", params, x)

    spec = Gated(jx.Dense(4, 4, kernel_init=jx.initializers.identity()))
    assert jx.param_keys(spec) == ["gate", "body/kernel", "body/bias"]
    np.testing.assert_allclose(jx.apply(spec, jx.init(spec, key), X), 3 * X, rtol=1e-6)


def test_mistakes_in_a_users_layer_are_named(key):
    class Broken(jx.Layer):
        declared: object = jx.leaf()

        def parts(self):
            return self.declared

    with pytest.raises(TypeError, match=r"^broken_0: part 'w' is \(2, 2\)"):
        jx.describe(jx.Sequential(Broken({"w": (2, 2)})))
    with pytest.raises(TypeError, match=r"parts\(\) returned None"):
        jx.describe(Broken(None))
    with pytest.raises(NotImplementedError, match="Broken must define forward"):
        jx.apply(Broken({}), {}, X)


@pytest.mark.parametrize("dtype", [np.int32, np.float32])
def test_a_traced_mask_of_other_numbers_than_0_and_1_gives_nan(dtype):
    x, mask = np.arange(3.0).reshape(1, 3, 1), np.array([[0, 1, 1]], dtype)
    pool = jax.jit(lambda mask: jx.apply(jx.GlobalAvgPool(), {}, x, mask=mask))
    assert pool(mask).item() == 1.5
    assert np.isnan(pool((mask - 1) * 10_000).item())


@pytest.mark.parametrize("name", ["state", "cache"])
def test_an_argument_of_another_call_is_sent_there(name):
    with pytest.raises(TypeError, match=rf"call jx.apply_with_{name}\(spec, params, {name}, x\)"):
        jx.apply(jx.Activation("relu"), {}, np.ones(2), **{name: {}})
