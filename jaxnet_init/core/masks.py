"""Masks: bools over the leading axes of an array, true where its values are real.

A call starts with one over (batch, time). Where time is folded into the batch or reduced away, what
is left is a mask over the batch alone.
"""

from collections.abc import Hashable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxnet_init.base import checks
from jaxnet_init.base.types import PyTree

type Mask = jax.Array | None


def as_mask(value: ArrayLike, x: PyTree) -> jax.Array:
    """Check the mask that comes with the input `x`."""
    mask = jnp.asarray(value)
    if not is_over_steps(mask, x):
        shapes = [jnp.shape(array) for array in jax.tree.leaves(x)]
        raise ValueError(
            f"mask has shape {mask.shape} and the input {', '.join(map(str, shapes))}; "
            "pass a mask of (batch, time), the input's first two axes"
        )
    if mask.dtype != bool and not _is_binary(value):
        raise ValueError(
            f"mask is {checks.brief(value)} with values other than 0 and 1; "
            "pass bools, true on real steps"
        )
    return mask.astype(bool)


def spoiled(x: PyTree, mask: ArrayLike | None) -> PyTree:
    """`x`, with NaN for its floats if `as_mask` would refuse the mask's values but for a trace.

    A mask that is meant to be added to logits would otherwise pass for its opposite.
    """
    if not isinstance(mask, jax.core.Tracer) or mask.dtype == bool:
        return x
    factor = jnp.where(((mask == 0) | (mask == 1)).all(), 1, jnp.nan)

    def scaled(leaf: PyTree) -> PyTree:
        is_float = isinstance(leaf, jax.Array) and checks.is_float(leaf.dtype)
        return leaf * factor.astype(leaf.dtype) if is_float else leaf

    return jax.tree.map(scaled, x)


def is_over_steps(mask: PyTree, x: PyTree) -> bool:
    """Whether it is an array over the first two axes of an array of the input."""
    shape = getattr(mask, "shape", ())
    return len(shape) == 2 and any(getattr(a, "shape", ())[:2] == shape for a in jax.tree.leaves(x))


def real_steps(mask: jax.typing.ArrayLike) -> jax.Array:
    """Another model's mask as bools. One with values below 0 is added to logits, so 0 is real."""
    mask = jnp.asarray(mask)
    return mask if mask.dtype == bool else (mask != 0) ^ (mask < 0).any()


def _is_binary(mask: jax.typing.ArrayLike) -> bool:
    """A traced mask cannot be inspected. Of one that spans processes, each reads its own shares."""
    if isinstance(mask, jax.core.Tracer):
        return True
    shares = [s.data for s in mask.addressable_shards] if isinstance(mask, jax.Array) else [mask]
    return all(np.isin(np.asarray(share), (0, 1)).all() for share in shares)


def fits(mask: Mask, x: jax.Array) -> bool:
    """Whether there is no mask, or it covers leading axes of `x` with features left over."""
    return mask is None or x.shape[:-1][: mask.ndim] == mask.shape


def check_fit(mask: Mask, x: jax.Array) -> None:
    """Refuse a mask that does not fit `x`."""
    if mask is not None and not fits(mask, x):
        raise ValueError(
            f"the mask has shape {mask.shape}, which does not fit the input's {x.shape}; "
            "give the input a features axis, and have a layer of your own that changes the time "
            "axis call ctx.pass_mask or ctx.end_time"
        )


def with_time(x: PyTree, name: str) -> tuple[PyTree, tuple[int, ...]]:
    """`x` with JAX's arrays, and the (batch, time) that they share.

    Each has to be (batch, time, ...) with features, or (batch, time) of token ids.
    """
    x, steps = jax.tree.map(checks.as_array, x), None
    for keys, array in jax.tree.leaves_with_path(x):
        found = f"{name}{jax.tree_util.keystr(keys)} is {checks.brief(array)}"
        if array.ndim < (2 if jnp.issubdtype(array.dtype, jnp.integer) else 3):
            raise ValueError(
                f"{found}, which has no time axis; "
                "it must be (batch, time, features), or (batch, time) of token ids"
            )
        if (steps := steps or array.shape[:2]) != array.shape[:2]:
            raise ValueError(f"{found}, beside an array of {steps} steps; give all the same steps")
    if steps is None:
        raise ValueError(f"{name} is {checks.brief(x)}; pass (batch, time, features)")
    return x, steps


