"""Residual, Parallel and Bidirectional."""

import jax
import numpy as np
import pytest

import jaxnet_init as jx
from tests.support import assert_close, assert_like_torch, normals, peer, scrambled

X = normals(3, 5, 4)
MERGES = {
    "concat": lambda a, b: np.concatenate([a, b], -1),
    "add": np.add,
    "mul": np.multiply,
    "mean": lambda a, b: (a + b) / 2,
}


def test_residual(key):
    layer = jx.Dense(4, 4)
    params = jx.init(jx.Residual(layer, layer), key)
    body, shortcut = (jx.apply(layer, params[name], X) for name in ("body", "shortcut"))
    assert_close(jx.apply(jx.Residual(layer, layer), params, X), body + shortcut)
    assert_close(jx.apply(jx.Residual(layer), {"body": params["body"]}, X), body + X)


@pytest.mark.parametrize("how", MERGES)
def test_parallel(key, how):
    spec = jx.Parallel(jx.Dense(4, 4), jx.Activation("tanh"), merge=how)
    params = jx.init(spec, key)
    expected = MERGES[how](X @ np.asarray(params["dense_0"]["kernel"]), np.tanh(X))
    assert_close(jx.apply(spec, params, X), expected)


@pytest.mark.parametrize("how", MERGES)
def test_bidirectional(key, how):
    layer = jx.GRU(4, 2)
    spec, last = jx.Bidirectional(layer, how), jx.Bidirectional(jx.LastTimeStep(layer), how)
    params = scrambled(jx.init(spec, key))
    forward = jx.apply(layer, params["forward"], X)
    backward = jx.apply(layer, params["backward"], X[:, ::-1])
    assert_close(jx.apply(spec, params, X), MERGES[how](forward, backward[:, ::-1]))
    assert_close(jx.apply(last, params, X), MERGES[how](forward[:, -1], backward[:, -1]))


def test_a_bidirectional_lstm_is_pytorchs():
    torch = peer("torch")
    module = torch.nn.LSTM(4, 2, batch_first=True, bidirectional=True, bias=False)

    def reference(params, x):
        state = {
            f"weight_{part}_l0{suffix}": params[direction][name].T
            for part, name in (("ih", "kernel"), ("hh", "recurrent_kernel"))
            for suffix, direction in (("", "forward"), ("_reverse", "backward"))
        }
        return torch.func.functional_call(module, state, x)[0]

    assert_like_torch(jx.Bidirectional(jx.LSTM(4, 2, use_bias=False)), reference, X)


def test_only_a_time_axis_is_reversed_again():
    x = normals(2, 3, 3, 4)
    ends = jx.apply(jx.Bidirectional(jx.LastTimeStep(jx.Sequential())), {}, x)
    assert_close(ends, np.concatenate([x[:, -1], x[:, 0]], -1))
    pooled = jx.apply(jx.Bidirectional(jx.TimeDistributed(jx.GlobalAvgPool()), "mean"), {}, x)
    assert_close(pooled, x.mean(2))
    scores = jx.Bidirectional(jx.Activation(lambda x: x[..., 0]), "mean")
    assert_close(jx.apply(scores, {}, X), X[..., 0])


def test_one_initializer_gives_independent_directions_and_dropout(key):
    spec = jx.Bidirectional(jx.LSTM(32, 32, kernel_init=jx.initializers.normal()))
    params = jx.init(spec, key)
    noise = jx.Bidirectional(jx.GaussianNoise(1.0))
    y = jx.apply(noise, {}, np.zeros((4000, 1, 1), np.float32), key=key, train=True)
    pairs = [
        [half[name].ravel() for half in params.values()] for name in jx.weight_keys(spec.layer)
    ]
    for pair in (*pairs, y[:, 0].T):
        assert abs(np.corrcoef(pair)[0, 1]) < 0.06


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (jx.Residual(jx.Dense(4, 1)), r"^residual_0: .*body gives \(3, 5, 1\); pass a shortcut"),
        (jx.Parallel(jx.Dense(4, 1), jx.Dense(4, 2), merge="mul"), r"dense_1 gives \(3, 5, 2\)"),
        (jx.Parallel(jx.Dense(4, 4), jx.GlobalAvgPool()), "cannot concat"),
        (jx.Sequential(jx.Flatten(), jx.Bidirectional(jx.Dense(20, 1))), "no time axis"),
    ],
)
def test_shapes_are_never_broadcast(key, layer, message):
    net = jx.Sequential(layer)
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(jx.apply, net, jx.init(net, key), X)


def test_bad_settings():
    with pytest.raises(ValueError, match="no branches"):
        jx.Parallel()
    with pytest.raises(ValueError, match="merge is 'sum'"):
        jx.Bidirectional(jx.RNN(1, 1), "sum")
    with pytest.raises(ValueError, match="duplicate name 'a'"):
        jx.Parallel(jx.Flatten(name="a"), jx.Flatten(name="a"))
