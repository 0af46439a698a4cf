"""Load DistilGPT2 and continue a sentence: `python -m examples.distilgpt2`."""

import json
from pathlib import Path

import jax
import numpy as np
from huggingface_hub import hf_hub_download

import jaxnet_init as jx

REPOSITORY = "distilbert/distilgpt2"


def distilgpt2(vocabulary=50257, features=768):
    """The pretrained network, named as in its file."""

    def norm(name):
        return jx.LayerNorm(features, epsilon=1e-5, name=name)

    attention = jx.MultiHeadAttention(features, 12, causal=True, name="attn")
    mlp = jx.Sequential(
        jx.Dense(features, 4 * features, name="c_fc"),
        jx.Activation("gelu"),
        jx.Dense(4 * features, features, name="c_proj"),
        name="mlp",
    )
    block = jx.Sequential(
        jx.Residual(jx.Sequential(norm("ln_1"), attention)),
        jx.Residual(jx.Sequential(norm("ln_2"), mlp)),
    )
    head = jx.Dense(features, vocabulary, use_bias=False, name="lm_head")
    net = jx.Sequential(
        jx.Embedding(vocabulary, features, name="wte"),
        jx.PositionEmbedding(1024, features, name="wpe"),
        jx.Repeat(block, 6, name="h"),
        norm("ln_f"),
        jx.Tied(head, "kernel", to="wte/embedding", transpose=True),
    )
    weights = hf_hub_download(REPOSITORY, "model.safetensors")
    # The file has no levels for the residual connections.
    rename = {"": "transformer", "h/residual_?": "*", "*/body": "*", "lm_head": "lm_head"}
    return jx.Pretrained(net, weights, layout="gpt2", rename=rename)


def main(length=20):
    net = distilgpt2()
    params, forward = jx.init(net, jax.random.key(0)), jax.jit(jx.apply)
    # Each of these words is one token, in which "Ġ" stands for the space before it.
    ids = json.loads(Path(hf_hub_download(REPOSITORY, "vocab.json")).read_bytes())
    tokens, words = sorted(ids, key=ids.get), ["Deep", "Ġneural", "Ġnetworks", "Ġare"]
    while len(words) < length:
        padded = np.pad([[ids[word] for word in words]], ((0, 0), (length - len(words), 0)))
        mask = np.arange(length)[None] >= length - len(words)
        words.append(tokens[forward(net, params, padded, mask=mask)[0, -1].argmax()])
    print("".join(words).replace("Ġ", " "))


if __name__ == "__main__":
    main()
