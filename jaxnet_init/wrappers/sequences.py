"""Wrappers that work on the time axis of (batch, time, ...)."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxnet_init.base import checks
from jaxnet_init.base.checks import Scalar
from jaxnet_init.base.values import leaf
from jaxnet_init.core import masks
from jaxnet_init.core.context import Context
from jaxnet_init.core.spec import Wrapper


class TimeDistributed(Wrapper):
    """Run a layer on every step, by folding time into the batch. Masked steps give zeros.

    >>> frames = jnp.ones((2, 5, 8, 8, 3))
    >>> jx.apply(jx.TimeDistributed(jx.GlobalAvgPool()), {}, frames).shape
    (2, 5, 3)
    """

    def forward(self, params: Any, x: Any, ctx: Context) -> jax.Array:
        x = masks.with_time(x, "the input")
        steps = x.shape[:2]

        def fold(array: jax.Array) -> jax.Array:
            return array.reshape(math.prod(steps), *array.shape[2:])

        def unfold(array: jax.Array) -> jax.Array:
            return array.reshape(*steps, *array.shape[1:])

        rows = None if ctx.mask is None else fold(masks.both(jnp.ones(steps, bool), ctx.mask))
        output = unfold(super().forward(params, fold(x), ctx.replace(mask=rows)))
        inner = ctx.output_mask
        ctx.pass_mask(ctx.mask if inner is None or inner is rows else unfold(inner))
        ctx.effects.ended_time = False  # whichever axis the layer ended, it was not this one
        return masks.blank(output, ctx.output_mask)


class LastTimeStep(Wrapper):
    """Keep only each example's last real step of a layer's output, or zeros if it has none.

    >>> x, mask = jnp.arange(6.0).reshape(2, 3, 1), jnp.array([[1, 1, 0], [0, 1, 1]], bool)
    >>> jx.apply(jx.LastTimeStep(jx.Sequential()), {}, x, mask=mask).tolist()
    [[1.0], [5.0]]
    """

    def forward(self, params: Any, x: Any, ctx: Context) -> jax.Array:
        output = masks.with_time(super().forward(params, x, ctx), "the layer's output")
        if not output.shape[1]:
            raise ValueError(f"the layer's output has shape {output.shape}; pass at least one step")
        mask = ctx.output_mask
        ctx.end_time()
        if mask is None or not masks.has_steps(mask):
            return masks.blank(output[:, -1], mask)
        masks.check_fit(mask, output)
        real = mask.any(tuple(range(2, mask.ndim)))
        last = real.shape[1] - 1 - real[:, ::-1].argmax(axis=1, keepdims=True)
        ctx.pass_mask(masks.take_steps(mask, last)[:, 0])
        return masks.blank(masks.take_steps(output, last)[:, 0], ctx.output_mask)


def _as_marker(value: Any, name: str) -> Scalar:
    number = checks.real(value, name)
    # One NaN object for all, so that equal specs compare equal.
    return math.nan if isinstance(number, float) and math.isnan(number) else number


class MaskZero(Wrapper):
    """Mask the steps whose features all equal `value`, which may be NaN, or whose token id does.

    Those steps give zeros. The mask holds for this layer and for all that follow it.

    >>> x = jnp.array([[[0.0], [3.0], [5.0], [0.0]]])
    >>> jx.apply(jx.MaskZero(jx.GlobalAvgPool()), {}, x).tolist()
    [[4.0]]
    """

    value: Scalar = leaf(default=0.0, check=_as_marker)

    def forward(self, params: Any, x: Any, ctx: Context) -> Any:
        x = masks.with_time(x, "the input")
        # The marker was rounded like the data when it was written into it.
        dtype = x.dtype if jnp.issubdtype(x.dtype, jnp.inexact) else jnp.dtype(jnp.float32)
        data, value = x.astype(dtype), jnp.asarray(self.value, dtype)
        is_marker = (data == value) | (jnp.isnan(data) & jnp.isnan(value))
        mask = masks.both(~is_marker.all(tuple(range(2, x.ndim))), ctx.mask)
        output = super().forward(params, masks.blank(x, mask), ctx.replace(mask=mask))
        masks.check_fit(ctx.output_mask, output)
        return masks.blank(output, ctx.output_mask)
