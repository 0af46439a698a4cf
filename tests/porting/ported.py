"""Published architectures in JAX, each written as its library's users would, with its own names."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax import nnx

import jaxnet_init as jx


def exact_gelu(x):
    return jax.nn.gelu(x, approximate=False)


class Bert(nn.Module):
    tokens: int = 30522
    width: int = 768
    depth: int = 12
    heads: int = 12
    epsilon: float = 1e-12
    activation: object = exact_gelu
    is_masked: bool = True

    @nn.compact
    def __call__(self, ids, mask):
        x = nn.Embed(self.tokens, self.width)(ids) + nn.Embed(2, self.width)(jnp.zeros_like(ids))
        x += self.param("places", nn.initializers.normal(), (512, self.width))[: ids.shape[1]]
        x = nn.LayerNorm(self.epsilon, use_fast_variance=False)(x)
        mask = mask[:, None, None, :] > 0 if self.is_masked else None
        for _ in range(self.depth):
            x = nn.LayerNorm(self.epsilon)(x + nn.MultiHeadAttention(self.heads)(x, mask=mask))
            hidden = self.activation(nn.Dense(4 * self.width)(x))
            x = nn.LayerNorm(self.epsilon)(x + nn.Dense(self.width)(hidden))
        return x


class ViTBlock(eqx.Module):
    norms: list
    qkv: eqx.nn.Linear
    join: eqx.nn.Linear
    mlp: eqx.nn.MLP
    heads: int = eqx.field(static=True)

    def __init__(self, width, heads, key):
        self.norms, self.heads = [eqx.nn.LayerNorm(width, 1e-12) for _ in range(2)], heads
        self.qkv = eqx.nn.Linear(width, 3 * width, key=key)
        self.join = eqx.nn.Linear(width, width, key=key)
        self.mlp = eqx.nn.MLP(width, width, 4 * width, 1, exact_gelu, key=key)

    def __call__(self, x):
        qkv = jax.vmap(self.qkv)(jax.vmap(self.norms[0])(x)).reshape(len(x), 3, self.heads, -1)
        mixed = jax.nn.dot_product_attention(qkv[:, 0], qkv[:, 1], qkv[:, 2])
        x = x + jax.vmap(self.join)(mixed.reshape(x.shape))
        return x + jax.vmap(self.mlp)(jax.vmap(self.norms[1])(x))


class ViT(eqx.Module):
    patches: eqx.nn.Conv2d
    summary: jax.Array
    places: jax.Array
    blocks: list
    norm: eqx.nn.LayerNorm
    head: eqx.nn.Linear

    def __init__(self, key, width=768, depth=12, heads=12, side=14, patch=16, classes=1000):
        self.patches = eqx.nn.Conv2d(3, width, patch, patch, key=key)
        self.summary, self.places = jnp.zeros((1, width)), jnp.zeros((side**2 + 1, width))
        self.blocks = [ViTBlock(width, heads, key) for _ in range(depth)]
        self.norm = eqx.nn.LayerNorm(width, 1e-12)
        self.head = eqx.nn.Linear(width, classes, key=key)

    def __call__(self, image):
        x = self.patches(image)
        x = jnp.concatenate([self.summary, x.reshape(len(x), -1).T]) + self.places
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x[0]))


class ResNet(nn.Module):
    widths: tuple = (64, 128, 256, 512)
    classes: int = 1000

    @nn.compact
    def __call__(self, x):
        def conv_norm(x, width, size, stride=1):
            x = nn.Conv(width, (size, size), stride, size // 2, use_bias=False)(x)
            return nn.BatchNorm(use_running_average=True)(x)

        x = nn.max_pool(nn.relu(conv_norm(x, 64, 7, 2)), (3, 3), (2, 2), ((1, 1), (1, 1)))
        for width in (width for width in self.widths for _ in range(2)):
            stride = 1 + (width != x.shape[-1])
            shortcut = x if stride == 1 else conv_norm(x, width, 1, 2)
            x = nn.relu(shortcut + conv_norm(nn.relu(conv_norm(x, width, 3, stride)), width, 3))
        return nn.Dense(self.classes)(x.mean((1, 2)))


class Attend(nnx.Module):
    def __init__(self, width, heads, rngs):
        self.heads, self.norm = heads, nnx.LayerNorm(width, epsilon=1e-5, rngs=rngs)
        self.a, self.c, self.d = (nnx.Linear(width, width, rngs=rngs) for _ in range(3))
        self.b = nnx.Linear(width, width, use_bias=False, rngs=rngs)

    def __call__(self, x, context=None, is_causal=False):
        h = self.norm(x)
        context = h if context is None else context
        v, k, q = (
            y.reshape(*y.shape[:2], self.heads, -1)
            for y in (self.c(context), self.b(context), self.a(h))
        )
        return x + self.d(
            jax.nn.dot_product_attention(q, k, v, is_causal=is_causal).reshape(x.shape)
        )


class Whisper(nnx.Module):
    def __init__(self, rngs, tokens=51865, width=384, depth=4, heads=6, frames=1500, steps=448):
        def norm():
            return nnx.LayerNorm(width, epsilon=1e-5, rngs=rngs)

        def block(attentions):
            up, down = (nnx.Linear(*s, rngs=rngs) for s in [(width, 4 * width), (4 * width, width)])
            parts = [Attend(width, heads, rngs) for _ in range(attentions)]
            return nnx.List([*parts, nnx.Sequential(norm(), up, exact_gelu, down)])

        self.stem = nnx.List(
            [nnx.Conv(n, width, 3, s, padding=1, rngs=rngs) for n, s in [(80, 1), (width, 2)]]
        )
        self.frames, self.steps = (nnx.Param(jnp.zeros((n, width))) for n in (frames, steps))
        self.listen, self.speak = (nnx.List([block(n) for _ in range(depth)]) for n in (1, 2))
        self.words, self.heard, self.said = nnx.Embed(tokens, width, rngs=rngs), norm(), norm()

    def __call__(self, sound, ids):
        x = exact_gelu(self.stem[1](exact_gelu(self.stem[0](sound)))) + self.frames[...]
        y = self.words(ids) + self.steps[: ids.shape[1]]
        for attend, mlp in self.listen:
            x = attend(x)
            x = x + mlp(x)
        x = self.heard(x)
        for attend, cross, mlp in self.speak:
            y = cross(attend(y, is_causal=True), x)
            y = y + mlp(y)
        return self.words.attend(self.said(y))


def t5_buckets(steps, is_causal):
    """Exact for near steps and logarithmic up to 128, in 32 buckets."""
    ahead = np.arange(steps) - np.arange(steps)[:, None]
    count, distance = (32, np.maximum(-ahead, 0)) if is_causal else (16, abs(ahead))
    near = count // 2
    far = near + near * np.log(np.maximum(distance, 1) / near) / np.log(128 / near)
    buckets = np.where(distance < near, distance, np.minimum(far.astype(int), count - 1))
    return buckets + 16 * (ahead > 0) * (not is_causal)


class T5(nn.Module):
    @nn.compact
    def __call__(self, ids, answer):
        def attend(x, memory=None, **options):
            h, heads = nn.RMSNorm()(x), functools.partial(nn.DenseGeneral, (8, 64), use_bias=False)
            q, k, v = heads()(h), *(heads()(h if memory is None else memory) for _ in range(2))
            mixed = jax.nn.dot_product_attention(q, k, v, scale=1.0, **options)
            return x + nn.DenseGeneral(512, (-2, -1), use_bias=False)(mixed)

        def stack(x, memory=None):
            is_causal = memory is not None
            bias = nn.Embed(32, 8)(t5_buckets(x.shape[1], is_causal)).transpose(2, 0, 1)[None]
            for _ in range(6):
                x = attend(x, bias=bias, is_causal=is_causal)
                x = attend(x, memory) if is_causal else x
                hidden = nn.relu(nn.Dense(2048, use_bias=False)(nn.RMSNorm()(x)))
                x += nn.Dense(512, use_bias=False)(hidden)
            return nn.RMSNorm()(x)

        tokens = nn.Embed(32128, 512)
        memory = stack(tokens(ids))
        return tokens.attend(stack(tokens(answer), memory) / 512**0.5)


def call_whisper(module, sound, ids):
    return module(sound.mT, decoder_input_ids=ids)


def adopt_linen(model, *args):
    return jx.adopt(model.apply, jax.eval_shape(model.init, jax.random.key(0), *args), *args)


def adopt_nnx(make, *args):
    return jx.adopt(
        lambda model, *args: model(*args), nnx.eval_shape(lambda: make(nnx.Rngs(0))), *args
    )


def adopt_vit(images, **sizes):
    model = eqx.filter_eval_shape(ViT, jax.random.key(0), **sizes)
    return jx.adopt(lambda model, images: jax.vmap(model)(images), model, images)


def output_of(spec, *args):
    params, state = jx.init(spec, jax.random.key(0)), jx.init_state(spec)
    return jax.jit(jx.apply_with_state)(spec, params, state, *args)[0]


def assert_same(ours, theirs):
    theirs = theirs.detach().float().numpy()
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4 * np.abs(theirs).max())


def ids(*shape, below=50, seed=0):
    return np.random.default_rng(seed).integers(3, below, shape)
