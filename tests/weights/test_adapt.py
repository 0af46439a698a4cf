"""`adapt`, against `transformers` and timm."""

import numpy as np
import pytest

import jaxnet_init as jx
from tests.support import normals, peer

torch, transformers = peer("torch"), peer("transformers")


def adapted(key, tensor, shape, how):
    spec = jx.Pretrained({"w": jx.Param(shape)}, {"w": tensor}, layout="torch", adapt={"w": how})
    return np.asarray(jx.init(spec, key)["w"])


@pytest.mark.parametrize("tokens", [30, 50, 64])
def test_another_vocabulary(key, tokens):
    config = transformers.LlamaConfig(
        vocab_size=50, hidden_size=8, num_attention_heads=2, num_hidden_layers=0
    )
    module = transformers.LlamaForCausalLM(config)
    net = jx.Sequential(
        jx.Embedding(tokens, 8, name="in"), jx.Dense(8, tokens, use_bias=False, name="lm_head")
    )
    source = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    net = jx.Pretrained(
        net,
        source,
        layout="torch",
        rename={"in": "model.embed_tokens"},
        adapt={"*": jx.adapt.rows()},
    )
    module.resize_token_embeddings(tokens)
    tensors = jx.export(net, jx.init(net, key))
    for name, tensor in module.state_dict().items():
        np.testing.assert_array_equal(tensors[name][:50], tensor[:50])
        np.testing.assert_allclose(tensors[name], tensor, atol=1e-5)
    assert len(np.unique(tensors["lm_head.weight"], axis=0)) == tokens


@pytest.mark.parametrize("size", [(6, 6), (3, 3), (5, 7)])
def test_another_image_size(key, size):
    config = transformers.ViTConfig(
        hidden_size=8, num_attention_heads=2, num_hidden_layers=0, image_size=8, patch_size=2
    )
    embeddings, shape = transformers.ViTModel(config).embeddings, (1 + size[0] * size[1], 8)
    table, stated = embeddings.position_embeddings.detach(), None if size[0] == size[1] else size
    expected = embeddings.interpolate_pos_encoding(torch.zeros(1, *shape), 2 * size[0], 2 * size[1])
    ours = adapted(key, table, shape, jx.adapt.grid(1, size=stated))
    np.testing.assert_allclose(ours, expected[0].detach(), atol=1e-6)

    expected = peer("timm.layers").resample_abs_pos_embed(table, list(size))
    ours = adapted(key, table, shape, jx.adapt.grid(1, size=stated, antialias=True))
    np.testing.assert_allclose(ours, expected[0], atol=1e-6)


def test_positions_with_an_axis_for_each_side(key):
    table = torch.tensor(normals(1, 4, 4, 8))
    expected = peer("timm.layers").resample_abs_pos_embed_nhwc(table, [6, 5])
    ours = adapted(key, table, (1, 6, 5, 8), jx.adapt.grid(antialias=True))
    np.testing.assert_allclose(ours, expected, atol=1e-5)


@pytest.mark.parametrize("channels", [1, 2, 3, 7])
def test_another_number_of_channels(key, channels):
    weight, conv = (
        torch.tensor(normals(4, 3, 3, 3)),
        jx.Conv(channels, 4, (3, 3), padding=0, use_bias=False),
    )
    spec = jx.Pretrained(
        conv, {"weight": weight}, layout="torch", adapt={"kernel": jx.adapt.channels()}
    )
    expected = peer("timm.models").adapt_input_conv(channels, weight.clone())
    np.testing.assert_allclose(
        jx.init(spec, key)["kernel"], expected.permute(2, 3, 1, 0), atol=1e-6
    )


def test_a_function_gets_a_copy_of_the_sources_array(key):
    def double(tensor):
        tensor *= 2
        return tensor[:2]

    source = np.ones(3, np.float32)
    assert (adapted(key, source, (2,), double).tolist(), source.tolist()) == ([2, 2], [1, 1, 1])


def test_it_has_a_config():
    adapt = {"kernel": jx.adapt.rows(), "bias": jx.adapt.grid(1, size=(2, 3))}
    spec = jx.Pretrained(jx.Dense(2, 2), "model.safetensors", layout={"*": "same()"}, adapt=adapt)
    assert jx.from_config(jx.to_config(spec)) == spec


@pytest.mark.parametrize(
    ("shape", "how", "error", "message"),
    [
        (
            (7, 5),
            jx.adapt.rows(),
            ValueError,
            r"^w: rows\(\) cannot turn shape \(6, 4\) into \(7, 5\)",
        ),
        ((9, 4), jx.adapt.grid(), ValueError, "^w: .*6 positions are to become 9; set prefix="),
        ((9, 4), np.negative, ValueError, r"^w: it needs 'w' as \(9, 4\), but it is \(6, 4\)"),
        ((9, 4), jx.adapt.rows, TypeError, r"adapt\['w'\].*rows\(\)"),
        ((9, 4), "rows", TypeError, r"adapt\['w'\] is 'rows'; pass jx.adapt.rows\(\)"),
    ],
)
def test_what_cannot_be_adapted(key, shape, how, error, message):
    with pytest.raises(error, match=message):
        adapted(key, normals(6, 4), shape, how)
