"""The fully connected layer."""

import jax
import jax.numpy as jnp

from jaxnet_init.base import checks
from jaxnet_init.base.runtime import is_eager
from jaxnet_init.base.types import PyTree
from jaxnet_init.base.values import static
from jaxnet_init.core.context import Context
from jaxnet_init.core.param import Param
from jaxnet_init.core.paths import join
from jaxnet_init.layers.affine import Affine, add_bias, affine, affine_of_piece
from jaxnet_init.layers.features import with_width


class Dense(Affine):
    """`x @ kernel + bias` on the last axis, with `kernel` as (in_features, out_features).

    The kernel defaults to `lecun_normal()` and the bias to zeros. The bias sees the layer's fans.

    Attributes:
        in_features, out_features: the length of the last axis of the input and of the output.

    >>> jx.param_keys(jx.Dense(4, 2, kernel_init=jx.initializers.he_normal()))
    ['kernel', 'bias']
    """

    in_features: int = static(check=checks.size)
    out_features: int = static(check=checks.size)

    def parts(self) -> dict[str, Param]:
        return self._kernel_and_bias((self.in_features, self.out_features))

    def forward(self, params: PyTree, x: PyTree, ctx: Context) -> jax.Array:
        x = with_width(x, self.in_features, "in_features")
        kernel, bias = params["kernel"], params.get("bias")
        is_transposed = ctx.transposed and join(ctx.path, "kernel") in ctx.transposed
        if is_transposed and x.size == self.in_features and not is_eager():
            # For one row, XLA on CPU would carry the transposition out. This second one undoes it.
            return add_bias(jnp.inner(x, kernel.T), bias)
        return (affine_of_piece if ctx.has_cache else affine)(x, kernel, bias)
