"""Signals that die, vanish, explode or are not finite.

Only the main path has to carry a signal. A branch that is added to it may start at zero, and so may
the last weight layer.
"""

import math
from collections.abc import Iterator

import numpy as np

from jaxnet_init.layers.normalization import Norm
from jaxnet_init.reports.faults import remedies
from jaxnet_init.reports.faults.evidence import Evidence, Fault

SMALLEST, LARGEST = 1e-3, 1e3  # root mean squares of an output
_LEAST_VARIATION = 1e-3  # across the batch, as a share of the root mean square
_MOST_DEAD_UNITS = 0.95
_LEAST_PASSED = 0.02  # of the gradient, by an activation
_HEAD_LAYERS = 5
_JUMP = 300  # a kernel this far from its usual size is at fault, whatever came before


class Signal:
    """Index -1 is the input, which is kept last in each column."""

    def __init__(self, evidence: Evidence) -> None:
        self.evidence, self.rows, self.params = evidence, evidence.rows.layers, evidence.params
        self.say = remedies.FOR_SPECS if evidence.rows.is_spec else remedies.FOR_FUNCTIONS
        layers, self.rms = evidence.layers, evidence.sizes
        spread = np.append(
            layers["batch_std"].astype(float), (evidence.input or {}).get("batch_std", 1)
        )
        self.variation, self.grad = spread / self.rms, layers["grad_mean_abs"].astype(float)
        broken = np.flatnonzero(~np.isfinite(self.rms[:-1]))
        self.first_broken = int(broken[0]) if len(broken) else len(self.rows)
        self.sound = self.rows[: int(min(self.first_broken, evidence.judged))]

    def faults(self) -> Iterator[Fault]:
        """The first fault of size, later ones that have causes of their own, and dead units."""
        first, off = next(self._sizes(), None), dict[object, Fault]()
        for i, row in enumerate(self.sound):
            if row.branch not in off and (why := self._why_off(i)):
                fault = self.evidence.at_layer("dead", i, f"{why}.", self.remedy(i))
                off[row.branch] = fault._replace(spoils=row.branch is None, is_own=self._is_own(i))
        for fault in off.values():
            # An activation right after a fault of size only shows that again.
            if not first or fault.row < first.row or (fault.is_own and fault.row > first.row + 1):
                yield fault
        if first and not (None in off and off[None].row < first.row):
            yield first._replace(spoils=True)
            yield from self._jumps(first.row + 1) if first.is_own else ()

    def _jumps(self, start: int) -> Iterator[Fault]:
        for i, row in enumerate(self.sound[start:], start):
            if row.branch or (at := self.evidence.oddest(row.factors)) is None:
                continue
            if (gain := self.evidence.gains[at]) > _JUMP or (
                0 < gain < 1 / _JUMP and not row.is_last
            ):
                kind = "exploding" if gain > 1 else "vanishing"
                said = f"has a parameter of {gain:.2g} times the usual size."
                yield self.evidence.at_layer(kind, i, said, self.remedy(i))._replace(is_own=True)

    def _sizes(self) -> Iterator[Fault]:
        way, can_vary = [-1], self.variation[-1] > 10 * _LEAST_VARIATION
        norms = [
            i for i, row in enumerate(self.rows) if issubclass(row.kind, Norm) and not row.branch
        ]
        # Before a norm, only a branch's size beside the others matters, unless it overflows.
        last_norm = norms[-1] if norms and self.first_broken == len(self.rows) else -1
        for i, row in enumerate(self.sound):
            is_needed, rms = row.branch is None and not row.is_last, self.rms[i]
            if rms > LARGEST and not (row.branch and i < last_norm):
                # Branches feed the main path too, so each row is set against the largest before it.
                peaks = np.roll(np.maximum.accumulate(np.roll(self.rms, 1)), -1)
                yield self.drift("exploding", _sized(rms), list(range(-1, i + 1)), peaks)
            if is_needed and not rms:
                remedy = self.remedy(i) if self.rms[-1] else remedies.for_input()
                yield self.evidence.at_layer("dead", i, "outputs only zeros.", remedy)
            is_needed = is_needed and not self._why_off(i)
            if is_needed and rms < SMALLEST and not self._is_small_head(i):
                yield self.drift("vanishing", _sized(rms), [*way, i], 1 / self.rms)
            if is_needed and can_vary and row.batch > 1 and self.variation[i] < _LEAST_VARIATION:
                said = f"gives all examples one output, to {self.variation[i]:.1g} of its size"
                yield self.drift("collapsed", said, [*way, i], 1 / self.variation)
            if row.branch is None:
                way.append(i)

    def _is_small_head(self, i: int) -> bool:
        """Whether the signal only shrinks in the last few layers, as in a detection head."""
        last = [j for j, row in enumerate(self.rows) if row.has_weights][-_HEAD_LAYERS - 1 :]
        if not last or i <= last[0] or self.rms[last[0]] < 0.1 or self.rms[i] < SMALLEST / 10:
            return False
        return all(self.evidence.gains[at] > 0.1 for j in last for at in self.rows[j].factors)

    def _why_off(self, i: int) -> str | None:
        """For an activation that its input has driven out of its working range."""
        row, layers = self.rows[i], self.evidence.layers
        if row.activation is None:
            return self._why_off_unseen(i)
        if row.activation in ("custom", "softmax", "log_softmax") or not self.rms[i - 1]:
            return None
        if (dead := layers["dead_units"][i]) >= _MOST_DEAD_UNITS * row.units:
            return f"has {dead:.0f} of its {row.units} units at zero for every example"
        # A trained ReLU may be on for one token in a hundred, so only its dead units count.
        follows = i > 0 and not row.is_last and self.rows[i - 1].branch == row.branch
        if (
            follows
            and row.activation != "relu"
            and (passed := self.grad[i - 1] / self.grad[i]) < _LEAST_PASSED
        ):
            return f"is saturated or off, and passes back {passed:.1%} of its gradient"
        return None

    def _why_off_unseen(self, i: int) -> str | None:
        """For a layer before an activation that has no row, as GELU has none."""
        row, mean = self.rows[i], self.evidence.layers["mean"][i]
        if row.is_last or i + 1 == len(self.rows) or not self.rows[i + 1].has_weights:
            return None
        is_meant = any(self.evidence.facts(at).is_by_design for at in row.params)
        is_low = mean < -3 * max(self.evidence.layers["std"][i], 1)
        if is_low and not is_meant and self.grad[i] < _LEAST_PASSED * self.grad[i + 1]:
            return f"has outputs around {mean:.2g}, which turn off the activation after it"
        return None

    def non_finite_output(self) -> Fault | None:
        """It is the layer's own if no operation is to blame, and spoils if growth is."""
        if (i := self.first_broken) == len(self.rows):
            return None
        fault = self.evidence.at_layer("non_finite", i, "has NaN or infinite outputs.", "")
        if not math.isfinite(self.rms[-1]):
            remedy = "So has the input; fill in or drop its NaNs and infinities."
            return fault._replace(remedy=remedy, is_own=True)
        if not np.isfinite(self.params["mean_abs"][list(self.rows[i].params)]).all():
            remedy = "So have its parameters; draw or load them again."
            return fault._replace(remedy=remedy, is_own=True)
        if self.rms[i - 1] > LARGEST:
            remedy = "That follows from the growth before it; mend that first."
            return fault._replace(remedy=remedy, spoils=True)
        return fault._replace(remedy=remedies.ASK_DIAGNOSE)

    def drift(
        self, kind: str, said: str, way: list[int], level: np.ndarray, is_backward: bool = False
    ) -> Fault:
        """Blame one layer on the way if it did most of the rise in `level`, and else them all."""
        levels = np.log(np.minimum(level[way], 1e300))
        rises = np.diff(levels, prepend=levels[0] if is_backward else 0)
        second, worst = np.argsort(rises)[-2:]
        # A row holds the gradient of its output, which the row after it passed back.
        shown, culprit = way[-1] + is_backward, way[worst] + is_backward
        if rises[worst] < max(levels[-1] / 2, 1.5 * rises[second]):
            remedy = remedies.for_network(self.evidence, way[-1], kind, is_backward, self.say)
            return self.evidence.at_layer(
                kind, shown, f"{said}, after a drift over layers.", remedy
            )
        if culprit < 0:
            said = f"{said}, from an input of size {self.rms[-1]:.2g}."
            return self.evidence.at_layer(kind, shown, said, remedies.for_input())
        if culprit != shown:
            said = f"is the main reason why {self.rows[shown].label} {said}"
        fault = self.evidence.at_layer(kind, culprit, f"{said}.", self.remedy(culprit))
        return fault._replace(is_own=self._is_own(culprit))

    def _cause(self, i: int) -> int:
        """A standard activation only shows what the layer before it did."""
        if self.rows[i].activation in (None, "custom"):
            return i
        return next((j for j in range(i - 1, -1, -1) if self.rows[j].params), -1)

    def _is_own(self, i: int) -> bool:
        return (j := self._cause(i)) >= 0 and self.evidence.oddest(self.rows[j].params) is not None

    def remedy(self, shown: int) -> str:
        """For a fault that one layer shows."""
        if (i := self._cause(shown)) < 0:
            return remedies.for_input()
        row = self.rows[i]
        if (
            row.params
            and not self._is_own(i)
            and not np.isnan(self.evidence.gains[list(row.params)]).any()
        ):
            return remedies.for_usual_layer(row, self.rows[i - 1] if i else None)
        biases = [at for at in row.params if at not in row.factors]
        # `lsuv` would keep a bias of one constant.
        is_set = any(self.params["std"][at] < 1e-6 * self.params["mean_abs"][at] for at in biases)
        return remedies.for_layer(
            row, self.say.lsuv if self.variation[i] > 0 and not is_set else None
        )


def _sized(rms: float) -> str:
    return f"has outputs of size {rms:.2g}"
