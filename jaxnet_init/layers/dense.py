"""The fully connected layer."""

import jax

from jaxnet_init.base import checks
from jaxnet_init.base.types import PyTree
from jaxnet_init.base.values import static
from jaxnet_init.core.context import Context
from jaxnet_init.core.param import Param
from jaxnet_init.layers.affine import Affine, affine
from jaxnet_init.layers.features import with_width


class Dense(Affine):
    """`x @ kernel + bias` on the last axis, with `kernel` as (in_features, out_features).

    The kernel defaults to `lecun_normal()` and the bias to zeros. The bias sees the layer's fans.

    >>> jx.param_keys(jx.Dense(4, 2, kernel_init=jx.initializers.he_normal()))
    ['kernel', 'bias']
    """

    in_features: int = static(check=checks.size)
    out_features: int = static(check=checks.size)

    def parts(self) -> dict[str, Param]:
        return self._kernel_and_bias((self.in_features, self.out_features))

    def forward(self, params: PyTree, x: PyTree, ctx: Context) -> jax.Array:
        x = with_width(x, self.in_features, "in_features")
        return affine(x, params["kernel"], params.get("bias"))
