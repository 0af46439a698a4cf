import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, special, stats

import jaxnet_init as jx
from examples.gpt import gpt
from jaxnet_init import presets
from jaxnet_init.presets.moments import edge_of_chaos
from tests.support import assert_close, by_path, normals, peer

RELU, TANH = jx.Activation("relu"), jx.Activation("tanh")


def spreads(spec, preset, key):
    return {k: float(a.std()) for k, a in by_path(jx.init(jx.WithInit(spec, preset), key)).items()}


def expectation(function, variance=1.0):
    def integrand(z):
        return function(z * variance**0.5) * stats.norm.pdf(z)

    return integrate.quad(integrand, -12, 12, points=[-1, 0, 0.3, 1], epsabs=0, epsrel=1e-12)[0]


@pytest.mark.parametrize(
    ("activation", "formula"),
    [
        ("relu", lambda x: max(x, 0)),
        ("tanh", math.tanh),
        ("sigmoid", special.expit),
        ("hard_tanh", lambda x: np.clip(x, -1, 1)),
        ("gelu_exact", lambda x: x * special.ndtr(x)),
        (lambda x: jnp.maximum(x, 0.3), lambda x: max(x, 0.3)),
        (np.sign, np.sign),
    ],
)
def test_gain(activation, formula):
    assert jx.gain(activation) == pytest.approx(expectation(lambda x: formula(x) ** 2) ** -0.5)


def test_known_gains_and_under_jit():
    assert jx.gain("selu") == pytest.approx(1)
    assert jax.jit(lambda: jx.gain("leaky_relu"))() == pytest.approx((2 / 1.0001) ** 0.5)
    with pytest.raises(TypeError, match="depends on a traced value"):
        jax.jit(lambda slope: jx.gain(lambda x: slope * x))(2.0)


@pytest.mark.parametrize(
    ("activation", "message"),
    [("softmax", "elementwise"), (jnp.sum, "elementwise"), (jnp.zeros_like, "mean square is 0")],
)
def test_an_activation_without_a_gain(activation, message):
    with pytest.raises(ValueError, match=message):
        jx.gain(activation)


@pytest.mark.parametrize(
    ("preset", "activation", "square"),
    [(presets.he(), RELU, 2), (presets.self_normalizing(), jx.Activation("selu"), 1)],
)
def test_a_deep_stack_keeps_its_signal(key, preset, activation, square):
    net = jx.WithInit(jx.Repeat(jx.Sequential(activation, jx.Dense(1024, 1024)), 8), preset)
    params = jx.init(net, key)
    assert float(jnp.square(jx.apply(net, params, normals(64, 1024))).mean()) == pytest.approx(
        1, rel=0.25
    )
    values = np.asarray(params["dense_0"]["kernel"][0]).ravel()
    assert stats.kstest(values, stats.norm(0, (square / 1024) ** 0.5).cdf).pvalue > 0.001


def test_gpt2_is_transformers(key):
    library = peer("transformers")
    config = library.GPT2Config(vocab_size=300, n_positions=64, n_embd=128, n_layer=3, n_head=4)
    theirs = {k: v.std().item() for k, v in library.GPT2Model(config).state_dict().items()}
    ours = spreads(gpt(300, 64, 128, 4, 3, 0.0), presets.gpt2(), key)
    attention, mlp = "blocks/attention/body/multi_head_attention_0", "blocks/mlp/body"
    for path, name in {
        "tokens/embedding": "wte.weight",
        f"{attention}/value/kernel": "h.0.attn.c_attn.weight",
        f"{attention}/out/kernel": "h.0.attn.c_proj.weight",
        f"{mlp}/dense_0/kernel": "h.0.mlp.c_fc.weight",
        f"{mlp}/dense_1/kernel": "h.0.mlp.c_proj.weight",
        f"{mlp}/dense_1/bias": "h.0.mlp.c_proj.bias",
    }.items():
        assert ours[path] == pytest.approx(theirs[name], rel=0.04), path
    assert ours["positions/embedding"] == pytest.approx(0.01, rel=0.04)


