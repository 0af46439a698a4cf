"""Run a graph in JAX, and step in at some of its operations. All else runs as it was traced."""

import collections
import itertools
from collections.abc import Callable, Mapping, MutableMapping, Sequence

import jax

from jaxnet_init.base.types import PyTree
from jaxnet_init.graph.jaxprs import Call, Graph, Op, Var, read, run

type Values = MutableMapping[Var, jax.Array]

# Runs a step, may change the values so far, and returns what it found. It is also given an array.
type Visit = Callable[[Values, PyTree], PyTree]


def run_visiting(
    graph: Graph,
    inputs: Sequence[jax.Array],
    visits: Mapping[Call, Visit],
    given: Mapping[Call, PyTree] = frozendict(),
) -> tuple[list[jax.Array], dict[Call, PyTree]]:
    """The graph's outputs, and what each visit found.

    What a visit is `given`, and what it finds, has a leading axis for each scan around its step.
    No step may lie in a `cond` or a `while`.
    """
    runner, values = _Runner(visits), dict(zip(graph.inputs, inputs, strict=True))
    numbered = {number: given.get(step) for step, number in runner.numbers.items()}
    found = runner.run(graph.ops, 0, values, numbered)
    return read(values, graph.outputs), {step: found[n] for step, n in runner.numbers.items()}


# By the number of a step, since a pytree's keys have to be sorted.
type _ByStep = dict[int, PyTree]


class _Runner:
    def __init__(self, visits: Mapping[Call, Visit]) -> None:
        self._visits, self.numbers = visits, {step: n for n, step in enumerate(visits)}
        self._inside: dict[Call, list[int]] = collections.defaultdict(list)
        for step, number in self.numbers.items():
            for call in step.calls:
                self._inside[call].append(number)

    def run(self, ops: Sequence[Op], depth: int, values: Values, given: _ByStep) -> _ByStep:
        """Run operations that lie within `depth` calls. A call with no step in it stays whole."""
        found: _ByStep = {}
        for step, group in itertools.groupby(ops, lambda op: (*op.calls, op)[depth]):
            if step in self._inside:
                found |= self._enter(step, list(group), values, given)
            if step in self._visits:
                number = self.numbers[step]
                found[number] = self._visits[step](values, given[number])
            elif step not in self._inside and step.name != "mark":
                run([step], values)
        return found

    def _enter(self, call: Call, ops: list[Op], values: Values, given: _ByStep) -> _ByStep:
        depth = len(call.calls) + 1

        def part(
            graph: Graph, inputs: Sequence[jax.Array], given: _ByStep
        ) -> tuple[list[jax.Array], _ByStep]:
            own = collections.ChainMap(dict(zip(graph.inputs, inputs, strict=True)), values)
            found = self.run(graph.ops, depth, own, given)
            return read(own, graph.outputs), found

        if call.name == "remat2":
            graph, options = Graph(call.inputs, ops, call.outputs), call.params
            outputs, found = jax.checkpoint(
                lambda *inputs: part(graph, inputs, given),
                prevent_cse=options["prevent_cse"],
                policy=options["policy"],
            )(*read(values, call.inputs))
        elif isinstance(call, Op):
            args, (consts, carries) = read(values, call.inputs), call.scan_layout()

            def body(carry: list[jax.Array], each: PyTree) -> PyTree:
                outputs, found = part(call.bodies[0], [*args[:consts], *carry, *each[0]], each[1])
                return outputs[:carries], (outputs[carries:], found)

            xs = args[consts + carries :], {n: given[n] for n in self._inside[call]}
            settings = (call.params[name] for name in ("length", "reverse", "unroll"))
            scanned: PyTree = jax.lax.scan(body, args[consts : consts + carries], xs, *settings)
            carry, (ys, found) = scanned
            outputs = [*carry, *ys]
        else:
            return self.run(ops, depth, values, given)
        values.update(zip(call.outputs, outputs, strict=True))
        return found


def finish(step: Call, values: Values) -> None:
    """Run the step of a visit, unless it is a mark, or was entered for the sake of other steps."""
    if not all(var in values for var in step.outputs):
        run([step], values)
