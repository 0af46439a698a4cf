"""What each parameter does where it meets the data."""

import collections
import dataclasses
import math
from collections.abc import Callable, Iterator

from jaxnet_init.tracing.graph import Op, Var
from jaxnet_init.tracing.model import Model, Origin
from jaxnet_init.tracing.views import (
    WHOLE,
    Axis,
    Follower,
    Piece,
    Span,
    Stop,
    View,
    joined,
    leaf_axes,
    real,
    size_of,
)

# A parameter with several uses has the first of their roles, as a tied embedding does.
_ROLES = ("embedding", "weight", "scale", "bias", "statistic")
_ADD_NO_VALUES = ("broadcast_in_dim", "convert_element_type")
_KEEP_THE_STATE = ("convert_element_type", "mul", "reshape", "select_n", "squeeze", "transpose")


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

    @property
    def op(self) -> Op:
        return self.stop.op

    @property
    def view(self) -> View:
        return self.stop.view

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


class Uses:
    """Every use of every parameter of a model.

    Attributes:
        by_path: the uses of each parameter.
        additions: for each addition, the uses whose outputs it takes, and how it sees them.
    """

    def __init__(self, model: Model) -> None:
        self._model, self._follower = model, Follower(model.graph)
        self.additions: dict[Op, list[tuple[Use, Stop]]] = collections.defaultdict(list)
        self.by_path = {path: list(self._find(path)) for path in model.indices}
        weights = [use for use in self if use.role == "weight"]
        _settle_stacks(weights)
        for use in self:
            if use.result is not None:
                self._follow_output(use, use.result)
        self._find_cells(weights)
        for use in self:
            if use.role == "bias":
                self._place_bias(use)

    def __iter__(self) -> Iterator[Use]:
        return (use for uses in self.by_path.values() for use in uses)

    def role(self, path: str) -> str:
        """A parameter's role. If no use says, a matrix is a weight and a vector a scale."""
        own, shape = self.by_path[path], self._model.var(path).shape
        stacked = max((len(use.view.picked) for use in own), default=0)
        is_matrix = sum(size > 1 for size in shape) - stacked > 1
        roles = {use.role for use in own} - ({"statistic"} if is_matrix else set())
        return next((role for role in _ROLES if role in roles), "weight" if is_matrix else "scale")

    def next_uses(
        self, var: Var, view: View, passage: Callable[[Stop], View | None] = lambda _: None
    ) -> list[Stop]:
        """The operations that next do more with a variable than move it, and reach an output."""
        stops = self._follower.stops(var, view, passage)
        return [stop for stop in stops if stop.op in self._follower.live]

    def _find(self, path: str) -> Iterator[Use]:
        var = self._model.var(path)
        if not math.prod(var.shape):
            return
        for stop in self._follower.stops(var, View.of(var.shape), self._pass_parameter):
            use, (op, position, view) = Use(path, stop), stop
            origin = self._model.origin(*_others(stop))
            match op.name:
                case "dot_general" if origin != Origin.PARAMETERS:
                    _read_product(use)
                case "conv_general_dilated" if origin != Origin.PARAMETERS and position == 1:
                    _read_convolution(use)
                case "gather" | "dynamic_slice" if position == 0:
                    _read_lookup(use)
                case "mul" | "div":
                    use.role, use.outputs, use.result = "scale", view.pieces(), as_output(stop)
                case "add":
                    use.role = "bias"
                case "concatenate":
                    use.role = "embedding"
                case "sub" | "rsqrt" | "sqrt":
                    use.role = "statistic"
            if op.name != "return":
                yield use

    def _pass_parameter(self, stop: Stop) -> View | None:
        """Go on through whatever turns a parameter into another array that holds no data."""
        op, position, view = stop
        others = _others(stop)
        origin = self._model.origin(*others)
        if op.name in ("gather", "dynamic_slice") and position == 0:
            return _slice_of_stack(stop, is_by_data=origin == Origin.DATA)
        if op.name == "concatenate":
            # Beside data, a vector that lies along the joined axis is still on its way to a sum.
            is_vector = real(view.pieces()) == view.axes[op.params["dimension"]] != ()
            return joined(stop) if origin != Origin.DATA or is_vector else None
        if origin == Origin.DATA:
            return None
        if op.name == "add" or (op.name == "sub" and position == 0):
            return as_output(stop).replace(is_traceable=False)
        if op.name in ("mul", "select_n") or (op.name == "div" and position == 0):
            is_masked = any(_distinct(var) == size_of(view.pieces()) > 1 for var in others)
            return as_output(stop).replace(is_masked=view.is_masked or is_masked)
        return None

    def _follow_output(self, use: Use, result: View) -> None:
        def passage(stop: Stop) -> View | None:
            op, position, _ = stop
            if op.name == "concatenate":
                return joined(stop).replace(is_traceable=False)
            # What is also used elsewhere, as a residual stream is, is no longer this layer's sum.
            if op.name != "add" or len(self._follower.users[op.inputs[position]]) > 1:
                return None
            self.additions[op].append((use, stop))
            return as_output(stop).replace(is_traceable=False)

        use.ends = self.next_uses(use.op.outputs[0], result, passage)

    def _find_cells(self, weights: list[Use]) -> None:
        cells = {}
        for use in weights:
            for loop in use.shared_over:
                (signal,) = _others(use.stop)
                if not _made_from(signal, _KEEP_THE_STATE).isdisjoint(loop.carries()):
                    use.cell = cells[loop] = use
        for use in weights:
            loops = (loop for loop in use.shared_over if loop in cells)
            use.cell = use.cell or next(map(cells.get, loops), None)
        # A kernel may be applied to all steps at once, before the loop.
        for terms in self.additions.values():
            cell = next((use for use, _ in terms if use.cell is use), None)
            for use, _ in terms:
                use.cell = use.cell or cell

    def _place_bias(self, bias: Use) -> None:
        varying = [i for i, axis in enumerate(as_output(bias.stop).axes) if real(axis)]
        terms = sorted(self.additions.get(bias.op, ()), key=lambda term: term[0].cell is term[0])
        for use, stop in terms:
            if all(real(as_output(stop).axes[index]) for index in varying):
                bias.layer, bias.cell = use, use.cell
                return
        if len(varying) > 1:  # a table of positions, say
            bias.role = "embedding"


