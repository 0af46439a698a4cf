"""A small transformer in Linen. `slip` names a mistake in the code of one block."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn

TOKENS, STEPS, WIDTH, HEADS = 32, 16, 64, 2
zeros = nn.initializers.zeros


class Attention(nn.Module):
    style: str
    slip: str

    @nn.compact
    def __call__(self, x):
        slip, size = self.slip, WIDTH // HEADS
        last = {"no mask": STEPS, "a mask one too wide": 1, "a mask one too narrow": -1}.get(
            slip, 0
        )
        mask = np.tri(STEPS, k=STEPS if "encoder" in self.style else last, dtype=bool)[None, None]
        out = {"kernel_init": zeros} if "zero branches" in self.style else {}
        if "flax" in self.style:
            attend = nn.MultiHeadAttention(HEADS, normalize_qk="normed" in self.style, name="heads")
            return attend(x, mask=mask)
        q, k, v = (nn.DenseGeneral((HEADS, size), name=name)(x) for name in ("q", "k", "v"))
        scale = {"no scale": 1.0, "an inverted scale": size**0.5}.get(slip, size**-0.5)
        scale = 1 / size if "1 / d" in self.style else scale
        if "jax.nn" in self.style:
            mixed = jax.nn.dot_product_attention(q, k, v, mask=mask, scale=scale)
        else:
            logits = jnp.einsum("bqhd,bkhd->bhqk", q, k) * scale
            if "alibi" in self.style:
                slopes = np.float32([0.5, 0.03])[:, None, None]
                logits -= slopes * abs(np.arange(STEPS) - np.arange(STEPS)[:, None])
            logits = jnp.where(mask, logits, -jnp.inf)
            weights = jax.nn.softmax(logits, -2 if slip == "a softmax over queries" else -1)
            if slip == "heads merged with the batch":
                mixed = jnp.einsum("bhqk,bkhd->hbqd", weights, v).reshape(v.shape)
            else:
                mixed = jnp.einsum("bhqk,bkhd->bqhd", weights, v)
        return nn.DenseGeneral(WIDTH, (-2, -1), name="out", **out)(mixed)


class Feed(nn.Module):
    style: str
    slip: str

    @nn.compact
    def __call__(self, x):
        if "experts" in self.style:
            best, chosen = jax.lax.top_k(nn.softmax(nn.Dense(4, name="router")(x)), 1)
            each = nn.initializers.lecun_normal(batch_axis=0)
            up, down = (self.param(name, each, (4, WIDTH, WIDTH)) for name in ("up", "down"))
            outputs = jnp.einsum(
                "bteh,eho->bteo", nn.gelu(jnp.einsum("bti,eih->bteh", x, up)), down
            )
            return jnp.einsum("bte,bteo->bto", best * nn.one_hot(chosen[..., 0], 4), outputs)
        hidden = nn.Dense(2 * WIDTH, name="up")(x)
        if "lora" in self.style:
            narrow = nn.Dense(4, use_bias=False, name="lora_a")(x)
            hidden += nn.Dense(2 * WIDTH, use_bias=False, kernel_init=zeros, name="lora_b")(narrow)
        if self.slip == "a square in float16":
            hidden = jnp.square((100 * hidden).astype(jnp.float16)).astype(x.dtype) / 1e4
        elif self.slip == "a length of zero":
            hidden = nn.relu(hidden - 3)
            hidden /= jnp.linalg.norm(hidden, axis=-1, keepdims=True)
        elif "mamba" in self.style:
            hidden = self.selective_scan(nn.silu(hidden))
        else:
            hidden = nn.gelu(hidden)
        out = {"kernel_init": zeros} if "zero branches" in self.style else {}
        return nn.Dense(WIDTH, name="down", **out)(hidden)

    def selective_scan(self, u):
        small = nn.initializers.constant(-5.3)
        dt = nn.softplus(nn.Dense(2 * WIDTH, bias_init=small, name="dt")(u))
        rates = self.param(
            "rates", lambda _: jnp.log(jnp.arange(1.0, 5)) * jnp.ones((2 * WIDTH, 1))
        )
        b, c = (nn.Dense(4, use_bias=False, name=name)(u) for name in "bc")

        def step(state, each):
            dt, u, b, c = each
            state = (
                state * jnp.exp(-jnp.exp(rates) * dt[..., None]) + (dt * u)[..., None] * b[:, None]
            )
            return state, jnp.einsum("bdn,bn->bd", state, c)

        by_step = [each.swapaxes(0, 1) for each in (dt, u, b, c)]
        return u + jax.lax.scan(step, jnp.zeros((len(u), 2 * WIDTH, 4)), by_step)[1].swapaxes(0, 1)


class Block(nn.Module):
    style: str
    slip: str

    @nn.compact
    def __call__(self, x, condition):
        style, slip = self.style, self.slip
        for name, part in (("attention", Attention), ("feed", Feed)):
            is_slipped = name == "feed" and slip == "a norm over the batch"
            norm = nn.LayerNorm(reduction_axes=0 if is_slipped else -1, name=f"{name}_norm")
            y = part(style, slip, name=name)(x if "post-norm" in style else norm(x))
            if "layer scale" in style:
                y *= self.param(f"{name}_scale", nn.initializers.constant(1e-5), (WIDTH,))
            if "adaLN" in style:
                y *= nn.Dense(WIDTH, kernel_init=zeros, name=f"{name}_gate")(condition)
            match name, slip:
                case "attention", "no shortcut":
                    x = y
                case "feed", "a factor on a branch":
                    x += 2000 * y
                case "feed", "a branch that is dropped":
                    pass
                case _:
                    x += y
            x = norm(x) if "post-norm" in style else x
        return x, None


class Transformer(nn.Module):
    style: str = ""
    slip: str = ""

    @nn.compact
    def __call__(self, ids):
        style, init = (
            self.style,
            nn.initializers.normal(0.02 if "small tables" in self.style else 1),
        )
        tokens = nn.Embed(TOKENS, WIDTH, embedding_init=init, name="tokens")
        x = tokens(ids) + self.param("places", init, (STEPS, WIDTH))
        condition = (
            nn.silu(nn.Dense(WIDTH, name="condition")(x[:, :1])) if "adaLN" in style else None
        )
        slip = self.slip.removesuffix(" in every block")
        if "scanned" in style:
            blocks = nn.scan(
                Block, {"params": 0}, split_rngs={"params": True}, in_axes=nn.broadcast, length=3
            )
            x = blocks(style, "", name="blocks")(x, condition)[0]
        for index in range(0 if "scanned" in style else 3):
            own = slip if index == (slip != "a factor on a branch") or slip != self.slip else ""
            x = Block(style, own, name=f"block_{index}")(x, condition)[0]
        x = nn.LayerNorm(name="last_norm")(x)
        if slip == "a tied head" or "tied" in style:
            return tokens.attend(x)
        out = {"kernel_init": zeros} if "zero head" in style else {}
        return nn.Dense(TOKENS, name="head", **out)(x) / (0.05 if slip == "a temperature" else 1)
