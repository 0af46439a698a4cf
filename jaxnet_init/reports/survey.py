"""What a traced call and its loss show without running: the layers, and the rows of a report."""

import copy
import functools
import weakref
from collections.abc import Callable, Iterable, Mapping

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr

from jaxnet_init.base import checks
from jaxnet_init.base.lines import is_users
from jaxnet_init.base.types import PyTree
from jaxnet_init.core.wiring import Wiring
from jaxnet_init.graph.constants import is_root
from jaxnet_init.graph.jaxprs import (
    Graph,
    Op,
    Var,
    Walker,
    every_op,
    live_ops,
    needed,
    sites_of,
    trace,
)
from jaxnet_init.graph.layers import FoundLayer, find_layers
from jaxnet_init.graph.model import Origin
from jaxnet_init.graph.moves import Takers
from jaxnet_init.graph.programs import Program
from jaxnet_init.graph.reading import Reading
from jaxnet_init.graph.softmaxes import find_softmaxes
from jaxnet_init.graph.sources import source_of
from jaxnet_init.graph.traced import Signature, Traced
from jaxnet_init.graph.uses import Uses
from jaxnet_init.reports.gauges import Gauge, Gauges
from jaxnet_init.reports.rows import ParamFacts, Rows, lay_out

type Loss = Callable[[PyTree], jax.Array]


