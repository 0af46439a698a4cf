"""Random models, each written twice: as a spec, and as a function that uses nothing of ours.

Both take the same tree of arrays. Each layer of the function is spelt in one of the ways that
people write it, in plain JAX or in Flax. Signals have the shape (batch, time, features).
"""

import functools
import math
import operator
import random
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jax import lax

import jaxnet_init as jx

EPSILON, VOCABULARY = 1e-3, 11


class Twin(NamedTuple):
    spec: jx.Layer | jx.Wrapper
    fn: Callable


def _linen(module, **options):
    return lambda p, x: module.apply({"params": p}, x, **options)


def _each_step(fn):
    return lambda p, x: jax.vmap(jax.vmap(functools.partial(fn, p)))(x)


class Twins:
    """Makes twins from a seed.

    Attributes:
        spellings: the choices that were made, for the message of a failure.
        may_be_ambiguous: whether there may be sums of which only a spec can say which term is the
            shortcut, or which layer ends the branch.
    """

    def __init__(self, seed, *, may_be_ambiguous):
        self.random, self.spellings = random.Random(seed), []
        self.may_be_ambiguous = may_be_ambiguous
        self.pick = self.random.choice
        # Equal sizes are likely, so that no axis can be known by its length.
        self.batch, self.steps = self.pick([3, 4, 8]), self.pick([4, 5, 8])

    def model(self, depth):
        """A twin, and a batch for it."""
        width, data = self.pick([4, 8]), np.random.default_rng(0)
        if self.pick([True, False]):
            stem, x = self.embedding(width), data.integers(VOCABULARY, size=self._grid, dtype="i4")
        else:
            stem, x = self.dense(6, width), data.standard_normal((*self._grid, 6), np.float32)
        body = [self.block(width, depth) for _ in range(2)]
        return self.chain(stem, *body, self.dense(width, 3)), x

    @property
    def _grid(self):
        return self.batch, self.steps

    def _spelt(self, what, **ways):
        way = self.pick(list(ways))
        self.spellings.append(f"{what}:{way}")
        return ways[way]

    def block(self, width, depth):
        """Anything that keeps the width."""
        layers = [self.mlp, self.conv, self.attention, self.norm, self.recurrent, self.positions]
        if not depth or self.random.random() < 0.2:
            return self.pick([*layers, self.mlp, self.conv, self.norm])(width)
        nests = [self.residual, self.residual, self.parallel, self.stack, self.pair]
        spec, fn = self.pick(nests)(width, depth - 1)
        return Twin(spec, self._spelt("call", plain=fn, jit=jax.jit(fn), remat=jax.checkpoint(fn)))

    def dense(self, inputs, outputs):
        product = self._spelt(
            "dense",
            matmul=lambda x, w: x @ w,
            einsum=lambda x, w: jnp.einsum("io,...i->...o", w, x),
            tensordot=lambda x, w: jnp.tensordot(x, w, 1),
            transposed=lambda x, w: (w.T @ x.mT).mT,
            folded=lambda x, w: (x.reshape(-1, inputs) @ w).reshape(*x.shape[:-1], outputs),
            mapped=lambda x, w: _each_step(lambda w, x: w.T @ x)(w, x),
            vecmat=jnp.vecmat,
            linen=None,
        )

        # A folded product would be measured with each step as an example.
        has_bias = self.random.random() < 0.7 or self.spellings[-1] == "dense:folded"

        def fn(p, x):
            return p["bias"] + product(x, p["kernel"]) if has_bias else product(x, p["kernel"])

        spec = jx.Dense(inputs, outputs, use_bias=has_bias)
        return Twin(spec, fn if product else _linen(nn.Dense(outputs, has_bias)))

    def activation(self):
        name = self.pick(["relu", "tanh", "silu", "elu", "gelu_tanh", "leaky_relu"])
        return Twin(
            jx.Activation(name), lambda _, x: getattr(jax.nn, name.removesuffix("_tanh"))(x)
        )

    def mlp(self, width):
        hidden = self.pick([width, 12])
        return self.chain(self.dense(width, hidden), self.activation(), self.dense(hidden, width))

    def conv(self, width):
        size, groups, dilation = self.pick([1, 2, 3]), self.pick([1, 2, width]), self.pick([1, 2])
        padding, reach = self.pick(["SAME", "CAUSAL"]), dilation * (size - 1)
        pads = (reach, 0) if padding == "CAUSAL" else (reach // 2, reach - reach // 2)
        conv = functools.partial(
            lax.conv_general_dilated,
            window_strides=(1,),
            rhs_dilation=(dilation,),
            feature_group_count=groups,
        )

        def channels_last(p, x):
            x, layout = jnp.pad(x, ((0, 0), pads, (0, 0))), ("NWC", "WIO", "NWC")
            return conv(x, p["kernel"], padding="VALID", dimension_numbers=layout) + p["bias"]

        def channels_first(p, x):
            return (conv(x.mT, p["kernel"].T, padding=[pads]) + p["bias"][:, None]).mT

        def mapped(p, x):
            return jax.vmap(lambda x: channels_first(p, x[None])[0])(x)

        linen = _linen(nn.Conv(width, (size,), 1, padding, 1, dilation, groups))
        return Twin(
            jx.Conv(width, width, (size,), padding=padding, dilation=dilation, groups=groups),
            self._spelt(
                "conv", last=channels_last, first=channels_first, mapped=mapped, linen=linen
            ),
        )

    def norm(self, width):
        divided = self._spelt(
            "root",
            sqrt=lambda x, var: x / jnp.sqrt(var + EPSILON),
            rsqrt=lambda x, var: x * lax.rsqrt(var + EPSILON),
            inverse=lambda x, var: (1 / jnp.sqrt(var + EPSILON)) * x,
            reciprocal=lambda x, var: x * jnp.reciprocal(jnp.sqrt(var + EPSILON)),
            power=lambda x, var: x * (var + EPSILON) ** -0.5,
            root=lambda x, var: x / (var + EPSILON) ** 0.5,
        )

        def standard(x, axes):
            return divided(x - x.mean(axes, keepdims=True), x.var(axes, keepdims=True))

        def layer(p, x):
            return standard(x, -1) * p["scale"] + p["bias"]

        def group(p, x):
            grouped = standard(x.reshape(*x.shape[:2], 2, -1), (1, 3))
            return p["bias"] + p["scale"] * grouped.reshape(x.shape)

        def rms(p, x):
            return p["scale"] * divided(x, (x * x).mean(-1, keepdims=True))

        def running(p, x):
            return divided(x - p["mean"], p["var"]) * p["scale"] + p["bias"]

        def standardized(p, x):
            return jax.nn.standardize(x, epsilon=EPSILON) * p["scale"] + p["bias"]

        kind, fn = self._spelt(
            "norm",
            layer=(jx.LayerNorm, layer),
            mapped=(jx.LayerNorm, _each_step(layer)),
            standardize=(jx.LayerNorm, standardized),
            linen=(jx.LayerNorm, _linen(nn.LayerNorm(EPSILON))),
            rms=(jx.RMSNorm, rms),
            linen_rms=(jx.RMSNorm, _linen(nn.RMSNorm(EPSILON))),
            group=(functools.partial(jx.GroupNorm, num_groups=2), group),
            linen_group=(
                functools.partial(jx.GroupNorm, num_groups=2),
                _linen(nn.GroupNorm(2, epsilon=EPSILON)),
            ),
            running=(jx.BatchNorm, running),
        )
        return Twin(kind(width, epsilon=EPSILON), fn)

    def embedding(self, width):
        fn = self._spelt(
            "embedding",
            index=lambda p, ids: p["embedding"][ids],
            take=lambda p, ids: jnp.take(p["embedding"], ids, axis=0),
            mapped=_each_step(lambda p, token: p["embedding"][token]),
            linen=_linen(nn.Embed(VOCABULARY, width)),
        )
        return Twin(jx.Embedding(VOCABULARY, width), fn)

    def positions(self, width):
        rows = self._spelt(
            "positions",
            cut=lambda table: table[: self.steps],
            index=lambda table: table[jnp.arange(self.steps)],
        )
        spec = jx.PositionEmbedding(self.pick([self.steps, 9]), width)
        return Twin(spec, lambda p, x: x + rows(p["embedding"]))

    def attention(self, width):
        heads, causal = self.pick([1, 2]), self.pick([True, False])
        seen = np.tri(self.steps, dtype=bool) | (not causal)

        def by_hand(logits):
            powers = jnp.exp(logits - logits.max(-1, keepdims=True))
            return powers / powers.sum(-1, keepdims=True)

        softmax = self._spelt(
            "softmax",
            where=lambda logits: jax.nn.softmax(jnp.where(seen, logits, -jnp.inf)),
            added=lambda logits: jax.nn.softmax(logits + np.where(seen, 0, -1e30).astype("f4")),
            option=lambda logits: jax.nn.softmax(logits, where=seen),
            by_hand=lambda logits: by_hand(jnp.where(seen, logits, -1e30)),
            log=lambda logits: jnp.exp(jax.nn.log_softmax(jnp.where(seen, logits, -1e30))),
        )

        def einsums(q, k, v):
            logits = jnp.einsum("bqhd,bkhd->bhqk", q, k) / math.sqrt(width // heads)
            return jnp.einsum("bhqk,bkhd->bqhd", softmax(logits), v)

        def one_head(q, k, v):
            return softmax(q * (width // heads) ** -0.5 @ k.T) @ v

        attend = self._spelt(
            "attention",
            einsums=einsums,
            mapped=jax.vmap(jax.vmap(one_head, 1, 1)),
            jax=functools.partial(jax.nn.dot_product_attention, is_causal=causal),
            linen=None,
        )

        def fn(p, x):
            q, k, v = (
                jnp.einsum("btf,fhd->bthd", x, p[name]["kernel"]) + p[name]["bias"]
                for name in ("query", "key", "value")
            )
            mixed = attend(q, k, v)
            return jnp.einsum("bthd,hdf->btf", mixed, p["out"]["kernel"]) + p["out"]["bias"]

        linen = _linen(nn.MultiHeadAttention(heads), mask=seen[None, None] if causal else None)
        return Twin(jx.MultiHeadAttention(width, heads, causal=causal), fn if attend else linen)

    def recurrent(self, width):
        def rnn(fed, back, h, c):
            return jnp.tanh(fed + back), c

        def lstm(fed, back, h, c):
            i, f, g, o = jnp.split(fed + back, 4, -1)
            c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
            return jax.nn.sigmoid(o) * jnp.tanh(c), c

        kind, cell = self._spelt("cell", rnn=(jx.RNN, rnn), lstm=(jx.LSTM, lstm))
        is_inside = self._spelt("projection", inside=True, before=False)

        def over_time(p, xs):
            def feed(x):
                return x @ p["kernel"] + p["bias"]

            def step(carry, x):
                carry = cell(feed(x) if is_inside else x, carry[0] @ p["recurrent_kernel"], *carry)
                return carry, carry[0]

            return lax.scan(step, (jnp.zeros(xs.shape[1:]),) * 2, xs if is_inside else feed(xs))[1]

        fn = self._spelt(
            "time",
            swapped=lambda p, x: over_time(p, x.swapaxes(0, 1)).swapaxes(0, 1),
            mapped=jax.vmap(over_time, (None, 0)),
        )
        return Twin(kind(width, width), fn)

    def chain(self, *twins):
        def fn(p, x):
            for name, twin in zip("abcd", twins, strict=False):
                x = twin.fn(p.get(name, {}), x)
            return x

        return Twin(jx.Sequential(*_named(twins)), fn)

    def pair(self, width, depth):
        return self.chain(self.block(width, depth), self.block(width, depth))

    def residual(self, width, depth):
        start, body = len(self.spellings), self.block(width, depth)
        is_projected = self.may_be_ambiguous and self.random.random() < 0.3
        shortcut = self.dense(width, width) if is_projected else None
        # A stack has no last layer, unless it is unrolled. A branch that only adds is a plain sum.
        is_odd = any(
            way.startswith(("stack:unrolled", "positions")) for way in self.spellings[start:]
        )
        if is_odd and not self.may_be_ambiguous:
            body = self.chain(body, self.mlp(width))
        add = self._spelt("residual", after=operator.add, before=lambda x, y: y + x)

        def fn(p, x):
            kept = shortcut.fn(p["shortcut"], x) if shortcut else x
            return add(kept, body.fn(p["body"], x))

        return Twin(jx.Residual(body.spec, shortcut and shortcut.spec), fn)

    def parallel(self, width, depth):
        branches = [self.block(width, depth) for _ in range(2)]
        sums = {
            "add": ("add", sum),
            "mean": ("mean", lambda ys: (ys[0] + ys[1]) / 2),
            "stacked": ("mean", lambda ys: jnp.stack(ys).mean(0)),
        }
        merge, merged = self._spelt(
            "merge",
            concat=("concat", lambda ys: jnp.concatenate(ys, -1)),
            mul=("mul", math.prod),
            **sums if self.may_be_ambiguous else {},
        )
        both = Twin(
            jx.Parallel(*_named(branches), merge=merge),
            lambda p, x: merged(
                [each.fn(p[at], x) for at, each in zip("ab", branches, strict=True)]
            ),
        )
        return self.chain(both, self.dense(2 * width, width)) if merge == "concat" else both

    def stack(self, width, depth):
        (spec, inner), n = self.block(width, depth), self.pick([2, 3, 4])

        def scanned(p, x):
            return lax.scan(lambda x, p: (inner(p, x), None), x, p)[0]

        def indexed(p, index, x):
            return inner(jax.tree.map(lambda array: array[index], p), x)

        def counted(p, x):
            return lax.fori_loop(0, n, functools.partial(indexed, p), x)

        def unrolled(p, x):
            return functools.reduce(lambda x, index: indexed(p, index, x), range(n), x)

        fn = self._spelt("stack", scan=scanned, fori=counted, unrolled=unrolled)
        return Twin(jx.Repeat(spec, n), fn)


def _named(twins):
    return [twin.spec.replace(name=name) for name, twin in zip("abcd", twins, strict=False)]
