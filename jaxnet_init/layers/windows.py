"""The geometry of a window that slides over an input, for convolutions and pools."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxnet_init.base import checks
from jaxnet_init.core import marks, masks
from jaxnet_init.core.context import Context

type Sizes = tuple[int, ...]
type Pads = tuple[tuple[int, int], ...]
type Padding = str | int | Pads


def as_sizes(value: object, name: str) -> Sizes:
    """One size for each of 1 to 3 dimensions."""
    sizes = tuple(checks.size(size, f"an item of {name}") for size in checks.integers(value, name))
    if not 1 <= len(sizes) <= 3:
        raise ValueError(f"{name} is {sizes}; pass one size for each of 1 to 3 dimensions")
    return sizes


def as_steps(value: object, name: str) -> int | Sizes:
    """One size for all dimensions, or one for each."""
    return as_sizes(value, name) if isinstance(value, tuple | list) else checks.size(value, name)


def as_padding(value: object, name: str) -> Padding:
    """A name, one amount for every side, or for each dimension an amount or (before, after)."""
    if isinstance(value, str):
        return str(checks.one_of(("SAME", "VALID", "CAUSAL"))(value.upper(), name))
    if not isinstance(value, tuple | list):
        return int(checks.count(value, name))
    sides = [checks.shape(item, f"an item of {name}") for item in value]
    if any(len(side) not in (1, 2) for side in sides):
        raise ValueError(f"{name} is {checks.brief(value)}; pass (before, after) for each axis")
    return tuple((side[0], side[-1]) for side in sides)


def each_dimension(value: object, rank: int, name: str) -> Any:
    """`value` as a tuple with an item for each of `rank` dimensions."""
    if isinstance(value, tuple) and len(value) != rank:
        raise ValueError(
            f"{name} is {value}, but the window is {rank}-dimensional; "
            "give both as tuples of one length, such as (3, 3) for images"
        )
    return value if isinstance(value, tuple) else (value,) * rank


class Axis(NamedTuple):
    """The window along one axis. `span` includes the gaps of a dilation."""

    span: int
    stride: int
    padding: str | tuple[int, int]
    transposed: bool

    @property
    def is_stepwise(self) -> bool:
        """Whether each step gives one step, and reads no other."""
        return self.span == 1 and self.is_causal

    @property
    def is_causal(self) -> bool:
        """Whether each step gives one step, and reads no later one."""
        return self.stride == 1 and self.pads(1) == (self.span - 1, 0)

    def pads(self, length: Any) -> tuple[Any, Any]:
        """What goes before and after this many steps, as in Flax. `length` may be an array."""
        span, stride = self.span, self.stride
        match self.padding, self.transposed:
            case (before, after), _:
                return before, after
            case "CAUSAL", _:
                return span - 1, 0
            case "VALID", False:
                return 0, 0
            case "VALID", True:
                return span - 1, max(span, stride) - 1
            case "SAME", True:
                before = span - 1 if stride >= span else (span + stride - 1) // 2
                return before, span + stride - 2 - before
        total = span - 1 - (length - 1) % stride
        total = jnp.maximum(total, 0) if isinstance(total, jax.Array) else max(total, 0)
        return total // 2, total - total // 2

    def outputs(self, length: Any) -> Any:
        """How many steps come out for this many that go in."""
        room = sum(self.pads(length)) - self.span
        if self.transposed:
            return (length - 1) * self.stride + room + 2
        return (length + room) // self.stride + 1


def window_axes(
    spans: Sizes, strides: int | Sizes, padding: Padding, transposed: bool = False
) -> tuple[Axis, ...]:
    """Check that the settings agree on the number of dimensions, and pair them up."""
    rank = len(spans)
    if padding == "CAUSAL" and (transposed or rank > 1):
        raise ValueError(
            "padding is 'CAUSAL', which suits only a plain 1-dimensional window; "
            "pass (before, after) for each axis"
        )
    paddings = [(padding, padding)] * rank if isinstance(padding, int) else None
    return tuple(
        Axis(*settings, transposed)
        for settings in zip(
            spans,
            each_dimension(strides, rank, "strides"),
            paddings or each_dimension(padding, rank, "padding"),
            strict=True,
        )
    )


def slide(
    operation: Callable[[jax.Array, Pads], jax.Array],
    axes: tuple[Axis, ...],
    x: jax.Array,
    ctx: Context,
    fill: float = 0,
) -> jax.Array:
    """Run `operation(batch, pads)`, which pads with `fill`, as if masked steps were not there."""
    rank = len(axes)
    if x.ndim == rank + 1 and ctx.mask is None:
        return slide(operation, axes, x[None], ctx)[0]
    if x.ndim != rank + 2:
        raise ValueError(
            f"the input has shape {x.shape}, but a {rank}-dimensional window needs (batch, "
            f"{'size, ' * rank}features); give the window a size for each dimension, such as "
            "(3, 3) for images, or wrap the layer in jx.TimeDistributed"
        )
    lengths = x.shape[1:-1]
    if min(map(Axis.outputs, axes, lengths, strict=True)) < 1:
        raise ValueError(
            f"the input has shape {x.shape}, too small for a window that spans "
            f"{tuple(axis.span for axis in axes)}; pass a larger input, or padding='SAME'"
        )
    pads = tuple(map(Axis.pads, axes, lengths, strict=True))
    masks.check_fit(ctx.mask, x)
    if ctx.mask is None or not masks.has_steps(ctx.mask):
        return operation(x, pads)
    if ctx.mask.ndim > 2:
        raise ValueError(
            f"the mask has shape {ctx.mask.shape}, but a window can skip steps on one axis only; "
            "wrap the layer in jx.TimeDistributed"
        )
    y, mask = _slide_over_real_steps(operation, axes[0], pads, x, ctx.mask, fill)
    ctx.pass_mask(mask)
    return y


def _slide_over_real_steps(
    operation: Callable[[jax.Array, Pads], jax.Array],
    time: Axis,
    pads: Pads,
    x: jax.Array,
    mask: jax.Array,
    fill: float,
) -> tuple[jax.Array, jax.Array]:
    """Close the gaps and pad each example for its own length. Returns the output and its mask."""
    lengths = mask.sum(axis=1, dtype=jnp.int32, keepdims=True)
    steps = jnp.arange(x.shape[1], dtype=jnp.int32)[None]
    if not time.transposed:
        steps = jnp.arange(x.shape[1] + sum(pads[0]), dtype=jnp.int32)[None] - time.pads(lengths)[0]
        pads = ((0, 0), *pads[1:])
    packed = masks.take_steps(masks.pack(x, mask), jnp.maximum(steps, 0))
    outputs = jnp.arange(time.outputs(x.shape[1]), dtype=jnp.int32)[None]
    real = (outputs < time.outputs(lengths)) & (lengths > 0)
    marks.mark(marks.Mask(), real)
    y = operation(masks.blank(packed, (steps >= 0) & (steps < lengths), fill), pads)
    if time.stride == 1 and y.shape[1] == x.shape[1]:
        return masks.unpack(y, mask), mask
    return masks.blank(y, real), real
