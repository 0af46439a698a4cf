"""Presets against what the libraries themselves draw, layer by layer."""

import jax
import numpy as np
import pytest
from flax import linen
from scipy import stats

import jaxnet_init as jx
from tests.support import by_path, peer

pytestmark = pytest.mark.usefixtures("users_settings")

# Each with its twin in PyTorch, Keras and Flax, made from the module that holds their layers.
TWINS = [
    (jx.Dense(40, 900), lambda m: m.Linear(40, 900), lambda m: m.Dense(900), linen.Dense(900)),
    (
        jx.Conv(40, 600, 3, strides=2, padding="VALID", groups=4),
        lambda m: m.Conv1d(40, 600, 3, 2, groups=4),
        lambda m: m.Conv1D(600, 3, 2, groups=4),
        linen.Conv(600, 3, 2, feature_group_count=4),
    ),
    (
        jx.ConvTranspose(40, 600, 4, strides=2, padding="VALID"),
        lambda m: m.ConvTranspose1d(40, 600, 4, 2),
        lambda m: m.Conv1DTranspose(600, 4, 2),
        linen.ConvTranspose(600, 4, (2,)),
    ),
    (
        jx.Embedding(300, 40),
        lambda m: m.Embedding(300, 40),
        lambda m: m.Embedding(300, 40),
        linen.Embed(300, 40),
    ),
    (
        jx.MultiHeadAttention(400, 8),
        lambda m: m.MultiheadAttention(400, 8),
        lambda m: m.MultiHeadAttention(8, 50),
        linen.MultiHeadAttention(8),
    ),
    (jx.PReLU(), lambda m: m.PReLU(), lambda m: m.PReLU(shared_axes=(1, 2)), linen.PReLU()),
    (
        jx.LayerNorm(40, epsilon=1e-5),
        lambda m: m.LayerNorm(40),
        lambda m: m.LayerNormalization(),
        linen.LayerNorm(),
    ),
    (
        jx.RNN(40, 500),
        lambda m: m.RNN(40, 500),
        lambda m: m.SimpleRNN(500),
        linen.RNN(linen.SimpleCell(500)),
    ),
    (
        jx.LSTM(40, 300),
        lambda m: m.LSTM(40, 300),
        lambda m: m.LSTM(300),
        linen.RNN(linen.LSTMCell(300)),
    ),
    (
        jx.GRU(40, 300),
        lambda m: m.GRU(40, 300),
        lambda m: m.GRU(300),
        linen.RNN(linen.GRUCell(300)),
    ),
]
each_twin = pytest.mark.parametrize("twins", TWINS, ids=lambda twins: type(twins[0]).__name__)


def input_of(layer):
    if isinstance(layer, jx.Embedding):
        return np.zeros((1, 8), np.int32)
    return np.zeros((1, 8, 400 if isinstance(layer, jx.MultiHeadAttention) else 40), np.float32)


def assert_drawn_alike(layer, preset, theirs):
    ours = by_path(jx.init(jx.WithInit(layer, preset), jax.random.key(1)))
    assert set(ours) == set(theirs)
    for path, param in jx.describe(layer).items():
        a, b = np.asarray(ours[path]), np.asarray(theirs[path])
        gates = (np.split(np.atleast_1d(c), param.blocks, axis=-1) for c in (a, b))
        for x, y in zip(*gates, strict=True):
            if not y.std():
                np.testing.assert_allclose(x.ravel(), y.ravel(), err_msg=path)
                continue
            assert stats.ks_2samp(x.ravel(), y.ravel(), method="asymp").pvalue > 1e-4, path
            assert x.std() == pytest.approx(y.std(), rel=4 / x.size**0.5), path
        if path == "recurrent_kernel":  # orthogonal by gate, as a whole, or not at all
            spectra = [np.linalg.svd(c[:, : len(c)], compute_uv=False) for c in (a, b)]
            np.testing.assert_allclose(*spectra, atol=0.04)


def loaded(layer, source, layout):
    return by_path(jx.init(jx.Pretrained(layer, source, layout=layout), jax.random.key(0)))


