"""Five published models, each into another library's model. These download 1.3 GB once."""

import numpy as np
import pytest

import jaxnet_init as jx
from examples import smollm2
from tests.porting import ported
from tests.porting.ported import assert_same, ids, output_of
from tests.support import normals, peer

torch, transformers, timm = peer("torch"), peer("transformers"), peer("timm")
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("users_settings")]


def test_smollm2_in_nnx_and_back_out(key, tmp_path):
    module = transformers.AutoModelForCausalLM.from_pretrained(smollm2.REPOSITORY)
    spec, other = smollm2.port_from(module, ids(1, 12, below=40000)), ids(2, 7, below=40000, seed=1)
    jx.export(spec, jx.init(spec, key), file=tmp_path / "model.safetensors")
    module.config.save_pretrained(tmp_path)
    again = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).state_dict()
    assert all(torch.equal(again[name], tensor) for name, tensor in module.state_dict().items())
    assert_same(output_of(spec, other), module.float()(torch.tensor(other)).logits)


def test_bert_in_linen_and_then_from_its_file():
    from huggingface_hub import hf_hub_download

    name, args = "google-bert/bert-base-uncased", (ids(2, 9, below=30000), np.tri(2, 9, 6, int))
    module = transformers.AutoModel.from_pretrained(name)
    spec = jx.port(ported.adopt_linen(ported.Bert(), *args), module, *args, ignore="pooler.*")
    file, rename = hf_hub_download(name, "model.safetensors"), {"": "bert", **dict(spec.rename)}
    from_file = jx.Pretrained(spec.layer, file, layout=spec.layout, rename=rename)
    assert_same(output_of(from_file, *args), module(*map(torch.tensor, args))[0])


def test_vit_in_equinox():
    module = transformers.AutoModelForImageClassification.from_pretrained(
        "google/vit-base-patch16-224"
    )
    image = normals(1, 3, 224, 224)
    spec = jx.port(ported.adopt_vit(image), module, image)
    assert_same(output_of(spec, -image), module(torch.tensor(-image)).logits)


def test_resnet18_with_its_statistics():
    module, images = timm.create_model("resnet18.a1_in1k", pretrained=True), normals(2, 64, 64, 3)
    spec = jx.port(ported.adopt_linen(ported.ResNet(), images), module, images)
    assert module.training
    assert_same(output_of(spec, -images), module.eval()(torch.tensor(-images).movedim(-1, 1)))


def test_whisper_with_two_inputs():
    module = transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    args = 0.5 * normals(1, 3000, 80), ids(1, 6, below=50000)
    spec = jx.port(ported.adopt_nnx(ported.Whisper, *args), module, *args, run=ported.call_whisper)
    assert_same(
        output_of(spec, *args), ported.call_whisper(module, *map(torch.tensor, args)).logits
    )
