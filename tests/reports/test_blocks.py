"""The rows for streams, attention and routers, and the faults that sizes do not show."""

import inspect

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import AxisType
from scipy import special, stats

import jaxnet_init as jx
from tests.support import cpu_mesh, normals

pytestmark = pytest.mark.usefixtures("users_settings", "quick_compiles")

X = normals(4, 6, 16)
PARAMS = {name: normals(16, 16, seed=seed) / 4 for seed, name in enumerate("qkvo", 1)}
MASK = np.tri(6, dtype=bool)


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return f"{__file__}:{first + next(i for i, line in enumerate(lines) if text in line)}"


WAYS = {
    "by hand": lambda q, k, v: jax.nn.softmax(jnp.where(MASK, q @ k.mT / 4, -1e9)) @ v,
    "with where": lambda q, k, v: jax.nn.softmax(q @ k.mT / 4, where=MASK) @ v,
    "added": lambda q, k, v: jax.nn.softmax(q / 4 @ k.mT - 1e4 * ~MASK) @ v,
    "Flax": lambda *qkv: nn.dot_product_attention(*(a[:, :, None] for a in qkv), mask=MASK)[
        :, :, 0
    ],
    "jax.nn": lambda *qkv: jax.nn.dot_product_attention(
        *(a[:, :, None] for a in qkv), is_causal=True
    )[:, :, 0],
}


def block(way):
    return lambda p, x: x + WAYS[way](*(x @ p[name] for name in "qkv")) @ p["o"]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("report", [jx.diagnose, lambda *args: jx.layer_stats(*args).report()])
def test_the_numbers_are_scipys(way, report):
    q, k, v = (X @ PARAMS[name] for name in "qkv")
    logits = np.where(MASK, q @ k.mT / 4, -np.inf)
    weights, seen = special.softmax(logits, -1), np.where(MASK, logits, np.nan)[:, 1:]
    tables = report(block(way), PARAMS, X).to_dict()
    (attention,), (stream,) = tables["attention"], tables["streams"]
    del attention["path"], attention["slice"]
    assert attention == pytest.approx(
        {
            "logit_std": np.nanstd(seen, -1).mean(),
            "logit_max": abs(np.nanmax(seen, -1)).max(),
            "entropy": stats.entropy(weights, axis=-1).mean() / np.log(np.arange(1, 7)).mean(),
            "step_std": abs(v - v.mean(1, keepdims=True)).mean() / abs(v).mean(),
        },
        1e-3,
    )
    branch = abs(weights @ v @ PARAMS["o"]).mean()
    assert (stream["shortcut"], stream["branch"]) == pytest.approx((abs(X).mean(), branch), 1e-4)
    assert tables["findings"] == []


def test_a_routers_load_is_counted():
    def fn(p, x):
        best, chosen = jax.lax.top_k(x @ p["router"], 2)
        return jnp.einsum("btk,btkio,bti->bto", jax.nn.softmax(best), p["experts"][chosen], x)

    params = {"router": normals(16, 8) / 4, "experts": normals(8, 16, 16) / 4}
    (row,) = jx.diagnose(fn, params, X).to_dict()["routers"]
    counts = np.bincount((X @ params["router"]).argmax(-1).ravel(), minlength=8)
    assert (row["path"], row["idle"]) == ("router", (counts == 0).sum())
    assert row["busiest"] == pytest.approx(counts.max() / 24)


@given(st.sets(st.integers(0, 15), max_size=14))
def test_dead_units_are_counted_over_examples_and_steps(off):
    net = jx.Sequential(jx.Dense(16, 16), jx.Activation("relu"))
    bias = np.float32([-50 * (unit in off) for unit in range(16)])
    params = {"dense_0": {"kernel": PARAMS["q"], "bias": bias}}
    for report in (jx.diagnose(net, params, X), jx.layer_stats(net, params, X).report()):
        assert [row["dead_units"] for row in report.to_dict()["layers"]] == [0, len(off)]


