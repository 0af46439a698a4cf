"""The one walk over a spec, and the trees of arrays that follow its shape."""

import collections
import dataclasses
import functools
from collections.abc import Mapping
from typing import cast

from jaxnet_init.base import checks
from jaxnet_init.base.errors import located
from jaxnet_init.base.runtime import is_eager
from jaxnet_init.base.types import PyTree
from jaxnet_init.core.derived import Derivations
from jaxnet_init.core.foreign import Foreign
from jaxnet_init.core.node import Inits, InputChecks, Node, ParamInLayer, Table
from jaxnet_init.core.param import Param
from jaxnet_init.core.paths import as_name, check_nesting, is_collection, items_of, join, rebuild
from jaxnet_init.core.selectors import SelectableTable
from jaxnet_init.core.spec import Layer, Spec, Wrapper, as_module, as_spec, innermost
from jaxnet_init.initializers.given import Given


class Outline:
    """A spec's nodes, and its Params by path in declaration order, after every wrapper's edit.

    Attributes:
        params, statistics: what is stored.
        derive: from stored arrays by path, those that the layers see.
        models: the nodes of adopted models.
        others: by path, the leaves that those have besides parameters and statistics.
        cache_shapes: for each batch that has run in pieces, the shapes that a cache must have.
    """

    def __init__(self, spec: Spec, inits: Inits = "ignored") -> None:
        self.root = walk(spec, inits=inits)
        stored = {path: p for path, p in self.root.table.items() if p.is_stored}
        self.params: Table = {path: p for path, p in stored.items() if p.role != "statistic"}
        self.statistics: Table = {path: p for path, p in stored.items() if p.role == "statistic"}
        self.cache_shapes: dict[int, dict[str, tuple[int | None, ...]]] = {}
        self.derive = Derivations(self.root.table)
        nodes = list(self.root.descendants())
        self.wrappers: list[Wrapper] = [node.spec for node in nodes if node.wrappers]
        self.models = [node for node in nodes if isinstance(node.spec, Foreign)]
        self.others = {
            join(node.path, path): abstract
            for node in self.models
            for path, abstract in node.spec.others().items()
        }
        self.input_checks: InputChecks = {
            path: check
            for kind in {type(wrapper): None for wrapper in self.wrappers}
            for path, check in kind.review(self.root, inits).items()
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

    @functools.cached_property
    def supplied(self) -> list[str]:
        """The parameters whose values come from the user or from a file."""
        asks = any(wrapper.supplies_values for wrapper in self.wrappers)
        table = Outline(self.root.spec, "named").params if asks else self.params
        return [path for path, param in table.items() if isinstance(param.init, Given)]

    @property
    def spare(self) -> set[str]:
        """What a model's own form holds besides the parameters."""
        paths = self.statistics if self.models else ()
        return {*self.others, *paths}

    def stored_sites(self) -> list[ParamInLayer]:
        """The parameters and the statistics, without those that are only derived."""
        return [site for site in self.root.sites() if site.param.is_stored]

    def nest(self, values: Mapping[str, object]) -> PyTree:
        """Turn values by path into a tree."""
        return nest(self.root, values)


def walk(spec: Spec | _Group, path: str = "", depth: int = 0, inits: Inits = "ignored") -> Node:
    """The node for a spec that lies at `path`."""
    if isinstance(spec, Param):
        return Node(spec, path, {}, {"": spec}, path or "the spec")
    check_nesting(depth)
    if isinstance(spec, Wrapper):
        inner = walk(spec._wrapped, path, depth + 1, inits)
        with located(inner.place):
            table = _edited(spec, inner, inits)
        return Node(spec, path, {"": inner}, table, inner.place, wrappers=inner.wrappers + 1)
    place = path or (spec._title() if isinstance(spec, Layer) else "the spec")
    if isinstance(spec, Foreign):
        return Node(spec, path, {}, spec.table(), place, is_layer=True)
    with located(place):
        parts = _parts(spec)
    children = {
        name: walk(part, join(path, name), depth + 1, inits) for name, part in parts.items()
    }
    table = {join(name, at): p for name, child in children.items() for at, p in child.table.items()}
    if not isinstance(spec, Layer):
        return Node(spec, path, children, table, place)
    holds_layers = spec.is_container or any(c.unwrapped.is_layer for c in children.values())
    return Node(spec, path, children, table, place, is_layer=True, is_leaf=not holds_layers)


@dataclasses.dataclass
class _Group:
    """A dict among a layer's parts. Unlike a dict of specs, it keeps its declared order."""

    parts: Mapping[str, Spec]


def _parts(spec: Spec | _Group) -> Mapping[str, Spec | _Group]:
    if is_collection(spec):
        return items_of(spec)
    if not isinstance(spec, Layer | _Group):
        as_spec(spec, "the value")
    assert isinstance(spec, Layer | _Group)
    parts = spec.parts if isinstance(spec, _Group) else spec.parts()
    if not isinstance(parts, Mapping):
        raise TypeError(
            f"parts() returned {checks.brief(parts)}; return a dict of Params and layers"
        )
    for name, part in parts.items():
        as_name(name, "a part's name")
        members = part.values() if isinstance(part, Mapping) else [part]
        if not all(isinstance(innermost(member), Param) for member in members):
            as_module(part, f"part {name!r}")
    return {
        name: _Group(cast("Mapping[str, Spec]", p)) if isinstance(p, Mapping) else p
        for name, p in parts.items()
    }


def _edited(wrapper: Wrapper, inner: Node, inits: Inits) -> Table:
    table = SelectableTable(inner)
    if inits != "ignored":
        chosen = wrapper.choose_inits(inner, load=inits == "loaded")
        table.update({path: table[path]._unchecked(init=init) for path, init in chosen.items()})
    edited = wrapper.edit(table)
    if not isinstance(edited, dict) or not all(isinstance(p, Param) for p in edited.values()):
        raise TypeError(
            f"{type(wrapper).__name__}.edit returned {checks.brief(edited)}; return {{path: Param}}"
        )
    return {
        path: p._unchecked(derived=tuple(s.anchored(path, p) for s in p.derived))
        if p.derived
        else p
        for path, p in edited.items()
    }


def nest(node: Node | None, values: Mapping[str, object]) -> PyTree:
    """Values by path as a tree. `node` is None below an added path, and in an adopted model."""
    if "" in values:
        return values[""]
    node = None if node is None else node.unwrapped
    shares: dict[str, dict[str, object]] = collections.defaultdict(dict)
    for path, value in values.items():
        name, _, rest = path.partition("/")
        shares[name][rest] = value
    children = {} if node is None else node.children
    if node is not None and is_collection(node.spec):
        return rebuild(node.spec, [nest(child, shares[name]) for name, child in children.items()])
    return {name: nest(children.get(name), share) for name, share in shares.items()}
