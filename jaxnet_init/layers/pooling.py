"""Layers that shrink or remove the axes between the batch and the features."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxnet_init.base import checks
from jaxnet_init.base.runtime import working_dtype
from jaxnet_init.base.types import PyTree
from jaxnet_init.base.values import static
from jaxnet_init.core import masks
from jaxnet_init.core.context import Context
from jaxnet_init.core.spec import Cache, Layer, looks_ahead
from jaxnet_init.layers import windows
from jaxnet_init.layers.windows import Axis, Padding, Pads, Sizes


class _Pool(Layer):
    """What the pools with a window share.

    Attributes:
        window: its size along each of 1 to 3 dimensions.
        strides: one step for all dimensions, or one for each. It defaults to the window.
        padding: as for `Conv`.
    """

    window: Sizes = static(check=windows.as_sizes)
    strides: int | Sizes | None = static(default=None, check=windows.as_steps, kw_only=True)
    padding: Padding = static(default="VALID", check=windows.as_padding, kw_only=True)

    def check(self) -> None:
        if any(max(axis.pads(1)) >= axis.span for axis in self.axes()):
            raise ValueError(
                f"padding is {self.padding}, so a window of {self.window} could hold nothing else; "
                "pad by less than the window"
            )

    def axes(self) -> tuple[Axis, ...]:
        """The window along each dimension."""
        return windows.window_axes(self.window, self.strides or self.window, self.padding)

    def init_cache(self, batch: int, length: int, dtype: np.dtype) -> Cache:
        if not self.axes()[0].is_stepwise:
            raise looks_ahead("it pools several steps into one; pool what the pieces give")
        return {}

    def _pool(self, x: PyTree, ctx: Context, *, is_mean: bool) -> jax.Array:
        axes, fill = self.axes(), 0.0 if is_mean else -math.inf
        pool = functools.partial(_pooled, axes=axes, is_mean=is_mean)
        return windows.slide(pool, axes, checks.floats(x, "the input"), ctx, fill)


@functools.partial(jax.jit, static_argnames=("pads", "axes", "is_mean"))
def _pooled(x: jax.Array, pads: Pads, axes: tuple[Axis, ...], is_mean: bool) -> jax.Array:
    window, strides = (1, *(a.span for a in axes), 1), (1, *(a.stride for a in axes), 1)
    layout = window, strides, ((0, 0), *pads, (0, 0))
    if not is_mean:
        return lax.reduce_window(x, -math.inf, lax.max, *layout)
    sums = lax.reduce_window(x.astype(working_dtype(x.dtype)), 0.0, lax.add, *layout)
    return (sums / math.prod(window)).astype(x.dtype)


class MaxPool(_Pool):
    """The largest value in each window. `strides` defaults to the window; `padding` is `Conv`'s.

    >>> jx.apply(jx.MaxPool((2,)), {}, jnp.arange(4.0).reshape(1, 4, 1)).ravel().tolist()
    [1.0, 3.0]
    """

    def forward(self, params: PyTree, x: PyTree, ctx: Context) -> jax.Array:
        return self._pool(x, ctx, is_mean=False)


class AvgPool(_Pool):
    """The mean of each window, with the arguments of `MaxPool`. Its padding counts as zeros."""

    def forward(self, params: PyTree, x: PyTree, ctx: Context) -> jax.Array:
        return self._pool(x, ctx, is_mean=True)


class GlobalAvgPool(Layer):
    """The mean over all axes between the batch and the features, and over real steps only."""

    def init_cache(self, batch: int, length: int, dtype: np.dtype) -> Cache:
        raise looks_ahead("it pools all steps into one; pool what the pieces give")

    def forward(self, params: PyTree, x: PyTree, ctx: Context) -> jax.Array:
        x = checks.floats(x, "the input")
        if x.ndim < 3:
            raise ValueError(
                f"the input has shape {x.shape}, with no axis to pool over; "
                "pass (batch, ..., features)"
            )
        masks.check_fit(ctx.mask, x)
        ctx.end_time()
        return _global_mean(x, ctx.mask)


@jax.jit
def _global_mean(x: jax.Array, mask: masks.Mask) -> jax.Array:
    axes = tuple(range(1, x.ndim - 1))
    return masks.mean(x.astype(working_dtype(x.dtype)), axes, mask).squeeze(axes).astype(x.dtype)


class Flatten(Layer):
    """Join all axes after the batch into one, features fastest. Masked steps give zeros.

    Attributes:
        channels_first: whether the features are slowest instead, as when PyTorch flattens an image.
            `Pretrained` asks you to state it where the order matters.
    """

    channels_first: bool | None = static(default=None, check=checks.flag, kw_only=True)

    def init_cache(self, batch: int, length: int, dtype: np.dtype) -> Cache:
        raise looks_ahead("it joins all steps into one; put it in jx.TimeDistributed")

    def forward(self, params: PyTree, x: PyTree, ctx: Context) -> jax.Array:
        x = checks.as_array(x)
        if x.ndim < 2:
            raise ValueError(f"the input has shape {x.shape}; pass (batch, ...)")
        ctx.end_time()
        x = masks.blank(x, ctx.mask)
        x = jnp.moveaxis(x, -1, 1) if self.channels_first else x
        return x.reshape(x.shape[0], math.prod(x.shape[1:]))
