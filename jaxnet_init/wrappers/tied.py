"""One parameter used in two places."""

from jaxnet_init.base import checks
from jaxnet_init.base.errors import suggest
from jaxnet_init.base.types import PyTree
from jaxnet_init.base.values import static
from jaxnet_init.core.context import Context
from jaxnet_init.core.outline import walk
from jaxnet_init.core.param import Param, Tie
from jaxnet_init.core.paths import join
from jaxnet_init.core.spec import Wrapper


class Tied(Wrapper):
    """Take the layer's `param` from the path `to`. It is stored and counted once, there.

    Its gradient is the sum over both uses, and how it is initialised and updated is declared at
    `to`. A path that the root lacks is sought from the nearest container outward.

    Attributes:
        param: the path of the parameter within the wrapped layer.
        to: the path of the stored parameter.
        transpose: whether to swap the last two axes.

    >>> head = jx.Tied(jx.Dense(8, 100), "kernel", to="tokens/embedding", transpose=True)
    >>> jx.param_keys(jx.Sequential(jx.Embedding(100, 8, name="tokens"), head))
    ['tokens/embedding', 'dense_0/bias']
    """

    param: str = static(check=checks.text)
    to: str = static(check=checks.text, kw_only=True)
    transpose: bool = static(default=False, check=checks.flag, kw_only=True)

    def check(self) -> None:
        table = walk(self.layer).table
        own = [path for path, p in table.items() if p.role != "statistic" and p.tie is None]
        if self.param not in own:
            raise ValueError(
                f"param is {self.param!r}, which the layer does not store; "
                f"{suggest(self.param, own)}"
            )

    def edit(self, table: dict[str, Param]) -> dict[str, Param]:
        return table | {self.param: table[self.param].derive(Tie(self.to, self.transpose))}

    def forward(self, params: PyTree, x: PyTree, ctx: Context) -> PyTree:
        paths = [join(ctx.path, self.param)] if self.transpose else []
        return super().forward(params, x, ctx.replace(transposed=ctx.transposed.union(paths)))
