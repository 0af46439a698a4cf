"""Dropout as a layer."""

from typing import Any

import jax

from jaxnet_init.base import checks
from jaxnet_init.base.checks import Scalar
from jaxnet_init.base.values import leaf, static
from jaxnet_init.core.context import Context
from jaxnet_init.core.spec import Layer
from jaxnet_init.dropout.alpha import alpha_dropout
from jaxnet_init.dropout.selu import STANDARD, as_fixed_point


class AlphaDropout(Layer):
    """`alpha_dropout` in training, with the key `key_for(key, path)`; otherwise nothing.

    >>> x = jnp.ones(3)
    >>> jx.apply(jx.AlphaDropout(1.0), {}, x, key=jax.random.key(0), train=True).tolist()
    [0.0, 0.0, 0.0]
    """

    rate: Scalar = leaf(check=checks.probability)
    broadcast_dims: tuple[int, ...] = static(default=(), check=checks.integers, kw_only=True)
    fixed_point: tuple[float, float] = static(default=STANDARD, check=as_fixed_point, kw_only=True)

    def forward(self, params: Any, x: Any, ctx: Context) -> jax.Array:
        return alpha_dropout(
            ctx.key() if ctx.train else None,
            x,
            self.rate,
            train=ctx.train,
            broadcast_dims=self.broadcast_dims,
            fixed_point=self.fixed_point,
        )
