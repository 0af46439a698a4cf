"""The statistics of a whole run, and where it began to diverge."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
lazy from matplotlib import pyplot
lazy from matplotlib.figure import Figure

from jaxnet_init.base import checks, tables
from jaxnet_init.base.errors import located
from jaxnet_init.base.shards import fetch
from jaxnet_init.reports.rows import GaugeRow, Index, LayerRow
from jaxnet_init.reports.stats import Stats

_LARGEST_LOGIT, _MOST_GROWTH = 100.0, 1e3
# A rise begins where it leaves this multiple of the first value for good.
_ONSET = 3.0


class Divergence(NamedTuple):
    """The step at which a number began the rise that took it past its limit, and its layer.

    Attributes:
        step: the step at which the rise began.
        path: the layer whose number rose.
        slice: that layer's index in each stack around it.
        measure: the name of the number, such as `"logit_max"`.
        message: what happened, and what to change.
        source: the `file:line` of your own code, or None if it is not known.
    """

    step: int
    path: str
    slice: Index
    measure: str
    message: str
    source: str | None


class _Series(NamedTuple):
    """One measure, as (steps, rows), with each row's first value or else 1, and its limit."""

    measure: str
    rows: Sequence[LayerRow | GaugeRow]
    values: np.ndarray
    starts: np.ndarray
    limits: np.ndarray


class History:
    """The `Stats` of many steps. `divergence` is None, or says where the run began to diverge.

    A run diverges when attention's largest logit passes 100, when a layer's output grows 1,000
    times, or when an output or a gradient is not finite.

    Args:
        stats: a list of `Stats`, or those that a `scan` has stacked.
        steps: the number of each one's step. The default counts from 0.

    >>> net, x = jx.Sequential(jx.Dense(4, 4), jx.Dense(4, 4)), jnp.ones((2, 4))
    >>> params, kept = jx.init(net, jax.random.key(0)), []
    >>> for step in range(8):
    ...     params["dense_1"]["kernel"] *= 100 if step > 3 else 1
    ...     kept.append(jx.layer_stats(net, params, x))
    >>> jx.History(kept).divergence[:2]
    (4, 'dense_1')
    """

    def __init__(self, stats: Stats | Sequence[Stats], steps: Sequence[int] | None = None) -> None:
        with located("History"):
            self.stats = _stacked(stats)
            count = len(self.stats.layers["mean"])
            self.steps = np.arange(count) if steps is None else np.asarray(steps)
            if self.steps.shape != (count,):
                raise ValueError(f"steps is {checks.brief(steps)}; pass {count} numbers")
        self._series = list(self._watched())
        self.divergence = self._first_to_diverge()

    def plot(self) -> Figure:
        """Draw the loss and each watched number by step, with the layer at fault in colour."""
        loss, found = self.stats.loss, self.divergence
        shown = [each for each in self._series if each.rows]
        count = len(shown) + (loss is not None)
        figure, axes = pyplot.subplots(
            1, count, figsize=(3.6 * count, 3.4), layout="constrained", squeeze=False
        )
        if loss is not None:
            axes[0, 0].plot(self.steps, loss)
            axes[0, 0].set_title("loss")
        for panel, series in zip(axes[0, -len(shown) :], shown, strict=True):
            values = np.where(series.values > 0, series.values, np.nan)
            panel.plot(self.steps, values, color="0.7", linewidth=0.8)
            for number, row in enumerate(series.rows):
                if found and (row.path, row.slice, series.measure) == found[1:4]:
                    (line,) = panel.plot(self.steps, values[:, number], color="C3")
                    name = tables.printable(row.label)
                    legend = figure.legend(
                        [line], [name], loc="outside lower center", frameon=False
                    )
                    legend.get_texts()[0].set_parse_math(False)
            panel.set(title=series.measure, yscale="log" if (values > 0).any() else "linear")
        for panel in axes[0]:
            panel.set_xlabel("step")
            if found:
                panel.axvline(found.step, color="C3", linestyle=":")
        return figure

    def __repr__(self) -> str:
        found = self.divergence
        if found is None:
            return f"No divergence in {len(self.steps):,} recorded steps."
        return tables.printable(found.message + (f" See {found.source}." if found.source else ""))

    def _watched(self) -> Iterator[_Series]:
        rows, layers = self.stats._rows, self.stats.layers
        logits, sizes = (
            np.asarray(self.stats.attention["logit_max"]),
            np.asarray(layers["mean_abs"]),
        )
        starts = np.fmax(logits[0], 1)
        limits = np.fmax(_LARGEST_LOGIT, _ONSET * starts)
        yield _Series("logit_max", rows.gauges["attention"], logits, starts, limits)
        starts = np.fmax(sizes[0], 1)
        yield _Series("mean_abs", rows.layers, sizes, starts, _MOST_GROWTH * starts)
        never, grads = np.full(len(rows.layers), np.inf), np.asarray(layers["grad_mean_abs"])
        yield _Series("grad_mean_abs", rows.layers[::-1], grads[:, ::-1], never, never)

    def _first_to_diverge(self) -> Divergence | None:
        """Of the first numbers to pass their limits, the one that is computed first."""
        passed = []
        for series in self._series:
            is_past = ~(series.values < series.limits)
            for number in np.flatnonzero(is_past.any(0)).tolist():
                row, is_backward = series.rows[number], series.measure == "grad_mean_abs"
                place = row.after - 0.5 if isinstance(row, GaugeRow) else number
                passed.append(((is_past[:, number].argmax(), is_backward, place), series, number))
        if not passed:
            return None
        (end, *_), series, number = min(passed, key=lambda each: each[0])
        row, values = series.rows[number], series.values[:, number]
        calm = np.flatnonzero(values[:end] < _ONSET * series.starts[number])
        start = calm[-1] + 1 if len(calm) else 0
        message = (
            f"The run began to diverge at step {self.steps[start]}, in {row.label}: its "
            f"{series.measure} went from {values[0]:.3g} to {values[end]:.3g} "
            f"by step {self.steps[end]}. {_REMEDIES[series.measure]}"
        )
        source = self.stats._rows.sources.get(row.site)
        return Divergence(
            int(self.steps[start]), row.path, row.slice, series.measure, message, source
        )


_REMEDIES = {
    "logit_max": "Lower the rate, or normalise the queries and the keys.",
    "mean_abs": "Lower the rate, or call jx.diagnose with that step's parameters and batch.",
    "grad_mean_abs": "Call jx.diagnose with that step's parameters and batch.",
}


def _stacked(stats: Stats | Sequence[Stats]) -> Stats:
    if not isinstance(stats, Stats):
        if not (isinstance(stats, Sequence) and stats and all(isinstance(s, Stats) for s in stats)):
            raise TypeError(f"stats is {checks.brief(stats)}; pass a list of jx.layer_stats(...)")
        first = stats[0].layer_labels
        if odd := next((i for i, each in enumerate(stats) if each.layer_labels != first), None):
            raise ValueError(
                f"stats[{odd}] has other layers than stats[0]; pass those of one model"
            )
        # By their leaves, since batches of different sizes give rows that differ.
        columns = zip(*map(jax.tree.leaves, fetch(list(stats))), strict=True)
        stats = jax.tree.unflatten(jax.tree.structure(stats[0]), map(np.stack, columns))
    stacked: Stats = fetch(stats)
    if len(shape := stacked.layers["mean"].shape[:-1]) != 1 or not shape[0]:
        raise ValueError(
            f"these are the statistics of {shape or 'one'} calls; pass one for each step"
        )
    return stacked
