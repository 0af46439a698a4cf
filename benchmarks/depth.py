"""How the time and the memory of each feature grow when a model gets ten times as deep."""

import ctypes
import gc
import sys
import time
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxnet_init as jx
from benchmarks.fresh import _memory
from benchmarks.harness import in_fresh_process, verdict

USUAL, DEEP, LIMIT = 4, 40, 12
WIDTH, HEADS, VOCABULARY = 32, 2, 64
MODELS = ("a spec, as a Repeat", "a function", "a function whose blocks all read one signal")
# Less than this is lost in what the allocator keeps and gives back.
LEAST_BYTES = 4e6


def depth() -> None:
    for model in MODELS:
        usual, deep = (in_fresh_process(costs, model=model, blocks=n) for n in (USUAL, DEEP))
        print(f"\nFirst calls for a transformer of {USUAL} blocks and of {DEEP}: {model}")
        for feature, (seconds, peak) in usual.items():
            later, higher = deep[feature]
            growth = later / seconds, max(higher, LEAST_BYTES) / max(peak, LEAST_BYTES)
            print(
                f"  {feature:<19}{seconds:>7.3f} s{later:>8.3f} s{growth[0]:>6.1f}×"
                f"{peak / 1e6:>7.0f} MB{higher / 1e6:>6.0f} MB{growth[1]:>6.1f}×"
                f"   limit {LIMIT}×: {verdict(max(growth) <= LIMIT)}",
                flush=True,
            )


def costs(model: str, blocks: int) -> dict[str, tuple[float, int]]:
    """Each feature's processor time, and on Linux how far it raises the process's memory."""
    jx.diagnose(net := jx.Dense(2, 2), jx.init(net, jax.random.key(0)), np.ones((2, 2), "f4"))
    found = {}
    for feature, call in features(model, blocks):
        gc.collect()
        before = _reset_peak()
        start = time.process_time()
        jax.block_until_ready(call())
        found[feature] = time.process_time() - start, before and _memory("VmHWM") - before
    return found


def _reset_peak() -> int:
    if sys.platform != "linux":
        return 0
    # Or a feature would use what the one before it freed, and seem to need nothing.
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    return _memory("VmRSS")


def features(model: str, blocks: int):
    """Each name with its call. What a call needs is made between the calls."""
    key, ids = jax.random.key(0), np.random.default_rng(0).integers(VOCABULARY, size=(4, 8))
    if model == MODELS[0]:
        make = partial(as_spec, blocks)
    else:
        fn = partial(as_function, is_conditioned=model == MODELS[2])
        shapes = {width: shapes_of(blocks, width) for width in (WIDTH, WIDTH // 2)}

        def make(width):
            return jx.adopt(fn, shapes[width], ids)

        yield "adopt", partial(make, WIDTH)
    bare = make(WIDTH)
    rules = jx.presets.gpt2()
    spec, base = jx.WithInit(bare, rules), jx.WithInit(make(WIDTH // 2), rules)
    yield "describe", partial(jx.describe, spec)
    yield "init with a preset", partial(jx.init, spec, key)
    params = jx.init(spec, key)
    yield "apply", partial(jax.jit(partial(jx.apply, spec)), params, ids)
    yield "merge", partial(jx.merge, spec, params)
    # The last two take long to compile, and read no more of the wiring than `diagnose` does.
    for report in (jx.outputs, jx.diagnose, jx.layer_stats, jx.lsuv)[
        : 2 if model == MODELS[2] else 4
    ]:
        yield report.__name__, partial(report, spec, params, ids)
    yield "MuP", lambda: jx.init(jx.MuP(spec, base), key)
    yield "LoRA", lambda: jx.init(jx.LoRA(spec, 2), key)
    yield "export", partial(jx.export, spec, params, layout="torch")
    tensors = jx.export(spec, params, layout="torch")
    yield "load", lambda: jx.init(jx.Pretrained(bare, tensors, layout="torch"), key)


def as_spec(blocks: int, width: int):
    norm, dense = jx.RMSNorm(width, epsilon=1e-6), partial(jx.Dense, use_bias=False)
    mlp = jx.Sequential(
        norm, dense(width, 4 * width), jx.Activation("relu"), dense(4 * width, width)
    )
    attention = jx.Sequential(
        norm, jx.MultiHeadAttention(width, HEADS, causal=True, use_bias=False)
    )
    stack = jx.Repeat(jx.Sequential(jx.Residual(attention), jx.Residual(mlp)), blocks)
    return jx.Sequential(jx.Embedding(VOCABULARY, width), stack, norm, dense(width, VOCABULARY))


def shapes_of(blocks: int, width: int):
    def kernel(*shape):
        return {"kernel": jax.ShapeDtypeStruct(shape, np.float32)}

    block = {name: kernel(width, width) for name in ("query", "key", "value", "out", "shift")}
    block |= {"up": kernel(width, 4 * width), "down": kernel(4 * width, width)}
    ends = {"tokens": kernel(VOCABULARY, width), "head": kernel(width, VOCABULARY)}
    return ends | {"blocks": [block] * blocks}


def as_function(p, ids, *, is_conditioned: bool):
    """With `is_conditioned`, each block adds a projection of one signal, as of a time step."""

    def norm(x):
        return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6)

    x = p["tokens"]["kernel"][ids]
    condition = jnp.tanh(x)
    for block in p["blocks"]:
        w = {name: layer["kernel"] for name, layer in block.items()}
        h = norm(x + (condition if is_conditioned else x) @ w["shift"])
        heads = ((h @ w[at]).reshape(*ids.shape, HEADS, -1) for at in ("query", "key", "value"))
        x += jax.nn.dot_product_attention(*heads, is_causal=True).reshape(x.shape) @ w["out"]
        x += jax.nn.relu(norm(x) @ w["up"]) @ w["down"]
    return norm(x) @ p["head"]["kernel"]
