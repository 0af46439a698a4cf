"""One row of the table that every feature reads."""

from typing import Any, Self

import jax.numpy as jnp

from jaxnet_init import initializers
from jaxnet_init.base import checks
from jaxnet_init.base.values import leaf, static
from jaxnet_init.initializers.protocol import Initializer, as_initializer
from jaxnet_init.initializers.target import Target

_DEFAULT_INITS: dict[str, Initializer] = {
    "weight": initializers.lecun_normal(),
    "bias": initializers.zeros,
    "scale": initializers.ones,
    "embedding": initializers.variance_scaling(1.0, "fan_in", "normal"),
    "statistic": initializers.zeros,
}


class Param(Target):
    """What one parameter is. Alone it is also a spec, which yields one array.

    Besides the fields of `Target` (`dtype`, `fan_in`, `fan_out`, `in_axes`, `out_axes`, `groups`,
    `blocks`, `stacked`), it has these.

    Attributes:
        init: an initializer or a `(key, shape, dtype)` function. None leaves the choice to a
            wrapper, and then to the role's default.
        role: `"weight"`, `"bias"`, `"scale"`, `"embedding"`, or `"statistic"` for running state.
        frozen: whether training leaves it alone.

    >>> jx.init(jx.Param((2,), jx.initializers.ones), jax.random.key(0))
    Array([1., 1.], dtype=float32)
    """

    init: Any = leaf(default=None, check=as_initializer)
    role: str = static(default="weight", check=checks.one_of(_DEFAULT_INITS), kw_only=True)
    frozen: bool = static(default=False, check=checks.flag, kw_only=True)

    def fans(self) -> tuple[float | None, float | None]:
        if self.role != "embedding" or not self.slice_shape:
            return super().fans()
        # A lookup reads one row, so the vocabulary has no bearing on the scale.
        features = float(self.slice_shape[-1])
        return self.fan_in or features, self.fan_out or features

    def resolved(self, dtype: Any = None) -> Self:
        """This Param with nothing left open: its own settings, then `dtype`, then the defaults."""
        init = _DEFAULT_INITS[self.role] if self.init is None else self.init
        dtype = jnp.dtype(init.dtype_for(dtype, "float32") if self.dtype is None else self.dtype)
        fan_in, fan_out = self.fans()
        return self._unchecked(init=init, dtype=dtype, fan_in=fan_in, fan_out=fan_out)
