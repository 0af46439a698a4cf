"""Two published models, against PyTorch. These download about 400 MB once."""

import jax
import numpy as np
import pytest

import jaxnet_init as jx
from examples.distilgpt2 import REPOSITORY, distilgpt2
from examples.resnet18 import resnet18
from tests.support import accuracy_in, normals, peer, run, run_python

torch = peer("torch")


def assert_same_logits(ours, theirs):
    theirs = theirs.detach().numpy()
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4 * np.abs(theirs).max(), strict=True)


def test_resnet18(key):
    from safetensors.torch import load_file

    net, functional = resnet18(jx.Dense(512, 1000, name="fc")), torch.nn.functional
    weights = load_file(net.source.path)

    def conv_norm(x, conv, norm, stride=1):
        kernel = weights[f"{conv}.weight"]
        parts = (weights[f"{norm}.{n}"] for n in ("running_mean", "running_var", "weight", "bias"))
        return functional.batch_norm(
            torch.conv2d(x, kernel, None, stride, kernel.shape[2] // 2), *parts
        )

    images = normals(2, 3, 97, 128)
    x = torch.max_pool2d(conv_norm(torch.tensor(images), "conv1", "bn1", 2).relu(), 3, 2, 1)
    for name in (f"layer{stage}.{index}" for stage in "1234" for index in "01"):
        stride = 2 if f"{name}.downsample.0.weight" in weights else 1
        y = conv_norm(x, f"{name}.conv1", f"{name}.bn1", stride).relu()
        if stride > 1:
            x = conv_norm(x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
        x = (x + conv_norm(y, f"{name}.conv2", f"{name}.bn2")).relu()
    expected = functional.linear(x.mean((2, 3)), weights["fc.weight"], weights["fc.bias"])
    assert_same_logits(jax.jit(run)(net, jx.init(net, key), np.moveaxis(images, 1, -1)), expected)
    assert {name.split(".")[-1] for name in net.unused()} == {"num_batches_tracked"}


@pytest.mark.slow
def test_a_new_head_learns_on_the_frozen_resnet18():
    assert accuracy_in(run_python("-m", "examples.resnet18")) >= 85


@pytest.mark.slow
def test_distilgpt2(key):
    model = peer("transformers").GPT2LMHeadModel.from_pretrained(REPOSITORY).eval()
    net, ids = distilgpt2(), np.random.default_rng(0).integers(50257, size=(2, 12))
    expected = model(torch.tensor(ids)).logits
    assert net.unused() == [f"transformer.h.{index}.attn.bias" for index in range(6)]
    for spec in (net, net.replace(source=model.state_dict())):
        assert_same_logits(jax.jit(jx.apply)(net, jx.init(spec, key), ids), expected)
    prompt = torch.tensor([[29744, 17019, 7686, 389]])  # Deep neural networks are
    written = model.generate(prompt, max_length=20, do_sample=False, pad_token_id=0)[0]
    tokenizer = peer("transformers").AutoTokenizer.from_pretrained(REPOSITORY)
    assert run_python("-m", "examples.distilgpt2").strip() == tokenizer.decode(written)


@pytest.mark.slow
def test_smollm2_as_a_spec_generates_the_tokens_of_transformers():
    peer("transformers")
    assert run_python("-m", "examples.llama").splitlines()[-1].startswith("50 of 50 tokens")
