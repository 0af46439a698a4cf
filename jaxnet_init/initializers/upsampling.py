"""Kernels that start as a plain way to enlarge an image."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxnet_init.base import checks
from jaxnet_init.base.types import Shape
from jaxnet_init.base.values import leaf, static
from jaxnet_init.initializers.protocol import (
    Compiled,
    Initializer,
    as_initializer,
    require_floats,
)
from jaxnet_init.initializers.target import Target
from jaxnet_init.initializers.variance import lecun_normal

_LAYOUTS = ("transposed", "pixel_shuffle", "depth_to_space")


def _as_scale(value: object, name: str) -> int | Shape:
    is_several = isinstance(value, tuple | list)
    return (checks.one_or_several(checks.size) if is_several else checks.size)(value, name)


class icnr(Initializer):
    """Start an upsampling layer as a convolution and then nearest-neighbour upsampling.

    All the outputs that one input position becomes are equal, so there is no checkerboard (Aitken
    et al., 2017). Start the bias at zero, or a pixel shuffle turns it into one.

    Attributes:
        scale: how many times the layer enlarges, as one number or one for each dimension. A
            transposed convolution in a spec or an adopted model supplies its own strides.
        layout: how the layer enlarges. `"transposed"` is a transposed convolution, which a spec or
            an adopted model need not state. With `"pixel_shuffle"` the outputs are later read as
            (channels, *scale), as in PyTorch. With `"depth_to_space"` they are read as
            (*scale, channels), as in TensorFlow.
        init: draws the smaller kernel that is then repeated, with that kernel's own fans.

    >>> up = jx.ConvTranspose(1, 1, (2,), strides=2, kernel_init=jx.initializers.icnr())
    >>> y = jx.apply(up, jx.init(up, jax.random.key(0)), jnp.array([[1.0], [2.0]]))
    >>> (y / y[0, 0]).ravel().tolist()
    [1.0, 1.0, 2.0, 2.0]
    """

    scale: int | Shape | None = static(default=None, check=_as_scale)
    layout: str | None = static(default=None, check=checks.one_of(_LAYOUTS))
    init: Initializer = leaf(default=lecun_normal(), check=as_initializer, kw_only=True)

    def check(self) -> None:
        if self.layout is not None and self.layout != "transposed" and self.scale is None:
            raise ValueError(
                f"scale is None; say how much the shuffle enlarges, as in icnr(2, {self.layout!r})"
            )

    def draw(self, key: jax.Array, target: Target) -> jax.Array:
        if self.layout is None and target.upsampling is None:
            raise ValueError(
                f"icnr cannot tell how the kernel of shape {target.shape} upsamples; say so, as in "
                "icnr(2, 'pixel_shuffle'), icnr(2, 'depth_to_space') or icnr(2, 'transposed')"
            )
        repeat = self._along_window if self.layout in (None, "transposed") else self._along_outputs
        return target.from_kernel(repeat(key, target))

    def _along_window(self, key: jax.Array, target: Target) -> jax.Array:
        window, _, _, outputs = target.kernel()
        strides, firsts = _strides_and_first_taps(self.scale, target)
        if any(size < stride for size, stride in zip(window, strides, strict=True)):
            raise ValueError(
                f"the window {window} leaves gaps between strides of {strides}; "
                "make it at least as large as those"
            )
        # A run of taps that is cut short would reach only some of a position's outputs.
        axes = list(zip(window, strides, firsts, strict=True))
        starts = [min(first % stride, size - stride) for size, stride, first in axes]
        runs = [(size - at) // stride for (size, stride, _), at in zip(axes, starts, strict=True)]
        kernel = self._smaller(key, target, tuple(runs), outputs)
        for axis, stride in enumerate(strides):
            kernel = jnp.repeat(kernel, stride, axis)
        sizes = zip(starts, window, kernel.shape, strict=False)
        margins = [(at, size - at - filled) for at, size, filled in sizes]
        return jnp.pad(kernel, [*margins, (0, 0), (0, 0)])

    def _along_outputs(self, key: jax.Array, target: Target) -> jax.Array:
        window, _, _, outputs = target.kernel()
        assert self.scale is not None
        copies = math.prod(_each_dimension(self.scale, window))
        is_tiled = self.layout == "depth_to_space"
        if is_tiled and target.groups > 1:
            raise ValueError(
                f"with {target.groups} groups, depth_to_space fills one channel from different "
                "inputs; use one group, or read the outputs as 'pixel_shuffle' does"
            )
        # A model that slices its outputs to shuffle them seems to have blocks, but has one layer.
        outputs *= target.blocks
        if outputs % copies:
            raise ValueError(
                f"scale is {self.scale}, which needs a multiple of {copies} outputs in each group, "
                f"but shape {target.shape} has {outputs}; check the scale"
            )
        kernel = self._smaller(key, target._unchecked(blocks=1), window, outputs // copies)
        return jnp.tile(kernel, copies) if is_tiled else jnp.repeat(kernel, copies, -1)

    def _smaller(self, key: jax.Array, target: Target, window: Shape, outputs: int) -> jax.Array:
        _, inputs, parts, _ = target.kernel()
        taps = math.prod(window)
        smaller = Target(
            (*window, inputs, parts * outputs),
            dtype=target.dtype,
            groups=parts,
            fan_in=taps * inputs,
            fan_out=taps * outputs,
        )
        return self.init.fill(key, smaller)


class bilinear(Compiled):
    """Start a transposed convolution as linear interpolation of each channel.

    Away from the edges it gives what `jax.image.resize` does, if the window is twice an even stride
    or one less than twice an odd one, or larger. A window of 4 with a stride of 2 has the taps
    0.25, 0.75, 0.75 and 0.25 on each axis.

    Attributes:
        scale: the strides, as one number or one for each dimension. A transposed convolution in a
            spec or an adopted model supplies its own.

    >>> jx.initializers.bilinear(2)(jax.random.key(0), (4, 1, 1)).ravel().tolist()
    [0.25, 0.75, 0.75, 0.25]
    """

    scale: int | Shape | None = static(default=None, check=_as_scale)

    def draw(self, key: jax.Array, target: Target) -> jax.Array:
        require_floats(target)
        window, inputs, parts, outputs = target.kernel()
        strides, firsts = _strides_and_first_taps(self.scale, target)
        if inputs not in (1, outputs * target.blocks):
            raise ValueError(
                f"bilinear enlarges each channel by itself, but shape {target.shape} maps {inputs} "
                f"channels to {outputs * target.blocks}; make them equal, or use icnr()"
            )
        if any(size < 2 * stride - 1 for size, stride in zip(window, strides, strict=True)):
            raise ValueError(
                f"the window {window} is too small to interpolate over strides of {strides}; "
                f"make it {tuple(2 * stride - stride % 2 for stride in strides)}"
            )
        triangles = map(_triangle, window, strides, firsts, strict=True)
        taps = functools.reduce(np.multiply.outer, triangles)
        channels = np.tile(np.eye(inputs), parts * outputs // inputs)
        return target.from_kernel(jnp.asarray(np.multiply.outer(taps, channels), target.dtype))


def _triangle(size: int, stride: int, first: int) -> np.ndarray:
    """Around the taps from `first` on, or if it would not fit there, around the window's middle."""
    centre = first + (stride - 1) / 2
    if not stride - 1 <= centre <= size - stride:
        centre = (size - 1) / 2
    return np.maximum(1 - abs(np.arange(size) - centre) / stride, 0)


