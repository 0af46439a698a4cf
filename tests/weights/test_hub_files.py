"""Folders and files as a model hub has them."""

import gc
import json
import weakref

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file

import jaxnet_init as jx
from tests.support import normals, peer
from tests.weights.test_sources import NET, TENSORS, load, sharded

OTHERS = {name: tensor + 1 for name, tensor in TENSORS.items()}


def numbered(folder, present=3):
    for index, layer in enumerate("abn"[:present], 1):
        part = {name: tensor for name, tensor in TENSORS.items() if name[0] == layer}
        save_file(part, folder / f"model-{index:05}-of-00003.safetensors")


def with_variants(folder):
    save_file(TENSORS, folder / "diffusion_pytorch_model.safetensors")
    save_file(OTHERS, folder / "diffusion_pytorch_model.fp16.safetensors")


def with_a_second_form(folder):
    sharded(folder)
    save_file(OTHERS, folder / "consolidated.safetensors")


@pytest.mark.parametrize(
    "fill",
    [
        lambda folder: save_file(TENSORS, folder / "model.safetensors"),
        lambda folder: np.savez(folder / "weights.npz", **TENSORS),
        sharded,
        numbered,
        with_variants,
        with_a_second_form,
    ],
)
def test_a_folder(key, tmp_path, fill):
    for other in ("config.json", "pytorch_model.bin", "._model.safetensors"):
        (tmp_path / other).write_text("{}")
    fill(tmp_path)
    chex.assert_trees_all_equal(load(tmp_path, key), load(TENSORS, key))


@pytest.mark.parametrize(
    ("fill", "message"),
    [
        (lambda folder: (folder / "config.json").touch(), "no .safetensors.*holds 'config.json'"),
        (lambda folder: (folder / "pytorch_model.bin").touch(), "is a pickle"),
        (lambda folder: numbered(folder, 2), "holds 2 of 3 shards"),
        (lambda f: [save_file(TENSORS, f / f"{n}.safetensors") for n in "ab"], "name the file"),
    ],
)
def test_a_folder_that_cannot_load_says_why(key, tmp_path, fill, message):
    fill(tmp_path)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        load(tmp_path, key)


@pytest.mark.parametrize("name", ["n.safetensors", "model.safetensors.index.json"])
def test_a_git_lfs_pointer(key, tmp_path, name):
    sharded(tmp_path)
    (tmp_path / name).write_text("version https://git-lfs.github.com/spec/v1\nsize 9\n")
    with pytest.raises(ValueError, match=f"{name}' is a Git LFS pointer.*git lfs pull"):
        load(tmp_path, key)


@pytest.mark.parametrize("dtype", [np.float64, np.float16, jnp.bfloat16])
def test_other_floats_are_converted(key, tmp_path, dtype):
    stored = {name: tensor.astype(dtype) for name, tensor in TENSORS.items()}
    save_file(stored, tmp_path / "model.safetensors")
    expected = load({name: np.float32(tensor) for name, tensor in stored.items()}, key)
    chex.assert_trees_all_equal(load(tmp_path, key), expected, strict=True)


def test_float8_and_pickles_are_named(key, tmp_path):
    torch, file = peer("torch"), tmp_path / "model.safetensors"
    tensors = {name: torch.tensor(a).to(torch.float8_e4m3fn) for name, a in TENSORS.items()}
    peer("safetensors.torch").save_file(tensors, file)
    for source in (tensors, file):
        with pytest.raises(ValueError, match=r"'a\.weight' in float8.*dequantise"):
            load(source, key)
    torch.save(tensors, file)
    with pytest.raises(ValueError, match="is a pickle"):
        load(file, key)


def test_old_names_and_a_leading_axis_of_1(key):
    net = jx.Sequential(
        jx.PositionEmbedding(5, 4, name="p"), jx.LayerNorm(4, epsilon=0.1, name="n")
    )
    source = {"p.weight": normals(1, 5, 4), "n.gamma": normals(4), "n.beta": normals(4, seed=1)}
    loaded = load(source, key, net)
    np.testing.assert_array_equal(loaded["p/embedding"], source["p.weight"][0], strict=True)
    np.testing.assert_array_equal(loaded["n/scale"], source["n.gamma"])
    np.testing.assert_array_equal(loaded["n/bias"], source["n.beta"])


