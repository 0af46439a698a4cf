"""SmolLM2 as a spec: generation beside `transformers`, a training step, and a window's memory."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from flax import nnx

import jaxnet_init as jx
from benchmarks.harness import OURS, medians, report, seconds, verdict
from benchmarks.tuning import DEPTH, IDS, SIZES, Stepper, of_spec
from examples import llama
from examples.smollm2 import Block, Llama

PROMPT, NEW = 16, 50


def generation() -> None:
    from huggingface_hub import hf_hub_download
    from transformers import AutoModelForCausalLM

    file = hf_hub_download(llama.REPOSITORY, "model.safetensors")
    spec, stack = llama.llama(), llama.llama(stacked=True)
    params, stacked = (
        jx.init(llama.pretrained(each, file), jax.random.key(0)) for each in (spec, stack)
    )
    # The file holds bfloat16, so blocks that are kept so and run in float32 give the same numbers.
    narrow = stacked | {"layers": jax.tree.map(lambda a: a.astype(jnp.bfloat16), stacked["layers"])}
    load = functools.partial(AutoModelForCausalLM.from_pretrained, llama.REPOSITORY)
    peers = {"transformers": torch.float32, "transformers, bfloat16": torch.bfloat16}
    peers = {name: load(dtype=dtype) for name, dtype in peers.items()}
    greedy = {"max_new_tokens": NEW, "min_new_tokens": NEW, "do_sample": False}
    for batch in (1, 8):
        ids = np.random.default_rng(0).integers(100, 2000, (batch, PROMPT), np.int32)
        ours = functools.partial(llama.generate, ids=ids, mask=None, count=NEW)
        calls = {
            OURS: functools.partial(ours, spec, params),
            "in a Repeat": functools.partial(ours, stack, stacked),
            "the same, kept in bfloat16": functools.partial(
                ours, jx.ComputeDtype(stack, "float32"), narrow
            ),
            **{
                name: functools.partial(model.generate, torch.tensor(ids).long(), **greedy)
                for name, model in peers.items()
            },
        }
        first = seconds(calls[OURS]), seconds(calls["in a Repeat"])
        title = f"{NEW} greedy tokens of SmolLM2-135M after {PROMPT}, batch {batch}"
        report(title, medians(calls, 3), dict.fromkeys(peers, 1) | {"transformers": 2})
        print(f"  our first call, which compiles: {first[0]:.1f} s; in a Repeat {first[1]:.1f} s")
    size, rate = 4 * jx.num_params(spec), _bandwidth()
    least = NEW * size / rate
    print(f"\nTo read {size / 1e6:.0f} MB {NEW} times at {rate / 1e9:.1f} GB/s: {least:.2f} s")
    _steps(spec, params)


def _bandwidth() -> float:
    """The bytes a second at which all cores can read a large array."""
    array = torch.ones(2**28)
    return array.nbytes / min(seconds(lambda: array.sum().item()) for _ in range(7))


def _steps(spec, params) -> None:
    step = jax.jit(jx.apply_with_cache, donate_argnums=2)
    token, caches = np.zeros((1, 1), np.int32), {}

    def after(taken: int) -> jax.Array:
        logits, caches[taken] = step(spec, params, caches[taken], token)
        return logits

    for taken in (8, 960):
        prompt = np.zeros((1, taken), np.int32)
        _, caches[taken] = step(spec, params, jx.init_cache(spec, 1, 1024), prompt)
    calls = {OURS: lambda: after(8), "after 960": lambda: after(960)}
    report(
        "One step after 8 others, in a cache of 1,024",
        medians(calls, 21),
        limits={"after 960": 1.1},
    )


class _Scanned(Llama):
    def __init__(self, rngs: nnx.Rngs, tokens: int) -> None:
        super().__init__(rngs, tokens, depth=0)
        keys = jax.random.split(rngs(), DEPTH)
        self.stack = nnx.vmap(lambda key: Block(*SIZES, 1e5, nnx.Rngs(key)))(keys)

    def __call__(self, ids: jax.Array) -> jax.Array:
        blocks = nnx.scan(lambda x, block: block(x), out_axes=nnx.Carry)
        return self.tokens.attend(self.last_norm(blocks(self.tokens(ids), self.stack)))


def training() -> None:
    def of_nnx(model: nnx.Module) -> Stepper:
        graph, params = nnx.split(model)
        return Stepper(lambda p: nnx.merge(graph, p)(IDS), optax.adamw(1e-4), params)

    ours = functools.partial(llama.llama, tokens=2000, depth=DEPTH)
    forms = {
        "scanned": (ours(stacked=True), _Scanned(nnx.Rngs(0), 2000)),
        "unrolled": (ours(), Llama(nnx.Rngs(0), 2000, DEPTH)),
    }
    for form, (spec, model) in forms.items():
        steps = {OURS: of_spec(spec), "NNX": of_nnx(model)}
        title = f"An AdamW step of {DEPTH} blocks of SmolLM2, {form}, 4 × 64 tokens"
        report(title, medians(steps, 15), {"NNX": 1})
        print("  " + ", ".join(f"{name} {step.megabytes():.0f} MB" for name, step in steps.items()))


def window() -> None:
    def megabytes(window: int | None, steps: int) -> float:
        spec = jx.MultiHeadAttention(576, 9, num_kv_heads=3, causal=True, window=window)
        params = jax.eval_shape(jx.init, spec, jax.random.key(0))
        grad = jax.jit(jax.grad(lambda params, x: jx.apply(spec, params, x).sum()))
        compiled = grad.lower(params, jax.ShapeDtypeStruct((1, steps, 576), np.float32)).compile()
        return compiled.memory_analysis().temp_size_in_bytes / 1e6

    print("\nThe memory of attention's gradient, at 2,048 and at 16,384 steps")
    for size in (256, None):
        short, long = megabytes(size, 2048), megabytes(size, 16384)
        limit = f"   limit 9×: {verdict(long <= 9 * short)}" if size else ""
        print(f"  window={size!s:<6}{short:>9.0f} MB{long:>9.0f} MB{long / short:>7.1f}×{limit}")
