"""Swapping the import changes nothing but speed and half precision."""

import inspect
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxnet_init import initializers

NAMES = [name for name in dir(jax.nn.initializers) if not name.startswith("_")]
ROWS = [name for name in NAMES if name.endswith(("_normal", "_uniform")) and "trunc" not in name]
CALLS = [
    *(f"{name}()" for name in ROWS),
    "zeros",
    "ones",
    "constant(0.1)",
    "constant(np.arange(40.0))",
    "uniform()",
    "uniform(-3.0)",
    "normal()",
    "normal(np.full((3, 24, 40), 2.0))",
    "truncated_normal(0.5)",
    "truncated_normal(0.5, None, -1.0, 3.0)",
    "truncated_normal(2.0, lower=0.0, upper=np.inf)",
    "variance_scaling(0.3, 'fan_out', 'normal')",
    "variance_scaling(0.3, 'fan_geo_avg', 'uniform')",
    "variance_scaling(1.0, 'fan_avg', 'normal', in_axis=(0, 2), out_axis=1)",
    "variance_scaling(1.0, 'fan_in', 'normal', out_axis=1)",
    "he_uniform(batch_axis=0)",
    "orthogonal()",
    "orthogonal(1.5, column_axis=1)",
    "delta_orthogonal(2.0)",
    "delta_orthogonal(column_axis=0)",
]
SHAPE = (3, 24, 40)


def both(call):
    return [
        eval(call, {**vars(module), "np": np}) for module in (initializers, jax.nn.initializers)
    ]


def assert_same_numbers(call, ours, theirs):
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    ours, theirs = np.asarray(ours), np.asarray(theirs)
    if "normal" in call or "orthogonal" in call:
        tolerance = 1e-11 if ours.dtype == np.float64 else 1e-4
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * theirs.std())
    else:
        np.testing.assert_array_max_ulp(ours, theirs, maxulp=1)


@pytest.mark.parametrize("name", sorted(set(NAMES) - {"Initializer"}))
def test_every_name_takes_jaxs_arguments(name):
    ours, theirs = (
        inspect.signature(getattr(module, name)).parameters
        for module in (initializers, jax.nn.initializers)
    )
    assert list(ours)[: len(theirs)] == list(theirs)
    assert name in initializers.__all__


@pytest.mark.parametrize("call", CALLS)
def test_float32_eagerly_and_under_jit(key, call):
    ours, theirs = both(call)
    expected = theirs(key, SHAPE)
    assert_same_numbers(call, ours(key, SHAPE), expected)
    assert_same_numbers(call, jax.jit(ours, static_argnums=1)(key, SHAPE), expected)


@pytest.mark.parametrize("call", CALLS)
def test_float64_is_the_default_under_x64(key, call, x64):
    ours, theirs = (init(key, SHAPE) for init in both(call))
    assert ours.dtype == np.float64
    assert_same_numbers(call, ours, theirs)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("call", CALLS)
def test_half_precision_is_float32_rounded(key, call, dtype):
    ours, _ = both(call)
    expected = np.asarray(ours(key, SHAPE)).astype(dtype)
    np.testing.assert_array_equal(ours(key, SHAPE, dtype), expected, strict=True)


def test_a_million_bfloat16_normals_are_normal(key):
    values = np.asarray(initializers.normal(1.0)(key, (10**6,), jnp.bfloat16), np.float64)
    assert abs(values.mean()) < 0.004
    assert values.min() < -4 and values.max() > 4  # noqa: PT018
    assert len(np.unique(values)) > 2000


@pytest.mark.parametrize(
    "call",
    ["normal(0.5)", "he_normal()", "glorot_uniform()", "orthogonal(2.0)", "constant(1j)", "ones"],
)
def test_complex_dtypes(key, call):
    with jax.numpy_dtype_promotion("standard"):
        ours, theirs = (init(key, (6, 9), jnp.complex64) for init in both(call))
    np.testing.assert_allclose(ours, theirs, atol=1e-6, strict=True)


@settings(max_examples=10)
@given(
    st.lists(st.integers(1, 9), min_size=2, max_size=4),
    st.floats(0.01, 100),
    st.sampled_from(["fan_in", "fan_out", "fan_avg", "fan_geo_avg"]),
)
def test_variance_scaling_on_any_shape(shape, scale, mode):
    call = f"variance_scaling({scale}, {mode!r}, 'uniform')"
    assert_same_numbers(call, *(init(jax.random.PRNGKey(1), shape) for init in both(call)))


@pytest.mark.parametrize(
    "call", [call for call in CALLS if "np.a" not in call and "np.f" not in call]
)
def test_initializers_are_values(call):
    ours, twin = both(call)[0], both(call)[0]
    assert ours == twin == pickle.loads(pickle.dumps(ours)) == jax.tree.map(lambda x: x, ours)
    assert hash(ours) == hash(twin)


def test_dtype_precedence(key):
    init = initializers.normal(dtype=jnp.float16)
    assert init(key, (2,)).dtype == jnp.float16
    assert init(key, (2,), jnp.bfloat16).dtype == jnp.bfloat16
    with pytest.warns(UserWarning, match="jax_enable_x64"):
        assert init(key, (2,), np.float64).dtype == jnp.float32


@pytest.mark.parametrize("call", ["he_normal()", "he_normal(in_axis=0)", "orthogonal()", "zeros"])
def test_empty_arrays(key, call):
    assert both(call)[0](key, (0, 3)).shape == (0, 3)


def test_flaxs_constants_and_no_key():
    assert initializers.zeros_init()(None, (2,), jnp.int32).tolist() == [0, 0]
    assert initializers.ones_init()(None, ()).tolist() == 1.0


def test_inside_a_flax_layer(key):
    ours, theirs = (
        linen.Dense(30, kernel_init=init).init(key, jnp.ones(20))["params"]["kernel"]
        for init in both("he_normal()")
    )
    assert_same_numbers("normal", ours, theirs)
