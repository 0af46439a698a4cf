"""Tables of vectors, looked up by token or by position."""

import jax
import numpy as np

from jaxnet_init.base import checks
from jaxnet_init.base.runtime import sharded_like_batch
from jaxnet_init.base.types import PyTree
from jaxnet_init.base.values import leaf, static
from jaxnet_init.core import masks
from jaxnet_init.core.context import Context
from jaxnet_init.core.param import Param
from jaxnet_init.core.spec import Cache, Layer
from jaxnet_init.initializers.protocol import InitializerLike, as_initializer
from jaxnet_init.layers import history
from jaxnet_init.layers.features import as_sequence, per_feature


class _Table(Layer):
    """What the layers that look vectors up share.

    Attributes:
        num: how many vectors there are.
        features: the length of each.
        embedding_init: the table's initializer.
    """

    num: int = static(check=checks.size)
    features: int = static(check=checks.size)
    embedding_init: InitializerLike | None = leaf(default=None, check=as_initializer, kw_only=True)

    def parts(self) -> dict[str, Param]:
        shape = (self.num, self.features)
        return {"embedding": Param(shape, self.embedding_init, role="embedding")}


class Embedding(_Table):
    """Look integer ids up in a table of (num, features). An id outside [0, num) gives NaN.

    The table defaults to a normal with standard deviation 1 / √features. Both fans are `features`.

    >>> spec = jx.Embedding(10, 4)
    >>> rows = jx.apply(spec, jx.init(spec, jax.random.key(0)), jnp.array([9, 10, -1]))
    >>> jnp.isnan(rows).all(axis=1).tolist()
    [False, True, True]
    """

    is_precise = True  # or the gradients of a frequent token would be summed in half precision

    def forward(self, params: PyTree, x: PyTree, ctx: Context) -> jax.Array:
        ids = checks.as_array(x)
        if ids.dtype.kind not in "iu":
            raise TypeError(f"the input has dtype {ids.dtype}; pass integer token ids")
        return _look_up(params["embedding"], ids)


class PositionEmbedding(_Table):
    """Add a trained vector to each step of (batch, time, features), by its place in the sequence.

    There are `num` places. Masked steps take none, so padding on the left shifts nothing.
    """

    def init_cache(self, batch: int, length: int, dtype: np.dtype) -> Cache:
        return {"steps": history.no_steps(batch)}

    def check_cache(self, cache: Cache) -> None:
        history.check_room(cache["steps"], self.num, "raise num")

    def forward(self, params: PyTree, x: PyTree, ctx: Context) -> jax.Array:
        x, table = as_sequence(x, self.features, "features", ctx.mask), params["embedding"]
        if (steps := x.shape[1]) > self.num:
            raise ValueError(
                f"the input has {steps} steps, but num is {self.num}; shorten it, or raise num"
            )
        if not (ctx.has_cache or masks.has_steps(ctx.mask)):
            return x + per_feature(table[:steps], x)
        places, count = history.places(x, ctx.mask, ctx.cached("steps") if ctx.has_cache else None)
        if ctx.has_cache:
            ctx.keep("steps", count)
        return x + masks.blank(_look_up(table, places), ctx.mask)


@jax.jit
def _look_up(table: jax.Array, ids: jax.Array) -> jax.Array:
    def rows(ids: jax.Array, table: jax.Array) -> jax.Array:
        return table.at[ids].get(mode="fill", wrap_negative_indices=False)

    return sharded_like_batch(rows, ids, table)
