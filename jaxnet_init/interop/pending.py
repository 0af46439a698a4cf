"""An init function's outputs before they are drawn, so that rules can replace some unseen."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxnet_init.base.arrays import Arrays, Skeleton
from jaxnet_init.base.destinations import Destination, Shard
from jaxnet_init.base.types import PyTree
from jaxnet_init.random.counted import Counted
from jaxnet_init.random.routes import Source, make
from jaxnet_init.random.tiles import Tiles

# Drawing fewer weights twice takes less time than the program for a sample takes to compile.
_FEWEST_TO_SKIP = 2**22


class _StandIn(np.ndarray):
    """A few of an array's values, repeated to its shape, for presets to see that it is random."""

    position: int
    sharding: Destination


class Pending(NamedTuple):
    """Each of the arrays is made already, or is a source for its destination."""

    skeleton: Skeleton
    arrays: Sequence[jax.Array | Source]
    destinations: Sequence[Destination]

    def finish(self, change: Callable[[PyTree], PyTree] | None = None) -> PyTree:
        """The outputs, or `change` of them. What it replaces is never drawn."""
        stand_ins = {} if change is None else self._stand_ins()
        made = self._made([i for i in range(len(self.arrays)) if i not in stand_ins]) | stand_ins
        tree = self.skeleton.filled([made[i] for i in range(len(self.arrays))])
        if change is None:
            return tree
        changed = Arrays.of(tree := change(tree))
        if not (kept := [each.position for each in changed.arrays if isinstance(each, _StandIn)]):
            return tree
        drawn = self._made(kept)
        arrays = [drawn[a.position] if isinstance(a, _StandIn) else a for a in changed.arrays]
        return changed.skeleton.filled(arrays)

    def _made(self, positions: Sequence[int]) -> dict[int, PyTree]:
        arrays: dict[int, PyTree] = {position: self.arrays[position] for position in positions}
        sources = {i: each for i, each in arrays.items() if not _is_made(each)}
        made = make(list(sources.values()), [self.destinations[i] for i in sources])
        return arrays | dict(zip(sources, made, strict=True))

    def _stand_ins(self) -> dict[int, _StandIn]:
        """For the random arrays, except on explicit mesh axes, where the split is in the type."""
        counted = {
            position: array
            for position, array in enumerate(self.arrays)
            if isinstance(array, Counted) and not _is_explicit(self.destinations[position])
        }
        arrays = list(counted.values())
        if sum(math.prod(array.shape) for array in arrays) < _FEWEST_TO_SKIP:
            return {}
        # A sample starts where its slice does, so it needs no program of its own for gaps.
        has_gaps = not all(each is None or each.is_fully_replicated for each in self.destinations)
        samples = Tiles(arrays, has_gaps).draw(arrays, list(map(_first_rows, arrays)))
        stand_ins = {}
        for position, array, sample in zip(counted, arrays, samples, strict=True):
            if sample.size and (sample != sample.flat[0]).any():
                stand_in = stand_ins[position] = np.broadcast_to(sample, array.shape).view(_StandIn)
                stand_in.position, stand_in.sharding = position, self.destinations[position]
        return stand_ins


def _is_made(array: jax.Array | Source) -> bool:
    """The gradient of an integer is in NumPy, and stays there."""
    return isinstance(array, jax.Array) or array.dtype == jax.dtypes.float0


def _is_explicit(destination: Destination) -> bool:
    return isinstance(destination, jax.NamedSharding) and bool(destination.mesh.explicit_axes)


def _first_rows(array: Counted) -> Shard:
    """Of each slice, the start of its last axis."""
    inner = range(array.stacked, len(array.shape) - 1)
    return Shard.whole(tuple(min(n, 1) if i in inner else n for i, n in enumerate(array.shape)))