def form_of(x: PyTree, axes: slice = slice(None)) -> Hashable:
    """A pytree's structure, and the sizes of these axes in each of its arrays."""
    leaves, structure = jax.tree.flatten(x)
    return structure, *(jnp.shape(leaf)[axes] for leaf in leaves)


def covers(mask: jax.Array, x: jax.Array) -> bool:
    """Whether the mask's axes are the leading ones of `x`."""
    return jnp.shape(x)[: mask.ndim] == mask.shape


def has_steps(mask: Mask) -> bool:
    """Whether the mask tells one step of an example from another."""
    return mask is not None and mask.ndim > 1


def over_steps(mask: Mask) -> Mask:
    """The mask if it has steps, and else None."""
    return mask if has_steps(mask) else None


def spread(mask: jax.Array, x: PyTree) -> jax.Array:
    """The mask with axes added, so that it broadcasts against `x`."""
    return jnp.expand_dims(mask, range(mask.ndim, x.ndim))


def both(mask: jax.Array, other: Mask) -> jax.Array:
    """What is real in both masks, which may cover different numbers of axes."""
    if other is None:
        return mask
    coarse, fine = sorted((mask, other), key=jnp.ndim)
    return spread(coarse, fine) & fine


def blank(x: jax.Array, mask: Mask, fill: float = 0) -> jax.Array:
    """`x` with `fill` wherever it is masked. What was there reaches no gradient either."""
    if mask is None:
        return x
    # On x86, XLA aborts the process at some selections in bfloat16 that feed a transpose.
    wide = jnp.asarray(x, jnp.float32) if x.dtype == jnp.bfloat16 else x
    return jnp.where(spread(mask, x), wide, jnp.asarray(fill, wide.dtype)).astype(x.dtype)


def blank_all(x: PyTree, mask: Mask) -> PyTree:
    """`blank` for each array of a pytree that the mask covers."""
    if mask is None:
        return x
    return jax.tree.map(lambda array: blank(array, mask) if covers(mask, array) else array, x)


def defuse(x: PyTree, mask: Mask) -> PyTree:
    """An input whose padding cannot bring a NaN into the first layer's gradient.

    One of several arrays may have the mask's shape by chance, so there finite values stay.
    """
    if mask is None or isinstance(x, jax.Array):
        return blank(x, mask)

    def finite(array: jax.Array) -> jax.Array:
        if not (covers(mask, array) and jnp.issubdtype(array.dtype, jnp.inexact)):
            return array
        return blank(array, spread(mask, array) | jnp.isfinite(array))

    return jax.tree.map(finite, x)


def mean(x: jax.Array, axes: tuple[int, ...], mask: Mask) -> jax.Array:
    """The mean of the real values, or 0 if there are none. The axes are kept."""
    if mask is None:
        return x.mean(axes, keepdims=True)
    count = jnp.broadcast_to(spread(mask, x), x.shape).sum(axes, x.dtype, keepdims=True)
    return blank(x, mask).sum(axes, keepdims=True) / jnp.maximum(count, 1)


def take_steps(x: jax.Array, steps: jax.Array) -> jax.Array:
    """For each example, the steps of `x` that its row of `steps` lists."""
    return jnp.take_along_axis(x, spread(steps, x), axis=1, mode="clip")


def places(mask: jax.Array) -> jax.Array:
    """Each real step's index among the real steps of its example."""
    return jnp.maximum(jnp.cumsum(mask, axis=1) - 1, 0)


def pack(x: jax.Array, mask: Mask) -> jax.Array:
    """Move each example's real steps to the front, in order."""
    return x if mask is None else take_steps(x, jnp.argsort(~mask, axis=1, stable=True))


def unpack(x: jax.Array, mask: Mask) -> jax.Array:
    """Undo `pack`, and zero the masked steps."""
    return x if mask is None else blank(take_steps(x, places(mask)), mask)
