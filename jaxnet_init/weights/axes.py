"""PyTorch's form of a parameter, which follows from the parameter's axes in the table."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxnet_init.base.types import Shape
from jaxnet_init.core.param import Param
from jaxnet_init.weights.steps import Steps, step


class Form(NamedTuple):
    """The shape of a tensor, and the steps from it to one slice of a parameter."""

    shape: Shape
    steps: Steps


def sides(param: Param) -> list[Shape] | None:
    """For each axis of PyTorch's tensor, the axes of one slice that it holds, slowest first.

    That is (outputs, inputs, *window) for a kernel, (rows, features) for a table, and one axis for
    a bias or a scale. It is None if the table does not say.
    """
    usage, rank = param.usage, len(param.slice_shape)

    def ordered(axes: Sequence[int]) -> Shape:
        return tuple(sorted(axes, key=usage.order.index if usage.order else None))

    if param.role not in ("weight", "embedding"):
        return [ordered(range(rank))]
    if not (usage.has_axes and param._has_both_sides()):
        return None
    window, inputs, outputs = param._axis_order()
    pair = [ordered(outputs), ordered(inputs)][:: -1 if param.role == "embedding" else 1]
    return [*pair, *((axis,) for axis in window)]


def form_of(shape: Shape, groups: Sequence[Shape]) -> Form:
    """The form of a tensor whose axes hold these groups of the axes of `shape`."""
    order = [axis for group in groups for axis in group]
    steps = step("reshape", *(shape[a] for a in order)) + step("transpose", *np.argsort(order))
    return Form(tuple(math.prod(shape[axis] for axis in group) for group in groups), steps)


def transposed_convolution(form: Form, groups: int, is_flipped: bool) -> Form:
    """PyTorch stores it as (inputs, outputs of a group, *window), and flips it when it runs."""
    outputs, inputs, *window = form.shape
    steps = step("reshape", groups, inputs, outputs // groups, *window)
    steps += step("transpose", 0, 2, 1, *range(3, 3 + len(window)))
    steps += () if is_flipped else step("flip", *range(3, 3 + len(window)))
    return Form((groups * inputs, outputs // groups, *window), steps + form.steps)


def inputs_swapped(form: Form, outer: int) -> Form:
    """The tensor's inputs are (outer, rest), where the parameter's are (rest, outer)."""
    steps = step("reshape", form.shape[0], outer, -1) + step("transpose", 0, 2, 1)
    return Form(form.shape, steps + form.steps)
