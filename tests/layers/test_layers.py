import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from scipy import special

import jaxnet_init as jx
from tests.support import assert_close, assert_like_flax, assert_like_torch, normals


@pytest.mark.parametrize("use_bias", [True, False])
@pytest.mark.parametrize("leading", [(), (0,), (5,), (2, 3)])
def test_dense_is_flaxs(use_bias, leading):
    spec = jx.Dense(4, 3, use_bias=use_bias)
    assert_like_flax(spec, linen.Dense(3, use_bias), normals(*leading, 4))


def test_prelu_is_flaxs(key):
    assert_like_flax(jx.PReLU(), linen.PReLU(), normals(5, 4))
    assert_close(jx.init(jx.PReLU(), key), linen.PReLU().init(key, normals(4))["params"])


def test_prelu_by_feature_is_pytorchs():
    assert_like_torch(
        jx.PReLU(4), lambda params, x: x.prelu(params["negative_slope"]), normals(5, 4)
    )


@pytest.mark.parametrize(
    ("function", "formula"),
    [
        ("selu", lambda x: 1.0507009874 * np.where(x > 0, x, 1.6732632424 * np.expm1(x))),
        ("gelu", lambda x: x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)))),
        ("gelu_exact", lambda x: x * special.ndtr(x)),
        (jnp.sin, np.sin),
    ],
)
def test_activations(function, formula):
    x = 2 * normals(100)
    np.testing.assert_allclose(jx.apply(jx.Activation(function), {}, x), formula(x), atol=2e-6)


def test_jaxs_own_activations_pickle_to_equal_specs():
    assert pickle.loads(pickle.dumps(jx.Activation(jax.nn.relu))) == jx.Activation("relu")


def test_a_dropout_layer_uses_the_key_for_its_path(key):
    net, x = jx.Sequential(jx.AlphaDropout(0.2), jx.AlphaDropout(0.3, name="b")), normals(99)
    expected = jx.alpha_dropout(jx.key_for(key, "alpha_dropout_0"), x, 0.2)
    expected = jx.alpha_dropout(jx.key_for(key, "b"), expected, 0.3)
    np.testing.assert_array_equal(jx.apply(net, {}, x, key=key, train=True), expected)
    np.testing.assert_array_equal(jx.apply(net, {}, x), x)


def test_vmap_sweeps_rates(key):
    def run(rate):
        return jx.apply(jx.AlphaDropout(rate), {}, normals(50), key=key, train=True)

    rates = np.float32([0, 0.5, 1])
    np.testing.assert_allclose(jax.vmap(run)(rates), [run(rate) for rate in rates], atol=1e-6)


def test_a_deep_selu_network_normalises_itself(key):
    net = jx.Sequential(*[jx.Dense(256, 256), jx.Activation("selu"), jx.AlphaDropout(0.1)] * 32)
    y = jx.apply(net, jx.init(net, key), 3 * normals(200, 256), key=key, train=True)
    assert float(y.mean()) == pytest.approx(0, abs=0.05)
    assert float(y.var()) == pytest.approx(1, abs=0.1)


DENSE = jx.Dense(1, 1)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: jx.Dense(-3, 2, name="a"),
            ValueError,
            "^Dense 'a': in_features is -3; pass .*1 or more",
        ),
        (lambda: jx.Dense(3, 0), ValueError, "out_features is 0"),
        (lambda: jx.Dense(3, 2.0), TypeError, "out_features is 2.0; pass a Python integer"),
        (lambda: jx.Dense(True, 2), TypeError, "in_features is True"),
        (lambda: jx.Dense(3, 2, use_bias="no"), TypeError, "use_bias is 'no'"),
        (lambda: jx.Dense(3, 2, name="a/b"), ValueError, "name is 'a/b'"),
        (lambda: jx.Dense(3, 2, name=""), ValueError, "name is ''"),
        (lambda: jx.AlphaDropout(1.5), ValueError, r"^AlphaDropout: rate is 1.5; .*\[0, 1\]"),
        (lambda: jx.Activation("sellu"), ValueError, "did you mean 'selu'"),
        (lambda: jx.Activation(DENSE), ValueError, r"function is Dense\(1, 1\)"),
        (lambda: jx.Sequential([DENSE, DENSE]), TypeError, r"jx\.Sequential\(\*layers\)"),
        (lambda: jx.Sequential(DENSE, jax.nn.relu), TypeError, r"layer 1 is .*jx\.Activation"),
        (
            lambda: jx.Sequential(DENSE, jx.Frozen(DENSE.replace(name="dense_0")), name="net"),
            ValueError,
            "^Sequential 'net': layers 0 and 1 have the duplicate name 'dense_0'; .*name=",
        ),
    ],
)
def test_bad_input_fails_at_construction(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_an_id_too_large_for_jax_finds_no_other_row(key):
    spec = jx.Embedding(10, 4)
    with pytest.raises(ValueError, match=r"^apply: .*4294967297 overflow int32"):
        jx.apply(spec, jx.init(spec, key), np.array([2**32 + 1]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jx.Conv(1, 8, (3, 3), stride=2), r"^Conv: .*'stride'; did you mean 'strides'"),
        (lambda: jx.LayerNorm(8, eps=1e-5), r"^LayerNorm: .*'eps'; did you mean 'epsilon'"),
        (lambda: jx.Dense(8), r"^Dense: missing .*'out_features'; it takes in_features, out_f"),
        (lambda: jx.apply(jx.RMSNorm(3, use_scale=False), {}, np.ones((2, 3, 5))), "moveaxis"),
    ],
)
def test_habits_from_other_libraries_get_a_repair(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
