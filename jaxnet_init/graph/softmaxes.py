"""The softmaxes of a traced model, however they are written, and which of them are attention."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from jaxnet_init.base.types import Shape
from jaxnet_init.graph.constants import constant_factor, is_root
from jaxnet_init.graph.jaxprs import Op, Var
from jaxnet_init.graph.model import Origin
from jaxnet_init.graph.moves import MOVES, Takers, makers, operands, unmoved
from jaxnet_init.graph.uses import Uses

ADJUSTMENTS = (*MOVES, "add", "div", "max", "min", "mul", "select_n", "sub", "tanh")


class Softmax(NamedTuple):
    """A softmax or its logarithm.

    Attributes:
        first: the operation that takes the logits.
        weights: the result, unless only its logarithm is formed.
    """

    first: Op
    axes: Shape
    weights: Var | None

    @property
    def logits(self) -> Var:
        return self.first.inputs[0]

    @property
    def classes(self) -> int:
        return math.prod(self.logits.shape[axis] for axis in self.axes)


class Attention(NamedTuple):
    """A softmax of a product of two signals, which weights a third.

    Attributes:
        mix: the product of the weights and the third signal.
        values: the third signal's place among the inputs of `mix`.
        size: that of a head.
        factor: the constant on the logits, with those on the queries and the keys.
        paths: the parameters that set the size of the queries and the keys.
        is_masked: whether some logits are replaced, as a mask replaces them.
    """

    mix: Op
    values: int
    size: int
    factor: float
    paths: tuple[str, ...]
    is_masked: bool


def find_softmaxes(ops: Sequence[Op], takers: Takers) -> Iterator[Softmax]:
    """Each exponential whose sum is then divided by, or has its logarithm taken."""
    for exp in (op for op in ops if op.name == "exp"):
        total = takers.first(exp.outputs[0], (*MOVES, "select_n"), "reduce_sum")
        if total is None or total.inputs[0].shape != exp.outputs[0].shape:
            continue
        guards = (*MOVES, "abs", "add", "max", "select_n")
        end = takers.first(total.outputs[0], guards, "div", 1)
        if log := None if end else takers.first(total.outputs[0], guards, "log"):
            less = takers.first(log.outputs[0], guards, "sub", 1)
            end = less and takers.first(less.outputs[0], (*MOVES, "select_n"), "exp")
        if end or log:
            weights = end.outputs[0] if end else None
            yield Softmax(_shift_of(exp) or exp, tuple(total.params["axes"]), weights)


def _shift_of(exp: Op) -> Op | None:
    """The subtraction of the largest logit, if there is one."""
    shift = unmoved(exp.inputs[0]).source
    if shift is None or shift.name != "sub" or shift.outputs[0].shape != exp.outputs[0].shape:
        return None
    largest = makers(shift.inputs[1], (*MOVES, "max", "select_n"))
    return shift if any(op.name == "reduce_max" for op in largest) else None


def factors_back(start: Var, passes: Callable[[Op], bool]) -> Mapping[Var, float]:
    """What a variable comes from, nearest first, each with the constant factor on the way."""
    found = {start: 1.0}
    for var in (pending := [start]):
        if (op := var.source) is not None and passes(op):
            new = [each for each in dict.fromkeys(operands(var)) if each not in found]
            found |= dict.fromkeys(new, found[var] * constant_factor(op))
            pending += new
    return found


def attention_at(softmax: Softmax, takers: Takers, uses: Uses) -> Attention | None:
    """The attention that a softmax is part of, if any."""

    def is_of_signals(op: Op | None) -> bool:
        is_product = op is not None and op.name == "dot_general"
        return is_product and all(uses.model.origin(var) == Origin.DATA for var in op.inputs)  # type: ignore[union-attr]

    before = factors_back(softmax.logits, lambda op: op.name in ADJUSTMENTS)
    scores = next((var for var in before if is_of_signals(var.source)), None)
    if scores is None or scores.source is None or softmax.weights is None:
        return None
    later = takers.of(softmax.weights, (*MOVES, "div", "mul", "select_n"))
    if (mix := next(((op, at) for op, at in later if is_of_signals(op)), None)) is None:
        return None
    product = scores.source
    (left, of_left), (right, of_right) = (_side(var, uses) for var in product.inputs)
    size = math.prod(product.inputs[0].shape[a] for a in product.params["dimension_numbers"][0][0])
    paths = tuple(dict.fromkeys(of_left + of_right))
    is_masked = any(var.source and var.source.name == "select_n" for var in before)
    factor = before[scores] * left * right
    return Attention(mix[0], 1 - mix[1], size, factor, paths, is_masked)


def _side(operand: Var, uses: Uses) -> tuple[float, list[str]]:
    """The factor on queries or keys since their kernel, and that kernel or their norm's gain."""
    before = factors_back(operand, lambda op: op.name != "dot_general" and not op.bodies)
    gains, is_normed = list[str](), False
    for var, factor in before.items():
        own = uses.by_op.get(var.source, []) if var.source else []
        if var.source and is_root(var.source) and uses.model.origin(var) == Origin.DATA:
            is_normed = True
        gains += [use.path for use in own if use.role == "scale"]
        if kernels := [use.path for use in own if use.role == "weight"]:
            return factor, gains if gains or is_normed else kernels
    return 1.0, gains
