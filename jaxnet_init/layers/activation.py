"""Activation functions as layers."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxnet_init.base import checks
from jaxnet_init.base.types import PyTree
from jaxnet_init.base.values import leaf, static
from jaxnet_init.core.context import Context
from jaxnet_init.core.param import Param
from jaxnet_init.core.spec import Layer
from jaxnet_init.core.wiring import Signal, Through
from jaxnet_init.initializers import constant
from jaxnet_init.initializers.protocol import Initializer, InitializerLike, as_initializer
from jaxnet_init.layers.features import per_feature, with_width

type Activate = str | Callable[..., jax.Array]

_FROM_JAX = (
    "celu elu gelu hard_sigmoid hard_silu hard_swish hard_tanh identity leaky_relu log_sigmoid "
    "log_softmax mish relu relu6 selu sigmoid silu soft_sign softmax softplus squareplus swish tanh"
)
ACTIVATIONS: dict[str, Callable[..., jax.Array]] = {
    **{name: getattr(jax.nn, name) for name in _FROM_JAX.split()},
    "gelu_exact": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
}


def as_activation(value: object, name: str) -> Activate:
    """Check a function, or the name of one."""
    if callable(value):
        # A name survives pickling as an equal value; a jitted function does not.
        return next((name for name, known in ACTIVATIONS.items() if known is value), value)
    return checks.one_of(ACTIVATIONS)(value, name)


def activate(function: Activate, x: PyTree) -> PyTree:
    """Apply what `as_activation` returned."""
    return (ACTIVATIONS[function] if isinstance(function, str) else function)(x)


def _as_slope_init(value: object, name: str) -> Initializer:
    return as_initializer(value, name) if callable(value) else constant(checks.finite(value, name))


class Activation(Layer):
    """Apply a function, or one of `jax.nn`'s by name.

    `"gelu"` is the tanh form, as in Flax. `"gelu_tanh"` says so, and `"gelu_exact"` is PyTorch's.

    Attributes:
        function: a function of an array, or a name such as `"relu"`.

    >>> jx.apply(jx.Activation("relu"), {}, jnp.array([-1.0, 2.0])).tolist()
    [0.0, 2.0]
    """

    function: Activate = static(check=as_activation)

    @property
    def _activation(self) -> str:
        return self.function if isinstance(self.function, str) else "custom"

    def wire(self, x: Signal, through: Through) -> Signal:
        return Signal("gate", [x]) if self.function in ("sigmoid", "softmax", "tanh") else x

    def forward(self, params: PyTree, x: PyTree, ctx: Context) -> PyTree:
        return activate(self.function, x)


class PReLU(Layer):
    """`x` where it is positive, else `negative_slope × x`, with a trained slope (He et al., 2015).

    There is one slope, or one for each of `features`. It has the role `scale`, so weight decay
    leaves it alone. It starts at Flax's 0.01, where PyTorch's is 0.25.

    Attributes:
        features: how many slopes there are along the last axis, or None for one.
        negative_slope_init: the slope's first value, or an initializer.

    >>> spec = jx.PReLU(negative_slope_init=0.25)
    >>> jx.apply(spec, jx.init(spec, jax.random.key(0)), jnp.array([-2.0, 2.0])).tolist()
    [-0.5, 2.0]
    """

    features: int | None = static(default=None, check=checks.size)
    negative_slope_init: InitializerLike | None = leaf(
        default=None, check=_as_slope_init, kw_only=True
    )

    def parts(self) -> dict[str, Param]:
        shape = () if self.features is None else (self.features,)
        slope = Param(shape, self.negative_slope_init, role="scale", default_init=constant(0.01))
        return {"negative_slope": slope}

    def forward(self, params: PyTree, x: PyTree, ctx: Context) -> jax.Array:
        x = checks.floats(x, "the input")
        if self.features is not None:
            x = with_width(x, self.features, "features")
        return _leak(x, params["negative_slope"])


@jax.jit
def _leak(x: jax.Array, slope: jax.Array) -> jax.Array:
    return jnp.where(x >= 0, x, x * per_feature(slope.astype(x.dtype), x))
