"""Layers run side by side on one input."""

from jaxnet_init.base.types import PyTree
from jaxnet_init.base.values import leaf, static
from jaxnet_init.containers.children import as_layers, by_name
from jaxnet_init.containers.merge import KINDS, Branch, as_merge, merge, run_branch
from jaxnet_init.core.context import Context
from jaxnet_init.core.spec import Layer, Spec, as_module
from jaxnet_init.core.wiring import Signal, Through


class Residual(Layer):
    """`shortcut(x) + body(x)`, or `x + body(x)` without a shortcut. The shapes must be equal.

    Attributes:
        body: the branch.
        shortcut: what the input goes through beside it, if anything.

    >>> jx.weight_keys(jx.Residual(jx.Dense(4, 8), jx.Dense(4, 8)))
    ['body/kernel', 'shortcut/kernel']
    """

    body: Spec = leaf(check=as_module)
    shortcut: Spec = leaf(default=None, check=as_module)

    def parts(self) -> dict[str, Spec]:
        return {"body": self.body} | ({} if self.shortcut is None else {"shortcut": self.shortcut})

    def wire(self, x: Signal, through: Through) -> Signal:
        shortcut = x if self.shortcut is None else through("shortcut", x)
        return Signal("residual", [shortcut, through("body", x)])

    def forward(self, params: PyTree, x: PyTree, ctx: Context) -> PyTree:
        branches = {"shortcut": Branch(x, ctx.mask)}
        branches |= {name: run_branch(ctx, name, params, x) for name in self.parts()}
        return merge("add", branches, ctx, "pass a shortcut that gives the body's shape")


class Parallel(Layer):
    """Give every branch the input, and merge their outputs. Branches are named as in `Sequential`.

    Attributes:
        branches: the layers, each as an argument of its own.
        merge: `"concat"` (along the features), `"add"`, `"mul"` or `"mean"`.

    >>> spec = jx.Parallel(jx.Dense(4, 2), jx.Dense(4, 3))
    >>> jx.apply(spec, jx.init(spec, jax.random.key(0)), jnp.ones((8, 4))).shape
    (8, 5)
    """

    branches: tuple[Spec, ...] = leaf(check=as_layers)
    merge: str = static(default="concat", check=as_merge, kw_only=True)

    def __init__(self, *branches: Spec, merge: str = "concat", name: str | None = None) -> None:
        vars(self).update(branches=branches, merge=merge, name=name)
        self.__post_init__()

    def check(self) -> None:
        if not self.parts():
            raise ValueError("there are no branches; pass at least one layer")

    def parts(self) -> dict[str, Spec]:
        return by_name(self.branches)

    def wire(self, x: Signal, through: Through) -> Signal:
        return Signal(KINDS[self.merge], [through(name, x) for name in self.parts()])

    def forward(self, params: PyTree, x: PyTree, ctx: Context) -> PyTree:
        branches = {name: run_branch(ctx, name, params, x) for name in self.parts()}
        return merge(self.merge, branches, ctx, "make the branches agree")

    def _arguments(self, skip: str | None = None) -> list[str]:
        return [*map(repr, self.branches), *super()._arguments(skip="branches")]
