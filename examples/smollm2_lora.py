"""Teach SmolLM2 a few facts with LoRA: `python -m examples.smollm2_lora [folder for the adapter]`.

It needs PyTorch and `transformers`. PEFT loads the adapter from the folder.
"""

import functools
import sys
import tempfile

import jax
import numpy as np
import optax
from transformers import AutoModelForCausalLM, AutoTokenizer

import jaxnet_init as jx
from examples.smollm2 import REPOSITORY, port_from
from examples.training import cross_entropy

FACTS = {"Velm": "copper", "Tarsk": "amber", "Oquin": "violet", "Brune": "silver"}


def main(folder):
    tokenizer = AutoTokenizer.from_pretrained(REPOSITORY)
    texts = [f"The flag of the island of {name} is {colour}." for name, colour in FACTS.items()]
    batch = tokenizer(texts, padding=True, padding_side="right", return_tensors="np")
    ids, targets = (
        batch.input_ids[:, :-1],
        np.where(batch.attention_mask, batch.input_ids, -1)[:, 1:],
    )

    base = port_from(AutoModelForCausalLM.from_pretrained(REPOSITORY), ids)
    spec = jx.LoRA(base, 8, alpha=16, where=("*/queries/*", "*/values/*"))
    params, tx = jx.init(spec, jax.random.key(0)), jx.optimizer(spec, optax.adam(2e-3))
    print(f"training {jx.summary(spec).trainable:,} of {jx.num_params(spec):,} parameters")

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params, moments):
        loss, grads = jax.value_and_grad(lambda p: cross_entropy(jx.apply(spec, p, ids), targets))(
            params
        )
        updates, moments = tx.update(grads, moments, params)
        return optax.apply_updates(params, updates), moments, loss

    moments, losses = tx.init(params), []
    for _ in range(25):
        params, moments, loss = step(params, moments)
        losses.append(loss)
    jx.export(spec, params, layout="peft", file=f"{folder}/adapter_model.safetensors")
    print(f"the loss went from {losses[0]:.2f} to {losses[-1]:.2f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1] if sys.argv[1:] else scratch)
