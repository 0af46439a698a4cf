import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from jax.sharding import AxisType, NamedSharding
from jax.test_util import check_grads

import jaxnet_init as jx
from tests.support import assert_close, cpu_mesh, normals

X = normals(70, 3, 50)
DROPOUTS = [jx.dropout, jx.gaussian_dropout]
every_function = pytest.mark.parametrize("function", [*DROPOUTS, jx.gaussian_noise])


@pytest.mark.parametrize("dims", [(), (1,), (0, -1)])
def test_dropout_is_flaxs(key, dims):
    expected = linen.Dropout(0.25, dims, deterministic=False).apply({}, X, rng=key)
    assert_close(jx.dropout(key, X, 0.25, broadcast_dims=dims), expected, 1e-6)


@pytest.mark.parametrize(("dims", "shape"), [((), X.shape), ((1,), (70, 1, 50))])
def test_gaussian_noise_has_jaxs_normals(key, dims, shape):
    z = jax.random.normal(key, shape)
    assert_close(jx.gaussian_noise(key, X, 0.5, broadcast_dims=dims), X + z / 2, 1e-4)
    assert_close(jx.gaussian_dropout(key, X, 0.2, broadcast_dims=dims), X * (1 + z / 2), 1e-4)


@pytest.mark.parametrize(
    ("kind", "function"),
    [
        (jx.Dropout, jx.dropout),
        (jx.GaussianDropout, jx.gaussian_dropout),
        (jx.GaussianNoise, jx.gaussian_noise),
    ],
)
def test_layers(key, kind, function):
    net = jx.Sequential(kind(0.3, broadcast_dims=(1,), name="a"))
    expected = function(jx.key_for(key, "a"), X, 0.3, broadcast_dims=(1,))
    np.testing.assert_array_equal(jx.apply(net, {}, X, key=key, train=True), expected)
    np.testing.assert_array_equal(jx.apply(net, {}, X), X)


@every_function
def test_zero_and_inference_change_nothing(key, function):
    for y in (
        function(key, X, 0),
        jax.jit(function)(key, X, 0.0),
        function(None, X, 1, train=False),
    ):
        np.testing.assert_array_equal(y, X)


@pytest.mark.parametrize("function", DROPOUTS)
def test_rate_one_gives_zeros_and_no_gradient(key, function):
    x = jnp.array([1.0, jnp.inf, jnp.nan])
    with jax.debug_nans():
        assert not function(key, X, 1.0).any()
    y, pull_back = jax.vjp(lambda x: function(key, x, 1.0), x)
    assert y.tolist() == pull_back(jnp.ones(3))[0].tolist() == [0, 0, 0]


@pytest.mark.parametrize(
    ("function", "amount"),
    [*((f, rate) for f in DROPOUTS for rate in (1.5, -1.0)), (jx.gaussian_noise, -1.0)],
)
def test_an_amount_out_of_range(key, function, amount):
    with pytest.raises(ValueError, match=f"is {amount}; pass"):
        function(key, X, amount)
    assert jnp.isnan(jax.jit(function)(key, X, amount)).all()


@every_function
def test_half_precision_is_rounded_float32_and_integers_are_refused(key, function):
    x = jnp.asarray(X, jnp.bfloat16)
    expected = function(key, x.astype(np.float32), 0.1).astype(jnp.bfloat16)
    np.testing.assert_array_equal(function(key, x, np.float32(0.1)), expected, strict=True)
    with pytest.raises(TypeError, match="int32; pass floats"):
        function(key, jnp.arange(3), 0.1)


def test_a_small_rate_on_bfloat16(key):
    dropped = jx.dropout(key, jnp.ones(10**6, jnp.bfloat16), 0.001) == 0
    assert int(dropped.sum()) == pytest.approx(1000, abs=100)


@every_function
def test_gradients(key, x64, function):
    check_grads(lambda x, r: function(key, x, r), (np.float64(X[0, 0]), 0.3), order=2, eps=1e-6)
    for end in (0.0, 1.0):
        assert np.isfinite(jax.grad(lambda r: function(key, X, r).sum())(end))


@every_function
def test_one_compile_serves_all_amounts(key, compiles, function):
    x = jnp.asarray(X[:9])
    function(key, x, 0.1)
    compiles.clear()
    function(key, x, 0.2)
    assert not compiles


@every_function
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharding_changes_nothing(key, function, axis_type):
    x = jax.device_put(X, NamedSharding(cpu_mesh(axis_type), jax.P("a", None, "b")))
    y = function(key, x, 0.3)
    assert y.sharding.is_equivalent_to(x.sharding, 3)
    np.testing.assert_allclose(y, function(key, X, 0.3), atol=1e-6)
