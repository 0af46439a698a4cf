"""The choice between the host and the devices, for arrays that are made eagerly."""

import collections
import math
from collections.abc import Hashable, Sequence

import jax
import numpy as np

from jaxnet_init.base.destinations import Destination, Shard, is_host, send
from jaxnet_init.base.host import compact, host_copy
from jaxnet_init.random.counted import Counted, OfUniform
from jaxnet_init.random.shards import draw_in_shards
from jaxnet_init.random.tiles import Tiles

type Source = Counted | np.ndarray

# A device compiles a program in about the time that the host takes to draw and send this many
# weights. Arrays that would share a program count together.
MOST_FROM_HOST = 2**28


def make(sources: Sequence[Source], destinations: Sequence[Destination]) -> list[jax.Array]:
    """Each array at its destination, in memory of its own."""
    arrays = {
        index: draw_in_shards(counted, destinations[index])
        for index, counted in _worth_a_program(sources, destinations).items()
    }
    rest = [index for index in range(len(sources)) if index not in arrays]
    sent = _from_host([sources[i] for i in rest], [destinations[i] for i in rest])
    arrays.update(zip(rest, sent, strict=True))
    return [arrays[index] for index in range(len(sources))]


def _from_host(sources: Sequence[Source], destinations: Sequence[Destination]) -> list[jax.Array]:
    if not sources:
        return []
    has_gaps = not all(each is None or each.is_fully_replicated for each in set(destinations))
    counted = {index: each for index, each in enumerate(sources) if isinstance(each, Counted)}
    tiles = Tiles(list(counted.values()), has_gaps)

    def fill(batch: Sequence[Shard]) -> list[np.ndarray]:
        copies = {
            index: host_copy(shard.cut(source), shard.shape, source.dtype)
            for index, shard in enumerate(batch)
            if isinstance(source := sources[shard.owner], np.ndarray)
        }
        shards = [shard for shard in batch if shard.owner in counted]
        drawn = iter(tiles.draw([counted[shard.owner] for shard in shards], shards))
        return [copies[index] if index in copies else next(drawn) for index in range(len(batch))]

    return send(sources, destinations, fill)


def _worth_a_program(
    sources: Sequence[Source], destinations: Sequence[Destination]
) -> dict[int, Counted]:
    """By index, the arrays that their devices draw. Every process makes the same choice."""
    if sum(math.prod(source.shape) for source in sources) <= MOST_FROM_HOST:
        return {}
    groups = collections.defaultdict[Hashable, dict[int, Counted]](dict)
    for index, (source, destination) in enumerate(zip(sources, destinations, strict=True)):
        if not is_host(destination) and (counted := _as_counted(source)) is not None:
            groups[counted.formula, counted.shape, destination][index] = counted
    return {
        index: counted
        for group in groups.values()
        for index, counted in group.items()
        if len(group) * _per_process(counted, destinations[index]) > MOST_FROM_HOST
    }


def _as_counted(source: Source) -> Counted | None:
    if isinstance(source, Counted):
        return source
    if (value := compact(source)).size != 1:
        return None
    formula = OfUniform(None, source.dtype)
    return Counted(formula, np.zeros(2, np.uint32), [value.reshape(())], source.shape, source.dtype)


def _per_process(array: Counted, destination: Destination) -> int:
    """The most of its elements that one process can hold."""
    if destination is None:
        return math.prod(array.shape)
    share = math.prod(destination.shard_shape(array.shape))
    return min(
        math.prod(array.shape), share * min(destination.num_devices, jax.local_device_count())
    )
