"""The places in a model that muP treats apart: attention's logits, heads and residual branches."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxnet_init.core.node import Node
from jaxnet_init.core.paths import join
from jaxnet_init.core.spec_wiring import wiring_of
from jaxnet_init.core.wiring import Signal
from jaxnet_init.graph.constants import constant_factor
from jaxnet_init.graph.signals import Made
from jaxnet_init.layers.activation import Activation, PReLU
from jaxnet_init.layers.attention import MultiHeadAttention
from jaxnet_init.layers.dropout import Dropout
from jaxnet_init.layers.embedding import Embedding
from jaxnet_init.layers.normalization import Norm
from jaxnet_init.layers.pooling import AvgPool, Flatten, GlobalAvgPool, MaxPool

# Operations and layers for which f(c x) = c f(x), for any positive c.
_MOVES = frozenset(
    [
        "broadcast_in_dim",
        "convert_element_type",
        "copy",
        "dynamic_slice",
        "gather",
        "name",
        "neg",
        "pad",
        "reshape",
        "reshard",
        "rev",
        "sharding_constraint",
        "slice",
        "split",
        "squeeze",
        "transpose",
        "unstack",
    ]
)
_PROPORTIONAL = _MOVES | frozenset(
    [
        "add",
        "concatenate",
        "div",
        "max",
        "min",
        "mul",
        "reduce_max",
        "reduce_sum",
        "reduce_window_max",
        "reduce_window_sum",
        "scatter-add",
        "select_n",
        "stack",
        "sub",
    ]
)
_PROPORTIONAL_LAYERS = (AvgPool, Dropout, Flatten, GlobalAvgPool, MaxPool, PReLU)


class Fold(NamedTuple):
    """Parameters that, all times c, give some signal times c.

    Attributes:
        factor: the constant that the model itself has between them and that signal.
    """

    paths: frozenset[str]
    factor: float = 1.0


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
        self._fold = functools.cache(self._nearest)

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
            yield self.required(branch.end, f"the residual branch of {branch.members[-1]!r}")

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
                case (str(path), Node(spec=MultiHeadAttention() as layer)):
                    size, query = layer.features // layer.num_heads, join(path, "query/kernel")
                    yield Attention(size, size**-0.5, dict.fromkeys(self._with_bias(query), 1.0))
                case Made(op=op) if op.name == "dot_general" and len(signal.inputs) == 2:
                    if (factor := self._factor_to_softmax(signal)) is not None:
                        summed = op.params["dimension_numbers"][0][0]
                        yield self._attention(
                            signal, math.prod(op.inputs[0].shape[a] for a in summed), factor
                        )

    def _attention(self, logits: Signal, size: int, factor: float) -> Attention:
        query, key = (self._fold(each) or Fold(frozenset()) for each in logits.inputs)
        factor *= query.factor * key.factor
        later = list(self._until_weights(logits))
        mixes = (
            s for s in later if isinstance(s.source, Made) and s.source.op.name == "dot_general"
        )
        folds = (self._fold(each) for mix in mixes if not mix.weights for each in mix.inputs)
        values = {path for fold in folds if fold for path in fold.paths}
        shared = query.paths & key.paths
        if not shared and (
            own := [f.paths for f in (query, key) if f.paths and f.paths.isdisjoint(values)]
        ):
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
                    and op.name in {*_PROPORTIONAL, "tanh"}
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

    def required(self, signal: Signal, what: str) -> Fold:
        """What sets the size of a signal, which an error calls `what`."""
        if (fold := self._fold(signal)) is None:
            raise ValueError(
                f"no parameter sets the size of {what}, which has to change with the model's size; "
                "end it with a kernel, or with a norm that has a plain scale"
            )
        return fold

    def _nearest(self, signal: Signal) -> Fold | None:
        """The nearest parameters that this signal is in proportion to, if there are any."""
        if signal.weights:
            is_declared = not isinstance(signal.source, Made)
            paths = [
                p for w in signal.weights for p in (self._with_bias(w) if is_declared else [w])
            ]
            return Fold(frozenset(paths))
        if self.wiring.is_stream(signal) or not signal.inputs:
            return None
        match signal.source:
            case (str(path), Node(spec=Norm()) as node):
                paths = [join(path, name) for name in ("scale", "bias") if name in node.table]
                return Fold(frozenset(paths)) if "scale" in node.table else None
            case (str(), Node(spec=layer, is_leaf=True)):
                is_relu = isinstance(layer, Activation) and layer._activation in (
                    "relu",
                    "leaky_relu",
                )
                return (
                    self._all(signal.inputs)
                    if is_relu or isinstance(layer, _PROPORTIONAL_LAYERS)
                    else None
                )
            case Made() as made:
                return self._fold_operation(signal, made)
        return (
            self._all(signal.inputs)
            if signal.kind != "plain" or len(signal.inputs) < 2
            else self._one(signal)
        )

    def _fold_operation(self, signal: Signal, made: Made) -> Fold | None:
        if made.gains:
            return Fold(frozenset(made.gains))
        is_product = made.op.name in ("dot_general", "div", "mul") and len(signal.inputs) > 1
        if not (is_product or made.op.name in _PROPORTIONAL) or made.is_shifted:
            return None
        fold = self._one(signal) if is_product else self._all(signal.inputs)
        return fold and Fold(fold.paths | {*made.offsets}, fold.factor * constant_factor(made.op))

    def _all(self, terms: Sequence[Signal]) -> Fold | None:
        """For a sum. A term that no weights led to, such as a mask, does not count."""
        folds = [self._fold(term) for term in terms if term.has_weights or len(terms) == 1]
        if not folds or None in folds:
            return None
        return Fold(
            frozenset(p for fold in folds if fold for p in fold.paths),
            folds[0].factor if folds[0] else 1,
        )

    def _one(self, product: Signal) -> Fold | None:
        """For a product: its factor that has a gain, or else the first that leads to a kernel."""
        factors = [_before_moves(each) for each in product.inputs]
        made = [each.source for each in factors if isinstance(each.source, Made)]
        if gained := [each for each in made if each.gains]:
            return Fold(frozenset(gained[0].gains))
        is_normalised = any(each.op.name in ("rsqrt", "sqrt") for each in made)
        is_self_gated = any(a in b.inputs for a in factors for b in factors)
        if is_normalised or is_self_gated:
            return None
        is_quotient = isinstance(product.source, Made) and product.source.op.name == "div"
        return next(
            filter(None, map(self._fold, product.inputs[: 1 if is_quotient else None])), None
        )

    def _with_bias(self, kernel: str) -> list[str]:
        bias = join(kernel.rpartition("/")[0], "bias")
        return [kernel, bias] if bias in self.table else [kernel]

    def _is_tied_to_a_table(self, path: str) -> bool:
        tie = self.table[path].tie
        tables = (at for at, param in self.table.items() if param.role == "embedding")
        return tie is not None and any(f"/{at}".endswith(f"/{tie.to}") for at in tables)

    def _is_a_table(self, signal: Signal) -> bool:
        match signal.source:
            case (str(), Node(spec=Embedding())):
                return True
        return isinstance(signal.source, Made) and signal.source.is_lookup


def _before_moves(signal: Signal) -> Signal:
    while isinstance(signal.source, Made) and signal.source.op.name in _MOVES and signal.inputs:
        signal = signal.inputs[0]
    return signal


def _is_no_query(paths: frozenset[str]) -> bool:
    """Either side would do, but people look for the factor on the query."""
    return not any(
        name.lower().startswith(("q", "wq")) for path in paths for name in path.split("/")
    )
