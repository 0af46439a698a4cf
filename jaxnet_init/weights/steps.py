"""The steps from a source's tensors to one slice of a parameter. They run both ways.

As text, they read like NumPy: `"read(192,64).cut(0,64,128).transpose(1,0)"`. Each step applies to
all the tensors that are left, and the result is reshaped to the slice.
"""

import contextlib
import functools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxnet_init.base.host import copy_into, numpy_for
from jaxnet_init.base.runtime import working_dtype
from jaxnet_init.base.types import Array, Shape

# Each step, and how many numbers it takes if that is fixed.
_COUNTS = {
    **dict.fromkeys(("read", "reshape", "transpose", "flip")),
    **{"cut": 3, "join": 1, "add": 1, "plus": 1, "same": 0, "zeros": 1},
}
_STEP = re.compile(r"(\w+)\(((?:-?\d{1,12}(?:,-?\d{1,12})*)?)\)")


class Step(NamedTuple):
    """One of the steps that the manual lists, with its numbers."""

    name: str
    numbers: Shape = ()


type Steps = tuple[Step, ...]


@functools.lru_cache(maxsize=4096)  # a port asks for the same few again and again
def step(name: str, *numbers: int) -> Steps:
    """One step, ready to be added to others."""
    return (Step(name, tuple(map(int, numbers))),)


def parse(text: str) -> Steps:
    """Undo `spell`."""
    steps: Steps = ()
    for part in "".join(text.split()).split("."):
        if not (found := _STEP.fullmatch(part)) or found[1] not in _COUNTS:
            raise ValueError(
                f"{part!r} is no step; write one of {', '.join(_COUNTS)}, as in same()"
            )
        steps += step(found[1], *map(int, filter(None, found[2].split(","))))
        if _COUNTS[found[1]] not in (None, len(steps[-1].numbers)):
            raise ValueError(f"{part!r} has the wrong count of numbers; give {_COUNTS[found[1]]}")
        if found[1] not in ("reshape", "plus") and "-" in part:
            raise ValueError(f"{part!r} has a negative number; count from 0")
    return steps


def spell(steps: Steps) -> str:
    """The steps as text."""
    return ".".join(f"{name}({','.join(map(str, numbers))})" for name, numbers in steps) or "same()"


def forward(steps: Steps, tensors: Sequence[Array], shape: Shape) -> Array:
    """The slice. It is a view of a tensor where it can be."""
    arrays = list(tensors)
    with _explained(steps, tensors, shape):
        for each in steps:
            arrays = _take(each, arrays)
        if len(arrays) == 1:
            return arrays[0].reshape(shape)
    raise ValueError(f"{spell(steps)} leaves {len(arrays)} tensors; end with join or add")


def backward(steps: Steps, values: np.ndarray, tensors: Sequence[np.ndarray]) -> None:
    """Write a slice into the tensors, so that `forward` would give it."""
    with _explained(steps, tensors, values.shape):
        is_written = _write(steps, values, tensors)
    if not is_written:
        raise ValueError(f"{spell(steps)} cannot be undone; put each cut before the other steps")


def _write(steps: Steps, values: np.ndarray, tensors: Sequence[np.ndarray]) -> bool:
    last_cut = max((at for at, each in enumerate(steps) if each.name == "cut"), default=-1)
    targets: list[Array] = list(tensors)
    for each in steps[: last_cut + 1]:
        targets = _take(each, targets)
    if not all(map(np.may_share_memory, targets, tensors, strict=False)) and values.size:
        return False
    rest, shapes = steps[last_cut + 1 :], [[target.shape for target in targets]]
    for each in rest:
        blanks: list[Array] = [np.broadcast_to(np.int8(0), shape) for shape in shapes[-1]]
        shapes.append([array.shape for array in _take(each, blanks)])
    arrays = [values.reshape(shapes.pop()[0])]
    for each in reversed(rest):
        arrays = _undo(each, arrays, shapes.pop())
    for target, array in zip(targets, arrays, strict=True):
        copy_into(np.asarray(target)[: len(array)] if array.ndim else np.asarray(target), array)
    return True


@contextlib.contextmanager
def _explained(steps: Steps, tensors: Sequence[Array], shape: Shape) -> Iterator[None]:
    """Steps may be the user's, and NumPy's errors would not name them."""
    try:
        yield
    except (ValueError, TypeError, IndexError, OverflowError, MemoryError) as error:
        shapes = " and ".join(str(tensor.shape) for tensor in tensors)
        raise ValueError(
            f"{spell(steps)} does not lead from {shapes} to {shape} ({error}); mend the layout"
        ) from error


def without_idle(steps: Steps, shapes: Sequence[Shape]) -> Steps:
    """Without the steps that change nothing for tensors of these shapes."""
    arrays: list[Array] = [np.broadcast_to(np.int8(0), shape) for shape in shapes]
    kept: list[Step] = []
    for each in steps:
        before, arrays = arrays, _take(each, arrays) if each.name != "plus" else arrays
        is_same = [array.shape for array in arrays] == [array.shape for array in before]
        is_sorted = each.name == "transpose" and list(each.numbers) == sorted(each.numbers)
        if not (is_sorted or (is_same and each.name in ("reshape", "cut", "join"))):
            kept = kept[:-1] if kept and kept[-1].name == each.name == "reshape" else kept
            kept.append(each)
    return tuple(kept[:-1] if kept and kept[-1].name == "reshape" else kept)


def _take(each: Step, arrays: list[Array]) -> list[Array]:
    numbers, xp = each.numbers, numpy_for(*arrays)
    match each.name:
        case "reshape":
            return [array.reshape(numbers) for array in arrays]
        case "transpose":
            return [array.transpose(numbers) for array in arrays]
        case "flip":
            return [xp.flip(array, numbers) for array in arrays]
        case "cut":
            axis, span = numbers[0], slice(*numbers[1:])
            return [array.swapaxes(0, axis)[span].swapaxes(0, axis) for array in arrays]
        case "join":
            return [xp.concatenate(arrays, numbers[0])]
        case "add":
            first, second = (array.astype(working_dtype(array.dtype)) for array in arrays)
            count = numbers[0]
            return [xp.concatenate([(first + second)[:count], first[count:]])]
        case "plus":
            return [array.astype(working_dtype(array.dtype)) + numbers[0] for array in arrays]
        case "zeros":
            return [xp.zeros(numbers, arrays[0].dtype)]
    return arrays


def _undo(each: Step, arrays: list[np.ndarray], shapes: Sequence[Shape]) -> list[np.ndarray]:
    """`shapes` are those that the step took."""
    numbers = each.numbers
    match each.name:
        case "reshape":
            return [array.reshape(shape) for array, shape in zip(arrays, shapes, strict=True)]
        case "transpose":
            return [array.transpose(np.argsort(numbers).tolist()) for array in arrays]
        case "flip":
            return [np.flip(array, numbers) for array in arrays]
        case "join":
            return np.split(arrays[0], np.cumsum([s[numbers[0]] for s in shapes])[:-1], numbers[0])
        case "add":
            return [arrays[0], np.zeros(numbers[0], arrays[0].dtype)]
        case "plus":
            return [array - array.dtype.type(numbers[0]) for array in arrays]
    return arrays
