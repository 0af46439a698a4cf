"""The result of `diagnose`, as text, HTML, a plot and plain data."""

import dataclasses
import textwrap
from typing import Any

lazy from matplotlib.figure import Figure

from jaxnet_init.base import tables
from jaxnet_init.reports.findings import Columns, Finding
from jaxnet_init.reports.measures import OF_PARAMS
from jaxnet_init.reports.plots import Panels, plot_reports
from jaxnet_init.reports.rows import Rows, label

_OF_LAYERS = ("mean", "std", "mean_abs", "batch_std", "grad_mean_abs")
_HEALTHY = "No faults found."


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Report:
    """Each layer's signal and gradient, and `findings`, which is empty if no fault was found."""

    _rows: Rows
    _layers: Columns
    _params: Columns
    findings: list[Finding]

    def to_dict(self) -> dict[str, list[dict[str, Any]]]:
        """`layers`, `params` and `findings`, in execution order, as plain numbers and strings."""

        def listed(rows: Any, columns: Columns, names: tuple[str, ...]) -> list[dict[str, object]]:
            numbers = zip(*(columns[name].tolist() for name in names), strict=True)
            return [
                {"path": row.path, "slice": list(row.slice), **dict(zip(names, own, strict=True))}
                for row, own in zip(rows, numbers, strict=True)
            ]

        params = listed(self._rows.params, self._params, OF_PARAMS)
        return {
            "layers": listed(self._rows.layers, self._layers, _OF_LAYERS),
            "params": [{"id": number, **row} for number, row in enumerate(params)],
            "findings": [f._asdict() | {"slice": list(f.slice)} for f in self.findings],
        }

    def text(self, *, fold: bool = True, params: bool = False) -> str:
        """The table of layers, that of `params` if asked for, and the findings."""
        shown = [self._layer_table(), *[self._param_table()] * params]
        found = (tables.printable(f"{f.kind}: {f.message}") for f in self.findings)
        wrapped = [textwrap.fill(each, 100, subsequent_indent="  ") for each in found]
        return "\n\n".join([*(t.text(fold=fold) for t in shown), "\n".join(wrapped) or _HEALTHY])

    def plot(self, axes: Panels | None = None, label: str = "") -> Figure:
        """Draw signal and gradient against depth, as `plot_reports` does, and return the figure."""
        return plot_reports({label: self}, axes)

    def __repr__(self) -> str:
        return self.text()

    def _repr_html_(self) -> str:
        found = [tables.paragraph(f.message, heading=f.kind) for f in self.findings]
        return tables.page(
            *found or [tables.paragraph(_HEALTHY)],
            self._layer_table().html(),
            tables.details("Parameters", self._param_table().html()),
        )

    def _marked(self) -> dict[int, str]:
        """The kind of fault, by the number of its row."""
        kinds = {(f.path, f.slice): f.kind for f in self.findings}
        at = ((row.path, row.slice) for row in self._rows.layers)
        return {number: kinds[place] for number, place in enumerate(at) if place in kinds}

    def _layer_table(self) -> tables.Table:
        rows = [
            [row.label, row.activation or row.kind.__name__, *_numbers(self._layers, _OF_LAYERS, i)]
            for i, row in enumerate(self._rows.layers)
        ]
        return tables.Table(("layer", "type", *_OF_LAYERS), rows, 2, self._marked())

    def _param_table(self) -> tables.Table:
        rows = [
            [label(*row), *_numbers(self._params, OF_PARAMS, i)]
            for i, row in enumerate(self._rows.params)
        ]
        return tables.Table(("parameter", *OF_PARAMS), rows, 1)


def _numbers(columns: Columns, names: tuple[str, ...], row: int) -> list[str]:
    return [f"{columns[name][row]:.3g}" for name in names]