class Survey:
    """What a call shows without running. One object serves all equal calls, and so one program.

    Attributes:
        counted: the places of the outputs that the loss reads, or of all that depend on the data.
        input: the place of the first input of floats, if there is one.
        ops, live: all operations in order, and those that lead to the counted outputs.
        running: the first row that normalises by running statistics, and their paths, if any does.
        is_cross_entropy: whether the loss takes logits.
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
        of_loss = Walker().graph(loss.jaxpr) if loss else Graph([], [], [])
        self.counted = [
            index
            for index in (signature.outputs if loss is None else _read_by(of_loss, signature))
            if graph.outputs[index].is_inexact
            and self.model.origin(graph.outputs[index]) == Origin.DATA
        ]
        self.input = next((i for i in signature.data if graph.inputs[i].is_inexact), None)
        ends = [graph.outputs[index] for index in self.counted]
        self.ops, self.live = list(every_op(graph)), list(live_ops(graph._replace(outputs=ends)))
        self._sites = sites_of(self.ops)
        steps = list(every_op(of_loss))
        in_loss = list(find_softmaxes(steps, Takers(steps)))
        self.is_cross_entropy = bool(in_loss) or any(op.name == "log1p" for op in steps)
        self.gauges, rows = self._lay_out(reading, reading.wiring(ends))
        one_class = (*rows.one_class, *(None for each in in_loss if each.classes == 1))
        self.rows = copy.replace(rows, is_spec=is_spec, one_class=one_class)
        self.running = self._first_running(reading.uses)

    def _lay_out(self, reading: Reading, wiring: Wiring) -> tuple[list[Gauge], Rows]:
        def site(part: FoundLayer | Gauge) -> int:
            return self._sites[part.op if isinstance(part, Gauge) else part.taps[0].step]

        finder = Gauges(reading, self.layers, self.live, self._sites)
        gauges = sorted(finder.all(wiring), key=site)
        measured = [gauge for gauge in gauges if gauge.is_open]
        parts: list[FoundLayer | Gauge] = [*self.layers, *measured]
        parts.sort(key=site)
        lone = [s for s, attention in finder.softmaxes.items() if s.classes == 1 and not attention]
        return measured, copy.replace(
            lay_out(parts, self._sites, reading.signals, wiring, self.params),
            unused=tuple(self._unused()),
            unmeasured=tuple(gauge.path for gauge in gauges if not gauge.is_open),
            one_class=tuple(self._sites[softmax.first] for softmax in lone),
        )

    def _first_running(self, uses: Uses) -> tuple[int, list[str]] | None:
        live = {op for op in self.live if op.name == "sub" or is_root(op)}
        read = [use for use in uses if use.op in live and uses.role(use.path) == "statistic"]
        for i, row in enumerate(self.rows.layers if read else ()):
            if paths := [use.path for use in read if self._sites[use.op] <= row.site]:
                return i, paths
        return None

    def _unused(self) -> list[str]:
        taken = _taken(self.model.graph._replace(outputs=self.model.outputs))
        own = ((path, self.model.var(path)) for path, p in self.params.items() if not p.frozen)
        return [path for path, var in own if var not in taken and var.is_inexact and all(var.shape)]


def _taken(graph: Graph) -> set[Var]:
    """The variables that its outputs need. A loop may be handed some that it does not read."""
    taken = set(graph.outputs)
    for op in needed(graph.ops, graph.outputs):
        unread = set(op.inputs[::-1][: len(op.bodies[0].inputs)] if op.bodies else ())
        for body in op.bodies:
            inside, pairs = _taken(body), zip(body.inputs[::-1], op.inputs[::-1], strict=False)
            unread -= {outer for inner, outer in pairs if inner in inside}
        taken |= set(op.inputs) - unread
    return taken


_surveyed = functools.lru_cache(maxsize=16)(Survey)
_LINES: weakref.WeakKeyDictionary[Jaxpr, dict[int, str | None]] = weakref.WeakKeyDictionary()


class Surveyed:
    """One call: its survey, the arrays of the model and then of the loss, and its lines of code.

    The survey may come from an equal call that was written elsewhere, so it gives no lines.
    """

    def __init__(self, model: object, traced: Traced, loss: Loss | None) -> None:
        self._model, self.traced = model, traced
        self.survey, self.loss, closed_over = _survey_of(traced, loss)
        self.arrays = [*traced.arrays, *closed_over]

    @functools.cached_property
    def ops(self) -> list[Op]:
        """This call's own, in the order of the survey's."""
        return list(every_op(Walker().graph(self.traced.signature.program.jaxpr)))

    def rows_with(self, more: Iterable[int | None] = ()) -> Rows:
        """With the lines of their sites and of these. A spec's layer has the one that made it."""
        rows, lines = self.survey.rows, self._constructors()
        named = {site: "" for site in (*rows.one_class, *more) if site is not None}
        named |= {row.site: row.path for table in rows.gauges.values() for row in table}
        named |= {row.site: row.path for row in rows.layers}
        known = self._known_lines()
        known |= {site: source_of(self.ops[site]) for site in named if site not in known}
        found = {site: known[site] or lines.get(path) for site, path in named.items()}
        return copy.replace(rows, sources=found)

    def _known_lines(self) -> dict[int, str | None]:
        """By site. All that a spec does is one jitted call, whose trace JAX keeps."""
        eqns = self.traced.signature.program.jaxpr.eqns
        is_kept = self.traced.outline and [eqn.primitive.name for eqn in eqns] == ["jit"]
        return _LINES.setdefault(eqns[0].params["jaxpr"], {}) if is_kept else {}

    def _constructors(self) -> Mapping[str, str]:
        if (outline := self.traced.outline) is None:
            return {}
        specs = {node.path: node.spec for node in outline.root.descendants() if node.is_leaf}
        if outline.root.is_leaf:  # an outline has a copy of its root, which has no line
            specs[""] = self._model
        lines = ((path, getattr(spec, "_line", None)) for path, spec in specs.items())
        return {path: f"{line[0]}:{line[1]}" for path, line in lines if line and is_users(line[0])}


def _survey_of(traced: Traced, loss: Loss | None) -> tuple[Survey, Program | None, list[jax.Array]]:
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
    return _surveyed(signature, program, facts), program, closed_over


def _one_float(value: object) -> jax.Array:
    if not (isinstance(value, jax.Array) and not value.ndim and checks.is_float(value.dtype)):
        raise TypeError(f"loss returned {checks.brief(value)}; return one float, as with .mean()")
    return value


def _read_by(loss: Graph, signature: Signature) -> list[int]:
    results, taken = loss.inputs[len(loss.inputs) - len(signature.result.positions) :], _taken(loss)
    return [index for index in signature.outputs if results[index] in taken]
