"""Which layers are in series and which in a branch. Presets, reports and loading all ask here.

A spec's containers describe the signals between their parts, and `graph/` reads the same from a
jaxpr. Everything below is worked out from those signals alone.
"""

import collections
import dataclasses
import functools
import heapq
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

# How a signal comes from its inputs:
#   plain: by any other function. Of several inputs, one may gate the other.
#   weights: through a weight layer.
#   scaled: times a learned factor.
#   gate: through a squashing function, such as a sigmoid or a softmax.
#   sum, concat: side by side, so that each input reaches the result unchanged.
#   residual: as a shortcut plus a branch. An addition is whichever of the two it turns out to be.
#   loop: at the end of a stack or a recurrence, which has no last layer of its own.
type Kind = Literal[
    "plain", "weights", "scaled", "gate", "sum", "concat", "residual", "addition", "loop"
]

_SUMS = ("sum", "residual", "addition")


class Signal:
    """Stands for the values between layers. `+` and `*` combine signals as they do arrays.

    Attributes:
        weights: the paths of the kernels that made it.
        loops: the lengths of the stacks that it lies in, outermost first.
        source: what made it, for whoever builds the signals.
        is_data: whether it comes from the model's input, and not only from parameters.
    """

    def __init__(
        self,
        kind: Kind = "plain",
        inputs: Iterable[Signal] = (),
        weights: Sequence[str] = (),
        *,
        loops: tuple[int, ...] | None = None,
        source: object = None,
        is_input: bool = False,
    ) -> None:
        self.kind, self.inputs, self.weights, self.source = kind, tuple(inputs), weights, source
        inherited = max((each.loops for each in self.inputs), key=len, default=())
        self.loops: tuple[int, ...] = inherited if loops is None else loops
        self.level: int = max((each.level + 1 for each in self.inputs), default=0)
        self.is_data: bool = is_input or any(each.is_data for each in self.inputs)
        self.has_weights: bool = bool(weights) or any(each.has_weights for each in self.inputs)

    def __add__(self, other: Signal) -> Signal:
        return Signal("addition", (self, other))

    def __mul__(self, other: Signal) -> Signal:
        return Signal("plain", (self, other))

    def repeated(self, times: int, step: Callable[[Signal], Signal]) -> Signal:
        """The signal after `step` has run this many times in turn."""
        inside = Signal("plain", [self], loops=(*self.loops, times))
        return Signal("loop", [step(inside)], loops=self.loops)


# Runs a signal through the part of this name.
type Through = Callable[[str, Signal], Signal]


class Chain(NamedTuple):
    """The weight layers between two signals.

    Attributes:
        depth: how many there are in series.
        direct: the same, by the shortcuts of residual sums.
        last: the paths of those whose output is the later signal.
        is_gate: whether that output was squashed.
    """

    depth: int = 0
    direct: int = 0
    last: tuple[str, ...] = ()
    is_gate: bool = False


class Branch(NamedTuple):
    """A residual branch: its own kernels, how many copies of it a stack makes, and its output."""

    chain: Chain
    copies: int
    members: Sequence[str]
    end: Signal


@dataclasses.dataclass(frozen=True, eq=False)
class Term:
    """One term of a sum, and the signals that lead to it alone."""

    total: Signal
    signals: list[Signal]


