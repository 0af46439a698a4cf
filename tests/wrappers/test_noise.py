import jax
import numpy as np
import pytest

import jaxnet_init as jx
from jaxnet_init.initializers import constant
from tests.support import assert_close, normals, run, scrambled

LAYER = jx.Dense(200, 200, kernel_init=constant(2.0), bias_init=constant(10.0))
NOISY = [lambda spec: jx.DropConnect(spec, 0.5), lambda spec: jx.WeightNoise(spec, 1.0)]


def seen_kernel(spec, key):
    """What the forward pass multiplied by, if the bias was left alone."""
    x = np.eye(200, dtype=np.float32)
    return np.asarray(jx.apply(spec, jx.init(spec, key), x, key=key, train=True)) - 10


def test_drop_connect_drops_and_rescales_weights_only(key):
    values, counts = np.unique(seen_kernel(jx.DropConnect(LAYER, 0.2), key), return_counts=True)
    assert values.tolist() == [0, 2.5]
    assert counts[0] == pytest.approx(8000, rel=0.04)
    assert (seen_kernel(jx.DropConnect(LAYER, 1.0, roles="bias"), key) == -8).all()


@pytest.mark.parametrize(("multiplicative", "std"), [(False, 0.1), (True, 0.2)])
def test_weight_noise(key, multiplicative, std):
    kernel = seen_kernel(jx.WeightNoise(LAYER, 0.1, multiplicative=multiplicative), key)
    assert (kernel.mean(), kernel.std()) == pytest.approx((2, std), rel=0.02)


def test_every_weight_has_its_own_noise(key):
    spec = jx.WeightNoise(jx.WeightNoise(jx.Parallel(LAYER, LAYER, merge="mean"), 1.0), 1.0)
    assert seen_kernel(spec, key).var() == pytest.approx(1, rel=0.03)


def test_a_dropped_weight_has_no_gradient(key):
    spec, x = jx.DropConnect(LAYER, 0.5), np.ones(200, np.float32)
    grads = jax.grad(lambda p: jx.apply(spec, p, x, key=key, train=True).sum())(jx.init(spec, key))
    np.testing.assert_array_equal(grads["kernel"], seen_kernel(spec, key) / 2)


@pytest.mark.parametrize("noisy", NOISY)
def test_inference_and_frozen_weights_get_none(key, noisy):
    layer, x = jx.Sequential(jx.LSTM(4, 4), jx.BatchNorm(4)), normals(2, 3, 4)
    params = scrambled(jx.init(layer, key))
    expected = run(layer, params, x)
    assert_close(run(noisy(layer), params, x), expected)
    for spec in (jx.Frozen(noisy(layer)), noisy(jx.Frozen(layer))):
        assert_close(run(spec, params, x, key=key, train=True), expected)
