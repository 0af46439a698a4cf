"""Keep part of a network as it is."""

from jaxnet_init.base.types import PyTree
from jaxnet_init.core.context import Context
from jaxnet_init.core.param import Param
from jaxnet_init.core.paths import join
from jaxnet_init.wrappers.selective import Selective


class Frozen(Selective):
    """Give a spec's parameters zero gradient, and always run it in inference mode.

    Gradients still flow through to its input. Its dropout is off and its statistics stay fixed.
    `optimizer` leaves its parameters as they are, whatever the weight decay.

    With `where`, only what that selector matches is frozen. A layer or a container then runs in
    inference mode if all of its parameters and statistics are.

    >>> spec = jx.Frozen(jx.Dense(2, 1))
    >>> loss = lambda params: jx.apply(spec, params, jnp.ones(2)).sum()
    >>> jax.grad(loss)(jx.init(spec, jax.random.key(0)))["kernel"].tolist()
    [[0.0], [0.0]]
    """

    def _changed(self, param: Param) -> Param:
        return param.replace(frozen=True)

    def forward(self, params: PyTree, x: PyTree, ctx: Context) -> PyTree:
        paths = {join(ctx.path, path) for path, param in ctx.node.table.items() if param.frozen}
        ctx = ctx.replace(frozen=ctx.frozen | paths, train=ctx.train and self.where is not None)
        return super().forward(params, x, ctx)
