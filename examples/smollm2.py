"""Port SmolLM2 from `transformers` into a model written in NNX, with no list of names.

Run it with `python -m examples.smollm2`. It downloads 270 MB once, and needs PyTorch.
"""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jaxnet_init as jx

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"


def rotate(x, base):
    """Rotary positions on the two halves of each head. `x` is (batch, time, heads, size)."""
    half = x.shape[-1] // 2
    angles = jnp.arange(x.shape[1], dtype=float)[:, None] * base ** (-jnp.arange(half) / half)[None]
    cos, sin = (f(angles)[None, :, None] for f in (jnp.cos, jnp.sin))
    a, b = x[..., :half], x[..., half:]
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


class Block(nnx.Module):
    def __init__(self, width, hidden, heads, groups, base, rngs):
        plain, size, self.base = {"use_bias": False, "rngs": rngs}, width // heads, base
        self.before_attention = nnx.RMSNorm(width, epsilon=1e-5, rngs=rngs)
        self.queries = nnx.LinearGeneral(width, (heads, size), **plain)
        self.keys = nnx.LinearGeneral(width, (groups, size), **plain)
        self.values = nnx.LinearGeneral(width, (groups, size), **plain)
        self.mix = nnx.LinearGeneral((heads, size), width, axis=(-2, -1), **plain)
        self.before_mlp = nnx.RMSNorm(width, epsilon=1e-5, rngs=rngs)
        self.widen, self.gate = (nnx.Linear(width, hidden, **plain) for _ in range(2))
        self.narrow = nnx.Linear(hidden, width, **plain)

    def attend(self, x):
        q, k = rotate(self.queries(x), self.base), rotate(self.keys(x), self.base)
        return self.mix(jax.nn.dot_product_attention(q, k, self.values(x), is_causal=True))

    def __call__(self, x):
        x = x + self.attend(self.before_attention(x))
        h = self.before_mlp(x)
        return x + self.narrow(self.widen(h) * nnx.silu(self.gate(h)))


class Llama(nnx.Module):
    def __init__(
        self, rngs, tokens=49152, depth=30, sizes=(576, 1536, 9, 3), base=1e5, block=Block
    ):
        self.tokens = nnx.Embed(tokens, sizes[0], rngs=rngs)
        self.blocks = nnx.List([block(*sizes, base, rngs) for _ in range(depth)])
        self.last_norm = nnx.RMSNorm(sizes[0], epsilon=1e-5, rngs=rngs)

    def __call__(self, ids):
        x = self.tokens(ids)
        for block in self.blocks:
            x = block(x)
        return self.tokens.attend(self.last_norm(x))


def port_from(module, ids, **sizes):
    """A `Pretrained` for a `Llama` of these sizes. No weights are drawn."""
    abstract = nnx.eval_shape(lambda: Llama(nnx.Rngs(0), **sizes))
    return jx.port(jx.adopt(lambda model, ids: model(ids), abstract, ids), module, ids)


def main():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(REPOSITORY)
    ids = np.array([tokenizer.encode("The capital of Italy is Rome. The capital of France is")])
    spec = port_from(AutoModelForCausalLM.from_pretrained(REPOSITORY), ids)
    model = jx.merge(spec, jx.init(spec, jax.random.key(0)))

    print("\n".join(str(spec).splitlines()[:12]))
    print("The next word:", tokenizer.decode(int(model(ids)[0, -1].argmax())))


if __name__ == "__main__":
    main()
