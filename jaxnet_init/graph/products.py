"""The axes of a parameter where it meets a product, a convolution or a lookup."""

import dataclasses
from collections.abc import Callable

from jaxnet_init.base.types import Shape
from jaxnet_init.graph.constants import counting_scan
from jaxnet_init.graph.jaxprs import Op
from jaxnet_init.graph.views import (
    WHOLE,
    Axis,
    Piece,
    Span,
    Stop,
    View,
    as_output,
    leaf_axes,
    real,
    size_of,
)

# For each product: the contracted axes of its two sides, and then their batch axes.
_DIMENSIONS: dict[str, Callable[[Op], tuple[tuple[Shape, Shape], tuple[Shape, Shape]]]] = {
    "dot_general": lambda op: op.params["dimension_numbers"],
    "scaled_dot": lambda op: op.params["dimension_numbers"],
    "ragged_dot_general": lambda op: (
        op.params["ragged_dot_dimension_numbers"].dot_dimension_numbers
    ),
    "scaled_matmul_wrapper": lambda _: (((2,), (2,)), ((0,), (0,))),
}
PRODUCTS = (*_DIMENSIONS, "conv_general_dilated")
LOOKUPS = ("gather", "dynamic_slice", "get")


@dataclasses.dataclass(eq=False)
class Use:
    """One meeting of a parameter with the data. Its role is None if that is not understood.

    Attributes:
        inputs, outputs, window, stack: the view's pieces, by meaning.
        result: the operation's output, in terms of the parameter.
        ends: where that output is next used, after any additions.
        layer: for a bias, the use whose output it is added to.
        cell: for part of a recurrent layer, the use of its recurrent kernel.
        is_doubtful: whether its first output axis might index a stack instead.
        scaled: where the output is next used, if a constant factor of the layer lies before that.
        sets_a_rate: for a bias, whether its sum goes through `exp` or `softplus`.
    """

    path: str
    stop: Stop
    role: str | None = None
    inputs: Axis = ()
    outputs: Axis = ()
    window: Axis = ()
    stack: Axis = ()
    groups: int = 1
    result: View | None = None
    ends: list[Stop] = dataclasses.field(default_factory=list)
    layer: Use | None = None
    cell: Use | None = None
    is_doubtful: bool = False
    scaled: Stop | None = None
    sets_a_rate: bool = False

    @property
    def op(self) -> Op:
        return self.stop.op

    @property
    def view(self) -> View:
        return self.stop.view

    @property
    def factor_after(self) -> float:
        return (self.scaled and self.scaled.view.factor) or 1.0

    @property
    def factor(self) -> float:
        """The constant factors on the kernel and the product, as in equalised learning rates."""
        return (self.view.factor or 1.0) * self.factor_after

    @property
    def stack_axes(self) -> tuple[int, ...]:
        return tuple(sorted({*self.view.picked, *leaf_axes(self.stack)}))

    @property
    def shared_over(self) -> list[Op]:
        """The loops in whose every step it has the same values."""
        stepping = self.view.picked.values()
        is_indexed = None in stepping and not self.view.is_traceable
        loops = [op for op in self.view.inside if op.name != "cond" and op not in stepping]
        return [] if is_indexed else loops

    @property
    def is_cut(self) -> bool:
        """Whether it takes only some of the kernel's inputs."""
        return not self.view.spans.keys().isdisjoint(leaf_axes(self.inputs))

    @property
    def spans(self) -> set[Span]:
        """The parts into which its outputs are cut, before the operation or after it."""
        axes = leaf_axes(real(self.outputs))[:1]
        return {end.view.spans.get(a, WHOLE) for end in self.ends or [self.stop] for a in axes}

    def leading_output(self) -> Axis:
        """The outputs on the parameter's first axis, if there are others."""
        first = min(leaf_axes(self.inputs + self.outputs + self.window), default=None)
        pieces = tuple(piece for piece in self.outputs if piece.axis == first)
        return pieces if len(leaf_axes(self.outputs)) > 1 else ()

    def stack_leading_output(self) -> None:
        leading = self.leading_output()
        self.stack += leading
        self.outputs = tuple(piece for piece in self.outputs if piece not in leading)


def sums_over_something(op: Op) -> bool:
    """Whether it is a convolution, or a product that is more than an elementwise one."""
    return op.name in PRODUCTS and (op.name not in _DIMENSIONS or any(_DIMENSIONS[op.name](op)[0]))


def read_product(use: Use) -> None:
    """Fill in a use in a product or a convolution with data."""
    op, position, view = use.stop
    if position > 1:  # the scales of a block of low precision
        use.role = "scale"
    elif op.name not in _DIMENSIONS:
        _read_convolution(use)
    else:
        contracted, batch, free, result = _sides(use.stop)
        inputs, outputs = view.pieces(contracted), view.pieces(free)
        if view.rank:
            # Of two factors, one has only the kernel's inputs, and the other only its outputs.
            if bool(real(inputs)) == bool(real(outputs)):
                return
            inputs, outputs = real(inputs) or view.rank, real(outputs) or view.rank
            if not set(leaf_axes(view.pieces(batch))).isdisjoint(leaf_axes(inputs + outputs)):
                return
        elif _is_broadcast(inputs + outputs):
            use.role = "scale"
            return
        use.role, use.result = "weight" if contracted else "scale", result
        use.inputs, use.outputs = inputs, outputs
        use.window = tuple(piece for piece in view.pieces(batch) if piece.is_spectral)
        use.stack = tuple(piece for piece in view.pieces(batch) if not piece.is_spectral)
        if not contracted and not real(outputs):  # an elementwise product, written as an einsum
            use.outputs, use.stack = use.stack, ()
        if groups := _groups(use.stop):
            use.stop = Stop(op, position, view.pick(groups).replace(axes=view.axes))


