"""What a traced call and its loss show without running: the layers, and the rows of a report."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxnet_init.base import checks
from jaxnet_init.base.types import PyTree
from jaxnet_init.graph.jaxprs import Walker, needed, sources, trace
from jaxnet_init.graph.layers import find_layers
from jaxnet_init.graph.model import Origin
from jaxnet_init.graph.programs import Program
from jaxnet_init.graph.reading import Reading
from jaxnet_init.graph.traced import Signature, Traced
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
