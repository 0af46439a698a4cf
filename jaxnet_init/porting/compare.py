"""Two models side by side, to find the first layer at which they differ."""

import collections
import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxnet_init.base.errors import located
from jaxnet_init.base.progress import progress
from jaxnet_init.base.types import PyTree, Shape
from jaxnet_init.core.spec import Spec
from jaxnet_init.graph.layers import FoundLayer, find_layers
from jaxnet_init.graph.sources import source_of
from jaxnet_init.graph.traced import trace_call
from jaxnet_init.porting import in_torch
from jaxnet_init.porting.causes import Evidence, likely_cause
from jaxnet_init.porting.comparison import OUTPUT, Comparison, Row
from jaxnet_init.porting.distances import Bag, Pool, aligned, error, output_error
from jaxnet_init.porting.events import Event, Recording, leading_to
from jaxnet_init.porting.examples import Example, as_example
from jaxnet_init.porting.in_jax import Machine, Slot

# An error this many times the tolerance cannot have faded by the next layer.
_TOO_LARGE_TO_FADE = 30


def compare(
    spec: Spec,
    params: PyTree,
    other: PyTree,
    *args: PyTree,
    state: PyTree = None,
    run: in_torch.Run | None = None,
    **inputs: PyTree,
) -> Comparison:
    """Run two models on the same inputs, and report the first layer at which they differ.

    The result has `first`, which is that layer's path or None, its `source` line and the likely
    `cause`. It prints each layer's error, as text or as HTML. Names play no part: each layer is
    compared with the other model's array that is nearest to its output.

    Args:
        spec: the model to check.
        params: its parameters, or an adopted model's own form.
        other: a PyTorch module, which runs in evaluation mode and is left as it was; or
            `(spec, params)`, or `(spec, params, state)`.
        args: the inputs, in the JAX model's form.
        state: the running statistics of `spec`, if it has any and they are not in `params`.
        run: `run(module, *args)` calls a PyTorch module, as for `port`.
        inputs: side inputs. A PyTorch module, or `run`, gets them as tensors under the same names.

    >>> net = jx.Sequential(jx.Dense(4, 4), jx.Activation("gelu_exact"), jx.Dense(4, 2))
    >>> twin = jx.Sequential(jx.Dense(4, 4), jx.Activation("gelu_tanh"), jx.Dense(4, 2))
    >>> params = jx.init(net, jax.random.key(0))
    >>> x = 3 * jax.random.normal(jax.random.key(1), (8, 4))
    >>> jx.compare(net, params, (net, params), x).first is None
    True
    >>> jx.compare(net, params, (twin, params), x).cause
    'GELU has its exact form here, and its tanh form in the other model'
    """
    with located("compare"):
        example = as_example(args, inputs)
        machine = _machine(example, spec, params, state)
        if isinstance(other, tuple) and len(other) in (2, 3):
            return compare_runs(machine, _machine(example, *other).record()[0])
        in_torch.check_module(other, "other")
        with in_torch.prepared(other):
            theirs = in_torch.record(other, example, run, machine.may_move_channels)
        return compare_runs(machine, theirs)


def _machine(example: Example, spec: Spec, params: PyTree, state: PyTree = None) -> Machine:
    options = example.named | ({} if state is None else {"state": state})
    return Machine(trace_call(spec, params, example.args, options))


class _Call(NamedTuple):
    """One call of a layer, and the other model's nearest events."""

    layer: FoundLayer
    slice: Shape
    slot: Slot
    event: Event
    error: float
    nearest: list[Event]


def compare_runs(machine: Machine, theirs: Recording) -> Comparison:
    """`machine` has its parameters and its inputs."""
    ours, made = machine.record()
    tolerance, pool = max(ours.tolerance, theirs.tolerance), Pool(_arrays(theirs))
    order = {event: at for at, event in enumerate(ours.events)}
    calls = [
        _Call(
            layer,
            index or layer.part,
            slot,
            made[slot],
            *_nearest(machine.get(slot), pool, tolerance),
        )
        for layer in progress(find_layers(machine.reading.uses), "compare: pairing")
        for tap in layer.taps
        for index, slot in machine.slots.get(tap.var, {}).items()
        if slot in made
    ]
    calls.sort(key=lambda call: order[call.event])
    last = output_error(ours.output, theirs.output)
    differing = _differing(calls, ours.events, last > tolerance, tolerance)
    rows = [
        Row(call.layer.path, call.slice, call.error, _name(call.nearest), call.event in differing)
        for call in calls
    ]
    rows.append(Row(OUTPUT, (), last, OUTPUT, last > tolerance))
    if not any(row.differs for row in rows):
        return Comparison(rows, tolerance)
    first = next((call for call in calls if call.event in differing), None)
    slot = machine.output if first is None else first.slot
    agreed = [call for call in calls if call.error <= tolerance]
    before = leading_to([made[slot]], {call.event for call in agreed}) if slot in made else []
    known = {event for call in agreed for event in call.nearest}
    cause = (
        likely_cause(_evidence(first, before, ours, theirs, known, tolerance)) if before else None
    )
    op = slot.maker and slot.maker.op
    return Comparison(rows, tolerance, source_of(op) if op else None, cause)