def read_scaling(use: Use) -> None:
    """Fill in a use that multiplies data. Between Fourier transforms, that is a convolution."""
    pieces = use.view.pieces()
    use.window = tuple(piece for piece in pieces if piece.is_spectral)
    use.role, use.result = "weight" if use.window else "scale", as_output(use.stop)
    use.outputs = tuple(piece for piece in pieces if not piece.is_spectral)
    if use.window:
        use.outputs = real(use.outputs)
        use.groups = size_of(use.outputs)


def factored(stop: Stop) -> View | None:
    """The view after a product with another parameter, which may make a kernel."""
    if stop.op.name not in _DIMENSIONS or stop.view.rank:
        return None
    contracted, _, _, result = _sides(stop)
    rank = stop.view.pieces(contracted)
    is_factor = real(rank) and real(result.pieces()) and len(result.axes) > 1
    return result.replace(rank=rank, is_traceable=False, factor=None) if is_factor else None


def _groups(stop: Stop) -> Shape:
    """The axes of which a ragged product picks one entry for each example."""
    numbers = stop.op.params.get("ragged_dot_dimension_numbers")
    return tuple(numbers.rhs_group_dimensions) if numbers and stop.position else ()


def _sides(stop: Stop) -> tuple[Shape, Shape, Shape, View]:
    """One side's contracted, batch and free axes, and the output in terms of that side."""
    op, position, view = stop
    contracted, batch = (tuple(sides[position]) for sides in _DIMENSIONS[op.name](op))
    free = tuple(a for a in range(len(view.axes)) if a not in contracted + batch + _groups(stop))
    shape = op.outputs[0].shape
    start = len(shape) - len(free) if position else len(batch)
    kept = view.replace(axes=tuple(view.axes[axis] for axis in batch + free))
    at = [*range(len(batch)), *range(start, start + len(free))]
    return contracted, batch, free, kept.placed(shape, at)


def _is_broadcast(pieces: Axis) -> bool:
    """Whether it only scales the kernel, as the gain of a weight norm does."""
    return any(piece.axis is None and piece.size > 1 for piece in pieces)


def _read_convolution(use: Use) -> None:
    op, position, view = use.stop
    if op.params["batch_group_count"] != 1 or position != 1 or view.rank:
        return
    if _is_broadcast(view.pieces()):
        use.role = "scale"
        return
    _, (outputs, inputs, *window), (_, features, *_) = op.params["dimension_numbers"]
    use.role, use.groups = "weight", op.params["feature_group_count"]
    use.inputs, use.outputs, use.window = map(view.pieces, ([inputs], [outputs], window))
    use.result = view.replace(axes=(use.outputs,)).placed(op.outputs[0].shape, [features])
    # `vmap` turns a stack of convolutions into groups.
    while use.leading_output() == use.outputs[:1] != () and use.groups % use.outputs[0].size == 0:
        use.groups //= use.outputs[0].size
        use.stack_leading_output()


def is_lookup(stop: Stop) -> bool:
    """Whether the operation takes some entries of the array."""
    op, rest = stop.op, stop.op.inputs[0].shape[1:]
    is_by_row = op.name != "get" or (op.outputs and op.outputs[0].shape[-len(rest) :] == rest)
    return op.name in LOOKUPS and stop.position == 0 and bool(is_by_row)


def read_lookup(use: Use) -> None:
    """Fill in a use as a table."""
    indexed, batch, result = _lookup(use.stop)
    use.role, use.inputs, use.stack = "embedding", *map(use.view.pieces, (indexed, batch))
    use.outputs = tuple(piece for piece in result.pieces() if piece.axis is not None)
    use.result = result


def slice_of_stack(stop: Stop, is_by_data: bool) -> View | None:
    """An index takes a layer from a stack, unless it takes a row from a table."""
    indexed, batch, result = _lookup(stop)
    is_row = len(real(result.pieces())) < 2
    if is_row and (is_by_data or stop.op.name == "gather"):
        return None
    scan = None
    if stop.op.name == "dynamic_slice" and len(indexed) == 1:
        (op, _, view), (axis,) = stop, indexed
        is_one = op.params["slice_sizes"][axis] == 1
        scan = counting_scan(op.inputs[1 + axis], view.inside * is_one, op.inputs[0].shape[axis])
    return stop.view.pick(indexed + batch, scan).replace(axes=result.axes)


def _lookup(stop: Stop) -> tuple[tuple[int, ...], tuple[int, ...], View]:
    """The axes that are indexed, those that `vmap` maps, and the output."""
    op, _, view = stop
    if op.name == "get":  # of a `jax.Ref`, by its first axis
        shape, rest = op.outputs[0].shape, view.replace(axes=view.axes[1:])
        return (0,), (), rest.placed(shape, range(len(shape) - len(rest.axes), len(shape)))
    sizes, numbers = op.params["slice_sizes"], op.params.get("dimension_numbers")
    batch = tuple(numbers.operand_batching_dims) if numbers else ()
    dropped = (*numbers.collapsed_slice_dims, *batch) if numbers else ()
    cut = [axis for axis, size in enumerate(sizes) if size != size_of(view.axes[axis])]
    axes = [
        (Piece(None, sizes[index]),) if index in cut else axis
        for index, axis in enumerate(view.axes)
        if index not in dropped
    ]
    at = numbers.offset_dims if numbers else range(len(axes))
    result = view.replace(axes=tuple(axes)).placed(op.outputs[0].shape, at)
    return tuple(axis for axis in cut if axis not in batch), batch, result
