"""Multi-head self-attention."""

import functools
import math

import jax
import jax.numpy as jnp

from jaxnet_init.base import checks
from jaxnet_init.base.checks import Scalar
from jaxnet_init.base.runtime import working_dtype
from jaxnet_init.base.types import PyTree
from jaxnet_init.base.values import leaf, static
from jaxnet_init.core import masks
from jaxnet_init.core.context import Context
from jaxnet_init.core.param import Param
from jaxnet_init.core.spec import Spec
from jaxnet_init.core.wiring import Signal, Through
from jaxnet_init.layers.affine import Affine, affine
from jaxnet_init.layers.features import as_sequence, promoted
from jaxnet_init.noise.plain import dropout


class MultiHeadAttention(Affine):
    """Self-attention over (batch, time, features), as in Vaswani et al. (2017).

    As in Flax, `query`, `key` and `value` have kernels of (features, heads, features / heads), and
    `out` has (heads, features / heads, features). All fans are `features`. Masked steps are not
    attended to, and give zeros.

    Attributes:
        causal: whether a step sees only itself and earlier ones.
        dropout_rate: for the attention weights, each with a draw of its own, as in PyTorch.

    >>> kernel = jx.describe(jx.MultiHeadAttention(256, 8))["query/kernel"]
    >>> kernel.shape, kernel.fan_in
    ((256, 8, 32), 256.0)
    """

    features: int = static(check=checks.size)
    num_heads: int = static(check=checks.size)
    causal: bool = static(default=False, check=checks.flag, kw_only=True)
    dropout_rate: Scalar | None = leaf(default=None, check=checks.probability, kw_only=True)

    def check(self) -> None:
        if self.features % self.num_heads:
            raise ValueError(
                f"num_heads is {self.num_heads}; make it divide features, {self.features}"
            )

    @property
    def may_draw(self) -> bool:
        return self.dropout_rate is not None or super().may_draw

    def parts(self) -> dict[str, Spec]:
        heads = (self.num_heads, self.features // self.num_heads)
        split = self._kernel_and_bias((self.features, *heads), in_axes=0, out_axes=(1, 2))
        join: dict[str, Param] = self._kernel_and_bias((*heads, self.features), in_axes=(0, 1))
        return {"query": split, "key": split, "value": split, "out": join}

    def wire(self, x: Signal, through: Through) -> Signal:
        attention = Signal("gate", [through("query", x) * through("key", x)])
        return through("out", attention * through("value", x))

    def forward(self, params: PyTree, x: PyTree, ctx: Context) -> jax.Array:
        x = as_sequence(x, self.features, "features", ctx.mask)
        key = ctx.key() if ctx.train and self.dropout_rate is not None else None
        return _attend(params, x, ctx.mask, key, self.dropout_rate, self.causal)


@functools.partial(jax.jit, static_argnames="causal")
def _attend(
    params: PyTree,
    x: jax.Array,
    mask: masks.Mask,
    key: jax.Array | None,
    rate: Scalar,
    causal: bool,
) -> jax.Array:
    def project(name: str, x: jax.Array) -> jax.Array:
        kernel = params[name]["kernel"]
        if name == "out":
            x, kernel = jax.lax.collapse(x, 2), jax.lax.collapse(kernel, 0, 2)
        return affine(x, kernel, params[name].get("bias"))

    params, x = promoted(params, masks.blank(x, mask))
    queries, keys, values = (project(name, x) for name in ("query", "key", "value"))
    queries = queries / math.sqrt(queries.shape[-1])
    wide = working_dtype(x.dtype)
    logits = jnp.einsum("bqhd,bkhd->bhqk", queries, keys, preferred_element_type=wide)
    # Not -inf, which would give NaN to a masked step that sees nothing.
    unseen = jnp.finfo(wide).min
    if causal:
        logits = jnp.where(jnp.tri(x.shape[1], dtype=bool)[None, None], logits, unseen)
    if mask is not None and masks.has_steps(mask):
        logits = jnp.where(mask[:, None, None], logits, unseen)
    weights = jax.nn.softmax(logits)
    if key is not None:
        weights = dropout(key, weights, rate)
    mixed = jnp.einsum("bhqk,bkhd->bqhd", weights.astype(x.dtype), values)
    return masks.blank(project("out", mixed), mask)
