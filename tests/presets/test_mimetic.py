"""The products that mimetic promises, multiplied out by hand for each way to store attention."""

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import jaxnet_init as jx
from examples.smollm2 import Llama
from jaxnet_init.presets import mimetic
from tests.support import by_path, normals

pytestmark = pytest.mark.usefixtures("users_settings", "quick_compiles")
D, SIZE = 32, 8
KEY, X = jax.random.key(0), normals(2, 5, D)


def started(spec, preset=None):
    params = jx.init(jx.WithInit(spec, preset or mimetic()), KEY)
    return {path: np.asarray(array) for path, array in by_path(params).items()}


def papers_head(seed):
    wanted = 0.7 * normals(D, D, seed=seed) / D**0.5 + 0.7 * np.eye(D)
    u, s, vt = np.linalg.svd(wanted)
    return u[:, :SIZE] * s[:SIZE] @ vt[:SIZE]


def assert_mimetic(query, key, value, out):
    """Each has D features on its first axis, or for `out` on its last, and then its heads."""
    query, key, value = (np.reshape(each, (D, -1, SIZE)) for each in (query, key, value))
    out, sharing = np.reshape(out, (-1, SIZE, D)), query.shape[1] // key.shape[1]
    key, value = (np.repeat(each, sharing, 1) for each in (key, value))
    heads = np.einsum("ihk,jhk->hij", query, key)
    assert len({head.tobytes() for head in heads}) == len(heads)
    papers = np.mean([papers_head(seed).trace() for seed in range(8)])
    np.testing.assert_allclose(
        heads.trace(axis1=1, axis2=2), papers, rtol=0.12 if sharing == 1 else 0.3
    )
    product = np.einsum("ihk,hko->io", value, out)
    if sharing == 1:
        assert product.diagonal().mean() == pytest.approx(-0.4, abs=0.04)
        assert (product + 0.4 * np.eye(D)).std() == pytest.approx(0.4 / D**0.5, rel=0.08)
    else:  # of lower rank
        assert -0.33 < product.diagonal().mean() < -0.25


def in_layer(params, layer="", names=("query", "key", "value", "out"), leaf="kernel"):
    return [params[f"{layer}{name}/{leaf}"] for name in names]


def test_a_spec_and_its_stack():
    params = started(jx.Repeat(jx.MultiHeadAttention(D, 4), 2))
    for index in range(2):
        assert_mimetic(*(kernel[index] for kernel in in_layer(params)))
    assert (params["key/kernel"][0] != params["key/kernel"][1]).all()


def test_grouped_queries_in_a_stack_whose_slices_differ():
    layer = jx.MultiHeadAttention(D, 4, num_kv_heads=2, qk_norm=True)
    spec = jx.Repeat(layer, 2, each=lambda _, i: jx.WithInit(layer, mimetic(qk_noise=0.6 + i / 10)))
    assert_mimetic(*(kernel[1] for kernel in in_layer(by_path(jx.init(spec, KEY)))))


def test_it_depends_on_the_key_and_the_place_and_not_on_jit_or_sharding():
    layer = jx.WithInit(jx.MultiHeadAttention(D, 4), mimetic())
    spec = {"a": layer, "b": layer}
    params = jx.init(spec, KEY)
    assert_mimetic(*in_layer(by_path(params), "b/"))
    for other in params["b"], jx.init(spec, jax.random.key(1))["a"]:
        assert (params["a"]["key"]["kernel"] != other["key"]["kernel"]).all()
    jitted = jax.jit(lambda key: jx.init(spec, key)["a"]["key"])(KEY)
    chex.assert_trees_all_close(jitted, params["a"]["key"], atol=1e-3)
    split = jax.NamedSharding(
        jax.make_mesh((2,), ("a",), (jax.sharding.AxisType.Auto,)), jax.P("a")
    )
    sharded = jx.init({"a": layer}, KEY, sharding={"a/key/kernel": split})
    chex.assert_trees_all_close(*jax.device_get([sharded["a"], params["a"]]), atol=1e-3)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return x + nn.MultiHeadAttention(4, normalize_qk=True, name="a")(x), None


@pytest.mark.parametrize("axis", [0, 1])
def test_scanned_linen(axis):
    model = nn.scan(Block, {"params": axis}, split_rngs={"params": True}, length=3)()
    params = by_path(jx.linen.init(model, KEY, X, None, rules=mimetic()))
    assert_mimetic(*(kernel.take(2, axis) for kernel in in_layer(params, "params/a/")))


def test_equinox():
    model = eqx.nn.MultiheadAttention(4, D, key=KEY)
    params = by_path(jx.reinit(lambda m, x: m(x, x, x), model, KEY, X[0], rules=mimetic()))
    names = [f"{name}_proj" for name in ("query", "key", "value", "output")]
    assert_mimetic(*(weight.T for weight in in_layer(params, names=names, leaf="weight")))


def test_nnx_with_grouped_queries_and_rotary_positions():
    model = Llama(nnx.Rngs(0), 20, 1, (D, D, 4, 2))
    params = by_path(
        nnx.to_pure_dict(
            nnx.state(
                jx.reinit(lambda m, ids: m(ids), model, KEY, np.ones((2, 5), int), rules=mimetic())
            )
        )
    )
    assert_mimetic(*in_layer(params, "blocks/0/", ("queries", "keys", "values", "mix")))


def heads_of(y):
    return y.reshape(*y.shape[:-1], -1, SIZE)


def turn_pairs(y):
    even, odd = y[..., ::2], y[..., 1::2]
    return jnp.stack([0.6 * even - 0.8 * odd, 0.8 * even + 0.6 * odd], -1).reshape(y.shape)


