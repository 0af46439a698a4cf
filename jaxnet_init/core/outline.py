"""The one walk over a spec, and the mapping between its paths and nested trees of arrays."""

import collections
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax

from jaxnet_init.base import checks
from jaxnet_init.base.errors import listing, located
from jaxnet_init.core.param import Param
from jaxnet_init.core.paths import as_name, check_nesting, is_collection, items_of, join, rebuild
from jaxnet_init.core.spec import Layer, Spec, Wrapper, as_module, as_spec, innermost

Table = dict[str, Param]


class Node(NamedTuple):
    """A spec at its path. A wrapper has one child, with the empty name and the same path."""

    spec: Spec
    path: str
    children: dict[str, "Node"]
    wrappers: int = 0  # counted from the layer outward

    @property
    def place(self) -> str:
        """What an error calls this node."""
        spec = innermost(self.spec)
        return self.path or (spec._title() if isinstance(spec, Layer) else "the spec")

    def descendants(self) -> Iterator["Node"]:
        """This node and all below it."""
        yield self
        for child in self.children.values():
            yield from child.descendants()


class Outline:
    """A spec's nodes, and its Params by path in declaration order, after every wrapper's edit."""

    def __init__(self, spec: Spec) -> None:
        self.root, table = _walk(spec, "", 0)
        self.params: Table = {path: p for path, p in table.items() if p.role != "statistic"}
        self.statistics: Table = {path: p for path, p in table.items() if p.role == "statistic"}

    def nest(self, values: Mapping[str, Any]) -> Any:
        """Turn values by path into a tree."""
        return _nest(self.root, values)


def read(tree: Any, table: Table, name: str) -> dict[str, Any]:
    """Turn a tree into arrays by path, in the table's order, or say all that does not fit."""
    found = dict(_leaves(tree, "", 0))
    problems = []
    if missing := [path for path in table if path not in found]:
        problems.append(f"lacks {listing(missing)}")
    if "" in found and "" not in table:
        problems.append(f"is {checks.brief(found.pop(''))}, not a tree of arrays")
    if extra := [path for path in found if path not in table]:
        problems.append(f"has no place for {listing(extra)}")
    misshapen = [
        f"has {checks.brief(found[path])} at {path!r}, where shape {param.shape} belongs"
        for path, param in table.items()
        if path in found and getattr(found[path], "shape", None) != param.shape
    ]
    if problems or misshapen:
        more = [f"has {len(misshapen) - 8} more wrong shapes"] if len(misshapen) > 8 else []
        raise ValueError(
            f"{name} does not fit the spec: it {'; '.join(problems + misshapen[:8] + more)}. "
            "Pass a tree made for this spec"
        )
    return {path: found[path] for path in table}


def _walk(spec: Spec, path: str, depth: int) -> tuple[Node, Table]:
    """The node for `spec`, and its table by paths within it."""
    if isinstance(spec, Param):
        return Node(spec, path, {}), {"": spec}
    check_nesting(depth)
    if isinstance(spec, Wrapper):
        inner, table = _walk(spec.layer, path, depth + 1)
        with located(inner.place):
            return Node(spec, path, {"": inner}, inner.wrappers + 1), _edited(spec, table)
    node, table = Node(spec, path, {}), {}
    with located(node.place):
        parts = _parts(spec)
    for name, part in parts.items():
        node.children[name], inside = _walk(part, join(path, name), depth + 1)
        table.update({join(name, subpath): param for subpath, param in inside.items()})
    return node, table


def _parts(spec: Spec) -> Mapping[str, Spec]:
    if is_collection(spec):
        return items_of(spec)
    parts = as_spec(spec, "the value").parts()
    if not isinstance(parts, Mapping):
        raise TypeError(
            f"parts() returned {checks.brief(parts)}; return a dict of Params and layers"
        )
    for name, part in parts.items():
        as_name(name, "a part's name")
        if not isinstance(innermost(part), Param):
            as_module(part, f"part {name!r}")
    return parts


def _edited(wrapper: Wrapper, table: Table) -> Table:
    edited = wrapper.edit(table)
    if not isinstance(edited, dict) or not all(isinstance(p, Param) for p in edited.values()):
        raise TypeError(
            f"{type(wrapper).__name__}.edit returned {checks.brief(edited)}; return {{path: Param}}"
        )
    return edited


def _nest(node: Node | None, values: Mapping[str, Any]) -> Any:
    """`node` is None below a path that a wrapper added."""
    if "" in values:
        return values[""]
    while node is not None and node.wrappers:
        node = node.children[""]
    shares: dict[str, dict[str, Any]] = collections.defaultdict(dict)
    for path, value in values.items():
        name, _, rest = path.partition("/")
        shares[name][rest] = value
    children = {} if node is None else node.children
    if node is not None and is_collection(node.spec):
        return rebuild(node.spec, [_nest(child, shares[name]) for name, child in children.items()])
    return {name: _nest(children.get(name), share) for name, share in shares.items()}


def _leaves(tree: Any, path: str, depth: int) -> Iterator[tuple[str, Any]]:
    if isinstance(tree, jax.Array) or not is_collection(tree):
        yield path, tree
        return
    check_nesting(depth)
    for name, item in items_of(tree).items():
        yield from _leaves(item, join(path, name), depth + 1)