def _strides_and_first_taps(scale: int | Shape | None, target: Target) -> tuple[Shape, Shape]:
    """On each axis, the `stride` taps from the first on take an input to the outputs over it."""
    window = target.kernel().window
    if not window:
        raise ValueError(f"shape {target.shape} has no window; select a transposed convolution")
    stated = None if scale is None else _each_dimension(scale, window)
    if target.upsampling is not None:
        strides = tuple(stride for stride, _ in target.upsampling)
        if stated not in (None, strides):
            raise ValueError(f"scale is {scale}, but the strides are {strides}; leave it out")
        return strides, tuple(padding - stride + 1 for stride, padding in target.upsampling)
    if stated is None:
        raise ValueError(
            f"the kernel of shape {target.shape} is not known to be that of a transposed "
            "convolution with strides and no dilation; if it is, pass them, as in scale=2"
        )
    # As with "SAME" padding.
    return stated, tuple((size - s + 1) // 2 for size, s in zip(window, stated, strict=True))


def _each_dimension(scale: int | Shape, window: Shape) -> Shape:
    if isinstance(scale, int) and window:
        return (scale,) * len(window)
    if isinstance(scale, int) or len(window) not in (0, len(scale)):
        raise ValueError(
            f"scale is {scale}, and the window is {window}; "
            "pass a number for each dimension of the image, as in (2, 2)"
        )
    return scale
