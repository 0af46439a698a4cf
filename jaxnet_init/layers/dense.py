"""The fully connected layer."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxnet_init.base import checks
from jaxnet_init.base.values import leaf, static
from jaxnet_init.core.context import Context
from jaxnet_init.core.param import Param
from jaxnet_init.core.spec import Layer
from jaxnet_init.initializers.protocol import as_initializer


class Dense(Layer):
    """`x @ kernel + bias` on the last axis, with `kernel` as (in_features, out_features).

    The kernel defaults to `lecun_normal()` and the bias to zeros. The bias sees the layer's fans.

    >>> jx.param_keys(jx.Dense(4, 2, kernel_init=jx.initializers.he_normal()))
    ['kernel', 'bias']
    """

    in_features: int = static(check=checks.size)
    out_features: int = static(check=checks.size)
    use_bias: bool = static(default=True, check=checks.flag, kw_only=True)
    kernel_init: Any = leaf(default=None, check=as_initializer, kw_only=True)
    bias_init: Any = leaf(default=None, check=as_initializer, kw_only=True)

    def parts(self) -> dict[str, Param]:
        fan_in, fan_out = self.in_features, self.out_features
        parts = {"kernel": Param((fan_in, fan_out), self.kernel_init)}
        if self.use_bias:
            parts["bias"] = Param(
                (fan_out,), self.bias_init, role="bias", fan_in=fan_in, fan_out=fan_out
            )
        return parts

    def forward(self, params: Any, x: Any, ctx: Context) -> jax.Array:
        x = x if isinstance(x, jax.Array) else jnp.asarray(x)
        if x.shape[-1:] != (self.in_features,):
            raise ValueError(
                f"the input has shape {x.shape}, but in_features is {self.in_features}; "
                "make in_features and the input's last axis equal"
            )
        return _affine(x, params["kernel"], params["bias"] if self.use_bias else None)


@jax.jit
def _affine(x: jax.Array, kernel: jax.Array, bias: jax.Array | None) -> jax.Array:
    y = jnp.dot(x, kernel)
    return y if bias is None else y + jnp.expand_dims(bias, range(y.ndim - 1))
