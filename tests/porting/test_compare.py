"""Planted porting mistakes. `compare` places each, and names its cause."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn

import jaxnet_init as jx
from examples.smollm2 import rotate
from tests.support import normals, peer

torch = peer("torch")
pytestmark = pytest.mark.usefixtures("users_settings")
IMAGES = normals(3, 8, 8, 3)


class Theirs(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.bn = torch.nn.Conv2d(3, 16, 3, 2, 1), torch.nn.BatchNorm2d(16)
        self.norm, self.head = torch.nn.LayerNorm(16), torch.nn.Linear(64, 5)
        for name in ("q", "k", "v", "o", "up", "down"):
            setattr(self, name, torch.nn.Linear(16, 16))
        for tensor in self.state_dict().values():
            if tensor.ndim == 1:
                tensor += torch.rand(tensor.shape) / 4
        self.q.weight.data *= 4

    def forward(self, x):
        def rotated(y):
            angles = torch.arange(16.0)[:, None] * 100 ** (-torch.arange(4) / 4)
            angles = torch.cat([angles, angles], -1)
            return y * angles.cos() + torch.cat([-y[..., 4:], y[..., :4]], -1) * angles.sin()

        x = self.bn(self.stem(x)).flatten(2).mT
        h = self.norm(x / 20)
        q, k, v = (f(h).unflatten(-1, (2, 8)).transpose(1, 2) for f in (self.q, self.k, self.v))
        y = torch.nn.functional.scaled_dot_product_attention(
            rotated(q), rotated(k), v, is_causal=True
        )
        x = x + self.o(y.transpose(1, 2).flatten(2))
        x = x + self.down(torch.nn.functional.gelu(self.up(x) * 3))
        return self.head(torch.max_pool2d(x.mT.unflatten(-1, (4, 4)), 2).flatten(1))


class Ours(nn.Module):
    mistake: str = ""

    @nn.compact
    def __call__(self, x):
        def rotated(y):
            pairs = jnp.concatenate([y[..., ::2], y[..., 1::2]], -1)
            return rotate(pairs if self.mistake == "rotary" else y, 100.0)

        x = nn.Conv(16, (3, 3), 2, "SAME" if self.mistake == "padding" else 1, name="stem")(x)
        x = nn.BatchNorm(self.mistake != "batch statistics", name="bn")(x).reshape(-1, 16, 16)
        h = nn.LayerNorm(1e-6 if self.mistake == "epsilon" else 1e-5, name="norm")(x / 20)
        q, k, v = (nn.DenseGeneral((2, 8), name=name)(h) for name in "qkv")
        scale = 1.0 if self.mistake == "scale" else None
        y = jax.nn.dot_product_attention(
            rotated(q), rotated(k), v, scale=scale, is_causal=self.mistake != "mask"
        )
        x = x + nn.DenseGeneral(16, (-2, -1), name="o")(y)
        h = nn.gelu(nn.Dense(16, name="up")(x) * 3, approximate=self.mistake == "gelu")
        h = nn.Dropout(0.3, deterministic=self.mistake != "dropout")(h, rng=jax.random.key(0))
        x = x + nn.Dense(16, name="down")(h)
        x = nn.max_pool(x.reshape(-1, 4, 4, 16), (2, 2), (2, 2))
        x = x if self.mistake == "flatten" else jnp.moveaxis(x, -1, 1)
        y = nn.Dense(5, name="head")(x.reshape(len(x), -1))
        return nn.softmax(y) if self.mistake == "softmax" else y


@pytest.fixture(scope="module")
def module():
    torch.manual_seed(0)
    return Theirs()


def adopted(mistake, module):
    """The right weights, by name, in a model with a mistake."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        shapes = jax.eval_shape(Ours().init, jax.random.key(0), IMAGES)
        loaded = jx.Pretrained(
            jx.adopt(Ours().apply, shapes, IMAGES), module.state_dict(), layout="torch"
        )
        variables = jx.merge(loaded, jx.init(loaded, jax.random.key(0)))
    params = variables["params"]
    if mistake == "transposed":
        params["up"]["kernel"] = params["up"]["kernel"].T
    if mistake == "swapped":
        params["up"], params["down"] = params["down"], params["up"]
    if mistake == "not loaded":
        params["v"]["kernel"] = jnp.array(normals(16, 2, 8))

    def forward(variables, x):
        return Ours(mistake).apply(variables, x, mutable="batch_stats")

    return jx.adopt(forward, variables, IMAGES), variables


