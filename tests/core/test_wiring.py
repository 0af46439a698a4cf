"""Depth scaling reaches exactly the layers that write to the residual stream."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import nn

import jaxnet_init as jx
from tests.support import normals

pytestmark = pytest.mark.usefixtures("users_settings")

X, DENSE = normals(4, 8), jx.Dense(8, 8)


def scaled(spec):
    table = jx.describe(jx.WithInit(spec, jx.presets.gpt2(1.0)))
    return {path: p.init.stddev for path, p in table.items() if getattr(p.init, "stddev", 1) < 1}


def mlp(p, x, name):
    return nn.relu(x @ p[f"{name}_in"]) @ p[f"{name}_out"]


def top_two(p, x):
    shares, chosen = jax.lax.top_k(nn.softmax(x @ p["router"]), 2)
    each = jnp.stack([mlp(p, x, "a"), mlp(p, x, "b")], 1)
    return (shares[..., None] * jnp.take_along_axis(each, chosen[..., None] % 2, 1)).sum(1)


BLOCKS = {
    "one after the other": lambda p, x: (y := x + mlp(p, x, "a")) + mlp(p, y, "b"),
    "side by side": lambda p, x: x + mlp(p, x, "a") + mlp(p, x, "b"),
    "summed first": lambda p, x: x + (x @ p["a_out"] + mlp(p, x, "b")),
    "routed": lambda p, x: x + top_two(p, x),
    "gated": lambda p, x: (y := x + mlp(p, x, "a") * nn.sigmoid(x @ p["gate"])) + mlp(p, y, "b"),
    "attention": lambda p, x: (
        (y := x + nn.softmax(x @ p["q"] @ (x @ p["k"]).T) @ (x @ p["a_out"])) + mlp(p, y, "b")
    ),
    "a projection": lambda p, x: (y := nn.relu(x @ p["skip"] + mlp(p, x, "a"))) + mlp(p, y, "b"),
    "a feed-through": lambda p, x: (
        (y := x + nn.gelu(jnp.cumsum(x @ p["B"], 0) @ p["C"] + x * p["D"][0]) @ p["a_out"])
        + mlp(p, y, "b")
    ),
    "in a remat": lambda p, x: (
        (y := x + jax.checkpoint(lambda x: mlp(p, x, "a"))(x)) + mlp(p, y, "b")
    ),
}


@pytest.mark.parametrize("name", BLOCKS)
def test_the_writers_of_a_function(name):
    params = collections.defaultdict(lambda: normals(8, 8))
    BLOCKS[name](params, X)
    spec = jx.adopt(lambda p, x: jnp.tanh(BLOCKS[name](p, x)), dict(params), X)
    assert set(scaled(jx.Repeat(spec, 2))) == {"a_out", "b_out"}


def test_a_signal_that_every_block_reads_is_no_shortcut():
    def fn(kernels, x):
        time = x @ kernels[0]
        for kernel in kernels[1:]:
            x = x + jnp.tanh(x + time) @ kernel
        return x

    assert scaled(jx.adopt(fn, [normals(8, 8)] * 5, X)) == dict.fromkeys("1234", 0.5)


def chain(*layers):
    return jx.Sequential(*(each for layer in layers for each in (layer, jx.Activation("relu"))))


@given(
    st.recursive(
        st.just(DENSE),
        lambda inner: (
            st.builds(chain, inner, inner)
            | st.builds(lambda spec: jx.Residual(chain(spec, DENSE)), inner)
            | st.builds(jx.Repeat, inner, st.integers(2, 3))
        ),
        max_leaves=5,
    )
)
def test_a_spec_and_its_function_are_wired_alike(spec):
    params = jax.eval_shape(jx.init, spec, jax.random.key(0))
    assert scaled(jx.adopt(lambda p, x: jx.apply(spec, p, x), params, X)) == scaled(spec)


class Block(jx.Layer):
    def parts(self):
        return {"up": DENSE, "down": DENSE}

    def forward(self, params, x, ctx):
        return x + ctx.call("down", params, ctx.call("up", params, x))


class WiredBlock(Block):
    def wire(self, x, through):
        return x + through("down", through("up", x))


class Skipped(jx.Wrapper):
    def forward(self, params, x, ctx):
        return x + super().forward(params, x, ctx)


class SkippedSeries(jx.Sequential):
    def forward(self, params, x, ctx):
        return x + super().forward(params, x, ctx)


@pytest.mark.parametrize("preset", [jx.presets.gpt2(), jx.presets.fixup()])
@pytest.mark.parametrize(
    "block",
    [Block(name="own"), Skipped(DENSE.replace(name="own")), SkippedSeries(DENSE, name="own")],
)
def test_a_users_block_is_not_guessed_at(preset, block):
    with pytest.raises(ValueError, match=r"residual branches.*'own'.*wire method"):
        jx.describe(jx.WithInit(jx.Sequential(jx.Residual(DENSE), block), preset))


def test_a_users_block_says_how_it_is_wired():
    assert scaled(jx.Repeat(WiredBlock(), 4)) == {"down/kernel": 0.5}


@pytest.mark.parametrize(
    "step", [lambda w: w + w.T, lambda w: 0.5 * w + 2 * w, lambda w: w @ w * w]
)
def test_a_weight_that_is_recombined_with_itself_is_read_in_time(step):
    def fn(w, x):
        for _ in range(60):  # 2⁶⁰ ways lead through this
            w = step(w)
        return x @ w

    assert jx.infer(fn, np.eye(8, dtype=np.float32), X)[""].role == "weight"