def transformer():
    attend = jx.Sequential(
        jx.LayerNorm(16), jx.MultiHeadAttention(16, 2, causal=True, name="heads")
    )
    feed = jx.Sequential(
        jx.LayerNorm(16),
        jx.Dense(16, 16, name="up"),
        jx.Activation("relu"),
        jx.Dense(16, 16, name="down"),
    )
    blocks = jx.Sequential(jx.Residual(attend, name="attend"), jx.Residual(feed, name="feed"))
    return jx.Sequential(jx.Repeat(blocks, 4, name="blocks"), jx.LayerNorm(16), jx.Dense(16, 5))


def test_independent_faults_are_each_listed_in_order_for_a_spec_and_its_function(key):
    params = jax.tree.map(np.array, jx.init(net := transformer(), key))
    attend, feed = (params["blocks"][name]["body"] for name in ("attend", "feed"))
    feed["up"]["bias"][0] = -20
    feed["down"]["kernel"][1] *= 500
    attend["heads"]["query"]["kernel"][3] *= 50
    expected = [
        ("dead", "blocks/feed/body/activation_0", (0,)),
        ("swamping", "blocks/feed/body/down", (1,)),
        ("saturated", "blocks/attend/body/heads", (3,)),
    ]
    found = jx.diagnose(net, params, X, causal=True).findings
    assert [each[:3] for each in found] == expected
    assert found[2].source == line_of(transformer, "MultiHeadAttention")
    assert [
        f[:3] for f in jx.diagnose(lambda p, x: jx.apply(net, p, x), params, X).findings
    ] == expected


def test_one_mistake_in_every_block_is_one_finding(key):
    params = jx.init(net := transformer(), key)
    params["blocks"]["attend"]["body"]["heads"]["key"]["kernel"] *= 50
    (found,) = jx.diagnose(net, params, X).findings
    assert found.slice == (0,)
    assert "kernel[3]" in found.message


def test_an_equal_function_elsewhere_has_its_own_line():
    def first(p, x):
        return x @ p["q"] @ p["k"]

    def second(p, x):
        return x @ p["q"] @ p["k"]

    params = {"q": 1e5 * PARAMS["q"], "k": PARAMS["k"]}
    for fn in (first, second, jax.jit(first)):
        for report in (jx.diagnose(fn, params, X), jx.layer_stats(fn, params, X).report()):
            assert report.findings[0].source == line_of(fn, "return")


def root(x):
    return jnp.sqrt(jnp.maximum(x, 0) * 1.0 + x * 0)


def length(x):
    return jnp.linalg.norm(x * 0, axis=-1, keepdims=True) + x


def square(x):
    return jnp.square(jnp.full_like(x, 300, jnp.float16) + 0 * x.astype(jnp.float16))


def logarithm(x):
    return jax.lax.scan(lambda c, x: (c - 1, x + jnp.log(c)), 1.5, x)[1]


@pytest.mark.parametrize(
    ("operation", "said"),
    [
        (root, "in the derivative of sqrt, div of 0.5 and 0 gives infinity in float32"),
        (length, "in the derivative of sqrt, div of 0.5 and 0 gives infinity in float32"),
        (square, "square of 300 gives infinity in float16"),
        (logarithm, "log of -0.5 gives NaN in float32"),
    ],
)
def test_the_operation_its_value_and_its_line(operation, said):
    def fn(p, x):
        guarded = jnp.where(x > 0, jnp.log(x), -1)  # a NaN that goes nowhere is not to blame
        return operation(guarded @ p["q"]) @ p["k"]

    (found,) = jx.diagnose(fn, {name: PARAMS[name] for name in "qk"}, X).findings
    assert (found.kind, found.path, found.source) == (
        "non_finite",
        "q",
        line_of(operation, "return"),
    )
    assert said in found.message


def test_a_softmax_over_one_class_in_the_loss():
    def loss(logits):
        return optax.softmax_cross_entropy(logits, jnp.ones_like(logits)).mean()

    (found,) = jx.diagnose(
        lambda p, x: x @ p["w"], {"w": PARAMS["q"][:, :1]}, X, loss=loss
    ).findings
    assert (found.kind, found.path) == ("one_class", "")


