"""Fans, measured: a layer scaled by them keeps the variance of signals and of gradients."""

import jax
import numpy as np
import pytest

import jaxnet_init as jx
from jaxnet_init import initializers
from tests.support import assert_close, by_path, normals

LINEAR = [
    (jx.Dense(200, 500), (64, 200)),
    (jx.Conv(32, 96, (5,)), (8, 48, 32)),
    (jx.Conv(32, 64, (3, 3), strides=2), (2, 36, 36, 32)),
    (jx.Conv(64, 128, (1, 1), strides=2), (2, 36, 36, 64)),
    (jx.Conv(32, 64, (3, 2), dilation=(2, 1), strides=(1, 2), groups=4), (2, 36, 36, 32)),
    (jx.Conv(256, 512, (3, 3), groups=256), (1, 24, 24, 256)),
    (jx.Conv(8, 24, (3, 3, 3), strides=(1, 2, 2)), (1, 16, 36, 36, 8)),
    (jx.ConvTranspose(32, 16, (4, 4), strides=2), (2, 24, 24, 32)),
    (jx.ConvTranspose(64, 128, (3,), strides=2, groups=2), (8, 48, 64)),
    (jx.ConvTranspose(16, 16, (2, 2, 3), strides=(2, 2, 1)), (1, 14, 14, 14, 16)),
    (jx.Repeat(jx.Dense(300, 300), 4), (64, 300)),
]


def inner_variance(array):
    """Away from the border, where windows are whole."""
    return float(array[(slice(None), *[slice(6, -6)] * (array.ndim - 2))].var())


def scaled_by(mode, spec):
    if isinstance(spec, jx.Repeat):
        return spec.replace(layer=scaled_by(mode, spec.layer))
    return spec.replace(kernel_init=initializers.variance_scaling(1.0, mode, "normal"))


@pytest.mark.parametrize(("spec", "shape"), LINEAR, ids=range(len(LINEAR)))
def test_variance_is_kept_both_ways(key, spec, shape):
    x, backward = normals(*shape), scaled_by("fan_out", spec)
    assert inner_variance(jx.apply(spec, jx.init(spec, key), x)) == pytest.approx(1, abs=0.06)
    y, pull_back = jax.vjp(lambda x: jx.apply(backward, jx.init(backward, key), x), x)
    assert inner_variance(pull_back(normals(*y.shape, seed=1))[0]) == pytest.approx(1, abs=0.06)


@pytest.mark.parametrize("mode", ["fan_in", "fan_out"])
def test_attention_keeps_variance(key, mode):
    # With one step, attention is its value and out projections.
    spec, x = scaled_by(mode, jx.MultiHeadAttention(256, 8)), normals(200, 1, 256)
    params = jx.init(spec, key)
    y, pull_back = jax.vjp(lambda x: jx.apply(spec, params, x), x)
    queries = np.einsum("btf,fhd->bthd", x, params["query"]["kernel"])
    for array in (y, pull_back(normals(*y.shape, seed=1))[0], queries):
        assert array.var() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("kind", [jx.RNN, jx.LSTM, jx.GRU])
def test_each_gate_keeps_variance(key, kind):
    forward, backward = (
        np.asarray(jx.init(scaled_by(mode, kind(100, 200)), key)["kernel"]).reshape(100, -1, 200)
        for mode in ("fan_in", "fan_out")
    )
    outputs = np.einsum("bi,igh->gbh", normals(200, 100), forward)
    gradients = np.einsum("bh,igh->gbi", normals(200, 200), backward)
    np.testing.assert_allclose([outputs.var((1, 2)), gradients.var((1, 2))], 1, atol=0.06)


def depthwise(mode):
    return jx.Conv(
        256, 256, (3, 3), groups=256, kernel_init=initializers.variance_scaling(2, mode, "normal")
    )


@pytest.mark.parametrize(
    ("spec", "path", "std"),
    [
        (depthwise("fan_in"), "kernel", 0.471),
        (depthwise("fan_out"), "kernel", 0.471),
        (jx.MultiHeadAttention(256, 8), "query/kernel", 0.0625),
        (jx.Repeat(jx.Dense(64, 64), 16), "kernel", 0.125),
        (jx.Embedding(50, 400), "embedding", 0.05),
        (jx.Embedding(5000, 400), "embedding", 0.05),
    ],
)
def test_reference_spreads(key, spec, path, std):
    assert float(by_path(jx.init(spec, key))[path].std()) == pytest.approx(std, rel=0.04)


@pytest.mark.parametrize(
    "spec", [jx.ConvTranspose(4, 6, (4,), strides=2), jx.MultiHeadAttention(8, 2), jx.LSTM(3, 5)]
)
def test_a_bias_sees_its_layers_fans(spec):
    table = jx.describe(spec)
    for path in jx.bias_keys(spec):
        assert table[path].fans() == table[path.replace("bias", "kernel")].fans()


@pytest.mark.parametrize("kind", [jx.LSTM, jx.GRU])
def test_every_gate_of_every_slice_is_orthogonal_and_its_own(key, kind):
    kernels = np.asarray(jx.init(jx.Repeat(kind(32, 32), 2), key)["recurrent_kernel"])
    gates = kernels.reshape(2, 32, -1, 32).swapaxes(1, 2).reshape(-1, 32, 32)
    np.testing.assert_allclose(np.linalg.svd(gates, compute_uv=False), 1, atol=1e-5)
    np.testing.assert_allclose(np.corrcoef(gates.reshape(-1, 1024)), np.eye(len(gates)), atol=0.15)


@pytest.mark.parametrize("kind", [jx.Conv, jx.ConvTranspose])
@pytest.mark.parametrize("groups", [1, 2, 6])
def test_structured_kernels_know_groups_and_stacks(key, kind, groups):
    def output(init):
        spec = jx.Repeat(kind(6, 6, (3, 5), dilation=(2, 1), groups=groups, kernel_init=init), 3)
        return jx.apply(spec, jx.init(spec, key), x)

    x = normals(2, 7, 7, 6)
    assert_close(output(initializers.identity()), x)
    turned = output(initializers.delta_orthogonal())
    assert_close(np.linalg.norm(turned, axis=-1), np.linalg.norm(x, axis=-1))


def test_identity_knows_gates_and_heads(key):
    eye = initializers.identity()
    kernel = jx.init(jx.LSTM(3, 3, kernel_init=eye), key)["kernel"]
    np.testing.assert_array_equal(kernel, np.tile(np.eye(3), 4))
    spec, x = jx.MultiHeadAttention(8, 2, kernel_init=eye), normals(3, 1, 8)
    assert_close(jx.apply(spec, jx.init(spec, key), x), x)
