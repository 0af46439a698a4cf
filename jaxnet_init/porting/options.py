"""The ways in which a module's tensors could make one parameter, each with how unlikely it is."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxnet_init.base.types import Shape
from jaxnet_init.core.param import Param
from jaxnet_init.porting.inventory import Family, Held, Inventory
from jaxnet_init.weights.axes import Form, form_of, inputs_swapped, sides, transposed_convolution
from jaxnet_init.weights.names import ALSO
from jaxnet_init.weights.steps import Steps, forward, spell, step, without_idle

# A bit for each row of a tensor that is taken. This one has them all.
ALL_ROWS = -1
_MOST_JOINED = 6


class Rows(NamedTuple):
    """How a layer's outputs come from the first axis of its tensors. Its bias follows suit.

    Attributes:
        heads: the tensors are cut or joined within each of this many equal parts.
        cut: the rows that are taken of each part, if not all.
        twist: the two factors of a head's features that change places, for rotary positions.
    """

    heads: int = 1
    cut: tuple[int, int] | None = None
    twist: Shape = ()

    def steps(self, rest: Shape, count: int) -> Steps:
        """For `count` tensors whose other axes are `rest`."""
        axis, steps = int(self.heads > 1), step("reshape", self.heads, -1, *rest) * (self.heads > 1)
        steps += step("cut", axis, *self.cut) if self.cut else ()
        steps += step("join", axis) * (count > 1)
        if self.twist:
            steps += step("reshape", -1, *self.twist, *rest)
            steps += step("transpose", 0, 2, 1, *range(3, 3 + len(rest)))
        return steps

    def taken(self, rows: int) -> int:
        """The bits of the rows that it takes of a tensor with so many."""
        if self.cut is None:
            return ALL_ROWS
        part = (1 << self.cut[1]) - (1 << self.cut[0])
        return sum(part << start for start in range(0, rows, rows // self.heads))


class Option(NamedTuple):
    """Tensors and steps that give a parameter's shape.

    Attributes:
        shapes: that of one slice of each family's tensors.
        taken: for each family, the bits of the rows that it takes.
        length: how many rows the first family's tensors have.
        follows: whether it is a bias that is named as its kernel's tensors are.
    """

    families: tuple[Family, ...]
    shapes: tuple[Shape, ...]
    steps: Steps
    cost: float
    rows: Rows = Rows()
    taken: tuple[int, ...] = (ALL_ROWS,)
    length: int = 1
    follows: bool = False

    @property
    def name(self) -> str:
        return self.families[0].names[0]

    @property
    def rename(self) -> str:
        """Its entry in the `rename` of a `Pretrained`."""
        return ALSO.join(family.template for family in self.families)

    def layout(self, shape: Shape) -> str:
        """Its entry in `layout`, for a slice of this shape. A transpose alone needs no `read`."""
        steps, stored = without_idle(self.steps, self.shapes), self.shapes[0]
        if [each.name for each in steps] == ["transpose"]:
            stored = tuple(stored[axis] for axis in steps[0].numbers)
        is_plain = stored == shape and [each.name for each in steps] in ([], ["transpose"])
        reads = () if is_plain else sum((step("read", *each) for each in self.shapes), ())
        return spell(reads + steps)


class _Matrix(NamedTuple):
    """A family's tensors, after the steps that make them (outputs, *rest)."""

    family: Family
    stored: Shape
    steps: Steps
    shape: Shape
    cost: float


def options_for(param: Param, tensors: Sequence[Held], inventory: Inventory) -> Iterator[Option]:
    """All that these tensors could give, but for a bias's options that follow its kernel's."""
    stack = tuple(param.shape[axis] for axis in param.stack_axes)
    groups, matrices = sides(param), list[_Matrix]()
    for held in tensors:
        for family in inventory.families(held.name, stack):
            rest, shape = stack[len(family.stack) :], held.values.shape
            if shape[: len(rest)] == rest:
                is_kernel = param.role == "weight" and groups is not None
                yield from _whole(param, family, shape[len(rest) :], inventory, 2.0 * is_kernel)
                matrices += _matrices(held, family, shape[len(rest) :]) if is_kernel else ()
    if groups is not None:
        yield from _kernels(param, groups, matrices, inventory)


