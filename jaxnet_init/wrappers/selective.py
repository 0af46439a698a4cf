"""What the wrappers that take `where=` share."""

from jaxnet_init.base import checks
from jaxnet_init.base.values import static
from jaxnet_init.core.node import Table
from jaxnet_init.core.outline import walk
from jaxnet_init.core.param import Param
from jaxnet_init.core.selectors import SelectableTable, as_selectors, select
from jaxnet_init.core.spec import Wrapper


class Selective(Wrapper):
    """Changes the Params that `where` matches, or all of them.

    Attributes:
        where: a selector or a tuple of them, for the parameters that it reaches. None means all.
    """

    where: tuple[select, ...] | None = static(
        default=None, check=checks.optional(as_selectors), kw_only=True
    )

    def check(self) -> None:
        if self.where is not None:
            SelectableTable(walk(self.layer)).select(self.where)

    def edit(self, table: SelectableTable) -> Table:
        chosen = table.select(self.where)
        return {path: self._changed(p) if path in chosen else p for path, p in table.items()}

    def _changed(self, param: Param) -> Param:
        raise NotImplementedError
