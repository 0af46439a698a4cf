"""What can be told of a graph's constants without running it."""

import cmath
import math
import operator
from collections.abc import Callable, Iterable

import numpy as np
from jax.core import Tracer

from jaxnet_init.graph.jaxprs import Op, Var
from jaxnet_init.graph.moves import unmoved
from jaxnet_init.graph.views import Stop

_ARITHMETIC: dict[str, Callable[..., complex]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "pow")},
    "div": operator.truediv,
    "square": lambda number: number * number,
    "sqrt": cmath.sqrt,
    "rsqrt": lambda number: 1 / cmath.sqrt(number),
}


def distinct(var: Var) -> int:
    """At most how many different values an array has."""
    return math.prod(unmoved(var).shape)


def factor_at(stop: Stop) -> float | None:
    """The size of the factor, if the operation multiplies or divides by one known number."""
    return _factor(stop.op, stop.position)


def constant_factor(op: Op) -> float:
    """The same for whichever input is the known number, or 1 if the operation has none."""
    return _factor(op, 0) or _factor(op, 1) or 1.0


def is_root(op: Op) -> bool:
    """Whether it takes a square root, or one over that."""
    is_power = op.name == "pow" and _known(op.inputs[1]) in (0.5, -0.5)
    return is_power or op.name in ("rsqrt", "sqrt")


def counting_scan(index: Var, loops: Iterable[Op], length: int) -> Op | None:
    """The scan of this length, if any, whose step's number the index is."""
    index = unmoved(index)
    # JAX adds the length to an index that is negative.
    if (choice := index.source) and choice.name == "select_n":
        test = choice.inputs[0].source
        if test and test.name == "lt" and _known(test.inputs[1]) == 0:
            index = unmoved(choice.inputs[1])
    scans = (loop for loop in loops if loop.name == "scan" and loop.params["length"] == length)
    return next((scan for scan in scans if _counts(index, scan)), None)


def _counts(index: Var, scan: Op) -> bool:
    """As the carry of a `fori_loop` does, or a slice of `arange`."""
    body, carries = scan.bodies[0], scan.carries()
    if index not in body.inputs:
        return False
    given = scan.inputs[body.inputs.index(index)]
    if index in carries:
        step = unmoved(body.outputs[carries.index(index)]).source
        if not (step and step.name == "add" and unmoved(step.inputs[0]) is index):
            return False
        return (_known(given), _known(step.inputs[1]), scan.params["reverse"]) == (0, 1, False)
    source = unmoved(given).source
    is_range = (
        source is not None and source.name == "iota" and source.outputs[0].shape == given.shape
    )
    return is_range and given.shape == (scan.params["length"],)


def _factor(op: Op, position: int) -> float | None:
    if (op.name, position) not in (("mul", 0), ("mul", 1), ("div", 0)):
        return None
    size = abs(_known(op.inputs[1 - position]) or 0)
    return (size if op.name == "mul" else 1 / size) if 0 < size < math.inf else None


def _known(var: Var) -> complex | None:
    try:
        return _number(var)
    except ArithmeticError, LookupError:
        return None


def _number(var: Var, depth: int = 8) -> complex:
    """The one value of an array, or else a `LookupError`."""
    var = unmoved(var)
    if math.prod(var.shape) == 1 and not isinstance(var.constant, Tracer):
        if var.constant is not None:
            return complex(np.asarray(var.constant).item())
        if (op := var.source) and var.is_inexact and depth:
            if op.name == "integer_pow":
                return _number(op.inputs[0], depth - 1) ** int(op.params["y"])
            return _ARITHMETIC[op.name](*(_number(each, depth - 1) for each in op.inputs))
    raise LookupError
