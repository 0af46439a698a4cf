"""Wrappers that work on the time axis of (batch, time, ...)."""

import functools
import math
import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxnet_init.base import checks
from jaxnet_init.base.checks import Scalar
from jaxnet_init.base.types import PyTree
from jaxnet_init.base.values import leaf
from jaxnet_init.core import masks
from jaxnet_init.core.context import Context
from jaxnet_init.core.spec import Cache, Wrapper


class TimeDistributed(Wrapper):
    """Run a layer on every step, by folding time into the batch. Masked steps give zeros.

    A side input whose first axis is as long as the batch is repeated for each step of its example.

    >>> frames = jnp.ones((2, 5, 8, 8, 3))
    >>> jx.apply(jx.TimeDistributed(jx.GlobalAvgPool()), {}, frames).shape
    (2, 5, 3)
    """

    def forward(self, params: PyTree, x: PyTree, ctx: Context) -> PyTree:
        x, steps = masks.with_time(x, "the input")

        def fold(array: jax.Array) -> jax.Array:
            return array.reshape(math.prod(steps), *array.shape[2:])

        def unfold(array: jax.Array) -> jax.Array:
            if jnp.shape(array)[:1] != (math.prod(steps),):
                raise ValueError(
                    f"the layer gives {checks.brief(array)} for {math.prod(steps)} steps; "
                    "make each of its outputs keep the first axis"
                )
            return array.reshape(*steps, *array.shape[1:])

        def for_each_step(leaf: PyTree) -> PyTree:
            if not isinstance(leaf, checks.ARRAY_TYPES) or leaf.shape[:1] != steps[:1]:
                return leaf
            return fold(jnp.broadcast_to(jnp.asarray(leaf)[:, None], (*steps, *leaf.shape[1:])))

        rows = None if ctx.mask is None else fold(masks.both(jnp.ones(steps, bool), ctx.mask))
        inputs = ctx.inputs.mapped(functools.partial(jax.tree.map, for_each_step))
        folded = ctx.without_cache().replace(mask=rows, inputs=inputs)
        output = super().forward(params, jax.tree.map(fold, x), folded)
        inner = ctx.output_mask
        ctx.pass_mask(ctx.mask if inner is None or inner is rows else unfold(inner))
        ctx.effects.ended_time = False  # whichever axis the layer ended, it was not this one
        return masks.blank_all(jax.tree.map(unfold, output), ctx.output_mask)

    def _cache_around(self, inside: Callable[[np.dtype], Cache], dtype: np.dtype) -> Cache:
        return {}  # the layer sees one step at a time


class LastTimeStep(Wrapper):
    """Keep only each example's last real step of a layer's output, or zeros if it has none.

    >>> x, mask = jnp.arange(6.0).reshape(2, 3, 1), jnp.array([[1, 1, 0], [0, 1, 1]], bool)
    >>> jx.apply(jx.LastTimeStep(jx.Sequential()), {}, x, mask=mask).tolist()
    [[1.0], [5.0]]
    """

    def forward(self, params: PyTree, x: PyTree, ctx: Context) -> PyTree:
        output, steps = masks.with_time(super().forward(params, x, ctx), "the layer's output")
        if not steps[1]:
            shape = jax.tree.map(jnp.shape, output)
            raise ValueError(f"the layer's output has shape {shape}; pass at least one step")
        mask = ctx.output_mask
        ctx.end_time()
        if mask is None or not masks.has_steps(mask):
            return masks.blank_all(jax.tree.map(lambda array: array[:, -1], output), mask)
        _check_fit(mask, output)
        real = mask.any(tuple(range(2, mask.ndim)))
        last = real.shape[1] - 1 - real[:, ::-1].argmax(axis=1, keepdims=True)
        output, mask = jax.tree.map(lambda a: masks.take_steps(a, last)[:, 0], (output, mask))
        ctx.pass_mask(mask)
        return masks.blank_all(output, mask)


def _check_fit(mask: masks.Mask, output: PyTree) -> None:
    """Token ids need no axis of features."""
    for array in jax.tree.leaves(output):
        if mask is None or array.dtype.kind not in "iu" or not masks.covers(mask, array):
            masks.check_fit(mask, array)


def _as_marker(value: object, name: str) -> Scalar:
    number = checks.real(value, name)
    # One NaN object for all, so that equal specs compare equal.
    return math.nan if isinstance(number, float) and math.isnan(number) else number


class MaskZero(Wrapper):
    """Mask the steps whose features all equal `value`, which may be NaN, or whose token id does.

    Those steps give zeros. The mask holds for this layer and for all that follow it.

    Attributes:
        value: what marks a step as padding.

    >>> x = jnp.array([[[0.0], [3.0], [5.0], [0.0]]])
    >>> jx.apply(jx.MaskZero(jx.GlobalAvgPool()), {}, x).tolist()
    [[4.0]]
    """

    value: Scalar = leaf(default=0.0, check=_as_marker)

    def forward(self, params: PyTree, x: PyTree, ctx: Context) -> PyTree:
        x, _ = masks.with_time(x, "the input")
        is_padding = functools.reduce(operator.and_, map(self._is_marked, jax.tree.leaves(x)))
        mask = masks.both(~is_padding, ctx.mask)
        output = super().forward(params, masks.blank_all(x, mask), ctx.replace(mask=mask))
        _check_fit(ctx.output_mask, output)
        return masks.blank_all(output, ctx.output_mask)

    def _is_marked(self, x: jax.Array) -> jax.Array:
        # The marker was rounded like the data when it was written into it.
        dtype = x.dtype if jnp.issubdtype(x.dtype, jnp.inexact) else jnp.dtype(jnp.float32)
        data, value = x.astype(dtype), jnp.asarray(self.value, dtype)
        is_marker = (data == value) | (jnp.isnan(data) & jnp.isnan(value))
        return is_marker.all(tuple(range(2, x.ndim)))
