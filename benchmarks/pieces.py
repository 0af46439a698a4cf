"""One cached step of attention, and mixed precision, through each interface beside Flax's own."""

import functools

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax import nnx

import jaxnet_init as jx
from benchmarks.harness import medians, seconds

# The batch, the length, the width and the heads.
SIZES = ((1, 48, 40, 5), (6, 700, 896, 14))
KEY = jax.random.key(0)


class _Carrying:
    """A step that takes the cache that its last call gave."""

    def __init__(self, step, cache, *fixed) -> None:
        self.step, self.cache, self.fixed = step, cache, fixed

    def __call__(self) -> jax.Array:
        y, self.cache = self.step(self.cache, *self.fixed)
        return y


def _cached(batch: int, length: int, width: int, heads: int):
    spec, x = jx.MultiHeadAttention(width, heads, causal=True), jnp.ones((batch, 1, width))
    params, whole = jx.init(spec, KEY), jnp.ones((batch, length, width))
    linen = nn.MultiHeadDotProductAttention(heads, decode=True)
    jit = functools.partial(jax.jit, donate_argnums=0)

    def ours(step, first=params):
        return _Carrying(step, jx.init_cache(spec, batch, length), first, x)

    def plain(cache, params, x):
        return jx.apply_with_cache(spec, params, cache, x)

    def in_linen(cache, params, x):
        return jx.linen.Module(spec).apply({"params": params}, x, cache=cache)

    def flax(transform):
        def step(cache, params, x):
            return linen.apply({"params": params, **cache}, x, mutable="cache")

        cache = jax.jit(linen.init)(KEY, whole)["cache"]
        return _Carrying(transform(step), {"cache": cache}, params, x)

    theirs = nnx.MultiHeadAttention(heads, width, decode=True, rngs=nnx.Rngs(0))
    theirs.init_cache(whole.shape)
    in_nnx = nnx.jit(lambda cache, module, x: module(x, cache=cache), donate_argnums=0)
    step = nnx.jit(lambda module, x: module(x))
    yield "a cached step, eager", ours(plain), flax(lambda step: step)
    yield "a cached step, jit", ours(jit(plain)), flax(jit)
    yield "a cached step, Linen", ours(jit(in_linen)), flax(jit)
    module = jx.nnx.Module(spec, rngs=nnx.Rngs(0))
    yield "a cached step, NNX", ours(in_nnx, module), lambda: step(theirs, x)


def _mixed(batch: int, length: int, width: int, heads: int):
    spec = jx.ComputeDtype(jx.MultiHeadAttention(width, heads, context="memory"), jnp.bfloat16)
    linen = nn.MultiHeadDotProductAttention(heads, dtype=jnp.bfloat16)
    params, x = jx.init(spec, KEY), jnp.ones((batch, length // 8, width))

    def ours(params, x):
        return jx.apply(spec, params, x, memory=x[::-1]).sum(dtype=float)

    def flax(params, x):
        return linen.apply({"params": params}, x, x[::-1]).sum(dtype=float)

    transforms = {
        "eager": lambda f: f,
        "grad": lambda f: jax.jit(jax.grad(f)),
        "vmap": lambda f: jax.jit(lambda p, x: jax.vmap(f, (None, 0))(p, x[:, None])),
    }
    for name, transform in transforms.items():
        pair = (functools.partial(transform(f), params, x) for f in (ours, flax))
        yield f"cross-attention in bfloat16, {name}", *pair


def pieces() -> None:
    for sizes in SIZES:
        print("\nBatch {}, length {}, width {}, {} heads".format(*sizes))
        for title, ours, flax in (*_cached(*sizes), *_mixed(*sizes)):
            first = seconds(flax) / seconds(ours)
            later = medians({"ours": ours, "Flax": flax}, 9, in_a_row=2)
            print(
                f"  {title:<36}{later['ours'] * 1e3:>9.2f} ms   Flax: first call {first:.2f}×, "
                f"later {later['Flax'] / later['ours']:.2f}×"
            )
