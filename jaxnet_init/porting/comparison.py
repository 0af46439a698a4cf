"""The result of `compare`, as text and as HTML."""

import dataclasses
import math
import textwrap
from typing import NamedTuple

from jaxnet_init.base import tables
from jaxnet_init.base.types import Shape

OUTPUT = "the output"


class Row(NamedTuple):
    """One call of a layer.

    Attributes:
        path: the layer's path, or `"the output"`.
        slice: its index in any stacks around it.
        error: the size of its difference from the other model, over the size of that one's values.
            It is infinite if the other model makes no array of this size.
        other: the tensor or the operation that it was compared with.
        differs: whether the error is past the tolerance and shows in what follows.
    """

    path: str
    slice: Shape
    error: float
    other: str
    differs: bool

    @property
    def label(self) -> str:
        return (self.path or "the layer") + "".join(f"[{index}]" for index in self.slice)


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison:
    """Two models, layer by layer.

    Attributes:
        rows: one for each call of a layer, in order, and last one for the output.
        tolerance: the largest error that rounding explains.
        source: the file and line of the user's code for the first layer that differs, if known.
        cause: the likely reason why it does, if one shows.
    """

    rows: list[Row]
    tolerance: float
    source: str | None = None
    cause: str | None = None

    @property
    def first(self) -> str | None:
        """The path of the first layer that differs, `"the output"` if only that does, or None."""
        return next((row.path for row in self.rows if row.differs), None)

    def verdict(self) -> str:
        """What was found, in a few sentences."""
        if (row := next((row for row in self.rows if row.differs), None)) is None:
            return f"The models agree within {self.tolerance:.0e}."
        size = f"by {row.error:.1e}" if math.isfinite(row.error) else "in shape, or by NaN"
        place = f", at {self.source}" if self.source else ""
        cause = f" Likely cause: {self.cause}." if self.cause else ""
        return f"The first to differ is {row.label}{place}. It differs {size}.{cause}"

    def text(self, *, fold: bool = True) -> str:
        """The table and the verdict.

        Args:
            fold: whether a long table shows only its ends and the first layer that differs.
        """
        verdict = tables.printable(self.verdict())
        lines = textwrap.fill(verdict, 100, break_long_words=False, break_on_hyphens=False)
        return f"{self._table().text(fold=fold)}\n\n{lines}"

    def __repr__(self) -> str:
        return self.text()

    def _repr_html_(self) -> str:
        verdict = tables.paragraph(self.verdict(), heading="" if self.first is None else "Differs")
        return tables.page(verdict, self._table().html())

    def _table(self) -> tables.Table:
        def shown(row: Row) -> str:
            is_apart = row.error > self.tolerance and not row.differs
            return "no counterpart" if is_apart else f"{row.error:.1e}"

        cells = [(row.label, row.other, shown(row)) for row in self.rows]
        marked = [index for index, row in enumerate(self.rows) if row.differs][:1]
        return tables.Table(("layer", "in the other model", "error"), cells, 2, marked)
