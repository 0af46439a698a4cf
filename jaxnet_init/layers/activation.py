"""Activation functions as layers."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from jaxnet_init.base import checks
from jaxnet_init.base.values import static
from jaxnet_init.core.context import Context
from jaxnet_init.core.spec import Layer

_FROM_JAX = (
    "celu elu gelu hard_sigmoid hard_silu hard_swish hard_tanh identity leaky_relu log_sigmoid "
    "log_softmax mish relu relu6 selu sigmoid silu soft_sign softmax softplus squareplus swish tanh"
)
ACTIVATIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(jax.nn, name) for name in _FROM_JAX.split()},
    "gelu_exact": functools.partial(jax.nn.gelu, approximate=False),
}


def _as_activation(value: Any, name: str) -> Any:
    if callable(value):
        # A name survives pickling as an equal value; a jitted function does not.
        return next((name for name, known in ACTIVATIONS.items() if known is value), value)
    return checks.one_of(ACTIVATIONS)(value, name)


class Activation(Layer):
    """Apply a function, or one of `jax.nn`'s by name.

    `"gelu"` is the tanh form, as in Flax; `"gelu_exact"` is PyTorch's.

    >>> jx.apply(jx.Activation("relu"), {}, jnp.array([-1.0, 2.0])).tolist()
    [0.0, 2.0]
    """

    function: str | Callable[..., Any] = static(check=_as_activation)

    def forward(self, params: Any, x: Any, ctx: Context) -> Any:
        return (ACTIVATIONS[self.function] if isinstance(self.function, str) else self.function)(x)
