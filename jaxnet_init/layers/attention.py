"""Multi-head attention."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxnet_init.base import checks
from jaxnet_init.base.checks import Scalar
from jaxnet_init.base.errors import located
from jaxnet_init.base.types import PyTree
from jaxnet_init.base.values import leaf, static
from jaxnet_init.core import masks
from jaxnet_init.core.context import Context
from jaxnet_init.core.masks import Mask
from jaxnet_init.core.param import Param
from jaxnet_init.core.side_inputs import OPTIONS
from jaxnet_init.core.spec import Cache, Spec, looks_ahead
from jaxnet_init.core.wiring import Signal, Through
from jaxnet_init.layers import history, mixing
from jaxnet_init.layers.affine import Affine
from jaxnet_init.layers.features import as_sequence
from jaxnet_init.layers.heads import Settings, room, run_heads


class MultiHeadAttention(Affine):
    """Attention over (batch, time, features), as in Vaswani et al. (2017).

    As in Flax, `query`, `key` and `value` have kernels of (features, heads, head_dim), and `out`
    has (heads, head_dim, features). Masked steps are not attended to, take up no position, and
    give zeros.

    Attributes:
        features: the width of the input and of the output.
        num_heads: how many heads the queries have.
        causal: whether a step sees only itself and earlier ones.
        dropout_rate: for the attention weights, each with a draw of its own, as in PyTorch.
        num_kv_heads: how many heads the keys and values have, if groups of queries share them.
        head_dim: the size of a head. It defaults to `features / num_heads`.
        rope_theta: the base of rotary positions, such as 10000. They turn the two halves of each
            head against each other, as in `transformers`.
        qk_norm: whether an RMS norm is applied to each head of the queries and keys, before that.
        norm_epsilon: the epsilon of that norm.
        window: a step sees only those that are fewer than this many steps away.
        context: the name of the side input that the keys and values come from. Its mask, if it
            has one, is the side input of that name with `_mask` added.
        context_features: the width of that input. It defaults to `features`.
        fused: whether half precision may use cuDNN's fused kernel on an NVIDIA GPU. That kernel
            has no forward-mode derivative and no second one.

    >>> table = jx.describe(jx.MultiHeadAttention(256, 8, num_kv_heads=2))
    >>> table["query/kernel"].shape, table["key/kernel"].shape, table["key/kernel"].fan_in
    ((256, 8, 32), (256, 2, 32), 256.0)
    """

    features: int = static(check=checks.size)
    num_heads: int = static(check=checks.size)
    causal: bool = static(default=False, check=checks.flag, kw_only=True)
    dropout_rate: Scalar | None = leaf(default=None, check=checks.probability, kw_only=True)
    num_kv_heads: int | None = static(default=None, check=checks.size, kw_only=True)
    head_dim: int | None = static(default=None, check=checks.size, kw_only=True)
    rope_theta: float | None = static(default=None, check=checks.positive, kw_only=True)
    qk_norm: bool = static(default=False, check=checks.flag, kw_only=True)
    norm_epsilon: float = static(default=1e-6, check=checks.non_negative, kw_only=True)
    window: int | None = static(default=None, check=checks.size, kw_only=True)
    context: str | None = static(default=None, check=checks.text, kw_only=True)
    context_features: int | None = static(default=None, check=checks.size, kw_only=True)
    fused: bool = static(default=True, check=checks.flag, kw_only=True)

    def check(self) -> None:
        if self.head_dim is None and self.features % self.num_heads:
            raise ValueError(
                f"num_heads is {self.num_heads}; make it divide features, {self.features}, "
                "or state head_dim"
            )
        shared, size = self._shared_heads
        if self.num_heads % shared:
            raise ValueError(
                f"num_kv_heads is {shared}; make it divide num_heads, {self.num_heads}"
            )
        if self.rope_theta is not None and size % 2:
            raise ValueError(f"a head has size {size}, but rope_theta turns pairs; make it even")
        if self.context in (*OPTIONS, "state", "cache", "x", ""):
            raise ValueError(f"context is {self.context!r}, which apply takes itself; use 'memory'")
        if self.context is None and self.context_features is not None:
            raise ValueError("context_features is set without context; name the side input too")
        by_place = [name for name in ("causal", "rope_theta", "window") if getattr(self, name)]
        if self.context is not None and by_place:
            raise ValueError(
                f"{by_place[0]} compares places in one sequence, but context names another; "
                "leave out one of the two"
            )

    @property
    def may_draw(self) -> bool:
        return self.dropout_rate is not None or super().may_draw

    @property
    def _shared_heads(self) -> tuple[int, int]:
        """How many heads the keys and values have, and their size."""
        return self.num_kv_heads or self.num_heads, self.head_dim or self.features // self.num_heads

    def parts(self) -> dict[str, Spec]:
        def split(*shape: int) -> dict[str, Param]:
            return self._kernel_and_bias(shape, in_axes=0, out_axes=(1, 2))

        size = self._shared_heads[1]
        shared = split(self.context_features or self.features, *self._shared_heads)
        out = self._kernel_and_bias((self.num_heads, size, self.features), in_axes=(0, 1))
        norms = ("query_norm", "key_norm") if self.qk_norm else ()
        return {
            "query": split(self.features, self.num_heads, size),
            **{"key": shared, "value": shared, "out": out},
            **{name: {"scale": Param((size,), role="scale")} for name in norms},
        }

    def wire(self, x: Signal, through: Through) -> Signal:
        attention = Signal("gate", [through("query", x) * through("key", x)])
        return through("out", attention * through("value", x))

    def init_cache(self, batch: int, length: int, dtype: np.dtype) -> Cache:
        if self.context is not None:
            return {}
        if not self.causal:
            raise looks_ahead("each step attends to later ones; pass causal=True")
        (heads, size), steps = self._shared_heads, history.no_steps(batch)
        if self.window is None:
            shape, counts = (batch, heads, length, size), {"steps": steps}
        else:
            shape = batch, min(length, self.window - 1), heads, size
            counts = {"steps": steps, "length": steps + length}
        return {"keys": jnp.zeros(shape, dtype), "values": jnp.zeros(shape, dtype), **counts}

    def check_cache(self, cache: Cache) -> None:
        repair = "give jx.init_cache a greater length"
        history.check_room(cache["steps"], room(cache, self.window), repair)

    def forward(self, params: PyTree, x: PyTree, ctx: Context) -> jax.Array:
        x = as_sequence(x, self.features, "features", ctx.mask)
        key = ctx.key() if ctx.train and self.dropout_rate is not None else None
        names = ("keys", "values", "steps", "length")[: 4 if self.window else 3]
        cache = {n: ctx.cached(n) for n in names if ctx.has_cache and self.context is None}
        reach = mixing.Reach(self.causal, self.window)
        settings = Settings(reach, self.rope_theta, self.norm_epsilon, self.fused, ctx.has_cache)
        context = self._context(x, ctx)
        y, cache = run_heads(params, x, ctx.mask, context, cache, key, self.dropout_rate, settings)
        for name, array in cache.items():
            ctx.keep(name, array)
        return y

    def _context(self, x: jax.Array, ctx: Context) -> tuple[jax.Array, Mask] | None:
        if self.context is None:
            return None
        source, mask = ctx.inputs[self.context], ctx.inputs.get(f"{self.context}_mask")
        with located(f"{ctx.node.place}: the side input {self.context!r}"):
            if source is None:
                raise TypeError("it is None; pass an array of (batch, time, features)")
            width = self.context_features or self.features
            source = as_sequence(source, width, "context_features", None)
            if len(source) != len(x):
                raise ValueError(f"its shape is {source.shape}; give it the batch of {x.shape}")
            return masks.spoiled(source, mask), None if mask is None else masks.as_mask(
                mask, source
            )
