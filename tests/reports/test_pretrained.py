"""No fault is found in five published models, on real text and real photographs."""

import jax
import numpy as np
import optax
import pytest
from sklearn.datasets import load_sample_images

import jaxnet_init as jx
from examples import smollm2
from tests.porting import ported
from tests.support import peer

torch, transformers, timm = peer("torch"), peer("transformers"), peer("timm")
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("users_settings")]

SENTENCES = [
    "The river rose during the night, and by morning the old bridge was under water. Nobody in "
    "the village had seen that before, and the school stayed closed for a week.",
    "To make the bread, mix the flour with water and salt, and leave it for an hour. Then fold it "
    "a few times, and bake it in a very hot oven until it is brown.",
]


def tokens(name, steps=32):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    return np.array([tokenizer.encode(sentence)[:steps] for sentence in SENTENCES])


def photographs():
    return np.float32([each[100:324, 200:424] for each in load_sample_images().images]) / 127.5 - 1


def cross_entropy(labels):
    return lambda logits: optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def assert_sound(spec, *args, attentions, **options):
    report = jx.diagnose(spec, jx.init(spec, jax.random.key(0)), *args, **options)
    assert (report.findings, report.notes) == ([], []), report
    assert len(report.to_dict()["attention"]) == attentions


def test_smollm2():
    module = transformers.AutoModelForCausalLM.from_pretrained(smollm2.REPOSITORY)
    ids = tokens(smollm2.REPOSITORY)
    spec, loss = smollm2.port_from(module, ids[:, :-1]), cross_entropy(ids[:, 1:])
    assert_sound(spec, ids[:, :-1], attentions=30, loss=loss, causal=True)


def test_bert():
    name = "google-bert/bert-base-uncased"
    module, args = (
        transformers.AutoModel.from_pretrained(name),
        (tokens(name), np.tri(2, 32, 28, int)),
    )
    spec = jx.port(ported.adopt_linen(ported.Bert(), *args), module, *args, ignore="pooler.*")
    assert_sound(spec, *args, attentions=12)


def test_t5():
    module = transformers.T5ForConditionalGeneration.from_pretrained(name := "google-t5/t5-small")
    ids = tokens(name)
    args = ids, np.pad(ids[:, :11], ((0, 0), (1, 0)))

    def run(module, ids, answer):
        return module(ids, decoder_input_ids=answer)

    spec = jx.port(ported.adopt_linen(ported.T5(), *args), module, *args, run=run)
    assert_sound(spec, *args, attentions=18, loss=cross_entropy(ids[:, :12]))


def test_vit():
    name, images = "google/vit-base-patch16-224", np.moveaxis(photographs(), -1, 1)
    module = transformers.AutoModelForImageClassification.from_pretrained(name)
    assert_sound(jx.port(ported.adopt_vit(images), module, images), images, attentions=12)


def test_resnet18():
    module, images = timm.create_model("resnet18.a1_in1k", pretrained=True), photographs()
    spec = jx.port(ported.adopt_linen(ported.ResNet(), images), module, images)
    assert_sound(spec, images, attentions=0, state=jx.init_state(spec))