# The width of a fused kernel, and how its last axis is cut into queries, keys and values.
FUSED = {
    "thirds": (3 * D, lambda y: [heads_of(part) for part in jnp.split(y, 3, -1)]),
    "head by head": (3 * D, lambda y: jnp.split(y.reshape(*y.shape[:-1], 4, -1), 3, -1)),
    "an axis of three": (
        3 * D,
        lambda y: jnp.unstack(y.reshape(*y.shape[:-1], -1, SIZE, 3), axis=-1),
    ),
    "grouped, values first": (2 * D, lambda y: jnp.split(heads_of(y), [2, 4], -2)[::-1]),
    "with more outputs": (4 * D, lambda y: jnp.split(heads_of(y), 4, -2)[1:]),
}


def fused(width, cut, change=turn_pairs):
    def forward(p, x):
        q, k, v = cut(x @ p["qkv"])
        return jax.nn.dot_product_attention(change(q), change(k), v).reshape(x.shape) @ p["out"]

    return jx.adopt(forward, {"qkv": normals(D, width), "out": normals(D, D)}, X)


@pytest.mark.parametrize("name", FUSED)
def test_a_fused_kernel(name):
    params = started(fused(*FUSED[name]))
    assert_mimetic(*FUSED[name][1](params["qkv"]), params["out"])
    assert 0.08 < params["qkv"].std(0).mean() < 0.2


def test_steps_that_are_padded():
    def forward(p, x):
        q, k, v = FUSED["thirds"][1](x @ p["qkv"])
        k, v = (jnp.pad(each, [(0, 0), (2, 0), (0, 0), (0, 0)]) for each in (k, v))
        return nn.dot_product_attention(q, k, v).reshape(x.shape) @ p["out"]

    params = started(jx.adopt(forward, {"qkv": normals(D, 3 * D), "out": normals(D, D)}, X))
    assert_mimetic(*np.split(params["qkv"], 3, 1), params["out"])


def test_convolutions_of_one_tap_with_a_factor():
    def forward(p, x):
        def project(name, x):
            return jax.lax.conv_general_dilated(
                x, 2 * p[name], (1,), "SAME", None, None, ("NWC", "OIW", "NWC")
            )

        mixed = nn.dot_product_attention(*(heads_of(project(name, x)) for name in "qkv"))
        return project("o", mixed.reshape(x.shape))

    params = started(jx.adopt(forward, dict.fromkeys("qkvo", normals(D, D, 1)), X))
    assert_mimetic(*(2 * params[name][..., 0].T for name in "qkvo"))


def dense_layers(**widths):
    return {"a": {name: jx.Dense(*sizes) for name, sizes in widths.items()}}


def test_kernels_that_are_named():
    preset = mimetic(kernels=("qkv/kernel",) * 3 + ("o/kernel",), head_dim=SIZE)
    params = started(dense_layers(qkv=(D, 2 * D), o=(D, D)), preset)
    assert_mimetic(*np.split(params["a/qkv/kernel"], [D, D + D // 2], 1), params["a/o/kernel"])


def test_heads_wider_than_the_features_leave_no_unit_dead():
    layers = dense_layers(q=(4, 6), k=(4, 6), v=(4, 6), o=(6, 4))
    names = [f"{name}/kernel" for name in "qkvo"]
    params = started(layers, mimetic(qk_noise=1e-3, vo_noise=1e-3, kernels=names, head_dim=6))
    q, k, v, o = in_layer(params, "a/", "qkvo")
    np.testing.assert_allclose([q @ k.T, v @ o], [0.7 * np.eye(4), -0.4 * np.eye(4)], atol=3e-3)
    assert np.linalg.norm([q, k, v, o.T], axis=1).min() > 0.05


def test_under_mup_the_factors_still_match():
    layer = jx.MultiHeadAttention(D, 4)
    deep, base = (jx.WithInit(jx.Repeat(jx.Residual(layer), n), mimetic()) for n in (2, 1))
    *rest, out = (k[0] for k in in_layer(by_path(jx.init(jx.MuP(deep, base), KEY)), "body/"))
    assert_mimetic(*rest, 2 * out)
    with pytest.raises(ValueError, match="each in their own WithInit"):
        started(jx.MuP(layer, jx.MultiHeadAttention(16, 2)))


def named(*names, head_dim=SIZE):
    return mimetic(kernels=[f"{name}/kernel" for name in names], head_dim=head_dim)


LAYERS = dense_layers(qkv=(D, 3 * D), o=(D, D))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: started(LAYERS), "no self-attention among 'a/o/kernel', 'a/qkv/kernel'.*kernels="),
        (lambda: started(LAYERS, named(*"qkvo")), "no path ends in 'q/kernel'"),
        (lambda: started(LAYERS, named(*["qkv"] * 3, "out")), "did you mean 'a/o/kernel'"),
        (lambda: started(LAYERS, named(*["qkv"] * 3, "o", head_dim=5)), "do not make heads of 5"),
        (lambda: started(fused(*FUSED["thirds"], jnp.sort)), "cannot follow .* 'qkv' .*kernels="),
        (lambda: started(fused(D, lambda y: [heads_of(y)] * 3)), "qkv: the same units serve"),
        (lambda: mimetic(head_dim=8), "only one of kernels and head_dim"),
        (lambda: mimetic(kernels="qkv", head_dim=8), "kernels is 'qkv'"),
    ],
)
def test_it_does_not_guess(make, message):
    with pytest.raises(ValueError, match=message):
        make()
