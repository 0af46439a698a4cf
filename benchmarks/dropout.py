"""Alpha dropout: on its own, and inside a training step."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import torch

import jaxnet_init as jx
from benchmarks.alpha import RATE, usual_alpha_dropout
from benchmarks.harness import OURS, medians, report, seconds


def dropout() -> None:
    key, philox = jax.random.key(0), jax.random.key(0, impl="philox2x32")
    usual = jax.jit(lambda key, x: usual_alpha_dropout(key, x, RATE))
    nested = jax.jit(lambda key, x: jx.alpha_dropout(key, x, RATE))
    targets = {"JAX, jitted": 10, "PyTorch": 8, "JAX, jitted, Philox key": 2}
    targets["a copy, for scale"] = 0.67
    for shape in ((4096, 1024), (61, 37, 29, 64), (1398101, 3), (8, 32)):
        values = np.random.default_rng(0).standard_normal(shape, np.float32)
        x, tensor = jnp.array(values), torch.tensor(values)
        calls = {
            OURS: functools.partial(jx.alpha_dropout, key, x, RATE),
            "jaxnet_init under jit": functools.partial(nested, key, x),
            "JAX, jitted": functools.partial(usual, key, x),
            "JAX, jitted, Philox key": functools.partial(usual, philox, x),
            "PyTorch": functools.partial(torch.nn.functional.alpha_dropout, tensor, RATE, True),
            "a copy, for scale": functools.partial(jax.jit(jnp.negative), x),
        }
        # After another library's call, the output often lands on pages that are not mapped yet.
        for title, in_a_row in (("after another contender", 1), ("third call in a row", 3)):
            times = medians(calls, 41, in_a_row=in_a_row)
            wanted = targets if x.size > 1e6 else {"JAX, jitted": 1}
            report(f"Alpha dropout, {shape} float32, {title}", times, wanted)


def step() -> None:
    depth, width, batch = 16, 96, 200
    block = (jx.Dense(width, width), jx.Activation("selu"), jx.AlphaDropout(RATE))
    net, key = jx.Sequential(*block * depth), jax.random.key(0)
    params, x = jx.init(net, key), jax.random.normal(key, (batch, width))

    def ours(params: dict, key: jax.Array, x: jax.Array) -> jax.Array:
        return jx.apply(net, params, x, key=key, train=True).var()

    def by_hand(params: dict, key: jax.Array, x: jax.Array) -> jax.Array:
        for index, layer_key in enumerate(jax.random.split(key, depth)):
            layer = params[f"dense_{index}"]
            x = usual_alpha_dropout(
                layer_key, jax.nn.selu(x @ layer["kernel"] + layer["bias"]), RATE
            )
        return x.var()

    calls = {
        name: functools.partial(jax.jit(jax.grad(loss)), params, key, x)
        for name, loss in {OURS: ours, "JAX by hand": by_hand}.items()
    }
    title = f"Jitted gradient of {depth} SELU layers of {width} with alpha dropout, batch {batch}"
    report(f"{title}: first call", {name: seconds(call) for name, call in calls.items()})
    report(f"{title}: later calls", medians(calls, 101), {"JAX by hand": 1.5})
