"""What adopting a model costs: once, and in every step."""

import statistics
import time
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jaxnet_init as jx
from benchmarks import flax_twins
from benchmarks.harness import OURS, medians, report, seconds, verdict

DIRECT = "written directly"


class Block(nnx.Module):
    """A block of Llama 3's 8-billion-parameter model, without its rotary positions."""

    def __init__(self, rngs):
        linear = partial(nnx.Linear, use_bias=False, rngs=rngs)
        self.first, self.second = nnx.RMSNorm(4096, rngs=rngs), nnx.RMSNorm(4096, rngs=rngs)
        self.query, self.key, self.value = (linear(4096, n) for n in (4096, 1024, 1024))
        self.gate, self.up = linear(4096, 14336), linear(4096, 14336)
        self.out, self.down = linear(4096, 4096), linear(14336, 4096)

    def __call__(self, x):
        h = self.first(x)
        heads = (f(h).reshape(*x.shape[:2], -1, 128) for f in (self.query, self.key, self.value))
        x = x + self.out(jax.nn.dot_product_attention(*heads, is_causal=True).reshape(x.shape))
        h = self.second(x)
        return x + self.down(nnx.silu(self.gate(h)) * self.up(h))


def large() -> None:
    def make():
        rngs = nnx.Rngs(0)
        return nnx.Sequential(
            nnx.Embed(128256, 4096, rngs=rngs),
            *(Block(rngs) for _ in range(32)),
            nnx.RMSNorm(4096, rngs=rngs),
            nnx.Linear(4096, 128256, use_bias=False, rngs=rngs),
        )

    model, ids = nnx.eval_shape(make), jax.ShapeDtypeStruct((1, 2048), np.int32)
    arrays = len(jax.live_arrays())
    # A new function each time, so that neither finds its trace in a cache.
    calls = {
        OURS: lambda: jx.num_params(jx.adopt(lambda model, ids: model(ids), model, ids)),
        "jax.eval_shape": lambda: jax.eval_shape(lambda model, ids: model(ids), model, ids),
    }
    title = (
        f"Adopting an abstract transformer of {calls[OURS]() / 1e9:.1f} B, and reading its table"
    )
    report(title, medians(calls, 9), {"jax.eval_shape": 0.5})
    made = len(jax.live_arrays()) - arrays
    print(f"  arrays allocated: {made}   target 0: {verdict(made <= 0)}")


def step() -> None:
    """An AdamW step with a frozen part and a part at a tenth of the rate."""
    random = np.random.default_rng(0)
    ids = jax.device_put(random.integers(2000, size=(8, 128)))
    images = jax.device_put(random.standard_normal((8, 16, 16, 3), np.float32))
    for name, model, x, frozen, slowed in [
        ("GPT", flax_twins.GPT(2000, 128, 192, 6, 6, 0.0, False), ids, "Embed_1", "Block_0"),
        ("conv net", flax_twins.ConvNet(), images, "Conv_0", "Conv_1"),
    ]:
        params = jx.linen.init(model, jax.random.key(0), x)["params"]
        makers = _steps(model, params, x, frozen, slowed)
        compiles = {how: [] for how in makers}
        for how in [*makers, *reversed(makers)] * 3:
            jax.clear_caches()
            start = time.perf_counter()
            function, args = makers[how]()
            function.lower(*args).compile()
            compiles[how].append(time.perf_counter() - start)
        times = {how: statistics.median(each) for how, each in compiles.items()}
        report(f"Compiling a step through an adopted {name}", times, {DIRECT: round(1 / 1.1, 2)})
        steps = {how: partial(made[0], *made[1]) for how in makers for made in [makers[how]()]}
        rounds = max(int(10 / min(seconds(steps[OURS]) for _ in range(2))), 21)
        report(f"A step through an adopted {name}", medians(steps, rounds), {DIRECT: 0.98})


def _steps(model, params, x, frozen, slowed):
    def forward(params, x):
        return model.apply({"params": params}, x)

    def jitted(forward, tx):
        def step(params, moments, x):
            grads = jax.grad(lambda params: jnp.square(forward(params, x)).mean())(params)
            updates, moments = tx.update(grads, moments, params)
            return optax.apply_updates(params, updates), moments

        return jax.jit(step), (params, moments[tx], x)

    def stopped(params, x):
        return forward(params | {frozen: jax.lax.stop_gradient(params[frozen])}, x)

    spec = jx.Frozen(jx.adopt(forward, params, x), where=f"{frozen}/*")
    spec = jx.Scaled(spec, lr=0.1, where=f"{slowed}/*")
    ours = jx.optimizer(spec, optax.adamw(1e-3))
    parts = {frozen: optax.set_to_zero(), slowed: optax.adamw(1e-4), "rest": optax.adamw(1e-3)}
    direct = optax.partition(parts, {name: name if name in parts else "rest" for name in params})
    moments = {tx: tx.init(params) for tx in (ours, direct)}
    return {
        OURS: lambda: jitted(partial(jx.apply, spec), ours),
        DIRECT: lambda: jitted(stopped, direct),
    }
