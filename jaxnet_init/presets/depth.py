"""How a network's weight layers are arranged: its depth, and its residual branches."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from jaxnet_init.containers.bidirectional import Bidirectional
from jaxnet_init.containers.branches import Parallel, Residual
from jaxnet_init.containers.repeat import Repeat
from jaxnet_init.core.outline import Node
from jaxnet_init.core.param import Param
from jaxnet_init.core.paths import join
from jaxnet_init.layers.attention import MultiHeadAttention
from jaxnet_init.layers.recurrent import Recurrent


class Chain(NamedTuple):
    """The weight layers that a signal crosses in turn, and the paths of the last ones."""

    depth: int
    last: list[str]


class Branch(NamedTuple):
    """A residual branch, how many copies of it a stack makes, and the parameters in it."""

    path: str
    chain: Chain
    copies: int
    members: Sequence[str]


class Network(NamedTuple):
    """What a preset may ask about the whole model. Few do, so nothing is worked out before."""

    chain: Callable[[], Chain]
    branches: Callable[[], Iterable[Branch]]


def chain(node: Node, path: str = "") -> Chain:
    """Follow the signal through a node. A stack or a recurrence has no last layer of its own."""
    spec = node.spec
    if node.wrappers:
        inner = chain(node.children[""], path)
        return Chain(inner.depth * spec.n, []) if isinstance(spec, Repeat) else inner
    if isinstance(spec, Param):
        return Chain(1, [path]) if spec.role == "weight" else Chain(0, [])
    if isinstance(spec, MultiHeadAttention):
        return Chain(2, [join(path, "out/kernel")])
    if isinstance(spec, Recurrent):
        return Chain(1, [])
    parts = [chain(child, join(path, name)) for name, child in node.children.items()]
    if not (parts := [part for part in parts if part.depth]):
        return Chain(0, [])
    if isinstance(spec, Residual | Parallel | Bidirectional):
        is_sum = not isinstance(spec, Residual) and spec.merge != "mul"
        lasts = [path for part in parts for path in part.last] if is_sum else []
        return Chain(max(part.depth for part in parts), lasts)
    return Chain(sum(part.depth for part in parts), parts[-1].last)


def branches(node: Node, path: str = "", copies: int = 1) -> Iterator[Branch]:
    """Every residual branch that has weights, outer ones first."""
    if isinstance(node.spec, Residual):
        body = join(path, "body")
        if (inside := chain(node.children["body"], body)).depth:
            members = [join(body, inner) for inner in node.children["body"].table]
            yield Branch(body, inside, copies, members)
    copies *= node.spec.n if isinstance(node.spec, Repeat) else 1
    for name, child in node.children.items():
        yield from branches(child, join(path, name), copies)
