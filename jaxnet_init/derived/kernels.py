"""What the wrappers of kernels share: choosing them, and seeing each as a matrix."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from jaxnet_init.base.errors import located
from jaxnet_init.base.runtime import working_dtype
from jaxnet_init.base.types import PyTree, Shape
from jaxnet_init.core.derived import Derived
from jaxnet_init.core.node import ParamInLayer, Table
from jaxnet_init.core.outline import walk
from jaxnet_init.core.param import Param, Service
from jaxnet_init.core.selectors import SelectableTable
from jaxnet_init.initializers import zeros
from jaxnet_init.wrappers.selective import Selective


class Matrix(NamedTuple):
    """A kernel as (*stack, inputs, outputs). The inputs include a convolution's window.

    Attributes:
        stack, inputs, outputs: the kernel's axes of each kind.
        parts: how many layers lie side by side in the outputs, as gates or as groups.
    """

    shape: Shape
    stack: Shape
    inputs: Shape
    outputs: Shape
    parts: int

    @classmethod
    def of(cls, param: Param) -> Self:
        own = [axis for axis in range(len(param.shape)) if axis not in param.stack_axes]
        window, inputs, outputs = ([own[a] for a in axes] for axes in param._axis_order())
        kinds = param.stack_axes, tuple(sorted(window + inputs)), tuple(sorted(outputs))
        return cls(param.shape, *kinds, param.groups * param.blocks)

    def sizes(self, axes: Shape) -> Shape:
        return tuple(self.shape[axis] for axis in axes)

    @property
    def rows(self) -> int:
        return math.prod(self.sizes(self.inputs))

    @property
    def columns(self) -> int:
        return math.prod(self.sizes(self.outputs))

    def flat(self, kernel: jax.Array) -> jax.Array:
        """In float32 or wider."""
        ordered = kernel.transpose(*self.stack, *self.inputs, *self.outputs)
        return self.stacked(ordered, self.rows, self.columns)

    def stacked(self, array: jax.Array, *shape: int) -> jax.Array:
        """An array with the stack's axes first, with this shape after them, and in float32."""
        return array.reshape(*self.sizes(self.stack), *shape).astype(working_dtype(array.dtype))

    def like(self, kernel: jax.Array, flat: jax.Array) -> jax.Array:
        """Undo `flat`."""
        order = (*self.stack, *self.inputs, *self.outputs)
        moved = jnp.moveaxis(flat.reshape(self.sizes(order)), range(len(order)), order)
        return moved.astype(kernel.dtype)

    def lengths(self, kernel: jax.Array) -> jax.Array:
        """That of each unit's weights, as (*stack, *outputs)."""
        lengths = jnp.linalg.norm(self.flat(kernel), axis=-2)
        return lengths.reshape(self.sizes((*self.stack, *self.outputs)))


class OnKernels(Selective):
    """Derives each kernel that `where` matches, from itself and from parameters beside it."""

    def check(self) -> None:
        walk(self)

    def edit(self, table: SelectableTable) -> Table:
        chosen, edited = {site.path: site for site in self._kernels(table)}, {}
        for path, param in table.items():
            edited[path] = self._changed(param)
            if path not in chosen:
                continue
            with located(path or "Param"):
                added = self._beside(param, matrix := Matrix.of(param))
                if taken := [name for name in added if f"{path}_{name}" in table]:
                    raise ValueError(f"it has a {taken[0]} already; merge first, or narrow where=")
            inputs = (path, *(f"{path}_{name}" for name in added))
            edited[path] = edited[path].derive(self._derivation(matrix, inputs))
            bare = param.resolved()._unchecked(
                init=None, default_init=None, lr=None, constraints=()
            )
            for name, each in added.items():
                service = Service(name, bare._unchecked(derived=()), chosen[path].layer)
                edited[f"{path}_{name}"] = each._unchecked(_service=service)
        return edited

    def _changed(self, param: Param) -> Param:
        return param

    def _is_default(self, site: ParamInLayer) -> bool:
        """Whether a kernel is chosen if there is no `where`."""
        return True

    def _beside(self, kernel: Param, matrix: Matrix) -> dict[str, Param]:
        """The parameters to add, by the ends of their names."""
        raise NotImplementedError

    def _derivation(self, matrix: Matrix, inputs: tuple[str, ...]) -> Derived:
        raise NotImplementedError

    def _kernels(self, table: SelectableTable) -> list[ParamInLayer]:
        matched = table.select(self.where)
        sites = [s for s in table.sites() if s.path in matched and s.param.role == "weight"]
        sites = [site for site in sites if site.param.is_stored and site.param._service is None]
        if self.where is None:  # a matrix that no layer multiplies by is no kernel
            sites = [s for s in sites if _has_axes(s.param) or (s.param.is_adopted and s.layer)]
        if unknown := [site.path for site in sites if not _has_axes(site.param)]:
            raise ValueError(
                f"the model does not show which axes of {unknown[0]!r} are inputs and outputs; "
                "leave it out with where="
            )
        if not (sites := sites if self.where else list(filter(self._is_default, sites))):
            raise ValueError(
                "it finds no kernel to change; name some with where=, as in '*/kernel'"
            )
        return sites


def served(table: Table, inner: Table, name: str) -> Iterator[tuple[str, Matrix]]:
    """The kernels that a wrapper gave a parameter of this name. `inner` is the table before it."""
    for path, param in inner.items():
        if f"{path}_{name}" in table and f"{path}_{name}" not in inner:
            yield path, Matrix.of(param)


def vector(matrix: Matrix, axes: Shape, **settings: PyTree) -> Param:
    """One number for each of a kernel's inputs or outputs. A wrapper gives it its first values."""
    return Param(matrix.sizes((*matrix.stack, *axes)), zeros, stacked=len(matrix.stack), **settings)


def by_slice[Result](
    function: Callable[[jax.Array], Result], kernel: jax.Array, matrix: Matrix
) -> Result:
    """`function` of a kernel that may lie in further stacks, outside the wrapper."""
    for _ in range(kernel.ndim - len(matrix.shape)):
        function = jax.vmap(function)
    return function(kernel)


def fresh(values: Mapping[str, jax.Array], loaded: set[str]) -> dict[str, jax.Array]:
    """Those that no source gave."""
    return {path: array for path, array in values.items() if path not in loaded}


def _has_axes(param: Param) -> bool:
    return param.usage.has_axes and param._has_both_sides()
