"""Find every parameter's tensors in a source, and all that is wrong, before any value is read."""

import collections
import difflib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxnet_init.base import checks
from jaxnet_init.base.errors import listing
from jaxnet_init.base.host import all_finite
from jaxnet_init.base.types import Array, Shape
from jaxnet_init.core.node import ParamInLayer
from jaxnet_init.initializers.given import Piece
from jaxnet_init.weights.adapt import Change, Resize
from jaxnet_init.weights.names import Prefixes, dotted
from jaxnet_init.weights.recipe import Recipe
from jaxnet_init.weights.sources import Tensor, canonical, covered_by
from jaxnet_init.weights.steps import forward

type Layout = Callable[[ParamInLayer, Prefixes], Iterable[Recipe]]

_MOST_HINTS = 20  # each compares with every name in the source


class Match(NamedTuple):
    """A recipe for each index of a stack. Tensors hold the stacked axes that an index leaves out.

    Attributes:
        shape: that of one slice.
        change: what `adapt` does to each tensor.
    """

    stack: Shape
    shape: Shape
    recipes: dict[Shape, Recipe]
    change: Change | None = None

    def needs(self) -> Iterator[tuple[str, Shape]]:
        """Each tensor's name and shape."""
        for index, recipe in self.recipes.items():
            for name, shape in recipe.needs.items():
                yield name, (*self.stack[len(index) :], *shape)


class Catalogue:
    """A source's tensors, which of them are spoken for, and the problems found so far."""

    def __init__(self, tensors: Iterable[Tensor], problems: list[str], root: str) -> None:
        """`root` is the prefix that `rename` gives the whole spec."""
        self.tensors: dict[str, Tensor] = {}
        self.used: dict[str, Shape] = {}
        self.problems, self.root = problems, root.strip(".")
        self._ignored: set[str] = set()
        self._prefixes_named: set[tuple[str, ...]] = set()
        for tensor in tensors:
            if (first := self.tensors.setdefault(canonical(tensor.name), tensor)) is not tensor:
                problems.append(f"{first.name!r} and {tensor.name!r} are the same name; drop one")

    def find(self, site: ParamInLayer, names: Prefixes, layout: Layout) -> Match:
        """The recipes whose tensors are there; where none is, the nearest."""

        def best(index: Shape | None) -> Recipe:
            return max(layout(site, names.at(index)), key=self._fit)

        param = site.param
        stack = tuple(param.shape[axis] for axis in param.stack_axes)
        whole = Match(stack, param.slice_shape, {(): best(None)})
        if not 0 < names.places <= len(stack):
            return whole
        sliced = whole._replace(recipes={at: best(at) for at in np.ndindex(stack[: names.places])})
        return whole if self.has(whole) and not self.has(sliced) else sliced

    def has(self, match: Match) -> bool:
        """Whether all of its tensors are there."""
        return all(name in self.tensors for name, _ in match.needs())

    def claim(self, site: ParamInLayer, match: Match) -> None:
        """Mark a match's tensors as used, and note what is wrong with them."""
        for name, shape in match.needs():
            if name in self.tensors:
                self.used[name] = _without_leading_ones(shape)
                if fault := _fault(self.tensors[name], None if match.change else shape):
                    self.problems.append(f"{site.path} {fault}")
        if doubt := next(filter(None, (each.doubt for each in match.recipes.values())), None):
            self.problems.append(f"{site.path} {doubt}")
        missing = [name for name, _ in match.needs() if name not in self.tensors]
        if missing and (hint := self._hint(missing[0])) is not None:
            self.problems.append(f"{site.path} needs {listing(missing)}, which is missing{hint}")

    def ignore(self, globs: Iterable[str]) -> None:
        """Let the tensors that these globs cover be left over."""
        self._ignored |= covered_by(globs, self.tensors, self.problems)

    def is_left_over(self, name: str) -> bool:
        """Whether the source has this tensor, and it is neither claimed nor ignored."""
        return name in self.tensors and name not in self.used and name not in self._ignored

    def shape_of(self, name: str) -> Shape:
        """A tensor's shape without leading axes of 1. A lazy mapping's item is read for it."""
        tensor = self.tensors[name]
        return _without_leading_ones(tensor.read().shape if tensor.shape is None else tensor.shape)

    def unused(self) -> list[str]:
        """The names that nothing claimed."""
        return [tensor.name for name, tensor in self.tensors.items() if name not in self.used]

    def pieces(self, match: Match) -> Iterator[Piece]:
        """Read and convert, one slice at a time."""
        for index, recipe in match.recipes.items():
            rest = match.stack[len(index) :]
            needs = recipe.needs.items()
            arrays = [self._read(name, (*rest, *shape), match.change) for name, shape in needs]
            for inner in np.ndindex(rest):
                slices = [array[*inner, ...] for array in arrays]
                yield index + inner, forward(recipe.steps, slices, match.shape)
            del arrays

    def twin_of(self, name: str) -> str | None:
        """The claimed tensor that an unclaimed one is tied to, as far as its values show."""
        array = np.asarray(self.tensors[name].read())
        is_varied = array.size and (array != array.flat[0]).any()
        for other in self.used:
            if self.tensors[other].shape == array.shape:
                values = np.asarray(self.tensors[other].read())
                if np.array_equal(array, values) and (is_varied or np.shares_memory(array, values)):
                    return other
        return None

    def _read(self, name: str, shape: Shape, change: Change | None) -> Array:
        array = (tensor := self.tensors[name]).read()
        if isinstance(change, Resize):
            extra = max(array.ndim - len(shape), 0)
            array = change(np.asarray(array), (1,) * extra + shape)
        elif change is not None:
            array = checks.numbers(change(np.array(array)), "what adapt returned")
        # A lazy mapping told nothing before, and a file may have changed since.
        if fault := _fault(tensor._replace(shape=array.shape, dtype=array.dtype), shape):
            raise ValueError(f"it {fault}")
        if not all_finite(array):
            raise ValueError(
                f"{tensor.name!r} in the source holds NaN or infinity; "
                "load an earlier checkpoint, or draw this parameter with skip="
            )
        return array if array.shape == shape else array.reshape(shape)

    def _fit(self, recipe: Recipe) -> tuple[float, bool]:
        """The share of its tensors that are there, and whether those have the right shapes."""
        present = [name for name in recipe.needs if name in self.tensors]
        fits = not any(_fault(self.tensors[name], recipe.needs[name]) for name in present)
        return len(present) / len(recipe.needs), fits

    def _hint(self, wanted: str) -> str | None:
        """Where a missing tensor may be, or None if an earlier problem has said just that."""
        prefixes = tuple(
            p for p in self._prefixes.get(wanted, ()) if f"{p}.{wanted}" not in self.used
        )
        if prefixes in self._prefixes_named:
            return None
        if prefixes:
            self._prefixes_named.add(prefixes)
            return _under(prefixes, self.root)
        if len(self.problems) >= _MOST_HINTS:
            return ""
        free = [name for name in self.tensors if name not in self.used]
        near = difflib.get_close_matches(wanted, free, n=1)
        return f"; the nearest is {self.tensors[near[0]].name!r}" if near else ""

    @functools.cached_property
    def _prefixes(self) -> dict[str, list[str]]:
        """By each ending of a name, all that comes before it."""
        prefixes = collections.defaultdict(list)
        for name in self.tensors:
            for at in (at for at, letter in enumerate(name) if letter == "."):
                prefixes[name[at + 1 :]].append(name[:at])
        return prefixes


