"""Convolutions in 1 to 3 dimensions."""

import functools
import math
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxnet_init.base import checks
from jaxnet_init.base.runtime import quicker_on_cpu, sharded_like_batch
from jaxnet_init.base.types import PyTree
from jaxnet_init.base.values import static
from jaxnet_init.core import masks
from jaxnet_init.core.context import Context
from jaxnet_init.core.param import Param
from jaxnet_init.core.spec import Cache, looks_ahead
from jaxnet_init.layers import history, taps, windows
from jaxnet_init.layers.affine import Affine, add_bias
from jaxnet_init.layers.features import as_sequence, promoted, with_width
from jaxnet_init.layers.windows import Axis, Padding, Pads, Sizes


class _Convolution(Affine):
    """What plain and transposed convolutions share.

    Attributes:
        in_features, out_features: the channels of the input and of the output.
        kernel_size: the window's size along each of 1 to 3 dimensions.
        strides: one step for all dimensions, or one for each.
        padding: `"SAME"`, `"VALID"`, `"CAUSAL"` (1 dimension), one amount for every side, or for
            each dimension an amount or (before, after). With a stride, `"SAME"` pads unevenly:
            PyTorch's `padding=1` in a `Conv` is `padding=1` here.
        dilation: the distance between the window's taps, for all dimensions or for each.
        groups: how many groups the channels form. `in_features` makes it depthwise.
    """

    _transposed: ClassVar[bool]

    in_features: int = static(check=checks.size)
    out_features: int = static(check=checks.size)
    kernel_size: Sizes = static(check=windows.as_sizes)
    strides: int | Sizes = static(default=1, check=windows.as_steps, kw_only=True)
    padding: Padding = static(default="SAME", check=windows.as_padding, kw_only=True)
    dilation: int | Sizes = static(default=1, check=windows.as_steps, kw_only=True)
    groups: int = static(default=1, check=checks.size, kw_only=True)

    def check(self) -> None:
        if self.in_features % self.groups or self.out_features % self.groups:
            raise ValueError(
                f"groups is {self.groups}; make it divide both in_features ({self.in_features}) "
                f"and out_features ({self.out_features})"
            )
        self.axes()

    def parts(self) -> dict[str, Param]:
        inputs, outputs = self.in_features // self.groups, self.out_features // self.groups
        window = math.prod(self.kernel_size)
        # On the finer side of a stride, a position meets only a share of the taps.
        share = window / self.total_stride
        upsamples = self._transposed and self.total_stride > 1 and max(self._dilations()) == 1
        return self._kernel_and_bias(
            (*self.kernel_size, inputs, self.out_features),
            groups=self.groups,
            fan_in=inputs * (share if self._transposed else window),
            fan_out=outputs * (window if self._transposed else share),
            upsampling=[(a.stride, a.pads(1)[0]) for a in self.axes()] if upsamples else None,
        )

    def init_cache(self, batch: int, length: int, dtype: np.dtype) -> Cache:
        time, *others = self.axes()
        if time.is_stepwise:
            return {}
        if others or not time.is_causal:
            raise looks_ahead(
                "it reads later steps or changes their number; use a 1-dimensional window with "
                "padding='CAUSAL' and no stride, or put it in jx.TimeDistributed"
            )
        return {"inputs": jnp.zeros((batch, time.span - 1, self.in_features), dtype)}

    def forward(self, params: PyTree, x: PyTree, ctx: Context) -> jax.Array:
        axes = self.axes()

        def convolve(x: jax.Array, pads: Pads) -> jax.Array:
            kernel, bias = params["kernel"], params.get("bias")
            return _convolve(
                x, kernel, bias, axes, pads, self._dilations(), self.groups, ctx.in_loop
            )

        if not ctx.has_cache or axes[0].is_stepwise:
            return windows.slide(
                convolve, axes, with_width(x, self.in_features, "in_features"), ctx
            )
        x = as_sequence(x, self.in_features, "in_features", ctx.mask)
        joined, recent = history.after_recent(ctx.cached("inputs"), x, ctx.mask)
        ctx.keep("inputs", recent)
        return masks.unpack(convolve(joined, ((0, 0),)), ctx.mask)

    @property
    def total_stride(self) -> int:
        """The product of the strides of all dimensions."""
        return math.prod(windows.each_dimension(self.strides, len(self.kernel_size), "strides"))

    def _dilations(self) -> Sizes:
        return tuple(windows.each_dimension(self.dilation, len(self.kernel_size), "dilation"))

    def axes(self) -> tuple[Axis, ...]:
        """The window along each dimension."""
        gaps = zip(self.kernel_size, self._dilations(), strict=True)
        spans = tuple((size - 1) * dilation + 1 for size, dilation in gaps)
        return windows.window_axes(spans, self.strides, self.padding, self._transposed)


