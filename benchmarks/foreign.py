"""Models of other libraries: their first init, and specs inside them."""

from functools import partial

import jax
import numpy as np
from flax import nnx

import jaxnet_init as jx
from benchmarks import workloads
from benchmarks.harness import OURS, first_calls, medians, report

_NOT_SLOWER = 1 / 1.1
_TARGETS = {
    "conv net": 12,
    "conv net in bfloat16": 12,
    "conv net in NNX": 12,
    "ResNet-50": 12,
    "transformer": 20,
    "transformer, scanned": 8,
    "GPT-2, scanned": _NOT_SLOWER,
    "BiLSTM, with orthogonal kernels": _NOT_SLOWER,
    "Equinox MLP": _NOT_SLOWER,
    "Haiku MLP": _NOT_SLOWER,
    "one dense layer": _NOT_SLOWER,
    "output wanted too": _NOT_SLOWER,
    "nothing recognised": _NOT_SLOWER,
}


def fast_init() -> None:
    for name, target in _TARGETS.items():
        call = partial(workloads.unmodified, name=name)
        contenders = {OURS: partial(call, how="ours"), "jax.jit": partial(call, how="jit")}
        if name.startswith("transformer"):  # whose few shapes repeat, which suits eager calls
            contenders["eager"] = partial(call, how="eager")
        targets = dict.fromkeys(["jax.jit", "eager"], round(target, 2))
        first_calls(f"First init: {name}", contenders, targets, rounds=3)


def modules() -> None:
    """A jitted gradient through `apply` and through each module."""
    block = jx.Sequential(jx.Dense(200, 200), jx.Activation("selu"), jx.AlphaDropout(0.1))
    spec, key = jx.Sequential(*[block] * 8), jax.random.key(0)
    params, x = jx.init(spec, key), jax.device_put(np.ones((150, 200), np.float32))
    linen = jx.linen.Module(spec)
    graph, state, rest = nnx.split(jx.nnx.Module(spec, rngs=nnx.Rngs(0)), nnx.Param, ...)
    forwards = {
        OURS: (lambda p, key, x: jx.apply(spec, p, x, key=key, train=True), params),
        "Linen": (lambda p, key, x: linen.apply({"params": p}, x, True, rngs=key), params),
        "NNX": (lambda p, key, x: nnx.merge(graph, p, rest)(x, rngs=key), state),
    }
    steps = {
        name: partial(jax.jit(jax.grad(lambda *args, f=forward: f(*args).sum())), first, key, x)
        for name, (forward, first) in forwards.items()
    }
    limits = {"Linen": 1.05, "NNX": 1.05}
    report("A jitted gradient of 8 layers of 200, as a module", medians(steps, 301), limits=limits)
