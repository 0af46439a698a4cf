"""From a report's numbers to the first layer at fault.

Only the main path has to carry a signal. A branch that is added to it may start at zero, and so may
the last weight layer. Later faults mostly follow from the first, so they are left out.
"""

import collections
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxnet_init.base.types import PyTree
from jaxnet_init.reports import remedies
from jaxnet_init.reports.rows import Index, Rows

SMALLEST, LARGEST = 1e-3, 1e3  # root mean squares of an output
_LEAST_VARIATION = 1e-3  # across the batch, as a share of the root mean square
_MOST_ZERO_UNITS = 0.95
_LEAST_PASSED = 0.02  # of the gradient, by an activation
_SMALLEST_GRADIENT, _LARGEST_GRADIENT = 1e-4, 1e3  # relative to that at the last weight layer

type Columns = Mapping[str, np.ndarray]


class Finding(NamedTuple):
    """A fault, the layer and the slice of a `Repeat` where it shows first, and what to change."""

    kind: str
    path: str
    slice: Index
    message: str


def find(
    rows: Rows, layers: Columns, params: Columns, x: Mapping[str, Any] | None
) -> list[Finding]:
    """The first fault of the forward pass, and any overflow after it; or else of the backward."""
    with np.errstate(all="ignore"):
        search = _Search(rows, layers, params, x)
        first = next(search.forward(), None)
        found = [f for f in (first, search.non_finite_output()) if f is not None]
        return found or [f for f in [next(search.backward(), None)] if f is not None]


