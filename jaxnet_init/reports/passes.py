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
from jaxnet_init.graph.jaxprs import Call, read
from jaxnet_init.graph.layers import FoundLayer, Tap, mask_shape
from jaxnet_init.graph.running import Values, finish, run_visiting
from jaxnet_init.initializers import normal
from jaxnet_init.reports import measures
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
        y, grad = (_leading(array, stack, batch) for array in (self.output, self.grad))
        mask = _leading(self.mask, stack, batch)
        outputs = measures.of_outputs(y, mask, len(stack))
        return xp.concatenate([outputs, measures.of_gradients(grad, mask, len(stack))], 1)


def _leading[A: (Array, Array | None)](array: A, stack: list[int], batch: list[int]) -> A:
    """With these axes first. If there is no batch, it is one example."""
    if array is None:
        return array
    xp, axes = numpy_for(array), stack + batch
    moved = xp.moveaxis(array, axes, range(len(axes)))
    return moved if batch else xp.expand_dims(moved, len(stack))


class Passes(NamedTuple):
    """What both passes give. `taps` has an item for each tap of each layer in turn."""

    loss: jax.Array | None
    grads: dict[str, Array]
    state: dict[str, Array]
    taps: list[Seen]
    input_mask: Array | None


def both_passes(survey: Survey, arrays: Sequence[jax.Array], *, in_place: bool) -> Passes:
    """With `in_place`, each output is measured where it is made, if that can be done."""
    graph, indices, signature = survey.model.graph, survey.model.indices, survey.signature
    arrays, closed_over = arrays[: len(graph.inputs)], arrays[len(graph.inputs) :]
    taps = [
        (tap, in_place and len(tap.loops) == len(layer.stacks))
        for layer in survey.layers
        for tap in layer.taps
    ]
    numbers: dict[Call, list[int]] = collections.defaultdict(list)
    for number, (tap, _) in enumerate(taps):
        numbers[tap.step].append(number)

    def visit(step: Call, values: Values, probes: dict[int, jax.Array]) -> dict[int, Seen]:
        finish(step, values)
        return {number: _tapped(*taps[number], values, probes[number]) for number in numbers[step]}

    def forward(trained: Mapping[str, jax.Array], probes: list[jax.Array]) -> PyTree:
        new = {indices[path]: array for path, array in trained.items()}
        outputs, found = run_visiting(
            graph,
            [new.get(index, array) for index, array in enumerate(arrays)],
            {step: functools.partial(visit, step) for step in numbers},
            {step: {number: probes[number] for number in own} for step, own in numbers.items()},
        )
        seen = [found[tap.step][number] for number, (tap, _) in enumerate(taps)]
        state = {path: outputs[index] for path, index in signature.new_state}
        if survey.loss is None:
            return [outputs[index] for index in survey.counted], (seen, state)
        results = outputs[: len(signature.result.positions)]
        return jaxpr_as_fun(survey.loss.jaxpr)(*closed_over, *results), (seen, state)

    params = {path: arrays[indices[path]] for path in survey.params}
    trained = {path: a for path, a in params.items() if survey.model.var(path).is_inexact}
    probes = [_probe(*each) for each in taps]
    ends, pull_back, (seen, state) = jax.vjp(forward, trained, probes, has_aux=True)
    loss = None if survey.loss is None else ends[0]
    pulled = (
        [_cotangent(*end) for end in enumerate(ends)] if loss is None else [jnp.ones_like(loss)]
    )
    grads, sizes = pull_back(pulled)
    grads |= {path: jnp.zeros_like(a) for path, a in params.items() if path not in trained}
    seen = [each._replace(grad=size) for each, size in zip(seen, sizes, strict=True)]
    return Passes(loss, grads, state, seen, _input_mask(survey, arrays))


def _cotangent(index: int, y: jax.Array) -> jax.Array:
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
    measured = measures.of_outputs(_leading(y, [], batch), _leading(mask, [], batch), 0)
    return Seen(None, None, measured[0])


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _probed(is_measured: bool, y: jax.Array, probe: jax.Array, mask: jax.Array | None) -> jax.Array:
    return y


def _pull_back(is_measured: bool, mask: jax.Array | None, grad: jax.Array) -> PyTree:
    if is_measured:
        return grad, measures.of_gradients(grad, mask, 0)[0].astype(float), None
    return grad, (abs(grad) if jnp.iscomplexobj(grad) else grad).astype(float), None


_probed.defvjp(lambda _, y, probe, mask: (y, mask), _pull_back)
