"""Every feature through every interface, beside its equivalents, at sizes that nothing is tuned to.

Each cell is the equivalent's time over ours, for later calls. At the odd size, that for a first
call from empty caches follows in brackets.
"""

import itertools
import os
import random
import statistics
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import torch
from flax import linen as nn
from flax import nnx
from jax.flatten_util import ravel_pytree

import jaxnet_init as jx
from benchmarks.dropout import usual_alpha_dropout
from benchmarks.harness import seconds

KEY, PHILOX = jax.random.key(0), jax.random.key(0, impl="philox2x32")
KEYS = jax.random.split(KEY, 5)
SIZES = {"tiny": (8, 32), "odd": (211, 389), "large": (1531, 2053)}
CASES = [*((size, "float32") for size in SIZES), ("large", "bfloat16")]

Call = Callable[[], Any]
Row = tuple[str, Mapping[str, tuple[Call, Call]]]


def _first_ratio(pair: tuple[Call, Call]) -> float:
    def first(call: Call) -> float:
        jax.clear_caches()
        return seconds(call)

    ours, theirs = map(first, pair)
    return theirs / ours


def _later_ratio(pair: tuple[Call, Call]) -> float:
    for call in pair:
        seconds(call)
        # Past the count after which a small request gets its own program.
        for _ in range(20 if seconds(call) < 5e-3 else 0):
            seconds(call)
    # Short calls are timed in runs, as a loop would make them.
    runs = max(min(int(2e-3 / max(seconds(call) for call in pair)), 30), 1)
    times: list[list[float]] = [[], []]
    for _ in range(5):
        for side in random.sample((0, 1), 2):
            times[side].append(statistics.median(seconds(pair[side]) for _ in range(runs)))
    return statistics.median(times[1]) / statistics.median(times[0])


def _table(title: str, rows: Iterator[Row]) -> None:
    print(f"\n{title}: their time over ours, later (first) calls")
    later = []
    for name, cells in rows:
        shown = []
        for column, pair in cells.items():
            is_direct = column[0].islower()
            note = f" ({_first_ratio(pair):.1f})" if is_direct and "odd" in name else ""
            shown.append(f"{column} {(ratio := _later_ratio(pair)):.2f}{note}")
            later += [(ratio, name, column)] * is_direct
        print(f"  {name:<40}" + "".join(f"{cell:<22}" for cell in shown), flush=True)
    slower = sorted(cell for cell in later if cell[0] < 0.95)
    median = statistics.median(cell[0] for cell in later)
    print(f"  Against JAX or Flax: median {median:.2f}; {len(slower)} of {len(later)} below 0.95")
    print("  Worst:", "; ".join(f"{name}, {column} {r:.2f}" for r, name, column in slower[:6]))


def _keras() -> Any:
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    return keras


def initializers() -> None:
    keras, by_torch = _keras().initializers, torch.nn.init
    others = {
        "lecun_normal": (keras.LecunNormal(0), by_torch.trunc_normal_),
        "he_uniform": (keras.HeUniform(0), by_torch.kaiming_uniform_),
        "normal": (keras.RandomNormal(seed=0), by_torch.normal_),
        "truncated_normal": (keras.TruncatedNormal(seed=0), by_torch.trunc_normal_),
        "uniform": (keras.RandomUniform(seed=0), by_torch.uniform_),
        "zeros_init": (keras.Zeros(), by_torch.zeros_),
        "orthogonal": (keras.Orthogonal(seed=0), by_torch.orthogonal_),
    }

    def row(name: str, size: str, dtype: str) -> Row:
        shape, modules = SIZES[size], (jx.initializers, nn.initializers)
        pair = [getattr(module, name)() for module in modules]
        draws = [partial(init, shape=shape, dtype=dtype) for init in pair]
        x, tensor = jnp.ones(shape[0], dtype), torch.empty(shape, dtype=getattr(torch, dtype))
        dense = partial(nn.Dense, shape[1], False, param_dtype=dtype)
        linear = partial(nnx.Linear, *shape, use_bias=False, param_dtype=dtype, rngs=nnx.Rngs(0))
        ours = partial(draws[0], KEY)
        return f"{name}, {size} {dtype}", {
            "eager": (ours, partial(draws[1], KEY)),
            "jit": tuple(partial(jax.jit(draw), KEY) for draw in draws),
            "vmap": tuple(partial(jax.vmap(draw), KEYS) for draw in draws),
            "linen": tuple(partial(dense(kernel_init=init).init, KEY, x) for init in pair),
            "nnx": tuple(partial(linear, kernel_init=init) for init in pair),
            "Philox": (ours, partial(draws[1], PHILOX)),
            "Keras": (ours, partial(others[name][0], shape, dtype)),
            "PyTorch": (ours, lambda: others[name][1](torch.empty_like(tensor))),
        }

    cases = itertools.product(others, CASES)
    _table(
        "Initializers",
        (row(n, *case) for n, case in cases if n != "orthogonal" or case[0] != "large"),
    )