def _arrays(recording: Recording) -> Iterator[tuple[np.ndarray, Event]]:
    """Each array that it made, and those of layers side by side, which this model may fuse."""
    beside = collections.defaultdict(list)
    for event in recording.events:
        if event.value is not None:
            yield event.value, event
            if event.tensors and event.operands:
                beside[event.operands[0].size, Bag(event.operands[0]).norm].append(event)
    for events in beside.values():
        for count in range(2, len(events) + 1) if len(events) <= 4 else ():
            for group in itertools.combinations(events, count):
                joined = np.concatenate(
                    [event.value.ravel() for event in group if event.value is not None]
                )
                yield from ((joined, event) for event in group)


def _nearest(values: np.ndarray, pool: Pool[Event], tolerance: float) -> tuple[float, list[Event]]:
    found = [(math.inf, list[Event]())]
    for distance, theirs, events in pool.nearest(values):
        if theirs.size == values.size:
            gap = error(values, aligned(values, theirs))
            # The same values in an order that no transpose gives, as a fused layer has them.
            is_shuffled = gap > _TOO_LARGE_TO_FADE * tolerance and distance <= 10 * tolerance
            gap = error(Bag(values).sorted, Bag(theirs).sorted) if is_shuffled else gap
            found.append((gap, events))
            if gap <= tolerance:
                break
    return min(found, key=lambda each: each[0])


def _differing(
    calls: Sequence[_Call], events: Sequence[Event], is_output_off: bool, tolerance: float
) -> set[Event]:
    """A layer may have no counterpart. It is known by a large error, which what it feeds lacks."""
    errors = {call.event: call.error for call in calls}
    feeds_a_difference, differing = set(events[-1:] if is_output_off else ()), set()
    for event in reversed(events):
        is_felt = event in feeds_a_difference
        if (gap := errors.get(event)) is not None:
            is_felt = gap > tolerance and (is_felt or gap < _TOO_LARGE_TO_FADE * tolerance)
            differing |= {event} if is_felt else set()
        if is_felt:
            feeds_a_difference.update(event.parents)
    return differing


def _name(events: Sequence[Event]) -> str:
    tensors = (name for event in events for name in event.tensors)
    return next(
        (re.sub(r"[./][^./]*$", "", name) for name in tensors), events[0].name if events else ""
    )


def _evidence(
    first: _Call | None,
    before: list[Event],
    ours: Recording,
    theirs: Recording,
    known: set[Event],
    tolerance: float,
) -> Evidence:
    paths = [] if first is None else first.layer.paths
    holders = {path: _holders(ours.tensors[path], first, theirs.tensors) for path in paths}
    main = max(paths, key=lambda path: ours.tensors[path].size, default=None)
    readers = [e for e in theirs.events if main and not holders[main].isdisjoint(e.tensors)]
    paired = next((event for event in readers if event not in known), next(iter(readers), None))
    ends = [paired] if paired else theirs.events[-1:] if first is None else first.nearest[:1]
    inputs = Pool((e.operands[0], e) for e in theirs.events if e.tensors and e.operands)
    own = next((event for event in before if main in event.tensors), None)
    strangers = [path for path in paths if not holders[path]]
    return Evidence(before, leading_to(ends, known), own, paired, strangers, inputs, tolerance)


def _holders(values: np.ndarray, call: _Call | None, tensors: Mapping[str, np.ndarray]) -> set[str]:
    """The tensors that hold some of a parameter's values, whatever the layout."""
    for index in call.slice if call else ():
        values = values[index] if values.ndim > 1 and index < len(values) else values
    sample = np.unique(values.flat[np.random.default_rng(0).integers(values.size, size=12)])
    counts = {
        name: np.isin(sample, tensor[np.isin(tensor, sample)]).sum()
        for name, tensor in tensors.items()
    }
    most = max(counts.values(), default=0)
    return {name for name, count in counts.items() if count == most and 4 * count >= len(sample)}
