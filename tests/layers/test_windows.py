"""Convolutions and pools."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxnet_init as jx
from jaxnet_init.layers import convolution
from tests.support import (
    assert_close,
    assert_like_flax,
    assert_like_torch,
    cpu_mesh,
    normals,
    peer,
    with_gradients,
)


@st.composite
def geometries(draw):
    rank = draw(st.integers(1, 3))
    sizes, strides, dilation = (
        draw(st.tuples(*[st.integers(1, most)] * rank)) for most in (4, 3, 2)
    )
    pairs = st.tuples(*[st.tuples(st.integers(0, 2), st.integers(0, 2))] * rank)
    padding = draw(st.sampled_from(["SAME", "VALID", 1]) | pairs)
    lengths = draw(st.tuples(*[st.integers(7, 9)] * rank))
    return sizes, strides, dilation, padding, normals(2, *lengths, 4) / 4


@given(geometries(), st.sampled_from([1, 2, 4]))
def test_conv_is_flaxs(geometry, groups):
    sizes, strides, dilation, padding, x = geometry
    spec = jx.Conv(4, 8, sizes, strides=strides, padding=padding, dilation=dilation, groups=groups)
    module = linen.Conv(8, sizes, strides, padding, 1, dilation, groups)
    assert_like_flax(spec, module, x, tolerance=1e-4)


@given(geometries())
@pytest.mark.slow
def test_conv_transpose_is_flaxs(geometry):
    sizes, strides, dilation, padding, x = geometry
    spec = jx.ConvTranspose(4, 2, sizes, strides=strides, padding=padding, dilation=dilation)
    module = linen.ConvTranspose(2, sizes, strides, padding, dilation)
    assert_like_flax(spec, module, x, tolerance=2e-4)


def test_causal_unbatched_and_without_bias():
    spec = jx.Conv(4, 3, 3, padding="causal", dilation=2, use_bias=False)
    module = linen.Conv(3, 3, padding="CAUSAL", kernel_dilation=2, use_bias=False)
    assert_like_flax(spec, module, normals(9, 4))


def test_grouped_conv_transpose_is_pytorchs():
    torch = peer("torch")

    def reference(params, x):
        # (tap, in, group × out) to (group × in, out, flipped tap)
        weight = params["kernel"].flip(0).reshape(4, 2, 2, 3).permute(2, 1, 3, 0).reshape(4, 3, 4)
        return torch.conv_transpose1d(x.mT, weight, params["bias"], 2, 1, groups=2).mT

    spec = jx.ConvTranspose(4, 6, (4,), strides=2, padding=2, groups=2)
    assert_like_torch(spec, reference, normals(2, 5, 4))


@pytest.mark.parametrize(
    ("kind", "pool"), [(jx.MaxPool, linen.max_pool), (jx.AvgPool, linen.avg_pool)]
)
@pytest.mark.parametrize(
    ("window", "strides", "padding"),
    [
        ((2,), None, "VALID"),
        ((3, 3), (2, 2), "SAME"),
        ((3, 2), (1, 3), ((1, 2), (0, 1))),
        ((2, 2, 3), None, "SAME"),
    ],
)
def test_pools_are_flaxs(kind, pool, window, strides, padding):
    class Pool(linen.Module):
        def __call__(self, x):
            return pool(x, window, strides or window, padding)

    x = normals(2, *(7, 8, 9)[: len(window)], 3)
    assert_like_flax(kind(window, strides=strides, padding=padding), Pool(), x)


def test_global_pool_and_flatten():
    x = normals(2, 3, 4, 5)
    assert_close(jx.apply(jx.GlobalAvgPool(), {}, x), x.mean((1, 2)))
    np.testing.assert_array_equal(jx.apply(jx.Flatten(), {}, x), x.reshape(2, 60))
    assert jx.apply(jx.Flatten(), {}, x[:0]).shape == (0, 60)


@pytest.mark.parametrize("spec", [jx.AvgPool((8, 8)), jx.GlobalAvgPool()])
def test_means_of_float16_do_not_overflow(spec):
    assert jx.apply(spec, {}, jnp.full((1, 8, 8, 1), 60000, jnp.float16)).item() == 60000


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jx.Conv(4, 6, (3,), groups=4), r"^Conv: groups is 4.*out_features \(6\)"),
        (lambda: jx.Conv(4, 4, (3, 0)), "an item of kernel_size is 0"),
        (lambda: jx.Conv(4, 4, (1, 1, 1, 1)), "1 to 3 dimensions"),
        (lambda: jx.Conv(4, 4, 3, strides=(2, 2)), r"strides is \(2, 2\).*1-dimensional"),
        (lambda: jx.Conv(4, 4, (3, 3), dilation=(2,)), r"dilation is \(2,\)"),
        (lambda: jx.Conv(4, 4, (3, 3), padding=(1, 1, 1)), "padding is"),
        (lambda: jx.Conv(4, 4, (3,), padding=[(1, 1, 1)]), r"pass \(before, after\)"),
        (lambda: jx.Conv(4, 4, (3,), padding="sam"), "did you mean 'SAME'"),
        (lambda: jx.Conv(4, 4, (3,), padding=-1), "padding is -1"),
        (lambda: jx.Conv(4, 4, (3, 3), padding="CAUSAL"), "only a plain 1-dimensional"),
        (lambda: jx.MaxPool((2, 2), padding=2), "pad by less than the window"),
    ],
)
def test_bad_settings(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(
    ("layer", "shape", "message"),
    [
        (jx.Conv(3, 4, (3, 3)), (1, 3, 8, 8), r"^conv_0: .*\(1, 3, 8, 8\), but in_features is 3"),
        (jx.Conv(3, 4, 3), (1, 8, 8, 3), r"1-dimensional window.*\(3, 3\) for images"),
        (jx.Conv(3, 4, (5,), padding="VALID"), (1, 4, 3), r"too small .* spans \(5,\)"),
        (jx.MaxPool((2, 2)), (1, 1, 1, 3), "^max_pool_0: .*too small"),
        (jx.GlobalAvgPool(), (2, 3), "no axis to pool over"),
    ],
)
def test_bad_input(key, layer, shape, message):
    net = jx.Sequential(layer)
    with pytest.raises(ValueError, match=message):
        jx.apply(net, jx.init(net, key), normals(*shape))


@settings(max_examples=25)
@given(
    kind=st.sampled_from([jx.Conv, jx.ConvTranspose]),
    window=st.sampled_from([(3,), (2, 3), (1, 2, 2), (70,)]),
    groups=st.sampled_from([1, 2, 4]),
    outputs=st.sampled_from([4, 8]),
    strides=st.integers(1, 3),
    dilation=st.integers(1, 2),
    length=st.sampled_from([2, 5]),
)
@pytest.mark.slow
def test_every_route_is_xlas_convolution(kind, window, outputs, length, **options):
    spec, x = kind(4, outputs, window, **options), normals(2, *[length] * len(window), 4)
    params = jx.init(spec, jax.random.key(0))
    with mock.patch.object(convolution, "quicker_on_cpu", lambda xlas, _, *args: xlas(*args)):
        convolution._convolve.clear_cache()
        expected = with_gradients(lambda p, x: jx.apply(spec, p, x), params, x)
    convolution._convolve.clear_cache()
    assert_close(with_gradients(lambda p, x: jx.apply(spec, p, x), params, x), expected)


def test_a_stack_of_convolutions_is_the_layers_in_turn(key):
    layer, x = jx.Conv(3, 3, (3, 2), dilation=(1, 2)), normals(2, 5, 6, 3)
    params = jx.init(jx.Repeat(layer, 2), key)

    def in_turn(params, x):
        for index in range(2):
            x = jx.apply(layer, {name: stack[index] for name, stack in params.items()}, x)
        return x

    stacked = with_gradients(lambda p, x: jx.apply(jx.Repeat(layer, 2), p, x), params, x)
    assert_close(stacked, with_gradients(in_turn, params, x))


def test_a_grouped_convolution_has_the_same_gradient_on_a_mesh(key):
    layer, x = jx.Conv(4, 8, (3,), groups=2), normals(4, 6, 4)
    grad = jax.jit(jax.grad(lambda params, x: jnp.square(jx.apply(layer, params, x)).sum()))
    params, mesh = jx.init(layer, key), cpu_mesh(jax.sharding.AxisType.Auto)
    for spec in (jax.P("a"), jax.P("a", None, "b")):
        split = jax.device_put(x, jax.NamedSharding(mesh, spec))
        assert_close(jax.device_get(grad(params, split)), jax.device_get(grad(params, x)), 1e-4)