def biases_for(param: Param, kernel: Option, inventory: Inventory) -> Iterator[Option]:
    """From the biases that are named as the kernel's tensors are."""
    form, count = form_of(param.slice_shape, sides(param) or ()), len(kernel.families)

    def named(old: str, new: str, families: Sequence[Family]) -> tuple[Family, ...]:
        def renamed(name: str) -> str:
            return new.join(name.rsplit(old, 1))

        found = [
            f._replace(template=renamed(f.template), names=tuple(map(renamed, f.names)))
            for f in families
        ]
        is_there = all(name in inventory.held for family in found for name in family.names)
        return tuple(found) if is_there and found != list(families) else ()

    if len(form.shape) != 1 or not (own := named("weight", "bias", kernel.families)):
        return
    rest = len(param.stack_axes) - len(own[0].stack)
    shapes = tuple(inventory.held[family.names[0]].values.shape[rest:] for family in own)
    cut, total = kernel.rows.cut, sum(map(math.prod, shapes))
    if (kernel.rows.heads * (cut[1] - cut[0]) if cut else total) != form.shape[0]:
        return
    steps, rows = kernel.rows.steps((), count), math.prod(shapes[0])
    alone = kernel._replace(
        families=own, shapes=shapes, steps=steps + form.steps, cost=0.0, follows=True
    )
    twin = named("_ih", "_hh", own) or named("_hh", "_ih", own)
    if count > 1 or not twin:
        yield alone
        return
    # A recurrent layer has two biases. They act as their sum, but for a GRU's last third.
    recurrent = inventory.held[re.sub("_ih(?!.*_ih)", "_hh", kernel.name)].values.shape
    summed = rows * 2 // 3 if recurrent[0] == 3 * recurrent[-1] else rows
    added = min(cut[1] if cut else rows, summed) - (cut[0] if cut else 0)
    if added <= 0:
        yield alone
        return
    second = kernel.taken[0] & ((1 << summed) - 1)
    steps += step("add", added) + form.steps
    yield alone._replace(
        families=own + twin, shapes=shapes * 2, steps=steps, taken=(*kernel.taken, second)
    )
    yield alone._replace(cost=1.0)


def _whole(
    param: Param, family: Family, stored: Shape, inventory: Inventory, cost: float
) -> Iterator[Option]:
    """One tensor for the whole slice, or a part of a vector for a vector."""
    shape, size = param.slice_shape, math.prod(param.slice_shape)
    option = Option((family,), (stored,), (), cost + family.doubt)
    real, wanted = (tuple(n for n in each if n > 1) for each in (stored, shape))
    if len(stored) == 1 and len(wanted) == 1 and stored[0] > size and stored[0] % size == 0:
        for start in range(0, stored[0], size)[:4]:
            rows = Rows(cut=(start, start + size))
            part = option._replace(steps=rows.steps((), 1), rows=rows, cost=option.cost + 2.5)
            yield part._replace(taken=(rows.taken(stored[0]),), length=stored[0])
    if math.prod(stored) != size:
        return
    forms: list[tuple[float, Steps]] = [(0.0, ())] if real == wanted else []
    if (groups := sides(param)) and (form := form_of(shape, groups)).shape == real != wanted:
        forms.append((0.0, form.steps))
    elif real != wanted and (len(real) != len(wanted)):
        forms.append((1.0, ()))
    for order in list(itertools.permutations(range(len(real))))[1:] if len(real) < 5 else ():
        if tuple(real[axis] for axis in order) == wanted:
            forms.append((1.0, step("reshape", *real) + step("transpose", *order)))
    if param._service and param._service.name == "v" and len(real) == 1:
        forms += _flattened_inputs(param._service.kernel, inventory)
    for extra, steps in forms:
        yield option._replace(steps=steps, cost=option.cost + extra)
        for offset in (1, -1) if param.role == "scale" else ():  # a gain that is stored minus 1
            yield option._replace(steps=steps + step("plus", offset), cost=option.cost + extra + 1)
    for twist in _twists(size, inventory) if len(real) == 1 and param.role == "scale" else ():
        rows = Rows(twist=twist)
        yield option._replace(steps=rows.steps((), 1), rows=rows, cost=option.cost + 1)


def _flattened_inputs(kernel: Param, inventory: Inventory) -> list[tuple[float, Steps]]:
    """For a vector with a number for each of a kernel's inputs, which PyTorch keeps flat."""
    if (groups := sides(kernel)) is None:
        return []
    shape = tuple(1 if axis in groups[0] else n for axis, n in enumerate(kernel.slice_shape))
    form = form_of(shape, groups)
    orders = _input_orders(form, form.shape, inventory.channels)
    return [(cost, step("reshape", *form.shape) + steps) for cost, steps in orders]


def _matrices(held: Held, family: Family, shape: Shape) -> Iterator[_Matrix]:
    settings = held.use.settings if held.use else {}
    is_last = settings.get("inputs last")
    if len(shape) > 1:
        yield _Matrix(family, shape, (), shape, family.doubt + 3.0 * (is_last is False))
    if len(shape) == 2:
        cost = family.doubt + (0.8 if is_last is None else 3.0 * bool(is_last))
        yield _Matrix(family, shape, step("transpose", 1, 0), shape[::-1], cost)


