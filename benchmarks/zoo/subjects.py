"""Each family of models as a function, its parameters, its batches and its loss."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import haiku as hk
import jax
import numpy as np
import optax
from sklearn.datasets import load_digits

import jaxnet_init as jx
from benchmarks.zoo import classifiers
from benchmarks.zoo.transformer import HEADS, STEPS, TOKENS, WIDTH, Transformer

BATCHES = 120


class Subject(NamedTuple):
    """`inputs` and `labels` hold all batches. `model` is a spec or a function."""

    model: Callable
    params: object
    inputs: np.ndarray
    labels: np.ndarray
    causal: bool = False

    def call(self, params, x):
        return self.model(params, x) if is_function(self.model) else jx.apply(self.model, params, x)

    def diagnose(self):
        loss = functools.partial(cross_entropy, labels=self.labels[0])
        return jx.diagnose(self.model, self.params, self.inputs[0], loss=loss, causal=self.causal)


def is_function(model):
    return not isinstance(model, jx.Layer | jx.Wrapper)


def cross_entropy(logits, labels):
    labels = labels.reshape(labels.shape + (1,) * (logits.ndim - 1 - labels.ndim))
    labels = jax.numpy.broadcast_to(labels, logits.shape[:-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


@functools.cache
def _digits():
    digits, picked = load_digits(), np.random.default_rng(0).integers(1797, size=(BATCHES, 48))
    pixels = np.float32((digits.data - digits.data.mean()) / digits.data.std())
    return pixels[picked], np.int32(digits.target[picked])


@functools.cache
def _tokens():
    """The label at each step is the token before it, which takes attention to find."""
    ids = np.random.default_rng(0).integers(TOKENS, size=(BATCHES, 12, STEPS), dtype=np.int32)
    return ids, np.concatenate([ids[..., :1], ids[..., :-1]], -1)


@functools.cache
def transformer(style, slip, seed):
    model, data = Transformer(style, slip), _tokens()
    params = jx.linen.init(model, jax.random.key(seed), data[0][0])["params"]
    return Subject(
        lambda p, ids: model.apply({"params": p}, ids), params, *data, "encoder" not in style
    )


@functools.cache
def spec(style, slip, seed):
    def network(width):
        def branch(name, *layers):
            body = jx.Sequential(jx.LayerNorm(width), *layers)
            is_bare = (name, slip) == ("attention", "no shortcut")
            return body.replace(name=name) if is_bare else jx.Residual(body, name=name)

        causal = "encoder" not in style and slip != "no mask"
        block = jx.Sequential(
            branch("attention", jx.MultiHeadAttention(width, HEADS, causal=causal, name="heads")),
            branch(
                "feed",
                jx.Dense(width, 2 * width, name="up"),
                jx.Activation("relu"),
                jx.Dense(2 * width, width, name="down"),
            ),
        )
        tables = jx.Embedding(TOKENS, width), jx.PositionEmbedding(STEPS, width)
        ends = jx.LayerNorm(width), jx.Dense(width, TOKENS, name="head")
        return jx.Sequential(*tables, jx.Repeat(block, 4, name="blocks"), *ends)

    net = jx.MuP(network(WIDTH), network(16)) if "muP" in style else network(WIDTH)
    net = jx.LoRA(net, 4) if "LoRA" in style else net
    net = jx.WithInit(net, jx.presets.gpt2()) if "GPT-2" in style else net
    return Subject(net, jx.init(net, jax.random.key(seed)), *_tokens(), "encoder" not in style)


def _call(model, x):
    return model(x)


@functools.cache
def conv_net(style, slip, seed):
    model = jx.nnx.init(lambda rngs: classifiers.ConvNet(style, slip, rngs), jax.random.key(seed))
    return Subject(_call, model, *_digits())


@functools.cache
def recurrent(style, slip, seed):
    model = hk.without_apply_rng(
        hk.transform(functools.partial(classifiers.recurrent, style, slip))
    )
    rows, labels = _digits()[0].reshape(BATCHES, -1, 8, 8), _digits()[1]
    params = jx.fast_init(model.init, jax.random.key(seed), rows[0])
    return Subject(model.apply, params, rows, labels, causal=True)


@functools.cache
def mlp(style, slip, seed):
    return Subject(_call, classifiers.MLP(style, slip, jax.random.key(seed)), *_digits())
