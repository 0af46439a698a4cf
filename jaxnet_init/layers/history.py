"""What layers keep of earlier steps. Masked steps leave no trace, so each example has its count."""

import jax
import jax.numpy as jnp

from jaxnet_init.base.runtime import sharded_like_batch
from jaxnet_init.core import masks


def no_steps(batch: int) -> jax.Array:
    """The counts of an empty cache."""
    return jnp.zeros(batch, jnp.int32)


def places(x: jax.Array, mask: masks.Mask, before: jax.Array | None) -> tuple[jax.Array, jax.Array]:
    """Each real step's place in its sequence, after `before` others; and the counts after them."""
    if mask is None:
        own = jnp.arange(x.shape[1], dtype=jnp.int32)[None]
    else:
        own = masks.places(mask).astype(jnp.int32)
    count = _count(x, mask)
    return (own, count) if before is None else (before[:, None] + own, before + count)


def check_room(steps: jax.Array, room: jax.typing.ArrayLike, repair: str) -> None:
    """Refuse counts past the room that there is."""
    if (steps > room).any():
        raise ValueError(
            f"the sequence has reached {steps.max()} steps, but there is room for "
            f"{jnp.min(room)}; {repair}"
        )


@jax.jit
def after_recent(recent: jax.Array, x: jax.Array, mask: masks.Mask) -> tuple[jax.Array, jax.Array]:
    """The real steps of `x` after the `recent` ones; and as many of the latest as `recent` has."""
    x = masks.pack(masks.blank(x, mask), mask)
    joined = sharded_like_batch(
        lambda x, old: jnp.concatenate([old.astype(x.dtype), x], 1), x, recent
    )
    if mask is None:
        return joined, joined[:, x.shape[1] :]
    latest = _count(x, mask)[:, None] + jnp.arange(recent.shape[1], dtype=jnp.int32)[None]
    return joined, masks.take_steps(joined, latest)


def written(slots: jax.Array, new: jax.Array, places: jax.Array, mask: masks.Mask) -> jax.Array:
    """`slots` of (batch, heads, length, size), with the real steps of `new` at their places.

    `new` is (batch, time, heads, size). A step past the length is dropped.
    """

    def write(new: jax.Array, slots: jax.Array, places: jax.Array) -> jax.Array:
        examples = jnp.arange(len(slots), dtype=jnp.int32)[:, None]
        return slots.at[examples, :, places].set(new.astype(slots.dtype), mode="drop")

    places = places if mask is None else jnp.where(mask, places, slots.shape[2])
    return sharded_like_batch(write, new, slots, places)


def _count(x: jax.Array, mask: masks.Mask) -> jax.Array:
    return jnp.full(1, x.shape[1], jnp.int32) if mask is None else mask.sum(1, dtype=jnp.int32)
