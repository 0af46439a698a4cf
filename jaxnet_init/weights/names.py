"""From a parameter's path to the prefixes of its tensors in a source."""

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from jaxnet_init.containers.bidirectional import Bidirectional
from jaxnet_init.containers.repeat import Repeat
from jaxnet_init.core.globs import Paths
from jaxnet_init.core.node import Node
from jaxnet_init.core.paths import join
from jaxnet_init.core.spec import Layer
from jaxnet_init.weights.sources import canonical

# Where a slice's index goes: as `rename` says, or after the name of its Repeat. A source that holds
# the whole stack in one tensor has no level for the second.
_STATED, _IMPLIED = "\0", "\1"


# For each path that `rename` reaches, its prefix in the source.
type Renames = Mapping[str, str]


def renames_of(pairs: Sequence[tuple[str, str]], paths: Iterable[str]) -> Renames:
    """Apply the pairs of `rename` to these paths and to all that lead to them. The last wins."""
    if not pairs:
        return {}
    levels = (itertools.accumulate(path.split("/"), join, initial="") for path in paths)
    index = Paths(itertools.chain.from_iterable(levels))
    return {path: prefix for glob, prefix in pairs for path in index.matching(glob)}


class Prefixes(NamedTuple):
    """What the source calls a parameter's layer, and the part of it that holds the parameter.

    Attributes:
        own: the tensor's whole name, if `rename` gives it.
        direction: `"forward"` or `"backward"` for the layer of a `Bidirectional`.
    """

    layer: str
    part: str
    own: str | None
    direction: str | None

    @property
    def places(self) -> int:
        """How many indices of a stack the names take."""
        return _places(self.part if self.own is None else self.own)

    def at(self, index: tuple[int, ...] | None) -> Prefixes:
        """The names for one slice, or with None for a tensor that holds them all."""

        def filled(name: str) -> str:
            if index is None:
                return dotted(*(level for level in name.split(".") if level != _IMPLIED))
            numbers = map(str, index)
            return re.sub(f"[{_STATED}{_IMPLIED}]", lambda _: next(numbers, ""), name)

        own = None if self.own is None else filled(self.own)
        return Prefixes(filled(self.layer), filled(self.part), own, self.direction)


def dotted(*levels: str) -> str:
    """Join the levels of a name, any of which may be empty."""
    return ".".join(filter(None, levels))


def prefixes_of(root: Node, path: str, renames: Renames) -> Prefixes:
    """Follow `path` down from the root, renaming level by level."""
    node: Node | None = root
    names = path.split("/") if path else []
    here = prefix = layer = part = ""
    stacks, direction, parent, renamed = 0, None, None, None
    for name in ["", *names]:
        if name:
            node = None if node is None else node.children.get(name)
        here, part = join(here, name), prefix
        renamed = renames.get(here)
        prefix = dotted(prefix, canonical(name)) if renamed is None else _renamed(renamed, prefix)
        while node is not None and node.wrappers:
            stacks += isinstance(node.spec, Repeat)
            if isinstance(node.spec, Repeat) and _places(prefix) < stacks:
                prefix = dotted(prefix, _IMPLIED)
            node = node.children[""]
        if node is not None and isinstance(node.spec, Layer):
            layer, direction = prefix, name if isinstance(parent, Bidirectional) else None
            parent = node.spec
    return Prefixes(layer, part, None if renamed is None else prefix, direction)


def _renamed(to: str, outer: str) -> str:
    to = re.sub(r"\{\w*\}", _STATED, canonical(to))
    return dotted(outer, to[1:].strip(".")) if to.startswith("*") else to.strip(".")


def _places(name: str) -> int:
    return name.count(_STATED) + name.count(_IMPLIED)