def test_a_training_checkpoint_names_its_keys(key):
    checkpoint = {"model": TENSORS, "epoch": 3, "optimizer": {"state": {0: {"step": 1.0}}}}
    with pytest.raises(ValueError, match=r"training checkpoint.*rename=\{'': 'model'\}"):
        load(checkpoint, key)
    with pytest.raises(ValueError, match="each of the keys 'model', 'ema'"):
        load(checkpoint := checkpoint | {"ema": OTHERS}, key)
    chex.assert_trees_all_equal(load(checkpoint, key, rename={"": "ema"}), load(OTHERS, key))


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, jnp.bfloat16])
def test_one_value_that_is_not_finite(key, tmp_path, value, dtype):
    weight, layer = normals(400, 400).astype(dtype), jx.Dense(400, 400, use_bias=False)
    weight[-1, -1] = value
    save_file({"weight": weight}, tmp_path / "model.safetensors")
    for source in (tmp_path, {"weight": weight}, {"weight": jnp.asarray(weight)}):
        with pytest.raises(ValueError, match=r"^kernel: 'weight' .* NaN or infinity"):
            load(source, key, layer)


def test_a_source_goes_with_its_spec_and_waits_for_no_collection(key):
    source = {name: tensor.copy() for name, tensor in TENSORS.items()}
    alive, spec = weakref.ref(source["a.weight"]), jx.Pretrained(NET, source, layout="torch")
    gc.disable()
    try:
        params, state = jx.init(spec, key), jx.init_state(spec)
        jax.block_until_ready(jx.apply_with_state(spec, params, state, normals(2, 3)))
        del source, spec
        assert alive() is None
    finally:
        gc.enable()


def test_every_dtype_is_read_as_safetensors_reads_it(key, tmp_path):
    """Tensors are placed by the sizes of all the others, such as those of packed 4-bit floats."""
    torch, library = peer("torch"), peer("safetensors.torch")
    names = "bool int8 uint8 int16 uint16 int32 uint32 int64 uint64 float16 bfloat16 float64"
    names += " complex64 float8_e4m3fn float8_e5m2 float8_e8m0fnu float8_e4m3fnuz float8_e5m2fnuz"
    others = {name: torch.arange(1, 8).to(getattr(torch, name)) for name in names.split()}
    others |= {"empty": torch.zeros(0, 3), "scalar": torch.tensor(2.5)}
    packed = {"packed": torch.ones(3, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)}
    weight = torch.tensor(normals(2, 3))
    library.save_file(others | packed | {"weight": weight}, tmp_path / "model.safetensors")
    spec = jx.Pretrained(jx.Dense(3, 2, use_bias=False), tmp_path, layout="torch", ignore="packed")
    tensors = jx.export(spec, params := jx.init(spec, key))
    np.testing.assert_array_equal(params["kernel"], weight.T)
    for name, tensor in others.items():
        assert f"torch.{tensors[name].dtype}" == str(tensor.dtype)
        assert tensors[name].tobytes() == bytes(tensor.untyped_storage())


@pytest.mark.parametrize("rows", [16, 2**17])
def test_parameters_do_not_change_with_their_file(key, tmp_path, rows):
    file, table = tmp_path / "model.safetensors", normals(rows, 16)
    for padding in range(0, 64, 8):  # at one of these, JAX could adopt the file's own pages
        save_file({"weight": table}, file, {"padding": "x" * padding})
        loaded = load(file, key, jx.Embedding(rows, 16))["embedding"].block_until_ready()
        with file.open("r+b") as opened:
            opened.write(bytes(file.stat().st_size))
        np.testing.assert_array_equal(loaded, table)


def test_a_file_that_changes_during_a_load_is_refused(key, tmp_path):
    def meddle(tensor):
        save_file(OTHERS | {"more": normals(9)}, tmp_path / "model.safetensors")
        return tensor

    save_file(TENSORS, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="changed while it was read"):
        load(tmp_path, key, adapt={"a/kernel": meddle})


def test_a_folder_gives_the_weights_that_transformers_takes(key, tmp_path):
    transformers = peer("transformers")
    config = transformers.GPT2Config(
        vocab_size=9, n_embd=4, n_head=1, n_layer=1, bos_token_id=0, eos_token_id=0
    )
    transformers.GPT2Model(config).save_pretrained(tmp_path / "parts", max_shard_size=2000)
    transformers.GPT2Model(config).save_pretrained(tmp_path)
    index = json.loads((tmp_path / "parts/model.safetensors.index.json").read_text())
    index["weight_map"] = {name: f"parts/{file}" for name, file in index["weight_map"].items()}
    (tmp_path / "best.safetensors.index.json").write_text(json.dumps(index))
    stated = config.to_dict() | {"transformers_weights": "best.safetensors.index.json"}
    (tmp_path / "config.json").write_text(json.dumps(stated))
    expected = transformers.GPT2Model.from_pretrained(tmp_path).wte.weight.detach()
    loaded = load(tmp_path, key, jx.Embedding(9, 4), rename={"": "wte"})
    np.testing.assert_array_equal(loaded["embedding"], expected)
