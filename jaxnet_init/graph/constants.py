"""What can be told of a graph's constants without running it."""

import cmath
import math
import operator
from collections.abc import Callable

import numpy as np
from jax.core import Tracer

from jaxnet_init.graph.jaxprs import Op, Var
from jaxnet_init.graph.views import Stop

_ADD_NO_VALUES = ("broadcast_in_dim", "convert_element_type", "copy", "reshape")
_ARITHMETIC: dict[str, Callable[..., complex]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "pow")},
    "div": operator.truediv,
    "sqrt": cmath.sqrt,
    "rsqrt": lambda number: 1 / cmath.sqrt(number),
}


def distinct(var: Var) -> int:
    """At most how many different values an array has."""
    return math.prod(_unspread(var).shape)


def factor_at(stop: Stop) -> float | None:
    """The size of the factor, if the operation multiplies or divides by one known number."""
    return _factor(stop.op, stop.position)


def constant_factor(op: Op) -> float:
    """The same for whichever input is the known number, or 1 if the operation has none."""
    return _factor(op, 0) or _factor(op, 1) or 1.0


def _factor(op: Op, position: int) -> float | None:
    if (op.name, position) not in (("mul", 0), ("mul", 1), ("div", 0)):
        return None
    try:
        size = abs(_number(op.inputs[1 - position]))
    except ArithmeticError, LookupError:
        return None
    return (size if op.name == "mul" else 1 / size) if 0 < size < math.inf else None


def _unspread(var: Var) -> Var:
    while var.source is not None and var.source.name in _ADD_NO_VALUES:
        var = var.source.inputs[0]
    return var


def _number(var: Var, depth: int = 8) -> complex:
    """The one value of an array, or else a `LookupError`."""
    var = _unspread(var)
    if math.prod(var.shape) == 1 and not isinstance(var.constant, Tracer):
        if var.constant is not None:
            return complex(np.asarray(var.constant).item())
        if (op := var.source) and var.is_inexact and depth:
            return _ARITHMETIC[op.name](*(_number(each, depth - 1) for each in op.inputs))
    raise LookupError
