"""A traced model's depth and residual branches, for the presets that need them."""

import collections
from collections.abc import Iterable, Sequence

from jaxnet_init.presets.depth import Branch, Chain
from jaxnet_init.tracing.graph import Graph, Op, Var, every_op, needed
from jaxnet_init.tracing.model import Model, Origin
from jaxnet_init.tracing.uses import Uses


class Arrangement:
    """Reads a model as `presets.depth` reads a spec.

    A sum is residual if its terms fork from one signal, and one of them has crossed more weight
    layers since then than the other, which has crossed at most one.
    """

    def __init__(self, model: Model, uses: Uses) -> None:
        self._model = model
        self._weights: dict[Op, list[str]] = collections.defaultdict(list)
        self._recurrences: set[Op] = set()
        for use in uses:
            if use.role == "weight":
                self._weights[use.op].append(use.path)
                self._recurrences.update(use.shared_over if use.cell else ())
        self._sums: set[Op] = set()
        self._branches: list[Branch] = []
        self._search(model.graph, 1)

    def branches(self) -> list[Branch]:
        return self._branches[::-1]

    def chain(self) -> Chain:
        return self._across(self._model.graph)

    def _across(self, graph: Graph) -> Chain:
        chains = self._chains(graph.ops, graph.inputs)
        ends = [chains[var] for var in graph.outputs if var in chains]
        return max(ends, key=lambda chain: chain.depth, default=Chain(0, []))

    def _chains(self, ops: Sequence[Op], starts: Iterable[Var]) -> dict[Var, Chain]:
        """The weight layers between the starts and each variable that follows from them."""
        chains = {var: Chain(0, []) for var in starts}
        for op in ops:
            if not (before := [chains[var] for var in op.inputs if var in chains]):
                continue
            depth = max(chain.depth for chain in before)
            lasts = {tuple(chain.last) for chain in before if chain.depth}
            inner = max((self._across(body).depth for body in op.bodies), default=0)
            if op in self._weights:
                chain = Chain(depth + 1, self._weights[op])
            elif inner:
                steps = 1 if op in self._recurrences else op.params.get("length", 1)
                chain = Chain(depth + inner * steps, [])
            elif op not in self._sums and (len(lasts) == 1 or op.name in ("add", "concatenate")):
                chain = Chain(depth, sorted({path for last in lasts for path in last}))
            else:
                chain = Chain(depth, [])
            chains.update(dict.fromkeys(op.outputs, chain))
        return chains

    def _search(self, graph: Graph, copies: int) -> None:
        # Each signal has a bit, and its lineage is the bits of all that it was made from.
        signals: list[tuple[Var, int]] = []
        lineage: dict[Var, int] = collections.defaultdict(int)

        def add(variables: Sequence[Var], inherited: int, next_op: int) -> None:
            for var in variables:
                if self._model.origin(var) == Origin.DATA:
                    lineage[var] = inherited | 1 << len(signals)
                    signals.append((var, next_op))

        add(graph.inputs, 0, 0)
        for index, op in enumerate(graph.ops):
            if op not in self._recurrences:
                for body in op.bodies:
                    self._search(body, copies * op.params.get("length", 1))
            inherited = 0
            for var in op.inputs:
                inherited |= lineage[var]
            is_sum = op.name == "add" and op.inputs[0].shape == op.inputs[1].shape
            if is_sum and (common := lineage[op.inputs[0]] & lineage[op.inputs[1]]):
                fork, start = signals[common.bit_length() - 1]
                self._consider(op, fork, graph.ops[start:index], copies)
            add(op.outputs, inherited, index + 1)

    def _consider(self, op: Op, fork: Var, between: Sequence[Op], copies: int) -> None:
        chains = self._chains(between, [fork])
        shortcut, body = sorted(op.inputs, key=lambda var: chains[var].depth)
        inside = [each for each in needed(between, [body]) if each.outputs[0] in chains]
        crossed = chains[shortcut].depth
        # A signal that is added to block after block, such as a time step's, is no shortcut.
        if crossed >= min(chains[body].depth, 2) or (crossed and not self._sums.isdisjoint(inside)):
            return
        nested = every_op(Graph([], inside, []))
        if members := [path for each in nested for path in self._weights.get(each, ())]:
            self._sums.add(op)
            self._branches.append(Branch(members[-1], chains[body], copies, members))
