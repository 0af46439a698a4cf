"""The parameters that a signal is in proportion to, so that a factor can be folded into them."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from jaxnet_init.core.node import Node, Table
from jaxnet_init.core.paths import join
from jaxnet_init.core.wiring import Signal, Wiring
from jaxnet_init.graph.constants import constant_factor
from jaxnet_init.graph.signals import Made
from jaxnet_init.layers.activation import Activation, PReLU
from jaxnet_init.layers.dropout import Dropout
from jaxnet_init.layers.normalization import Norm
from jaxnet_init.layers.pooling import AvgPool, Flatten, GlobalAvgPool, MaxPool

# Operations and layers for which f(c x) = c f(x), for any positive c.
_MOVES = (
    *("broadcast_in_dim", "convert_element_type", "copy", "dynamic_slice", "gather", "name", "neg"),
    *("pad", "reshape", "reshard", "rev", "sharding_constraint", "slice", "split", "squeeze"),
    *("transpose", "unstack"),
)
PROPORTIONAL = (
    *_MOVES,
    *("add", "concatenate", "div", "max", "min", "mul", "reduce_max", "reduce_sum"),
    *("reduce_window_max", "reduce_window_sum", "scatter-add", "select_n", "stack", "sub"),
)
_PROPORTIONAL_LAYERS = (AvgPool, Dropout, Flatten, GlobalAvgPool, MaxPool, PReLU)


class Fold(NamedTuple):
    """Parameters that, all times c, give some signal times c.

    Attributes:
        factor: the constant that the model itself has between them and that signal.
    """

    paths: frozenset[str]
    factor: float = 1.0


class Folds:
    """Those of one model's signals."""

    def __init__(self, table: Table, wiring: Wiring) -> None:
        self.table, self.wiring = table, wiring
        self.of = functools.cache(self._nearest)

    def required(self, signal: Signal, what: str) -> Fold:
        """What sets the size of a signal, which an error calls `what`."""
        if (fold := self.of(signal)) is None:
            raise ValueError(
                f"no parameter sets the size of {what}, which has to change with the model's size; "
                "end it with a kernel, or with a norm that has a plain scale"
            )
        return fold

    def _nearest(self, signal: Signal) -> Fold | None:
        """The nearest parameters that this signal is in proportion to, if there are any."""
        if signal.weights:
            is_declared = not isinstance(signal.source, Made)
            paths = [p for w in signal.weights for p in (self.with_bias(w) if is_declared else [w])]
            return Fold(frozenset(paths))
        if self.wiring.is_stream(signal) or not signal.inputs:
            return None
        match signal.source:
            case (str(path), Node(spec=Norm()) as node):
                paths = [join(path, name) for name in ("scale", "bias") if name in node.table]
                return Fold(frozenset(paths)) if "scale" in node.table else None
            case (str(), Node(spec=layer, is_leaf=True)):
                return self._all(signal.inputs) if _is_proportional(layer) else None
            case Made() as made:
                return self._fold_operation(signal, made)
        is_product = signal.kind == "plain" and len(signal.inputs) > 1
        return self._one(signal) if is_product else self._all(signal.inputs)

    def _fold_operation(self, signal: Signal, made: Made) -> Fold | None:
        if made.gains:
            return Fold(frozenset(made.gains))
        is_product = made.op.name in ("dot_general", "div", "mul") and len(signal.inputs) > 1
        if not (is_product or made.op.name in PROPORTIONAL) or made.is_shifted:
            return None
        fold = self._one(signal) if is_product else self._all(signal.inputs)
        return fold and Fold(fold.paths | {*made.offsets}, fold.factor * constant_factor(made.op))

    def _all(self, terms: Sequence[Signal]) -> Fold | None:
        """For a sum. A term that no weights led to, such as a mask, does not count."""
        folds = [self.of(term) for term in terms if term.has_weights or len(terms) == 1]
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
        numerators = product.inputs[:1] if is_quotient else product.inputs
        return next(filter(None, map(self.of, numerators)), None)

    def with_bias(self, kernel: str) -> list[str]:
        bias = join(kernel.rpartition("/")[0], "bias")
        return [kernel, bias] if bias in self.table else [kernel]


def _is_proportional(layer: object) -> bool:
    if isinstance(layer, Activation):
        return layer.function in ("relu", "leaky_relu")
    return isinstance(layer, _PROPORTIONAL_LAYERS)


def _before_moves(signal: Signal) -> Signal:
    while isinstance(signal.source, Made) and signal.source.op.name in _MOVES and signal.inputs:
        signal = signal.inputs[0]
    return signal
