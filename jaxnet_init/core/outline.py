"""The one walk over a spec, and the trees of arrays that follow its shape."""

import collections
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

import jax

from jaxnet_init.base import checks
from jaxnet_init.base.errors import located
from jaxnet_init.base.runtime import collector_paused, is_eager
from jaxnet_init.core import ties
from jaxnet_init.core.param import Param, Tie
from jaxnet_init.core.paths import as_name, check_nesting, is_collection, items_of, join, rebuild
from jaxnet_init.core.spec import Layer, Spec, Wrapper, as_module, as_spec, innermost

type Table = dict[str, Param]

# How far a walk settles initializers: not at all, by name, or with weight files opened.
type Inits = Literal["ignored", "named", "loaded"]

# By a layer's path, a function that raises if the layer's input would be misread.
type InputChecks = Mapping[str, Callable[[jax.Array], None]]


class Site(NamedTuple):
    """A Param with the layer that declares it, if any, and its name there, such as `out/kernel`."""

    path: str
    param: Param
    layer: Layer | None
    name: str


class Node(NamedTuple):
    """A spec at its path. A wrapper has one child, with the empty name and the same path."""

    spec: Spec
    path: str
    children: dict[str, Node]
    table: Table  # by paths within the spec
    wrappers: int = 0  # counted from the layer outward

    @property
    def place(self) -> str:
        """What an error calls this node."""
        spec = innermost(self.spec)
        return self.path or (spec._title() if isinstance(spec, Layer) else "the spec")

    @property
    def unwrapped(self) -> Node:
        """The node under this one's wrappers."""
        return self.children[""].unwrapped if self.wrappers else self

    def sites(self) -> Iterator[Site]:
        """The rows of this node's table, with their layers."""
        for path, param in self.table.items():
            node, layer, start, names = self.unwrapped, None, 0, path.split("/")
            for depth, name in enumerate(names):
                if isinstance(node.spec, Layer):
                    layer, start = node.spec, depth
                if name not in node.children:  # a wrapper added it
                    break
                node = node.children[name].unwrapped
            yield Site(path, param, layer, "/".join(names[start:]))

    def descendants(self) -> Iterator[Node]:
        """This node and all below it."""
        yield self
        for child in self.children.values():
            yield from child.descendants()


class Outline:
    """A spec's nodes, and its Params by path in declaration order, after every wrapper's edit."""

    def __init__(self, spec: Spec, inits: Inits = "ignored") -> None:
        with collector_paused():
            self.root = walk(spec, inits=inits)
        stored = {path: p for path, p in self.root.table.items() if p.tie is None}
        self.params: Table = {path: p for path, p in stored.items() if p.role != "statistic"}
        self.statistics: Table = {path: p for path, p in stored.items() if p.role == "statistic"}
        self._sources: dict[str, tuple[str, Tie]] = {}
        for path, param in self.root.table.items():
            if (tie := param.tie) is not None:
                with located(path):
                    self._sources[path] = ties.find_source(path, param, tie, self.params), tie
        kinds = {type(node.spec): None for node in self.root.descendants() if node.wrappers}
        self.input_checks: InputChecks = {
            path: check for kind in kinds for path, check in kind._review(self.root, inits).items()
        }

    @classmethod
    def of(cls, spec: Spec) -> Outline:
        """The outline without initializers, which a layer or a wrapper keeps between calls."""
        if not isinstance(spec, Layer | Wrapper):
            return cls(spec)
        if "_outline" not in vars(spec):
            if not is_eager():  # a wrapper's edit may have left tracers in it
                return cls(spec)
            # Of a copy, since a circle of references would keep a checkpoint in memory.
            vars(spec)["_outline"] = cls(spec._unchecked())
        return vars(spec)["_outline"]

    def stored_sites(self) -> list[Site]:
        """The parameters and the statistics, without those that stand for another."""
        return [site for site in self.root.sites() if site.param.tie is None]

    def nest(self, values: Mapping[str, Any]) -> Any:
        """Turn values by path into a tree."""
        return _nest(self.root, values)

    def bind(self, stored: Mapping[str, jax.Array]) -> Any:
        """The tree that layers see: tied parameters filled in, and frozen ones without gradient."""
        table = self.root.table

        def seen(path: str, array: jax.Array) -> jax.Array:
            return jax.lax.stop_gradient(array) if table[path].frozen else array

        arrays = {path: seen(path, array) for path, array in stored.items()}
        for path, (source, tie) in self._sources.items():
            arrays[path] = seen(path, ties.borrow(arrays[source], table[source], table[path], tie))
        return self.nest(arrays)


def walk(spec: Spec, path: str = "", depth: int = 0, inits: Inits = "ignored") -> Node:
    """The node for a spec that lies at `path`."""
    if isinstance(spec, Param):
        return Node(spec, path, {}, {"": spec})
    check_nesting(depth)
    if isinstance(spec, Wrapper):
        inner = walk(spec.layer, path, depth + 1, inits)
        with located(inner.place):
            table = inner.table if inits == "ignored" else spec._with_inits(inner, inits)
            return Node(spec, path, {"": inner}, _edited(spec, table), inner.wrappers + 1)
    node = Node(spec, path, {}, {})
    with located(node.place):
        parts = _parts(spec)
    for name, part in parts.items():
        child = node.children[name] = walk(part, join(path, name), depth + 1, inits)
        node.table.update({join(name, subpath): param for subpath, param in child.table.items()})
    return node


@dataclasses.dataclass
class _Group:
    """A dict among a layer's parts. Unlike a dict of specs, it keeps its declared order."""

    parts: Mapping[str, Spec]


def _parts(spec: Spec) -> Mapping[str, Spec]:
    if is_collection(spec):
        return items_of(spec)
    parts = spec.parts if isinstance(spec, _Group) else as_spec(spec, "the value").parts()
    if not isinstance(parts, Mapping):
        raise TypeError(
            f"parts() returned {checks.brief(parts)}; return a dict of Params and layers"
        )
    for name, part in parts.items():
        as_name(name, "a part's name")
        members = part.values() if isinstance(part, Mapping) else [part]
        if not all(isinstance(innermost(member), Param) for member in members):
            as_module(part, f"part {name!r}")
    return {name: _Group(p) if isinstance(p, Mapping) else p for name, p in parts.items()}


def _edited(wrapper: Wrapper, table: Table) -> Table:
    edited = wrapper.edit(dict(table))
    if not isinstance(edited, dict) or not all(isinstance(p, Param) for p in edited.values()):
        raise TypeError(
            f"{type(wrapper).__name__}.edit returned {checks.brief(edited)}; return {{path: Param}}"
        )
    return edited


def _nest(node: Node | None, values: Mapping[str, Any]) -> Any:
    """`node` is None below a path that a wrapper added."""
    if "" in values:
        return values[""]
    node = None if node is None else node.unwrapped
    shares: dict[str, dict[str, Any]] = collections.defaultdict(dict)
    for path, value in values.items():
        name, _, rest = path.partition("/")
        shares[name][rest] = value
    children = {} if node is None else node.children
    if node is not None and is_collection(node.spec):
        return rebuild(node.spec, [_nest(child, shares[name]) for name, child in children.items()])
    return {name: _nest(children.get(name), share) for name, share in shares.items()}
