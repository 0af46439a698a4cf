import json
import pickle
from collections.abc import Mapping

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file

import jaxnet_init as jx
from jaxnet_init.initializers import ones, zeros
from tests.support import by_path, normals

NET = jx.Sequential(jx.Dense(3, 3, name="a"), jx.BatchNorm(3, name="n"), jx.Dense(3, 200, name="b"))
SHAPES = {"a.weight": (3, 3), "b.weight": (200, 3), "b.bias": (200,), "a.bias": (3,)}
SHAPES |= {f"n.{name}": (3,) for name in ("weight", "bias", "running_mean", "running_var")}
TENSORS = {name: normals(*shape, seed=seed) for seed, (name, shape) in enumerate(SHAPES.items())}


def load(source, key, net=NET, **options):
    spec = jx.Pretrained(net, source, **{"layout": "torch"} | options)
    return by_path(jx.init(spec, key)) | by_path(jx.init_state(spec))


def sharded(folder, tensors=TENSORS):
    shards = {name: f"{name[0]}.safetensors" for name in tensors}
    for shard in set(shards.values()):
        save_file({k: v for k, v in tensors.items() if shards[k] == shard}, folder / shard)
    index = folder / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": shards}))
    return index


class Lazy(Mapping):
    def __init__(self, tensors):
        self.tensors, self.reads = tensors, []

    def __getitem__(self, name):
        self.reads.append(name)
        return self.tensors[name]

    def __iter__(self):
        return iter(self.tensors)

    def __len__(self):
        return len(self.tensors)


def test_every_kind_of_source_gives_the_same(key, tmp_path):
    save_file(TENSORS, tmp_path / "w.safetensors")
    np.savez_compressed(tmp_path / "w.npz", **TENSORS)
    expected = load(TENSORS | {"note": "epoch 3", "history": [[1], [1, 2]]}, key)
    np.testing.assert_array_equal(expected["a/kernel"], TENSORS["a.weight"].T)
    np.testing.assert_array_equal(expected["b/kernel"], TENSORS["b.weight"].T)
    np.testing.assert_array_equal(expected["n/var"], TENSORS["n.running_var"])
    files = [tmp_path / "w.safetensors", str(tmp_path / "w.npz"), sharded(tmp_path)]
    for source in [*files, Lazy(TENSORS), jax.device_put(TENSORS)]:
        chex.assert_trees_all_equal(load(source, key), expected, strict=True)
        chex.assert_trees_all_equal(jax.jit(lambda k, s=source: load(s, k))(key), expected)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize("layout", ["flax", "torch"])
def test_large_tensors_are_read_whole_and_outlive_their_file(key, tmp_path, dtype, layout):
    kernel, file = normals(701, 701).astype(dtype), tmp_path / "w.safetensors"
    save_file({"kernel": kernel, "weight": kernel.T.copy()}, file)
    loaded = load(file, key, jx.Dense(701, 701, use_bias=False), layout=layout)
    file.write_bytes(bytes(file.stat().st_size))
    np.testing.assert_array_equal(loaded["kernel"], np.float32(kernel), strict=True)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_saved_by_an_editor(key, tmp_path, encoding):
    index = sharded(tmp_path)
    index.write_text(json.dumps(json.loads(index.read_text()), indent=1), encoding, newline="\r\n")
    chex.assert_trees_all_equal(load(index, key), load(TENSORS, key))


def test_only_init_reads_and_only_what_it_needs(key, tmp_path):
    source = Lazy(TENSORS | {"extra.weight": np.ones(1)})
    spec = jx.Pretrained(NET, source, layout="torch", skip="b/*")
    assert spec.unused() == ["b.weight", "b.bias", "extra.weight"]
    assert repr(jx.describe(spec)["a/kernel"].init) == "pretrained()"
    assert not source.reads
    params = jx.init(spec, key)
    assert source.reads == ["a.weight", "a.bias", "n.weight", "n.bias"]
    chex.assert_trees_all_equal(params["b"], jx.init(NET, key)["b"])
    gone = jx.from_config(jx.to_config(jx.Pretrained(NET, tmp_path / "gone.npz", layout="torch")))
    assert jx.apply_with_state(gone, params, jx.init_state(NET), normals(1, 3))[0].shape == (1, 200)


def test_nothing_is_drawn_or_compiled_and_arrays_stay_arguments(key, compiles):
    spec = jx.Pretrained(NET, TENSORS, layout="torch")
    compiles.clear()
    jx.init(spec, key)
    assert not compiles
    program = jax.jit(jx.init).lower(spec, key).as_text()
    assert "tensor<200x3xf32>" in program.split("@main")[1].splitlines()[0]
    assert len(program) < 8000


def test_parameters_do_not_follow_later_changes_to_the_source(key):
    source = {name: tensor.copy() for name, tensor in TENSORS.items()}
    loaded = load(source, key)
    source["b.bias"][:] = 0
    np.testing.assert_array_equal(loaded["b/bias"], TENSORS["b.bias"])


def test_it_beats_every_rule_and_leaves_skipped_parameters_to_them(key):
    inner = jx.WithInit(jx.Dense(3, 3, kernel_init=zeros), {"*": zeros})
    spec = jx.Pretrained(inner, TENSORS, layout="torch", rename={"": "a."})
    params = jx.init(jx.WithInit(spec, {"*": zeros}), key)
    assert params["kernel"].all()
    assert params["bias"].all()
    spec = spec.replace(layer=jx.Dense(3, 3), skip=[jx.select(role="bias")])
    assert (jx.init(jx.WithInit(spec, {"*": ones}), key)["bias"] == 1).all()


