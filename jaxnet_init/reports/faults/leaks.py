"""Gradients that cross from one example to another, or from one step to a later one."""

from collections.abc import Callable, Iterator

import numpy as np

from jaxnet_init.graph.jaxprs import Op
from jaxnet_init.graph.layers import Tap
from jaxnet_init.graph.model import Origin
from jaxnet_init.layers.recurrent import GRU, LSTM, RNN
from jaxnet_init.reports.faults.evidence import Evidence, Fault, fault_at
from jaxnet_init.reports.faults.places import lies_in_row
from jaxnet_init.reports.focus import Focus
from jaxnet_init.reports.survey import Survey, Surveyed

# The operations that may cross an axis, likeliest first, with the parameter that names their axes.
_CROSSING = {
    **dict.fromkeys(("reduce_max", "reduce_sum", "reduce_min", "reduce_prod"), "axes"),
    **dict.fromkeys(("cummax", "cumsum", "cummin", "cumprod", "cumlogsumexp"), "axis"),
    "rev": "dimensions",
    **dict.fromkeys(("concatenate", "sort"), "dimension"),
    **dict.fromkeys(("conv_general_dilated", "reduce_window_sum", "reduce_window_max"), ""),
    **dict.fromkeys(
        ("reduce_window_min", "reduce_window", "fft", "scan", "pad", "gather", "reshape"), ""
    ),
}

# Gives, for each layer's row, whether its gradient reaches where a mask of examples by steps holds.
type Strays = Callable[[np.ndarray], np.ndarray]


def faults(
    evidence: Evidence,
    call: Surveyed,
    focus: Focus,
    reached: np.ndarray,
    causal: bool,
    strays: Strays,
) -> Iterator[Fault]:
    chosen, survey = focus.chosen, call.survey
    reached, example, steps = reached.reshape(chosen.shape), chosen.any(1), chosen.any(0)
    others = np.broadcast_to(~example[:, None], chosen.shape)
    later = example[:, None] & (np.arange(len(steps)) > np.flatnonzero(steps)[-1])
    crosses = (reached & others).any()
    if crosses and not (causal or _is_batch(survey, focus, bool(reached[:, ~steps].any()))):
        evidence.notes.append(
            "Entries along the input's first axis depend on each other, so they were taken for "
            "steps or nodes. If they are examples, that is a leak."
        )
    elif crosses:
        said = "lets one example's output depend on other examples"
        remedy = "Keep the first axis for the batch: check the axes that it sums over or reshapes."
        yield _placed(evidence, call, strays(others), 0, said, remedy)
    elif causal and (reached & later).any():
        remedy = "Mask the later steps, or pad on the left only."
        yield _placed(evidence, call, strays(later), 1, "lets a step see later steps", remedy)


def _is_batch(survey: Survey, focus: Focus, crosses_second_axis: bool) -> bool:
    """The first axis may hold steps or nodes instead, if there are layers that would mix those."""
    mixes = (
        survey.rows.gauges["attention"]
        or any(issubclass(layer.kind, GRU | LSTM | RNN) for layer in survey.layers)
        or any(_joins_signals(op, survey) for op in survey.live)
    )
    shapes = (survey.model.graph.outputs[index].shape for index in focus.outputs)
    has_steps = any(map(focus.has_steps, shapes))
    return not mixes or (len(focus.grid) == 2 and (crosses_second_axis or not has_steps))


def _joins_signals(op: Op, survey: Survey) -> bool:
    origins = [survey.model.origin(var) for var in op.inputs]
    if op.name == "dot_general":
        return Origin.PARAMETERS not in origins or _weights_first_axis(op, origins, survey)
    is_unbatched = op.name == "conv_general_dilated" and op.inputs[0].shape[0] == 1
    return is_unbatched or (op.name in ("scan", "scatter-add") and not _has_rows(op, survey))


def _weights_first_axis(product: Op, origins: list[Origin], survey: Survey) -> bool:
    """As a layer that mixes tokens does. No kernel has a row for each example."""
    side, length = 1 - origins.index(Origin.PARAMETERS), survey.model.data[0].shape[0]
    x, summed = product.inputs[side], product.params["dimension_numbers"][0][side]
    is_moved = x.source is not None and x.source.name == "transpose"
    return any(x.shape[axis] == length and (is_moved or not axis) for axis in summed)


def _has_rows(op: Op, survey: Survey) -> bool:
    return any(op in layer.stacks for layer in survey.layers)


def _placed(
    evidence: Evidence, call: Surveyed, strays: np.ndarray, axis: int, said: str, remedy: str
) -> Fault:
    """The leak lies after the last layer whose gradient strays, and before the next one ends."""
    rows, last = evidence.rows.layers, max(np.flatnonzero(strays).tolist(), default=-1)
    survey = call.survey
    start = rows[last].site if last >= 0 else -1
    end = min((row.site for row in rows if row.site > start), default=len(survey.ops))
    following = min(last + 1, len(rows) - 1)
    for row in evidence.rows.gauges["attention"]:
        is_before = last >= 0 and not set(rows[last].params).isdisjoint(evidence.members(row))
        if axis and (row.after == last + 1 or (row.after > last and is_before)):
            remedy = (
                "Make its causal mask hide every later step, and its softmax run over the keys."
                if row.is_masked
                else "Give its attention a causal mask."
            )
            return fault_at(row, row.after, "leak", f"{said}.", remedy)
    live = set(survey.live)
    between = [(at, op) for at, op in enumerate(survey.ops) if start < at <= end and op in live]
    crossing = [(at, op) for at, op in between if _may_cross(op, axis, survey)]
    if not crossing:
        return evidence.at_layer("leak", following, f"{said}.", remedy)
    site, op = min(crossing, key=lambda pair: _rank(pair[1]))
    is_own = lies_in_row(call.ops[site], last + 1, call)
    i, name = (following, "") if is_own else (last, "is followed by an operation that ")
    said = f"{name}{said}. The likeliest cause is its {op.name}."
    return evidence.at_layer("leak", i, said, remedy)._replace(site=site)


def _rank(op: Op) -> int:
    """A reshape that stands where a transpose should is the likeliest of all."""
    old, new = op.inputs[0].shape, op.outputs[0].shape
    is_swap = op.name == "reshape" and old != new and sorted(old) == sorted(new)
    return -1 if is_swap else list(_CROSSING).index(op.name)


def _may_cross(op: Op, axis: int, survey: Survey) -> bool:
    if op.name not in _CROSSING or survey.model.origin(*op.inputs) != Origin.DATA:
        return False
    return not _CROSSING[op.name] or axis in np.ravel(op.params[_CROSSING[op.name]])


def over_output(mask: np.ndarray, tap: Tap) -> np.ndarray:
    """A mask of examples by steps, as it broadcasts against a layer's output; or else False."""
    shape, batch = tap.var.shape, tap.batch_axis
    if batch is None or shape[batch] not in (len(mask), mask.size):
        return np.zeros((), bool)
    if shape[batch] == mask.size:  # the examples and the steps are folded into one axis
        return mask.reshape([n if axis == batch else 1 for axis, n in enumerate(shape)])
    axes = (a for a in range(len(shape)) if a != batch and shape[a] == mask.shape[1])
    # A recurrent layer counts its steps among its features, before the last of those.
    steps = next((a for a in axes if a not in tap.features[-1:]), None)
    if steps is None:
        return mask.all(1).reshape([n if axis == batch else 1 for axis, n in enumerate(shape)])
    ordered = mask if batch < steps else mask.T
    return ordered.reshape([n if axis in (batch, steps) else 1 for axis, n in enumerate(shape)])