class Conv(_Convolution):
    """A convolution over (batch, *sizes, in_features), with as many sizes as `kernel_size` has.

    The kernel is (*kernel_size, in_features / groups, out_features). Fan-in is window × in /
    groups, and fan-out is window × out / groups / stride.

    >>> kernel = jx.describe(jx.Conv(256, 256, (3, 3), groups=256))["kernel"]
    >>> kernel.shape, kernel.fan_in, kernel.fan_out
    ((3, 3, 1, 256), 9.0, 9.0)
    """

    _transposed = False


class ConvTranspose(_Convolution):
    """A convolution that upsamples by `strides`, with the arguments and kernel layout of `Conv`.

    The stride divides the fan-in, not the fan-out. As in Flax, the kernel is not flipped and
    numbers in `padding` pad the upsampled input: PyTorch's p is `dilation × (size - 1) - p` here.

    >>> spec = jx.ConvTranspose(8, 4, (4, 4), strides=2)
    >>> jx.apply(spec, jx.init(spec, jax.random.key(0)), jnp.ones((1, 5, 5, 8))).shape
    (1, 10, 10, 4)
    """

    _transposed = True


@functools.partial(jax.jit, static_argnames=("axes", "pads", "dilations", "groups", "in_loop"))
def _convolve(
    x: jax.Array,
    kernel: jax.Array,
    bias: jax.Array | None,
    axes: tuple[Axis, ...],
    pads: Pads,
    dilations: Sizes,
    groups: int,
    in_loop: bool,
) -> jax.Array:
    sizes = "XYZ"[: len(axes)]

    def native(x: jax.Array, kernel: jax.Array, *, groups: int = groups) -> jax.Array:
        return lax.conv_general_dilated(
            x,
            kernel,
            window_strides=[1 if axis.transposed else axis.stride for axis in axes],
            padding=pads,
            lhs_dilation=[axis.stride if axis.transposed else 1 for axis in axes],
            rhs_dilation=dilations,
            dimension_numbers=(f"N{sizes}C", f"{sizes}IO", f"N{sizes}C"),
            feature_group_count=groups,
        )

    def group_by_group(*arrays: jax.Array) -> jax.Array:
        # XLA's own grouped gradient is slow on CPU.
        shares = [jnp.moveaxis(_split_last(array, groups), -2, 0) for array in arrays]
        y = lax.map(lambda pair: native(*pair, groups=1), shares)
        return lax.collapse(jnp.moveaxis(y, 0, -2), -2)

    def convolve(*arrays: jax.Array) -> jax.Array:
        window, lengths = kernel.shape[:-2], x.shape[1:-1]
        is_small = any(n < size for n, size in zip(lengths, window, strict=True))
        has_few_taps = math.prod(window) <= taps.MOST_TAPS
        if groups == 1 and not (has_few_taps and (in_loop or is_small)):
            return native(*arrays)
        by_taps = functools.partial(
            taps.convolve_by_taps, axes=axes, pads=pads, dilations=dilations
        )
        on_cpu = by_taps if has_few_taps else group_by_group
        return quicker_on_cpu(native, on_cpu, *arrays)

    return add_bias(sharded_like_batch(convolve, *promoted(x, kernel)), bias)


def _split_last(array: jax.Array, groups: int) -> jax.Array:
    return array.reshape(*array.shape[:-1], groups, array.shape[-1] // groups)