def _kernels(
    param: Param, groups: list[Shape], matrices: Sequence[_Matrix], inventory: Inventory
) -> Iterator[Option]:
    orders = itertools.product(*(list(itertools.permutations(group))[:6] for group in groups))
    for rank, order in enumerate(orders if matrices else ()):
        form, cost = form_of(param.slice_shape, order), 1.5 * (rank > 0)
        fitting = [m for m in matrices if math.prod(m.shape[1:]) == math.prod(form.shape[1:])]
        for chosen, rows, extra in _row_choices(form.shape[0], fitting, inventory):
            first = chosen[0]
            steps = first.steps + rows.steps(first.shape[1:], len(chosen))
            taken = tuple(rows.taken(each.shape[0]) for each in chosen)
            families, shapes = tuple(m.family for m in chosen), tuple(m.stored for m in chosen)
            for more, rest in _input_orders(form, first.shape, inventory.channels):
                total = cost + extra + more + max(each.cost for each in chosen)
                yield Option(families, shapes, steps + rest, total, rows, taken, first.shape[0])
        for matrix in matrices if len(form.shape) > 2 else ():
            use = inventory.held[matrix.family.names[0]].use
            is_transposed = use is not None and "transposed" in use.settings
            for is_flipped in (param.usage.is_flipped, not param.usage.is_flipped):
                shape, steps = transposed_convolution(form, param.groups, is_flipped)
                if is_transposed and shape == matrix.stored:
                    extra = 0.3 * (is_flipped != param.usage.is_flipped) - 0.5
                    yield Option((matrix.family,), (shape,), steps, matrix.cost + cost + extra)


def _row_choices(
    outputs: int, matrices: Sequence[_Matrix], inventory: Inventory
) -> Iterator[tuple[Sequence[_Matrix], Rows, float]]:
    counts = sorted({count for count, _ in inventory.heads if count > 1 and outputs % count == 0})
    for matrix in matrices:
        if (length := matrix.shape[0]) < outputs:
            continue
        cuts = [(Rows(), 0.0)] if length == outputs else []
        # From either end, since grouped keys and values are narrower than the queries before them.
        ends = (range(0, length - outputs + 1, outputs), range(length - outputs, -1, -outputs))
        starts = sorted({*ends[0][:4], *ends[1][:3]}) if length > outputs else []
        cuts += [(Rows(cut=(at, at + outputs)), 0.3 + 0.15 * n) for n, at in enumerate(starts)]
        for heads in (
            (*counts, outputs) if length % outputs == 0 and 1 < length // outputs < 5 else ()
        ):
            width = outputs // heads
            cuts += [
                (Rows(heads, (n * width, (n + 1) * width)), 0.8 + 0.15 * n + 0.5 * (width == 1))
                for n in range(length // outputs)
            ]
        for rows, cost in cuts:
            yield [matrix], rows, cost
            for twist in _twists(outputs, inventory):
                yield [matrix], rows._replace(twist=twist), cost + 1
    smaller = [matrix for matrix in matrices if matrix.shape[0] < outputs and matrix.cost < 1]
    for count in (2, 3, 4):
        for places in itertools.permutations(range(min(len(smaller), _MOST_JOINED)), count):
            chosen = [smaller[place] for place in places]
            is_alike = len({(m.steps, m.shape[1:], m.family.stack) for m in chosen}) == 1
            is_apart = len({m.family.names[0] for m in chosen}) == count
            if is_alike and is_apart and sum(m.shape[0] for m in chosen) == outputs:
                cost = 0.3 + 0.2 * sum(a > b for a, b in itertools.combinations(places, 2))
                for heads in (1, *counts):
                    if all(m.shape[0] % heads == 0 for m in chosen):
                        yield chosen, Rows(heads), cost + 0.5 * (heads > 1)


def _twists(outputs: int, inventory: Inventory) -> list[Shape]:
    """From the halves of a head to neighbours, and back."""
    sizes = {size for _, size in inventory.heads if inventory.rotates and outputs % size == 0}
    return [
        pair for n in sorted(sizes) if n % 2 == 0 and n > 2 for pair in {(2, n // 2), (n // 2, 2)}
    ]


def _input_orders(form: Form, shape: Shape, channels: Sequence[int]) -> list[tuple[float, Steps]]:
    """The steps from a tensor of this shape, once it has the right rows, with their costs."""
    inputs, window = math.prod(shape[1:]), tuple(n for n in shape[2:] if n > 1)
    if window and tuple(n for n in form.shape[2:] if n > 1):
        flip = step("reshape", *form.shape) + step("flip", *range(2, len(form.shape)))
        is_alike = window == tuple(n for n in form.shape[2:] if n > 1)
        return [(0.0, form.steps), (1.5, flip + form.steps)] if is_alike else []
    # An image may be flattened with its channels first on one side, and last on the other.
    counts = {*channels, *form.shape[1:2]} if channels or len(form.shape) > 2 else set()
    outers = {
        n
        for count in counts
        if 1 < count < inputs and inputs % count == 0
        for n in (count, inputs // count)
    }
    cost = 0.3 if window or len(form.shape) > 2 else 1.2
    return [(0.0, form.steps), *((cost, inputs_swapped(form, n).steps) for n in sorted(outers))]


def values_of(option: Option, param: Param, inventory: Inventory) -> np.ndarray:
    """The whole parameter."""
    stack = tuple(param.shape[axis] for axis in param.stack_axes)
    slices = [
        forward(
            option.steps, [inventory.held[name].values[inner] for name in names], param.slice_shape
        )
        for names in zip(*(family.names for family in option.families), strict=True)
        for inner in np.ndindex(stack[len(option.families[0].stack) :])
    ]
    whole = np.stack(slices).reshape(*stack, *param.slice_shape) if stack else slices[0]
    return np.moveaxis(np.asarray(whole), range(len(stack)), param.stack_axes)
