"""Whole networks beside their Flax twins: the training step and its compile time."""

import functools
import statistics
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax

import jaxnet_init as jx
from benchmarks import flax_twins
from benchmarks.harness import OURS, medians, report, seconds, verdict
from examples.gpt import gpt
from examples.resnet import resnet
from examples.tagger import tagger
from examples.training import cross_entropy

KEY, ADAMW = jax.random.key(0), optax.adamw(1e-3)


def _step(forward: Callable, tx: Any, params: Any, state: Any, x: Any, y: Any) -> Callable:
    def loss(params: Any, state: Any, key: Any, x: Any, y: Any) -> Any:
        logits, state = forward(params, state, key, x)
        return cross_entropy(logits, y), state

    @jax.jit
    def step(params: Any, moments: Any, *rest: Any) -> Any:
        grads, state = jax.grad(loss, has_aux=True)(params, *rest)
        updates, moments = tx.update(grads, moments, params)
        return optax.apply_updates(params, updates), moments, state

    return functools.partial(step, params, tx.init(params), state, KEY, *jax.device_put((x, y)))


def _our_step(net: jx.Layer, x: Any, y: Any) -> Callable:
    def forward(params: Any, state: Any, key: Any, x: Any) -> Any:
        return jx.apply_with_state(net, params, state, x, key=key, train=True)

    return _step(forward, jx.optimizer(net, ADAMW), jx.init(net, KEY), jx.init_state(net), x, y)


def _flax_step(module: Any, x: Any, y: Any) -> Callable:
    def forward(params: Any, state: Any, key: Any, x: Any) -> Any:
        return module.apply({"params": params, **state}, x, rngs=key, mutable="batch_stats")

    state = jax.jit(module.init)(KEY, x)
    return _step(forward, ADAMW, state.pop("params"), state, x, y)


def _compile_times(steps: dict[str, Any]) -> dict[str, float]:
    """Tracing and compiling, from empty caches."""

    def once(step: Any) -> float:
        jax.clear_caches()
        return seconds(lambda: step.func.lower(*step.args).compile())

    runs = [{name: once(step) for name, step in steps.items()} for _ in range(5)]
    return {name: statistics.median(run[name] for run in runs) for name in steps}


def _compare(title: str, net: jx.Layer, twins: dict, x: Any, y: Any, has_dropout: bool) -> None:
    steps = {OURS: _our_step(net, x, y)} | {k: _flax_step(twin, x, y) for k, twin in twins.items()}
    for step in steps.values():
        assert sum(array.size for array in jax.tree.leaves(step.args[0])) == jx.num_params(net)
    report(f"{title}: compiling the step", _compile_times(steps), {"Flax": 0.95})
    report(f"{title}: training step", medians(steps, 21), {"Flax": 1 if has_dropout else 0.95})


def resnet_step() -> None:
    random = np.random.default_rng(0)
    x, y = random.standard_normal((8, 64, 64, 3), np.float32), random.integers(1000, size=8)
    _compare("ResNet-50, 8 images of 64 × 64", resnet(), {"Flax": flax_twins.ResNet()}, x, y, False)


def gpt_step() -> None:
    ids = np.random.default_rng(0).integers(2000, size=(8, 128))
    for rate in (0.1, 0.0):
        sizes = (2000, 128, 192, 6, 6, rate)
        twins = {"Flax": flax_twins.GPT(*sizes), "Flax, unrolled": flax_twins.GPT(*sizes, False)}
        title = f"GPT, 6 blocks of 192, 8 × 128 tokens, dropout {rate}"
        _compare(title, gpt(*sizes), twins, ids, ids, bool(rate))


def tagger_step() -> None:
    random = np.random.default_rng(0)
    real = np.arange(60) < random.integers(20, 61, (32, 1))
    ids, tags = random.integers(1, 5000, real.shape) * real, np.where(real, 3, -1)
    for rate in (0.1, 0.0):
        sizes = (5000, 100, 128, 17, rate)
        title = f"BiLSTM tagger, 128 wide, 32 × 60 tokens, dropout {rate}"
        _compare(title, tagger(*sizes), {"Flax": flax_twins.Tagger(*sizes)}, ids, tags, bool(rate))


def repeat() -> None:
    block = jx.Residual(jx.Sequential(jx.LayerNorm(64), jx.Dense(64, 64), jx.Dropout(0.1)))
    x, y = np.ones((32, 64), np.float32), np.zeros(32, int)
    times = _compile_times({n: _our_step(jx.Repeat(block, n), x, y) for n in (10, 1000)})
    print(
        f"\nCompiling a step of Repeat: {times[10]:.2f} s at 10 layers, {times[1000]:.2f} s at "
        f"1,000   target within 10%: {verdict(times[1000] <= 1.1 * times[10])}"
    )