class _Search:
    """Index -1 is the input, which is kept last in each column."""

    def __init__(self, rows: Rows, layers: Columns, params: Columns, x: PyTree) -> None:
        self.rows, self.params = rows.layers, params
        self.say = remedies.FOR_SPECS if rows.is_spec else remedies.FOR_FUNCTIONS
        given = x or {"mean": 0, "std": 1, "mean_abs": 1, "batch_std": 1, "zero_units": 0}
        column = {k: np.append(layers[k].astype(float), float(v)) for k, v in given.items()}
        self.rms = np.hypot(column["mean"], column["std"])
        self.variation, self.zero_units = column["batch_std"] / self.rms, column["zero_units"]
        self.grad = layers["grad_mean_abs"].astype(float)
        broken = np.flatnonzero(~np.isfinite(self.rms[:-1]))
        self.first_broken = int(broken[0]) if len(broken) else len(self.rows)

    def forward(self) -> Iterator[Finding]:
        way = [-1]
        can_vary = self.variation[-1] > 10 * _LEAST_VARIATION
        for i, row in enumerate(self.rows[: self.first_broken]):
            is_needed, rms = row.branch is None and not row.is_last, self.rms[i]
            if rms > LARGEST:
                # Branches feed the main path too, so each row is set against the largest before it.
                peaks = np.roll(np.maximum.accumulate(np.roll(self.rms, 1)), -1)
                yield self._drift("exploding", _sized(rms), list(range(-1, i + 1)), peaks)
            if is_needed and not rms:
                remedy = self._remedy(i) if self.rms[-1] else remedies.for_input()
                yield self._finding("dead", i, f"outputs only zeros. {remedy}")
            if why := self._why_off(i):
                yield self._finding("dead", i, f"{why}. {self._remedy(i)}")
            if is_needed and rms < SMALLEST:
                yield self._drift("vanishing", _sized(rms), [*way, i], 1 / self.rms)
            if is_needed and can_vary and row.batch > 1 and self.variation[i] < _LEAST_VARIATION:
                said = f"gives all examples one output, to {self.variation[i]:.1g} of its size"
                yield self._drift("collapsed", said, [*way, i], 1 / self.variation)
            if row.branch is None:
                way.append(i)

    def _why_off(self, i: int) -> str | None:
        """For an activation that its input has driven out of its working range."""
        row = self.rows[i]
        if row.activation in (None, "custom", "softmax", "log_softmax") or not self.rms[i - 1]:
            return None
        if self.zero_units[i] >= _MOST_ZERO_UNITS:
            return f"has {self.zero_units[i]:.0%} of its units at zero for every example"
        follows = i > 0 and not row.is_last and self.rows[i - 1].branch == row.branch
        if follows and (passed := self.grad[i - 1] / self.grad[i]) < _LEAST_PASSED:
            return f"is saturated or off, and passes back {passed:.1%} of its gradient"
        return None

    def non_finite_output(self) -> Finding | None:
        if (i := self.first_broken) == len(self.rows):
            return None
        if not math.isfinite(self.rms[-1]):
            remedy = "So has the input; fill in or drop its NaNs and infinities."
        elif not np.isfinite(self.params["mean_abs"][list(self.rows[i].params)]).all():
            remedy = "So have its parameters; draw or load them again."
        elif self.rms[i - 1] > LARGEST:
            remedy = "That follows from the growth before it; mend that first."
        else:
            remedy = self.say.hedged(remedies.for_non_finite(self.rows[i]))
        return self._finding("non_finite", i, f"has NaN or infinite outputs. {remedy}")

    def backward(self) -> Iterator[Finding]:
        trained = [i for i, row in enumerate(self.rows) if row.is_trained]
        if not trained:
            return
        last, grads = len(self.rows) - 1, self.params["grad_mean_abs"]
        if not math.isfinite(self.grad[last]):
            said = "gets a NaN or infinite gradient from the loss. Compute the loss from logits."
            yield self._finding("non_finite", last, said)
        yield from self._drifting_gradient(trained[0])
        for i in range(last, trained[0] - 1, -1):
            upstream = self.grad[i - 1] if i > trained[0] else 0
            if not np.isfinite([upstream, *grads[list(self.rows[i].params)]]).all():
                remedy = self.say.hedged(remedies.for_non_finite(self.rows[i]))
                yield self._finding("non_finite", i, f"passes back NaN or infinity. {remedy}")
        branches = collections.defaultdict(list)
        for i, row in enumerate(self.rows):
            branches[row.branch].append(i)
        for group in (branches | {None: list(range(len(self.rows)))}).values():
            # A bias at the end always moves, but it wakes nothing before it.
            factors = [position for i in group for position in self.rows[i].factors]
            if factors and self.grad[group[-1]] and not grads[factors].any():
                i = next((i for i in group if not self.rms[i]), group[-1])
                said = "keeps every weight around it from getting a gradient."
                yield self._finding("dead", i, f"{said} {self._remedy(i)}")

    def _drifting_gradient(self, first_trained: int) -> Iterator[Finding]:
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
    ) -> Finding:
        """Blame one layer on the way if it did most of the rise in `level`, and else them all."""
        levels = np.log(np.minimum(level[way], 1e300))
        rises = np.diff(levels, prepend=levels[0] if is_backward else 0)
        second, worst = np.argsort(rises)[-2:]
        # A row holds the gradient of its output, which the row after it passed back.
        shown, culprit = way[-1] + is_backward, way[worst] + is_backward
        if rises[worst] < max(levels[-1] / 2, 1.5 * rises[second]):
            remedy = remedies.for_network(self.rows, way[-1], kind, is_backward, self.say)
            return self._finding(kind, shown, f"{said}, after a drift over layers. {remedy}")
        if culprit < 0:
            said = f"{said}, from an input of size {self.rms[-1]:.2g}. {remedies.for_input()}"
            return self._finding(kind, shown, said)
        if culprit != shown:
            said = f"is the main reason why {self.rows[shown].label} {said}"
        return self._finding(kind, culprit, f"{said}. {self._remedy(culprit)}")

    def _remedy(self, i: int) -> str:
        # A standard activation only shows what the layer before it did.
        if self.rows[i].activation not in (None, "custom"):
            i = max((j for j in range(i) if self.rows[j].params), default=-1)
        if i < 0:
            return remedies.for_input()
        biases = [at for at in self.rows[i].params if at not in self.rows[i].factors]
        # `lsuv` would keep a bias of one constant.
        is_set = any(self.params["std"][at] < 1e-6 * self.params["mean_abs"][at] for at in biases)
        lsuv = self.say.lsuv if self.variation[i] > 0 and not is_set else None
        return self.say.hedged(remedies.for_layer(self.rows[i], lsuv))

    def _finding(self, kind: str, i: int, said: str) -> Finding:
        row = self.rows[i]
        return Finding(kind, row.path, row.slice, f"{row.label} {said}")


def _passes(ratio: float) -> str:
    return f"passes back a gradient {ratio:.2g} times that near the output"


def _sized(rms: float) -> str:
    return f"has outputs of size {rms:.2g}"
