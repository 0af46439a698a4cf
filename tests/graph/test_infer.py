"""Roles and fans read from jaxprs: against closed formulas, and against what specs declare."""

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from jax import lax
from jax.custom_batching import sequential_vmap

import jaxnet_init as jx
from tests.specs import SPECS

pytestmark = pytest.mark.usefixtures("users_settings")

KEY = jax.random.key(0)


def shaped(*shape, dtype=np.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def facts(table):
    return {path: (p.role, p.fan_in, p.fan_out) for path, p in table.items()}


def linen(module, *args):
    params = jax.eval_shape(module.init, KEY, *args)
    return jx.infer(
        lambda p, *a: module.apply({**params, "params": p}, *a), params["params"], *args
    )


def called(make, *args):
    return jx.infer(lambda model, *args: model(*args), eqx.filter_eval_shape(make), *args)


def haiku(forward, *args):
    net = hk.without_apply_rng(hk.transform(forward))
    return jx.infer(net.apply, jax.eval_shape(net.init, KEY, *args), *args)


class Step(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        hidden = nn.tanh(nn.Dense(10)(x))
        return nn.Dense(6)(hidden), None


def stacked(lift, axis=0, module=Step, **options):
    return lift(module, variable_axes={"params": axis}, split_rngs={"params": True}, **options)


IMAGE, SEQUENCE = shaped(2, 8, 8, 6), shaped(2, 5, 6)

# The kernel's path, then its fan-in, fan-out and anything else that is known of it.
KERNELS = {
    "dense": (lambda: linen(nn.Dense(9, dtype=jnp.bfloat16), SEQUENCE), "kernel", 6, 9, {}),
    "one output": (lambda: linen(nn.Dense(1), SEQUENCE), "kernel", 6, 1, {"out_axes": (1,)}),
    "strided": (lambda: linen(nn.Conv(4, (3, 3), 2), IMAGE), "kernel", 54, 9, {}),
    "pointwise": (lambda: linen(nn.Conv(4, (1, 1)), IMAGE), "kernel", 6, 4, {"in_axes": (2,)}),
    "depthwise": (
        lambda: linen(nn.Conv(6, (3, 3), feature_group_count=6), IMAGE),
        "kernel",
        9,
        9,
        {"groups": 6},
    ),
    "transposed": (lambda: linen(nn.ConvTranspose(4, (4, 4), (2, 2)), IMAGE), "kernel", 24, 64, {}),
    "flipped": (
        lambda: linen(nn.ConvTranspose(4, (4, 4), (2, 2), transpose_kernel=True), IMAGE),
        "kernel",
        24,
        64,
        {"in_axes": (3,)},
    ),
    "query": (
        lambda: linen(nn.MultiHeadAttention(2, qkv_features=8), SEQUENCE),
        "query/kernel",
        6,
        8,
        {"out_axes": (1, 2)},
    ),
    "out": (
        lambda: linen(nn.MultiHeadAttention(2, qkv_features=8), SEQUENCE),
        "out/kernel",
        8,
        6,
        {"in_axes": (0, 1)},
    ),
    "einsum": (
        lambda: linen(nn.Einsum((3, 6, 4), "btd,ndh->btnh"), SEQUENCE),
        "kernel",
        6,
        12,
        {"stacked": 0},
    ),
    "scan": (
        lambda: linen(stacked(nn.scan, length=7)(), SEQUENCE, None),
        "Dense_0/kernel",
        6,
        10,
        {"stacked": 1},
    ),
    "scan on axis 1, remat": (
        lambda: linen(stacked(nn.scan, 1, nn.remat(Step), length=7)(), SEQUENCE, None),
        "Dense_1/kernel",
        10,
        6,
        {"slice_shape": (10, 6)},
    ),
    "vmap": (
        lambda: linen(stacked(nn.vmap)(), SEQUENCE, None),
        "Dense_0/kernel",
        6,
        10,
        {"stacked": 1},
    ),
    "ensemble": (
        lambda: linen(stacked(nn.vmap, in_axes=None, axis_size=7)(), SEQUENCE, None),
        "Dense_0/kernel",
        6,
        10,
        {"stacked": 1},
    ),
    "ensemble of one layer": (
        lambda: linen(stacked(nn.vmap, 0, nn.Dense, in_axes=None, axis_size=7)(4), SEQUENCE),
        "kernel",
        6,
        4,
        {"stacked": 1},
    ),
    "vmap of conv": (
        lambda: linen(stacked(nn.vmap, 0, nn.Conv)(4, (3,)), IMAGE),
        "kernel",
        18,
        12,
        {"stacked": 1, "groups": 1},
    ),
    "ensemble of conv": (
        lambda: linen(stacked(nn.vmap, 0, nn.Conv, in_axes=None, axis_size=7)(4, (3,)), SEQUENCE),
        "kernel",
        18,
        12,
        {"stacked": 1},
    ),
    "concatenated gates": (
        lambda: linen(nn.RNN(nn.OptimizedLSTMCell(7)), SEQUENCE),
        "cell/ii/kernel",
        6,
        7,
        {"default_init": None},
    ),
    "recurrent": (
        lambda: linen(nn.RNN(nn.OptimizedLSTMCell(7)), SEQUENCE),
        "cell/hf/kernel",
        7,
        7,
        {"default_init": jx.initializers.orthogonal()},
    ),
    "weight norm": (
        lambda: linen(nn.WeightNorm(nn.Dense(4)), SEQUENCE),
        "layer_instance/kernel",
        6,
        4,
        {},
    ),
    "NNX LSTM": (
        lambda: called(
            lambda: nnx.OptimizedLSTMCell(6, 7, rngs=nnx.Rngs(0)), (shaped(2, 7),) * 2, shaped(2, 6)
        ),
        "dense_i/kernel",
        6,
        7,
        {"blocks": 4},
    ),
    "NNX GRU": (
        lambda: called(lambda: nnx.GRUCell(6, 7, rngs=nnx.Rngs(0)), shaped(2, 7), shaped(2, 6)),
        "dense_h/kernel",
        7,
        7,
        {"blocks": 3},
    ),
    "Equinox MLP": (
        lambda: called(lambda: eqx.nn.MLP(6, 2, 9, 1, key=KEY), shaped(6)),
        "layers/0/weight",
        6,
        9,
        {"in_axes": (1,)},
    ),
    "Equinox grouped": (
        lambda: called(lambda: eqx.nn.Conv2d(6, 4, 3, groups=2, key=KEY), shaped(6, 8, 8)),
        "weight",
        27,
        18,
        {"groups": 2},
    ),
    "Equinox transposed": (
        lambda: called(lambda: eqx.nn.ConvTranspose1d(6, 4, 4, 2, key=KEY), shaped(6, 8)),
        "weight",
        12,
        16,
        {},
    ),
    "Equinox LSTM": (
        lambda: called(lambda: eqx.nn.LSTMCell(6, 7, key=KEY), shaped(6), (shaped(7),) * 2),
        "weight_ih",
        6,
        7,
        {"blocks": 4},
    ),
    "Equinox attention": (
        lambda: called(lambda: eqx.nn.MultiheadAttention(2, 6, key=KEY), *[shaped(5, 6)] * 3),
        "key_proj/weight",
        6,
        6,
        {"blocks": 1},
    ),
    "Haiku depthwise": (
        lambda: haiku(lambda x: hk.DepthwiseConv2D(2, 3)(x), IMAGE),
        "depthwise_conv2_d/w",
        9,
        18,
        {},
    ),
    "Haiku LSTM": (
        lambda: haiku(
            lambda x: hk.dynamic_unroll(hk.LSTM(7), x, hk.LSTM(7).initial_state(5)), SEQUENCE
        ),
        "lstm/linear/w",
        13,
        7,
        {"blocks": 4},
    ),
    "Haiku GRU": (
        lambda: haiku(lambda x: hk.GRU(7)(x, jnp.zeros((2, 7))), shaped(2, 6)),
        "gru/w_h",
        7,
        7,
        {"blocks": 3},
    ),
}


@pytest.mark.parametrize("name", KERNELS)
def test_kernels_of_other_libraries(name):
    read, path, fan_in, fan_out, rest = KERNELS[name]
    param = read()[path]
    assert (param.role, param.fan_in, param.fan_out) == ("weight", fan_in, fan_out)
    assert {field: getattr(param, field) for field in rest} == rest


def test_a_gain_in_an_einsum_is_no_stack():
    def function(p, x):
        return jnp.einsum("bo,o->bo", x @ p["kernel"], p["gain"]) + p["bias"]

    params = {"kernel": shaped(3, 4), "gain": shaped(4), "bias": shaped(4)}
    read = jx.infer(function, params, shaped(2, 3))
    assert [(read[at].role, read[at].stacked) for at in params] == [
        ("weight", 0),
        ("scale", 0),
        ("bias", 0),
    ]


@pytest.mark.parametrize("spec", SPECS, ids=lambda spec: type(spec).__name__)
def test_a_spec_is_read_as_it_declares_itself(spec):
    declared = jx.describe(spec)
    if not declared:
        return
    x = shaped(2, 5, dtype=np.int32) if isinstance(spec, jx.Embedding) else shaped(2, 5, 4)
    params, state = jax.eval_shape(lambda: (jx.init(spec, KEY), jx.init_state(spec)))
    table = jx.infer(
        lambda v, x: jx.apply_with_state(spec, v["params"], v["batch_stats"], x),
        {"params": params, "batch_stats": state},
        x,
    )
    read = {path.removeprefix("params/"): p for path, p in table.items() if p.role != "statistic"}
    assert read.keys() == declared.keys()
    has_gain = "kernel_lora_magnitude" in declared
    for path, param in declared.items():
        fields = ["role", "frozen", "stacked"]
        # A bias that follows a gain is read as a norm's, which has no fans.
        if param.role in ("weight", "embedding") or (path == "bias" and not has_gain):
            fields += ["fan_in", "fan_out"]
        assert [getattr(read[path], f) for f in fields] == [getattr(param, f) for f in fields], path


class Vision(nn.Module):
    @nn.compact
    def __call__(self, x, ids):
        zeros, tokens = nn.initializers.zeros, nn.Embed(50, 8, name="tokens")
        x = nn.Conv(8, (4, 4), 4, name="patches")(x).reshape(2, 4, 8)
        x = x + self.param("places", zeros, (1, 4, 8))
        first = jnp.tile(self.param("first", zeros, (1, 1, 8)), (2, 1, 1))
        x = nn.LayerNorm(name="norm")(jnp.concatenate([first, x, tokens(ids)], 1))
        return tokens.attend(nn.BatchNorm(False, name="batch")(x))


def test_every_role():
    args = IMAGE, shaped(2, 3, dtype=np.int32)
    variables = jax.eval_shape(Vision().init, KEY, *args)
    table = jx.infer(lambda v, *args: Vision().apply(v, *args, mutable=True), variables, *args)
    assert {path.removeprefix("params/"): fact for path, fact in facts(table).items()} == {
        "patches/kernel": ("weight", 96, 8),
        "patches/bias": ("bias", 96, 8),
        "places": ("embedding", 8, 8),
        "first": ("embedding", 8, 8),
        "tokens/embedding": ("embedding", 8, 8),
        **dict.fromkeys(["norm/scale", "batch/scale"], ("scale", None, None)),
        **dict.fromkeys(["norm/bias", "batch/bias"], ("bias", None, None)),
        **dict.fromkeys(
            ["batch_stats/batch/mean", "batch_stats/batch/var"], ("statistic", None, None)
        ),
    }


def heads_under_vmap(p, x):
    return jax.vmap(lambda x: jnp.einsum("d,ndh->nh", x, p["w"]).ravel() @ p["v"])(x)


WRITTEN = {
    "indexed stack": (lambda p, x: x @ p["w"][0] @ p["w"][1], (2, 6, 6), 6, 6),
    "fori_loop": (lambda p, x: lax.fori_loop(0, 2, lambda i, x: x @ p["w"][i], x), (2, 6, 6), 6, 6),
    "while": (lambda p, x: lax.while_loop(jnp.any, lambda x: x @ p["w"], x), (6, 6), 6, 6),
    "cond": (lambda p, x: lax.cond(x.any(), lambda: x @ p["w"], lambda: x[:, :4]), (6, 4), 6, 4),
    "experts": (lambda p, x: jnp.einsum("bi,bio->bo", x, p["w"][x.argmax(1)]), (9, 6, 4), 6, 4),
    "sliced gates": (lambda p, x: (x @ p["w"][:, :4]) * (x @ p["w"][:, 4:]), (6, 8), 6, 4),
    "fused heads": (
        lambda p, x: sum((x @ p["w"]).reshape(2, 3, 2, 2).swapaxes(0, 1)),
        (6, 12),
        6,
        4,
    ),
    "a custom vmap": (lambda p, x: sequential_vmap(jnp.matmul)(x, p["w"]), (6, 4), 6, 4),
    "flat": (lambda p, x: x @ p["w"].reshape(6, 4), (24,), 6, 4),
    "beside another": (lambda p, x: jnp.tile(x, 3) @ jnp.vstack([p["w"], p["v"]]), (6, 4), 18, 4),
    "with a low-rank term": (lambda p, x: x @ (p["w"] + p["v"][:6] @ p["v"][:4]), (6, 4), 6, 4),
    "negated": (lambda p, x: x @ -p["w"], (6, 4), 6, 4),
    "ragged": (lambda p, x: lax.ragged_dot(x, p["w"], jnp.ones(2, int)), (2, 6, 4), 6, 4),
    "scaled": (lambda p, x: lax.scaled_dot(x, p["w"]), (6, 4), 6, 4),
    "composite": (lambda p, x: lax.composite(jnp.matmul, name="a.b")(x, p["w"]), (6, 4), 6, 4),
    "complex": (lambda p, x: x @ lax.complex(p["w"], p["v"][:6]), (6, 4), 6, 4),
    "first factor": (lambda p, x: x @ (p["w"] @ p["v"]), (6, 12), 6, 12),
    "second factor": (lambda p, x: x @ (p["v"][:6] @ p["w"]), (4, 9), 4, 9),
    "padded": (lambda p, x: x @ jnp.pad(p["w"], ((0, 1), (2, 0))), (5, 4), 5, 4),
    "a long convolution": (
        lambda p, x: jnp.fft.irfft(jnp.fft.rfft(x, 12) * jnp.fft.rfft(p["w"], 12)),
        (2, 5),
        5,
        5,
    ),
    "in a ref": (lambda p, x: x @ jax.new_ref(p["w"])[...], (6, 4), 6, 4),
    "one of dense experts": (
        lambda p, x: jnp.einsum(
            "beh,eh...->be...",
            nn.relu(jnp.einsum("bd,edh->beh", x, p["w"])),
            p["v"].reshape(3, 4, 4),
        ),
        (3, 6, 4),
        6,
        4,
    ),
    # What the function does not settle.
    "both ways": (lambda p, x: x @ p["w"] @ p["w"].T, (6, 4), None, None),
    "masked": (lambda p, x: x @ (p["w"] * np.tri(6, 4)), (6, 4), None, None),
    "through a function": (lambda p, x: x @ jnp.exp(p["w"]), (6, 4), None, None),
    "unused": (lambda p, x: x, (6, 4), None, None),
    "cut along its inputs": (lambda p, x: x @ p["w"][:6] + x @ p["w"][6:], (12, 4), None, 4),
    "heads or a stack": (heads_under_vmap, (3, 6, 4), 6, None),
}


@pytest.mark.parametrize("name", WRITTEN)
def test_functions_written_by_hand(name):
    fn, shape, fan_in, fan_out = WRITTEN[name]
    table = jx.infer(fn, {"w": shaped(*shape), "v": shaped(12, 4)}, shaped(2, 6))
    assert facts(table)["w"] == ("weight", fan_in, fan_out)


def test_one_token_at_a_time():
    table = called(lambda: eqx.nn.Embedding(50, 8, key=KEY), shaped(dtype=np.int32))
    assert facts(table) == {"weight": ("embedding", 8, 8)}


def test_bad_input():
    with pytest.raises(TypeError, match=r"^infer: fn is 3; pass a function"):
        jx.infer(3, {"w": shaped(2)})
    with pytest.raises(ValueError, match=r"^infer: params is \{\}, with no array"):
        jx.infer(lambda p: p, {})
    with pytest.raises(ValueError, match="two leaves have the path 'a/b'"):
        jx.infer(lambda p: p, {"a/b": shaped(2), "a": {"b": shaped(2)}})


def test_what_a_loop_only_reads_out_is_not_recurrent():
    def fn(p, xs):
        def step(carry, x):
            h, total = carry
            return (jnp.tanh(h @ p["cell"] + x), total + h @ p["sum"]), h @ p["out"]

        return lax.scan(step, (xs[0], xs[0]), xs)

    table = jx.infer(fn, dict.fromkeys(["cell", "out", "sum"], shaped(6, 6)), SEQUENCE)
    assert [path for path, param in table.items() if param.default_init] == ["cell"]


def test_only_the_library_or_a_pair_makes_a_statistic():
    def fn(p, x):
        return (x - p["norm"]["mean"]) * lax.rsqrt(p["norm"]["var"]) - p["centre"]

    params = {"norm": dict.fromkeys(["mean", "var"], shaped(6)), "centre": shaped(6)}
    roles = [param.role for param in jx.infer(fn, params, SEQUENCE).values()]
    assert roles == ["bias", "statistic", "statistic"]
    marked = jx.infer(lambda v, x: fn(v["params"], x), {"params": params}, SEQUENCE)
    assert "statistic" not in [param.role for param in marked.values()]
