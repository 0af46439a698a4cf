"""LoRA, against its formula and against adapters written by hand."""

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from jax.sharding import AxisType

import jaxnet_init as jx
from jaxnet_init.graph.jaxprs import Walker, every_op, needed
from tests import models
from tests.support import by_path, cpu_mesh, normals, run

pytestmark = pytest.mark.usefixtures("users_settings")
X, KEY = normals(2, 5, 12), jax.random.key(0)


def linen(model):
    return jx.adopt(model.apply, model.init(KEY, X), X)


class Scanned(nn.Module):
    @nn.compact
    def __call__(self, x):
        def step(module, x, _):
            q, k = jnp.split(nn.Dense(24, dtype=x.dtype)(x), 2, -1)
            return x + nn.Dense(12)(q * nn.tanh(k)), None

        scan = nn.scan(nn.remat(step), {"params": 1}, split_rngs={"params": True}, length=3)
        return scan(self, x, None)[0]


def experts(params, x):
    return jax.vmap(lambda up, down: jnp.tanh(x @ up) @ down)(
        params["up_kernel"], params["down_kernel"]
    )


def by_function(function, *shape):
    return jx.adopt(lambda p, x: function(p["kernel"], x), {"kernel": normals(*shape) / 4}, X)


# Each is factored wherever it is used.
FACTORED = {
    "dense": lambda: jx.Dense(12, 16),
    "heads": lambda: jx.MultiHeadAttention(12, 2),
    "a stack": lambda: jx.Repeat(jx.Sequential(jx.Dense(12, 12), jx.Activation("tanh")), 3),
    "a convolution": lambda: jx.Conv(12, 16, (3,), strides=2),
    "a transposed one": lambda: jx.ConvTranspose(12, 16, (3,), strides=2),
    "Flax's attention": lambda: linen(nn.MultiHeadAttention(2)),
    "fused, scanned on axis 1": lambda: linen(Scanned()),
    "a checkpoint with a flag for each argument": lambda: by_function(
        jax.checkpoint(lambda kernel, x: jnp.tanh(x @ kernel), prevent_cse=(True, False)), 12, 16
    ),
    "Equinox": lambda: jx.adopt(
        lambda m, x: jax.vmap(jax.vmap(m))(x), eqx.nn.Linear(12, 16, key=KEY), X
    ),
    "experts": lambda: jx.adopt(
        experts, {"up_kernel": normals(3, 12, 16) / 4, "down_kernel": normals(3, 16, 12) / 4}, X
    ),
    "an equalised rate": lambda: by_function(lambda w, x: x @ (w * 0.5).T, 16, 12),
}
OTHERS = {
    "gates": lambda: jx.LSTM(12, 6),
    "groups": lambda: jx.Conv(12, 16, (3,), groups=2),
    "tied to another": lambda: jx.Tied(
        jx.Residual(jx.Dense(12, 12), jx.Dense(12, 12)), "shortcut/kernel", to="body/kernel"
    ),
    "under a weight norm": lambda: jx.WeightNorm(jx.Dense(12, 16)),
    "concatenated gates": lambda: linen(nn.RNN(nn.OptimizedLSTMCell(6))),
}
EVERY = FACTORED | OTHERS


def moved(spec, params):
    """As after some training."""
    table = jx.describe(spec)
    arrays = {
        at: a if table[at].frozen else a + normals(*a.shape) / 8
        for at, a in by_path(params).items()
    }
    return jax.tree.unflatten(jax.tree.structure(params), list(arrays.values()))


@pytest.mark.parametrize(
    "options", [{}, {"dora": True, "init": "pissa", "alpha": 5}], ids=["plain", "dora"]
)
@pytest.mark.parametrize("name", EVERY)
@pytest.mark.slow
def test_it_starts_as_the_base_and_trains_as_the_merged_kernels(name, options):
    base = EVERY[name]()
    spec = jx.LoRA(base, 2, where="*kernel" if name != "Equinox" else "weight", **options)
    params = jx.init(spec, KEY)
    np.testing.assert_allclose(
        jx.apply(spec, params, X), jx.apply(base, jx.init(base, KEY), X), atol=2e-5
    )

    plain = jx.Residual(jx.Dense(12, 12), jx.Dense(12, 12)) if "tied" in name else jx.unwrap(base)
    losses = (
        lambda p: jnp.sin(jx.apply(spec, p, X)).sum(),
        lambda p: jnp.sin(jx.apply(plain, jx.merge(spec, p), X)).sum(),
    )
    ours, theirs = (jax.jit(jax.value_and_grad(loss))(moved(spec, params)) for loss in losses)
    chex.assert_trees_all_close(ours, theirs, rtol=1e-4, atol=2e-4)
    assert {at for at, grad in by_path(ours[1]).items() if grad.any()} == {
        at for at in by_path(params) if "_lora_" in at
    }


@pytest.mark.parametrize("dora", [False, True])
@pytest.mark.parametrize("name", FACTORED)
def test_no_product_in_a_step_is_as_large_as_a_kernel(name, dora):
    spec = jx.LoRA(
        FACTORED[name](), 5, where="*kernel" if name != "Equinox" else "weight", dora=dora
    )
    table = jx.describe(spec)
    sizes = {
        p.size // np.prod([p.shape[a] for a in p.stack_axes] or [1])
        for p in table.values()
        if p.derived
    }
    sizes |= {param.size for param in table.values() if param.derived}
    jaxpr = jax.make_jaxpr(jax.grad(lambda p, x: jnp.sin(jx.apply(spec, p, x)).sum()))(
        jx.init(spec, KEY), X
    )
    graph = Walker().graph(jaxpr)
    ops = list(every_op(graph._replace(ops=needed(graph.ops, graph.outputs))))
    made = {
        op.outputs[0].aval.size for op in ops if op.name in ("dot_general", "conv_general_dilated")
    }
    assert made
    assert made.isdisjoint(sizes)


