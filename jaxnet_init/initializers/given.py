"""Values that come from the user, on their way to the devices that hold them."""

import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from types import EllipsisType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from jaxnet_init.base import checks
from jaxnet_init.base.destinations import Shard, home_of, send
from jaxnet_init.base.host import copy_into, host_buffer, on_host
from jaxnet_init.base.runtime import is_eager, working_dtype
from jaxnet_init.base.shards import mesh_of, place
from jaxnet_init.base.types import Array
from jaxnet_init.base.values import HeldFunction, leaf
from jaxnet_init.initializers.protocol import Initializer
from jaxnet_init.initializers.target import Target

# An index on leading axes, and the values there.
type Piece = tuple[tuple[int, ...], Any]

# JAX transposes faster than NumPy, but into memory that takes longer to map once it is large.
_MOST_TRANSPOSED_BY_JAX = 2**22


class Given(Initializer):
    """Copies values in, one piece at a time. Host arrays go straight to their shards."""

    def pieces(self, target: Target) -> Iterator[Piece]:
        """The whole array under the empty index, or each slice of the stack in order."""
        raise NotImplementedError

    def _fill_slices(self, key: jax.Array, target: Target) -> jax.Array:
        return self.placed(target, None)

    def _fill_shards(self, key: jax.Array, target: Target, sharding: Sharding) -> jax.Array:
        return self.placed(target, sharding)

    def _owns_pieces(self) -> bool:
        """Whether nothing else holds the arrays, so that one may become a parameter as it is."""
        return False

    def placed(self, target: Target, sharding: Sharding | None) -> jax.Array:
        """The whole array, with this sharding or else where the values are."""

        def read() -> Iterator[Piece]:
            return (_checked(piece, target) for piece in self.pieces(target))

        pieces = read()
        index, values = first = next(pieces)
        pieces = itertools.chain([first], pieces)
        if not (isinstance(values, np.ndarray) or on_host(values)):
            with contextlib.nullcontext() if sharding is None else mesh_of(sharding):
                slices = [jnp.asarray(values, target.dtype) for _, values in pieces]
                array = jnp.array(slices).reshape(target.shape)
                return array if sharding is None else place(array, sharding)

        def fill(batch: Sequence[Shard]) -> list[np.ndarray]:
            nonlocal pieces
            if not index and self._owns_pieces() and _is_ready(values, batch[0], target):
                return [values.astype(target.dtype, copy=False)]
            buffers = _fill(batch, pieces, target)
            pieces = read() if index else iter([first])
            return buffers

        if is_eager():
            return send([target], [sharding or home_of(values)], fill)[0]
        array = jnp.asarray(fill([Shard.whole(target.shape)])[0])
        return array if sharding is None else place(array, sharding)


def _is_ready(values: np.ndarray, shard: Shard, target: Target) -> bool:
    """Whether JAX can take it as it is, or once it is widened to float32."""
    is_same = values.dtype == target.dtype
    if values.nbytes > _MOST_TRANSPOSED_BY_JAX:
        return bool(shard.shape == values.shape and is_same and values.flags.c_contiguous)
    return shard.shape == values.shape and (is_same or working_dtype(values.dtype) == target.dtype)


def _fill(shards: Sequence[Shard], pieces: Iterable[Piece], target: Target) -> list[np.ndarray]:
    """A host buffer for each shard."""
    buffers = [host_buffer(shard.shape, target.dtype) for shard in shards]
    for index, values in pieces:
        for buffer, shard in zip(buffers, shards, strict=True):
            pairs = zip(index, shard.spans, strict=False)
            within: list[int | EllipsisType] = [s.index(at) for at, s in pairs if at in s]
            if len(within) == len(index):
                within.append(...)
                copy_into(buffer[tuple(within)], shard.cut(values, slice(len(index), None)))
    return buffers


def _checked(piece: Piece, target: Target) -> Piece:
    index, values = piece
    if values.shape != (shape := target.shape[len(index) :]):
        repair = "transpose it" if values.shape[::-1] == shape else "supply that shape"
        raise ValueError(
            f"the supplied array has shape {values.shape}, but {shape} is needed; {repair}"
        )
    if _kind(values.dtype) > _kind(target.dtype):
        raise TypeError(
            f"the supplied array is {values.dtype}, which {target.dtype} cannot hold; "
            "convert it, or change the parameter's dtype"
        )
    return piece


@functools.cache
def _kind(dtype: np.dtype) -> int:
    """Bools, integers, floats and complex numbers, in the order in which each holds the last."""
    kinds = (jnp.bool_, jnp.integer, jnp.floating, jnp.complexfloating)
    return [jnp.issubdtype(dtype, kind) for kind in kinds].index(True)


def _as_source(value: object, name: str) -> HeldFunction | Array:
    if isinstance(value, HeldFunction):
        return value
    return HeldFunction(value) if callable(value) else checks.numbers(value, name)


class supplied(Given):
    """Use these very values: an array, or a function without arguments that returns one.

    The shape must match exactly, stacked axes included; nothing is broadcast. A function runs only
    when values are needed. Each init makes its own copy, cast to the parameter's dtype.

    Attributes:
        source: the array, or the function that returns it.

    >>> spec = jx.Dense(2, 2, kernel_init=jx.initializers.supplied(np.eye(2)))
    >>> jx.init(spec, jax.random.key(0))["kernel"].tolist()
    [[1.0, 0.0], [0.0, 1.0]]
    """

    source: object = leaf(check=_as_source)

    def pieces(self, target: Target) -> Iterator[Piece]:
        source = self.source
        source = source.function() if isinstance(source, HeldFunction) else source
        yield (), checks.numbers(source, "the supplied value")


class original(Given):
    """An adopted model's own values, or None if it is abstract. A `Repeat` copies them."""

    values: np.ndarray | jax.Array | None = leaf()

    def pieces(self, target: Target) -> Iterator[Piece]:
        assert self.values is not None
        stack = target.shape[: len(target.shape) - self.values.ndim]
        return ((index, self.values) for index in np.ndindex(stack))

    def __repr__(self) -> str:
        return "abstract" if self.values is None else "original"
