"""From a parameter's path to the prefixes of its tensors in a source."""

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from jaxnet_init.containers.bidirectional import Bidirectional
from jaxnet_init.containers.repeat import Repeat
from jaxnet_init.core.foreign import Foreign
from jaxnet_init.core.globs import Paths
from jaxnet_init.core.node import Node
from jaxnet_init.core.paths import join
from jaxnet_init.core.spec import Layer
from jaxnet_init.weights.sources import canonical

# Where a slice's index goes: as `rename` says, or after the name of its Repeat. A source that holds
# the whole stack in one tensor has no level for the second.
_STATED, _IMPLIED = "\0", "\1"
# `rename` may also list each slice's number, as in `{0,2,4}`.
_PLACE = re.compile(f"[{_STATED}{_IMPLIED}]" r"|\{[\d,]+\}")

# Between the names of tensors that one parameter joins.
ALSO = " + "
_COLLECTIONS = ("params", "batch_stats")


# For each path that `rename` reaches, its prefix in the source.
type Renames = Mapping[str, str]


def all_levels(paths: Iterable[str]) -> list[str]:
    """These paths, and all that lead to them."""
    return [level for path in paths for level in _levels(path)]


def renames_of(pairs: Sequence[tuple[str, str]], paths: Iterable[str]) -> Renames:
    """Apply the pairs of `rename` to these paths and to all that lead to them. The last wins."""
    if not pairs:
        return {}
    index = Paths(all_levels(paths))
    return {path: prefix for glob, prefix in pairs for path in index.matching(glob)}


class Prefixes(NamedTuple):
    """What the source calls a parameter's layer, and the part of it that holds the parameter.

    Attributes:
        own: the tensor's whole name, if `rename` gives it.
        direction: `"forward"` or `"backward"` for the layer of a `Bidirectional`.
        root: the prefix of the whole spec.
    """

    layer: str
    part: str
    own: str | None
    direction: str | None
    root: str

    @property
    def places(self) -> int:
        """How many indices of a stack the names take."""
        return _places(self.part if self.own is None else self.own)

    def at(self, index: tuple[int, ...] | None) -> Prefixes:
        """The names for one slice, or with None for a tensor that holds them all."""

        def one(name: str) -> str:
            if index is None:
                return dotted(*(level for level in name.split(".") if level != _IMPLIED))
            numbers = iter(index)
            return _PLACE.sub(lambda place: _number(place[0], next(numbers, None)), name)

        def filled(names: str) -> str:
            return ALSO.join(map(one, names.split(ALSO)))

        own = None if self.own is None else filled(self.own)
        return self._replace(layer=filled(self.layer), part=filled(self.part), own=own)


def dotted(*levels: str) -> str:
    """Join the levels of a name, any of which may be empty."""
    return ".".join(filter(None, levels))


class Names:
    """The prefixes of all of a spec's parameters."""

    def __init__(self, root: Node, renames: Renames) -> None:
        self._root, self._renames = root, renames
        # For each level of an adopted model, how many stacked axes all that is inside it has.
        self._stacked: dict[str, int] = {}
        for path, param in root.table.items():
            named = (at for at in _levels(path)[1:-1] if at.rpartition("/")[2] not in _COLLECTIONS)
            for level in named if param.is_adopted else ():
                self._stacked[level] = min(param.stacked, self._stacked.get(level, param.stacked))

    def of(self, path: str) -> Prefixes:
        """Follow `path` down from the root, renaming level by level."""
        node: Node | None = self._root
        prefix = layer = part = ""
        stacks, direction, parent, renamed = 0, None, None, None
        for here in _levels(path):
            name, part = here.rpartition("/")[2], prefix
            is_collection = name in _COLLECTIONS and node and isinstance(node.spec, Foreign)
            if name:
                node = None if node is None else node.children.get(name)
            if (renamed := self._renames.get(here)) is not None:
                prefix = _renamed(renamed, prefix)
            elif not is_collection or here == path:
                prefix = dotted(prefix, canonical(name))
            outer_stacks = stacks
            while node is not None and node.wrappers:
                stacks += isinstance(node.spec, Repeat)
                node = node.children[""]
            if node is None or isinstance(node.spec, Foreign):
                stacks = max(stacks, self._stacked.get(here, 0))
            if stacks > outer_stacks:
                prefix = dotted(prefix, *_IMPLIED * (stacks - _places(prefix)))
            if node is not None and isinstance(node.spec, Layer):
                layer, direction = prefix, name if isinstance(parent, Bidirectional) else None
                parent = node.spec
        own = None if renamed is None else prefix
        return Prefixes(
            layer, part, own, direction, canonical(self._renames.get("", "")).strip(".")
        )


def _levels(path: str) -> list[str]:
    return list(itertools.accumulate(path.split("/") if path else [], join, initial=""))


def _renamed(to: str, outer: str) -> str:
    names = re.sub(r"\{\w*\}", _STATED, canonical(to)).split(ALSO)
    return ALSO.join(
        dotted(outer, name[1:].strip(".")) if name.startswith("*") else name.strip(".")
        for name in names
    )


def _places(names: str) -> int:
    return len(_PLACE.findall(names.partition(ALSO)[0]))


def _number(place: str, index: int | None) -> str:
    if index is None or not place.startswith("{"):
        return "" if index is None else str(index)
    return "".join(place.strip("{}").split(",")[index : index + 1])