class Wiring:
    """The signals that lead to a model's outputs.

    Attributes:
        signals: all of them, each after its inputs.
        unclear: the paths of layers that do not say how their parts are wired.
    """

    def __init__(self, outputs: Sequence[Signal], unclear: Sequence[str] = ()) -> None:
        self._outputs, self.unclear = outputs, unclear
        self._users: dict[Signal, list[Signal]] = {output: [] for output in outputs}
        pending = list(self._users)
        while pending:
            for each in (signal := pending.pop()).inputs:
                if each not in self._users:
                    pending.append(each)
                self._users.setdefault(each, []).append(signal)
        self.signals = sorted(self._users, key=lambda signal: signal.level)
        self._shortcuts: dict[Signal, Signal] = {}
        self._detours: dict[Signal, int] = {}  # how much deeper each branch is than its shortcut
        self._terms: list[Term] = []
        self._branches: dict[Signal, Branch] = {}
        for signal in self.signals:
            if signal.kind in _SUMS:
                self._read_sum(signal)

    def branches(self) -> list[Branch]:
        """Every residual branch that has weights, outer ones first."""
        return [*self._branches.values()][::-1]

    def users(self, signal: Signal) -> Sequence[Signal]:
        """The signals that take this one."""
        return self._users[signal]

    def is_stream(self, signal: Signal) -> bool:
        """Whether it is the sum of a shortcut and a residual branch with weights."""
        return signal in self._branches

    def chain(self) -> Chain:
        """From the input to the outputs. The last layers are those of all outputs."""
        chains = self._chains(self.signals, None)
        ends = [chains[output] for output in self._outputs]
        last = tuple(path for end in ends for path in end.last)
        return max(ends, default=Chain())._replace(last=last)

    @functools.cached_property
    def main_path(self) -> set[Signal]:
        """The signals without which nothing of the input would reach some output."""
        found, pending = set(), [output for output in self._outputs if output.is_data]
        while pending:
            if (signal := pending.pop()) not in found:
                found.add(signal)
                feeds = self._feeds(signal)
                pending += feeds if signal.kind == "concat" else self._funnel(feeds)
        return found

    @functools.cached_property
    def terms(self) -> dict[Signal, Term]:
        """For each signal that lies in a term of a sum, other than a shortcut, the innermost."""
        return {signal: term for term in self._terms[::-1] for signal in term.signals}

    @functools.cached_property
    def before_weights(self) -> set[Signal]:
        """The signals that some later weight layer takes."""
        found = set[Signal]()
        for signal in self.signals[::-1]:
            if signal.weights or signal in found:
                found.update(signal.inputs)
        return found

    def is_at_an_end(self, signal: Signal) -> bool:
        """Whether it meets another signal, or an output, before any weight layer takes it."""
        own, pending = {signal}, [signal]
        while pending:
            for user in self._users.get(pending.pop(), ()):
                if user not in own and own.issuperset(user.inputs):
                    if user.weights:
                        return False
                    own.add(user)
                    pending.append(user)
        return True

    def _upstream(self, signal: Signal) -> Sequence[Signal]:
        """Its inputs, without a residual branch. What only branches read is not on the stream."""
        return [self._shortcuts[signal]] if signal in self._shortcuts else signal.inputs

    def _feeds(self, signal: Signal) -> list[Signal]:
        shortcut = self._shortcuts.get(signal)
        if shortcut is not None and shortcut.is_data:
            return [shortcut]
        feeds = [each for each in signal.inputs if each.is_data]
        # A mask or a weighting is an input too, but not what the layers pass on.
        weighted = [each for each in feeds if each.has_weights]
        return weighted if weighted and signal.kind == "plain" else feeds

    def _funnel(self, signals: Sequence[Signal]) -> list[Signal]:
        """The last signal, if any, through which all of these come."""
        for signal, waiting in _backward(signals, self._feeds):
            if not waiting:
                return [signal]
            if not self._feeds(signal):
                break
        return []

    def _read_sum(self, total: Signal) -> None:
        """Walk back from the terms to where they fork, and see whether one is a shortcut."""
        reaches: dict[Signal, set[int]] = collections.defaultdict(set)
        for index, term in enumerate(total.inputs):
            reaches[term].add(index)
        between = []
        for fork, _ in _backward(total.inputs, self._upstream):
            if len(reaches[fork]) == len(total.inputs):
                break
            between.append(fork)
            for each in self._upstream(fork):
                reaches[each] |= reaches[fork]
        else:
            return
        between.reverse()
        own = [[s for s in between if reaches[s] == {index}] for index in range(len(total.inputs))]
        if total.kind != "sum":
            known = self._chains(between, fork)
            chains = [known.get(term, Chain()) for term in total.inputs]
            if (body := self._body(total, chains, own)) is not None:
                self._shortcuts[total], own = total.inputs[1 - body], [own[body]]
                self._detours[total] = max(chains[body].depth - chains[1 - body].depth, 0)
                members = [path for signal in own[0] for path in signal.weights]
                if chains[body].depth:
                    self._branches[total] = Branch(
                        chains[body], math.prod(total.loops), members, total.inputs[body]
                    )
                # In a branch, `C h + D u` is the feed-through of a state-space layer.
                for inner in own[0]:
                    if inner in self._shortcuts and self._shortcuts[inner].kind == "scaled":
                        self._branches.pop(inner, None)
        self._terms += [Term(total, signals) for signals in own]

    def _body(self, total: Signal, chains: list[Chain], own: list[list[Signal]]) -> int | None:
        """Which term is the branch. The other has crossed fewer layers, and at most one."""
        if total.kind == "residual":
            return 1
        body = int((chains[1].direct, chains[1].depth) > (chains[0].direct, chains[0].depth))
        if (crossed := chains[1 - body].direct) >= min(chains[body].depth, 2):
            return None
        if sum(user.kind == "addition" for user in self._users[total.inputs[body]]) > 1:
            return None  # a branch is added once
        # A layer is no shortcut if it is added to block after block, as a time step's is, or if
        # it only lies beside another branch, and both are then added to the stream.
        is_handed_on = not self._shortcuts.keys().isdisjoint(own[body])
        is_side_by_side = [user.kind in _SUMS for user in self._users[total]] == [True]
        return None if crossed and (is_handed_on or is_side_by_side) else body

    def _chains(self, signals: Iterable[Signal], start: Signal | None) -> dict[Signal, Chain]:
        """The chain to each of these signals, from `start` if it follows from that."""
        chains, outside = ({start: Chain()}, len(start.loops)) if start else ({}, 0)
        for signal in signals:
            before = [chains[each] for each in self._upstream(signal) if each in chains]
            if start and not before:
                continue
            depth = max((chain.depth for chain in before), default=0)
            direct = max((chain.direct for chain in before), default=0)
            copies = math.prod(signal.loops[outside:])
            if signal.weights:
                chains[signal] = Chain(depth + copies, direct + copies, tuple(signal.weights))
            elif signal in self._shortcuts:
                chains[signal] = Chain(depth + copies * self._detours[signal], direct)
            else:
                chains[signal] = Chain(depth, direct, *_last(signal.kind, before))
        return chains


