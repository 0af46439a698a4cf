"""Adapters go to PEFT and come from it, with the same outputs."""

import copy
import dataclasses
import functools
import json

import jax
import numpy as np
import pytest

import jaxnet_init as jx
from jaxnet_init.weights.peft_config import UNSUPPORTED
from tests.derived.test_lora import moved
from tests.porting.ported import adopt_linen, adopt_nnx, assert_same
from tests.porting.test_port import (
    IDS,
    LLAMA,
    SIZES,
    Decoder,
    Neighbours,
    Scanned,
    causal_lm,
    small_llama,
)
from tests.support import normals, peer, run_python

torch, peft = peer("torch"), peer("peft")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("users_settings"),
    pytest.mark.filterwarnings("ignore:(fan_in_fan_out|PiSSA changes):UserWarning"),
]


@functools.cache
def pair(name):
    """A ported model, the module, its input, and the same kernels on both sides."""
    torch.manual_seed(0)
    if name == "convolution":
        module, x = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3)), normals(2, 5, 5, 3)
        spec = jx.Pretrained(
            jx.Sequential(jx.Conv(3, 4, (3, 3), padding=0, name="0")),
            module.state_dict(),
            layout="torch",
        )
        return spec, module, x, "*/kernel", ["0"]
    model, module, where, targets = {
        "heads and rotary pairs": lambda: (
            adopt_nnx(functools.partial(small_llama, block=Neighbours), IDS),
            causal_lm("llama", **LLAMA),
            ("*/queries/*", "*/mix/*"),
            ["q_proj", "o_proj"],
        ),
        "fused here, and scanned": lambda: (
            adopt_linen(Scanned(1), IDS),
            causal_lm("llama", **LLAMA),
            "*/ScanFused_0/Dense_1/*",
            ["up_proj", "gate_proj"],
        ),
        "fused there": lambda: (
            adopt_linen(Decoder(False), IDS),
            causal_lm("gpt2", **SIZES, n_positions=16, bos_token_id=0, eos_token_id=0),
            ("*/query/*", "*/key/*", "*/value/*"),
            ["c_attn"],
        ),
    }[name]()
    return jx.port(model, module, IDS), module.eval(), IDS, where, targets


def theirs(module, x):
    if x.ndim == 4:
        return module(torch.tensor(x).movedim(-1, 1)).movedim(1, -1)
    return module(torch.tensor(x)).logits


NAMES = ["convolution", "heads and rotary pairs", "fused here, and scanned", "fused there"]
CASES = [
    *((name, dora, "zero") for name in NAMES for dora in (False, True)),
    (NAMES[1], False, "pissa"),
]


@pytest.mark.parametrize(("name", "dora", "init"), CASES)
def test_an_adapter_from_here_loads_in_peft_and_here_again(key, tmp_path, name, dora, init):
    base, module, x, where, _ = pair(name)
    spec = jx.LoRA(base, 2, alpha=3, where=where, dora=dora, init=init)
    params = moved(spec, jx.init(spec, key))
    jx.export(spec, params, layout="peft", file=tmp_path / "adapter_model.safetensors")
    expected = theirs(peft.PeftModel.from_pretrained(copy.deepcopy(module), tmp_path), x)
    assert_same(jax.jit(jx.apply)(spec, params, x), expected)
    again = jx.Pretrained(spec, tmp_path, layout="peft")
    assert_same(jx.apply(again, jx.init(again, key), x), expected)
    merged = copy.deepcopy(module)
    merged.load_state_dict(jx.export(spec, params))
    assert_same(theirs(merged, x).detach(), expected)


def save_trained(module, folder, **config):
    adapted = peft.get_peft_model(copy.deepcopy(module), peft.LoraConfig(r=2, **config)).eval()
    for tensor in adapted.parameters():
        tensor.data += torch.randn_like(tensor) / 8 * tensor.requires_grad
    adapted.save_pretrained(folder)
    return adapted


@pytest.mark.parametrize(("name", "dora", "init"), CASES)
def test_an_adapter_from_peft_loads_here_with_its_own_scale(key, tmp_path, name, dora, init):
    base, module, x, where, targets = pair(name)
    config = {"target_modules": targets, "lora_alpha": 5, "use_dora": dora, "use_rslora": not dora}
    adapted = save_trained(module, tmp_path, init_lora_weights=init == "zero" or init, **config)
    spec = jx.Pretrained(
        jx.LoRA(base, 2, where=where, dora=dora, init=init), tmp_path, layout="peft"
    )
    assert_same(jx.apply(spec, jx.init(spec, key), x), theirs(adapted, x))


@pytest.mark.parametrize(
    ("options", "config", "message"),
    [
        ({"rank": 3}, {}, "has rank 3, but .*q_proj' has 2; give LoRA that rank"),
        (
            {"where": "*/keys/*"},
            {},
            r"(?s)k_proj.lora_A.weight', which is missing.*nothing takes .*q_proj",
        ),
        ({"dora": True}, {}, "lora_magnitude_vector', which is missing"),
        ({}, {"init_lora_weights": "pissa"}, "give LoRA init='pissa'"),
        ({}, {"init_lora_weights": "olora"}, "changed the base model"),
        ({}, {"lora_bias": True}, "sets lora_bias"),
        ({}, {"kasa_config": {"beta": 1e-4}}, "sets kasa_config"),
        ({}, {"use_dora": True}, "give LoRA dora=True"),
        ({}, {"lora_alpha": 1e200}, "gets NaN or infinity"),
        ({}, {"lora_alpha": "8"}, 'a positive "lora_alpha"'),
        ({}, {"alpha_pattern": {"(a+)+$": 4}}, "list the modules by name"),
    ],
)
def test_an_adapter_that_does_not_fit(key, tmp_path, options, config, message):
    base, module, *_ = pair(NAMES[1])
    save_trained(module, tmp_path, target_modules=["q_proj"])
    file = tmp_path / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | config))
    spec = jx.LoRA(base, **{"rank": 2, "where": "*/queries/*"} | options)
    with pytest.raises(ValueError, match=message):
        jx.init(jx.Pretrained(spec, tmp_path, layout="peft"), key)


