"""Gradients that cross from one example to another, or from one step to a later one."""

from collections.abc import Callable, Iterator

import numpy as np

from jaxnet_init.graph.jaxprs import Op
from jaxnet_init.graph.layers import Tap
from jaxnet_init.graph.model import Origin
from jaxnet_init.graph.moves import MOVES, Takers
from jaxnet_init.layers.recurrent import GRU, LSTM, RNN
from jaxnet_init.reports.faults.evidence import Evidence, Fault, fault_at
from jaxnet_init.reports.faults.places import leading_to, lies_in_row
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
    """The leak lies after the last layer whose gradient strays, on the way to one that reads it."""
    survey, rows = call.survey, evidence.rows.layers
    last, live = max(np.flatnonzero(strays).tolist(), default=-1), set(survey.live)
    suspects: dict[int, int] = {}  # for the site of each, the row that it leads to
    for i in _readers(last, survey):
        if axis and not suspects and (fault := _in_attention(evidence, last, i, said)):
            return fault
        for site in leading_to(i, survey):
            if (op := survey.ops[site]) in live and _may_cross(op, axis, survey):
                suspects.setdefault(site, i)
    if not suspects:
        return evidence.at_layer("leak", min(last + 1, len(rows) - 1), f"{said}.", remedy)
    site = min(suspects, key=lambda site: _rank(survey.ops[site]))
    i, said = suspects[site], f"{said}. The likeliest cause is its {survey.ops[site].name}."
    if not lies_in_row(call.ops[site], i, call):
        i, said = last, f"is followed by an operation that {said}"
    return evidence.at_layer("leak", min(i, len(rows) - 1), said, remedy)._replace(site=site)


def _readers(last: int, survey: Survey) -> Iterator[int]:
    """The next row, and then the first rows of any other branches that take this one's output."""
    yield last + 1
    if last < 0:
        return
    end = survey.ops[survey.rows.layers[last].site]
    output = (end.outputs or end.inputs)[0]  # a spec's mark has none of its own
    takers = {op for op, _ in Takers(survey.live).of(output, MOVES) if op.name != "add"}
    for i in range(last + 2, len(survey.rows.layers)):
        if any(survey.ops[site] in takers for site in leading_to(i, survey)):
            yield i


def _in_attention(evidence: Evidence, last: int, i: int, said: str) -> Fault | None:
    """The attention that leads to row `i`, or whose queries or keys row `last` makes."""
    own = set(evidence.rows.layers[last].params if last >= 0 else ())
    for row in evidence.rows.gauges["attention"]:
        if row.after == i or (row.after > last and not own.isdisjoint(evidence.members(row))):
            remedy = (
                "Make its causal mask hide every later step, and its softmax run over the keys."
                if row.is_masked
                else "Give its attention a causal mask."
            )
            return fault_at(row, row.after, "leak", f"{said}.", remedy)
    return None


def _rank(op: Op) -> int:
    """A reshape that stands where a transpose should is the likeliest of all."""
    old, new = op.inputs[0].shape, op.outputs[0].shape
    is_swap = op.name == "reshape" and old != new and sorted(old) == sorted(new)
    return -1 if is_swap else list(_CROSSING).index(op.name)


def _may_cross(op: Op, axis: int, survey: Survey) -> bool:
    if op.name not in _CROSSING or survey.model.origin(*op.inputs) != Origin.DATA:
        return False
    if _has_rows(op, survey):  # the steps of a stack are layers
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
