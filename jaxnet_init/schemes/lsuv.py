"""Layer-sequential unit variance (Mishkin and Matas, 2016), in one forward pass."""

import collections
import functools
import itertools
import math
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxnet_init.base import checks
from jaxnet_init.base.errors import listing, located
from jaxnet_init.base.progress import waiting
from jaxnet_init.base.runtime import is_eager, own_transfers
from jaxnet_init.base.shards import fetch
from jaxnet_init.base.types import Array, PyTree
from jaxnet_init.core.initialize import init_state
from jaxnet_init.core.node import ParamInLayer
from jaxnet_init.core.outline import Outline
from jaxnet_init.core.param import WEIGHT_ROLES
from jaxnet_init.core.selectors import Where, as_selectors, last_matches
from jaxnet_init.core.spec import Layer, Spec, Wrapper
from jaxnet_init.core.trees import read_state
from jaxnet_init.graph.forms import arrays_in
from jaxnet_init.graph.jaxprs import Op
from jaxnet_init.graph.moves import MOVES, makers
from jaxnet_init.graph.products import Use
from jaxnet_init.graph.reading import Reading
from jaxnet_init.graph.running import run_visiting
from jaxnet_init.graph.traced import Traced, trace_call, with_arrays
from jaxnet_init.graph.uses import Uses
from jaxnet_init.graph.views import leaf_axes, others
from jaxnet_init.schemes.unit_variance import Point, rescaled

_TOLERANCE = 0.05
_BEFORE_A_PRODUCT = (*MOVES, "gather", "slice")


def lsuv(
    spec_or_fn: Spec | Callable[..., PyTree],
    params: PyTree,
    *args: PyTree,
    where: Where | None = None,
    **options: PyTree,
) -> PyTree:
    """Rescale each weight layer, and zero its bias, so that its output has variance 1 on a batch.

    Each slice of a stack gets its own factor, and masked steps are left out. Frozen and supplied
    parameters stay, and so does what a model set on purpose. The result is measured again, and a
    warning names each kernel that could not be calibrated, such as a recurrent or a shared one.

    Args:
        spec_or_fn: a spec, or any `fn(params, *args, **options)`.
        params: its parameters.
        args: a batch of real inputs.
        where: a selector, or a tuple of them, for the kernels to rescale. By default, all.
        options: for a spec, `state`, `key`, `train` and `mask`, as in `apply_with_state`. A
            function gets them all as keywords.

    >>> net, x = jx.Dense(8, 8), 100 * jax.random.normal(jax.random.key(1), (64, 8))
    >>> params = jx.lsuv(net, jx.init(net, jax.random.key(0)), x)
    >>> round(float(jx.apply(net, params, x).var()), 3)
    1.0
    """
    if isinstance(spec := spec_or_fn, Layer | Wrapper) and not options.get("state"):
        statistics = read_state(params, None, Outline.of(spec).statistics)
        options["state"] = init_state(spec) if statistics is None else statistics
    with located("lsuv", instead_of=("apply",)):
        checks.not_empty(args)
        traced = trace_call(spec_or_fn, params, args, options)
        reading = Reading(traced.signature, traced.arrays)
        plan = _Plan(reading, _chosen(traced, reading, where))
    with own_transfers(), waiting("lsuv: calibrating"):
        changed, results = jax.jit(plan.calibrate)(traced.arrays)
    report = functools.partial(_report, plan.refused)
    report(fetch(results)) if is_eager() else jax.debug.callback(report, results)
    if traced.form is None:
        return with_arrays(params, changed)
    return traced.form.filled(arrays_in(params) | changed)


def _chosen(traced: Traced, reading: Reading, where: Where | None) -> Collection[str]:
    if where is None:
        return reading.table
    sites = [ParamInLayer(path, p, *p._in_layer(None, path)) for path, p in reading.table.items()]
    rules = [(selector, True) for selector in as_selectors(where, "where")]
    return last_matches(rules, traced.outline.stored_sites() if traced.outline else sites, "where")


class _Result(NamedTuple):
    """For one use of a kernel: each slice's factor or else NaN, and its variance after that."""

    factors: Array
    variances: Array
    is_on_purpose: Array | bool

    def judged(self) -> np.ndarray:
        """The variances, with NaN where no factor was found. Zeros that are meant count as 1."""
        factors, variances = np.asarray(self.factors), np.asarray(self.variances)
        found = np.where(
            np.isnan(factors), np.nan, np.where(np.isnan(variances), np.inf, variances)
        )
        return np.where(self.is_on_purpose, 1, found).ravel()


def _report(refused: Mapping[str, str], results: Mapping[str, list[_Result]]) -> None:
    reasons = collections.defaultdict(list)
    for path, why in refused.items():
        reasons[why].append(path)
    for path, own in results.items():
        variances = np.concatenate([result.judged() for result in own])
        variance = variances[np.abs(variances - 1).argmax()]
        if math.isnan(variance):
            why = "its output is constant or not finite, or a kept bias alone exceeds variance 1"
            reasons[why].append(path)
        elif abs(variance - 1) > _TOLERANCE:
            reasons[f"its output is left at variance {float(variance):.3g}"].append(path)
    if reasons:
        lines = (f"\n  {listing(paths, len(paths))}: {why}" for why, paths in reasons.items())
        warnings.warn(f"lsuv could not calibrate{''.join(lines)}", stacklevel=3)


