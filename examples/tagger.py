"""Train a bidirectional LSTM to put the spaces back into English: `python -m examples.tagger`."""

import itertools

import numpy as np

import jaxnet_init as jx
from examples.training import cross_entropy, fit, sentences

LONGEST = 64


def tagger(vocabulary, features, hidden, tags, rate):
    """Id 0 is padding, and the mask that it gives holds for every later layer."""
    return jx.Sequential(
        jx.MaskZero(jx.Embedding(vocabulary, features)),
        jx.Dropout(rate),
        jx.Bidirectional(jx.LSTM(features, hidden)),
        jx.Dropout(rate),
        jx.Dense(2 * hidden, tags),
    )


def encode(texts):
    """Characters without spaces, and tags: 1 where a word ends, else 0, and -1 on padding."""
    ids, tags = np.zeros((len(texts), LONGEST), np.int32), np.full((len(texts), LONGEST), -1)
    for row, text in enumerate(texts):
        pairs = [(ord(a), b == " ") for a, b in itertools.pairwise(text + " ") if a != " "]
        ids[row, : len(pairs)], tags[row, : len(pairs)] = zip(*pairs[:LONGEST], strict=True)
    return ids, tags


def main():
    train, test = sentences()
    (ids, tags), (test_ids, test_tags) = encode(train), encode(test)
    net = tagger(128, features=32, hidden=64, tags=2, rate=0.1)
    random = np.random.default_rng(0)
    rows = (random.integers(len(ids), size=32) for _ in itertools.count())
    batches = ((ids[each], tags[each]) for each in rows)
    params, _ = fit(net, cross_entropy, batches, steps=400, learning_rate=2e-2)
    guesses, real = np.asarray(jx.apply(net, params, test_ids).argmax(-1)), test_tags >= 0
    letters = zip(test_ids[0, real[0]], guesses[0, real[0]], strict=True)
    print("".join(chr(letter) + " " * tag for letter, tag in letters))
    print(f"held-out accuracy: {(guesses == test_tags)[real].mean():.1%}")
    print(f"never guessing a space: {(test_tags == 0)[real].mean():.1%}")


if __name__ == "__main__":
    main()
