"""Networks written in Flax Linen: those of `examples/`, and a plain conv net."""

import functools

import jax.numpy as jnp
from flax import linen as nn


class ResNet(nn.Module):
    depths: tuple[int, ...] = (3, 4, 6, 3)
    width: int = 64
    classes: int = 1000

    @nn.compact
    def __call__(self, x):
        def conv_norm(x, outputs, size, stride=1, scale_init=nn.initializers.ones):
            x = nn.Conv(outputs, (size, size), stride, use_bias=False)(x)
            return nn.BatchNorm(False, momentum=0.9, scale_init=scale_init)(x)

        x = nn.max_pool(nn.relu(conv_norm(x, self.width, 7, 2)), (3, 3), (2, 2), ((1, 1), (1, 1)))
        for stage, depth in enumerate(self.depths):
            for index in range(depth):
                width, stride = self.width << stage, 2 if stage and not index else 1
                y = nn.relu(conv_norm(nn.relu(conv_norm(x, width, 1)), width, 3, stride))
                y = conv_norm(y, 4 * width, 1, scale_init=nn.initializers.zeros)
                x = nn.relu(y + (x if index else conv_norm(x, 4 * width, 1, stride)))
        return nn.Dense(self.classes)(x.mean((1, 2)))


class ConvNet(nn.Module):
    """24 kernels, no two of one shape."""

    dtype: object = jnp.float32

    @nn.compact
    def __call__(self, x):
        for width in range(32, 224, 8):
            x = nn.relu(nn.Conv(width, (3, 3), param_dtype=self.dtype)(x))
        return x


class Block(nn.Module):
    heads: int
    rate: float

    @nn.compact
    def __call__(self, x, _):
        drop, features = functools.partial(nn.Dropout, self.rate, deterministic=False), x.shape[-1]
        mask = nn.make_causal_mask(x[:1, :, 0], dtype=bool)
        x = x + drop()(nn.MultiHeadAttention(self.heads)(nn.LayerNorm()(x), mask=mask))
        hidden = nn.gelu(nn.Dense(4 * features)(nn.LayerNorm()(x)))
        return x + drop()(nn.Dense(features)(hidden)), None


class GPT(nn.Module):
    vocabulary: int
    context: int
    features: int
    heads: int
    depth: int
    rate: float
    scanned: bool = True

    @nn.compact
    def __call__(self, ids):
        tokens = nn.Embed(self.vocabulary, self.features)
        x = tokens(ids) + nn.Embed(self.context, self.features)(jnp.arange(ids.shape[1]))
        x = nn.Dropout(self.rate, deterministic=False)(x)
        if self.scanned:
            streams = {"params": True, "dropout": True}
            blocks = nn.scan(Block, {"params": 0}, split_rngs=streams, length=self.depth)
            x, _ = blocks(self.heads, self.rate)(x, None)
        else:
            for _ in range(self.depth):
                x, _ = Block(self.heads, self.rate)(x, None)
        return tokens.attend(nn.LayerNorm()(x))


class Tagger(nn.Module):
    vocabulary: int
    features: int
    hidden: int
    tags: int
    rate: float

    @nn.compact
    def __call__(self, ids):
        drop = functools.partial(nn.Dropout, self.rate, deterministic=False)
        x = drop()(nn.Embed(self.vocabulary, self.features)(ids))
        directions = [nn.RNN(nn.OptimizedLSTMCell(self.hidden)) for _ in range(2)]
        x = nn.Bidirectional(*directions)(x, seq_lengths=(ids != 0).sum(axis=1))
        return nn.Dense(self.tags)(drop()(x))
