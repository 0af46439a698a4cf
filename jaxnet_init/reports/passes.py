"""The forward and the backward pass of a traced call, with a tap on every layer's output.

Each tap has a probe: an array that nothing reads, whose "gradient" is that of the output, or its
size. So it leaves a scan or a `remat` as any gradient does.
"""

import collections
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import jaxpr_as_fun

from jaxnet_init.base import checks
from jaxnet_init.base.host import numpy_for
from jaxnet_init.base.types import Array, PyTree
from jaxnet_init.core import masks
from jaxnet_init.graph.jaxprs import Call, Walker, needed, read, sources, trace
from jaxnet_init.graph.layers import FoundLayer, Tap, find_layers, mask_shape
from jaxnet_init.graph.model import Origin
from jaxnet_init.graph.programs import Program
from jaxnet_init.graph.reading import Reading
from jaxnet_init.graph.running import Values, finish, run_visiting
from jaxnet_init.graph.traced import Signature, Traced
from jaxnet_init.initializers import normal
from jaxnet_init.reports import measures
from jaxnet_init.reports.rows import ParamFacts, lay_out

type Loss = Callable[[PyTree], jax.Array]


class Survey:
    """What a call shows without running. One object serves all equal calls, and so one program.

    Attributes:
        counted: the places of the outputs that the loss reads, or of all that depend on the data.
        input: the place of the first input of floats, if there is one.
    """

    def __init__(
        self,
        signature: Signature,
        loss: Program | None,
        declared: tuple[tuple[str, ParamFacts], ...] | None,
    ) -> None:
        self.signature, self.loss, reading = signature, loss, Reading(signature)
        self.model, self.layers = reading.model, find_layers(reading.uses)
        graph, is_spec = self.model.graph, declared is not None
        if not (self.layers or is_spec):
            raise ValueError(
                "the function has no dense, convolution, embedding or recurrent layer, and no "
                "norm; pass the parameters second and a batch third"
            )
        found = (
            ((p, ParamFacts.of(param)) for p, param in reading.table.items()) if not is_spec else ()
        )
        self.params = {path: p for path, p in declared or found if p.role != "statistic"}
        self.counted = [
            index
            for index in (signature.outputs if loss is None else _read_by(loss, signature))
            if graph.outputs[index].is_inexact
            and self.model.origin(graph.outputs[index]) == Origin.DATA
        ]
        self.input = next((i for i in signature.data if graph.inputs[i].is_inexact), None)
        wiring = reading.wiring([graph.outputs[index] for index in self.counted])
        signals = [reading.signals.get(layer.taps[0].var) for layer in self.layers]
        self.rows = lay_out(self.layers, signals, wiring, self.params, is_spec)


_surveyed = functools.lru_cache(maxsize=16)(Survey)


def survey_of(traced: Traced, loss: Loss | None) -> tuple[Survey, list[jax.Array]]:
    """The survey, and the arrays that the loss closes over."""
    signature, program, closed_over = traced.signature, None, []
    avals = signature.program.jaxpr.out_avals[: len(signature.result.positions)]
    if not any(jnp.issubdtype(avals[index].dtype, jnp.inexact) for index in signature.outputs):
        raise TypeError("the output has no floats, and so no gradient; return the logits")
    if loss is not None:
        jaxpr = trace(lambda arrays: _one_float(loss(signature.result.filled(arrays))), avals)
        program, closed_over = Program(jaxpr), list(jaxpr.consts)
    declared = traced.declared
    facts = (
        None if declared is None else tuple((at, ParamFacts.of(p)) for at, p in declared.items())
    )
    return _surveyed(signature, program, facts), closed_over


def _one_float(value: object) -> jax.Array:
    if not (isinstance(value, jax.Array) and not value.ndim and checks.is_float(value.dtype)):
        raise TypeError(f"loss returned {checks.brief(value)}; return one float, as with .mean()")
    return value


