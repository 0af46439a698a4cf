"""Embeddings, attention and recurrent layers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from jax.test_util import check_grads

import jaxnet_init as jx
from tests.support import (
    assert_close,
    assert_like_flax,
    assert_like_torch,
    normals,
    peer,
    scrambled,
    with_gradients,
)

X = normals(3, 6, 8)


def test_embedding_is_flaxs(key):
    spec, ids = jx.Embedding(10, 4), np.array([[0, 9, 3], [3, 3, 1]])
    params = jx.init(spec, key)
    assert_close(
        with_gradients(lambda params: jx.apply(spec, params, ids), params),
        with_gradients(lambda params: linen.Embed(10, 4).apply({"params": params}, ids), params),
    )


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.int32, np.uint32, np.int64])
def test_only_ids_outside_the_table_give_nan(key, dtype):
    spec, limits = jx.Embedding(300, 2), np.iinfo(dtype)
    candidates = [-(2**31), -300, -1, 0, 127, 255, 299, 300, 2**31 - 1]
    ids = np.array([id for id in candidates if limits.min <= id <= limits.max], dtype)
    params = jx.init(spec, key)
    table = np.asarray(params["embedding"])
    expected = [table[id] if 0 <= id < 300 else [np.nan] * 2 for id in ids.tolist()]
    np.testing.assert_array_equal(jx.apply(spec, params, ids), expected)


def test_positions_are_added_in_order(key):
    spec = jx.PositionEmbedding(9, 8)
    params = jx.init(spec, key)
    assert_close(jx.apply(spec, params, X), X + np.asarray(params["embedding"])[:6])


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("use_bias", [False, True])
def test_attention_is_flaxs(causal, use_bias):
    spec = jx.MultiHeadAttention(8, 2, causal=causal, use_bias=use_bias)
    mask = linen.make_causal_mask(X[..., 0]) if causal else None
    assert_like_flax(spec, linen.MultiHeadAttention(2, use_bias=use_bias), X, mask=mask)


def test_attention_declares_each_kernel_before_its_bias():
    assert jx.param_keys(jx.MultiHeadAttention(8, 2)) == [
        f"{part}/{leaf}" for part in ("query", "key", "value", "out") for leaf in ("kernel", "bias")
    ]


def test_attention_dropout_is_unbiased_and_only_in_training(key):
    plain, spec = jx.MultiHeadAttention(8, 2), jx.MultiHeadAttention(8, 2, dropout_rate=0.3)
    params = jx.init(spec, key)
    expected = jx.apply(plain, params, X, train=True)
    assert_close(jx.apply(spec, params, X), expected)
    keys = jax.random.split(key, 4000)
    outputs = jax.vmap(lambda key: jx.apply(spec, params, X, key=key, train=True))(keys)
    assert outputs.std(0).min() > 0.02
    assert_close(outputs.mean(0), expected, 0.05)


def test_float16_logits_do_not_overflow(key):
    spec = jx.MultiHeadAttention(8, 2)
    y = jx.apply(spec, jx.init(spec, key, dtype=jnp.float16), np.float16(X * 1000))
    assert jnp.isfinite(y).all()


@pytest.mark.parametrize(
    ("spec", "options"),
    [
        (jx.RNN(8, 5), {}),
        (jx.RNN(8, 5, activation="relu"), {"nonlinearity": "relu"}),
        (jx.LSTM(8, 5), {}),
        (jx.GRU(8, 5), {}),
        (jx.GRU(8, 5, use_bias=False), {"bias": False}),
    ],
)
def test_recurrent_layers_are_pytorchs(spec, options):
    torch = peer("torch")
    module = getattr(torch.nn, type(spec).__name__)(8, 5, batch_first=True, **options)

    def reference(params, x):
        state = {"weight_ih_l0": params["kernel"].T, "weight_hh_l0": params["recurrent_kernel"].T}
        if spec.use_bias:
            inner = params.get("recurrent_bias", torch.zeros(5))
            padded = torch.cat([torch.zeros(len(params["bias"]) - 5), inner])
            state |= {"bias_ih_l0": params["bias"], "bias_hh_l0": padded}
        return torch.func.functional_call(module, state, x)[0]

    assert_like_torch(spec, reference, X)


@pytest.mark.parametrize("kind", [jx.RNN, jx.LSTM, jx.GRU])
@pytest.mark.slow
def test_recurrent_derivatives_in_both_modes_and_to_second_order(key, x64, kind):
    spec, mask = kind(8, 2), X[..., 0] > -0.5
    params = jx.init(spec, key, dtype=np.float64)
    check_grads(jax.jit(lambda p: jx.apply(spec, p, np.float64(X), mask=mask)), (params,), order=2)


def test_an_lstms_activation_is_flaxs(key):
    spec = jx.LSTM(8, 5, activation="soft_sign")
    params, cell = scrambled(jx.init(spec, key)), {}
    for index, gate in enumerate("ifgo"):
        share = {name: array[..., 5 * index : 5 * index + 5] for name, array in params.items()}
        cell[f"i{gate}"] = {"kernel": share["kernel"]}
        cell[f"h{gate}"] = {"kernel": share["recurrent_kernel"], "bias": share["bias"]}
    module = linen.RNN(linen.LSTMCell(5, activation_fn=jax.nn.soft_sign))
    assert_close(jx.apply(spec, params, X), module.apply({"params": {"cell": cell}}, X))


def test_the_forget_bias_is_the_default_bias(key):
    def bias(**options):
        return jx.init(jx.LSTM(3, 2, **options), key)["bias"]

    assert bias().tolist() == [0, 0, 1, 1, 0, 0, 0, 0]
    assert jax.vmap(lambda b: bias(forget_bias=b))(jnp.array([2.0, 3.0]))[:, 2].tolist() == [2, 3]
    assert not bias(bias_init=jx.initializers.zeros).any()
    with pytest.raises(ValueError, match=r"forget_bias is 2\.0, but only the default bias"):
        bias(forget_bias=2, bias_init=jx.initializers.zeros)
    with pytest.raises(ValueError, match=r"^bias: per_gate has 2 values for 4 gates"):
        bias(bias_init=jx.initializers.per_gate((0, 1)))


def test_a_bfloat16_cell_keeps_small_increments(key):
    gates, zeros = jx.initializers.per_gate((20, 20, 2**-10, 20)), jx.initializers.zeros
    spec = jx.LSTM(1, 1, activation="identity", bias_init=gates, recurrent_kernel_init=zeros)
    x = jnp.zeros((1, 1024, 1), jnp.bfloat16)
    assert jx.apply(spec, jx.init(spec, key, dtype=jnp.bfloat16), x)[0, -1, 0] == 1


@pytest.mark.parametrize(
    ("layer", "x", "error", "message"),
    [
        (jx.Embedding(4, 4), X, TypeError, "^embedding_0: .*float32; pass integer token ids"),
        (jx.PositionEmbedding(5, 8), X, ValueError, "6 steps, but num is 5"),
        (jx.LSTM(8, 2), X[0], ValueError, r"^lstm_0: .*\(6, 8\), not \(batch, time, features\)"),
        (jx.GRU(7, 2), X, ValueError, "^gru_0: .*in_features is 7"),
        (jx.MultiHeadAttention(8, 2), X[None], ValueError, r"jx\.TimeDistributed"),
    ],
)
def test_bad_input(key, layer, x, error, message):
    net = jx.Sequential(layer)
    with pytest.raises(error, match=message):
        jx.apply(net, jx.init(net, key), x)


def test_heads_must_divide_the_features():
    with pytest.raises(ValueError, match="num_heads is 3; make it divide features, 8"):
        jx.MultiHeadAttention(8, 3)


@pytest.mark.parametrize("kind", [jx.RNN, jx.LSTM, jx.GRU])
@pytest.mark.parametrize("batch", [2, 16])
def test_the_output_is_the_same_with_and_without_a_gradient(key, kind, batch):
    """Each batch size projects its inputs another way, and a gradient always all at once."""
    spec, x = kind(32, 32), normals(batch, 3, 32)
    params = jax.tree.map(lambda array: array / 4, scrambled(jax.eval_shape(jx.init, spec, key)))

    def forward(params):
        return jx.apply(spec, params, x, mask=x[..., 0] > -1)

    assert_close(jax.jit(forward)(params), with_gradients(forward, params)[0])
