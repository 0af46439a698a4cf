"""PyTorch's checkpoints into other libraries' models, by name."""

import re

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import jaxnet_init as jx
from tests.porting.ported import adopt_linen, adopt_nnx, assert_same, output_of
from tests.support import normals, peer

torch = peer("torch")
pytestmark = pytest.mark.usefixtures("users_settings")
layers, X = torch.nn, normals(2, 5, 8)


def assert_loads(spec, module, expected, x=X, layout="torch", **options):
    loaded = jx.Pretrained(spec, module.state_dict(), layout=layout, **options)
    assert_same(output_of(loaded, x), expected)
    tensors = jx.export(loaded, jx.init(loaded, jax.random.key(0)), state=jx.init_state(loaded))
    assert tensors.keys() == module.state_dict().keys()
    for name, tensor in module.state_dict().items():
        np.testing.assert_array_equal(tensors[name], tensor, strict=True)


def attention():
    module = layers.MultiheadAttention(8, 2, batch_first=True)
    layers.init.normal_(module.in_proj_bias)
    return module, module(*[torch.tensor(X)] * 3)[0]


def test_flaxs_attention():
    assert_loads(adopt_linen(nn.MultiHeadAttention(2), X), *attention())
    make = lambda rngs: nnx.MultiHeadAttention(2, 8, decode=False, rngs=rngs)  # noqa: E731
    assert_loads(adopt_nnx(make, X), *attention())


@pytest.mark.parametrize(
    ("inward", "outward"), [("ethd", "hde"), ("thde", "dhe"), ("dhte", "edh"), ("ehtd", "hed")]
)
def test_heads_and_fused_projections_in_any_order(inward, outward):
    def forward(params, x):
        q, k, v = jnp.einsum(f"bse,{inward}->tbshd", x, params["qkv"]["kernel"])
        return jnp.einsum(
            f"bshd,{outward}->bse", jax.nn.dot_product_attention(q, k, v), params["o"]["kernel"]
        )

    sizes, module = (
        {"e": 8, "t": 3, "h": 2, "d": 4},
        layers.MultiheadAttention(8, 2, bias=False, batch_first=True),
    )
    params = {
        name: {"kernel": jnp.zeros([sizes[a] for a in axes])}
        for name, axes in [("qkv", inward), ("o", outward)]
    }
    rename = {"qkv/kernel": "in_proj_weight", "o": "out_proj"}
    assert_loads(
        jx.adopt(forward, params, X), module, module(*[torch.tensor(X)] * 3)[0], rename=rename
    )


def test_a_layer_from_several_tensors_and_from_a_share_of_one():
    split = layers.ModuleDict({name: layers.Linear(8, 4) for name in "ab"})
    expected = torch.cat([split[name](torch.tensor(X)) for name in "ba"], -1)
    assert_loads(
        adopt_linen(nn.Sequential([nn.Dense(8)]), X),
        split,
        expected,
        rename={"*/layers_0": "b + a"},
    )

    class Halves(nn.Module):
        @nn.compact
        def __call__(self, x):
            return jnp.concatenate([nn.Dense(4, name=name)(x) for name in "ba"], -1)

    fused, rename = (
        layers.ModuleDict({"ab": layers.Linear(8, 8)}),
        {"*/b": "ab[0 of 2]", "*/a": "ab[1 of 2]"},
    )
    assert_loads(adopt_linen(Halves(), X), fused, fused.ab(torch.tensor(X)), rename=rename)


@pytest.mark.parametrize("axis", [0, 1])
def test_scanned_layers(axis):
    class Step(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return nn.Dense(8, name="fc")(x), None

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.scan(Step, {"params": axis}, split_rngs={"params": True}, length=3)(name="h")(
                x, None
            )[0]

    blocks = layers.ModuleList(layers.ModuleDict({"fc": layers.Linear(8, 8)}) for _ in range(3))
    expected = layers.Sequential(*(block.fc for block in blocks))(torch.tensor(X))
    assert_loads(adopt_linen(Model(), X), layers.ModuleDict({"h": blocks}), expected)


def test_equinox_and_haiku(key):
    module = layers.Sequential(layers.Conv1d(5, 5, 3), layers.Linear(6, 6))
    model = [eqx.nn.Conv1d(5, 5, 3, key=key), eqx.nn.Linear(6, 6, key=key)]
    spec = jx.adopt(lambda m, x: jax.vmap(lambda x: jax.vmap(m[1])(m[0](x)))(x), model, X)
    assert_loads(spec, module, module(torch.tensor(X)))

    module = layers.Sequential(layers.Linear(8, 8), layers.LayerNorm(8))
    model = hk.without_apply_rng(
        hk.transform(lambda x: hk.LayerNorm(-1, True, True)(hk.Linear(8)(x)))
    )
    spec = jx.adopt(model.apply, model.init(key, X), X)
    assert_loads(spec, module, module(torch.tensor(X)), rename={"linear": "0", "layer_norm": "1"})


def test_a_flattened_image_is_refused_with_the_layout_to_write():
    module = layers.Sequential(
        layers.Conv1d(8, 4, 3), layers.BatchNorm1d(4).eval(), layers.Flatten(), layers.Linear(12, 2)
    )
    model = nn.Sequential(
        [nn.Conv(4, (3,), padding=0), nn.BatchNorm(True), lambda x: x.reshape(2, -1), nn.Dense(2)]
    )
    spec, expected = adopt_linen(model, X), module(torch.tensor(X).mT)
    rename = {f"*/layers_{index}": str(index) for index in (0, 1, 3)}
    with pytest.raises(ValueError, match="layers_3/kernel reads a flattened image") as caught:
        assert_loads(spec, module, expected, rename=rename)
    layout = {"*": "torch", "*/layers_3/kernel": re.search("layout '(.*?)'", str(caught.value))[1]}
    assert_loads(spec, module, expected, layout=layout, rename=rename)


def test_what_the_table_does_not_settle_is_refused(key):
    source, x = layers.Linear(8, 8).state_dict(), X[0]
    no_bias = jx.adopt(lambda p, x: x @ p["kernel"], {"kernel": jnp.zeros((8, 8))}, x)
    with pytest.raises(ValueError, match="source has 'bias', but the model no bias beside kernel"):
        jx.init(jx.Pretrained(no_bias, source, layout="torch"), key)
    solved = jx.adopt(lambda p, x: jnp.linalg.solve(p["kernel"], x.T), {"kernel": jnp.eye(8)}, x)
    with pytest.raises(ValueError, match="kernel is used in a way that does not show its inputs"):
        jx.init(jx.Pretrained(solved, source, layout="torch", ignore="bias"), key)
