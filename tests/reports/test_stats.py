"""The numbers, against plain `jax.grad` and NumPy."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxnet_init as jx
from tests.specs import SPECS
from tests.support import Stack, assert_close, cpu_mesh, cpu_only, normals, scrambled

pytestmark = pytest.mark.usefixtures("quick_compiles")

X = normals(12, 4)
BLOCK = jx.Sequential(jx.Dense(4, 4), jx.Activation("tanh"))
NET = jx.Sequential(jx.Repeat(jx.Residual(BLOCK), 2, name="stack"), jx.Dense(4, 3, name="head"))


def loss(y):
    return jnp.sin(y).mean()


def described(y, grad):
    y = np.asarray(y, float)
    return [y.mean(), y.std(), abs(y).mean(), y.std(0).mean(), abs(np.asarray(grad, float)).mean()]


def numbers(rows):
    return [
        [v for k, v in row.items() if isinstance(v, float) and k != "dead_units"] for row in rows
    ]


def in_a_program(*args, **options):
    return jx.layer_stats(*args, **options).report()


WAYS = pytest.mark.parametrize("diagnose", [jx.diagnose, in_a_program])


@WAYS
def test_every_number_in_execution_order(diagnose, key):
    def by_hand(params, nudges):
        x, seen, stack = X, [], params["stack"]["body"]["dense_0"]
        for i in range(2):
            seen.append(x @ stack["kernel"][i] + stack["bias"][i][None] + nudges[2 * i])
            seen.append(jnp.tanh(seen[-1]) + nudges[2 * i + 1])
            x = x + seen[-1]
        seen.append(x @ params["head"]["kernel"] + params["head"]["bias"][None] + nudges[4])
        return loss(seen[-1]), seen

    params, nudges = scrambled(jx.init(NET, key)), [jnp.zeros((12, n)) for n in (4, 4, 4, 4, 3)]
    (grads, pulled), seen = jax.grad(by_hand, (0, 1), has_aux=True)(params, nudges)
    report = json.loads(json.dumps(diagnose(NET, params, X, loss=loss).to_dict()))
    inner = ["stack/body/dense_0", "stack/body/activation_0"]
    assert [(row["path"], row["slice"]) for row in report["layers"]] == [
        *((path, [i]) for i in range(2) for path in inner),
        ("head", []),
    ]
    np.testing.assert_allclose(
        numbers(report["layers"]), list(map(described, seen, pulled, strict=True)), 2e-5
    )

    def in_order(tree):
        stack, names = tree["stack"]["body"]["dense_0"], ("kernel", "bias")
        return [*(stack[n][i] for i in range(2) for n in names), *map(tree["head"].get, names)]

    pairs = zip(in_order(params), in_order(grads), strict=True)
    expected = [[abs(p).mean(), p.std(), abs(g).mean()] for p, g in pairs]
    np.testing.assert_allclose(numbers(report["params"]), expected, 2e-5)
    assert [row["id"] for row in report["params"]] == list(range(6))


@WAYS
@settings(max_examples=15)
@given(
    st.sampled_from([(1, 3), (7, 5), (8, 2, 700), (24, 9)]),
    st.sampled_from([1e-28, 1e-3, 1.0, 1e30]),
    st.sampled_from([0, 300]),
)
def test_no_size_or_offset_overflows_or_cancels(diagnose, shape, scale, offset):
    x = np.float32(scale) * (normals(*shape) + offset)
    row = numbers(diagnose(jx.Activation("identity"), {}, x).to_dict()["layers"])[0]
    np.testing.assert_allclose(row[:4], described(x, x)[:4], 1e-3, 1e-6 * scale)


@WAYS
def test_float16_near_its_largest(diagnose):
    x = (60000 + 1000 * normals(64, 64)).astype(np.float16)
    row = numbers(diagnose(jx.Activation("identity"), {}, x).to_dict()["layers"])[0]
    np.testing.assert_allclose(row[:4], described(x, x)[:4], 1e-4)
    assert row[4] == pytest.approx((2 / np.pi) ** 0.5, rel=0.05)  # of a standard normal


def test_padding_is_not_counted(key):
    spec, x = jx.Sequential(jx.Dense(4, 4), jx.GRU(4, 3), jx.GlobalAvgPool()), normals(5, 3, 4)
    params = scrambled(jx.init(spec, key))
    padded, mask = (
        np.pad(x, ((0, 0), (2, 1), (0, 0))),
        np.pad(np.ones((5, 3), bool), ((0, 0), (2, 1))),
    )
    plain, masked = (
        jx.layer_stats(spec, params, x, loss=loss, mask=m) for x, m in [(x, None), (padded, mask)]
    )
    assert_close((masked.layers, masked.params), (plain.layers, plain.params))


@pytest.mark.parametrize("spec", SPECS, ids=lambda spec: type(spec).__name__)
def test_every_spec_can_be_measured_and_summed_up(spec, key):
    x = np.ones((2, 5), np.int32) if isinstance(spec, jx.Embedding) else normals(2, 5, 4)

    def step():
        params, state = jx.init(spec, key), jx.init_state(spec)
        return jx.grad_with_stats(spec, params, x, loss=loss, state=state, key=key, train=True)

    stats = jax.eval_shape(step).stats
    assert {label.split("[")[0] for label in stats.param_labels} == set(jx.param_keys(spec))
    assert stats.layers["std"].shape == (len(stats.layer_labels),)
    summary = jx.summary(spec, x.shape)
    assert summary.trainable + summary.frozen == jx.num_params(spec)


def test_a_training_loop_in_one_program(key):
    spec = jx.Sequential(jx.Repeat(BLOCK, 2, remat=True), jx.BatchNorm(4), jx.Dropout(0.5))
    params, state = jx.init(spec, key), jx.init_state(spec)
    options = {"loss": loss, "key": key, "train": True}

    def step(carry, x):
        value, grads, state, stats = jx.grad_with_stats(spec, params, x, state=carry[0], **options)
        return (state, carry[1].add(loss=value)), (grads, stats)

    def loop(xs):
        return jax.lax.scan(step, (state, jx.Metrics("loss")), xs)

    def plain(params):
        y, new = jx.apply_with_state(spec, params, state, X, key=key, train=True)
        return loss(y), new

    (moved, metrics), history = jax.jit(loop)(X[None])
    (value, new), grads = jax.value_and_grad(plain, has_aux=True)(params)
    got, stats = jax.tree.map(lambda a: a[0], history)
    assert_close((metrics.compute()["loss"], moved, got), (value, new, grads))
    reports = stats.report(), jx.diagnose(spec, params, X, state=state, **options)
    np.testing.assert_allclose(*(numbers(r.to_dict()["layers"]) for r in reports), atol=1e-6)
    assert "callback" not in str(jax.make_jaxpr(loop)(X[None]))
    with pytest.raises(ValueError, match=r"statistics of \(1,\) calls"):
        history[1].report()


def test_users_scans_and_stopped_gradients_hide_nothing(key):
    class Detached(jx.Wrapper):
        def forward(self, params, x, ctx):
            return jax.lax.stop_gradient(super().forward(params, x, ctx))

    spec = jx.Sequential(jx.Dense(4, 4), Detached(jx.Dense(4, 4)), Stack(jx.Dense(4, 4), 3))
    rows = jx.diagnose(spec, jx.init(spec, key), X).to_dict()["layers"]
    assert all(0.1 < row["std"] < 1.1 for row in rows)
    assert [row["grad_mean_abs"] > 0 for row in rows] == [False, False, True, True, True]


def test_a_loss_sees_its_newest_targets_and_compiles_nothing(key, compiles):
    params, targets = (
        jx.init(NET, key),
        [jnp.asarray(normals(12, 3)), jnp.asarray(9 * normals(12, 3))],
    )

    def error(y):
        return (y * targets[-1]).sum()

    first = jx.layer_stats(NET, params, X, loss=error)
    compiles.clear(), targets.pop()
    second = jx.layer_stats(NET, params, X, loss=error)
    assert not compiles
    assert_close(first.layers["grad_mean_abs"], 9 * second.layers["grad_mean_abs"])


@cpu_only
@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_a_sharded_batch(axis_type, key):
    params = jx.init(NET, key)
    expected = jx.layer_stats(NET, params, X)
    with jax.set_mesh(cpu_mesh(axis_type)):
        stats = jx.layer_stats(NET, jax.device_put(params, jax.P()), jax.device_put(X, jax.P("a")))
    assert_close(*jax.device_get((stats, expected)))


def test_bad_input(key):
    params, norm = jx.init(NET, key), jx.BatchNorm(4)
    cases = {
        r"loss returned float32\[12, 3\]": lambda: jx.diagnose(NET, params, X, loss=jnp.sin),
        r"^diagnose: loss is 'mse'": lambda: jx.diagnose(NET, params, X, loss="mse"),
        r"^diagnose: key is 0": lambda: jx.diagnose(NET, params, X, key=0),
        r"pass state=jx.init_state": lambda: jx.diagnose(norm, jx.init(norm, key), X),
        r"lacks 'head/kernel'": lambda: jx.diagnose(NET, params | {"head": {}}, X),
        r"the output has no floats": lambda: jx.diagnose(jx.Activation(jnp.argmax), {}, X),
    }
    for message, call in cases.items():
        with pytest.raises((TypeError, ValueError), match=message):
            call()
