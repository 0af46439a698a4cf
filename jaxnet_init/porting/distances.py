"""How far apart two arrays are, when two libraries may have laid them out differently."""

import collections
import functools
import itertools
import math
from collections.abc import Iterable, Iterator

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxnet_init.base.runtime import working_dtype

# Relative errors that rounding explains, in float32 and where products keep 10 bits or 7.
EXACT, TEN_BITS, SEVEN_BITS = 1e-4, 1e-2, 5e-2
_NEAREST = 4


def tolerance_of(dtypes: Iterable[DTypeLike]) -> float:
    """That of the coarsest of these floats."""
    bits = min((jnp.finfo(dtype).nmant for dtype in dtypes), default=23)
    return EXACT if bits > 10 else TEN_BITS if bits == 10 else SEVEN_BITS


def as_floats(array: object) -> np.ndarray:
    """In NumPy, and in float32 or wider."""
    values = np.asarray(array)
    return values.astype(working_dtype(values.dtype), copy=False)


def error(ours: np.ndarray, theirs: np.ndarray) -> float:
    """The size of the difference over the size of `theirs`. Equal infinities do not count."""
    with np.errstate(all="ignore"):
        gap = _norm(np.where(ours == theirs, 0, ours - theirs))
        size = _norm(np.where(np.isfinite(theirs), theirs, 0))
    return 0.0 if gap == 0 else gap / size if size and math.isfinite(gap) else math.inf


def output_error(ours: np.ndarray, theirs: np.ndarray) -> float:
    """`error`, with their channels first or last, and with or without a batch of one."""
    forms = (theirs, np.moveaxis(theirs, 1, -1)) if theirs.ndim > 2 else (theirs,)
    fitting = (form.squeeze() for form in forms if form.squeeze().shape == ours.squeeze().shape)
    return min((error(ours.squeeze(), form) for form in fitting), default=math.inf)


def aligned(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """`theirs`, of the same size, with its axes in the order that is nearest to `ours`."""
    theirs = theirs.squeeze()
    orders = (
        itertools.permutations(range(theirs.ndim)) if theirs.ndim <= 4 else [range(theirs.ndim)]
    )
    sample = np.random.default_rng(0).integers(ours.size, size=256)
    wanted = ours.flat[sample]
    best = min(map(theirs.transpose, orders), key=lambda each: error(wanted, each.flat[sample]))
    return best.reshape(ours.shape)


class Bag:
    """An array's values, in whatever order."""

    def __init__(self, values: np.ndarray) -> None:
        self.values, self.norm = values, _norm(values)

    @functools.cached_property
    def outline(self) -> np.ndarray:
        """A few numbers that equal bags share."""
        values = self.values
        with np.errstate(all="ignore"):
            return np.array(
                [self.norm / values.size**0.5, values.min(), values.max(), values.mean()]
            )

    @functools.cached_property
    def sorted(self) -> np.ndarray:
        return np.sort(self.values, axis=None)

    def distance(self, other: Bag) -> float:
        """The largest relative gap between sorted values. The smaller bag is padded with zeros."""
        size = max(self.values.size, other.values.size)
        ours, theirs = self._padded(size), other._padded(size)
        with np.errstate(all="ignore"):
            gaps = np.abs(ours - theirs) / (np.abs(theirs) + (other.outline[0] or 1))
        return float(np.nan_to_num(gaps.max(), nan=math.inf, posinf=math.inf))

    def _padded(self, size: int) -> np.ndarray:
        if size == self.values.size:
            return self.sorted
        at = np.searchsorted(self.sorted, 0)
        return np.insert(self.sorted, at, np.zeros(size - self.values.size, self.sorted.dtype))


class Pool[Item]:
    """Arrays to look a bag of values up in, each with an item that says where it is from."""

    def __init__(self, entries: Iterable[tuple[np.ndarray, Item]]) -> None:
        self._by_size = collections.defaultdict[int, list[tuple[Bag, list[Item]]]](list)
        seen: dict[tuple[int, bytes], list[Item]] = {}
        for values, item in entries:
            if values.size and math.isfinite((bag := Bag(values)).norm):
                # Layers that share an input share an entry.
                key = values.size, np.float32(bag.outline).tobytes()
                if key not in seen:
                    self._by_size[values.size].append((bag, seen.setdefault(key, [])))
                seen[key].append(item)
        self._outlines = {
            size: np.stack([bag.outline for bag, _ in entries], 1)
            for size, entries in self._by_size.items()
        }

    def latest_of(self, size: int) -> Iterator[Item]:
        """The items of arrays with this size, from the last on."""
        return (item for _, items in reversed(self._by_size.get(size, ())) for item in items)

    def nearest(self, values: np.ndarray) -> Iterator[tuple[float, np.ndarray, list[Item]]]:
        """A few likely entries with their distances, nearest first. One may differ by padding."""
        if not (values.size and math.isfinite((bag := Bag(values)).norm)):
            return iter(())
        likely, padded = [], []
        for size, outlines in self._outlines.items():
            if size == values.size:
                gaps = np.abs(outlines - bag.outline[:, None]).max(0)
                likely = [self._by_size[size][at] for at in gaps.argsort(stable=True)[:_NEAREST]]
            else:
                is_near = np.abs(outlines[0] * size**0.5 - bag.norm) < EXACT / 10 * bag.norm
                padded += [self._by_size[size][at] for at in np.flatnonzero(is_near)[:2]]
        found = [(bag.distance(b), b.values, items) for b, items in likely + padded[:2]]
        return iter(sorted(found, key=lambda entry: entry[0]))

    def distance(self, values: np.ndarray) -> float:
        """That of the nearest entry."""
        return next((distance for distance, _, _ in self.nearest(values)), math.inf)


def _norm(values: np.ndarray) -> float:
    flat = values.ravel(order="K")
    return math.sqrt(np.einsum("i,i", flat, flat, dtype=np.float64))