def dropouts() -> None:
    def normals(key: jax.Array, x: jax.Array) -> jax.Array:
        return jax.random.normal(key, x.shape, x.dtype)

    equinox, by_torch, keras = eqx.nn.Dropout(0.1), torch.nn.functional, _keras().layers
    usual = {
        "alpha_dropout": (partial(usual_alpha_dropout, rate=0.1), keras.AlphaDropout),
        "dropout": (lambda key, x: equinox(x, key=key), keras.Dropout),
        "gaussian_dropout": (lambda key, x: x * (1 + normals(key, x) / 3), keras.GaussianDropout),
        "gaussian_noise": (lambda key, x: x + 0.1 * normals(key, x), keras.GaussianNoise),
    }

    def row(name: str, size: str, dtype: str) -> Row:
        x, layer = jnp.ones(SIZES[size], dtype), usual[name][1](0.1, dtype=dtype)
        pair = (lambda key, x: getattr(jx, name)(key, x, 0.1)), usual[name][0]
        ours, jitted = partial(pair[0], KEY, x), jax.jit(pair[1])
        gradients = (jax.grad(lambda x, key, f=f: f(key, x).var()) for f in pair)
        cells = {
            "eager": (ours, partial(jitted, KEY, x)),
            "jit": tuple(partial(jax.jit(lambda *args, f=f: f(*args)), KEY, x) for f in pair),
            "vmap": tuple(partial(jax.vmap(f, (0, None)), KEYS, x) for f in pair),
            "grad": tuple(partial(jax.jit(gradient), x, KEY) for gradient in gradients),
            "Philox": (ours, partial(jitted, PHILOX, x)),
            "Keras": (ours, partial(layer, x, training=True)),
        }
        if hasattr(by_torch, name):
            tensor = torch.ones(x.shape, dtype=getattr(torch, dtype))
            cells["PyTorch"] = ours, partial(getattr(by_torch, name), tensor, 0.1, True)
        if name == "alpha_dropout":
            linen = (k(0.1, deterministic=False) for k in (jx.linen.AlphaDropout, nn.Dropout))
            cells["linen"] = tuple(partial(each.apply, {}, x, rngs=KEY) for each in linen)
            both = (kind(0.1, rngs=nnx.Rngs(0)) for kind in (jx.nnx.AlphaDropout, nnx.Dropout))
            cells["nnx"] = tuple(partial(each, x) for each in both)
        return f"{name}, {size} {dtype}", cells

    _table("Dropout", (row(name, *case) for name in usual for case in CASES))


def layers() -> None:
    def twins(n: int) -> dict[str, tuple[Any, Any]]:
        return {
            "Dense": (jx.Dense(n, n), nn.Dense(n)),
            "Conv": (jx.Conv(n, n, (5,)), nn.Conv(n, (5,))),
            "Conv, depthwise": (
                jx.Conv(n, n, (5,), groups=n),
                nn.Conv(n, (5,), feature_group_count=n),
            ),
            "ConvTranspose": (
                jx.ConvTranspose(n, n, (4,), strides=2),
                nn.ConvTranspose(n, (4,), (2,)),
            ),
            "Embedding": (jx.Embedding(999, n), nn.Embed(999, n)),
            "MultiHeadAttention": (jx.MultiHeadAttention(n, 3), nn.MultiHeadAttention(3)),
            "PReLU": (jx.PReLU(), nn.PReLU()),
            "LayerNorm": (jx.LayerNorm(n), nn.LayerNorm()),
            "RMSNorm": (jx.RMSNorm(n), nn.RMSNorm()),
            "GroupNorm": (jx.GroupNorm(n, 3), nn.GroupNorm(3)),
            "BatchNorm": (jx.BatchNorm(n), nn.BatchNorm(False)),
            "LSTM": (jx.LSTM(n, n), nn.RNN(nn.OptimizedLSTMCell(n))),
            "GRU": (jx.GRU(n, n), nn.RNN(nn.GRUCell(n))),
            "MaxPool": (jx.MaxPool((2,)), nn.Sequential([lambda x: nn.max_pool(x, (2,), (2,))])),
            "AvgPool": (jx.AvgPool((2,)), nn.Sequential([lambda x: nn.avg_pool(x, (2,), (2,))])),
        }

    def row(name: str, shape: tuple[int, ...]) -> Row:
        spec, twin = twins(shape[-1])[name]
        x = jnp.asarray(np.random.default_rng(0).standard_normal(shape, np.float32))
        x = (abs(x[..., 0]) * 99).astype(int) if name == "Embedding" else x
        state, variables = jx.init_state(spec), jx.linen.init(twin, KEY, x)

        def ours(params: Any, x: Any) -> Any:
            return jx.apply_with_state(spec, params, state, x, train=True)[0]

        def flax(params: Any, x: Any) -> Any:
            return twin.apply({**variables, "params": params}, x, mutable="batch_stats")[0]

        def gradient(forward: Any) -> Any:
            wanted = 0 if name == "Embedding" else (0, 1)
            return jax.jit(jax.grad(lambda *args: jnp.square(forward(*args)).sum(), wanted))

        sides = (ours, jx.init(spec, KEY)), (flax, variables.get("params", {}))
        ways = {"eager": lambda forward: forward, "jit": jax.jit, "grad": gradient}
        cells = {w: tuple(partial(way(f), p, x) for f, p in sides) for w, way in ways.items()}
        return f"{name}, {'odd ' * (shape[0] > 2)}{shape}", cells

    _table(
        "Layers", (row(name, shape) for name in twins(3) for shape in ((2, 7, 6), (19, 83, 171)))
    )


def queries() -> None:
    def row(depth: int) -> Row:
        spec = jx.Sequential(*[jx.Dense(37, 37)] * depth)
        twin = nn.Sequential([nn.Dense(37) for _ in range(depth)])
        params, x = jx.init(spec, KEY), jnp.ones((1, 37))
        vector, unravel = ravel_pytree(params)
        return f"{depth} layers", {
            "describe": (partial(jx.describe, spec), lambda: jax.eval_shape(twin.init, KEY, x)),
            "summary": (lambda: str(jx.summary(spec, x.shape)), partial(twin.tabulate, KEY, x)),
            "flatten": (partial(jx.flatten, spec, params), lambda: ravel_pytree(params)[0]),
            "unflatten": (partial(jx.unflatten, spec, vector), partial(unravel, vector)),
            "init": (partial(jx.init, spec, KEY), partial(twin.init, KEY, x)),
        }

    _table("Queries", map(row, (2, 61)))
