"""The places in a model that muP treats apart: attention's logits, heads and residual branches."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from jaxnet_init.core.node import Node
from jaxnet_init.core.paths import join
from jaxnet_init.core.spec_wiring import wiring_of
from jaxnet_init.core.wiring import Signal
from jaxnet_init.graph.constants import constant_factor
from jaxnet_init.graph.signals import Made
from jaxnet_init.layers.attention import MultiHeadAttention
from jaxnet_init.layers.embedding import Embedding
from jaxnet_init.scale.folds import PROPORTIONAL, Fold, Folds


class Attention(NamedTuple):
    """One product of queries and keys.

    Attributes:
        size: the length of each.
        factor: the constant that the model has on the logits.
        powers: by path, the power of c that multiplies the logits by c and changes nothing else.
    """

    size: int
    factor: float
    powers: dict[str, float]


class Anatomy:
    """By the paths within a node. What cannot be read is an error by path, once it is needed."""

    def __init__(self, node: Node) -> None:
        self.table, self.wiring = node.table, wiring_of(node)
        self.branches = self.wiring.branches()
        self.blocks = sum(branch.copies for branch in self.branches)
        self.folds = Folds(self.table, self.wiring)

    @functools.cached_property
    def outer_kernels(self) -> set[str]:
        """Those that read the model's input with no parameter before them, and its heads."""
        learned, first = set[Signal](), set[str]()
        for signal in self.wiring.signals:
            is_learned = not learned.isdisjoint(signal.inputs)
            first.update(() if is_learned else signal.weights)
            if is_learned or signal.weights or self._is_a_table(signal):
                learned.add(signal)
        inside = {path for branch in self.branches for path in branch.members}
        return (first | {*self.wiring.chain().last}) - inside

    def branch_ends(self) -> Iterator[Fold]:
        """For each residual branch, what sets the size of its output."""
        for branch in self.branches:
            yield self.folds.required(branch.end, f"the residual branch of {branch.members[-1]!r}")

    def tied_heads(self) -> Iterator[tuple[str, Signal]]:
        """The path of each head that is a table too, and its input."""
        for signal in self.wiring.signals:
            for path in signal.weights:
                param = self.table.get(path)
                if param is not None and (
                    param.role == "embedding" or self._is_tied_to_a_table(path)
                ):
                    # In a spec, the layer's own first signal lies between.
                    (before,) = signal.inputs
                    yield path, before if isinstance(signal.source, Made) else before.inputs[0]

    def attentions(self) -> Iterator[Attention]:
        for signal in self.wiring.signals:
            match signal.source:
                case (str(path), Node(spec=MultiHeadAttention())):
                    query, gain = join(path, "query/kernel"), join(path, "query_norm/scale")
                    paths = self.folds.with_bias(gain if gain in self.table else query)
                    size = self.table[query].shape[-1]
                    yield Attention(size, size**-0.5, dict.fromkeys(paths, 1.0))
                case Made(op=op) if op.name == "dot_general" and len(signal.inputs) == 2:
                    if (factor := self._factor_to_softmax(signal)) is not None:
                        summed = op.params["dimension_numbers"][0][0]
                        size = math.prod(op.inputs[0].shape[axis] for axis in summed)
                        yield self._attention(signal, size, factor)

    def _attention(self, logits: Signal, size: int, factor: float) -> Attention:
        query, key = (self.folds.of(each) or Fold(frozenset()) for each in logits.inputs)
        factor *= query.factor * key.factor
        later = list(self._until_weights(logits))
        mixes = (
            s for s in later if isinstance(s.source, Made) and s.source.op.name == "dot_general"
        )
        folds = (self.folds.of(each) for mix in mixes if not mix.weights for each in mix.inputs)
        values = {path for fold in folds if fold for path in fold.paths}
        shared = query.paths & key.paths
        own = [side.paths for side in (query, key) if side.paths and side.paths.isdisjoint(values)]
        if own and not shared:
            return Attention(size, factor, dict.fromkeys(min(own, key=_is_no_query), 1.0))
        # One fused kernel makes both, so it takes the root. If it makes the values too, the next
        # kernel takes that root out again.
        powers = dict.fromkeys(query.paths | key.paths, 0.5 if shared else 1.0)
        if not values.isdisjoint(powers):
            powers |= dict.fromkeys((p for s in later for p in s.weights), -0.5 if shared else -1.0)
        return Attention(size, factor, powers)

    def _factor_to_softmax(self, logits: Signal) -> float | None:
        """The constant between a product and the exponential of a softmax, if it leads to one."""
        pending, seen = [(logits, 1.0)], {logits}
        while pending:
            signal, factor = pending.pop()
            for user in self.wiring.users(signal):
                op = user.source.op if isinstance(user.source, Made) else None
                if op and op.name == "exp":
                    return factor
                if (
                    op
                    and op.name in {*PROPORTIONAL, "tanh"}
                    and user not in seen
                    and not self.wiring.is_stream(user)
                ):
                    seen.add(user)
                    pending.append((user, factor * constant_factor(op)))
        return None

    def _until_weights(self, start: Signal) -> Iterator[Signal]:
        """What follows a signal within its branch, up to and with the next kernels."""
        pending, seen = [start], {start}
        while pending:
            for user in self.wiring.users(pending.pop()):
                if user not in seen and not self.wiring.is_stream(user):
                    seen.add(user)
                    yield user
                    pending += [] if user.weights else [user]

    def _is_tied_to_a_table(self, path: str) -> bool:
        tie = self.table[path].tie
        tables = (at for at, param in self.table.items() if param.role == "embedding")
        return tie is not None and any(f"/{at}".endswith(f"/{tie.to}") for at in tables)

    def _is_a_table(self, signal: Signal) -> bool:
        match signal.source:
            case (str(), Node(spec=Embedding())):
                return True
        return isinstance(signal.source, Made) and signal.source.is_lookup


def _is_no_query(paths: frozenset[str]) -> bool:
    """Either side would do, but people look for the factor on the query."""
    return not any(
        name.lower().startswith(("q", "wq")) for path in paths for name in path.split("/")
    )
