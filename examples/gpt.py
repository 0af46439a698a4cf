"""Train a small GPT to predict the next character of English: `python -m examples.gpt`."""

import itertools

import numpy as np

import jaxnet_init as jx
from examples.training import cross_entropy, fit, sentences

CONTEXT = 32


def gpt(vocabulary, context, features, heads, depth, rate):
    def branch(name, *layers):
        body = jx.Sequential(jx.LayerNorm(features), *layers, jx.Dropout(rate))
        return jx.Residual(body, name=name)

    block = jx.Sequential(
        branch("attention", jx.MultiHeadAttention(features, heads, causal=True)),
        branch(
            "mlp",
            jx.Dense(features, 4 * features),
            jx.Activation("gelu"),
            jx.Dense(4 * features, features),
        ),
    )
    head = jx.Dense(features, vocabulary, use_bias=False)
    return jx.Sequential(
        jx.Embedding(vocabulary, features, name="tokens"),
        jx.PositionEmbedding(context, features, name="positions"),
        jx.Dropout(rate),
        jx.Repeat(block, depth, name="blocks"),
        jx.LayerNorm(features),
        jx.Tied(head, "kernel", to="tokens/embedding", transpose=True),
    )


def windows(texts):
    ids = np.frombuffer(" ".join(texts).encode(), np.uint8).astype(np.int32)
    return np.lib.stride_tricks.sliding_window_view(ids, CONTEXT + 1)


def main():
    train, test = map(windows, sentences())
    net = gpt(128, CONTEXT, features=64, heads=4, depth=2, rate=0.05)
    random = np.random.default_rng(0)
    picked = (train[random.integers(len(train), size=32)] for _ in itertools.count())
    batches = ((ids[:, :-1], ids[:, 1:]) for ids in picked)
    params, _ = fit(net, cross_entropy, batches, steps=600, learning_rate=1e-2)
    ids = test[::CONTEXT]
    correct = jx.apply(net, params, ids[:, :-1]).argmax(-1) == ids[:, 1:]
    print(f"held-out accuracy: {correct.mean():.1%}")
    print(f"always guessing a space: {(ids[:, 1:] == ord(' ')).mean():.1%}")


if __name__ == "__main__":
    main()
