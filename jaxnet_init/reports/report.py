"""The result of `diagnose`, as text, HTML, a plot and plain data."""

import dataclasses
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

lazy from matplotlib.figure import Figure

from jaxnet_init.base import tables
from jaxnet_init.reports.faults.evidence import Columns
from jaxnet_init.reports.findings import Finding
from jaxnet_init.reports.gauges import COLUMNS
from jaxnet_init.reports.measures import OF_PARAMS
from jaxnet_init.reports.plots import Panels, plot_reports
from jaxnet_init.reports.rows import LayerRow, Rows

_SHOWN = {
    "layers": ("mean", "std", "mean_abs", "batch_std", "grad_mean_abs", "dead_units"),
    "params": (*OF_PARAMS, "update_ratio"),
    **COLUMNS,
}
_HEADINGS = {"layers": "layer", "params": "parameter", "streams": "branch", "routers": "router"}
_HEALTHY = "No faults found."


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Report:
    """Each layer's signal and gradient.

    Attributes:
        findings: the faults, in execution order. It is empty if none was found.
        notes: what could not be judged, and why.
    """

    _rows: Rows
    _tables: Mapping[str, Columns]
    findings: list[Finding]
    notes: Sequence[str]

    def to_dict(self) -> dict[str, list[dict[str, Any]]]:
        """The tables and `findings`, in execution order, as plain numbers and strings."""

        def listed(table: str) -> list[dict[str, Any]]:
            columns = {name: column.tolist() for name, column in self._columns(table).items()}
            return [
                {"path": row.path, "slice": list(row.slice)} | {k: c[i] for k, c in columns.items()}
                for i, row in enumerate(self._rows.of(table))
            ]

        return {table: listed(table) for table in _SHOWN} | {
            "params": [{"id": number, **row} for number, row in enumerate(listed("params"))],
            "findings": [f._asdict() | {"slice": list(f.slice)} for f in self.findings],
        }

    def text(self, *, fold: bool = True, params: bool = False) -> str:
        """Return the tables, and then the findings.

        Args:
            fold: whether a long table is cut down to its ends and the rows around a fault.
            params: whether the table of parameters is shown too.
        """
        names = ["layers", *filter(self._rows.of, COLUMNS), *["params"] * params]
        found = [f"{each.kind}: {_told(each)}" for each in self.findings] or [_HEALTHY]
        lines = (
            textwrap.fill(
                each, 100, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
            )
            for each in map(tables.printable, (*found, *self.notes))
        )
        return "\n\n".join([*(self._table(n).text(fold=fold) for n in names), "\n".join(lines)])

    def plot(self, axes: Panels | None = None, label: str = "") -> Figure:
        """Draw signal and gradient against depth, as `plot_reports` does, and return the figure.

        Args:
            axes: a pair of Matplotlib axes to draw on. The default makes a new figure.
            label: the name of the lines in the legend.
        """
        return plot_reports({label: self}, axes)

    def __repr__(self) -> str:
        return self.text()

    def _repr_html_(self) -> str:
        found = [tables.paragraph(_told(each), heading=each.kind) for each in self.findings]
        return tables.page(
            *found or [tables.paragraph(_HEALTHY)],
            *map(tables.paragraph, self.notes),
            *(self._table(name).html() for name in ("layers", *filter(self._rows.of, COLUMNS))),
            tables.details("Parameters", self._table("params").html()),
        )

    def _columns(self, table: str) -> Columns:
        return {
            name: self._tables[table][name] for name in _SHOWN[table] if name in self._tables[table]
        }

    def _marked(self, table: str = "layers") -> dict[int, str]:
        """The kind of fault, by the number of its row."""
        kinds = {(f.path, f.slice): f.kind for f in self.findings}
        at = ((row.path, row.slice) for row in self._rows.of(table))
        return {number: kinds[place] for number, place in enumerate(at) if place in kinds}

    def _table(self, table: str) -> tables.Table:
        columns, kinds = self._columns(table), ["type"] * (table == "layers")
        rows = [
            [
                row.label,
                *([row.activation or row.kind.__name__] if isinstance(row, LayerRow) else []),
                *(
                    f"{c[i]:.0f}" if k in ("dead_units", "idle") else f"{c[i]:.3g}"
                    for k, c in columns.items()
                ),
            ]
            for i, row in enumerate(self._rows.of(table))
        ]
        headers = (_HEADINGS.get(table, table), *kinds, *columns)
        return tables.Table(headers, rows, 1 + len(kinds), self._marked(table))


def _told(finding: Finding) -> str:
    return finding.message + (f" See {finding.source}." if finding.source else "")