def test_layouts_by_selector_and_a_tensor_by_name(key):
    loaded = load(
        TENSORS, key, layout={"*": "torch", "a/kernel": "flax"}, rename={"a/bias": "n.bias"}
    )
    np.testing.assert_array_equal(loaded["a/kernel"], TENSORS["a.weight"])
    np.testing.assert_array_equal(loaded["a/bias"], TENSORS["n.bias"])
    with pytest.raises(ValueError, match=r"needs 'a\.kernel', which is missing"):
        load(TENSORS, key, layout="flax")


def test_one_error_lists_everything_wrong(key, tmp_path):
    wrong = TENSORS | {
        "b.weight": normals(3, 200),
        "b.bias": normals(1),
        "a.weight": np.int8(np.eye(3)),
    }
    wrong["a.biases"] = wrong.pop("a.bias")
    index = sharded(tmp_path, wrong)
    (shard := tmp_path / "n.safetensors").write_bytes(shard.read_bytes()[:-4])
    with pytest.raises(ValueError, match="does not fit the spec") as raised:
        jx.init(jx.Pretrained(NET, index, layout="torch"), key)
    for part in (
        "n.safetensors' is truncated",
        "a/kernel gets 'a.weight' in int8; dequantise",
        "a/bias needs 'a.bias', which is missing; the nearest is 'a.biases'",
        "b/kernel needs 'b.weight' as (200, 3), but it is (3, 200); check the layout",
        "b/bias needs 'b.bias' as (200,), but it is (1,)",
        "n/var needs 'n.running_var'",
    ):
        assert part in str(raised.value)


def test_a_prefix_is_named_and_its_repair_works(key):
    source = {f"module.{name}": tensor for name, tensor in TENSORS.items()}
    with pytest.raises(ValueError, match=r"prefix 'module\.', so pass rename=\{'': 'module'\}"):
        load(source, key)
    chex.assert_trees_all_equal(load(source, key, rename={"": "module"}), load(TENSORS, key))


def test_a_stack_is_never_broadcast_or_left_short(key):
    stack = jx.Repeat(jx.Dense(3, 3, use_bias=False), 3)
    with pytest.raises(ValueError, match=r"'weight' as \(3, 3, 3\), but it is \(3, 3\)"):
        load({"weight": np.eye(3)}, key, stack)
    with pytest.raises(ValueError, match=r"kernel needs '1\.weight', '2\.weight'"):
        load({"0.weight": np.eye(3)}, key, stack)


def test_an_item_that_is_no_tensor_is_an_error_only_where_needed(key):
    with pytest.raises(TypeError, match=r"^a/bias: 'a\.bias' is 'zeros'; pass numbers"):
        load(TENSORS | {"a.bias": "zeros"}, key)


def test_a_lazy_mapping_is_checked_as_it_is_read(key):
    with pytest.raises(ValueError, match=r"^b/bias: .*'b\.bias' as \(200,\), but it is \(1,\)"):
        load(Lazy(TENSORS | {"b.bias": normals(1)}), key)


class Trap:
    def __reduce__(self):
        return pytest.fail, ("it was unpickled",)


def half_of(save):
    def write(path):
        save(path)
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])

    return write


def index_with(shards):
    return lambda path: sharded(path.parent) and path.write_text(json.dumps({"weight_map": shards}))


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("w.safetensors", lambda path: None, "there is no file .*w.safetensors"),
        ("w.safetensors", half_of(lambda path: save_file(TENSORS, path)), "is truncated"),
        ("w.safetensors", lambda path: path.write_text("version https://git-lfs"), "download"),
        ("w.safetensors", lambda path: path.write_bytes(pickle.dumps(Trap())), "pickle"),
        ("w.npz", half_of(lambda path: np.savez(path, **TENSORS)), "is truncated"),
        ("w.npz", lambda path: path.write_bytes(pickle.dumps(Trap())), "pickle"),
        ("w.npz", lambda p: np.savez(p, **TENSORS | {"a.bias": [Trap()] * 3}), "or a pickle"),
        (
            "w.npz",
            lambda p: np.savez(p, **{"a.bias": np.ones(3, jnp.bfloat16)}),
            "save it as floats",
        ),
        ("w.pkl", lambda path: path.write_bytes(pickle.dumps(Trap())), "is a pickle"),
        ("w.h5", lambda path: path.touch(), "of no known kind"),
        ("config.json", lambda path: path.write_text("{}"), 'no "weight_map"'),
        ("i.json", lambda path: path.write_text("{"), "not valid JSON .*line 1 column 2"),
        ("i.json", index_with({"a.bias": "z.safetensors"}), "there is no file .*z.safetensors"),
        ("i.json", index_with({"a.bias": "b.safetensors"}), "'b.safetensors' lacks 'a.bias'"),
        ("i.json", index_with({"a.bias": "../a.safetensors"}), "in its own folder"),
    ],
)
def test_a_bad_file(key, tmp_path, name, write, message):
    write(tmp_path / name)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        load(tmp_path / name, key)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({}, TypeError, "layout"),
        ({"layout": "pytorch"}, ValueError, "did you mean 'torch'"),
        ({"layout": {"a/*": "torch"}}, ValueError, "layout says nothing of 'n/scale'"),
        ({"layout": "torch", "skip": "b"}, ValueError, r"'b' in skip .*did you mean 'b/\*'"),
        ({"layout": "torch", "rename": {"fc": "b"}}, ValueError, "'fc' in rename is no path"),
    ],
)
def test_bad_settings(options, error, message):
    with pytest.raises(error, match=message):
        jx.Pretrained(NET, TENSORS, **options)
