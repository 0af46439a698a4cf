"""Exports load in PyTorch, `transformers` and Flax, and undo loading."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax.traverse_util import unflatten_dict
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

import jaxnet_init as jx
from jaxnet_init.weights import formats, steps
from tests.support import normals, peer, run

torch = peer("torch")
layers, X = torch.nn, normals(2, 5, 4)

PAIRS = {
    "dense": lambda: (jx.Dense(4, 4), layers.Linear(4, 4), lambda m, x: m(x)),
    "grouped conv": lambda: (
        jx.Conv(4, 6, (3,), padding=0, groups=2),
        layers.Conv1d(4, 6, 3, groups=2),
        lambda m, x: m(x.mT).mT,
    ),
    "transposed conv": lambda: (
        jx.ConvTranspose(4, 6, (3,), padding=2, groups=2),
        layers.ConvTranspose1d(4, 6, 3, groups=2),
        lambda m, x: m(x.mT).mT,
    ),
    "batch norm": lambda: (jx.BatchNorm(4), layers.BatchNorm1d(4).eval(), lambda m, x: m(x.mT).mT),
    "attention": lambda: (
        jx.MultiHeadAttention(4, 2),
        layers.MultiheadAttention(4, 2, batch_first=True),
        lambda m, x: m(x, x, x)[0],
    ),
    "LSTM": lambda: (
        jx.Repeat(jx.LSTM(4, 4), 2),
        layers.LSTM(4, 4, 2, batch_first=True),
        lambda m, x: m(x)[0],
    ),
    "GRU": lambda: (
        jx.Bidirectional(jx.GRU(4, 3)),
        layers.GRU(4, 3, batch_first=True, bidirectional=True),
        lambda m, x: m(x)[0],
    ),
    "PReLU": lambda: (jx.PReLU(), layers.PReLU(), lambda m, x: m(x)),
}


def trained(tree):
    return jax.tree.map(lambda array: array + abs(normals(*array.shape)) / 4, tree)


@pytest.mark.parametrize("name", PAIRS)
def test_pytorch_computes_the_same(key, name):
    spec, module, call = PAIRS[name]()
    spec = jx.Pretrained(spec, module.state_dict(), layout="torch") if name == "LSTM" else spec
    params, state = trained((jx.init(spec, key), jx.init_state(spec)))
    module.load_state_dict(jx.export(spec, params, state=state, layout="torch"))
    ours = jx.apply_with_state(spec, params, state, X)[0]
    np.testing.assert_allclose(ours, call(module, torch.tensor(X)).detach(), atol=1e-5)


@pytest.mark.parametrize("name", PAIRS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_loading_and_exporting_gives_back_each_bit(key, name, dtype):
    spec, module, _ = PAIRS[name]()
    before = module.to(dtype).state_dict()
    loaded = jx.Pretrained(spec, before, layout="torch")
    after = jx.export(loaded, jx.init(loaded, key), state=jx.init_state(loaded))
    assert after.keys() == before.keys()
    for tensor in (each for each in before if not each.startswith("bias_")):  # which are summed
        torch.testing.assert_close(torch.clone(after[tensor]), before[tensor], rtol=0, atol=0)


def test_trained_weights_are_not_rounded_to_the_sources_dtype(key):
    loaded = jx.Pretrained(jx.Dense(4, 4), layers.Linear(4, 4).half().state_dict(), layout="torch")
    params = trained(jx.init(loaded, key))
    np.testing.assert_array_equal(jx.export(loaded, params)["weight"], params["kernel"].T)


@pytest.mark.parametrize("cell", ["LSTM", "GRU"])
def test_flax_computes_the_same(key, users_settings, cell):
    spec = jx.Sequential(getattr(jx, cell)(4, 3, name="layers_0"), jx.Dense(3, 2, name="layers_1"))
    model = nn.Sequential([nn.RNN(getattr(nn, f"{cell}Cell")(3)), nn.Dense(2)])
    tensors = jx.export(spec, params := trained(jx.init(spec, key)), layout="flax")
    theirs = model.apply({"params": unflatten_dict(tensors, ".")}, X)
    np.testing.assert_allclose(theirs, run(spec, params, X), atol=1e-5)


@pytest.mark.slow
def test_transformers_loads_a_trained_gpt2_beside_its_config(key, tmp_path, users_settings):
    from examples.distilgpt2 import REPOSITORY, distilgpt2

    transformers, net, ids = peer("transformers"), distilgpt2(), np.array([[464, 3139, 286]])
    params = jax.tree.map(lambda array: array * 1.01, jx.init(net, key))
    jx.export(net, params, file=tmp_path / "model.safetensors")
    transformers.AutoConfig.from_pretrained(REPOSITORY).save_pretrained(tmp_path)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)(torch.tensor(ids)).logits
    np.testing.assert_allclose(jx.apply(net, params, ids), theirs.detach(), rtol=1e-4, atol=1e-2)


def test_a_tensor_that_is_tied_in_the_source_gets_the_new_values(key):
    table = normals(5, 4)
    source = {
        "tokens.weight": table,
        "head.weight": table.copy(),
        "extra.bias": np.ones(2),
        "note": "text",
    }
    spec = jx.Pretrained(jx.Sequential(jx.Embedding(5, 4, name="tokens")), source, layout="torch")
    tensors = jx.export(spec, params := trained(jx.init(spec, key)))
    assert list(tensors) == ["tokens.weight", "head.weight", "extra.bias"]
    np.testing.assert_array_equal(tensors["head.weight"], params["tokens"]["embedding"])


def test_a_new_head_is_written_in_place_of_the_old_one_or_beside_it(key):
    source = {
        "0.weight": normals(4, 4),
        "0.bias": normals(4),
        "fc.weight": normals(9, 4),
        "fc.bias": normals(9),
    }
    body, head = jx.Dense(4, 4, name="0"), jx.Dense(4, 2, name="fc")
    inside = jx.Pretrained(jx.Sequential(body, head), source, layout="torch", skip="fc/*")
    beside = jx.Sequential(
        jx.Pretrained(jx.Sequential(body), source, layout="torch", ignore="fc.*"), head
    )
    for spec in (inside, jx.Frozen(beside)):
        shapes = {
            name: tensor.shape for name, tensor in jx.export(spec, jx.init(spec, key)).items()
        }
        assert shapes == {"0.weight": (4, 4), "0.bias": (4,), "fc.weight": (2, 4), "fc.bias": (2,)}


def test_sharded_parameters(key):
    mesh, net = jax.sharding.Mesh(jax.devices("cpu")[:2], ("a",)), jx.Dense(4, 4)
    split = jx.init(net, key, sharding=jax.NamedSharding(mesh, jax.P("a")))
    chex.assert_trees_all_equal(
        *(jx.export(net, p, layout="torch") for p in (split, jx.init(net, key)))
    )


def test_a_file_gets_its_folder_and_the_permissions_of_any_other(key, tmp_path):
    net, file = jx.Dense(2, 2), tmp_path / "new/model.safetensors"
    jx.export(net, jx.init(net, key), layout="torch", file=file)
    (other := tmp_path / "other").touch()
    assert file.stat().st_mode == other.stat().st_mode


def test_a_file_can_replace_its_own_source_and_a_failed_export_leaves_it(
    key, tmp_path, monkeypatch
):
    file = tmp_path / "model.safetensors"
    save_file({"weight": normals(4, 4), "bias": normals(4), "step": np.array([7])}, file)
    spec = jx.Pretrained(jx.Dense(4, 4), file, layout="torch")
    jx.export(spec, params := trained(jx.init(spec, key)), file=file)
    chex.assert_trees_all_equal(jx.init(spec, key), params)
    assert load_file(file)["step"] == 7

    def run_out_of_space(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError("no space left")

    before = file.read_bytes()
    monkeypatch.setitem(vars(formats), "save_file", run_out_of_space)
    with pytest.raises(OSError, match="no space"):
        jx.export(spec, trained(params), file=file)
    assert (file.read_bytes(), list(tmp_path.iterdir())) == (before, [file])


@pytest.mark.parametrize(
    ("spec", "options", "message"),
    [
        (jx.Dense(2, 2), {}, "no Pretrained gives a layout for 'kernel', 'bias'; pass layout="),
        (jx.Dense(2, 2), {"layout": "pytorch"}, "layout is 'pytorch'"),
        (jx.Dense(2, 2), {"layout": "torch", "file": "model.pt"}, "ends in .safetensors"),
        (jx.BatchNorm(2), {"layout": "torch"}, "statistics 'mean', 'var'; pass state="),
        (
            jx.Pretrained(jx.Param((2,)), {"": np.ones(2)}, layout="flax", adapt={"*": abs}),
            {},
            "cannot be undone",
        ),
    ],
)
def test_what_cannot_be_exported(key, spec, options, message):
    with pytest.raises(ValueError, match=f"^export: .*{message}"):
        jx.export(spec, jx.init(spec, key), **options)


@given(
    st.lists(
        st.sampled_from(["transpose(2,0,1)", "flip(1)", "reshape(2,-1,3)", "plus(1)"]), max_size=5
    ),
    st.booleans(),
    st.booleans(),
)
def test_steps_run_both_ways(middle, is_cut, is_joined):
    text = ".".join(["same()", *["cut(0,2,4)"] * is_cut, *["join(1)"] * is_joined, *middle])
    parsed, tensors = (
        steps.parse(text),
        np.float32(np.arange(144).reshape(2, 4, 3, 6))[: 1 + is_joined],
    )
    values = steps.forward(parsed, list(tensors), (-1,))
    again = np.zeros_like(tensors)
    steps.backward(parsed, values, list(again))
    kept = slice(2, 4) if is_cut else slice(None)
    np.testing.assert_array_equal(again[:, kept], tensors[:, kept])
    assert (steps.spell(parsed), np.count_nonzero(again) <= values.size) == (text, True)


def test_steps_load_under_jit(key):
    layout = {"kernel": "read(2,3).read(2,3).join(0).transpose(1,0)"}
    source = {"a": jnp.array(normals(2, 3)), "b": jnp.array(normals(2, 3, seed=1))}
    spec = jx.Pretrained(
        jx.Dense(3, 4, use_bias=False), source, layout=layout, rename={"kernel": "b + a"}
    )
    expected = np.concatenate([source["b"], source["a"]]).T
    np.testing.assert_array_equal(jax.jit(jx.init)(spec, key)["kernel"], expected)


@pytest.mark.parametrize(
    "layout", ["turn(1,0)", "cut(0,1)", "transpose(a)", "cut(-1,0,2)", "__import__('os')"]
)
def test_bad_steps(layout):
    with pytest.raises(ValueError, match=r"layout: .*(is no step|wrong count|negative)"):
        jx.Pretrained(jx.Dense(2, 2), {}, layout=layout)
