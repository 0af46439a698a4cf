"""Gradients that die, vanish, explode or are not finite."""

import collections
import itertools
import math
from collections.abc import Iterator

import numpy as np

from jaxnet_init.reports.faults import remedies
from jaxnet_init.reports.faults.evidence import Fault
from jaxnet_init.reports.faults.signal import Signal

_SMALLEST_GRADIENT, _LARGEST_GRADIENT = 1e-4, 1e3  # relative to that at the last weight layer


class Gradients:
    """The backward pass of a signal that is finite."""

    def __init__(self, signal: Signal) -> None:
        self.signal, self.evidence, self.params = signal, signal.evidence, signal.params
        self.rows, self.rms, self.grad = signal.rows, signal.rms, signal.grad

    def faults(self, *, is_signal_sound: bool) -> list[Fault]:
        """The first one, or else every branch that cannot learn. A NaN always counts."""
        trained = [i for i, row in enumerate(self.rows) if row.is_trained]
        if not trained:
            return []
        is_judged = is_signal_sound and self.evidence.judged >= len(self.rows)
        drifts = self._drifting_gradient(trained[0]) if is_judged else ()
        first = next(itertools.chain(self._from_loss(), drifts, self._non_finite(trained[0])), None)
        return [first] if first else list(self._stuck() if is_signal_sound else ())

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
                yield self.evidence.at_layer("dead", i, said, self.signal.remedy(i))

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
                yield self.signal.drift("exploding", _passes(ratio), [*way, i], effect / high, True)
            if is_main and (ratio := effect[i] / low) < _SMALLEST_GRADIENT:
                yield self.signal.drift("vanishing", _passes(ratio), [*way, i], low / effect, True)
            way += [i] * is_main


def _passes(ratio: float) -> str:
    return f"passes back a gradient {ratio:.2g} times that near the output"