def _under(prefixes: tuple[str, ...], root: str) -> str:
    repair = f"rename={{'': {dotted(prefixes[0], root)!r}}}"
    if len(prefixes) > 1:
        return (
            f"; the source has it under each of the keys {listing(prefixes)}, as a training "
            f"checkpoint may, so choose one, as in {repair}"
        )
    return (
        "; like a training checkpoint or a wrapped model, the source keeps its weights under the "
        f"prefix {prefixes[0] + '.'!r}, so pass {repair}"
    )


def _without_leading_ones(shape: Shape) -> Shape:
    return tuple(itertools.dropwhile(lambda size: size == 1, shape))


def _fault(tensor: Tensor, shape: Shape | None) -> str | None:
    if tensor.shape is None or tensor.dtype is None:
        return None
    # A table or a token is often stored with leading axes of 1, ready to broadcast over a batch.
    if shape is not None and tensor.shape != (1,) * (len(tensor.shape) - len(shape)) + shape:
        repair = "check the layout" if tensor.shape == shape[::-1] else "fix the spec, or skip it"
        return f"needs {tensor.name!r} as {shape}, but it is {tensor.shape}; {repair}"
    dtype = tensor.dtype
    if not checks.is_numeric(dtype):
        return f"needs numbers, but {tensor.name!r} holds {dtype}, or a pickle; save it as floats"
    is_quantised = dtype.itemsize == 1 and not jnp.issubdtype(dtype, jnp.bool_)
    return f"gets {tensor.name!r} in {dtype}; dequantise it first" if is_quantised else None