def test_the_formula():
    spec = jx.LoRA(jx.Dense(400, 16), 4, alpha=12)
    first = jx.init(spec, KEY)
    assert 0.049 < abs(first["kernel_lora_a"]).max() <= 0.05
    assert not first["kernel_lora_b"].any()
    params = moved(spec, first)
    expected = params["kernel"] + 3 * params["kernel_lora_a"] @ params["kernel_lora_b"]
    chex.assert_trees_all_close(
        jx.merge(spec, params), {"kernel": expected, "bias": first["bias"]}, atol=1e-6
    )


def test_each_gate_and_each_slice_has_its_own_top_singular_vectors():
    base = jx.Repeat(jx.GRU(6, 6), 2)
    kernel = np.asarray(jx.init(base, KEY)["kernel"])
    for spec in (
        jx.LoRA(base, 2, init="pissa"),
        jx.Repeat(jx.LoRA(jx.GRU(6, 6), 2, init="pissa"), 2),
    ):
        params = jx.init(spec, KEY)
        assert params["kernel_lora_a"].shape == (2, 6, 3 * 2)
        left, whole = (np.linalg.svdvals(each[1, :, 6:12]) for each in (params["kernel"], kernel))
        np.testing.assert_allclose(left, [*whole[2:], 0, 0], atol=1e-5)


def test_saved_parameters_load_as_they_are_and_a_base_alone_is_split():
    spec = jx.LoRA(jx.Dense(12, 16), 2, init="pissa", dora=True)
    params = moved(spec, jx.init(spec, KEY))
    chex.assert_trees_all_equal(jx.init(jx.Pretrained(spec, params, layout="flax"), KEY), params)
    source = {"weight": normals(16, 12), "bias": normals(16)}
    loaded = jx.Pretrained(spec, source, layout="torch")
    chex.assert_trees_all_close(jx.export(loaded, jx.init(loaded, KEY)), source, atol=1e-5)


@pytest.mark.parametrize("name", models.NAMES)
@pytest.mark.slow
def test_only_the_adapters_are_trained_in_any_library(name):
    spec = jx.LoRA(models.model(name).adopted(), 1)
    params, tx, x = jx.init(spec, KEY), jx.optimizer(spec, optax.adamw(0.1)), normals(2, 6, 4)
    grads = jax.jit(jax.grad(lambda p: jnp.sin(run(spec, p, x, key=KEY, train=True)).sum()))(params)
    updates, moments = tx.update(grads, tx.init(params), params)
    adapters = {path for path in by_path(params) if "_lora_" in path}
    assert {path for path, update in by_path(updates).items() if update.any()} == adapters
    assert len(jax.tree.leaves(moments)) == 1 + 2 * len(adapters)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_kernel(axis_type):
    spec = jx.LoRA(jx.Dense(12, 16), 2, dora=True)
    grad = jax.jit(jax.grad(lambda p, x: jnp.sin(jx.apply(spec, p, x)).sum()))
    expected = jax.device_get(grad(jx.init(spec, KEY), X))
    with jax.set_mesh(cpu_mesh(axis_type)):
        params = jx.init(spec, KEY, sharding={"kernel": jax.P(None, "b")})
        grads = grad(params, jax.device_put(X, jax.P("a")))
    assert params["kernel"].sharding.spec[1] == "b"
    chex.assert_trees_all_close(jax.device_get(grads), expected, atol=1e-5)


def test_half_precision_and_masks_pass_through():
    spec = jx.LoRA(
        jx.Sequential(jx.Conv(12, 12, (2,), strides=2), jx.Dense(12, 4), jx.GlobalAvgPool()), 2
    )
    params, mask = moved(spec, jx.init(spec, KEY)), np.tri(2, 5, 2, bool)
    eager = jx.apply(spec, params, X, mask=mask)
    np.testing.assert_allclose(jax.jit(jx.apply)(spec, params, X, mask=mask), eager, atol=1e-5)
    half = jax.jit(jx.apply)(spec, *jax.tree.map(jnp.bfloat16, (params, X)), mask=mask)
    assert half.dtype == jnp.bfloat16
    np.testing.assert_allclose(np.float32(half), eager, atol=0.1)


def test_reports_see_the_layers():
    spec = jx.LoRA(
        jx.Sequential(jx.Dense(12, 12), jx.Activation("tanh"), jx.Repeat(jx.Dense(12, 12), 2)), 2
    )
    seen = jx.outputs(spec, params := moved(spec, jx.init(spec, KEY)), X)
    assert list(seen) == ["dense_0", "activation_0", "dense_1"]
    np.testing.assert_allclose(seen["dense_1"][-1], jx.apply(spec, params, X), atol=1e-5)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda: jx.LoRA(jx.Sequential(jx.Dense(12, 3)), 4),
            "dense_0/kernel: rank is 4, .* at most 3",
        ),
        (
            lambda: jx.LoRA(by_function(lambda w, x: x @ jnp.linalg.inv(w), 12, 12), 2, where="*"),
            "which axes of 'kernel'",
        ),
        (lambda: jx.LoRA(jx.Conv(4, 4, (3,)), 2), "no kernel to change; name some with where="),
        (lambda: jx.LoRA(jx.Dense(4, 4), 2, where="kernal"), "did you mean 'kernel'"),
        (lambda: jx.LoRA(jx.LoRA(jx.Dense(4, 4), 2), 2), "has a lora_a already"),
    ],
)
def test_bad_input(make, message):
    with pytest.raises(ValueError, match=message):
        make()