def test_fixup(key):
    dense = jx.Dense(100, 100)
    two = jx.Residual(jx.Sequential(dense, RELU, jx.Frozen(dense), RELU), name="two")
    three = jx.Residual(jx.Sequential(dense, RELU, dense, RELU, dense), dense, name="three")
    net = jx.Sequential(dense, jx.Repeat(two, 15), three, dense.replace(name="head"), RELU)
    he, found = 0.02**0.5, spreads(net, presets.fixup(), key)
    expected = dict.fromkeys(found, 0) | {
        "dense_0/kernel": he,
        "two/body/dense_0/kernel": he / 4,
        "three/body/dense_0/kernel": he / 2,
        "three/body/dense_1/kernel": he / 2,
        "three/shortcut/kernel": he,
    }
    assert found == pytest.approx(expected, rel=0.03)
    headless = spreads(jx.Sequential(dense, three), presets.fixup(), key)
    assert headless["dense_0/kernel"] > 0 < headless["three/shortcut/kernel"]


def test_fixup_starts_every_block_as_the_identity(key):
    body = jx.Sequential(jx.MultiHeadAttention(4, 2), jx.Parallel(jx.Dense(4, 2), jx.Conv(4, 2, 3)))
    net, x = jx.WithInit(jx.Repeat(jx.Residual(body), 3), presets.fixup()), normals(2, 3, 4)
    assert_close(jx.apply(net, jx.init(net, key), x), x, 0)


@pytest.mark.parametrize(
    ("net", "message"),
    [
        (jx.Dense(1, 1), r"jx\.Residual"),
        (jx.Residual(jx.GRU(1, 1)), "no last layer to zero in the branch of 'body/.*kernel'"),
    ],
)
def test_fixup_needs_branches_that_it_can_zero(key, net, message):
    with pytest.raises(ValueError, match=message):
        jx.init(jx.WithInit(net, presets.fixup()), key)


@pytest.mark.parametrize("depth", [1, 30, 1000])
def test_the_critical_point_of_tanh(depth):
    gain, bias = edge_of_chaos("tanh", 1 / depth)
    assert gain**2 * expectation(lambda x: math.cosh(x) ** -4, 1 / depth) == pytest.approx(1)
    left = 1 / depth - gain**2 * expectation(lambda x: math.tanh(x) ** 2, 1 / depth)
    assert bias**2 == pytest.approx(left, rel=1e-4)


def test_other_critical_points():
    assert edge_of_chaos("relu", 0.01) == pytest.approx((2**0.5, 0))
    with pytest.raises(ValueError, match="no critical point"):
        edge_of_chaos("sigmoid", 0.01)


@pytest.mark.parametrize("layer", [jx.Dense(32, 32), jx.Conv(32, 32, 3, groups=2)])
def test_gradients_survive_500_critical_layers(key, layer):
    net, x = jx.Repeat(jx.Sequential(layer, TANH), 500), normals(4, 3, 32) / 500**0.5

    def gradient_scale(spec):
        _, pull_back = jax.vjp(lambda x: jx.apply(net, jx.init(spec, key), x), x)
        return float(pull_back(normals(*x.shape, seed=1))[0].std())

    critical = jx.WithInit(net, presets.critical("tanh"))
    assert jx.describe(critical) == jx.describe(
        critical.replace(rules=presets.critical("tanh", 500))
    )
    assert gradient_scale(critical) == pytest.approx(1, abs=0.3)
    assert gradient_scale(net) < 0.1


@pytest.mark.parametrize(
    "layer",
    [
        jx.Dense(20, 90),
        jx.Dense(90, 20),
        jx.Conv(20, 90, 3),
        jx.Conv(90, 20, 3),
        jx.ConvTranspose(20, 90, 4, strides=2),
    ],
)
def test_critical_keeps_variance_through_any_width(key, layer):
    spec = jx.WithInit(layer, presets.critical("identity", depth=5))
    y = jx.apply(spec, jax.jit(jx.init)(spec, key), normals(16, 60, layer.in_features))
    assert float(y[:, 3:-3].var()) == pytest.approx(1, abs=0.05)