def _settle_stacks(weights: list[Use]) -> None:
    """Under `vmap`, a stack that shares its input looks like a kernel with two output axes.

    It is a stack if another weight is plainly one of that length, or if every weight could be.
    """
    doubtful = [use for use in weights if use.leading_output() and use.op.is_vmapped]
    lengths = {piece.size for use in weights for piece in use.stack}
    for use in doubtful:
        alike = [w for w in doubtful if w.leading_output() == use.leading_output()]
        use.is_doubtful = size_of(use.leading_output()) not in lengths and alike != weights
    for use in doubtful:
        if not use.is_doubtful:
            use.stack_leading_output()


def _read_product(use: Use) -> None:
    op, position, view = use.stop
    contracted, batch = (tuple(sides[position]) for sides in op.params["dimension_numbers"])
    free = tuple(axis for axis in range(len(view.axes)) if axis not in contracted + batch)
    if any(piece.axis is None and piece.size > 1 for piece in view.pieces(contracted + free)):
        return
    use.role = "weight" if contracted else "scale"
    use.inputs, use.outputs, use.stack = map(view.pieces, (contracted, free, batch))
    shape = op.outputs[0].shape
    start = len(shape) - len(free) if position else len(batch)
    kept = view.replace(axes=tuple(view.axes[axis] for axis in batch + free))
    use.result = kept.placed(shape, [*range(len(batch)), *range(start, start + len(free))])


def _read_convolution(use: Use) -> None:
    op, _, view = use.stop
    if op.params["batch_group_count"] != 1:
        return
    _, (outputs, inputs, *window), (_, features, *_) = op.params["dimension_numbers"]
    use.role, use.groups = "weight", op.params["feature_group_count"]
    use.inputs, use.outputs, use.window = map(view.pieces, ([inputs], [outputs], window))
    use.result = view.replace(axes=(use.outputs,)).placed(op.outputs[0].shape, [features])
    # `vmap` turns a stack of convolutions into groups.
    while use.leading_output() == use.outputs[:1] != () and use.groups % use.outputs[0].size == 0:
        use.groups //= use.outputs[0].size
        use.stack_leading_output()


def _read_lookup(use: Use) -> None:
    indexed, batch, result = _lookup(use.stop)
    use.role, use.inputs, use.stack = "embedding", *map(use.view.pieces, (indexed, batch))
    use.outputs = tuple(piece for piece in result.pieces() if piece.axis is not None)
    use.result = result


def _slice_of_stack(stop: Stop, is_by_data: bool) -> View | None:
    """An index takes a layer from a stack, unless it takes a row from a table."""
    indexed, batch, result = _lookup(stop)
    is_row = len(real(result.pieces())) < 2
    if is_row and (is_by_data or stop.op.name == "gather"):
        return None
    return stop.view.pick(indexed + batch).replace(axes=result.axes)


def _lookup(stop: Stop) -> tuple[tuple[int, ...], tuple[int, ...], View]:
    """The axes that are indexed, those that `vmap` maps, and the output."""
    op, _, view = stop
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


def _others(stop: Stop) -> list[Var]:
    return [var for index, var in enumerate(stop.op.inputs) if index != stop.position]


def as_output(stop: Stop) -> View:
    """The view, broadcast as an elementwise operation does."""
    return stop.view.placed(stop.op.outputs[0].shape, range(len(stop.view.axes)))


def _distinct(var: Var) -> int:
    """At most how many different values an array has."""
    while var.source is not None and var.source.name in _ADD_NO_VALUES:
        var = var.source.inputs[0]
    return math.prod(var.shape)


def _made_from(var: Var, through: tuple[str, ...]) -> set[Var]:
    found, pending = {var}, [var]
    while pending:
        if (op := pending.pop().source) is not None and op.name in through:
            pending += set(op.inputs) - found
            found.update(op.inputs)
    return found
