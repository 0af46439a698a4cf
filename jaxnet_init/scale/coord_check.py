"""Whether each layer's changes keep their size as a model grows."""

import dataclasses
import functools
import math
import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np
lazy import optax
lazy from matplotlib import pyplot
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

from jaxnet_init.base import checks, tables
from jaxnet_init.base.errors import located
from jaxnet_init.base.types import PyTree
from jaxnet_init.core.forward import apply_with_state
from jaxnet_init.core.initialize import init, init_state
from jaxnet_init.core.outline import Outline
from jaxnet_init.core.spec import Spec, as_module
from jaxnet_init.core.trees import by_path
from jaxnet_init.graph.layers import find_layers
from jaxnet_init.graph.reading import Reading
from jaxnet_init.graph.traced import trace_call
from jaxnet_init.reports.outputs import outputs_of
from jaxnet_init.training.optimizer import optimizer

# Right models reach 0.2 and -0.5 at small sizes, and a missing factor gives 0.5 or -1 or more.
_STEEPEST_RISE, _STEEPEST_FALL = 0.3, -0.7


class _Measures(NamedTuple):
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
    """How each layer's output and its change in training depend on the model's size."""

    sizes: tuple[float, ...]
    _measures: Mapping[str, Sequence[_Measures]]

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
        """The table of slopes, and the verdict."""
        verdict = textwrap.fill(tables.printable(self._verdict()), 100)
        return f"{self._table().text(fold=fold)}\n\n{verdict}"

    def plot(self, axes: Axes | None = None) -> Figure:
        """Draw each layer's change against size, and return the figure. Level lines are right."""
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
        """Causes come first: a wrong start, then a wrong rate, then what those lead to."""
        rules = [
            ("start", 1, "its output grows as size^{:.2f} before any step; lower its first spread"),
            (
                "own",
                1,
                "its own updates grow as size^{:.2f}; its rate has to fall faster with size",
            ),
            (
                "own",
                -1,
                "its own updates shrink as size^{:.2f}, so it stops learning; raise its rate",
            ),
            (
                "change",
                1,
                "its output's change grows as size^{:.2f}; check the factors on its input",
            ),
        ]
        faults: dict[str, str] = {}
        for name, sign, message in rules:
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
        slopes = (
            [self._slope(path, name) for name in _Measures._fields] for path in self._measures
        )
        rows = [
            [path, *("" if math.isnan(s) else f"{s:+.2f}" for s in each)]
            for path, each in zip(self._measures, slopes, strict=True)
        ]
        marked = [index for index, path in enumerate(self._measures) if path == self.first]
        return tables.Table(("layer", "output", "change", "own updates"), rows, 1, marked)


def coord_check(
    make: Callable[[PyTree], Spec],
    sizes: Sequence[float],
    tx: optax.GradientTransformation,
    *args: PyTree,
    loss: Callable[[PyTree], jax.Array],
    steps: int = 3,
    key: jax.Array | None = None,
) -> CoordCheck:
    """Train `make(size)` for a few steps at each size, and report how each layer's change grows.

    Under muP no layer's change depends on the size. The result has `slopes`, the verdict `ok`, the
    `first` layer at fault, and `plot()`. Only the layers that every size has are listed.

    Args:
        make: gives the spec for a size, such as `lambda width: jx.MuP(net(width), net(64))`.
        sizes: at least two widths or depths. A range of 8 or more gives clear slopes.
        tx: the optimizer, which is put inside `jx.optimizer`.
        args: one batch of inputs, which every step uses. The model runs in inference mode.
        loss: a function from the model's output to one number.
        steps: how many steps to take.
        key: for the first values. It defaults to `jax.random.key(0)`.

    >>> import optax
    >>> mlp = lambda n: jx.Sequential(jx.Dense(8, n), jx.Activation("relu"), jx.Dense(n, 1))
    >>> x = jax.random.normal(jax.random.key(1), (16, 8))
    >>> loss = lambda y: ((y - 1) ** 2).mean()
    >>> jx.coord_check(mlp, [64, 256, 1024], optax.adam(1e-3), x, loss=loss).first
    'dense_1'
    >>> under_mup = lambda n: jx.MuP(mlp(n), mlp(64))
    >>> jx.coord_check(under_mup, [64, 256, 1024], optax.adam(1e-3), x, loss=loss).ok
    True
    """
    with located("coord_check"):
        numbers = tuple(float(checks.positive(size, "a size")) for size in sizes)
        if len(set(numbers)) < 2:
            raise ValueError(f"sizes is {checks.brief(sizes)}; pass at least two, as in [64, 512]")
        steps, key = checks.size(steps, "steps"), jax.random.key(0) if key is None else key
        runs = [
            _measure(as_module(make(size), "make(size)"), tx, args, loss, steps, key)
            for size in sizes
        ]
        paths = [path for path in runs[0] if all(path in run for run in runs)]
        if not any(run[path].change for run in runs for path in paths):
            raise ValueError(
                "no layer changed; use a loss with a gradient, and a rate above 0 from the start"
            )
    return CoordCheck(numbers, {path: [run[path] for run in runs] for path in paths})


def _measure(
    spec: Spec,
    tx: optax.GradientTransformation,
    args: Sequence[PyTree],
    loss: Callable[[PyTree], jax.Array],
    steps: int,
    key: jax.Array,
) -> dict[str, _Measures]:
    outline, tx, params, state = (
        Outline.of(spec),
        optimizer(spec, tx),
        init(spec, key),
        init_state(spec),
    )

    @jax.jit
    def step(params: PyTree, moments: PyTree) -> PyTree:
        grads = jax.grad(lambda params: loss(apply_with_state(spec, params, state, *args)[0]))(
            params
        )
        updates, moments = tx.update(grads, moments, params)
        return optax.apply_updates(params, updates), moments

    trained, moments = params, tx.init(params)
    for _ in range(steps):
        trained, moments = step(trained, moments)
    signature, arrays, _, _ = trace_call(spec, params, args, {"state": state})
    places, old, new = dict(signature.indices), by_path(params), by_path(trained)

    def outputs(values: Mapping[str, jax.Array]) -> PyTree:
        changed = {places[path]: array for path, array in values.items()}
        return outputs_of(signature, [changed.get(at, array) for at, array in enumerate(arrays)])

    before, after, measures = outputs(old), outputs(new), {}
    for layer in find_layers(Reading(signature).uses):
        own, path = [at for at in layer.paths if at in old], layer.path
        without = outputs(new | {at: old[at] for at in own})[path] if own else after[path]
        factors = outline.params[own[-1]]._factors if own else None  # the last sets the output
        multiplier = 1.0 if factors is None else factors.multiplier
        sizes = _size(before[path]), _size(after[path], before[path]), _size(after[path], without)
        measures[path] = _Measures(
            sizes[0] / max(multiplier, 1), sizes[1] / max(multiplier, 1), sizes[2] / multiplier
        )
    return measures


def _size(output: PyTree, other: PyTree = None) -> float:
    """The root mean square of an output, or of its difference from another."""
    ours, theirs = (
        [np.asarray(a, np.float64) for a in jax.tree.leaves(each)] for each in (output, other)
    )
    with np.errstate(all="ignore"):
        values = np.concatenate(
            [
                np.ravel(a - b)
                for a, b in zip(ours, theirs or [np.zeros(())] * len(ours), strict=True)
            ]
        )
        return float(np.nan_to_num(np.sqrt(np.mean(values**2)), nan=math.inf, posinf=math.inf))
