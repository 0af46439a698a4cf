"""Find every parameter's tensors in a source, and all that is wrong, before any value is read."""

import difflib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxnet_init.base.errors import listing
from jaxnet_init.core.outline import Site
from jaxnet_init.initializers.given import Piece
from jaxnet_init.initializers.target import Shape
from jaxnet_init.weights.names import Prefixes
from jaxnet_init.weights.recipe import Recipe
from jaxnet_init.weights.sources import Tensor, canonical

type Layout = Callable[[Site, Prefixes], Iterable[Recipe]]

_MOST_HINTS = 20  # each compares with every name in the source


class Match(NamedTuple):
    """A recipe for each slice of a stack, or under () one for tensors that hold them all."""

    stack: Shape
    recipes: dict[Shape, Recipe]

    def needs(self) -> Iterator[tuple[str, Shape]]:
        """Each tensor's name and shape."""
        for index, recipe in self.recipes.items():
            for name, shape in recipe.needs.items():
                yield name, (*self.stack[len(index) :], *shape)


class Catalogue:
    """A source's tensors, which of them are spoken for, and the problems found so far."""

    def __init__(self, tensors: Iterable[Tensor], problems: list[str]) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.used: set[str] = set()
        self.problems = problems
        for tensor in tensors:
            if (first := self.tensors.setdefault(canonical(tensor.name), tensor)) is not tensor:
                problems.append(f"{first.name!r} and {tensor.name!r} are the same name; drop one")

    def find(self, site: Site, names: Prefixes, layout: Layout) -> Match:
        """The recipes whose tensors are there; where none is, the nearest."""

        def best(index: Shape | None) -> Recipe:
            return max(layout(site, names.at(index)), key=self._share_present)

        stack = site.param.shape[: site.param.stacked]
        whole = Match(stack, {(): best(None)})
        if not stack or names.places != len(stack):
            return whole
        sliced = Match(stack, {index: best(index) for index in np.ndindex(stack)})
        return whole if self.has(whole) and not self.has(sliced) else sliced

    def has(self, match: Match) -> bool:
        """Whether all of its tensors are there."""
        return all(name in self.tensors for name, _ in match.needs())

    def claim(self, site: Site, match: Match) -> None:
        """Mark a match's tensors as used, and note what is wrong with them."""
        self.used.update(name for name, _ in match.needs())
        if missing := [name for name, _ in match.needs() if name not in self.tensors]:
            hint = self._hint(missing[0]) if len(self.problems) < _MOST_HINTS else ""
            self.problems.append(f"{site.path} needs {listing(missing)}, which is missing{hint}")
        for name, shape in match.needs():
            if name in self.tensors and (fault := _fault(self.tensors[name], shape)):
                self.problems.append(f"{site.path} {fault}")

    def unused(self) -> list[str]:
        """The names that nothing claimed."""
        return [tensor.name for name, tensor in self.tensors.items() if name not in self.used]

    def pieces(self, match: Match) -> Iterator[Piece]:
        """Read and convert, one slice at a time."""
        for index, recipe in match.recipes.items():
            rest = match.stack[len(index) :]
            arrays = [self._read(name, (*rest, *shape)) for name, shape in recipe.needs.items()]
            for inner in np.ndindex(rest):
                yield index + inner, recipe.convert(*(array[*inner, ...] for array in arrays))
            del arrays

    def _read(self, name: str, shape: Shape) -> Any:
        array = (tensor := self.tensors[name]).read()
        # A lazy mapping told nothing before, and a file may have changed since.
        if fault := _fault(tensor._replace(shape=array.shape, dtype=array.dtype), shape):
            raise ValueError(f"it {fault}")
        return array

    def _share_present(self, recipe: Recipe) -> float:
        return sum(name in self.tensors for name in recipe.needs) / len(recipe.needs)

    def _hint(self, wanted: str) -> str:
        if prefix := self._prefixes.get(wanted):
            return (
                f"; the source has it under the prefix {prefix + '.'!r}, "
                f"so pass rename={{'': {prefix!r}}}"
            )
        free = [name for name in self.tensors if name not in self.used]
        near = difflib.get_close_matches(wanted, free, n=1)
        return f"; the nearest is {self.tensors[near[0]].name!r}" if near else ""

    @functools.cached_property
    def _prefixes(self) -> dict[str, str]:
        """By each ending of a name, what comes before it."""
        cuts = ((name, at) for name in self.tensors for at in range(len(name)) if name[at] == ".")
        return {name[at + 1 :]: name[:at] for name, at in cuts}


def _fault(tensor: Tensor, shape: Shape) -> str | None:
    if tensor.shape is None:
        return None
    if tensor.shape != shape:
        repair = "check the layout" if tensor.shape == shape[::-1] else "fix the spec, or skip it"
        return f"needs {tensor.name!r} as {shape}, but it is {tensor.shape}; {repair}"
    dtype = tensor.dtype
    if isinstance(dtype, str):  # as safetensors names it
        is_quantised = dtype in ("I8", "U8") or dtype.startswith(("F8", "F6", "F4"))
    elif dtype.kind in "OSU" or dtype.type is np.void:
        return f"needs numbers, but {tensor.name!r} holds {dtype}, or a pickle; save it as floats"
    else:
        is_quantised = dtype.itemsize == 1 and not jnp.issubdtype(dtype, jnp.bool_)
    return f"gets {tensor.name!r} in {dtype}; dequantise it first" if is_quantised else None
