"""Follow an array through the operations that only move it, keeping track of its axes."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple, Self

from jaxnet_init.graph.jaxprs import Graph, Op, Var, every_op, live_ops
from jaxnet_init.graph.moves import IDENTITIES, result


class Piece(NamedTuple):
    """A factor of an axis.

    Attributes:
        axis: the parameter's axis that it comes from, or None.
        share: how much of it is the parameter's own, after a concatenation.
        is_outer: whether it is the slowest factor of that axis.
        fill: how much of it holds values, after padding or a Fourier transform.
        is_spectral: whether it has been through a Fourier transform.
    """

    axis: int | None
    size: int
    share: Fraction | int = 1
    is_outer: bool = True
    fill: Fraction | int = 1
    is_spectral: bool = False


type Axis = tuple[Piece, ...]
type Span = tuple[Fraction, Fraction]
WHOLE: Span = (Fraction(0), Fraction(1))

# An array that is recombined with itself again and again could be seen in ever more ways.
_MOST_VIEWS = 256


@dataclasses.dataclass(frozen=True)
class View:
    """An array in terms of the parameter that it was made from.

    Attributes:
        axes: the factors of each of its axes, slowest first.
        spans: for each of the parameter's axes that was cut, the part that is left.
        picked: its axes of which one entry was taken, with the scan that took it, if one did.
        flipped: its axes that were reversed.
        inside: the loops and branches that were entered, outermost first.
        is_frozen: whether its gradient was stopped.
        is_masked: whether entries were scaled one by one, so that some may be zero.
        is_traceable: whether scaling a slice of the parameter scales the known slice of this.
        factor: the constant that it was multiplied by, or None if it was changed in other ways.
        rank: the pieces that were summed over with another parameter, if it is one of two factors.
    """

    axes: tuple[Axis, ...]
    spans: Mapping[int, Span] = dataclasses.field(default_factory=dict)
    picked: Mapping[int, Op | None] = dataclasses.field(default_factory=dict)
    flipped: frozenset[int] = frozenset()
    inside: tuple[Op, ...] = ()
    is_frozen: bool = False
    is_masked: bool = False
    is_traceable: bool = True
    factor: float | None = 1.0
    rank: Axis = ()

    @classmethod
    def of(cls, shape: Sequence[int]) -> Self:
        return cls(tuple((Piece(axis, size),) for axis, size in enumerate(shape)))

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def pieces(self, axes: Iterable[int] | None = None) -> Axis:
        """The factors of these axes, or of all."""
        chosen = self.axes if axes is None else (self.axes[axis] for axis in axes)
        return tuple(itertools.chain.from_iterable(chosen))

    def placed(self, shape: Sequence[int], at: Iterable[int]) -> Self:
        """Broadcast to `shape`, with its axes at these positions."""
        own = dict(zip(at, self.axes, strict=True))
        kept = {i: axis for i, axis in own.items() if size_of(axis) == shape[i]}
        return self.replace(axes=tuple(kept.get(i, (Piece(None, n),)) for i, n in enumerate(shape)))

    def pick(self, axes: Iterable[int], by: Op | None = None) -> Self:
        """Without these axes, of which a scan or an index takes one entry."""
        axes = set(axes)
        gone = [piece for piece in self.pieces(axes) if piece.size > 1 or by]
        is_one_axis = len(gone) == 1 and gone[0].axis is not None and gone[0].share == 1
        return self.replace(
            axes=tuple(axis for i, axis in enumerate(self.axes) if i not in axes),
            picked={**self.picked, **{p.axis: by for p in gone if p.axis is not None}},
            is_traceable=self.is_traceable and by is not None and is_one_axis,
        )


def size_of(pieces: Iterable[Piece]) -> int:
    return math.prod(piece.size for piece in pieces)


def count_of(pieces: Iterable[Piece]) -> float:
    """How many values these pieces hold, without any padding."""
    return float(math.prod(piece.size * piece.fill for piece in pieces))


def leaf_axes(pieces: Iterable[Piece]) -> tuple[int, ...]:
    """The parameter's axes that these come from, in order."""
    return tuple(dict.fromkeys(piece.axis for piece in pieces if piece.axis is not None))


def real(pieces: Iterable[Piece]) -> Axis:
    """The pieces along which the parameter's values differ."""
    return tuple(piece for piece in pieces if piece.axis is not None and piece.size > 1)