MISTAKES = {
    "padding": ("stem", r"padding is [(0, 1)] here, and [(1, 1)]"),
    "batch statistics": ("bn", "train mode"),
    "epsilon": ("norm", "epsilon is 1e-06 here, and 1e-05"),
    "not loaded": ("v", "no tensor with the values of 'params/v/kernel'"),
    "rotary": ("o", "rotary order"),
    "mask": ("o", "only the other model has a mask"),
    "scale": ("o", "its scale"),
    "transposed": ("up", "a transpose"),
    "swapped": ("up", "gives this input to"),
    "gelu": ("down", "GELU has its tanh form here, and its exact form"),
    "dropout": ("down", "train mode"),
    "flatten": ("head", "flattening order"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_each_mistake_is_placed(module, mistake):
    report, (layer, cause) = (
        jx.compare(*adopted(mistake, module), module, IMAGES),
        MISTAKES[mistake],
    )
    assert report.first == f"params/{layer}"
    assert cause in report.cause
    file, _, line = report.source.rpartition(":")
    code = inspect.getsource(inspect.getmodule(Ours)).splitlines()[int(line) - 1]
    assert file == __file__
    assert f'name="{layer}"' in code or '"qkv"' in code


@pytest.mark.parametrize("mistake", ["padding", "epsilon", "mask", "gelu", "flatten", "transposed"])
def test_two_jax_models(module, mistake):
    report = jx.compare(*adopted(mistake, module), adopted("", module), IMAGES)
    assert report.first == f"params/{MISTAKES[mistake][0]}"
    assert MISTAKES[mistake][1] in report.cause


def test_a_right_model_agrees_in_every_layer(module):
    report = jx.compare(*adopted("", module), module, IMAGES)
    assert (report.first, report.cause, len(report.rows)) == (None, None, 11)
    assert max(row.error for row in report.rows) < 1e-5
    assert str(report).endswith("The models agree within 1e-04.")
    assert module.training


def test_a_mistake_after_the_last_layer(module):
    assert jx.compare(*adopted("softmax", module), module, IMAGES).first == "the output"


def test_an_error_is_the_relative_size_of_the_difference(key):
    net, x = jx.Sequential(jx.Dense(4, 4, name="<i>"), jx.Dense(4, 2)), normals(5, 4)
    params = jx.init(net, key)
    off = {**params, "<i>": {**params["<i>"], "kernel": params["<i>"]["kernel"] * 1.01}}
    report = jx.compare(net, off, (net, params), x)
    assert [row.error for row in report.rows] == pytest.approx([0.01] * 3, rel=1e-3)
    assert (report.first, report.source) == ("<i>", None)
    assert "<i>" not in report._repr_html_()


def test_a_slice_of_a_stack_is_named(key):
    net = jx.Repeat(jx.Sequential(jx.Dense(4, 4), jx.Activation("tanh")), 5)
    params = jx.init(net, key)
    off = {"dense_0": {**params["dense_0"], "bias": params["dense_0"]["bias"].at[3].set(1.0)}}
    assert (
        "The first to differ is dense_0[3]"
        in jx.compare(net, off, (net, params), normals(5, 4)).verdict()
    )


def test_the_tolerance_follows_the_dtype(key):
    module, x = torch.nn.Linear(16, 16), normals(4, 16)
    net = jx.Pretrained(jx.Dense(16, 16), module.state_dict(), layout="torch")
    half = jx.compare(net, jx.init(net, key, dtype=jnp.bfloat16), module, jnp.bfloat16(x))
    assert half.first is None
    assert 1e-4 < half.rows[-1].error < half.tolerance


def test_nan_differs(key):
    net = jx.Sequential(jx.Dense(2, 2), jx.Dense(2, 2))
    params = jx.init(net, key)
    off = {**params, "dense_1": jax.tree.map(lambda a: a * np.nan, params["dense_1"])}
    assert jx.compare(net, off, (net, params), normals(3, 2)).first == "dense_1"
