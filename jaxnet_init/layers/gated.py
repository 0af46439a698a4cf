"""The gated feed-forward block of today's transformers."""

import jax

from jaxnet_init.base import checks
from jaxnet_init.base.types import PyTree
from jaxnet_init.base.values import static
from jaxnet_init.core.context import Context
from jaxnet_init.core.spec import Spec
from jaxnet_init.core.wiring import Signal, Through
from jaxnet_init.layers.activation import Activate, Activation, as_activation
from jaxnet_init.layers.affine import Affine
from jaxnet_init.layers.dense import Dense


class GatedMLP(Affine):
    """`down(activation(gate(x)) * up(x))`, of three `Dense` layers (Shazeer, 2020).

    Attributes:
        features: the width of the input and of the output.
        hidden: the width between the layers.
        activation: a function or its name, as for `Activation`.
        use_bias: whether the three layers have biases.

    >>> jx.param_keys(jx.GatedMLP(4, 16))
    ['gate/kernel', 'up/kernel', 'down/kernel']
    """

    features: int = static(check=checks.size)
    hidden: int = static(check=checks.size)
    activation: Activate = static(default="silu", check=as_activation, kw_only=True)
    use_bias: bool = static(default=False, check=checks.flag, kw_only=True)

    def parts(self) -> dict[str, Spec]:
        settings = {name: getattr(self, name) for name in ("use_bias", "kernel_init", "bias_init")}
        widen = Dense(self.features, self.hidden, **settings)
        down = Dense(self.hidden, self.features, **settings)
        return {"gate": widen, "activation": Activation(self.activation), "up": widen, "down": down}

    def wire(self, x: Signal, through: Through) -> Signal:
        return through("down", through("activation", through("gate", x)) * through("up", x))

    def forward(self, params: PyTree, x: PyTree, ctx: Context) -> jax.Array:
        gate = ctx.call("activation", params, ctx.call("gate", params, x))
        return ctx.call("down", params, gate * ctx.call("up", params, x))
