"""Healthy networks, and networks with one planted fault, all for the inputs that they name.

A faulty one is built from a `Plan`, so that a remedy can be applied to it as a user would.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.datasets import load_digits

import jaxnet_init as jx
from examples.gpt import gpt
from examples.resnet import resnet
from examples.tagger import tagger
from jaxnet_init import presets
from jaxnet_init.initializers import constant, he_normal, normal, orthogonal, zeros

PIXELS = load_digits().data[:64].astype(np.float32)
DIGITS = (PIXELS - PIXELS.mean()) / PIXELS.std()
IMAGES, ROWS = DIGITS.reshape(64, 8, 8, 1), DIGITS.reshape(64, 8, 8)
IDS = np.random.default_rng(0).integers(1, 50, (16, 8))
DENSE, HEAD, RELU = jx.Dense(64, 64), jx.Dense(64, 10, name="head"), jx.Activation("relu")
SILENT = jx.Dense(64, 64, kernel_init=zeros)


def chain(*layers, times=1):
    return jx.Repeat(jx.Sequential(*layers), times) if times > 1 else jx.Sequential(*layers)


def deep(activation, depth, *more):
    return chain(chain(DENSE, *more, jx.Activation(activation), times=depth), HEAD)


def residual(depth, *body):
    return chain(DENSE, jx.Repeat(jx.Residual(chain(*body)), depth), HEAD)


HEALTHY = {
    "He": (jx.WithInit(deep("relu", 50), presets.he()), DIGITS),
    "PyTorch's defaults, shallow": (jx.WithInit(deep("relu", 3), presets.torch()), DIGITS),
    "SELU with dropout": (deep("selu", 64, jx.AlphaDropout(0.05)), DIGITS),
    "critical": (jx.WithInit(deep("tanh", 1000), presets.critical("tanh")), DIGITS),
    "fixup": (jx.WithInit(residual(100, DENSE, RELU, DENSE), presets.fixup()), DIGITS),
    "zero branches": (residual(20, jx.LayerNorm(64), DENSE, RELU, SILENT, jx.Dropout(0.1)), DIGITS),
    "frozen": (chain(jx.Frozen(chain(DENSE, RELU, DENSE, RELU)), HEAD), DIGITS),
    "all frozen": (jx.Frozen(deep("tanh", 2)), DIGITS),
    "adapter": (
        chain(jx.Parallel(jx.Frozen(DENSE), chain(DENSE, SILENT), merge="add"), HEAD),
        DIGITS,
    ),
    "a prior in a zero head": (
        chain(
            DENSE,
            RELU,
            jx.Dense(64, 1, kernel_init=zeros, bias_init=constant(-4.6)),
            jx.Activation("sigmoid"),
        ),
        DIGITS,
    ),
    "raw pixels, softmax": (chain(DENSE, RELU, HEAD, jx.Activation("softmax")), PIXELS),
    "batch norm": (deep("relu", 12, jx.BatchNorm(64)), DIGITS),
    "one example": (jx.WithInit(deep("relu", 5), presets.he()), DIGITS[:1]),
    "ResNet": (resnet((2, 1), 8, classes=10), np.repeat(IMAGES, 3, -1).repeat(2, 1).repeat(2, 2)),
    "GPT": (jx.WithInit(gpt(50, 8, 32, 2, 12, 0.1), presets.gpt2()), IDS),
    "tagger": (tagger(50, 8, 16, 5, 0.1), IDS * (np.arange(8) < 6)),
}


@dataclasses.dataclass(frozen=True)
class Plan:
    """`depth` blocks, then a layer called "odd" if there is one, three more blocks and a head."""

    odd: object = None
    depth: int = 3
    activation: str = "relu"
    rules: object = dataclasses.field(default_factory=presets.he)
    norm: bool = False
    is_residual: bool = False
    x: object = dataclasses.field(default_factory=lambda: DIGITS)

    def net(self):
        inside = (DENSE, *[jx.BatchNorm(64)] * self.norm, jx.Activation(self.activation))
        block = jx.Residual(chain(*inside, DENSE)) if self.is_residual else chain(*inside)
        rest = [] if self.odd is None else [self.odd, jx.Activation(self.activation, name="next")]
        layers = jx.Repeat(block, self.depth, name="stack"), *rest, jx.Repeat(block, 3), HEAD
        return jx.WithInit(chain(*layers), self.rules)


def odd(**inits):
    return jx.Dense(64, 64, name="odd", **inits)


def function(f):
    return jx.Activation(f, name="odd")


def stalls(x):
    return x + 0 * jnp.sqrt(jnp.abs(x))


# The plan, then the kind of fault and the start of its path.
FAULTY = {
    "a tiny kernel": (Plan(odd(kernel_init=normal(1e-6))), "vanishing", "odd"),
    "a huge kernel": (Plan(odd(kernel_init=normal(1e3))), "exploding", "odd"),
    "a kernel that shows later": (
        Plan(odd(kernel_init=normal(8e-4)), rules=presets.flax()),
        "vanishing",
        "odd",
    ),
    "a zero kernel": (Plan(odd(kernel_init=zeros)), "dead", "odd"),
    "a negative bias": (Plan(odd(bias_init=constant(-9))), "dead", "next"),
    "saturation": (
        Plan(odd(kernel_init=normal(40)), activation="tanh", rules=presets.flax()),
        "dead",
        "next",
    ),
    "a drowning bias": (
        Plan(odd(kernel_init=normal(1e-5), bias_init=normal(1))),
        "collapsed",
        "odd",
    ),
    "a zero scale": (Plan(jx.LayerNorm(64, scale_init=zeros, name="odd")), "dead", "odd"),
    "a NaN in a kernel": (Plan(odd(kernel_init=constant(np.nan))), "non_finite", "odd"),
    "a logarithm": (Plan(function(jnp.log)), "non_finite", "odd"),
    "an infinite slope": (Plan(function(stalls)), "non_finite", "odd"),
    "a stopped gradient": (Plan(function(jax.lax.stop_gradient)), "vanishing", "odd"),
    "full dropout": (Plan(jx.Dropout(1.0, name="odd")), "dead", "odd"),
    "a dead branch": (
        Plan(jx.Residual(chain(SILENT, RELU, DENSE), name="odd")),
        "dead",
        "odd/body/dense_0",
    ),
    "a huge branch": (
        Plan(
            jx.Residual(chain(jx.Dense(64, 64, kernel_init=normal(500)), RELU, DENSE), name="odd")
        ),
        "exploding",
        "odd/body/dense_0",
    ),
    "a recurrence that grows": (
        Plan(
            jx.RNN(64, 64, activation="relu", recurrent_kernel_init=orthogonal(9), name="odd"),
            x=DIGITS.reshape(8, 8, 64),
        ),
        "exploding",
        "odd",
    ),
    "unscaled input": (Plan(x=1e4 * DIGITS), "exploding", "stack/dense_0"),
    "a NaN in the input": (
        Plan(x=np.where(PIXELS == 16, np.nan, DIGITS)),
        "non_finite",
        "stack/dense_0",
    ),
    "LeCun under ReLU": (Plan(depth=40, rules=presets.flax()), "vanishing", "stack"),
    "unit normals": (Plan(depth=10, rules={"*/kernel": normal(1)}), "exploding", "stack"),
    "PyTorch's defaults, deep": (Plan(depth=20, rules=presets.torch()), "collapsed", "stack"),
    "sigmoids": (Plan(depth=10, activation="sigmoid", rules=presets.keras()), "collapsed", "stack"),
    "chaos": (
        Plan(depth=80, activation="tanh", rules={"*/kernel": normal(0.4)}),
        "exploding",
        "stack",
    ),
    "a thousand tanh": (
        Plan(depth=1000, activation="tanh", rules=presets.flax()),
        "vanishing",
        "stack",
    ),
    "GELU": (Plan(depth=25, activation="gelu", rules=presets.flax()), "vanishing", "stack"),
    "residual growth": (
        Plan(depth=40, is_residual=True, rules={"*/kernel": he_normal()}),
        "exploding",
        "stack",
    ),
    "batch norm without skips": (Plan(depth=60, norm=True), "exploding", "stack"),
}
