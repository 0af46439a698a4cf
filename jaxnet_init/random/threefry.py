"""Threefry-2x32 (Salmon et al., 2011), the generator behind JAX's default keys.

On CPU, JAX lowers its 20 rounds as a loop, which XLA neither fuses nor vectorises well. Written
straight through, they give the same bits and fuse with whatever uses them.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxnet_init.base.types import Shape

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = np.uint32(0x1BD11BDA)


def threefry[Words: (jax.Array, np.ndarray)](
    key0: Words, key1: Words, high: Words | np.uint32, low: Words
) -> tuple[Words, Words]:
    """Hash a 64-bit counter under a 64-bit key, all as `uint32` arrays of NumPy or of JAX."""
    schedule = (key0, key1, key0 ^ key1 ^ _PARITY)
    a, b = high + key0, low + key1
    for step in range(1, 6):
        for bits in _ROTATIONS[(step - 1) % 2]:
            a = a + b
            b = ((b << np.uint32(bits)) | (b >> np.uint32(32 - bits))) ^ a
        a = a + schedule[step % 3]
        b = b + (schedule[(step + 1) % 3] + np.uint32(step))
    return a, b


def counters(
    block: Shape, shape: Shape, kind: type, sharding: jax.NamedSharding | jax.P | None = None
) -> jax.Array:
    """The row-major indices in `shape` of its leading block.

    They are built axis by axis, so that a device makes only its share.
    """
    indices = jnp.zeros(block, kind, out_sharding=sharding)
    for axis in range(len(block)):
        index = lax.broadcasted_iota(kind, block, axis, out_sharding=sharding)
        indices = indices + index * kind(math.prod(shape[axis + 1 :]))
    return indices


def random_bits(
    key0: jax.Array, key1: jax.Array, high: jax.Array | np.uint32, low: jax.Array, width: int
) -> jax.Array:
    """The elements of `jax.random.bits` at these counters."""
    a, b = threefry(key0, key1, high, low)
    if width == 64:
        return (a.astype(np.uint64) << 32) | b.astype(np.uint64)
    return (a ^ b).astype(f"uint{width}")


def unit_floats(
    key0: jax.Array, key1: jax.Array, high: jax.Array | np.uint32, low: jax.Array, dtype: np.dtype
) -> jax.Array:
    """The elements of `jax.random.uniform` at these counters, in float32 or float64."""
    info = np.finfo(dtype)
    bits = random_bits(key0, key1, high, low, info.bits)
    if not jax.config.jax_legacy_random_uniform:  # one bit more
        return (bits >> (info.bits - info.nmant - 1)).astype(dtype) * info.epsneg
    # Random bits as the mantissa of 1.0 give a number in [1, 2).
    one = np.ones((), dtype).view(bits.dtype)
    return lax.bitcast_convert_type((bits >> (info.bits - info.nmant)) | one, dtype) - 1
