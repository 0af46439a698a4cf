"""Layer-sequential unit variance (Mishkin and Matas, 2016), in one forward pass."""

import collections
import functools
import itertools
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxnet_init.base import checks
from jaxnet_init.base.errors import listing, located
from jaxnet_init.base.runtime import is_eager, working_dtype
from jaxnet_init.base.shards import fetch
from jaxnet_init.core.forward import apply_with_state
from jaxnet_init.core.initialize import init_state
from jaxnet_init.core.param import WEIGHT_ROLES
from jaxnet_init.core.spec import Layer, Wrapper
from jaxnet_init.tracing.graph import Graph, Op, every_op, run, run_scan
from jaxnet_init.tracing.model import Model, check_function
from jaxnet_init.tracing.uses import Use, Uses
from jaxnet_init.tracing.views import WHOLE, View, leaf_axes


def lsuv(spec_or_fn: Any, params: Any, *args: Any, **options: Any) -> Any:
    """Rescale each weight layer, and zero its bias, so that its output has variance 1 on a batch.

    Each slice of a stack gets its own factor. Frozen and supplied parameters are left alone. So is
    a kernel that cannot be calibrated, such as a recurrent, shared or zero one: a warning names it.

    Args:
        spec_or_fn: a spec, or any `fn(params, *args, **options)`.
        params: its parameters.
        args: a batch of real inputs.
        options: for a spec, `state`, `key`, `train` and `mask`, as in `apply_with_state`.

    >>> net, x = jx.Dense(8, 8), 100 * jax.random.normal(jax.random.key(1), (64, 8))
    >>> params = jx.lsuv(net, jx.init(net, jax.random.key(0)), x)
    >>> round(float(jx.apply(net, params, x).var()), 3)
    1.0
    """
    fn = spec_or_fn
    if isinstance(spec := spec_or_fn, Layer | Wrapper):
        state = options.pop("state", None) or init_state(spec)

        def fn(params: Any, *args: Any, **options: Any) -> Any:
            return apply_with_state(spec, params, state, *args, **options)

    with located("lsuv"):
        checks.not_empty(args)
        check_function(fn)
        model = Model(
            lambda params, args, options: fn(params, *args, **options), params, (args, options)
        )
    plan = _Plan(model, Uses(model))
    changed, failures = jax.jit(plan.calibrate)(model.params.arrays, model.args.arrays)
    report = functools.partial(_report, plan.refused)
    report(fetch(failures)) if is_eager() else jax.debug.callback(report, failures)
    return model.with_params(changed)


def _report(refused: Mapping[str, str], failures: Mapping[str, Any]) -> None:
    reason = "its output is constant or not finite, or a kept bias alone exceeds variance 1"
    reasons = collections.defaultdict(list)
    for path, why in {**refused, **{p: reason for p, failed in failures.items() if failed}}.items():
        reasons[why].append(path)
    if reasons:
        lines = (f"\n  {listing(paths, len(paths))}: {why}" for why, paths in reasons.items())
        warnings.warn(f"lsuv could not calibrate{''.join(lines)}", stacklevel=3)


class _Point(NamedTuple):
    """Where a layer is measured: at its product, or else where its kept bias is added."""

    uses: list[Use]
    view: View
    position: int | None