@pytest.mark.parametrize("reduce", [jnp.mean, jnp.sum])
def test_a_head_is_overconfident_only_if_it_is_wrong(reduce):
    def kinds(labels):
        def loss(logits):
            return reduce(optax.softmax_cross_entropy_with_integer_labels(logits, labels))

        return [
            f.kind
            for f in jx.diagnose(lambda p, x: x @ p["w"], {"w": kernel}, X, loss=loss).findings
        ]

    kernel = 10 * PARAMS["q"]
    assert (kinds((X @ kernel).argmax(-1)), kinds(np.zeros((4, 6), int))) == ([], ["overconfident"])


def attend(p, x):
    return jax.nn.softmax(x @ p["q"] @ (x @ p["k"]).mT / 4) @ x @ p["v"] @ p["o"]


def over_steps(p, x):
    steps = jax.lax.scan(lambda h, x: (h := jnp.tanh(x @ p["q"] + h @ p["k"]), h), 0 * x[0], x)[1]
    return steps @ p["v"] @ p["o"]


def over_edges(p, x):
    gathered = jax.ops.segment_sum((x @ p["q"])[np.arange(6) - 1], np.arange(6), 6)
    return (gathered + x @ p["k"]) @ p["v"] @ p["o"]


def over_tokens(p, x):
    return ((x @ p["q"]).T @ p["k"][:6, :6]).T @ p["v"] @ p["o"]


@pytest.mark.parametrize(
    ("fn", "x"), [(attend, X[0]), (over_steps, X), (over_edges, X[0]), (over_tokens, X[0])]
)
def test_a_first_axis_of_steps_or_nodes_is_no_leak(fn, x):
    report = jx.diagnose(fn, PARAMS, x)
    assert report.findings == []
    assert "taken for steps or nodes" in report.notes[0]


def test_attention_that_cannot_be_reached_is_named():
    def fn(p, x):
        return jax.lax.cond(x.any(), block("by hand"), lambda p, x: x, p, x)

    assert "were not measured: 'k', 'o'" in str(jx.diagnose(fn, PARAMS, X))


def test_an_overflow_that_ends_as_zeros_in_one_slice_of_a_stack():
    def step(x, kernel):
        y = (x @ kernel).astype(jnp.float16)
        return x + y / (y * y).max(-1, keepdims=True), None

    def fn(kernels, x):
        return jax.lax.scan(step, x, kernels)[0]

    first = jx.diagnose(fn, np.stack([PARAMS["q"], 150 * PARAMS["k"], PARAMS["v"]]), X).findings
    (found,) = (each for each in first if each.kind == "non_finite")
    assert (found.slice, found.source) == ((1,), line_of(step, "return"))


def test_a_leak_is_found_behind_a_branch_of_zeros():
    def fn(p, x):
        return x + jax.nn.softmax(x @ p["q"] @ (x @ p["k"]).mT / 4) @ (x @ p["v"]) @ p["o"]

    params = PARAMS | {"o": 0 * PARAMS["o"]}
    assert jx.diagnose(fn, params, X).findings == []
    assert [f.kind for f in jx.diagnose(fn, params, X, causal=True).findings] == ["leak"]


def test_equinoxs_batch_norm_is_no_leak(key):
    first, (norm, state) = (
        eqx.nn.Linear(16, 8, key=key),
        eqx.nn.make_with_state(eqx.nn.BatchNorm)(8, "rows", mode="batch"),
    )

    def fn(layers, x):
        return jax.vmap(lambda x: layers[1](layers[0](x), state)[0], axis_name="rows")(x)

    assert jx.diagnose(fn, (first, norm), X[:, 0]).findings == []


def test_fresh_statistics_are_noted_and_not_blamed(key):
    layers = jx.Dense(16, 16), jx.BatchNorm(16), jx.Activation("relu")
    net = jx.Sequential(jx.Repeat(jx.Sequential(*layers), 30), jx.Dense(16, 2))
    params, state = jx.init(net, key), jx.init_state(net)
    report = jx.diagnose(net, params, X, state=state)
    assert report.findings == []
    assert "training mode" in str(report)
    seen = jax.tree.map(lambda each: each * 1.01, state)
    assert [f.kind for f in jx.diagnose(net, params, X, state=seen).findings] == ["vanishing"]


