"""Every layer loads from the `state_dict` of its PyTorch twin."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnet_init as jx
from tests.support import assert_close, normals, peer, run

torch = peer("torch")
nn = torch.nn
X = normals(2, 5, 4)


def trained(module):
    """Values in which no default hides a mistake."""
    generator = torch.Generator().manual_seed(0)
    for name, tensor in module.state_dict().items():
        if tensor.is_floating_point():
            tensor.uniform_(0.5 if "var" in name else -0.6, 0.6, generator=generator)
    return module.eval()


def output_of(module, x, channels_first=False):
    x = torch.tensor(x)
    if channels_first:
        return module(x.movedim(-1, 1)).movedim(1, -1).detach().numpy()
    y = module(x, x, x) if isinstance(module, nn.MultiheadAttention) else module(x)
    return (y[0] if isinstance(y, tuple) else y).detach().numpy()


def assert_loads(layer, module, x=X, channels_first=False, **options):
    spec = jx.Pretrained(layer, trained(module).state_dict(), layout="torch", **options)
    params = jx.init(spec, key := jax.random.key(0))
    assert_close(run(spec, params, x), output_of(module, x, channels_first), 1e-5)
    assert_close(jax.jit(jx.init)(spec, key), params, 1e-7)
    assert all(name.endswith("num_batches_tracked") for name in spec.unused())


@pytest.mark.parametrize(
    ("layer", "module"),
    [
        (jx.Dense(4, 4), nn.Linear(4, 4)),
        (jx.Dense(4, 3, use_bias=False), nn.Linear(4, 3, bias=False)),
        (jx.LayerNorm(4, epsilon=1e-5), nn.LayerNorm(4)),
        (jx.RMSNorm(4, epsilon=1e-6), nn.RMSNorm(4, 1e-6)),
        (jx.PReLU(), nn.PReLU()),
        (jx.MultiHeadAttention(4, 2), nn.MultiheadAttention(4, 2, batch_first=True)),
        (
            jx.MultiHeadAttention(4, 2, use_bias=False),
            nn.MultiheadAttention(4, 2, bias=False, batch_first=True),
        ),
        (jx.RNN(4, 4), nn.RNN(4, 4, batch_first=True)),
        (jx.LSTM(4, 3), nn.LSTM(4, 3, batch_first=True)),
        (jx.GRU(4, 3), nn.GRU(4, 3, batch_first=True)),
        (jx.Bidirectional(jx.GRU(4, 3)), nn.GRU(4, 3, batch_first=True, bidirectional=True)),
        (jx.Repeat(jx.GRU(4, 4), 3), nn.GRU(4, 4, 3, batch_first=True)),
        (
            jx.Repeat(jx.Bidirectional(jx.Frozen(jx.LSTM(4, 2))), 2),
            nn.LSTM(4, 2, 2, batch_first=True, bidirectional=True),
        ),
        (
            jx.Sequential(jx.LSTM(4, 3, name="0"), jx.LSTM(3, 3, name="1")),
            nn.LSTM(4, 3, 2, batch_first=True),
        ),
        (
            jx.Repeat(jx.Repeat(jx.Dense(4, 4), 3), 2),
            nn.Sequential(*(nn.Sequential(*(nn.Linear(4, 4) for _ in "abc")) for _ in "ab")),
        ),
    ],
    ids=range(15),
)
def test_layers(layer, module):
    assert_loads(layer, module)


@pytest.mark.parametrize(
    ("layer", "module", "rank"),
    [
        (jx.Conv(4, 4, (4,), padding="SAME"), nn.Conv1d(4, 4, 4, padding="same"), 1),
        (
            jx.Conv(4, 6, (3, 2), strides=2, padding=1, groups=2),
            nn.Conv2d(4, 6, (3, 2), 2, 1, 1, 2),
            2,
        ),
        (jx.Conv(4, 4, (1, 1), strides=2), nn.Conv2d(4, 4, 1, 2), 2),
        (
            jx.Conv(4, 2, (3, 3, 3), padding="SAME", dilation=2),
            nn.Conv3d(4, 2, 3, padding=2, dilation=2),
            3,
        ),
        (jx.ConvTranspose(4, 4, (3,), padding="SAME"), nn.ConvTranspose1d(4, 4, 3, padding=1), 1),
        (
            jx.ConvTranspose(4, 6, (3, 4), strides=2, padding=((1, 2), (2, 3)), groups=2),
            nn.ConvTranspose2d(4, 6, (3, 4), 2, 1, 1, groups=2),
            2,
        ),
        (
            jx.ConvTranspose(4, 2, (2, 2, 3), padding="VALID"),
            nn.ConvTranspose3d(4, 2, (2, 2, 3)),
            3,
        ),
        (jx.BatchNorm(4), nn.BatchNorm2d(4), 2),
        (jx.GroupNorm(4, 2, epsilon=1e-5), nn.GroupNorm(2, 4), 2),
        (jx.PReLU(4), nn.PReLU(4), 1),
    ],
    ids=range(10),
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_layers_with_channels_first(layer, module, rank):
    assert_loads(layer, module, normals(2, *(6, 5, 4)[:rank], 4), channels_first=True)


def test_embedding():
    assert_loads(jx.Embedding(4, 4), nn.Embedding(4, 4), np.array([[3, 0]]))


def test_a_transformer_encoder():
    def branch(name, norm, *layers):
        return jx.Residual(
            jx.Sequential(jx.LayerNorm(4, epsilon=1e-5, name=norm), *layers), name=name
        )

    mlp = jx.Dense(4, 8, name="linear1"), jx.Activation("relu"), jx.Dense(8, 4, name="linear2")
    attention = jx.MultiHeadAttention(4, 2, name="self_attn")
    block = jx.Sequential(branch("a", "norm1", attention), branch("b", "norm2", *mlp))
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True, norm_first=True)
    module = nn.TransformerEncoder(layer, 3, enable_nested_tensor=False)
    for rename in ({"": "layers", "?": "*", "*/body": "*"}, {"*/body": "layers.{i}"}):
        assert_loads(jx.Repeat(block, 3), module, rename=rename)


def test_attention_from_four_linear_layers(key):
    module, layer = (
        trained(nn.MultiheadAttention(4, 2, batch_first=True)),
        jx.MultiHeadAttention(4, 2),
    )
    source = {"o.weight": module.out_proj.weight, "o.bias": module.out_proj.bias}
    for leaf in ("weight", "bias"):
        shares = getattr(module, f"in_proj_{leaf}").chunk(3)
        source |= {f"{name}.{leaf}": share for name, share in zip("qkv", shares, strict=True)}
    rename = {name: name[0] for name in ("query", "key", "value", "out")}
    spec = jx.Pretrained(layer, source, layout="torch", rename=rename)
    assert_close(jx.apply(spec, jx.init(spec, key), X), output_of(module, X), 1e-5)


def classifier(flatten, padding=1):
    conv = jx.Conv(4, 2, (3, 3), strides=2, padding=padding, name="0")
    return jx.Sequential(conv, flatten, jx.Dropout(0.1), jx.Sequential(jx.Dense(18, 3), name="2"))


def test_a_spatial_flatten_is_refused_and_its_repair_works(key):
    module = trained(nn.Sequential(nn.Conv2d(4, 2, 3, 2, 1), nn.Flatten(), nn.Linear(18, 3)))
    spec = jx.Pretrained(
        classifier(jx.Flatten()), module.state_dict(), layout="torch", rename={"2/dense_0": "2"}
    )
    with pytest.raises(ValueError, match=r"2/dense_0 follows flatten_0.*channels_first=True"):
        jx.init(spec, key)
    jx.init(spec.replace(layer=classifier(jx.Flatten(channels_first=False))), key)
    assert jx.init(spec.replace(skip="2/*"), key)["2"]["dense_0"]["kernel"].shape == (18, 3)
    repaired, x = (
        spec.replace(layer=classifier(jx.Flatten(channels_first=True))),
        normals(2, 4, 6, 6),
    )
    y = jx.apply(repaired, jx.init(repaired, key), np.moveaxis(x, 1, -1))
    assert_close(y, output_of(module, x), 1e-5)


def test_a_flatten_of_no_image_is_accepted():
    layers = jx.Embedding(4, 3, name="0"), jx.Flatten(), jx.Dense(6, 2, name="2")
    module = nn.Sequential(nn.Embedding(4, 3), nn.Flatten(), nn.Linear(6, 2))
    assert_loads(jx.Sequential(*layers), module, np.array([[3, 0]]))


@pytest.mark.parametrize(
    ("layer", "module", "message"),
    [
        (jx.Conv(4, 4, (3,), strides=2), nn.Conv1d(4, 4, 3, 2, 1), "'SAME'.*padding=1"),
        (
            jx.ConvTranspose(4, 4, 3, strides=2),
            nn.ConvTranspose1d(4, 4, 3, 2),
            r"\(2 - p, 2 - p \+",
        ),
        (
            jx.Sequential(jx.Conv(4, 4, 1, name="0"), jx.MaxPool(3, strides=2, padding="SAME")),
            nn.Sequential(nn.Conv1d(4, 4, 1)),
            "max_pool_0 has a stride",
        ),
        (jx.Dense(4, 4, use_bias=False), nn.Linear(4, 4), "has 'bias', .*pass use_bias=True"),
        (jx.RMSNorm(4), nn.LayerNorm(4), "'bias', so it is a LayerNorm"),
        (jx.GroupNorm(4, 2), nn.BatchNorm1d(4), "so it is a BatchNorm"),
        (jx.MultiHeadAttention(4, 2), nn.MultiheadAttention(4, 2, add_bias_kv=True), "add_bias_kv"),
        (jx.LayerNorm(4, use_scale=False), nn.LayerNorm(4), "pass use_scale=True"),
        (
            jx.Repeat(jx.GRU(4, 4, use_bias=False), 2),
            nn.GRU(4, 4, 2),
            "'bias_ih_l0'.*use_bias=True",
        ),
        (
            jx.Bidirectional(jx.GRU(4, 4)),
            nn.GRU(4, 4),
            "backward/kernel needs 'weight_ih_l0_reverse'",
        ),
    ],
)
def test_what_would_load_wrongly_is_refused(key, layer, module, message):
    with pytest.raises(ValueError, match=message):
        jx.init(jx.Pretrained(layer, module.state_dict(), layout="torch"), key)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_tensors_and_files(key, tmp_path, dtype):
    from safetensors.torch import save_model

    module = trained(nn.LSTM(4, 3)).to(dtype)
    save_model(module, file := tmp_path / "half.safetensors")
    sources = (file, dict(module.named_parameters()))
    loaded = [jx.init(jx.Pretrained(jx.LSTM(4, 3), s, layout="torch"), key) for s in sources]
    wide = jx.Pretrained(jx.LSTM(4, 3), module.float().state_dict(), layout="torch")
    chex.assert_trees_all_equal(jx.init(wide, key), *loaded, strict=True)
    assert jx.init(wide, key, dtype=jnp.bfloat16)["kernel"].dtype == jnp.bfloat16


@pytest.mark.parametrize("names", [("a", "b"), ("b", "a")])
def test_tied_tensors_whichever_the_file_keeps(key, tmp_path, names):
    from safetensors.torch import save_model

    module, ids = nn.Sequential(), np.array([[3, 0]])
    module.add_module(names[0], nn.Embedding(4, 4))
    module.add_module(names[1], nn.Linear(4, 4, bias=False))
    untied = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    module[1].weight = module[0].weight
    save_model(module, file := tmp_path / "tied.safetensors")
    table, head = jx.Embedding(4, 4, name=names[0]), jx.Dense(4, 4, use_bias=False, name=names[1])
    tied = jx.Sequential(table, jx.Tied(head, "kernel", to=f"{names[0]}/embedding", transpose=True))
    only_head = {f"{names[1]}.weight": module[1].weight}
    for net, source in [(tied, file), (tied, only_head), (jx.Sequential(table, head), file)]:
        spec = jx.Pretrained(net, source, layout="torch")
        assert_close(jx.apply(spec, jx.init(spec, key), ids), output_of(module, ids), 1e-5)
        assert spec.unused() == []
    with pytest.raises(ValueError, match=r"other values for ./kernel, which is tied to it"):
        jx.init(jx.Pretrained(tied, untied, layout="torch"), key)


def test_a_saved_pickle_is_refused_under_any_name(key, tmp_path):
    for name in ("w.pt", "w.bin", "w.safetensors", "w.npz"):
        torch.save(nn.Linear(4, 4).state_dict(), tmp_path / name)
        with pytest.raises(ValueError, match=f"{name}.*pickle"):
            jx.init(jx.Pretrained(jx.Dense(4, 4), tmp_path / name, layout="torch"), key)
    with pytest.raises(TypeError, match=r"pass its state_dict\(\)"):
        jx.Pretrained(jx.Dense(4, 4), nn.Linear(4, 4), layout="torch")
