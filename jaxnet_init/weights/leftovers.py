"""Tensors that nothing took, but which continue what was loaded: the source is the larger model."""

import collections
import itertools
import re
from collections.abc import Callable, Iterable, Mapping

from jaxnet_init.base.types import Shape

# What tells a layer from the next one of its kind: a number, or a direction.
_COUNTER = re.compile(r"\d{1,9}|(?<![a-z])(?:forward|backward)(?![a-z])")

type Position = tuple[int, ...]


def continuing(
    leftovers: Iterable[str],
    loaded: Mapping[str, Shape],
    shape_of: Callable[[str], Shape],
    root: str,
) -> list[str]:
    """The leftovers that are named like loaded tensors, but come later in the count.

    Args:
        leftovers: the names that nothing took.
        loaded: the names that were taken, with their shapes.
        shape_of: gives a leftover's shape.
        root: the prefix of the whole spec. Numbers in it pick one part of the source on purpose.
    """
    positions: dict[str, list[Position]] = collections.defaultdict(list)
    shapes: dict[str, set[Shape]] = collections.defaultdict(set)
    for name, shape in loaded.items():
        family, position = _split(name)
        positions[family].append(position)
        shapes[family].add(shape)
    spans = {family: (min(each), max(each)) for family, each in positions.items()}
    picked = _split(root)[1][:-1]

    def is_picked(position: Position) -> bool:
        return position[: len(picked)] == picked

    later: dict[str, list[str]] = collections.defaultdict(list)
    for name in leftovers:
        family, position = _split(name)
        is_later = family in spans and position > spans[family][0]
        if is_later and (is_picked(position) or not all(map(is_picked, spans[family]))):
            later[family].append(name)

    def is_head(names: list[str]) -> bool:
        """One last layer, whose kernel is shaped like none before it."""
        splits = {name: _split(name) for name in names}
        if any(len(later[family]) > 1 or at < spans[family][1] for family, at in splits.values()):
            return False
        kernels = [
            (f, shape) for name, (f, _) in splits.items() if len(shape := shape_of(name)) > 1
        ]
        return bool(kernels) and not any(shape in shapes[family] for family, shape in kernels)

    layers = collections.defaultdict(list)
    for name in sorted(itertools.chain(*later.values()), key=lambda name: _split(name)[::-1]):
        layers[name.rpartition(".")[0]].append(name)
    return [name for names in layers.values() if not is_head(names) for name in names]


def covering_globs(names: Iterable[str], loaded: Iterable[str]) -> list[str]:
    """Few globs that cover these names and none that was loaded."""
    taken = {prefix for name in loaded for prefix in _prefixes(name)}
    globs = (next((f"{p}.*" for p in _prefixes(name) if p not in taken), name) for name in names)
    return list(dict.fromkeys(globs))


def _prefixes(name: str) -> list[str]:
    return [name[: dot.start()] for dot in re.finditer(r"\.", name)]


def _split(name: str) -> tuple[str, Position]:
    """A name without its counters, and those. The last says whether it is PyTorch's reverse."""
    stem = name.removesuffix("_reverse")
    counters = (int(c) if c.isdigit() else c == "backward" for c in _COUNTER.findall(stem))
    return _COUNTER.sub("#", stem), (*counters, stem != name)
