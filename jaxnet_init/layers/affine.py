"""What the layers made of kernels and biases share."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxnet_init.base import checks
from jaxnet_init.base.runtime import quicker_on_cpu
from jaxnet_init.base.values import leaf, static
from jaxnet_init.core.param import Param
from jaxnet_init.core.spec import Layer
from jaxnet_init.initializers.protocol import InitializerLike, as_initializer
from jaxnet_init.layers.features import per_feature


class Affine(Layer):
    """A layer with kernels, which default to `lecun_normal()`, and biases, which default to 0.

    Attributes:
        use_bias: whether each kernel has a bias.
        kernel_init: the kernels' initializer. None leaves it to rules, and then to the default.
        bias_init: the biases' initializer, likewise.
    """

    use_bias: bool = static(default=True, check=checks.flag, kw_only=True)
    kernel_init: InitializerLike | None = leaf(default=None, check=as_initializer, kw_only=True)
    bias_init: InitializerLike | None = leaf(default=None, check=as_initializer, kw_only=True)

    def _kernel_and_bias(self, shape: tuple[int, ...], **structure: Any) -> dict[str, Param]:
        kernel = Param(shape, self.kernel_init, **structure)
        return {"kernel": kernel} | ({"bias": self._bias_of(kernel)} if self.use_bias else {})

    def _bias_of(self, kernel: Param) -> Param:
        """A bias for the kernel's outputs, which sees the kernel's fans."""
        fan_in, fan_out = kernel.fans()
        shape = tuple(kernel.shape[axis] for axis in kernel.out_axes)
        return Param(
            shape, self.bias_init, role="bias", fan_in=fan_in, fan_out=fan_out, blocks=kernel.blocks
        )


def add_bias(y: jax.Array, bias: jax.Array | None) -> jax.Array:
    """Add a bias, if there is one, along the last axes."""
    return y if bias is None else y + per_feature(bias, y)


@jax.jit
def affine(x: jax.Array, kernel: jax.Array, bias: jax.Array | None) -> jax.Array:
    """`x @ kernel + bias`, on the last axis of `x` and the first of `kernel`."""
    if x.ndim <= 2 or jax.typeof(x).sharding.mesh.size > 1:
        return add_bias(_product(x, kernel), bias)
    # As one matrix, the input needs no transposed copy in the backward pass.
    rows = affine(jax.lax.collapse(x, 0, -1), kernel, bias)
    return rows.reshape(*x.shape[:-1], *kernel.shape[1:])


@jax.jit
def affine_of_piece(x: jax.Array, kernel: jax.Array, bias: jax.Array | None) -> jax.Array:
    """`affine` for a piece of a sequence, which is often one row and takes as long as its reads."""
    is_one_row = x.size == len(kernel) and jax.typeof(kernel).sharding.mesh.size <= 1
    if not (is_one_row and len(kernel) % 2 == 0 and x.dtype == kernel.dtype == jnp.float32):
        return affine(x, kernel, bias)

    def in_halves() -> jax.Array:
        # XLA would share the columns among its threads, so that none reads memory in order.
        halves = jnp.einsum(
            "hi,hi...->h...", x.reshape(2, -1), kernel.reshape(2, -1, *kernel.shape[1:])
        )
        return halves.sum(0).reshape(*x.shape[:-1], *kernel.shape[1:])

    return add_bias(quicker_on_cpu(lambda: affine(x, kernel, None), in_halves), bias)


def _product(x: jax.Array, kernel: jax.Array) -> jax.Array:
    def product(summed_in: DTypeLike | None = None) -> jax.Array:
        return jnp.tensordot(x, kernel, 1, preferred_element_type=summed_in)

    if not x.dtype == kernel.dtype == jnp.bfloat16:
        return product()
    # XLA uses the CPU's own bfloat16 instructions only for a result in float32.
    return quicker_on_cpu(product, lambda: product(jnp.float32).astype(x.dtype))
