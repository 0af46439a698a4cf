"""What `MuP` and `LoRA` cost in a training step."""

import functools
from collections.abc import Callable

import jax
import numpy as np
import optax
import qwix
import torch
from flax import nnx

import jaxnet_init as jx
from benchmarks.harness import OURS, medians, report, verdict
from examples.gpt import gpt
from examples.smollm2 import Block, Llama
from examples.training import cross_entropy

IDS = np.random.default_rng(0).integers(2000, size=(4, 64), dtype=np.int32)
RANK, DEPTH, SIZES = 8, 6, (576, 1536, 9, 3)


class Stepper:
    """A jitted step that reuses its parameters' memory, as a training loop's does."""

    def __init__(self, forward: Callable, tx: optax.GradientTransformation, params, *fixed) -> None:
        def step(params, moments, *fixed):
            grads = jax.grad(lambda p: cross_entropy(forward(p, *fixed), IDS))(params)
            updates, moments = tx.update(grads, moments, params)
            return optax.apply_updates(params, updates), moments

        self.state, self.fixed = (params, tx.init(params)), fixed
        self.step = jax.jit(step, donate_argnums=(0, 1)).lower(*self.state, *fixed).compile()

    def __call__(self):
        self.state = self.step(*self.state, *self.fixed)
        return self.state

    def megabytes(self) -> float:
        memory = self.step.memory_analysis()
        fresh = memory.output_size_in_bytes - memory.alias_size_in_bytes
        return (memory.argument_size_in_bytes + memory.temp_size_in_bytes + fresh) / 1e6


def of_spec(spec) -> Stepper:
    tx = jx.optimizer(spec, optax.adamw(1e-4))
    return Stepper(lambda params: jx.apply(spec, params, IDS), tx, jx.init(spec, jax.random.key(0)))


def mup() -> None:
    net = functools.partial(gpt, 2000, 64, heads=6, depth=6, rate=0.0)
    steps = {OURS: of_spec(net(384)), "under MuP": of_spec(jx.MuP(net(384), net(96)))}
    report(
        "An AdamW step of a GPT, 6 blocks of 384", medians(steps, 41), limits={"under MuP": 1.02}
    )


class _Adapted(nnx.Module):
    def __init__(self, layer: nnx.Module, inputs: int, outputs: int, rngs: nnx.Rngs) -> None:
        self.layer, self.update = layer, nnx.LoRA(inputs, RANK, outputs, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        y = self.layer(x)
        return y + self.update(x).reshape(y.shape)


class _ByHand(Block):
    def __init__(self, width, hidden, heads, groups, base, rngs) -> None:
        super().__init__(width, hidden, heads, groups, base, rngs)
        self.queries = _Adapted(self.queries, width, width, rngs)
        self.values = _Adapted(self.values, width, width // heads * groups, rngs)


def _of_nnx(model: nnx.Module) -> Stepper:
    graph, adapters, rest = nnx.split(model, nnx.LoRAParam, ...)
    return Stepper(
        lambda p, rest: nnx.merge(graph, p, rest)(IDS), optax.adamw(1e-4), adapters, rest
    )


def _of_peft() -> Callable[[], None]:
    import peft
    import transformers

    width, hidden, heads, groups = SIZES
    config = transformers.LlamaConfig(
        vocab_size=2000, hidden_size=width, intermediate_size=hidden, num_hidden_layers=DEPTH,
        num_attention_heads=heads, num_key_value_heads=groups, tie_word_embeddings=True,
    )  # fmt: skip
    adapters = peft.LoraConfig(r=RANK, target_modules=["q_proj", "v_proj"])
    model, ids = (
        peft.get_peft_model(transformers.LlamaForCausalLM(config), adapters),
        torch.tensor(IDS).long(),
    )
    adamw = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 1e-4)

    def step() -> None:
        adamw.zero_grad()
        model(ids, labels=ids, use_cache=False).loss.backward()
        adamw.step()

    return step


def lora() -> None:
    llama = functools.partial(Llama, tokens=2000, depth=DEPTH, sizes=SIZES)
    base = jx.adopt(lambda model, ids: model(ids), llama(nnx.Rngs(0)), IDS)
    ours = of_spec(jx.LoRA(base, RANK, where=("*/queries/*", "*/values/*")))
    by_hand = _of_nnx(llama(nnx.Rngs(0), block=_ByHand))
    provider = qwix.LoraProvider(module_path=".*queries|.*values", rank=RANK, alpha=RANK)
    by_qwix = _of_nnx(qwix.apply_lora_to_model(llama(nnx.Rngs(0)), provider, IDS, rngs=nnx.Rngs(1)))
    steps = {OURS: ours, "NNX by hand": by_hand, "PEFT": _of_peft(), "Qwix": by_qwix}
    title = f"A LoRA step on {DEPTH} blocks of SmolLM2's size, 4 × 64 tokens"
    report(title, medians(steps, 31), dict.fromkeys(list(steps)[1:], 1))
    sizes = ours.megabytes(), by_hand.megabytes()
    print(f"  {sizes[0]:.1f} MB, and by hand {sizes[1]:.1f} MB: {verdict(sizes[0] <= sizes[1])}")
