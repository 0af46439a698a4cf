"""Mixed precision."""

from collections.abc import Callable

import jax
import numpy as np
from jax.typing import DTypeLike

from jaxnet_init.base import checks
from jaxnet_init.base.types import PyTree
from jaxnet_init.base.values import static
from jaxnet_init.core.context import Context
from jaxnet_init.core.precision import cast
from jaxnet_init.core.spec import Cache, Wrapper


class ComputeDtype(Wrapper):
    """Run a spec in another dtype. Its parameters, gradients and statistics keep their own.

    Inputs, side inputs and parameters are cast as each layer takes them, so an inner `ComputeDtype`
    keeps its part in full precision. Integers stay as they are. Norms, softmaxes and recurrent
    states still work in float32.

    Attributes:
        dtype: a float dtype, such as `jnp.bfloat16`. The output has it too.

    >>> spec = jx.ComputeDtype(jx.Dense(4, 2), jnp.bfloat16)
    >>> params = jx.init(spec, jax.random.key(0))
    >>> params["kernel"].dtype.name, jx.apply(spec, params, jnp.ones(4)).dtype.name
    ('float32', 'bfloat16')
    """

    dtype: DTypeLike = static(check=checks.dtype)

    def check(self) -> None:
        if not checks.is_float(dtype := np.dtype(self.dtype)) or dtype.itemsize < 2:
            raise ValueError(f"dtype is {self.dtype}; pass a float of 16 bits or more")

    def forward(self, params: PyTree, x: PyTree, ctx: Context) -> PyTree:
        if jax.dtypes.canonicalize_dtype(dtype := np.dtype(self.dtype)) != dtype:
            raise ValueError(f"ComputeDtype asks for {dtype}; turn on jax_enable_x64 first")
        inputs = ctx.inputs.read_as(dtype)
        return super().forward(params, cast(x, dtype), ctx.replace(dtype=dtype, inputs=inputs))

    def _cache_around(self, inside: Callable[[np.dtype], Cache], dtype: np.dtype) -> Cache:
        return inside(np.dtype(self.dtype))
