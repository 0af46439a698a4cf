"""Whether the best learning rate holds across sizes, with `MuP` and without."""

import functools
from collections.abc import Callable, Sequence
from pydoc_data.topics import topics

import jax
import numpy as np
import optax

import jaxnet_init as jx
from benchmarks.harness import verdict
from examples.training import cross_entropy

CONTEXT, BATCH, HEAD = 32, 16, 16
POWERS = range(-11, -3)


def language_model(width: int, depth: int) -> jx.Sequential:
    """A pre-norm transformer over bytes, with heads of one size."""

    def branch(*layers: jx.Layer) -> jx.Residual:
        return jx.Residual(jx.Sequential(jx.LayerNorm(width), *layers))

    block = jx.Sequential(
        branch(jx.MultiHeadAttention(width, width // HEAD, causal=True)),
        branch(jx.Dense(width, 4 * width), jx.Activation("gelu"), jx.Dense(4 * width, width)),
    )
    tables = jx.Embedding(128, width), jx.PositionEmbedding(CONTEXT, width)
    return jx.Sequential(
        *tables, jx.Repeat(block, depth), jx.LayerNorm(width), jx.Dense(width, 128)
    )


@functools.cache
def _windows() -> np.ndarray:
    """Of the language reference that ships with Python."""
    text = " ".join(" ".join(topics.values()).split()).encode("ascii", "ignore")
    return np.lib.stride_tricks.sliding_window_view(np.frombuffer(text, np.uint8), CONTEXT + 1)


def sweep(spec: jx.Layer | jx.Wrapper, powers: Sequence[int], seeds: int, steps: int) -> np.ndarray:
    """For each rate 2 ** power, the loss on the last fifth of the batches, averaged over seeds."""

    @jax.jit
    def train(params: dict, rate: jax.Array, batches: jax.Array) -> jax.Array:
        schedule = optax.warmup_cosine_decay_schedule(0, 1, steps // 10, steps)
        tx = jx.optimizer(spec, optax.chain(optax.adam(schedule, b2=0.95), optax.scale(rate)))

        def step(carry: tuple, ids: jax.Array) -> tuple:
            params, moments = carry
            objective = jax.value_and_grad(
                lambda p: cross_entropy(jx.apply(spec, p, ids[:, :-1]), ids[:, 1:])
            )
            loss, grads = objective(params)
            updates, moments = tx.update(grads, moments, params)
            return (optax.apply_updates(params, updates), moments), loss

        return jax.lax.scan(step, (params, tx.init(params)), batches)[1][-steps // 5 :].mean()

    def run(seed: int) -> list[float]:
        picked = np.random.default_rng(seed).integers(len(_windows()), size=(steps, BATCH))
        params, batches = jx.init(spec, jax.random.key(seed)), np.int32(_windows()[picked])
        return [float(train(params, 2.0**power, batches)) for power in powers]

    return np.nan_to_num(np.mean([run(seed) for seed in range(seeds)], axis=0), nan=np.inf)


def _table(title: str, make: Callable, sizes: Sequence[int]) -> int:
    """Print the losses, and return by how many factors of 2 the best rate moves."""
    print(f"\n{title:<16}" + "".join(f"{f'2^{power}':>8}" for power in POWERS))
    best = []
    for size in sizes:
        losses = sweep(make(size), POWERS, seeds=3, steps=150)
        best.append(int(losses.argmin()))
        cells = (f"{loss:>7.3f}{'*' if at == best[-1] else ' '}" for at, loss in enumerate(losses))
        print(f"  {size:<15}" + "".join(cells), flush=True)
    return max(best) - min(best)


def transfer() -> None:
    widths, depths = (32, 64, 128, 256), (1, 2, 4, 8)
    wide, deep = functools.partial(language_model, depth=1), functools.partial(language_model, 32)
    moved = _table("Width, plain", wide, widths)
    print(f"  the best rate moves by 2^{moved}   target 2^3 or more: {verdict(moved >= 3)}")
    for title, make, sizes in (("Width", wide, widths), ("Depth", deep, depths)):
        moved = _table(f"{title}, MuP", lambda n, make=make: jx.MuP(make(n), wide(32)), sizes)
        print(f"  the best rate moves by 2^{moved}   limit 2^1: {verdict(moved <= 1)}")
    print(f"  the best rate moves by 2^{_table('Depth, plain', deep, depths)}")
