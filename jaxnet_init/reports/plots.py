"""Signal and gradient against depth."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np
lazy from matplotlib import pyplot, ticker
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

from jaxnet_init.base import checks
from jaxnet_init.base.tables import printable

type Panels = Sequence[Axes] | np.ndarray

_PANELS = {
    "std": ("Signal", "standard deviation of the output"),
    "grad_mean_abs": ("Gradient", "mean absolute gradient of the output"),
}


def plot_reports(reports: Mapping[str, Any], axes: Panels | None = None) -> Figure:
    """Draw `{label: report}` on one figure, or on a pair of Matplotlib axes, and return the figure.

    There is a point for each weight layer. A cross marks the first fault, and a zero or a
    non-finite value leaves a gap. This needs the `plot` extra.

    Args:
        reports: results of `diagnose`, each under its name in the legend.
        axes: a pair of Matplotlib axes to draw on. The default makes a new figure.
    """
    given = reports.values() if isinstance(reports, Mapping) else [None]
    if not all(hasattr(report, "findings") for report in given):
        raise TypeError(f"reports is {checks.brief(reports)}; pass {{label: jx.diagnose(...)}}")
    if is_own := axes is None:
        _, axes = pyplot.subplots(1, 2, figsize=(10, 4), layout="constrained")
    axes = cast(np.ndarray, axes)
    if np.shape(axes) != (2,):
        raise TypeError(f"axes is {checks.brief(axes)}; pass two, as from plt.subplots(1, 2)")
    for name, report in reports.items():
        _draw(report, printable(str(name)), axes)
    for panel, (title, measure) in zip(axes, _PANELS.values(), strict=True):
        panel.set(title=title, xlabel="weight layer", ylabel=measure)
        panel.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
        panel.grid(alpha=0.3)
        _set_log_scale(panel)
    if lines := [line for line in axes[0].lines if line.get_gid()]:
        below = {"loc": "outside lower center", "ncols": 3, "frameon": False} if is_own else {}
        owner = axes[0].figure if is_own else axes[0]
        legend = owner.legend(lines, [line.get_gid() for line in lines], **below)
        for text in legend.get_texts():
            text.set_parse_math(False)
    return axes[0].figure


def _draw(report: Any, name: str, axes: Panels) -> None:
    is_point = np.array([row.has_weights for row in report._rows.layers], bool)
    is_point |= not is_point.any()
    depths, marks = np.cumsum(is_point), list(report._marked().items())[:1]
    caption = ": ".join(filter(None, [name, *(kind for _, kind in marks)]))
    style: dict[str, Any] = {}
    for panel, field in zip(axes, _PANELS, strict=True):
        values = report._tables["layers"][field].astype(float)[is_point]
        values[~(np.isfinite(values) & (values > 0))] = np.nan
        # Between gaps, a point has no line to show it.
        marker = "." if len(values) <= 60 or np.isnan(values).any() else ""
        (line,) = panel.plot(depths[is_point], values, marker=marker, gid=caption, **style)
        style["color"] = line.get_color()
        for row, _ in marks:
            depth = max(depths[row], 1)
            cross = {"marker": "X", "color": style["color"], "ms": 10, "mec": "white", "zorder": 3}
            if np.isnan(value := values[depth - 1]):
                panel.plot(depth, 0, transform=panel.get_xaxis_transform(), clip_on=False, **cross)
            else:
                panel.plot(depth, value, **cross)


def _set_log_scale(panel: Axes) -> None:
    """Over two decades at least, or a level line would be magnified into a slope."""
    values = np.concatenate([[np.nan], *(np.ravel(line.get_ydata()) for line in panel.lines)])
    logs = np.log10(values[values > 0]) if (values > 0).any() else np.zeros(1)
    middle, half = (logs.max() + logs.min()) / 2, max(np.ptp(logs) * 0.56, 1)
    panel.set_ylim(10 ** (middle - half), 10 ** (middle + half))
    panel.set_yscale("log")
