"""Sound models, and models with one planted fault. Even places in each list are for tuning."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from benchmarks.zoo.subjects import conv_net, mlp, recurrent, spec, transformer
from jaxnet_init.graph.forms import arrays_in
from jaxnet_init.graph.traced import with_arrays


class Case(NamedTuple):
    """A model, with a `slip` in its code or with `edits` to its parameters.

    Attributes:
        kinds, place: what a right finding has, as `kind` and as the start of `path`.
        harm: how the fault is shown to hurt. See `harms.py`.
        advice: for a slip, words that a remedy which undoes it has.
    """

    family: Callable
    style: str = ""
    slip: str = ""
    edits: Mapping[str, Callable] = frozendict()
    kinds: str = ""
    place: str = ""
    harm: str = "slower"
    advice: str = ""

    @property
    def name(self):
        changes = (f"{path} {edit.__name__}" for path, edit in self.edits.items())
        return ", ".join(filter(None, (self.family.__name__, self.style, self.slip, *changes)))

    def subject(self, seed=0):
        subject = self.family(self.style, self.slip, seed)
        arrays = {path: np.array(array) for path, array in arrays_in(subject.params).items()}
        stored = {path.removesuffix("/value"): path for path in arrays}
        for path, edit in self.edits.items():
            arrays[stored[path]] = np.float32(edit(arrays[stored[path]], arrays))
        return subject._replace(params=with_arrays(subject.params, arrays))

    def twin(self):
        """The same model without its fault."""
        return Case(self.family, self.style)


def _named(name, edit):
    edit.__name__ = name
    return edit


def times(factor, at=...):
    def edit(array, _):
        array[at] *= factor
        return array

    return _named(f"times {factor:g}", edit)


def plus(number, at=...):
    def edit(array, _):
        array[at] += number
        return array

    return _named(f"plus {number:g}", edit)


def constant(number):
    return _named(f"all {number:g}", lambda array, _: np.full_like(array, number))


def copy_of(path):
    return _named(f"equal to {path}", lambda _, arrays: arrays[path])


def edited(family, style, edits, kinds, place=None, harm="slower"):
    return Case(
        family, style, "", edits, kinds, place or next(iter(edits)).rpartition("/")[0], harm
    )


def slipped(family, style, slip, kinds, place, harm, advice):
    return Case(family, style, slip, frozendict(), kinds, place, harm, advice)


ATTENTION, FEED, ZERO = "block_1/attention", "block_1/feed", times(0)
SIZE = "dead vanishing collapsed"

FAULTY = [
    slipped(
        transformer,
        "",
        "no scale in every block",
        "saturated",
        "block_0/attention",
        "slower",
        "Divide the logits by 5.66",
    ),
    slipped(
        transformer,
        "jax.nn",
        "no scale in every block",
        "saturated",
        "block_0/attention",
        "slower",
        "Divide the logits by 5.66",
    ),
    slipped(
        transformer,
        "jax.nn",
        "an inverted scale",
        "saturated",
        ATTENTION,
        "slower",
        "Divide the logits by 32",
    ),
    slipped(
        transformer,
        "",
        "an inverted scale",
        "saturated",
        ATTENTION,
        "slower",
        "Divide the logits by 32",
    ),
    edited(transformer, "flax", {f"{ATTENTION}/heads/query/kernel": times(30)}, "saturated"),
    edited(transformer, "flax", {"block_0/attention/heads/key/kernel": times(20)}, "saturated"),
    edited(transformer, "", {"head/kernel": times(8)}, "overconfident"),
    edited(transformer, "post-norm", {"head/kernel": times(20)}, "overconfident"),
    slipped(
        transformer,
        "",
        "a temperature",
        "overconfident",
        "head",
        "slower",
        "Remove the factor on the logits",
    ),
    slipped(
        transformer, "", "a tied head", "overconfident", "tokens", "slower", "Divide the logits"
    ),
    edited(transformer, "", {f"{FEED}/down/kernel": times(300)}, "swamping"),
    edited(transformer, "flax", {"block_0/feed/down/kernel": times(300)}, "swamping"),
    edited(transformer, "", {f"{FEED}/up/kernel": times(1000)}, "swamping"),
    edited(transformer, "post-norm", {f"{FEED}/up/kernel": times(200)}, "swamping"),
    edited(transformer, "", {f"{FEED}/down/bias": plus(200, slice(32))}, "swamping"),
    slipped(
        transformer,
        "",
        "a factor on a branch",
        "swamping",
        "block_0/feed",
        "slower",
        "divide the branch",
    ),
    edited(transformer, "scanned", {"blocks/feed/down/kernel": times(300, 1)}, "swamping"),
    edited(transformer, "scanned", {"blocks/attention/q/kernel": times(40, 0)}, "saturated"),
    slipped(
        transformer,
        "encoder, 1 / d",
        "no shortcut in every block",
        "rank_collapse",
        "block_",
        "alike",
        "Add each attention's input",
    ),
    slipped(
        spec,
        "encoder",
        "no shortcut",
        "rank_collapse",
        "blocks/attention",
        "slower",
        "Add each attention's input",
    ),
    edited(
        transformer, "experts", {f"{FEED}/router/bias": plus(8, 2)}, "router_collapse", harm="idle"
    ),
    edited(transformer, "experts", {f"{FEED}/router/kernel": ZERO}, "router_collapse", harm="idle"),
    edited(transformer, "lora", {f"{FEED}/lora_a/kernel": ZERO}, "dead", harm="stuck"),
    edited(spec, "LoRA", {"head/kernel_lora_a": ZERO}, "dead", harm="stuck"),
    edited(
        transformer,
        "",
        {f"{ATTENTION}/q/kernel": ZERO, f"{ATTENTION}/k/kernel": ZERO},
        "dead",
        harm="stuck",
    ),
    edited(transformer, "zero branches", {f"{FEED}/up/kernel": ZERO}, "dead", harm="stuck"),
    slipped(transformer, "", "a branch that is dropped", "unused", FEED, "stuck", "Use it"),
    edited(transformer, "", {f"{FEED}/up/bias": plus(-12)}, "dead", harm="stuck"),
    slipped(transformer, "", "no mask", "leak", ATTENTION, "future", "causal mask"),
    slipped(transformer, "flax", "a mask one too wide", "leak", ATTENTION, "future", "causal mask"),
    slipped(
        transformer, "", "heads merged with the batch", "leak", ATTENTION, "batch", "first axis"
    ),
    slipped(
        transformer, "", "a norm over the batch", "leak", f"{FEED}_norm", "batch", "first axis"
    ),
    slipped(spec, "", "no mask", "leak", "blocks/attention", "future", "causal"),
    slipped(transformer, "", "a softmax over queries", "leak", ATTENTION, "future", "keys"),
    slipped(
        transformer, "", "a mask one too narrow", "non_finite", ATTENTION, "nan", "nothing to see"
    ),
    slipped(
        transformer, "", "a square in float16", "non_finite", f"{FEED}/up", "nan", "in float32"
    ),
    slipped(transformer, "", "a length of zero", "non_finite", "norm_0", "nan", "above 0"),
    edited(
        spec,
        "",
        {"blocks/attention/body/heads/query/kernel": times(40, 0)},
        "saturated",
        "blocks/attention/body/heads",
    ),
    edited(spec, "", {"blocks/feed/body/down/kernel": times(400, 2)}, "swamping"),
    edited(conv_net, "", {"convs/1/kernel": times(1e-5)}, SIZE),
    edited(conv_net, "", {"convs/2/kernel": times(1e4)}, "exploding"),
    edited(conv_net, "", {"convs/1/bias": plus(-20)}, "dead"),
    edited(conv_net, "", {"convs/0/kernel": constant(0.05)}, "copies"),
    edited(conv_net, "batch norm", {"norms/1/scale": ZERO}, "dead"),
    edited(conv_net, "batch norm", {"head/kernel": times(30)}, "overconfident"),
    edited(conv_net, "residual", {"convs/1/kernel": times(100)}, "swamping"),
    slipped(
        conv_net, "batch norm", "a softmax over the batch", "leak", "norms/1", "batch", "first axis"
    ),
    slipped(conv_net, "", "a mean over the batch", "leak", "convs/1", "batch", "first axis"),
    slipped(conv_net, "", "a wrong index", "unused", "convs/2", "stuck", "Use it"),
    slipped(conv_net, "", "a variance in float16", "non_finite", "norm_0", "slower", "in float32"),
    slipped(conv_net, "", "a root of zero", "non_finite", "convs/1", "nan", "above 0"),
    edited(recurrent, "ReLU", {"core/linear_1/w": times(8)}, "exploding", "core"),
    edited(recurrent, "", {"middle/w": times(1e-5)}, SIZE),
    edited(recurrent, "LSTM", {"front/w": ZERO, "middle/w": ZERO}, "dead"),
    edited(recurrent, "", {"front/b": plus(8)}, "dead collapsed"),
    edited(recurrent, "LSTM", {"head/w": times(300)}, "overconfident"),
    edited(recurrent, "", {"middle/w": plus(np.nan, (0, 0))}, "non_finite", harm="nan"),
    slipped(recurrent, "", "centred padding", "leak", "front", "future", "pad on the left"),
    slipped(recurrent, "", "a reversed loop", "leak", "core", "future", "later steps"),
    slipped(recurrent, "LSTM", "a mean over the steps", "leak", "core", "future", "later steps"),
    slipped(recurrent, "", "a reshape for a transpose", "leak", "middle", "batch", "first axis"),
    slipped(recurrent, "", "a logarithm", "non_finite", "middle", "nan", "above 0"),
    edited(mlp, "relu", {"layers/1/weight": times(1e-5)}, SIZE),
    edited(mlp, "gelu", {"layers/2/weight": times(1e4)}, "exploding"),
    edited(mlp, "relu", {"layers/2/bias": plus(-15)}, "dead"),
    edited(mlp, "tanh", {"layers/1/weight": times(200)}, "dead"),
    edited(mlp, "tanh", {"layers/0/weight": constant(0.1)}, "copies"),
    edited(
        mlp,
        "relu two towers",
        {"beside/weight": copy_of("layers/1/weight")},
        "copies",
        harm="twins",
    ),
    edited(mlp, "relu deep", {f"layers/{i}/weight": times(0.5) for i in range(20)}, SIZE, "layers"),
    edited(
        mlp, "relu deep", {f"layers/{i}/weight": times(2) for i in range(20)}, "exploding", "layers"
    ),
    slipped(mlp, "relu", "a softmax over one class", "one_class", "head", "slower", "sigmoid"),
    slipped(mlp, "tanh", "an exponential", "non_finite", "layers/1", "nan", "largest value"),
    slipped(mlp, "tanh", "a softmax over the batch", "leak", "layers/1", "batch", "first axis"),
    slipped(mlp, "relu", "a root of zero", "non_finite", "layers/1", "nan", "above 0"),
]

_STYLES = {
    transformer: [
        *("", "flax", "jax.nn", "post-norm", "flax post-norm", "scanned", "encoder", "experts"),
        *("zero branches", "zero branches, zero head", "adaLN, zero head", "layer scale", "lora"),
        *("small tables", "small tables, tied", "flax normed", "mamba", "alibi"),
    ],
    spec: ["", "muP", "LoRA", "GPT-2"],
    conv_net: [
        *("", "batch norm", "residual, batch norm, zero gains", "residual"),
        *("deep, small kernels, batch norm, running", "deep, residual, batch norm, running"),
        *("detection", "deep, residual, batch norm"),
    ],
    recurrent: ["", "LSTM", "ReLU"],
    mlp: ["relu", "tanh", "selu deep", "gelu", "relu deep", "relu torch", "relu two towers"],
}
SOUND = [Case(family, style) for family, styles in _STYLES.items() for style in styles]
