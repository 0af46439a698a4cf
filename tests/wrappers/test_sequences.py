import numpy as np
import pytest

import jaxnet_init as jx
from tests.support import assert_close, normals, scrambled

X = normals(2, 5, 4)
MASK = np.array([[0, 1, 0, 1, 0], [1, 1, 1, 0, 0]], bool)


def test_time_distributed_runs_on_each_step(key):
    layer, frames = jx.Conv(3, 2, (3, 3)), normals(2, 4, 6, 6, 3)
    params = jx.init(layer, key)
    expected = np.stack([jx.apply(layer, params, frames[:, step]) for step in range(4)], 1)
    assert_close(jx.apply(jx.TimeDistributed(layer), params, frames), expected)


def test_last_time_step():
    spec = jx.LastTimeStep(jx.Sequential())
    np.testing.assert_array_equal(jx.apply(spec, {}, X), X[:, -1])
    np.testing.assert_array_equal(jx.apply(spec, {}, X, mask=MASK), X[[0, 1], [3, 2]])
    assert not jx.apply(jx.LastTimeStep(jx.GaussianNoise(1)), {}, X, mask=MASK & False).any()


@pytest.mark.parametrize("value", [0.0, -1.0, 0.1, np.nan])
@pytest.mark.parametrize(
    "nest",
    [
        lambda masked, rnn: masked(jx.Bidirectional(jx.LastTimeStep(rnn))),
        lambda masked, rnn: jx.Bidirectional(jx.LastTimeStep(masked(rnn))),
        lambda masked, rnn: jx.LastTimeStep(jx.Bidirectional(masked(rnn))),
        lambda masked, rnn: jx.Sequential(masked(rnn), rnn, jx.GlobalAvgPool()),
        lambda masked, rnn: jx.LastTimeStep(jx.Repeat(masked(rnn), 2)),
        lambda masked, rnn: jx.Residual(masked(rnn)),
    ],
)
def test_mask_zero_is_a_mask_in_any_order(key, value, nest):
    x = X.copy()
    x[0, 1, 0] = 0 if np.isnan(value) else value  # one such feature does not mask a step
    x[~MASK] = value
    spec = nest(lambda layer: jx.MaskZero(layer, value), jx.GRU(4, 4))
    params = scrambled(jx.init(spec, key))
    expected = jx.apply(nest(lambda layer: layer, jx.GRU(4, 4)), params, x, mask=MASK)
    assert_close(jx.apply(spec, params, x), expected)


def test_mask_zero_on_token_ids_joins_the_given_mask(key):
    spec = jx.Sequential(jx.MaskZero(jx.Embedding(9, 3), -1), jx.GlobalAvgPool())
    params, ids = jx.init(spec, key), np.array([[-1, 0, 4, 7]])
    y = jx.apply(spec, params, ids, mask=[[1, 1, 1, 0]])
    assert_close(y[0], params["embedding_0"]["embedding"][np.array([0, 4])].mean(0))


def test_sequences_of_sequences(key):
    # Words of characters, padded with id 0 on both levels.
    characters = jx.TimeDistributed(jx.MaskZero(jx.Embedding(9, 3)))
    words = jx.TimeDistributed(jx.LastTimeStep(jx.LSTM(3, 3)))
    spec = jx.Sequential(characters, words, jx.LastTimeStep(jx.GRU(3, 2)))
    params = scrambled(jx.init(spec, key))
    padded = np.array([[[0, 1, 2], [0, 0, 0], [3, 4, 0], [0, 0, 0]]])
    assert_close(
        jx.apply(spec, params, padded), jx.apply(spec, params, np.array([[[1, 2], [3, 4]]]))
    )


@pytest.mark.parametrize("kind", [jx.TimeDistributed, jx.LastTimeStep, jx.MaskZero])
def test_they_need_a_time_axis(key, kind):
    net = jx.Sequential(kind(jx.Dense(4, 4)))
    with pytest.raises(ValueError, match=r"^dense_0: .*float32\[5, 4\], which has no time axis"):
        jx.apply(net, jx.init(net, key), X[0])
