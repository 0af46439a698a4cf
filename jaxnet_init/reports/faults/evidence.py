"""The numbers that faults are read from, and the form in which a fault is noted."""

import collections
import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from jaxnet_init.reports.rows import GaugeRow, Index, LayerRow, ParamFacts, Rows, label

type Columns = Mapping[str, np.ndarray]

# A parameter within this factor of its usual size is not blamed.
_USUAL = 2.5


class Fault(NamedTuple):
    """A finding, with what decides whether and where it is listed.

    Attributes:
        name: what the message calls the place.
        row: the number of the layer's row at which it arises.
        site: the place of its operation among the model's, if it has one.
        spoils: whether the numbers of all later layers may follow from it.
        is_own: whether its cause is known to lie in this layer, whatever came before.
        source: the user's line, if that is not the site's.
    """

    kind: str
    path: str
    slice: Index
    name: str
    said: str
    remedy: str
    row: int
    site: int | None = None
    spoils: bool = False
    is_own: bool = False
    source: str | None = None


@dataclasses.dataclass
class Evidence:
    """A report's tables, in NumPy.

    Attributes:
        input: the statistics of the input, if it has floats.
        loss, chance: the loss if there is one, and that of zero logits if that is known.
        judged: how many of the first rows have sizes that say something about training.
        notes: what could not be judged.
    """

    rows: Rows
    tables: Mapping[str, Columns]
    input: Mapping[str, float] | None
    loss: float | None
    chance: float | None = None
    judged: float = math.inf
    notes: list[str] = dataclasses.field(default_factory=list)

    @property
    def layers(self) -> Columns:
        return self.tables["layers"]

    @property
    def params(self) -> Columns:
        return self.tables["params"]

    @functools.cached_property
    def sizes(self) -> np.ndarray:
        """The root mean square of each layer's output, and last that of the input."""
        given = self.input or {"mean": 0, "std": 1}
        return np.hypot(
            *(np.append(self.layers[k].astype(float), given[k]) for k in ("mean", "std"))
        )

    @functools.cached_property
    def gains(self) -> np.ndarray:
        """Each parameter's size over the usual one, or NaN if there is none."""
        usual = np.array([self.facts(at).usual or np.nan for at in range(len(self.rows.params))])
        return np.maximum(self.params["std"], self.params["mean_abs"]) / usual

    def facts(self, at: int) -> ParamFacts:
        return self.rows.facts[self.rows.params[at].path]

    def oddest(self, positions: Iterable[int], *, only_large: bool = False) -> int | None:
        """The one of these parameters that is furthest from its usual size, if any is far."""

        def oddness(at: int) -> float:
            may_be_small = not only_large and self.facts(at).role in ("weight", "scale")
            gain = float(self.gains[at])
            return 0 if math.isnan(gain) else max(gain, may_be_small / max(gain, 1e-300))

        worst = max(positions, key=oddness, default=None)
        return worst if worst is not None and oddness(worst) > _USUAL else None

    def owner(self, at: int) -> int | None:
        """The first layer that uses a parameter."""
        return self._owners.get(at)

    @functools.cached_property
    def _owners(self) -> dict[int, int]:
        rows = reversed(list(enumerate(self.rows.layers)))
        return {at: number for number, row in rows for at in row.params}

    def members(self, gauge: GaugeRow) -> list[int]:
        """The positions of a gauge's parameters, in its own slice of any stack."""
        return [
            at
            for path in gauge.paths
            for at in self._slices[path]
            if all(a == b for a, b in zip(self.rows.params[at].slice, gauge.slice, strict=False))
        ]

    @functools.cached_property
    def _slices(self) -> Mapping[str, list[int]]:
        found = collections.defaultdict(list)
        for at, row in enumerate(self.rows.params):
            found[row.path].append(at)
        return found

    def at_layer(self, kind: str, i: int, said: str, remedy: str) -> Fault:
        return fault_at(self.rows.layers[i], i, kind, said, remedy)

    def at_param(self, kind: str, at: int, said: str, remedy: str) -> Fault:
        """A fault of a parameter's own, placed at its layer if it has one."""
        row, i = self.rows.params[at], self.owner(at)
        if i is None:
            return Fault(kind, *row, row.label, said, remedy, len(self.rows.layers), is_own=True)
        return self.at_layer(kind, i, said, remedy)._replace(
            name=label(*row, "The kernel"), is_own=True
        )


def fault_at(row: LayerRow | GaugeRow, i: int, kind: str, said: str, remedy: str) -> Fault:
    return Fault(kind, row.path, row.slice, row.label, said, remedy, i, row.site)
