"""Where results belong, and the one way from host buffers to there.

`jax.device_put` of a NumPy array compiles nothing. So an array is made on the host, one shard at a
time, whether it is for a CPU, an accelerator or a mesh.
"""

import collections
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from types import EllipsisType
from typing import NamedTuple, Protocol, Self

import jax
import numpy as np
from jax.sharding import NamedSharding, Sharding, make_single_device_sharding

from jaxnet_init.base.runtime import own_transfers
from jaxnet_init.base.types import Array, Shape

# None is the default device, with no commitment to it.
type Destination = Sharding | None

# Small shards travel together, up to this many bytes. Two batches are on the host at a time.
BATCH_BYTES = 2**25


class Shaped(Protocol):
    @property
    def shape(self) -> Shape: ...
    @property
    def dtype(self) -> np.dtype: ...


class Shard(NamedTuple):
    """The part of an array that some of this process's devices hold.

    Attributes:
        owner: which of the arrays it belongs to.
        spans: its indices on each axis.
        holders: the devices, or the whole destination if that is a single one.
    """

    owner: int
    spans: tuple[range, ...]
    holders: Sequence[Destination]

    @classmethod
    def whole(cls, shape: Shape, owner: int = 0, destination: Destination = None) -> Self:
        return cls(owner, tuple(map(range, shape)), [destination])

    @property
    def shape(self) -> Shape:
        return tuple(map(len, self.spans))

    def cut(self, values: Array, axes: slice = slice(None)) -> np.ndarray:
        """Its part of an array whose leading axes are these of the whole."""
        cuts: list[slice | EllipsisType] = [slice(s.start, s.stop) for s in self.spans[axes]]
        cuts.append(...)  # or NumPy would give a scalar for no axes
        return np.asarray(values)[tuple(cuts)]


@functools.cache
def host_device() -> jax.Device | None:
    """This process's first CPU device, unless JAX was started without that backend."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        return None


def is_host(destination: Destination) -> bool:
    """Whether it is the device that does the host's work, where nothing has to travel."""
    if destination is not None:
        return destination.device_set == {host_device()}
    default = jax.default_device.value or jax.default_backend()
    return default in ("cpu", host_device())


def home_of(*values: object) -> Destination:
    """Where an eager call on these values leaves a result that it does not split."""
    if not jax.sharding.get_abstract_mesh().empty:
        return NamedSharding(jax.sharding.get_mesh(), jax.P())
    for value in values:
        if isinstance(value, jax.Array) and value.committed:
            if isinstance(value.sharding, NamedSharding):
                return NamedSharding(value.sharding.mesh, jax.P())
            return value.sharding
    return None


def send(
    arrays: Sequence[Shaped],
    destinations: Sequence[Destination],
    fill: Callable[[Sequence[Shard]], Sequence[np.ndarray]],
) -> list[jax.Array]:
    """Make arrays of these shapes and dtypes. `fill` gives a new buffer for each shard of a batch.

    A batch is filled while the one before it is copied. A process makes only its own shards.
    """
    shards = [
        shard
        for owner, (array, destination) in enumerate(zip(arrays, destinations, strict=True))
        for shard in _shards(owner, array.shape, destination)
    ]
    batches = [shards] if all(map(is_host, set(destinations))) else _batches(shards, arrays)
    parts: list[list[jax.Array]] = [[] for _ in arrays]
    travelling = collections.deque[list[jax.Array]]([[], []], maxlen=2)
    with own_transfers(), jax.set_mesh(None):
        for batch in batches:
            jax.block_until_ready(travelling[0])
            travelling.append(_put(batch, fill(batch)))
            owners = (shard.owner for shard in batch for _ in shard.holders)
            for owner, part in zip(owners, travelling[1], strict=True):
                parts[owner].append(part)
    return list(map(_joined, arrays, destinations, parts, strict=True))


def _shards(owner: int, shape: Shape, destination: Destination) -> list[Shard]:
    if _is_single(destination):
        return [Shard.whole(shape, owner, destination)]
    return [Shard(owner, *each) for each in _holders(shape, destination).items()]


@functools.lru_cache(maxsize=1024)
def _holders(shape: Shape, sharding: Sharding) -> dict[tuple[range, ...], list[Sharding]]:
    holders = collections.defaultdict(list)
    for device, region in sharding.addressable_devices_indices_map(shape).items():
        spans = tuple(range(size)[cut] for size, cut in zip(shape, region or (), strict=True))
        holders[spans].append(make_single_device_sharding(device, memory_kind=sharding.memory_kind))
    return holders


def _is_single(destination: Destination) -> bool:
    return destination is None or (
        destination.num_devices == 1 and destination.is_fully_addressable
    )


def _batches(shards: Sequence[Shard], arrays: Sequence[Shaped]) -> Iterator[Sequence[Shard]]:
    start = total = 0
    for end, shard in enumerate(shards):
        size = math.prod(shard.shape) * arrays[shard.owner].dtype.itemsize
        if total and total + size > BATCH_BYTES:
            yield shards[start:end]
            start, total = end, 0
        total += size
    yield shards[start:]


def _put(batch: Sequence[Shard], buffers: Sequence[np.ndarray]) -> list[jax.Array]:
    copies = [buffer for shard, buffer in zip(batch, buffers, strict=True) for _ in shard.holders]
    return list(jax.device_put(copies, [holder for shard in batch for holder in shard.holders]))


def _joined(array: Shaped, destination: Destination, parts: list[jax.Array]) -> jax.Array:
    if destination is None or _is_single(destination):
        return parts[0]
    shape, dtype = array.shape, array.dtype
    return jax.make_array_from_single_device_arrays(shape, destination, parts, dtype=dtype)