@each_twin
def test_torch(twins):
    torch = peer("torch")
    torch.manual_seed(0)
    source = twins[1](torch.nn).state_dict()
    assert_drawn_alike(twins[0], jx.presets.torch(), loaded(twins[0], source, "torch"))


@each_twin
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_keras(twins):
    keras = peer("keras")
    keras.utils.set_random_seed(0)
    layer, twin, shape = twins[0], twins[2](keras.layers), input_of(twins[0]).shape
    twin.build(*[shape] * (2 if isinstance(layer, jx.MultiHeadAttention) else 1))
    weights = twin.get_weights()
    if isinstance(layer, jx.GRU):
        inputs, recurrent = weights.pop()
        weights += [inputs, recurrent[-300:]]
    theirs = dict(zip(jx.param_keys(layer), weights, strict=True))
    assert_drawn_alike(layer, jx.presets.keras(), theirs)


@each_twin
def test_flax(key, twins):
    source = jax.jit(twins[3].init)(key, input_of(twins[0]))
    assert_drawn_alike(twins[0], jx.presets.flax(), loaded(twins[0], source, "flax"))


def test_a_pytorch_bias_sees_its_fan(key):
    spec = jx.WithInit(jx.Dense(4, 5), jx.presets.torch())
    biases = jax.vmap(lambda key: jx.init(spec, key)["bias"])(jax.random.split(key, 2000))
    assert stats.kstest(biases.ravel(), stats.uniform(-0.5, 1).cdf).pvalue > 0.001


def test_the_inner_preset_wins_everywhere(key):
    inner = jx.WithInit(jx.LSTM(3, 3), jx.presets.keras())
    assert jx.describe(jx.WithInit(inner, jx.presets.torch())) == jx.describe(inner)


@pytest.mark.parametrize(
    ("layer", "path", "fan_in", "fan_out"),
    [
        (jx.Dense(100, 300), "kernel", 100, 300),
        (jx.Conv(40, 80, (3, 3), strides=2), "kernel", 360, 180),
        (jx.ConvTranspose(40, 80, (3, 3), strides=2), "kernel", 360, 180),
        (jx.Conv(900, 1800, (3, 3), strides=(1, 2), groups=900), "kernel", 8100, 9),
        (jx.Repeat(jx.Embedding(100, 100), 2), "embedding", 1, 100),
        (jx.LSTM(50, 100), "kernel", 100, 150),
        (jx.LSTM(50, 100), "recurrent_kernel", 100, 150),
    ],
)
def test_dl4j(key, layer, path, fan_in, fan_out):
    limits = {"uniform": fan_in**-0.5, "var_scaling_uniform_fan_out": 3 * fan_out**-0.5}
    for name, limit in limits.items():
        drawn = jx.init(jx.WithInit(layer, jx.presets.dl4j(name)), key)[path]
        assert float(drawn.max()) == pytest.approx(limit, rel=2e-3)


@pytest.mark.parametrize(
    ("layer", "name", "path", "expected"),
    [
        (jx.LSTM(64, 128), "xavier_legacy", "kernel", (64 + 4 * 128) ** -0.5),
        (jx.LSTM(64, 128), "xavier_legacy", "recurrent_kernel", (128 + 4 * 128) ** -0.5),
        (jx.MultiHeadAttention(256, 8), "xavier", "out/kernel", (2 / (256 + 32)) ** 0.5),
    ],
)
def test_dl4j_where_its_layout_decides(key, layer, name, path, expected):
    drawn = by_path(jx.init(jx.WithInit(layer, jx.presets.dl4j(name)), key))[path]
    assert float(drawn.std()) == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize("multiplier", [1, 8])
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_keras_depthwise(multiplier):
    keras = peer("keras")
    keras.utils.set_random_seed(0)
    twin = keras.layers.DepthwiseConv2D(5, depth_multiplier=multiplier)
    twin.build((1, 8, 8, 40))
    layer = jx.Conv(40, 40 * multiplier, (5, 5), groups=40)
    theirs = dict(zip(jx.param_keys(layer), twin.get_weights(), strict=True))
    assert_drawn_alike(layer, jx.presets.keras(), theirs)