def test_copies_whose_gradients_differ_are_sound():
    def kinds(second):
        params = {"q": np.repeat(PARAMS["q"][:, :4], 4, 1), "k": second}
        return [
            f.kind
            for f in jx.diagnose(lambda p, x: jnp.tanh(x @ p["q"]) @ p["k"], params, X).findings
        ]

    assert (kinds(PARAMS["k"]), kinds(np.repeat(PARAMS["k"][:4], 4, 0))) == ([], ["copies"])


def test_a_remedy_is_never_what_the_model_has(key):
    def message(rules, *block):
        net = jx.WithInit(
            jx.Sequential(jx.Repeat(jx.Sequential(*block), 30), jx.Dense(16, 2)), rules
        )
        return jx.diagnose(net, jx.init(net, key), X).findings[0].message

    block = (
        jx.Dense(16, 16),
        jx.Activation("relu"),
        jx.Activation(lambda x: x / 2),
        jx.Dense(16, 16),
        jx.Activation("relu"),
    )
    assert "presets.he()" in message(jx.presets.flax(), *block)
    assert "presets" not in message(jx.presets.he(), *block)
    (found,) = jx.diagnose(
        lambda p, x: (x * 1e-6) @ p["q"] @ p["k"], {n: PARAMS[n] for n in "qk"}, X
    ).findings
    assert "default" not in found.message
    assert "between the input and its output" in found.message


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.slow
def test_a_sharded_model_gets_the_same_report_and_is_not_gathered(key, axis_type, monkeypatch):
    net = jx.Sequential(transformer(), jx.Dense(5, 64), jx.Dense(64, 64, name="wide"))
    params, x, fetched = jx.init(net, key), normals(8, 6, 16), []
    params["wide"]["kernel"] *= 1e4
    expected, get = jx.diagnose(net, params, x, causal=True), jax.device_get
    with jax.set_mesh(cpu_mesh(axis_type)):
        params, x = jax.device_put(params, jax.P()), jax.device_put(x, jax.P("a"))
        params["wide"]["kernel"] = jax.device_put(params["wide"]["kernel"], jax.P(None, "b"))
        monkeypatch.setattr(
            jax, "device_get", lambda tree: fetched.extend(jax.tree.leaves(tree)) or get(tree)
        )
        report = jx.diagnose(net, params, x, causal=True)
    assert report.findings == expected.findings != []
    assert max(np.size(each) for each in fetched) < 64 * 64
    for ours, theirs in zip(
        *(each.to_dict()["attention"] for each in (report, expected)), strict=True
    ):
        assert ours["entropy"] == pytest.approx(theirs["entropy"], 1e-3)


def test_paths_and_lines_stay_text_in_html():
    names = {"q": 1e5 * PARAMS["q"], "<img src=x>": PARAMS["k"], "v": PARAMS["v"]}
    fn = eval(
        compile("lambda p, x: x + x @ p['q'] @ p['v'] @ p['<img src=x>']", "<script>.py", "eval")
    )
    page = jx.diagnose(fn, names, X)._repr_html_()
    assert "&lt;script&gt;.py:1" in page
    assert "<script" not in page
    assert "<img" not in page


def test_causal_needs_steps():
    with pytest.raises(ValueError, match=r"diagnose: causal is True.*\(4, 16\).*\(batch, steps\)"):
        jx.diagnose(lambda p, x: x @ p["q"], PARAMS, X[:, 0], causal=True)


def test_equal_layers_each_keep_their_own_line_over_later_calls(key):
    first = jx.Dense(4, 4, kernel_init=jx.initializers.normal(1e5))
    second = jx.Dense(4, 4, kernel_init=jx.initializers.normal(1e5))
    params, x = jx.init(first, key), jax.random.normal(key, (8, 4))
    reports = (jx.layer_stats(net, params, x).report() for net in (first, second, first))
    lines = [int(report.findings[0].source.rpartition(":")[2]) for report in reports]
    assert [line - lines[0] for line in lines] == [0, 1, 0]
