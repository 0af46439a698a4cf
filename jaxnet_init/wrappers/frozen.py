"""Keep part of a network as it is."""

from typing import Any

from jaxnet_init.core.context import Context
from jaxnet_init.core.param import Param
from jaxnet_init.core.spec import Wrapper


class Frozen(Wrapper):
    """Give a spec's parameters zero gradient, and always run it in inference mode.

    Gradients still flow through to its input. Its dropout is off and its statistics stay fixed.
    `optimizer` leaves its parameters as they are, whatever the weight decay.

    >>> spec = jx.Frozen(jx.Dense(2, 1))
    >>> loss = lambda params: jx.apply(spec, params, jnp.ones(2)).sum()
    >>> jax.grad(loss)(jx.init(spec, jax.random.key(0)))["kernel"].tolist()
    [[0.0], [0.0]]
    """

    def edit(self, table: dict[str, Param]) -> dict[str, Param]:
        return {path: param.replace(frozen=True) for path, param in table.items()}

    def forward(self, params: Any, x: Any, ctx: Context) -> Any:
        return super().forward(params, x, ctx.replace(train=False))