class _Plan:
    """Which layers are calibrated, and the passes that do it and check it."""

    def __init__(self, reading: Reading, chosen: Collection[str]) -> None:
        self._reading, uses, masks = reading, reading.uses, reading.model.masks
        kept = uses.supplied | {use.path for use in uses if use.view.is_frozen}
        kept |= {path for path, param in reading.table.items() if param.role == "statistic"}
        open_ = {path for path in chosen if path in reading.table and path not in kept}
        layers: dict[Op, list[Use]] = collections.defaultdict(list)
        for use in uses:
            if use.role in WEIGHT_ROLES and use.result and use.path in open_:
                layers[use.op].append(use)
        self.refused = {
            path: "its use is not understood"
            for path, own in uses.by_path.items()
            if path in open_ and uses.role(path) == "weight"
            if all(use.role is None for use in own) and uses.feeds_a_product(path)
        }
        for fused in layers.values():
            if why := _obstacle(fused, uses):
                self.refused.update(dict.fromkeys((use.path for use in fused), why))
        self._points = {
            op: Point(op, fused, view, masks.get(op))
            for op, fused in layers.items()
            if (view := fused[0].result) and not any(use.path in self.refused for use in fused)
        }
        biases = [u for u in uses if u.role == "bias" and u.layer and u.layer.op in self._points]
        self._zeroed = {bias.path for bias in biases if not bias.sets_a_rate} - kept
        for bias in (bias for bias in biases if bias.path in kept):
            use, (_, position, view) = uses.additions[bias.op][0]
            is_alike = view.inside == use.view.inside and view.spans == use.view.spans
            is_only_way = not any(end.view.is_traceable for end in use.ends)
            if view.is_traceable and is_alike and is_only_way and use.op in self._points:
                fused = self._points.pop(use.op).uses
                self._points[bias.op] = Point(bias.op, fused, view, masks.get(bias.op), position)

    def calibrate(
        self, arrays: list[jax.Array]
    ) -> tuple[dict[str, jax.Array], dict[str, list[_Result]]]:
        """The arrays that change, and how each kernel came out."""
        model, table, points = self._reading.model, self._reading.table, self._points
        old = {path: arrays[index] for path, index in model.indices.items()}

        def inputs() -> list[jax.Array]:
            new = {model.indices[path]: array for path, array in changed.items()}
            return [new.get(index, array) for index, array in enumerate(arrays)]

        def is_on_purpose(path: str) -> Array | bool:
            witness = self._reading.witnesses.get(path)
            return table[path].is_on_purpose(old[path], None if witness is None else old[witness])

        # A bias of one constant adds no variance, so it may stay.
        changed = {path: jnp.where(is_on_purpose(path), old[path], 0) for path in self._zeroed}
        factors = run_visiting(
            model.graph, inputs(), {at: p.calibrate for at, p in points.items()}
        )[1]
        for op, point in points.items():
            for use in point.uses:
                factor = jnp.where(jnp.isnan(factors[op]), 1, factors[op])
                changed[use.path] = rescaled(
                    changed.get(use.path, old[use.path]), use, point.view, factor
                )
        measured = run_visiting(
            model.graph, inputs(), {at: p.variance for at, p in points.items()}
        )[1]
        results = collections.defaultdict(list)
        for op, point in points.items():
            for use in point.uses:
                results[use.path].append(
                    _Result(factors[op], measured[op], is_on_purpose(use.path))
                )
        return changed, dict(results)


def _obstacle(fused: Sequence[Use], uses: Uses) -> str | None:
    """Why the kernels of one product cannot be calibrated."""
    for use in fused:
        own, view = uses.by_path[use.path], use.view
        if use.cell:
            return "it is recurrent"
        if any(op.name == "fft" for op in makers(others(use.stop)[0], _BEFORE_A_PRODUCT)):
            return "its output is a spectrum, whose variance is not that of the signal"
        if any(op.name != "scan" for op in view.inside):
            return "it is used inside a cond or a while loop"
        if use.shared_over or any(itertools.starmap(_overlap, itertools.combinations(own, 2))):
            return "it is used more than once"
        is_out_of_order = not view.flipped.isdisjoint({*use.stack_axes, *view.spans})
        stacks = [piece for piece in use.stack if piece.size > 1]
        stack_axes = set(leaf_axes(stacks)) - set(leaf_axes(use.inputs + use.outputs))
        is_split = len(stack_axes) < len(stacks)
        if not view.is_traceable or use.is_cut or is_out_of_order or is_split or use.is_doubtful:
            return "its slices cannot be told apart, or its output does not scale with it"
    if sum(math.prod(piece.share for piece in use.view.pieces()) for use in fused) != 1:
        return "it is concatenated with something that is left alone"
    return None


def _overlap(first: Use, second: Use) -> bool:
    a, b = first.view.spans, second.view.spans
    return all(a[axis][0] < b[axis][1] and b[axis][0] < a[axis][1] for axis in a.keys() & b.keys())
