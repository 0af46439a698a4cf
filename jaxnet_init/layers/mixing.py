"""How attention weights its values: all pairs at once, band by band, or in cuDNN's fused kernel.

Queries, keys and values are (batch, time, heads, size). Several heads of queries may share a key's.
"""

import functools
import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxnet_init.base.runtime import quicker_on_cuda, working_dtype
from jaxnet_init.core import masks
from jaxnet_init.core.masks import Mask

# What is done to the weights, such as dropout.
type Noise = Callable[[jax.Array], jax.Array] | None

_LARGEST_FUSED_HEAD = 128


class Reach(NamedTuple):
    """What a step sees: no later step if `causal`, and none that is `window` or more away."""

    causal: bool
    window: int | None

    def sees(self, distance: jax.Array) -> Mask:
        """From how far each key lies before its query. None stands for all."""
        if self.window is None:
            return distance >= 0 if self.causal else None
        return (distance < self.window) & (distance > (-1 if self.causal else -self.window))


def attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    real: Mask,
    reach: Reach,
    noise: Noise,
    *,
    may_fuse: bool,
) -> jax.Array:
    """The mixed values for each query. `real` is over the keys, whose masked steps do not count."""

    def explicit(q: jax.Array, k: jax.Array, v: jax.Array, real: Mask) -> jax.Array:
        if reach.window is None:
            sees = _both(reach.sees(_distances(q.shape[1], k.shape[1], 0)), real)
            return mix(q, k.swapaxes(1, 2), v.swapaxes(1, 2), sees, noise)
        q, k, v, packed = (a if a is None else masks.pack(a, real) for a in (q, k, v, real))  # type: ignore[assignment]
        return masks.unpack(in_window(q, k, v, packed, reach, noise), real)

    if may_fuse and noise is None and _cudnn_takes(q, k, reach):
        return quicker_on_cuda(explicit, functools.partial(fused, reach=reach), q, k, v, real)
    return explicit(q, k, v, real)


def mix(q: jax.Array, k: jax.Array, v: jax.Array, sees: Mask, noise: Noise) -> jax.Array:
    """Softmax attention. Here keys and values have their heads before their time, as a cache does.

    The batch may have several axes, and `sees` broadcasts to (*batch, queries, keys).
    """
    (*steps, heads, size), shared, wide = q.shape, k.shape[-3], working_dtype(q.dtype)
    groups = (q / math.sqrt(size)).reshape(*steps, shared, heads // shared, size)
    # With the axes in this order, neither product has to transpose a long cache.
    groups = jnp.moveaxis(groups, -4, -2)
    logits = jnp.einsum("...hgqd,...hkd->...hgqk", groups, k, preferred_element_type=wide)
    if sees is not None:
        # Not -inf, which would give NaN to a masked step that sees nothing.
        logits = jnp.where(jnp.expand_dims(sees, (-4, -3)), logits, jnp.finfo(wide).min)
    weights = jax.nn.softmax(logits)
    weights = weights if noise is None else noise(weights)
    mixed = jnp.einsum("...hgqk,...hkd->...hgqd", weights.astype(v.dtype), v)
    return jnp.moveaxis(mixed, -2, -4).reshape(q.shape)


def in_window(
    q: jax.Array, k: jax.Array, v: jax.Array, real: Mask, reach: Reach, noise: Noise
) -> jax.Array:
    """Attention within a window, in memory that grows with the length and not with its square.

    The keys may start earlier than the queries, and both end together.
    """
    (batch, steps), earlier, width = q.shape[:2], k.shape[1] - q.shape[1], reach.window
    assert width is not None
    neighbours = 2 if reach.causal else 3
    if jax.export.is_symbolic_dim(steps) or steps <= neighbours * width:
        sees = _both(reach.sees(_distances(steps, k.shape[1], earlier)), real)
        return mix(q, k.swapaxes(1, 2), v.swapaxes(1, 2), sees, noise)
    count = -(-steps // width)

    def blocks(x: jax.Array, before: int, count: int) -> jax.Array:
        pads = (0, 0), (before, count * width - before - x.shape[1]), *[(0, 0)] * (x.ndim - 2)
        return jnp.pad(x, pads).reshape(batch, count, width, *x.shape[2:])

    def bands(x: jax.Array) -> jax.Array:
        """For each block of queries, its own block of keys and those beside it."""
        x = blocks(x, width - earlier, count + neighbours - 1)
        return jnp.concatenate([x[:, i : i + count] for i in range(neighbours)], axis=2)

    real = jnp.ones_like(k[:, :, 0, 0], bool) if real is None else real
    sees = _both(reach.sees(_distances(width, neighbours * width, width)[None]), bands(real))
    mixed = mix(blocks(q, 0, count), bands(k).swapaxes(2, 3), bands(v).swapaxes(2, 3), sees, noise)
    return mixed.reshape(batch, count * width, *q.shape[2:])[:, :steps]


def fused(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    real: Mask,
    reach: Reach,
    implementation: Literal["cudnn", "xla"] = "cudnn",
) -> jax.Array:
    """As `attend`. The kernel takes lengths and not masks, so the real steps move to the front."""
    of_queries = real if reach.causal else None
    is_padded = real is not None or q.shape[1] % 2 or k.shape[1] % 2

    def packed(x: jax.Array, mask: Mask) -> jax.Array:
        # JAX refuses the kernel's gradient at an odd length.
        return jnp.pad(masks.pack(x, mask), ((0, 0), (0, x.shape[1] % 2), (0, 0), (0, 0)))

    def lengths(x: jax.Array, mask: Mask) -> jax.Array | None:
        if mask is not None:
            return jnp.maximum(mask.sum(1, jnp.int32), 1)
        return jnp.full(len(x), x.shape[1], jnp.int32) if is_padded else None

    mixed = jax.nn.dot_product_attention(
        packed(q, of_queries),
        packed(k, real),
        packed(v, real),
        is_causal=reach.causal,
        query_seq_lengths=lengths(q, of_queries),
        key_value_seq_lengths=lengths(k, real),
        local_window_size=None if reach.window is None else (reach.window - 1, 0),
        implementation=implementation,
    )
    return masks.unpack(mixed[:, : q.shape[1]], of_queries)


def _cudnn_takes(q: jax.Array, k: jax.Array, reach: Reach) -> bool:
    size, is_half = q.shape[-1], q.dtype in (jnp.bfloat16, jnp.float16)
    is_known = not any(map(jax.export.is_symbolic_dim, (*q.shape, *k.shape)))
    if not (is_half and is_known and (reach.causal or reach.window is None)):
        return False
    is_whole = jax.typeof(q).sharding.mesh.size <= 1 and min(q.shape[:2] + k.shape[:2]) > 0
    return (
        size % 8 == 0
        and size <= _LARGEST_FUSED_HEAD
        and q.shape[1] > 1
        and is_whole
        and _has_cudnn()
    )


@functools.cache
def _has_cudnn() -> bool:
    device = jax.local_devices()[0]
    is_cuda = device.platform == "gpu" and "cuda" in device.client.platform_version
    return is_cuda and float(device.compute_capability) >= 8


def _distances(queries: int, keys: int, earlier: int) -> jax.Array:
    rows, columns = (jnp.arange(count, dtype=np.int32) for count in (queries, keys))
    return (rows[:, None] + earlier - columns[None])[None]


def _both(sees: Mask, real: Mask) -> Mask:
    """What a query sees, of the keys that are real."""
    if real is None:
        return sees
    return real[..., None, :] if sees is None else sees & real[..., None, :]
