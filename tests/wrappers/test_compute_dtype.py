import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn

import jaxnet_init as jx
from tests.specs import SPECS
from tests.support import assert_close, normals, run

pytestmark = pytest.mark.usefixtures("quick_compiles")

X, HALF = normals(2, 6, 4), jnp.bfloat16


@pytest.mark.slow
@pytest.mark.parametrize("spec", SPECS, ids=range(len(SPECS)))
def test_every_spec_runs_in_half_precision_and_keeps_its_own_dtypes(spec, key):
    x = (abs(X) * 2).astype(int) if isinstance(spec, jx.Embedding) else X
    params, state, half = jx.init(spec, key), jx.init_state(spec), jx.ComputeDtype(spec, HALF)

    def loss(params):
        y, new = jx.apply_with_state(half, params, state, x, key=key, train=True)
        return y.astype(jnp.float32).sum(), (y, new)

    grads, (y, new) = jax.eval_shape(jax.grad(loss, has_aux=True), params)
    assert y.dtype == (jnp.float32 if isinstance(spec, jx.ComputeDtype) else HALF)
    assert all(array.dtype == jnp.float32 for array in jax.tree.leaves((grads, new)))


def test_it_gives_what_flax_gives_with_that_dtype(key, users_settings):
    spec = jx.Sequential(jx.Dense(4, 8, name="layers_0"), jx.LayerNorm(8, name="layers_1"))
    params = jx.init(spec, key)
    params["layers_1"]["scale"] = normals(8)

    def model(dtype):
        return nn.Sequential([nn.Dense(8, dtype=dtype), nn.LayerNorm(dtype=dtype)]).apply

    expected = model(HALF)({"params": params}, X).astype(jnp.float32)
    adopted = jx.adopt(lambda p, x: model(None)({"params": p}, x), params, X)
    for inner, tolerance in ((spec, 1e-2), (adopted, 3e-2)):
        y = run(jx.ComputeDtype(inner, HALF), params, X)
        assert y.dtype == HALF
        assert_close(y.astype(jnp.float32), expected, tolerance)


def test_an_inner_one_sees_parameters_that_were_never_rounded(key):
    exact = jx.Repeat(jx.ComputeDtype(jx.Dense(4, 4), jnp.float32), 2)
    params, x = jx.init(exact, key), X.astype(HALF).astype(jnp.float32)
    assert_close(jx.apply(jx.ComputeDtype(exact, HALF), params, x), jx.apply(exact, params, x))


def test_a_frequent_tokens_gradient_is_summed_in_full_precision(key):
    spec, ids = jx.ComputeDtype(jx.Embedding(2, 1), HALF), np.zeros(1001, int)
    grads = jax.grad(lambda p: jx.apply(spec, p, ids).astype(float).sum())(jx.init(spec, key))
    assert grads["embedding"].tolist() == [[1001], [0]]


def test_side_inputs_and_caches_take_the_dtype(key):
    layers = jx.MultiHeadAttention(4, 2, causal=True), jx.MultiHeadAttention(4, 2, context="memory")
    spec = jx.ComputeDtype(jx.Repeat(jx.Sequential(*layers, jx.GRU(4, 4)), 2), HALF)
    y, cache = jx.apply_with_cache(spec, jx.init(spec, key), jx.init_cache(spec, 2, 6), X, memory=X)
    assert y.dtype == cache["multi_head_attention_0"]["keys"].dtype == HALF
    assert cache["gru_0"]["h"].dtype == jnp.float32


@pytest.mark.parametrize("dtype", ["int8", "float8_e4m3fn", "float64"])
def test_a_dtype_that_cannot_serve_is_refused(dtype):
    with pytest.raises(ValueError, match=dtype):
        jx.apply(jx.ComputeDtype(jx.Sequential(), dtype), {}, X)