@pytest.mark.parametrize(
    "config",
    [
        {"alpha_pattern": {r"layers\.\d\.self_attn.q_proj": 7, "^model.layers.[12].*": 3}},
        {"alpha_pattern": {"layers...self_attn.o_proj": 7, "k_proj|q_proj": 3}},
        {"init_lora_weights": "mica"},
        {"init_lora_weights": "nora"},
        {"init_lora_weights": "orthogonal", "lora_dropout": 0.5},
    ],
)
def test_settings_mean_what_they_do_in_peft(key, tmp_path, config):
    base, module, x, where, targets = pair(NAMES[1])
    save_trained(module, tmp_path, target_modules=targets, **config)
    spec = jx.Pretrained(jx.LoRA(base, 2, where=where), tmp_path, layout="peft")
    expected = theirs(peft.PeftModel.from_pretrained(copy.deepcopy(module), tmp_path), x)
    assert_same(jx.apply(spec, jx.init(spec, key), x), expected)


@pytest.mark.parametrize(
    ("options", "config", "message"),
    [
        ({"where": "*/query/*"}, {}, "only a part of .*c_attn', whose other parts are adapted"),
        ({"where": "*/query/*", "dora": True}, {"use_dora": True}, "no such adapter"),
        ({"init": "pissa"}, {"init_lora_weights": "pissa"}, "no such adapter"),
        ({}, {"modules_to_save": ["ln_f"]}, r"also holds .*ln_f\.bias.*merge it in PEFT"),
        ({}, {"bias": "lora_only"}, r"also holds .*base_layer\.bias"),
        ({}, {"target_modules": ["c_attn", "wpe"]}, "also holds .*lora_embedding_A"),
    ],
)
def test_no_part_of_an_adapter_is_dropped(key, tmp_path, options, config, message):
    base, module, _, where, targets = pair("fused there")
    save_trained(module, tmp_path, **{"target_modules": targets} | config)
    spec = jx.LoRA(base, 2, **{"where": where} | options)
    with pytest.raises(ValueError, match=message):
        jx.init(jx.Pretrained(spec, tmp_path, layout="peft"), key)


def test_a_part_of_a_fused_module_goes_there_and_back(key, tmp_path):
    spec = jx.LoRA(pair("fused there")[0], 2, where="*/query/*")
    params = moved(spec, jx.init(spec, key))
    jx.export(spec, params, layout="peft", file=tmp_path / "adapter_model.safetensors")
    again = jx.init(jx.Pretrained(spec, tmp_path, layout="peft"), key)
    jax.tree.map(np.testing.assert_array_equal, again, params)


def test_pissa_on_a_convolution_is_not_written_for_peft(key, tmp_path):
    base, module, _, where, targets = pair("convolution")
    with pytest.raises(ValueError, match="pissa"):
        save_trained(module, tmp_path, target_modules=targets, init_lora_weights="pissa")
    spec = jx.LoRA(base, 2, where=where, init="pissa")
    with pytest.raises(ValueError, match="no PiSSA for a convolution"):
        jx.export(spec, jx.init(spec, key), layout="peft")


def test_a_live_state_dict_of_pefts_loads(key, tmp_path):
    base, module, x, where, targets = pair("convolution")
    adapted = save_trained(module, tmp_path, target_modules=targets, lora_alpha=2, use_dora=True)
    tensors = {name: each for name, each in adapted.state_dict().items() if "lora_" in name}
    spec = jx.Pretrained(jx.LoRA(base, 2, where=where, dora=True), tensors, layout="peft")
    assert_same(jx.apply(spec, jx.init(spec, key), x), theirs(adapted, x))


def test_each_of_pefts_variants_is_known():
    fields = dataclasses.fields(peft.LoraConfig)
    variants = {field.name for field in fields if field.metadata.get("is_lora_variant")}
    only_train_otherwise = {"monteclora_config", "velora_config"}
    assert variants - set(UNSUPPORTED) == {"use_dora", *only_train_otherwise}


def test_the_adapters_of_any_spec_are_saved_alone(key):
    spec = jx.LoRA(jx.Sequential(jx.Repeat(jx.Dense(6, 6), 2, name="h"), jx.BatchNorm(6)), 2)
    tensors = jx.export(spec, params := moved(spec, jx.init(spec, key)), layout="peft")
    assert list(tensors)[:2] == [f"base_model.model.h.0.lora_{side}.weight" for side in "AB"]
    loaded = jx.init(jx.Pretrained(spec, tensors, layout="peft"), key)
    jax.tree.map(np.testing.assert_array_equal, loaded, params)


def test_the_example_tunes_smollm2():
    before, after = map(
        float, run_python("-m", "examples.smollm2_lora").splitlines()[-1].split()[-3::2]
    )
    assert after < before - 1
