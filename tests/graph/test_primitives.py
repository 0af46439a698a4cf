"""What is assumed of JAX's operations, each tried through the public function that emits it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental.layout import Layout, with_layout_constraint

import jaxnet_init as jx
from jaxnet_init.graph.jaxprs import Walker, every_op, trace
from jaxnet_init.graph.moves import IDENTITIES
from jaxnet_init.reports.stats import surveyed
from tests.support import assert_close, normals

pytestmark = pytest.mark.usefixtures("quick_compiles", "users_settings")

X = normals(4, 6, 8)
PARAMS = {
    name: {"kernel": normals(8, 8, seed=seed) / 3, "bias": normals(8, seed=seed + 9) / 9}
    for seed, name in enumerate(("query", "key", "value", "out"), 1)
} | {"norm": {"scale": np.ones(8, np.float32)}}

KEEPS = {
    "convert_element_type": lambda x: x.astype(jnp.bfloat16).astype(x.dtype),
    "copy": jnp.copy,
    "device_put": lambda x: jax.device_put((jnp.ones(3), x))[1],
    "layout_constraint": lambda x: with_layout_constraint(x, Layout(tuple(range(x.ndim)))),
    "name": lambda x: checkpoint_name(x, "kept"),
    "optimization_barrier": lambda x: lax.optimization_barrier((jnp.ones(3), x))[1],
    "reduce_precision": lambda x: lax.reduce_precision(x, 8, 7),
    "sharding_constraint": lambda x: lax.with_sharding_constraint(
        x, jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:1], "a"), jax.P())
    ),
}


def block(keep=lambda x: x, attend=None):
    """With `keep` after every step."""

    def by_hand(q, k, v):
        logits = keep(keep(jnp.einsum("bqhd,bkhd->bhqk", q, k)) * keep(jnp.float32(0.5)))
        powers = keep(jnp.exp(keep(logits - keep(logits.max(-1, keepdims=True)))))
        return jnp.einsum("bhqk,bkhd->bqhd", keep(powers / keep(powers.sum(-1, keepdims=True))), v)

    def fn(p, x):
        def dense(name, x):
            return keep(keep(x @ keep(p[name]["kernel"])) + keep(p[name]["bias"]))

        root = keep(lax.rsqrt(keep((x * x).mean(-1, keepdims=True))))
        h = keep(keep(x * root) * keep(p["norm"]["scale"]))
        heads = (dense(name, h).reshape(4, 6, 2, 4) for name in ("query", "key", "value"))
        return x + jax.nn.relu(dense("out", (attend or by_hand)(*heads).reshape(x.shape)))

    return fn


def reading(fn):
    rows = surveyed(fn, PARAMS, (X,), None, {}).survey.rows
    return (
        {at: (p.role, p.fan_in, p.fan_out) for at, p in jx.infer(fn, PARAMS, X).items()},
        [(row.path, row.params, row.branch) for row in rows.layers],
        [
            (row.path, set(row.paths), row.size, row.factor)
            for rows in rows.gauges.values()
            for row in rows
        ],
    )


@pytest.mark.parametrize("name", KEEPS)
def test_an_operation_that_changes_no_value_changes_no_reading(name):
    fn = block(KEEPS[name])
    assert name in IDENTITIES
    assert name in {op.name for op in every_op(Walker().graph(trace(fn, PARAMS, X)))}
    table, layers, gauges = reading(fn)
    assert (len(layers), len(gauges)) == (6, 2)
    assert (table, layers, gauges) == reading(block())


def test_jaxs_attention_is_read_as_one_written_by_hand():
    fns = block(), block(attend=jax.nn.dot_product_attention)
    assert reading(fns[1]) == reading(fns[0])
    large = PARAMS | {"key": jax.tree.map(lambda a: a * 30, PARAMS["key"])}
    ours, jaxs = (jx.diagnose(fn, large, X, causal=True) for fn in fns)
    assert [each.kind for each in ours.findings] == ["saturated", "leak"]
    assert [each[:4] for each in jaxs.findings] == [each[:4] for each in ours.findings]
    assert_close(jaxs._tables, ours._tables, 1e-3)


def test_jaxs_attention_with_no_factor_is_told_to_divide():
    fn = block(attend=lambda *heads: jax.nn.dot_product_attention(*heads, scale=8.0))
    assert "Divide the logits by 16" in jx.diagnose(fn, PARAMS, X).findings[0].message


@pytest.mark.parametrize("fused", [lax.fma, lax.fmuladd])
def test_a_fused_multiply_and_add_is_a_scale_and_a_bias(fused):
    def fn(p, x):
        scale, bias = (jnp.broadcast_to(p[name], x.shape) for name in ("scale", "bias"))
        return fused(x * lax.rsqrt((x * x).mean(-1, keepdims=True)), scale, bias)

    params = {"scale": normals(8), "bias": normals(8, seed=1)}
    assert {at: p.role for at, p in jx.infer(fn, params, X).items()} == {at: at for at in params}
    assert_close(jx.outputs(fn, params, X)[""], fn(params, X))


@pytest.mark.parametrize("choose", [lax.top_k, lax.approx_max_k])
def test_each_way_to_pick_experts_makes_a_router(choose):
    def fn(p, x):
        return choose(x @ p["kernel"], 2)[0]

    routers = surveyed(fn, {"kernel": normals(8, 5)}, (X,), None, {}).survey.rows.gauges["routers"]
    assert [row.size for row in routers] == [5]


@pytest.mark.parametrize(
    ("name", "cross"),
    [
        ("reduce_min", lambda x: x - x.min(0)),
        ("cumlogsumexp", lambda x: lax.cumlogsumexp(x, 0)),
        ("fft", lambda x: jnp.fft.fft(x, axis=0).real),
    ],
)
def test_the_operation_that_leaks_is_named(name, cross):
    def fn(p, x):
        return cross(x @ p["key"]["kernel"]) @ p["out"]["kernel"]

    params = {name: {"kernel": PARAMS[name]["kernel"]} for name in ("key", "out")}
    (found,) = jx.diagnose(fn, params, X[:, 0]).findings
    assert found.kind == "leak"
    assert f"its {name}." in found.message


@pytest.mark.parametrize("members", [3, 4])
def test_an_ensemble_is_measured_across_its_examples(members, key):
    net = jx.Sequential(jx.Dense(8, 8), jx.LayerNorm(8), jx.Activation("tanh"), jx.Dense(8, 2))
    params = jax.vmap(lambda key: jx.init(net, key))(jax.random.split(key, members))

    def ensemble(params, x):
        return jax.vmap(lambda params: jx.apply(net, params, x))(params)

    x = X[:, 0]
    report = jx.diagnose(ensemble, params, x)
    each = jax.vmap(lambda params: jx.outputs(net, params, x))(params)
    assert_close(
        {row["path"]: np.float32(row["batch_std"]) for row in report.to_dict()["layers"]},
        {path: y.std(1).mean() for path, y in each.items()},
    )
    assert not report.findings
    assert not report.notes
