"""`diagnose` on functions that are not specs."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import jaxnet_init as jx
from benchmarks import flax_twins
from tests.reports.zoo import DIGITS, FAULTY, IDS, IMAGES
from tests.support import normals

pytestmark = pytest.mark.usefixtures("users_settings", "quick_compiles")


def numbers(rows):
    return [[v for name, v in row.items() if name not in ("id", "path", "slice")] for row in rows]


def test_a_scanned_linen_model_gives_the_numbers_of_its_spec(key):
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return nn.relu(nn.LayerNorm(name="norm")(nn.Dense(64, name="dense")(x))), None

    block = jx.Dense(64, 64, name="dense"), jx.LayerNorm(64, name="norm"), jx.Activation("relu")
    spec, model = jx.Repeat(jx.Sequential(*block), 3), nn.scan(Block, {"params": 0}, length=3)()
    params = jx.init(spec, key)
    ours, expected = (
        jx.diagnose(net, params, DIGITS, loss=lambda y: jnp.sin(y).mean()).to_dict()
        for net in (lambda params, x: model.apply({"params": params}, x, None)[0], spec)
    )
    assert [row["path"] for row in ours["layers"]] == ["dense", "norm", "norm/relu"] * 3
    np.testing.assert_allclose(numbers(ours["layers"]), numbers(expected["layers"]), 1e-3, 1e-6)
    ours, expected = (
        sorted(r["params"], key=lambda p: (p["path"], p["slice"])) for r in (ours, expected)
    )
    np.testing.assert_allclose(numbers(ours), numbers(expected), 1e-3, 1e-7)


def test_the_batch_is_found_under_vmap_though_the_width_equals_it(key):
    model = eqx.nn.MLP(64, 64, 64, 1, use_bias=False, use_final_bias=False, key=key)
    x = DIGITS * np.arange(64, dtype=np.float32)[:, None]
    first = jx.diagnose(lambda model, x: jax.vmap(model)(x), model, x).to_dict()["layers"][0]
    y = x @ np.asarray(model.layers[0].weight).T
    assert first["batch_std"] == pytest.approx(y.std(0).mean(), 1e-4)


def test_a_stopped_gradient_hides_no_output_and_custom_derivatives_hold():
    @jax.custom_vjp
    def tripled(x):
        return x

    tripled.defvjp(lambda x: (x, None), lambda _, grad: (3 * grad,))

    def fn(p, x):
        return tripled(jax.lax.stop_gradient(x @ p["a"]) @ p["b"])

    params = {"a": normals(64, 8), "b": normals(8, 8)}
    a, b = jx.diagnose(fn, params, DIGITS, loss=jnp.sum).to_dict()["layers"]
    assert (a["std"], a["grad_mean_abs"]) == (pytest.approx((DIGITS @ params["a"]).std()), 0)
    assert b["grad_mean_abs"] == pytest.approx(3)


def test_a_layer_that_reaches_no_output_has_no_row():
    params = {"a": normals(64, 8) / 8, "head": np.zeros((8, 2), np.float32), "spare": normals(8, 2)}
    report = jx.diagnose(
        lambda p, x: (x @ p["a"] @ p["head"], x @ p["a"] @ p["spare"]), params, DIGITS
    )
    assert [row["path"] for row in report.to_dict()["layers"]] == ["a", "head"]
    assert report.findings == []


class Modulated(nn.Module):
    """Its branch starts closed, behind a gate that another input sets."""

    @nn.compact
    def __call__(self, x):
        x, time = nn.Dense(16)(x[:, 1:]), nn.silu(nn.Dense(16)(x[:, 20:21]))
        for _ in range(2):
            gate = nn.Dense(16, kernel_init=nn.initializers.zeros)(time)
            x = x + gate * nn.Dense(16)(nn.gelu(nn.Dense(16)(nn.LayerNorm()(x))))
        return nn.Dense(3)(x)


@pytest.mark.parametrize(
    ("model", "x"),
    [
        (flax_twins.ResNet((1, 1), 4, 10), IMAGES.repeat(2, 1).repeat(2, 2)),
        (flax_twins.GPT(50, 8, 16, 2, 4, 0.1), IDS),
        (flax_twins.Tagger(50, 8, 8, 5, 0.1), IDS),
        (Modulated(), DIGITS),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_healthy_model_is_not_flagged(key, model, x):
    def fn(variables, x):
        return model.apply(variables, x, rngs=key, mutable="batch_stats")[0]

    assert jx.diagnose(fn, jx.linen.init(model, key, x), x).findings == []


@pytest.mark.parametrize(
    "name", ["a tiny kernel", "a negative bias", "a dead branch", "a huge branch", "chaos"]
)
def test_a_planted_fault_is_found(key, name):
    plan, kind, path = FAULTY[name]
    net = plan.net()
    (found,) = jx.diagnose(lambda p, x: jx.apply(net, p, x), jx.init(net, key), plan.x).findings
    path = {"next": "odd/relu", "stack": "stack/dense_0"}.get(path, path)
    assert (found.kind, found.path) == (kind, path)


@pytest.mark.parametrize(("activation", "advice"), [(nnx.relu, "presets.he()"), (nnx.gelu, "lsuv")])
def test_the_remedy_for_an_nnx_model_clears_its_fault(key, activation, advice):
    def make(rngs):
        init = nnx.initializers.normal(0.02)
        layers = (nnx.Linear(64, 64, kernel_init=init, rngs=rngs) for _ in range(6))
        return nnx.Sequential(*(step for layer in layers for step in (layer, activation)))

    def fn(model, x):
        return model(x)

    model = jx.nnx.init(make, key)
    (found,) = jx.diagnose(fn, model, DIGITS).findings
    assert (found.kind, advice in found.message) == ("vanishing", True)
    he = jx.reinit(fn, model, key, DIGITS, rules=jx.presets.he())
    assert not jx.diagnose(
        fn, jx.lsuv(fn, model, DIGITS) if advice == "lsuv" else he, DIGITS
    ).findings


@pytest.mark.parametrize(
    ("fn", "options", "message"),
    [
        (jnp.matmul, {"train": True}, "for a spec; set them inside"),
        (jnp.add, {}, "no dense, convolution or embedding layer"),
        (lambda w, x: (x @ w).argmax(), {}, "the output has no floats"),
        (jnp.matmul, {"loss": jnp.abs}, r"loss returned float32\[64, 64\]"),
    ],
)
def test_bad_input(fn, options, message):
    with pytest.raises((TypeError, ValueError), match=f"^diagnose: .*{message}"):
        jx.diagnose(fn, normals(64, 64), DIGITS, **options)
