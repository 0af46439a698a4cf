"""The forward and the backward pass of a traced call, with a tap on every layer's output.

Each tap has a probe: an array that nothing reads, whose "gradient" is that of the output, or its
size. So it leaves a scan or a `remat` as any gradient does.
"""

import collections
import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import jaxpr_as_fun

from jaxnet_init.base.host import numpy_for
from jaxnet_init.base.types import Array, PyTree
from jaxnet_init.core import masks
from jaxnet_init.graph.jaxprs import Call, Var, read
from jaxnet_init.graph.layers import FoundLayer, Tap, mask_shape
from jaxnet_init.graph.running import Values, finish, run_visiting
from jaxnet_init.initializers import normal
from jaxnet_init.reports import measures
from jaxnet_init.reports.focus import focus_of
from jaxnet_init.reports.survey import Survey


class Seen(NamedTuple):
    """What a tap took, with a leading axis for each scan around it.

    Either the output, its mask and its gradient; or else only their statistics, in `measured`.
    """

    output: PyTree
    mask: Array | None
    measured: Array | None
    grad: PyTree = None

    def table(self, tap: Tap, layer: FoundLayer) -> Array:
        """`OF_OUTPUTS` and the size of the gradient, for each slice of the layer."""
        xp = numpy_for(self.grad)
        if self.measured is not None:
            table = xp.concatenate([self.measured, self.grad], -1)
            return table.reshape(-1, table.shape[-1])
        loops = tap.loops
        stack = [axis for axis, loop in enumerate(loops) if loop in layer.stacks]
        steps = [axis for axis, loop in enumerate(loops) if loop not in layer.stacks]
        # A loop over examples holds the batch. In one over time, each step has its own.
        mapped = [axis for axis in steps if not loops[axis].carries()]
        own = [] if tap.batch_axis is None else [len(loops) + tap.batch_axis]
        batch = (mapped or own or steps)[:1]
        units = [len(loops) + axis for axis in tap.features if axis >= 0]
        y, grad, mask = (
            _ordered(a, stack, batch, units) for a in (self.output, self.grad, self.mask)
        )
        outputs = measures.of_outputs(y, mask, len(stack), tap.units)
        return xp.concatenate([outputs, measures.of_gradients(grad, mask, len(stack))], 1)


def _ordered[A: (Array, Array | None)](
    array: A, stack: list[int], batch: list[int], units: list[int]
) -> A:
    """With the stack and the batch first, and the units last. With no batch, it is one example."""
    if array is None:
        return array
    xp = numpy_for(array)
    first: list[int] = stack + batch
    moved = xp.moveaxis(array, first + units, [*range(len(first)), *range(-len(units), 0)])
    return moved if batch else xp.expand_dims(moved, len(stack))


class Passes(NamedTuple):
    """What both passes give.

    Attributes:
        taps, dials: an item for each tap of each layer in turn, and for each dial of each gauge.
        chance: the loss of an output of zeros, if it is a cross-entropy.
        reached: by example and step, whether the focus's entry has a gradient.
    """

    loss: jax.Array | None
    grads: dict[str, Array]
    state: dict[str, Array]
    taps: list[Seen]
    dials: list[Array]
    input_mask: Array | None
    chance: Array | None = None
    reached: Array | None = None


