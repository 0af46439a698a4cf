"""Make arrays in NumPy where that is the cheapest way.

Every eager `jnp` call on a new shape compiles a program. On a CPU device, NumPy can do the same
work with no compiling, and its buffer then becomes a `jax.Array` with no copy.
"""

import itertools
import math
import mmap
from collections.abc import Callable, Sequence
from types import EllipsisType, ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxnet_init.base.runtime import is_eager

# XLA adopts a host buffer only if it is aligned to this many bytes.
_ALIGNMENT = 64

_PAGING_STEP = 2**23
_STRIP = 16
_IN_CACHE = 2**17


def on_host(*values: object) -> bool:
    """Whether NumPy may stand in for JAX on these values: eagerly, on one CPU device."""
    return (
        is_eager()
        and jax.default_backend() == "cpu"
        and jax.sharding.get_abstract_mesh().empty
        and all(value.sharding.num_devices == 1 for value in values if isinstance(value, jax.Array))
    )


def numpy_for(*arrays: ArrayLike) -> ModuleType:
    """`jax.numpy` if any of these is JAX's, and else NumPy, which needs no compiling."""
    return jnp if any(isinstance(array, jax.Array) for array in arrays) else np


def compact(array: np.ndarray) -> np.ndarray:
    """The array with each broadcast axis cut to length 1."""
    return array[(*(slice(None) if stride else slice(1) for stride in array.strides), ...)]


def host_buffer(shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    """An unfilled array that `jax.device_put` can hand to a CPU device without copying it."""
    length = math.prod(shape) * dtype.itemsize
    block = np.empty(length + _ALIGNMENT, np.uint8)
    start = -block.ctypes.data % _ALIGNMENT
    return block[start : start + length].view(dtype).reshape(shape)


def staging_buffers(arrays: Sequence[tuple[Sequence[int], np.dtype]]) -> list[np.ndarray]:
    """A `host_buffer` for each shape and dtype, all in one block that is freed as a whole.

    The system gives a large block huge pages, which take far less time to map.
    """
    lengths = [math.prod(shape) * dtype.itemsize for shape, dtype in arrays]
    starts = list(itertools.accumulate((n + -n % _ALIGNMENT for n in lengths), initial=0))
    block = host_buffer([starts[-1]], np.dtype(np.uint8))
    return [
        block[start : start + length].view(dtype).reshape(shape)
        for start, length, (shape, dtype) in zip(starts, lengths, arrays, strict=False)
    ]


def page_in(buffers: Sequence[np.ndarray], until: Callable[[], bool]) -> None:
    """While waiting, have the system map unfilled buffers, which costs as much as filling them."""
    for buffer in buffers:
        for start in range(0, buffer.nbytes, _PAGING_STEP):
            if until():
                return
            buffer.reshape(-1).view(np.uint8)[start : start + _PAGING_STEP : mmap.PAGESIZE] = 0


def host_copy(values: ArrayLike, shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    """A `host_buffer` that holds `values`, cast and broadcast."""
    return copy_into(host_buffer(shape, dtype), np.asarray(values))


def copy_into(buffer: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Cast and broadcast `values` into `buffer`, or refuse if they overflow it."""
    dtype, target = buffer.dtype, buffer
    if values.dtype == dtype and dtype.kind == "V":  # NumPy moves bfloat16 one element at a time
        target, values = (array.view(f"u{dtype.itemsize}") for array in (buffer, values))
    strips: list[EllipsisType | tuple[EllipsisType, slice]] = [...]
    if values.ndim > 1 and values.shape == buffer.shape and values.strides[-1] > values.itemsize:
        # A transposed array is read down its rows, and only a strip of them stays in cache.
        strips = [np.s_[..., at : at + _STRIP] for at in range(0, values.shape[-1], _STRIP)]
    try:
        with np.errstate(over="raise"):
            for strip in strips:
                np.copyto(target[strip], values[strip], casting="unsafe")
        fits = {dtype.kind, values.dtype.kind} - {"i", "u"} or (buffer == values).all()
    except FloatingPointError:
        fits = False
    if not fits:
        largest = np.abs(values).max()
        raise ValueError(f"values as large as {largest} overflow {dtype}; use a wider dtype")
    return buffer


def all_finite(array: np.ndarray | jax.Array) -> bool:
    """Whether it holds no NaN and no infinity. A traced array cannot be inspected, and passes."""
    if isinstance(array, jax.core.Tracer) or not jnp.issubdtype(array.dtype, jnp.inexact):
        return True
    if isinstance(array, jax.Array) and not on_host(array):
        with jax.ensure_compile_time_eval():
            return bool(jax.device_get(jnp.isfinite(array).all()))
    flat = np.ravel(np.asarray(array), order="K")
    blocks = (flat[start : start + _IN_CACHE] for start in range(0, flat.size, _IN_CACHE))
    if flat.itemsize != 2:
        return all(np.isfinite(block).all() for block in blocks)
    # NumPy tests half precision one element at a time. Without its sign, a larger pattern is NaN.
    infinity = np.array(np.inf, flat.dtype).view(np.uint16)
    return all((block.view(np.uint16) & 0x7FFF).max() < infinity for block in blocks)
