"""Every layer loads from the variables of its Flax twin."""

import flax
import jax
import numpy as np
import pytest
from flax import linen

import jaxnet_init as jx
from tests.support import assert_close, normals, run, scrambled

pytestmark = pytest.mark.usefixtures("users_settings")

X = normals(2, 5, 4)
BOXED = linen.with_partitioning(linen.initializers.normal(), (None, None))


@pytest.mark.parametrize(
    ("layer", "module"),
    [
        (jx.Dense(4, 4), linen.Dense(4, kernel_init=BOXED)),
        (jx.Conv(4, 6, 3, strides=2, groups=2), linen.Conv(6, 3, 2, feature_group_count=2)),
        (jx.ConvTranspose(4, 4, 3, strides=2), linen.ConvTranspose(4, 3, (2,))),
        (jx.Embedding(4, 4), linen.Embed(4, 4)),
        (jx.MultiHeadAttention(4, 2), linen.MultiHeadAttention(2)),
        (jx.PReLU(), linen.PReLU()),
        (jx.LayerNorm(4), linen.LayerNorm()),
        (jx.RMSNorm(4), linen.RMSNorm()),
        (jx.GroupNorm(4, 2), linen.GroupNorm(2)),
        (jx.BatchNorm(4), linen.BatchNorm(True)),
        (jx.RNN(4, 3), linen.RNN(linen.SimpleCell(3))),
        (jx.LSTM(4, 3), linen.RNN(linen.OptimizedLSTMCell(3))),
        (jx.GRU(4, 3), linen.RNN(linen.GRUCell(3))),
        (
            jx.Bidirectional(jx.LSTM(4, 3)),
            linen.Bidirectional(linen.RNN(linen.LSTMCell(3)), linen.RNN(linen.LSTMCell(3))),
        ),
    ],
    ids=range(14),
)
def test_linen(key, layer, module):
    x = np.array([[3, 0]]) if isinstance(layer, jx.Embedding) else X
    variables = scrambled(jax.eval_shape(module.init, key, x))
    if "batch_stats" in variables:
        variables["batch_stats"] = jax.tree.map(abs, variables["batch_stats"])
    spec = jx.Pretrained(layer, flax.core.freeze(variables), layout="flax")
    assert_close(run(spec, jx.init(spec, key), x), module.apply(variables, x), 1e-5)
    assert spec.unused() == []


@pytest.mark.parametrize(
    ("layer", "cell"),
    [
        (jx.RNN(4, 3), "SimpleCell"),
        (jx.LSTM(4, 3), "LSTMCell"),
        (jx.LSTM(4, 3), "OptimizedLSTMCell"),
        (jx.GRU(4, 3), "GRUCell"),
    ],
)
def test_nnx(key, layer, cell):
    from flax import nnx

    rngs = nnx.Rngs(0)
    rnn = nnx.RNN(getattr(nnx, cell)(4, 3, rngs=rngs))
    module = nnx.Sequential(rnn, nnx.BatchNorm(3, use_running_average=True, rngs=rngs))
    nnx.update(module, scrambled(nnx.state(module, nnx.Param)))
    net = jx.Sequential(layer.replace(name="0"), jx.BatchNorm(3, name="1"))
    spec = jx.Pretrained(net, nnx.state(module), layout="flax", rename={"": "layers"})
    assert_close(run(spec, jx.init(spec, key), X), module(X), 1e-5)


def test_stacks_from_one_tensor_or_from_many(key):
    stack = jx.Repeat(jx.GRU(4, 4), 2)
    own = scrambled(jx.init(stack, key))
    assert_close(jx.init(jx.Pretrained(stack, own, layout="flax"), key), own, 0)
    module = linen.Sequential([linen.RNN(linen.GRUCell(4)) for _ in range(2)])
    variables = scrambled(jax.eval_shape(module.init, key, X))
    spec = jx.Pretrained(stack, variables, layout="flax", rename={"": "layers_{}"})
    assert_close(jx.apply(spec, jx.init(spec, key), X), module.apply(variables, X), 1e-5)
