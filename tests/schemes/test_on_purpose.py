"""Presets and `lsuv` keep what a model set on purpose, and aim past its constant factors."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from jax import lax

import jaxnet_init as jx
from jaxnet_init import presets
from tests.support import normals

pytestmark = pytest.mark.usefixtures("users_settings", "quick_compiles")

X, ZEROS = normals(64, 8), np.zeros((8, 8), np.float32)
VECTOR, MATRIX = normals(8, seed=3), normals(8, 8, seed=4)

# How `own` is used after a first layer, its values, and whether those are a design.
CASES = {
    "decay rates": (lambda h, own, v: (h[..., None] * jnp.exp(-jnp.exp(own))).sum(1), MATRIX, True),
    "rates in a product": (lambda h, own, v: h @ jnp.exp(own), MATRIX, True),
    "a fixed basis": (lambda h, own, v: h @ lax.stop_gradient(own), MATRIX, True),
    "an added table": (lambda h, own, v: h[:8] + own, MATRIX, True),
    "unused": (lambda h, own, v: h, MATRIX, True),
    "a prior": (lambda h, own, v: h @ v + own, np.full(8, -4.6, np.float32), True),
    "a step's bias": (lambda h, own, v: h * nn.softplus(h @ v + own), VECTOR, True),
    "a log variance": (lambda h, own, v: h * jnp.exp(0.5 * (h @ v + own)), VECTOR, True),
    "a zero head": (lambda h, own, v: h @ own, ZEROS, True),
    "a zero end of a branch": (lambda h, own, v: h + nn.relu(h @ v) @ own, ZEROS, True),
    "a zero gate": (lambda h, own, v: (h * nn.sigmoid(h @ own)) @ v, ZEROS, True),
    "an attention bias": (
        lambda h, own, v: nn.softmax(h[:8] @ h[:8].T + own[np.eye(8, dtype=int), 0]),
        MATRIX,
        True,
    ),
    "a drawn bias": (lambda h, own, v: h @ v + own, VECTOR, False),
    "a drawn head": (lambda h, own, v: h @ own, MATRIX, False),
}


@pytest.mark.filterwarnings("ignore:lsuv could not calibrate")
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.slow
def test_what_is_kept(key, name, traced):
    use, values, is_kept = CASES[name]
    params = {"w": normals(8, 8, seed=1), "v": normals(8, 8, seed=2), "own": values}

    def fn(p, x):
        return use(jnp.tanh(x @ p["w"]), p["own"], p["v"])

    def changed(params):
        drawn = [jx.reinit(fn, params, key, X, rules=r) for r in (presets.he(), presets.gpt2())]
        return *drawn, jx.lsuv(fn, params, X)

    for new in (jax.jit(changed) if traced else changed)(params):
        assert np.array_equal(new["own"], values) == is_kept
        assert not np.array_equal(new["w"], params["w"])
    assert (jx.reinit(fn, params, key, X, rules={"own": jx.initializers.ones})["own"] == 1).all()


@pytest.mark.parametrize("first", [ZEROS, MATRIX], ids=["all zeros", "a zero kernel in series"])
def test_zeros_that_are_no_design_are_drawn(key, first):
    params = {"a": first, "b": ZEROS, "c": first}
    new = jx.reinit(
        lambda p, x: jnp.tanh(x @ p["a"] @ p["b"]) @ p["c"], params, key, X, rules=presets.he()
    )
    assert all(array.all() for array in new.values())


@pytest.mark.parametrize(
    "layer",
    [
        lambda p, x: x @ (p["w"] / 16) + p["b"],
        lambda p, x: (x @ p["w"]) * lax.rsqrt(jnp.float32(256)) + p["b"],
        lambda p, x: 0.5 * (x @ (-3 * p["w"].T)),
    ],
)
def test_a_constant_factor_belongs_to_its_layer(key, layer):
    params, x = {"w": normals(256, 256), "b": normals(256)}, normals(64, 256, seed=1)
    assert float(
        layer(jx.reinit(layer, params, key, x, rules=presets.he()), x).var()
    ) == pytest.approx(2, 0.1)
    assert float(layer(jx.lsuv(layer, params, x), x).var()) == pytest.approx(1, 1e-3)


@pytest.mark.parametrize(
    "after",
    [
        lambda x, y: (y / 16) @ x.T,
        lambda x, y: x + 0.1 * y,
        lambda x, y: 30 * jnp.tanh(y / 30),
        lambda x, y: jnp.where(x > 0, y / 0.5, 0),
        lambda x, y: nn.gelu(y, approximate=False),
    ],
    ids=["attention", "a branch", "a cap", "dropout", "GELU"],
)
def test_other_factors_are_the_models_design(key, after):
    w, x = normals(256, 256), normals(64, 256, seed=1)
    drawn = jx.reinit(lambda w, x: after(x, x @ w), w, key, x, rules=presets.he())
    assert float(drawn.var()) == pytest.approx(2 / 256, 0.05)
    assert float((x @ jx.lsuv(lambda w, x: after(x, x @ w), w, x)).var()) == pytest.approx(1, 1e-3)


def test_rules_with_a_cache(key):
    attention = nn.MultiHeadDotProductAttention(2, decode=True)
    variables = jx.linen.init(attention, key, jnp.ones((1, 4, 8)), rules=presets.he())
    assert not variables["cache"]["cache_index"]
