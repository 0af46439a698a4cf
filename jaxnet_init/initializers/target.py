"""What an initializer is told about the array it fills."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxnet_init.base import checks
from jaxnet_init.base.types import Shape
from jaxnet_init.base.values import Value, static

_MOST_BITS = 56  # past this, a count of bytes could overflow


class Kernel(NamedTuple):
    """A slice seen as (*window, inputs, parts × outputs); a part is one group of one block."""

    window: Shape
    inputs: int
    parts: int
    outputs: int


class Target(Value):
    """An array's shape and dtype, and what its axes mean. Every `Param` is one.

    Attributes:
        shape: the whole shape, stacked axes included.
        dtype: the array's dtype, or None to leave it to the caller.
        fan_in: the inputs of one unit. None derives it from the shape and the fields below.
        fan_out: the units that one input reaches, likewise.
        in_axes: the input axes of one slice.
        out_axes: its output axes. Axes that are neither form the window.
        groups: the outputs form this many groups, each with inputs of its own.
        blocks: the outputs are this many layers side by side, such as an LSTM's four gates.
        stacked: this many leading axes index independent slices.
        upsampling: for a transposed convolution, the stride on each axis of the window, and the
            padding before the upsampled input, if the kernel is applied without a flip.
    """

    shape: Shape = static(check=checks.shape)
    dtype: Any = static(default=None, check=checks.dtype, kw_only=True)
    fan_in: float | None = static(default=None, check=checks.non_negative, kw_only=True)
    fan_out: float | None = static(default=None, check=checks.non_negative, kw_only=True)
    in_axes: Shape = static(default=(-2,), check=checks.integers, kw_only=True)
    out_axes: Shape = static(default=(-1,), check=checks.integers, kw_only=True)
    groups: int = static(default=1, check=checks.size, kw_only=True)
    blocks: int = static(default=1, check=checks.size, kw_only=True)
    stacked: int = static(default=0, check=checks.count, kw_only=True)
    upsampling: tuple[Shape, ...] | None = static(
        default=None, check=checks.one_or_several(checks.integers), kw_only=True
    )

    def check(self) -> None:
        if max((self.size, *self.shape)) > 2**_MOST_BITS:
            raise ValueError(
                f"shape {checks.brief(self.shape)} has more than 2^{_MOST_BITS} elements; "
                "check the sizes"
            )
        if self.stacked > len(self.shape):
            raise ValueError(f"stacked is {self.stacked}; shape {self.shape} has fewer axes")
        if (self.in_axes, self.out_axes) != ((-2,), (-1,)):
            self._axis_order()
        if any(len(axis) != 2 or axis[0] < 1 for axis in self.upsampling or ()):
            raise ValueError(
                f"upsampling is {self.upsampling}; pass (stride, padding) for each window axis"
            )
        if (parts := self.groups * self.blocks) > 1:
            axes = checks.axes_of(self.slice_shape, self.out_axes, "out_axes")
            if (outputs := _size(self.slice_shape, axes)) % parts:
                raise ValueError(
                    f"groups × blocks is {parts}; "
                    f"make it divide the {outputs} outputs of {self.shape}"
                )

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def slice_shape(self) -> Shape:
        """The shape of one slice of the stack."""
        return self.shape[self.stacked :]

    def kernel(self) -> Kernel:
        """The sizes of one slice, by meaning."""
        shape = self.slice_shape
        window, inputs, outputs = self._axis_order()
        parts = self.groups * self.blocks
        sizes = tuple(shape[axis] for axis in window)
        return Kernel(sizes, _size(shape, inputs), parts, _size(shape, outputs) // parts)

    def from_kernel(self, values: jax.Array) -> jax.Array:
        """Lay out one slice from values in the order of `kernel()`."""
        order = sum(self._axis_order(), ())
        ordered = values.reshape([self.slice_shape[axis] for axis in order])
        return jnp.moveaxis(ordered, range(len(order)), order)

    def fans(self) -> tuple[float | None, float | None]:
        """Fan-in and fan-out: as stated, else from the axes, else None."""
        if None not in (self.fan_in, self.fan_out) or not self._has_both_sides():
            return self.fan_in, self.fan_out
        window, inputs, _, outputs = self.kernel()
        return (
            float(math.prod(window) * inputs) if self.fan_in is None else self.fan_in,
            float(math.prod(window) * outputs) if self.fan_out is None else self.fan_out,
        )

    def _lacks(self, mode: str) -> str:
        """The message for a fan that is not known."""
        return (
            f"shape {self.slice_shape} does not give a {mode} to scale by; "
            "state fan_in= and fan_out= on the Param, or in_axis= on the initializer"
        )

    def _bare(self) -> Target:
        """Only the fields of a Target, all of which are static."""
        return Target._from_fields(vars(self))

    def _has_both_sides(self) -> bool:
        return len(self.slice_shape) >= len(self.in_axes) + len(self.out_axes)

    def _axis_order(self) -> tuple[Shape, Shape, Shape]:
        shape = self.slice_shape
        if not self._has_both_sides():
            raise ValueError(
                f"shape {shape} lacks an input or an output axis; "
                "use a kernel's shape, or an initializer that needs neither, such as normal()"
            )
        inputs = checks.axes_of(shape, self.in_axes, "in_axes")
        outputs = checks.axes_of(shape, self.out_axes, "out_axes")
        window = tuple(axis for axis in range(len(shape)) if axis not in inputs + outputs)
        if len(window + inputs + outputs) != len(shape):
            raise ValueError(
                f"in_axes {self.in_axes} and out_axes {self.out_axes} share an axis of {shape}; "
                "name each axis once"
            )
        return window, inputs, outputs


def _size(shape: Shape, axes: Shape) -> int:
    return math.prod(shape[axis] for axis in axes)