def _last(kind: Kind, before: list[Chain]) -> tuple[tuple[str, ...], bool]:
    """The last layers after an operation that has no weights, and whether they are squashed."""
    before = [chain for chain in before if chain.depth and kind != "loop"]
    values = [chain for chain in before if not chain.is_gate]
    is_gate = kind == "gate" or bool(before and not values)
    if kind in (*_SUMS, "concat"):
        return tuple(dict.fromkeys(path for chain in before for path in chain.last)), is_gate
    # A gate, a router or attention's weights only scale what the other factor passes on.
    candidates = {chain.last for chain in values or before}
    return candidates.pop() if len(candidates) == 1 else (), is_gate


def _backward(
    starts: Iterable[Signal], inputs_of: Callable[[Signal], Sequence[Signal]]
) -> Iterator[tuple[Signal, int]]:
    """Each signal after all that take it, with the count of others that are waiting their turn."""
    heap: list[tuple[int, int, Signal]] = []
    seen, order, new = set[Signal](), itertools.count(), starts
    while True:
        for signal in new:
            if signal not in seen:
                seen.add(signal)
                heapq.heappush(heap, (-signal.level, next(order), signal))
        if not heap:
            return
        signal = heapq.heappop(heap)[2]
        yield signal, len(heap)
        new = inputs_of(signal)