class Stop(NamedTuple):
    """Where following ends: an operation, and which of its inputs the view is."""

    op: Op
    position: int
    view: View


# The view after an operation that is more than a move, or None to stop there.
type Passage = Callable[[Stop], View | None]


class Follower:
    """Knows what uses each variable of a graph, in its loops and branches too.

    Attributes:
        live: the operations whose results reach an output.
    """

    def __init__(self, graph: Graph) -> None:
        # A negative position is the complement of an index among a body's outputs.
        self.users: dict[Var, list[tuple[Op, int]]] = collections.defaultdict(list)
        self._marks: dict[Var, list[tuple[Op, int]]] = collections.defaultdict(list)
        end = Op(None, "return", graph.outputs, [], ())  # type: ignore[arg-type]
        self.live = {end, *live_ops(graph)}
        for op in (*every_op(graph), end):
            for position, var in enumerate(op.inputs):
                (self.users if op.note is None else self._marks)[var].append((op, position))
            for body in op.bodies:
                for index, var in enumerate(body.outputs):
                    self.users[var].append((op, ~index))

    def stops(self, var: Var, view: View, passage: Passage) -> Iterator[Stop]:
        """Every operation that does more with the array than move it, and each mark on it."""
        pending = collections.deque([(var, view)])
        seen: dict[Var, list[View]] = collections.defaultdict(list)
        while pending:
            var, view = pending.popleft()
            if view in seen[var] or len(seen[var]) == _MOST_VIEWS:
                continue
            seen[var].append(view)
            yield from (Stop(op, 0, view) for op, _ in self._marks.get(var, ()))
            for op, position in self.users[var]:
                stop = Stop(op, position, view)
                moved = _through_body(stop) if op.bodies else _moved(stop)
                if moved is None and not op.bodies and (passed := passage(stop)):
                    moved = [(op.outputs[0], passed)]
                if moved is None:
                    yield stop
                pending.extend(moved or ())


def _through_body(stop: Stop) -> list[tuple[Var, View]] | None:
    op, position, view = stop
    if position < 0:
        output = op.outputs[~position]
        new = len(output.shape) - len(view.axes)
        left = view.replace(inside=view.inside[:-1], is_traceable=False)
        return [(output, left.placed(output.shape, range(new, len(output.shape))))]
    if (index := position - len(op.inputs) + len(op.bodies[0].inputs)) < 0:
        return None
    if op.bodies[0].inputs[index].shape != op.inputs[position].shape:
        view = view.pick([0], op)
    return [(body.inputs[index], view.replace(inside=(*view.inside, op))) for body in op.bodies]


def _moved(stop: Stop) -> list[tuple[Var, View]] | None:
    op, position, view = stop
    if not op.outputs:
        return None if op.name == "return" else []  # a print is no use
    params, output = op.params, op.outputs[0]
    if not any(math.prod(var.shape) for var in op.outputs):
        return []  # nothing of the array is left
    views: Sequence[View | None]
    match op.name:
        case name if name in (*IDENTITIES, "conj", "freeze", "neg", "new_ref"):
            return [(result(op, position), view)]
        case "get" if position == 0 and output.shape == op.inputs[0].shape:
            views = [view]
        case "stop_gradient":
            views = [view.replace(is_frozen=True)]
        case "rev":
            flipped = view.flipped ^ set(leaf_axes(view.pieces(params["dimensions"])))
            views = [view.replace(flipped=flipped)]
        case "transpose":
            views = [_transposed(view, params["permutation"])]
        case "broadcast_in_dim":
            views = [view.placed(output.shape, params["broadcast_dimensions"])]
        case "reshape":
            order = params["dimensions"]
            views = [_reshaped(_transposed(view, order) if order else view, output.shape)]
        case "squeeze":
            views = [_squeezed(view, params["dimensions"])]
        case "slice" if set(params["strides"] or [1]) == {1}:
            bounds = zip(params["start_indices"], params["limit_indices"], strict=True)
            views = [_cut(view, dict(enumerate(bounds)))]
        case "split":
            edges = itertools.pairwise(itertools.accumulate(params["sizes"], initial=0))
            views = [_cut(view, {params["axis"]: bounds}) for bounds in edges]
        case "unstack":
            cuts = (_cut(view, {params["axis"]: (i, i + 1)}) for i in range(len(op.outputs)))
            views = [cut and _squeezed(cut, [params["axis"]]) for cut in cuts]
        case "tile":
            pairs = zip(params["reps"], view.axes, strict=True)
            tiled = ((Piece(None, n), *axis) if n > 1 else axis for n, axis in pairs)
            views = [view.replace(axes=tuple(tiled))]
        case "stack":
            kept = [axis for axis in range(len(output.shape)) if axis != params["axis"]]
            views = [view.placed(output.shape, kept).replace(is_traceable=False)]
        case _:
            return None
    return [(var, new) for var, new in zip(op.outputs, views, strict=True) if new] or None


