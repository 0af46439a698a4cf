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
        lambda p, x: (x @ p["a"] @ p["head"], x @ p["a"] @ p["spare"])[0], params, DIGITS
    )
    assert [row["path"] for row in report.to_dict()["layers"]] == ["a", "head"]
    assert [found[:2] for found in report.findings] == [("unused", "spare")]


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


@pytest.mark.parametrize("name", FAULTY)
@pytest.mark.slow
def test_a_spec_and_its_function_get_the_same_rows_and_findings(key, name):
    net, x = FAULTY[name][0].net(), FAULTY[name][0].x
    params, options = jx.init(net, key), {"key": key, "train": True}

    def fn(params, x):
        return jx.apply_with_state(net, params, jx.init_state(net), x, **options)[0]

    ours = jx.diagnose(fn, params, x)
    expected = jx.diagnose(net, params, x, state=jx.init_state(net), **options)
    assert [found[:3] for found in ours.findings] == [found[:3] for found in expected.findings]
    for table in ("layers", "params"):
        np.testing.assert_equal(
            *([r["path"] for r in each.to_dict()[table]] for each in (ours, expected))
        )
    np.testing.assert_allclose(
        *(numbers(each.to_dict()["layers"][:6]) for each in (ours, expected)), 0.02, 1e-6
    )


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
        (jnp.matmul, {"train": True}, "unexpected keyword argument 'train'"),
        (jnp.add, {}, "no dense, convolution, embedding or recurrent layer"),
        (lambda w, x: (x @ w).argmax(), {}, "the output has no floats"),
        (jnp.matmul, {"loss": jnp.abs}, r"loss returned float32\[64, 64\]"),
    ],
)
def test_bad_input(fn, options, message):
    with pytest.raises((TypeError, ValueError), match=f"^diagnose: .*{message}"):
        jx.diagnose(fn, normals(64, 64), DIGITS, **options)


def test_every_output_counts():
    params = {"policy": normals(64, 4) / 8, "value": np.full((64, 1), np.nan, np.float32)}
    report = jx.diagnose(lambda p, x: (x @ p["policy"], x @ p["value"]), params, DIGITS)
    assert [found[:2] for found in report.findings] == [("non_finite", "value")]


def test_a_head_that_the_loss_does_not_read_is_no_fault():
    def fn(p, x, y):
        return [jnp.tanh(z @ p[f"{name}1"]) @ p[f"{name}2"] for name, z in (("a", x), ("b", y))]

    params = {name: normals(64, 64, seed=i) / 8 for i, name in enumerate(["a1", "a2", "b1", "b2"])}
    for head in (0, 1):
        assert not jx.diagnose(
            fn, params, DIGITS, DIGITS, loss=lambda y, i=head: y[i].var()
        ).findings


def test_a_small_step_is_not_dead():
    def fn(p, x):
        return x + ((x @ p["u"]) * nn.softplus(x @ p["dt"] + p["bias"])) @ p["out"]

    params = {name: normals(64, 64, seed=i) / 8 for i, name in enumerate(["u", "dt", "out"])}
    assert not jx.diagnose(fn, params | {"bias": np.full(64, -5.3, np.float32)}, DIGITS).findings


class Everything(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.RMSNorm(name="rms")(nn.LayerNorm(use_bias=False, use_scale=False, name="norm_0")(x))
        x = nn.BatchNorm(True, name="batch")(nn.GroupNorm(2, name="group")(3 * x))
        return nn.RNN(nn.GRUCell(5, name="gru"), name="rnn")(nn.remat(nn.Dense)(6, name="dense")(x))


def test_every_norm_and_recurrent_layer_has_its_row(key):
    x = DIGITS.reshape(64, 8, 8)
    variables = Everything().init(key, x)
    y, seen = Everything().apply(variables, x, capture_intermediates=True)
    seen = {
        name: each["__call__"][0]
        for name, each in seen["intermediates"].items()
        if name not in ("__call__", "gru")
    }
    rows = jx.diagnose(Everything().apply, variables, x).to_dict()["layers"]
    assert [row["path"].removeprefix("params/") for row in rows] == [
        "norm_0",
        "rms",
        "group",
        "batch",
        "dense",
        "gru",
    ]
    for row in rows:
        output = np.asarray(seen.get(row["path"].removeprefix("params/"), y))
        assert [row["std"], row["batch_std"]] == pytest.approx(
            [output.std(), output.std(0).mean()], 1e-3
        )


@pytest.mark.parametrize("stats", [jx.diagnose, lambda *args: jx.layer_stats(*args).report()])
@pytest.mark.parametrize(
    "layer",
    [
        lambda w, x: jax.lax.map(lambda x: x @ w, x),
        lambda w, x: jax.lax.scan(lambda _, x: (None, x @ w), None, x, reverse=True)[1],
        lambda w, x: jax.lax.cond(x.any(), lambda: x @ w, lambda: x[:, :8]),
    ],
)
def test_a_mapped_or_chosen_layer_has_its_row(stats, layer):
    (row,), y = stats(layer, w := normals(64, 8), DIGITS).to_dict()["layers"], DIGITS @ w
    assert [row["std"], row["batch_std"]] == pytest.approx([y.std(), y.std(0).mean()], 1e-4)


def test_a_new_function_that_computes_the_same_compiles_nothing(compiles):
    def row(shift, pull):
        @jax.custom_vjp
        def reversal(x):
            return x

        reversal.defvjp(lambda x: (x, None), lambda _, grad: (pull * grad,))
        report = jx.diagnose(
            lambda w, x: reversal(nn.relu((x + shift) @ w)), normals(64, 8), DIGITS, loss=jnp.sum
        )
        return report.to_dict()["layers"][-1]

    first = row(np.zeros(64, np.float32), 1.0)
    compiles.clear()
    assert row(np.ones(64, np.float32), 1.0)["mean"] != first["mean"]
    assert not compiles
    assert row(np.zeros(64, np.float32), -3.0)["grad_mean_abs"] == pytest.approx(3)


def test_outputs_by_path_and_a_scope_for_each_layer(key):
    spec = jx.Sequential(jx.Repeat(jx.Dense(64, 64), 2, name="stack"), jx.Activation("relu"))
    params = jx.init(spec, key)
    seen, (a, b) = jx.outputs(spec, params, DIGITS), params["stack"]["kernel"]
    assert list(seen) == ["stack", "activation_0"]
    np.testing.assert_allclose(seen["stack"], [DIGITS @ a, DIGITS @ a @ b], atol=1e-5)
    twice = jx.outputs(lambda p, x: x @ p["w"] @ p["w"], {"w": a}, DIGITS)[""]
    np.testing.assert_allclose(twice, [DIGITS @ a, DIGITS @ a @ a], atol=1e-5)
    text = jax.jit(jx.apply).lower(spec, params, DIGITS).as_text(debug_info=True)
    assert "Sequential/activation_0" in text
