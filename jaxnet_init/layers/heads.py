"""The forward pass of attention, around the mixing: projections, positions and the cache."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxnet_init.base.checks import Scalar
from jaxnet_init.base.runtime import working_dtype
from jaxnet_init.base.types import PyTree
from jaxnet_init.core import masks
from jaxnet_init.core.masks import Mask
from jaxnet_init.core.spec import Cache
from jaxnet_init.layers import history, mixing
from jaxnet_init.layers.affine import add_bias, affine, affine_of_piece
from jaxnet_init.layers.features import promoted
from jaxnet_init.layers.normalization import rms_norm
from jaxnet_init.noise.plain import dropout


class Settings(NamedTuple):
    """What is static in the pass. `is_piece` says that the call has a cache."""

    reach: mixing.Reach
    rope_theta: float | None
    norm_epsilon: float
    fused: bool
    is_piece: bool


@functools.partial(jax.jit, static_argnames="settings")
def run_heads(
    params: PyTree,
    x: jax.Array,
    mask: Mask,
    context: tuple[jax.Array, Mask] | None,
    cache: Cache,
    key: jax.Array | None,
    rate: Scalar,
    settings: Settings,
) -> tuple[jax.Array, Cache]:
    def project(name: str, x: jax.Array) -> jax.Array:
        kernel = params[name]["kernel"]
        if name == "out":
            x, kernel = jax.lax.collapse(x, 2), jax.lax.collapse(kernel, 0, 2)
        y = (affine_of_piece if settings.is_piece else affine)(x, kernel, params[name].get("bias"))
        norm = params.get(f"{name}_norm")
        return y if norm is None else rms_norm(norm, y, settings.norm_epsilon)

    source, real = context or (None, masks.over_steps(mask))
    source = None if source is None else masks.blank(source, real)
    params, x, source = promoted(params, masks.blank(x, mask), source)
    source = x if source is None else source
    q, k, v = project("query", x), project("key", source), project("value", source)
    places, steps = history.places(source, real, cache.get("steps"))
    if settings.rope_theta is not None:
        q, k = (_rotated(heads, places, settings.rope_theta) for heads in (q, k))
    noise = None if key is None else functools.partial(dropout, key, rate=rate)
    if cache:
        is_inside = places < jnp.reshape(room(cache, settings.reach.window), (-1, 1))
        k, v = (masks.blank(heads, is_inside) for heads in (k, v))  # or NaN would reach the others
        mixed, kept = _with_earlier(q, k, v, real, places, cache, settings.reach, noise)
        mixed, cache = masks.blank(mixed, is_inside, np.nan), kept | {"steps": steps}
    elif context and settings.is_piece and noise is None and _has_few_queries(q, params):
        mixed = _unprojected(q, source, real, params)
    else:
        mixed = mixing.attend(q, k, v, real, settings.reach, noise, may_fuse=settings.fused)
    if context and real is not None:
        mixed = masks.blank(mixed, real.any(1))
    return masks.blank(project("out", mixed), mask), cache


def _with_earlier(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    real: Mask,
    places: jax.Array,
    cache: Cache,
    reach: mixing.Reach,
    noise: mixing.Noise,
) -> tuple[jax.Array, Cache]:
    """Attend to the cached steps too. Returns the mixed values, and the keys and values to keep."""
    if reach.window is None:
        k = history.written(cache["keys"], k, places, real)
        v = history.written(cache["values"], v, places, real)
        sees = jnp.arange(k.shape[2], dtype=jnp.int32)[None, None] <= places[..., None]
        mixed = mixing.mix(q, k.astype(q.dtype), v.astype(q.dtype), sees, noise)
        return mixed, {"keys": k, "values": v}
    k, keys = history.after_recent(cache["keys"], k, real)
    v, values = history.after_recent(cache["values"], v, real)
    is_filled = (
        jnp.arange(k.shape[1], dtype=jnp.int32)[None] >= keys.shape[1] - cache["steps"][:, None]
    )
    mixed = mixing.in_window(masks.pack(q, real), k, v, is_filled, reach, noise)
    return masks.unpack(mixed, real), {"keys": keys, "values": values}


def _has_few_queries(q: jax.Array, params: PyTree) -> bool:
    _, shared, size = params["key"]["kernel"].shape
    return "key_norm" not in params and 2 * q.shape[1] * q.shape[2] <= shared * size


def _unprojected(q: jax.Array, source: jax.Array, real: Mask, params: PyTree) -> jax.Array:
    """Attend to a context without making its keys and values again for every piece.

    The key kernel is applied to the queries, and the value kernel to the mixture. The key bias adds
    the same to all of a query's logits, so it drops out.
    """
    (width, shared, size), source = params["key"]["kernel"].shape, source[:, None]
    groups = q.reshape(*q.shape[:2], shared, -1, size) * (width / size) ** 0.5
    wide = jnp.einsum("bqhgd,fhd->bqhgf", groups, params["key"]["kernel"])
    sees = None if real is None else real[:, None]
    mixed = mixing.mix(jax.lax.collapse(wide, 2, 4), source, source, sees, None).reshape(wide.shape)
    mixed = jnp.einsum("bqhgf,fhd->bqghd", mixed, params["value"]["kernel"])
    return add_bias(mixed, params["value"].get("bias")).swapaxes(2, 3).reshape(q.shape)


def room(cache: Cache, window: int | None) -> jax.typing.ArrayLike:
    """How many steps the cache can take. With a window it holds only the latest of them."""
    if window is None:
        return cache["keys"].shape[-2]
    held = cache["keys"].shape[-3]
    return cache["length"] if held >= window - 1 else jnp.minimum(cache["length"], held)


def _rotated(heads: jax.Array, places: jax.Array, theta: float) -> jax.Array:
    """Rotary positions (Su et al., 2021). Angles need float32, whatever the dtype of the heads."""
    half, wide = heads.shape[-1] // 2, working_dtype(heads.dtype)
    rates = (theta ** (-np.arange(half) / half)).astype(wide)
    angles = places.astype(wide)[:, :, None, None] * rates[None, None, None]
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    a, b = jnp.split(heads.astype(wide), 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(heads.dtype)