def _transposed(view: View, order: Iterable[int]) -> View:
    return view.replace(axes=tuple(view.axes[axis] for axis in order))


def _squeezed(view: View, gone: Sequence[int]) -> View:
    return _transposed(view, (axis for axis in range(len(view.axes)) if axis not in gone))


def _reshaped(view: View, shape: Sequence[int]) -> View | None:
    left, axes = collections.deque(view.pieces()), []
    for wanted in shape:
        axis = [left.popleft()] if wanted == 1 and left and left[0].size == 1 else []
        while wanted > 1:
            piece = left.popleft()
            if wanted % piece.size:
                if piece.size % wanted:
                    return None
                left.appendleft(
                    piece._replace(size=piece.size // wanted, share=1, is_outer=False, fill=1)
                )
                piece = piece._replace(size=wanted)
            axis.append(piece)
            wanted //= piece.size
        axes.append(tuple(axis))
    return view.replace(axes=tuple(axes))


def _cut(view: View, bounds: Mapping[int, tuple[int, int]]) -> View | None:
    axes, spans, picked = list(view.axes), dict(view.spans), dict(view.picked)
    for index, (start, stop) in bounds.items():
        if stop - start == size_of(axes[index]):
            continue
        if start == stop:
            return None
        piece, *rest = (piece for piece in axes[index] if piece.size > 1)
        step = size_of(rest)
        if start % step or stop % step or piece.share != 1:
            return None
        first, last = start // step, stop // step
        if piece.axis is not None:
            if not piece.is_outer:
                return None
            low, high = spans.get(piece.axis, WHOLE)
            width = (high - low) / piece.size
            spans[piece.axis] = low + first * width, low + last * width
            is_all_of_axis = [p.axis for p in real(view.pieces())].count(piece.axis) == 1
            if last - first == 1 and is_all_of_axis:
                picked[piece.axis], piece = None, Piece(None, 1)
        axes[index] = (piece._replace(size=last - first), *rest)
    return view.replace(axes=tuple(axes), spans=spans, picked=picked)


def joined(stop: Stop) -> View:
    """The view after a concatenation with other arrays."""
    op, _, view = stop
    index = op.params["dimension"]
    total, axes = op.outputs[0].shape[index], list(view.axes)
    piece, *rest = [p for p in axes[index] if p.size > 1] or axes[index][:1] or [Piece(None, 1)]
    if total % size_of(rest):
        piece, rest = piece._replace(size=size_of(axes[index])), []
    size = total // size_of(rest)
    axes[index] = (piece._replace(size=size, share=piece.share * Fraction(piece.size, size)), *rest)
    return view.replace(axes=tuple(axes))


def stretched(stop: Stop) -> View | None:
    """The view after padding or a Fourier transform, which make an axis no fuller."""
    op, _, view = stop
    axes, shape = list(view.axes), op.outputs[0].shape
    spectral = range(len(shape) - len(op.params.get("fft_lengths", ())), len(shape))
    for index, size in enumerate(shape):
        if size != size_of(axes[index]) or index in spectral:
            if len(axes[index]) != 1 or not size:
                return None
            (piece,) = axes[index]
            fill, is_spectral = piece.fill * Fraction(piece.size, size), index in spectral
            axes[index] = (piece._replace(size=size, fill=fill, is_spectral=is_spectral),)
    return view.replace(axes=tuple(axes), is_traceable=False)


def as_output(stop: Stop) -> View:
    """The view, broadcast as an elementwise operation does."""
    return stop.view.placed(stop.op.outputs[0].shape, range(len(stop.view.axes)))


def others(stop: Stop) -> list[Var]:
    """The operation's other inputs."""
    return [var for index, var in enumerate(stop.op.inputs) if index != stop.position]
