import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxnet_init as jx
from tests.support import assert_close, normals, scrambled, with_gradients

X = normals(6, 4)
BLOCK = jx.Residual(jx.Sequential(jx.Dense(4, 4), jx.BatchNorm(4), jx.Activation("tanh")))


def unstacked(tree):
    return {f"residual_{i}": jax.tree.map(lambda array, i=i: array[i], tree) for i in range(3)}


@pytest.mark.parametrize("remat", [False, True])
@pytest.mark.parametrize("train", [False, True])
def test_it_is_its_slices_in_turn(key, remat, train):
    spec, chain = jx.Repeat(BLOCK, 3, remat=remat), jx.Sequential(*[BLOCK] * 3)
    params, state = scrambled(jx.init(spec, key)), jax.tree.map(abs, scrambled(jx.init_state(spec)))

    def scanned(params, x):
        y, moved = jx.apply_with_state(spec, params, state, x, train=train)
        return y, unstacked(moved)

    def chained(params, x):
        return jx.apply_with_state(chain, unstacked(params), unstacked(state), x, train=train)

    assert_close(scanned(params, X), chained(params, X))
    assert_close(*(with_gradients(lambda *a, f=f: f(*a)[0], params, X) for f in (scanned, chained)))


@pytest.mark.parametrize("remat", [False, True])
def test_every_slice_has_its_own_noise(key, remat):
    spec = jx.Repeat(jx.Repeat(jx.GaussianNoise(1.0), 3, remat=remat), 4)
    y = jx.apply(spec, {}, np.zeros(20000, np.float32), key=key, train=True)
    assert float(y.var()) == pytest.approx(12, rel=0.05)  # any shared draw would add to this


def test_it_adds_no_level_and_is_not_unwrapped():
    layer = jx.Dense(4, 4, use_bias=False)
    net = jx.Sequential(
        jx.Repeat(layer, 2),
        jx.Repeat(jx.Frozen(layer.replace(name="inner")), 2),
        jx.Frozen(jx.Repeat(layer, 2, name="own")),
    )
    assert jx.param_keys(net) == ["dense_0/kernel", "inner/kernel", "own/kernel"]
    assert jx.unwrap(net.layers[2]) == jx.Repeat(layer, 2, name="own")


def test_the_program_does_not_grow_with_depth(key):
    def lines(n):
        spec = jx.Repeat(jx.Sequential(jx.Dense(4, 4), jx.Dropout(0.1)), n)
        loss = jax.grad(lambda params: jx.apply(spec, params, X, key=key, train=True).sum())
        return jax.jit(loss).lower(jx.init(spec, key)).as_text().count("\n")

    assert lines(10) == lines(1000)


def test_remat_keeps_less_for_the_backward_pass(key):
    def kept(remat):
        spec = jx.Repeat(
            jx.Sequential(*[jx.Dense(4, 4), jx.Activation("tanh")] * 4), 8, remat=remat
        )
        _, pull_back = jax.vjp(lambda p: jx.apply(spec, p, normals(500, 4)), jx.init(spec, key))
        return sum(array.size for array in jax.tree.leaves(pull_back))

    assert kept(True) < kept(False) / 4


def test_eager_calls_compile_once(key, compiles):
    def call():
        spec = jx.Repeat(jx.Sequential(jx.Dense(4, 4), jx.Dropout(0.1)), 5)
        return jx.apply(spec, jx.init(spec, key), X, key=key, train=True)

    call()
    compiles.clear()
    call()
    assert not compiles


