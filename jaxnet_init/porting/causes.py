"""Why a layer differs, from what the two models did since they last agreed."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxnet_init.base.errors import listing
from jaxnet_init.porting.distances import Bag, Pool, aligned, error
from jaxnet_init.porting.events import Event

_ROTATING = {"sin", "cos", "neg", "view_as_complex", "complex"}
_SILENT = {"view", "clone", "to_copy", "copy"}


class Evidence(NamedTuple):
    """What is known of the first layer that differs.

    Attributes:
        ours, theirs: the events of each model since they agreed, with the layer's own first.
        own, paired: the product or norm of each that has the layer's weights, if there is one.
        strangers: the layer's parameters whose values the other model does not have.
        inputs: the data that the other model's products take, with the names of their weights.
    """

    ours: Sequence[Event]
    theirs: Sequence[Event]
    own: Event | None
    paired: Event | None
    strangers: Sequence[str]
    inputs: Pool[Event]
    tolerance: float


def likely_cause(evidence: Evidence) -> str | None:
    """The first cause that the evidence shows, or else what the other model does there."""
    finders = (_mode, _settings, _weights, _layout, _attention, _factor, _operations)
    return next((cause for find in finders for cause in find(evidence)), None)


def _weights(evidence: Evidence) -> Iterator[str]:
    if evidence.strangers:
        yield f"the other model has no tensor with the values of {listing(evidence.strangers)}"


def _mode(evidence: Evidence) -> Iterator[str]:
    names = {event.name for event in evidence.ours}
    if "random_bits" in names:
        yield "this model is in train mode, since it draws random numbers, as dropout does"
    if _setting(evidence.theirs, "running") and "reduce_sum" in names:
        yield "this model is in train mode, since it normalises by the batch's own statistics"


def _settings(evidence: Evidence) -> Iterator[str]:
    ours, theirs = (_gelu(events) for events in evidence[:2])
    if ours and theirs and ours != theirs:
        yield f"GELU has its {ours} form here, and its {theirs} form in the other model"
    for a, b in zip(*(_setting(events, "epsilon") for events in evidence[:2]), strict=False):
        if isinstance(a, float) and isinstance(b, float) and not math.isclose(a, b, rel_tol=1e-3):
            yield f"a norm's epsilon is {a:.3g} here, and {b:.3g} in the other model"
    is_padded_apart = any("pad" in event.name for event in (*evidence.ours, *evidence.theirs))
    for a, b in zip(*(_setting(events, "padding") for events in evidence[:2]), strict=False):
        if not is_padded_apart and _sides(a) != _sides(b):
            yield f"a window's padding is {_sides(a)} here, and {_sides(b)} in the other model"


def _layout(evidence: Evidence) -> Iterator[str]:
    own, paired, tolerance = evidence.own, evidence.paired, evidence.tolerance
    if not (own and paired and own.operands and paired.operands):
        return
    x, theirs = own.operands[0], paired.operands[0]
    if x.size == theirs.size and Bag(x).distance(Bag(theirs)) <= 10 * tolerance:
        if error(x, aligned(x, theirs)) > 10 * tolerance:
            yield "its input has the same values in another order, so check the flattening order"
        elif not any(_factor(evidence)):
            yield (
                f"its input agrees, and it has the values of {paired.tensors[-1]!r}, so check how "
                "they are laid out: a transpose, the order of heads, a stride or a dilation"
            )
    for distance, _, events in evidence.inputs.nearest(x):
        if distance <= 10 * tolerance and paired not in events:
            yield (
                f"it has the values of {paired.tensors[-1]!r}, but the other model gives this "
                f"input to {listing([event.tensors[-1] for event in events])}"
            )


def _attention(evidence: Evidence) -> Iterator[str]:
    ours, theirs = (_queries_and_keys(events) for events in evidence[:2])
    if not (ours and theirs):
        return
    rotates = [any(event.name in _ROTATING for event in events) for events in evidence[:2]]
    limit = 10 * evidence.tolerance
    if not any(_in_proportion(a, b, limit) for a in ours for b in theirs):
        if any(rotates):
            yield (
                "queries and keys are rotated otherwise; check the rotary order, which pairs the "
                "halves of a head or neighbours, and the rotary base"
            )
        else:
            yield "attention takes other queries and keys; check which projection has which weights"
    if _masks(evidence.ours) != _masks(evidence.theirs):
        which = "this model" if _masks(evidence.ours) else "the other model"
        yield f"only {which} has a mask in its attention"
    yield "queries and keys agree, so check attention's mask, its scale and its count of heads"


def _factor(evidence: Evidence) -> Iterator[str]:
    ours = evidence.ours[0].value
    for event in evidence.theirs[:3]:
        if ours is not None and event.value is not None and event.value.size == ours.size:
            factor = Bag(ours).norm / (Bag(event.value).norm or math.nan)
            scaled = ours / (factor or math.nan)
            is_scaled = error(scaled, aligned(scaled, event.value)) <= evidence.tolerance
            if is_scaled and abs(factor - 1) > evidence.tolerance:
                yield f"its output is {factor:.4g} times the other model's"


def _operations(evidence: Evidence) -> Iterator[str]:
    if names := [event.name for event in evidence.theirs[::-1] if event.name not in _SILENT]:
        yield f"unknown; since they last agreed, the other model runs {listing(names, 12)}"


def _setting(events: Sequence[Event], name: str) -> list[object]:
    return [event.settings[name] for event in events if name in event.settings]


def _gelu(events: Sequence[Event]) -> object:
    names = {event.name for event in events}
    by_hand = "exact" if names & {"erf", "erfc"} else "tanh" if "tanh" in names else None
    return next(iter(_setting(events, "GELU")), by_hand)


def _sides(padding: object) -> list[tuple[int, ...]]:
    """Each distinct pair of sides that pads anything."""
    pairs = np.reshape(np.array(padding, int), (-1, 2)).tolist()
    return sorted({tuple(pair) for pair in pairs if any(pair)}) or [(0, 0)]


def _queries_and_keys(events: Sequence[Event]) -> list[np.ndarray]:
    """The factors of the earliest product of data with data."""
    products = [event for event in events if len(event.operands) == 2 and not event.tensors]
    later = [event for event in products if min(map(np.size, event.operands)) > 1]
    is_attention = any(
        n.name == "exp" or "softmax" in n.name or "attention" in n.name for n in events
    )
    return later[:2][-1].operands if later and is_attention else []


def _in_proportion(a: np.ndarray, b: np.ndarray, limit: float) -> bool:
    if a.size != b.size:
        return False
    unit_a, unit_b = (Bag(each / (Bag(each).norm or 1)) for each in (a, b))
    return unit_a.distance(unit_b) <= limit


def _masks(events: Sequence[Event]) -> bool:
    values = (event.value for event in events if event.value is not None and event.value.ndim > 1)
    return any(_setting(events, "masks")) or any(each.size and each.min() < -1e3 for each in values)
