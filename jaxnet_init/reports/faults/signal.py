"""Signals and gradients that die, vanish, explode or are not finite.

Only the main path has to carry a signal. A branch that is added to it may start at zero, and so may
the last weight layer.
"""

import collections
import itertools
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
_SMALLEST_GRADIENT, _LARGEST_GRADIENT = 1e-4, 1e3  # relative to that at the last weight layer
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

    def forward(self) -> Iterator[Fault]:
        """The first fault of size, later ones that have causes of their own, and dead units."""
        first, off = next(self._sizes(), None), {}
        for i, row in enumerate(self.sound):
            if row.branch not in off and (why := self._why_off(i)):
                fault = self.evidence.at_layer("dead", i, f"{why}.", self._remedy(i))
                off[row.branch] = fault._replace(spoils=row.branch is None, is_own=self._is_own(i))
        yield from (
            fault
            for fault in off.values()
            if not first or fault.row < first.row or (fault.is_own and fault.row > first.row + 1)
        )
        if first is None or (None in off and off[None].row < first.row):
            return
        yield first._replace(spoils=True)
        for i in range(first.row + 1, len(self.sound)) if first.is_own else ():
            if (at := self.evidence.oddest(self.rows[i].factors)) is None or self.rows[i].branch:
                continue
            gain = self.evidence.gains[at]
            if gain > _JUMP or (0 < gain < 1 / _JUMP and not self.rows[i].is_last):
                kind = "exploding" if gain > 1 else "vanishing"
                said = f"has a parameter of {gain:.2g} times the usual size."
                yield self.evidence.at_layer(kind, i, said, self._remedy(i))._replace(is_own=True)

    def _sizes(self) -> Iterator[Fault]:
        way, can_vary = [-1], self.variation[-1] > 10 * _LEAST_VARIATION
        norms = (
            i for i, row in enumerate(self.rows) if issubclass(row.kind, Norm) and not row.branch
        )
        last_norm = max(norms, default=-1)
        for i, row in enumerate(self.sound):
            is_needed, rms = row.branch is None and not row.is_last, self.rms[i]
            # Before a norm, only a branch's size beside the others matters.
            if rms > LARGEST and not (
                row.branch and i < last_norm and self.first_broken == len(self.rows)
            ):
                # Branches feed the main path too, so each row is set against the largest before it.
                peaks = np.roll(np.maximum.accumulate(np.roll(self.rms, 1)), -1)
                yield self._drift("exploding", _sized(rms), list(range(-1, i + 1)), peaks)
            if is_needed and not rms:
                remedy = self._remedy(i) if self.rms[-1] else remedies.for_input()
                yield self.evidence.at_layer("dead", i, "outputs only zeros.", remedy)
            if is_needed and rms < SMALLEST and not (self._why_off(i) or self._is_small_head(i)):
                yield self._drift("vanishing", _sized(rms), [*way, i], 1 / self.rms)
            if (
                is_needed
                and can_vary
                and row.batch > 1
                and self.variation[i] < _LEAST_VARIATION
                and not self._why_off(i)
            ):
                said = f"gives all examples one output, to {self.variation[i]:.1g} of its size"
                yield self._drift("collapsed", said, [*way, i], 1 / self.variation)
            if row.branch is None:
                way.append(i)

    def _is_small_head(self, i: int) -> bool:
        """Whether the signal only shrinks in the last few layers, as in a detection head."""
        last = [j for j, row in enumerate(self.rows) if row.has_weights][-_HEAD_LAYERS - 1 :]
        gains = self.evidence.gains[[at for j in last for at in self.rows[j].factors]]
        return (
            i > last[0]
            and self.rms[last[0]] > 0.1
            and self.rms[i] > SMALLEST / 10
            and min(gains, default=0) > 0.1
            if last
            else False
        )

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

    def backward(self) -> list[Fault]:
        """The first fault of the backward pass, or else every branch that cannot learn."""
        trained = [i for i, row in enumerate(self.rows) if row.is_trained]
        if not trained:
            return []
        is_judged = self.evidence.judged >= len(self.rows)
        drifts = self._drifting_gradient(trained[0]) if is_judged else ()
        first = next(itertools.chain(self._from_loss(), drifts, self._non_finite(trained[0])), None)
        return [first] if first else list(self._stuck())

    def _from_loss(self) -> Iterator[Fault]:
        if not np.isfinite([self.grad[-1], self.evidence.loss or 0]).all():
            said = "gets NaN or infinity from the loss, or from what lies before that."
            fault = self.evidence.at_layer(
                "non_finite", len(self.rows) - 1, said, remedies.ASK_DIAGNOSE
            )
            yield fault._replace(row=len(self.rows))

    def _non_finite(self, first_trained: int) -> Iterator[Fault]:
        grads = self.params["grad_mean_abs"]
        for i in range(len(self.rows) - 1, first_trained - 1, -1):
            upstream = self.grad[i - 1] if i > first_trained else 0
            if not np.isfinite([upstream, *grads[list(self.rows[i].params)]]).all():
                said = "passes back NaN or infinity."
                yield self.evidence.at_layer("non_finite", i, said, remedies.ASK_DIAGNOSE)

    def _stuck(self) -> Iterator[Fault]:
        branches = collections.defaultdict(list)
        for i, row in enumerate(self.rows):
            branches[row.branch].append(i)
        for group in (branches | {None: list(range(len(self.rows)))}).values():
            # A bias at the end always moves, but it wakes nothing before it.
            factors = [position for i in group for position in self.rows[i].factors]
            if factors and self.grad[group[-1]] and not self.params["grad_mean_abs"][factors].any():
                i = next((i for i in group if not self.rms[i]), group[-1])
                said = "keeps every weight around it from getting a gradient."
                yield self.evidence.at_layer("dead", i, said, self._remedy(i))

    def _drifting_gradient(self, first_trained: int) -> Iterator[Fault]:
        # The change of the loss for a relative change of an output, which no rescaling alters.
        effect = self.grad * np.sqrt([row.size for row in self.rows]) * self.rms[:-1]
        # Of several heads, one that the loss reads.
        heads = [i for i, row in enumerate(self.rows) if row.has_weights and self.grad[i]]
        head = max(heads, default=len(self.rows) - 1)
        before = [i for i in range(head - 1, first_trained - 1, -1) if self.rms[i]]
        nearest = next((i for i in before if effect[i] > 0), None)
        if nearest is None:  # behind a head of zeros, nothing can be said yet
            return
        # Either may mislead: a head that is mostly bias, or a branch that starts small.
        low, high = sorted(effect[[nearest, head if effect[head] else nearest]])
        way = [nearest]
        for i in (i for i in before if i < nearest):
            is_main = self.rows[i].branch is None
            if _LARGEST_GRADIENT < (ratio := effect[i] / high) < math.inf:
                yield self._drift("exploding", _passes(ratio), [*way, i], effect / high, True)
            if is_main and (ratio := effect[i] / low) < _SMALLEST_GRADIENT:
                yield self._drift("vanishing", _passes(ratio), [*way, i], low / effect, True)
            way += [i] * is_main

    def _drift(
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
        fault = self.evidence.at_layer(kind, culprit, f"{said}.", self._remedy(culprit))
        return fault._replace(is_own=self._is_own(culprit))

    def _cause(self, i: int) -> int:
        """A standard activation only shows what the layer before it did."""
        if self.rows[i].activation in (None, "custom"):
            return i
        return next((j for j in range(i - 1, -1, -1) if self.rows[j].params), -1)

    def _is_own(self, i: int) -> bool:
        return (j := self._cause(i)) >= 0 and self.evidence.oddest(self.rows[j].params) is not None

    def _remedy(self, shown: int) -> str:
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


def _passes(ratio: float) -> str:
    return f"passes back a gradient {ratio:.2g} times that near the output"


def _sized(rms: float) -> str:
    return f"has outputs of size {rms:.2g}"
