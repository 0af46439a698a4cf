"""The result of `coord_check`: slopes against size, and the first layer at fault."""

import dataclasses
import functools
import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
lazy from matplotlib import pyplot
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

from jaxnet_init.base import tables
from jaxnet_init.base.types import PyTree

# Right models reach 0.2 and -0.5 at small sizes, and a missing factor gives 0.5 or -1 or more.
_STEEPEST_RISE, _STEEPEST_FALL = 0.3, -0.7

# Causes come first: a wrong start, then a wrong rate, then what those lead to.
_RULES = (
    ("start", 1, "its output grows as size^{:.2f} before any step; lower its first spread"),
    ("own", 1, "its own updates grow as size^{:.2f}; its rate has to fall faster with size"),
    ("own", -1, "its own updates shrink as size^{:.2f}, so it stops learning; raise its rate"),
    ("change", 1, "its output's change grows as size^{:.2f}; check the factors on its input"),
)


class Measures(NamedTuple):
    """Root mean squares of a layer's output.

    Attributes:
        start: before training.
        change: of its change in training.
        own: of the part of that which its own parameters make, over its multiplier.
    """

    start: float
    change: float
    own: float


@dataclasses.dataclass(frozen=True, repr=False)
class CoordCheck:
    """How each layer's output and its change in training depend on the model's size.

    Attributes:
        sizes: the sizes at which the model was trained.
    """

    sizes: tuple[float, ...]
    _measures: Mapping[str, Sequence[Measures]]

    @functools.cached_property
    def slopes(self) -> dict[str, float]:
        """By path, the slope of the layer's change against size, both in logarithms."""
        return {path: self._slope(path, "change") for path in self._measures}

    @property
    def first(self) -> str | None:
        """The path of the first layer at fault, or None."""
        return next(iter(self._faults), None)

    @property
    def ok(self) -> bool:
        """Whether no layer is at fault."""
        return not self._faults

    def text(self, *, fold: bool = True) -> str:
        """Return the table of slopes, and the verdict.

        Args:
            fold: whether the middle of a long table is left out.
        """
        verdict = textwrap.fill(tables.printable(self._verdict()), 100)
        return f"{self._table().text(fold=fold)}\n\n{verdict}"

    def plot(self, axes: Axes | None = None) -> Figure:
        """Draw each layer's change against size, and return the figure. Level lines are right.

        Args:
            axes: where to draw. It defaults to a new figure.
        """
        axes = axes or pyplot.subplots(figsize=(6, 4), layout="constrained")[1]
        for path, measures in self._measures.items():
            style: dict[str, PyTree] = (
                {"color": "tab:red", "zorder": 3}
                if path == self.first
                else {"color": "grey", "alpha": 0.5}
            )
            changes = [each.change if 0 < each.change < math.inf else math.nan for each in measures]
            axes.plot(self.sizes, changes, marker=".", **style)
        title = (
            "No layer at fault"
            if self.ok
            else f"First at fault: {tables.printable(self.first or '')}"
        )
        axes.set(xlabel="size", ylabel="change of each layer's output", yscale="log")
        axes.set_xscale("log", base=2)
        axes.set_title(title, parse_math=False)
        assert isinstance(axes.figure, Figure)
        return axes.figure

    def __repr__(self) -> str:
        return self.text()

    def _repr_html_(self) -> str:
        return tables.page(
            tables.paragraph(self._verdict(), heading="" if self.ok else "Fault"),
            self._table().html(),
        )

    def _slope(self, path: str, name: str) -> float:
        """NaN if the measure is ever 0, as for a frozen layer, and infinite if it overflows."""
        values = np.array([getattr(each, name) for each in self._measures[path]])
        if not (np.isfinite(values).all() and values.all()):
            return math.nan if np.isfinite(values).all() else math.inf
        return float(np.polyfit(np.log(self.sizes), np.log(values), 1)[0])

    @functools.cached_property
    def _faults(self) -> dict[str, str]:
        faults: dict[str, str] = {}
        for name, sign, message in _RULES:
            for path in self._measures:
                slope = self._slope(path, name)
                if slope > _STEEPEST_RISE if sign > 0 else slope < _STEEPEST_FALL:
                    faults.setdefault(path, message.format(slope))
        return faults

    def _verdict(self) -> str:
        if self.first is None:
            return "Every layer's changes keep their size."
        return f"The first layer at fault is {self.first!r}: {self._faults[self.first]}."

    def _table(self) -> tables.Table:
        slopes = ([self._slope(path, name) for name in Measures._fields] for path in self._measures)
        rows = [
            [path, *("" if math.isnan(s) else f"{s:+.2f}" for s in each)]
            for path, each in zip(self._measures, slopes, strict=True)
        ]
        marked = [index for index, path in enumerate(self._measures) if path == self.first]
        return tables.Table(("layer", "output", "change", "own updates"), rows, 1, marked)
