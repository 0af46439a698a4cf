"""A spec at its place in a network, with the table of its Params."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

import jax

from jaxnet_init.base.values import Value
from jaxnet_init.core.param import Param

type Table = dict[str, Param]

# How far a walk settles initializers: not at all, by name, or with weight files opened.
type Inits = Literal["ignored", "named", "loaded"]

# By a layer's path, a function that raises if the layer's input would be misread.
type InputChecks = Mapping[str, Callable[[jax.Array], None]]


class ParamInLayer(NamedTuple):
    """A Param with the layer that declares it, if any, and its name there, such as `out/kernel`."""

    path: str
    param: Param
    layer: Value | None
    name: str


class Node(NamedTuple):
    """A spec at its path. A wrapper has one child, with the empty name and the same path.

    Attributes:
        table: the Params of this spec and of all inside it, by their paths within it.
        place: what an error calls this node.
        is_layer: whether the spec is a `Layer`, and so neither a wrapper nor a collection.
        is_leaf: whether it is a layer that holds no other, and so has a row in reports.
        wrappers: how many wrappers lie between this node and its layer, itself included.
    """

    spec: Any  # specs hand nodes to their hooks, so their type cannot be named here
    path: str
    children: dict[str, Node]
    table: Table
    place: str
    is_layer: bool = False
    is_leaf: bool = False
    wrappers: int = 0

    @property
    def unwrapped(self) -> Node:
        """The node under this one's wrappers."""
        return self.children[""].unwrapped if self.wrappers else self

    def sites(self) -> Iterator[ParamInLayer]:
        """The rows of this node's table, with their layers."""
        for path, param in self.table.items():
            node, layer, start, names = self.unwrapped, None, 0, path.split("/")
            for depth, name in enumerate(names):
                if node.is_layer:
                    layer, start = node.spec, depth
                if name not in node.children:  # a wrapper added it, or a model has it
                    break
                node = node.children[name].unwrapped
            yield ParamInLayer(path, param, *param._in_layer(layer, "/".join(names[start:])))

    def descendants(self) -> Iterator[Node]:
        """This node and all below it."""
        yield self
        for child in self.children.values():
            yield from child.descendants()