def _read_by(loss: Program, signature: Signature) -> list[int]:
    inputs, ops, outputs = Walker().graph(loss.jaxpr)
    taken = set(sources(needed(ops, outputs), outputs))
    results = inputs[len(inputs) - len(signature.result.positions) :]
    return [index for index in signature.outputs if results[index] in taken]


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
            return xp.concatenate([self.measured, self.grad], -1).reshape(
                -1, self.measured.shape[-1] + 1
            )
        loops = tap.loops
        stack = [axis for axis, loop in enumerate(loops) if loop in layer.stacks]
        steps = [axis for axis, loop in enumerate(loops) if loop not in layer.stacks]
        # A loop over examples holds the batch. In one over time, each step has its own.
        mapped = [axis for axis in steps if not loops[axis].carries()]  # type: ignore[attr-defined]
        own = [] if tap.batch_axis is None else [len(loops) + tap.batch_axis]
        batch = (mapped or own or steps)[:1]
        y, grad = (_leading(array, stack, batch) for array in (self.output, self.grad))
        mask = _leading(self.mask, stack, batch)
        parts = (
            measures.of_outputs(y, mask, len(stack)),
            measures.of_gradients(grad, mask, len(stack)),
        )
        return xp.concatenate(parts, 1)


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
        (t, in_place and len(t.loops) == len(la.stacks)) for la in survey.layers for t in la.taps
    ]
    at_step: dict[Call, list[int]] = collections.defaultdict(list)
    for number, (tap, _) in enumerate(taps):
        at_step[tap.step].append(number)

    def visit(step: Call, values: Values, probes: list[jax.Array]) -> list[Seen]:
        finish(step, values)
        return [
            _tapped(*taps[n], values, probe) for n, probe in zip(at_step[step], probes, strict=True)
        ]

    def forward(trained: Mapping[str, jax.Array], probes: list[jax.Array]) -> PyTree:
        new = {indices[path]: array for path, array in trained.items()}
        outputs, found = run_visiting(
            graph,
            [new.get(index, array) for index, array in enumerate(arrays)],
            {step: functools.partial(visit, step) for step in at_step},
            {step: [probes[number] for number in numbers] for step, numbers in at_step.items()},
        )
        seen = {
            n: each
            for step, own in at_step.items()
            for n, each in zip(own, found[step], strict=True)
        }
        state = {path: outputs[index] for path, index in signature.new_state}
        if survey.loss is None:
            return [outputs[index] for index in survey.counted], (seen, state)
        results = outputs[: len(signature.result.positions)]
        return jaxpr_as_fun(survey.loss.jaxpr)(*closed_over, *results), (seen, state)

    trained = {p: arrays[indices[p]] for p in survey.params if graph.inputs[indices[p]].is_inexact}
    ends, pull_back, (seen, state) = jax.vjp(
        forward, trained, [_probe(*t) for t in taps], has_aux=True
    )
    grads, sizes = pull_back(
        [
            _cotangent(end, i) if survey.loss is None else jnp.ones_like(end)
            for i, end in enumerate(ends)
        ]
    )
    grads = {
        p: grads[p] if p in grads else jnp.zeros_like(arrays[indices[p]]) for p in survey.params
    }
    found = [seen[number]._replace(grad=size) for number, size in enumerate(sizes)]
    loss = None if survey.loss is None else ends[0]
    return Passes(loss, grads, state, found, _input_mask(survey, arrays))


def _cotangent(y: jax.Array, index: int) -> jax.Array:
    """What is pulled back when there is no loss."""
    return jnp.zeros_like(y) + normal(1.0)(jax.random.key(index), y.shape, y.dtype)


def _input_mask(survey: Survey, arrays: Sequence[jax.Array]) -> jax.Array | None:
    """The call's own mask, as it broadcasts against the input."""
    if survey.input is None or survey.signature.mask is None:
        return None
    mask, shape = arrays[survey.signature.mask], arrays[survey.input].shape
    fitted = mask_shape(mask.shape, shape, (len(shape) - 1,))
    return fitted and masks.real_steps(mask).reshape(fitted)  # type: ignore[return-value]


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
    return Seen(
        None, None, measures.of_outputs(_leading(y, [], batch), _leading(mask, [], batch), 0)[0]
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _probed(is_measured: bool, y: jax.Array, probe: jax.Array, mask: jax.Array | None) -> jax.Array:
    return y


def _pull_back(is_measured: bool, mask: jax.Array | None, grad: jax.Array) -> PyTree:
    if is_measured:
        return grad, measures.of_gradients(grad, mask, 0)[0].astype(float), None
    return grad, (abs(grad) if jnp.iscomplexobj(grad) else grad).astype(float), None


_probed.defvjp(lambda _, y, probe, mask: (y, mask), _pull_back)