def both_passes(
    survey: Survey, arrays: Sequence[jax.Array], is_focused: PyTree, *, in_place: bool
) -> Passes:
    """With `in_place`, each output is measured where it is made, if that can be done.

    Unless `is_focused` is None, it chooses while the program runs between the usual backward pass
    and that of the `Focus`, so that one compiled program serves for both.
    """
    graph, indices, signature = survey.model.graph, survey.model.indices, survey.signature
    arrays, closed_over = arrays[: len(graph.inputs)], arrays[len(graph.inputs) :]
    focus = None if is_focused is None or not focus_of(survey).outputs else focus_of(survey)
    taps = [
        (tap, in_place and len(tap.loops) == len(layer.stacks))
        for layer in survey.layers
        for tap in layer.taps
    ]
    dials = [dial for gauge in survey.gauges for dial in gauge.dials]
    sums = focus.batch_sums if focus else []
    steps = [*(tap.step for tap, _ in taps), *(dial.step for dial in dials), *sums]
    numbers: dict[Call, list[int]] = collections.defaultdict(list)
    for number, step in enumerate(steps):
        numbers[step].append(number)

    def visit(step: Call, entry: PyTree, values: Values, probes: Mapping[int, jax.Array]) -> PyTree:
        finish(step, values)
        if focus and focus.tap and focus.tap.step is step:
            values[focus.entry] += entry
        found: dict[int, PyTree] = {}
        for number in numbers[step]:
            if number < len(taps):
                found[number] = _tapped(*taps[number], values, probes[number])
            elif (place := number - len(taps)) < len(dials):
                found[number] = dials[place].read(values)
            else:
                total = values[step.outputs[0]]
                values[step.outputs[0]] = jnp.where(is_focused, jax.lax.stop_gradient(total), total)
        return found

    def loss_of(results: Sequence[jax.Array]) -> list[jax.Array]:
        assert survey.loss is not None
        return jaxpr_as_fun(survey.loss.jaxpr)(*closed_over, *results)

    def forward(trained: Mapping[str, jax.Array], probes: list[jax.Array], entry: PyTree) -> PyTree:
        new = {indices[path]: array for path, array in trained.items()}
        if focus and not focus.tap:
            at = graph.inputs.index(focus.entry)
            new[at] = arrays[at] + entry
        outputs, found = run_visiting(
            graph,
            [new.get(index, array) for index, array in enumerate(arrays)],
            {step: functools.partial(visit, step, entry) for step in numbers},
            {step: {n: probes[n] for n in own if n < len(taps)} for step, own in numbers.items()},
        )
        seen = [found[step][number] for number, step in enumerate(steps[: len(taps) + len(dials)])]
        results = outputs[: len(signature.result.positions)]
        ends = loss_of(results) if survey.loss else [outputs[index] for index in survey.counted]
        focused = [outputs[index] for index in focus.outputs] if focus else []
        state = {path: outputs[index] for path, index in signature.new_state}
        return (ends, focused), (seen, state, results)

    params = {path: arrays[indices[path]] for path in survey.params}
    trained = {path: a for path, a in params.items() if survey.model.var(path).is_inexact}
    probes, entry = [_probe(*each) for each in taps], focus and _zeros(focus.entry)
    (ends, focused), pull_back, (seen, state, results) = jax.vjp(
        forward, trained, probes, entry, has_aux=True
    )
    loss = ends[0] if survey.loss else None
    pulled = [jnp.ones_like(ends[0])] if survey.loss else [cotangent(*e) for e in enumerate(ends)]
    if focus:
        pulled = [jnp.where(is_focused, jnp.zeros_like(each), each) for each in pulled]
        focused = [focus.cotangent(y, is_focused) for y in focused]
    grads, sizes, at_entry = pull_back((pulled, focused))
    grads |= {path: jnp.zeros_like(a) for path, a in params.items() if path not in trained}
    tapped = [each._replace(grad=size) for each, size in zip(seen, sizes, strict=False)]
    passes = Passes(loss, grads, state, tapped, seen[len(taps) :], _input_mask(survey, arrays))
    if is_focused is not None and survey.is_cross_entropy:
        # Zeros that XLA could see, it would spend seconds on folding.
        blank = [
            jnp.where(is_focused, y, 0) if i in survey.counted else y for i, y in enumerate(results)
        ]
        passes = passes._replace(chance=loss_of(blank)[0])
    return passes._replace(reached=focus.reached(at_entry)) if focus else passes


def _zeros(var: Var) -> jax.Array:
    sharding = var.aval.sharding if any(var.aval.sharding.spec) else None
    return jnp.zeros(var.shape, var.aval.dtype, out_sharding=sharding)


def cotangent(index: int, y: jax.Array) -> jax.Array:
    """What is pulled back when there is no loss."""
    return jnp.zeros_like(y) + normal(1.0)(jax.random.key(index), y.shape, y.dtype)


def _input_mask(survey: Survey, arrays: Sequence[jax.Array]) -> jax.Array | None:
    """The call's own mask, as it broadcasts against the input."""
    if survey.input is None or survey.signature.mask is None:
        return None
    mask, shape = arrays[survey.signature.mask], arrays[survey.input].shape
    fitted = mask_shape(mask.shape, shape, (len(shape) - 1,))
    return masks.real_steps(mask).reshape(fitted) if fitted else None


def _probe(tap: Tap, is_measured: bool) -> jax.Array:
    loops = [loop.params["length"] for loop in tap.loops]
    return jnp.zeros((*loops, *((1,) if is_measured else tap.var.shape)), float)


def _tapped(tap: Tap, is_measured: bool, values: Values, probe: jax.Array) -> Seen:
    """Take what the tap is for, and put the probe in the output's way."""
    y, mask = jnp.asarray(read(values, [tap.var])[0]), None
    if tap.mask is not None:
        shape = mask_shape(tap.mask.shape, y.shape, tap.features)
        mask = jnp.reshape(read(values, [tap.mask])[0], shape)
    batch = [] if tap.batch_axis is None else [tap.batch_axis]
    if tap.var.is_inexact:
        values[tap.var] = _probed(is_measured, y, probe, mask)
    y = jax.lax.stop_gradient(y)
    if not is_measured:
        return Seen(y, mask, None)
    units = [axis for axis in tap.features if axis >= 0]
    y, mask = (_ordered(array, [], batch, units) for array in (y, mask))  # type: ignore[assignment]
    return Seen(None, None, measures.of_outputs(y, mask, 0, tap.units)[0])


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _probed(is_measured: bool, y: jax.Array, probe: jax.Array, mask: jax.Array | None) -> jax.Array:
    return y


def _pull_back(is_measured: bool, mask: jax.Array | None, grad: jax.Array) -> PyTree:
    if is_measured:
        return grad, measures.of_gradients(grad, mask, 0)[0].astype(float), None
    return grad, (abs(grad) if jnp.iscomplexobj(grad) else grad).astype(float), None


_probed.defvjp(lambda _, y, probe, mask: (y, mask), _pull_back)