class _Plan:
    """Which layers are calibrated, and the pass that does it."""

    def __init__(self, model: Model, uses: Uses) -> None:
        self._model = model
        kept = {use.path for use in uses if use.view.is_frozen or use.view.is_supplied}
        layers: dict[Op, list[Use]] = collections.defaultdict(list)
        for use in uses:
            if use.role in WEIGHT_ROLES and use.result and use.path not in kept:
                layers[use.op].append(use)
        self.refused = {
            path: "its use is not understood"
            for path, own in uses.by_path.items()
            if own and path not in kept and all(use.role is None for use in own)
            if uses.role(path) == "weight"
        }
        for fused in layers.values():
            if why := _obstacle(fused, uses):
                self.refused.update(dict.fromkeys((use.path for use in fused), why))
        self._points = {
            op: _Point(fused, fused[0].result, None)  # type: ignore[arg-type]
            for op, fused in layers.items()
            if not any(use.path in self.refused for use in fused)
        }
        calibrated = set(self._points)
        biases = [u for u in uses if u.role == "bias" and u.layer and u.layer.op in calibrated]
        self._zeroed = {bias.path for bias in biases} - kept
        for bias in (bias for bias in biases if bias.path in kept):
            use, (_, position, view) = uses.additions[bias.op][0]
            is_alike = view.inside == use.view.inside and view.spans == use.view.spans
            is_only_way = not any(end.view.is_traceable for end in use.ends)
            if view.is_traceable and is_alike and is_only_way and use.op in self._points:
                self._points[bias.op] = _Point(self._points.pop(use.op).uses, view, position)

    def calibrate(
        self, params: list[Any], args: list[Any]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """The arrays that change, and for each kernel whether any of its slices failed."""
        indices = self._model.indices
        changed = {path: jnp.zeros_like(params[indices[path]]) for path in self._zeroed}
        inputs = [*params, *args]
        for path, zeros in changed.items():
            inputs[indices[path]] = zeros
        factors = self._run(self._model.graph, inputs)[1]
        failures: dict[str, Any] = collections.defaultdict(bool)
        for point, factor in zip(self._in(self._model.graph), factors, strict=True):
            for use in point.uses:
                array = changed.get(use.path, params[indices[use.path]])
                changed[use.path] = _rescaled(array, use, point.view, jnp.nan_to_num(factor, nan=1))
                failures[use.path] |= jnp.isnan(factor).any()
        return changed, dict(failures)

    def _in(self, graph: Graph) -> list[_Point]:
        return [self._points[op] for op in every_op(graph) if op in self._points]

    def _run(self, graph: Graph, inputs: Sequence[Any]) -> tuple[list[Any], list[jax.Array]]:
        """The outputs of the calibrated graph, and the factor of each point in it."""
        factors: list[jax.Array] = []

        def bind(op: Op, *args: Any) -> list[Any]:
            if op.bodies and self._in(op.bodies[0]):
                outputs, inner = run_scan(op, args, lambda given, _: self._run(op.bodies[0], given))
                factors.extend(inner)
                return outputs
            if (point := self._points.get(op)) is None:
                return op.bind(*args)
            if point.position is None:
                y, bias = op.bind(*args)[0], None
            else:
                y, bias = args[point.position], args[1 - point.position]
            factor, scaled = _unit_variance(y, bias, point)
            factors.append(factor)
            return [scaled]

        values = dict(zip(graph.inputs, inputs, strict=True))
        return run(graph.ops, values, graph.outputs, bind), factors


def _obstacle(fused: Sequence[Use], uses: Uses) -> str | None:
    """Why the kernels of one product cannot be calibrated."""
    for use in fused:
        own, view = uses.by_path[use.path], use.view
        if use.cell:
            return "it is recurrent"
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


def _unit_variance(y: jax.Array, bias: Any, point: _Point) -> tuple[jax.Array, jax.Array]:
    """For each slice, the s that gives `s y + bias` variance 1, or NaN; and that sum."""
    pieces, stack = point.view.pieces(), leaf_axes(point.uses[0].stack)
    within = tuple(index for index, piece in enumerate(pieces) if piece.axis not in stack)
    mean = functools.partial(jnp.mean, axis=within, keepdims=True)

    def by_piece(array: Any) -> jax.Array:
        whole = jnp.broadcast_to(array, y.shape).astype(working_dtype(y.dtype))
        return whole.reshape([piece.size for piece in pieces])

    signal, offset = by_piece(y), by_piece(0 if bias is None else bias)
    peak = jnp.abs(signal).max(within, keepdims=True, initial=0)  # so that no square overflows
    a, b = signal / peak - mean(signal / peak), offset - mean(offset)
    aa, ab, room = mean(a * a), mean(a * b), 1 - mean(b * b)
    factor = (jnp.sqrt(ab * ab + aa * room) - ab) / aa / peak
    is_sound = (aa > np.finfo(aa.dtype).eps ** 1.5) & (room > 0) & jnp.isfinite(factor)
    total = (signal * jnp.where(is_sound, factor, 1) + offset).astype(y.dtype)
    return jnp.where(is_sound, factor, jnp.nan).squeeze(within), total.reshape(y.shape)


def _rescaled(array: jax.Array, use: Use, output: View, factor: jax.Array) -> jax.Array:
    """Multiply the part of `array` that this use takes. `factor` has its scans, then its stack."""
    scanned = {op: axis for axis, op in use.view.picked.items()}
    axes = [scanned[op] for op in use.view.inside]
    axes += [piece.axis for piece in output.pieces() if piece.axis in leaf_axes(use.stack)]
    wide = array.astype(working_dtype(array.dtype))
    factor = jnp.expand_dims(factor, range(len(axes), array.ndim)).astype(wide.dtype)
    spans = (use.view.spans.get(axis, WHOLE) for axis in range(array.ndim))
    part = tuple(
        slice(int(a * n), int(b * n)) for (a, b), n in zip(spans, array.shape, strict=True)
    )
    scaled = wide[part] * jnp.moveaxis(factor, range(len(axes)), axes)
    return (wide.at[part].set(scaled) if use.view.spans else scaled).astype(array.dtype)