def test_a_narrow_input_is_promoted_as_in_a_chain(key):
    spec, x = jx.Repeat(jx.Dense(4, 4), 2), jnp.asarray(X, jnp.bfloat16)
    with jax.numpy_dtype_promotion("standard"):
        y = jx.apply(spec, jx.init(spec, key), x)
    assert_close(y, jx.apply(spec, jx.init(spec, key), x.astype(np.float32)))


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (jx.Dense(4, 3), r"^dense_0: Repeat .* turns shape \(6, 4\) into \(6, 3\)"),
        (jx.Sequential(jx.Dense(5, 4), name="block"), "^block/dense_0: .*in_features is 5"),
        (jx.Dropout(0.5), "^dropout_0: .*pass key="),
    ],
)
def test_bad_input(key, layer, message):
    net = jx.Sequential(jx.Repeat(layer, 2))
    with pytest.raises(ValueError, match=message):
        jx.apply(net, jx.init(net, key), X, train=True)


class TestEach:
    def test_stochastic_depth_rises(self, key):
        def block(_, i):
            return jx.Residual(jx.Dropout(i / 2, broadcast_dims=(1,)))

        spec = jx.Repeat(block(None, 0), 3, each=block)
        for call in (jx.apply, jax.jit(jx.apply, static_argnames="train")):
            y = np.asarray(call(spec, {}, np.ones((400, 2), np.float32), key=key, train=True))
            # The first branch always adds x, the second 2 x half of the time, and the third never.
            assert set(y.ravel()) == {2, 6}
            assert 0.4 < (y == 6).mean() < 0.6

    def test_rates_fall_by_layer_in_nested_stacks(self, key):
        inner = jx.Repeat(jx.Dense(2, 2), 3, each=lambda layer, i: jx.Scaled(layer, lr=0.5**i))
        spec = jx.Repeat(jx.Repeat(inner, 1), 2, each=lambda layer, i: jx.Scaled(layer, lr=1 + i))
        params, tx = jx.init(spec, key), jx.optimizer(spec, optax.sgd(1.0))
        updates, _ = tx.update(jax.tree.map(np.ones_like, params), tx.init(params), params)
        expected = [[-1, -0.5, -0.25], [-2, -1, -0.5]]
        assert updates["kernel"][:, 0, :, 1, 1].tolist() == expected
        assert updates["bias"][:, 0, :, 0].tolist() == expected

    def test_a_weight_norm_outside_takes_each_slices_rate(self, key):
        spec = jx.WeightNorm(jx.Repeat(jx.Dense(2, 2), 3, each=lambda x, i: jx.Scaled(x, lr=i)))
        params, tx = jx.init(spec, key), jx.optimizer(spec, optax.sgd(1.0))
        updates, _ = tx.update(jax.tree.map(np.ones_like, params), tx.init(params), params)
        assert updates["kernel_norm"].tolist() == [[0, 0], [-1, -1], [-2, -2]]

    def test_slices_start_by_their_own_initializers(self, key):
        def start(layer, i):
            rules = {"kernel": jx.initializers.normal(10.0**i)}
            return jx.WithInit(layer.replace(bias_init=jx.initializers.constant(float(i))), rules)

        params = jx.init(jx.Repeat(jx.Repeat(jx.Dense(32, 32), 3, each=start), 2), key)
        assert params["bias"][..., 0].tolist() == [[0, 1, 2]] * 2
        np.testing.assert_allclose(params["kernel"].std((2, 3)), [[1, 10, 100]] * 2, rtol=0.1)

    def test_what_one_scan_cannot_run_is_refused(self):
        layer = jx.Activation("relu")
        with pytest.raises(ValueError, match=r"Activation\('tanh'\) for slice 1"):
            jx.Repeat(layer, 2, each=lambda _, i: jx.Activation(["relu", "tanh"][i]))
        with pytest.raises(ValueError, match="pass each= again"):
            jx.Repeat(layer, 2, each=lambda layer, _: layer).replace(layer=jx.Activation("tanh"))

        def bounded(layer, i):
            return jx.Constrained(layer, jx.constraints.max_norm(1 + i))

        with pytest.raises(ValueError, match=r"kernel: .* different constraints"):
            jx.describe(jx.Repeat(jx.Dense(2, 2), 2, each=bounded))
