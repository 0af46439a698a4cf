"""Variances are measured again by running the rescaled model, never taken from `lsuv`."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from jax import lax

import jaxnet_init as jx
from jaxnet_init import initializers
from tests.support import assert_close, by_path, normals, run, scrambled

pytestmark = pytest.mark.usefixtures("users_settings")

X = 30 * normals(16, 6, 8) + 5


def assert_unit(*variances):
    np.testing.assert_allclose(np.hstack(variances), 1, atol=0.02)


def test_each_layer_of_a_spec(key):
    kept = jx.Dense(8, 8, bias_init=initializers.supplied(np.linspace(-1, 1, 8)))
    specs = [
        jx.Conv(8, 8, (3,), groups=4),
        jx.ConvTranspose(8, 8, (2,), strides=2),
        kept,
        jx.Dense(8, 1),
    ]
    specs = [each for spec in specs for each in (spec, jx.Activation("relu"))]
    params = jx.init(jx.Sequential(*specs), key)
    params = jx.lsuv(jx.Sequential(*specs), scrambled(params) | {"dense_0": params["dense_0"]}, X)
    for end in (1, 3, 5, 7):
        part = jx.Sequential(*specs[:end])
        assert_unit(run(part, {name: params[name] for name in jx.init(part, key)}, X).var())
    assert not params["conv_0"]["bias"].any()
    assert_close(params["dense_0"]["bias"], np.linspace(-1, 1, 8, dtype=np.float32), 0)


def test_each_slice_of_nested_stacks(key):
    spec = jx.Repeat(jx.Repeat(jx.Sequential(jx.Dense(8, 8), jx.Activation("gelu")), 3), 10)
    x, variances = X, []
    for kernel in jx.lsuv(spec, jx.init(spec, key), X)["dense_0"]["kernel"].reshape(30, 8, 8):
        variances.append((x := x @ kernel).var())
        x = jax.nn.gelu(x)
    assert_unit(variances)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        x = x + nn.MultiHeadAttention(2, bias_init=nn.initializers.ones)(nn.LayerNorm()(x))
        return x + nn.Dense(8)(nn.gelu(nn.Dense(12)(x))), None


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, ids):
        axes = {"params": 1, "intermediates": 0}
        blocks = nn.scan(nn.remat(Block), axes, split_rngs={"params": True}, length=3, reverse=True)
        return blocks()(nn.Embed(20, 8)(ids), None)[0]


def test_a_scanned_flax_transformer(key):
    model, ids = Transformer(), np.random.default_rng(0).integers(20, size=(16, 6))
    variables = jx.lsuv(model.apply, jx.linen.init(model, key, ids), ids)
    kinds = (nn.Dense, nn.DenseGeneral, nn.Embed)
    _, seen = model.apply(variables, ids, capture_intermediates=lambda m, _: isinstance(m, kinds))
    outputs = [y.reshape(3 if "Scan" in path else 1, -1) for path, y in by_path(seen).items()]
    assert len(outputs) == 7
    assert_unit(*(y.var(axis=1) for y in outputs))


def test_an_equinox_ensemble(key):
    def outputs(models, x):
        def one(model):
            hidden = jax.vmap(model.layers[0])(x)
            return hidden, jax.vmap(model.layers[1])(jax.nn.relu(hidden))

        return eqx.filter_vmap(one)(models)

    models = eqx.filter_vmap(lambda key: eqx.nn.MLP(8, 2, 5, 1, key=key))(jax.random.split(key, 3))
    assert_unit(*(y.var(axis=(1, 2)) for y in outputs(jx.lsuv(outputs, models, X[0]), X[0])))


@pytest.mark.parametrize(
    "outputs",
    [
        lambda w, x: [y := x @ w[0], jnp.tanh(y) @ w[1]],
        lambda w, x: [x @ w[0][:, :4], jnp.tanh(x) @ w[0][:, 4:]],
        lambda w, x: [x @ (0.1 * w[0].T)],
        lambda w, x: [(1e25 * x) @ w[1]],
    ],
)
def test_parts_of_one_array(outputs):
    assert_unit(*(y.var() for y in outputs(jx.lsuv(outputs, normals(2, 8, 8), X), X)))


def test_a_frozen_bias_after_a_residual_sum():
    def outputs(p, x):
        branch = x @ p["v"]
        return branch, (x + branch + lax.stop_gradient(p["b"])) @ p["w"]

    def last(p, x):
        return outputs(p, x)[1]

    params = {"v": normals(8, 8), "w": normals(8, 8, seed=1), "b": normals(8) / 9}
    assert_unit(*(y.var() for y in outputs(jx.lsuv(last, params, X), X)))


def test_half_precision_and_jit(key):
    spec, x = jx.Dense(8, 8), jnp.asarray(10 * X, jnp.float16)
    params = jax.jit(lambda params: jx.lsuv(spec, params, x))(jx.init(spec, key, dtype=jnp.float16))
    assert params["kernel"].dtype == jnp.float16
    assert_unit(run(spec, params, x).astype(jnp.float32).var())


def test_what_is_left_alone(key):
    spec = jx.Sequential(
        jx.Frozen(jx.Dense(8, 8, name="frozen")),
        jx.Dense(8, 8, kernel_init=initializers.supplied(np.eye(8)), name="supplied"),
        jx.LSTM(8, 8),
        jx.GRU(8, 8),
        jx.BatchNorm(8),
        jx.Residual(jx.Dense(8, 8, kernel_init=initializers.zeros)),
        jx.Dense(8, 8, name="last"),
    )
    old = jx.init(spec, key)
    with pytest.warns(UserWarning, match="lsuv could not") as caught:
        new = jx.lsuv(spec, old, X)
    message = str(caught[0].message)
    assert "'lstm_0/kernel', 'lstm_0/recurrent_kernel'" in message
    assert "frozen" not in message
    assert "residual_0" not in message
    assert_unit(run(spec, new, X).var())
    assert_close(new | {"last": {}}, old | {"last": {}}, 0)


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (lambda w, x: x @ w[0] @ w[0], "more than once"),
        (lambda w, x: x @ (w[0] / jnp.linalg.norm(w[0])), "more than once"),
        (lambda w, x: lax.map(lambda x: x @ w[0], x), "more than once"),
        (lambda w, x: lax.cond(x.any(), lambda: x @ w[0], lambda: x), "cond"),
        (lambda w, x: (0 * x) @ w[0], "constant"),
        (lambda w, x: jnp.fft.fft(x) @ w[0], "spectrum"),
        (lambda w, x: x @ (w[0] + 1), "does not scale"),
        (lambda w, x: lax.scan(lambda x, w: (x @ w, None), x, w[::-1]), "told apart"),
        (lambda w, x: x @ jnp.hstack([w[0], jnp.eye(8)]), "concatenated"),
        (lambda w, x: x @ jnp.exp(w[0]), "not understood"),
    ],
)
def test_what_cannot_be_calibrated_is_named(fn, reason):
    old = {"w": normals(2, 8, 8)}
    with pytest.warns(UserWarning, match=f"'w': .*{reason}"):
        assert_close(jx.lsuv(lambda p, x: fn(p["w"], x), old, X), old, 0)


@pytest.mark.parametrize(
    "layer", [jx.Dense(8, 8), jx.Conv(8, 8, (3,)), jx.Conv(8, 8, (2,), strides=2)]
)
def test_masked_steps_are_left_out(key, layer):
    spec = jx.Sequential(jx.Repeat(jx.Dense(8, 8), 2), jx.Activation("sigmoid"), layer)
    params, padded = jx.init(spec, key), np.pad(X, ((0, 0), (7, 3), (0, 0)))
    mask = padded.any(-1)
    assert_close(jx.lsuv(spec, params, padded, mask=mask), jx.lsuv(spec, params, X), 1e-4)


@pytest.mark.parametrize("form", [np.bool_, np.float32, lambda mask: np.where(mask, 0, -np.inf)])
def test_a_functions_mask_is_left_out(form):
    def fn(w, x, mask):
        return jax.vmap(jax.vmap(lambda x: w @ x))(x)

    mask = normals(16, 6, seed=1) > 0
    assert_unit(
        fn(jx.lsuv(fn, normals(8, 8), X * mask[..., None], mask=form(mask)), X, None)[mask].var()
    )


def test_an_output_that_overflows_float16_at_first():
    w, x = (100 * normals(8, 8)).astype(np.float16), (100 * X).astype(np.float16)
    assert_unit(np.float32(x @ jx.lsuv(lambda w, x: x @ w, w, x)).var())


def test_a_layer_that_rounding_leaves_short_is_named():
    w, x = normals(8, 8).astype(np.float16), 1e7 * X
    with pytest.warns(UserWarning, match="'w': its output is left at variance"):
        jx.lsuv(lambda p, x: x @ p["w"], {"w": w}, x)


@pytest.mark.parametrize("seed", range(3))
def test_a_complex_kernel(seed):
    w = 0.01 * jax.random.normal(jax.random.key(seed), (8, 16), jnp.complex64)
    assert_unit((X @ jx.lsuv(lambda w, x: x @ w, w, X)).var())


def test_where(key):
    spec = jx.Sequential(jx.Dense(8, 8), jx.Dense(8, 8))
    old = scrambled(jx.init(spec, key))
    new = jx.lsuv(spec, old, X, where="dense_1/*")
    assert_close(new["dense_0"], old["dense_0"], 0)
    assert_unit(run(spec, new, X).var())
