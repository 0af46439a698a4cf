"""The wiring of a spec, as its layers describe it."""

import functools
from collections.abc import Callable

from jaxnet_init.core.foreign import Foreign
from jaxnet_init.core.node import Node
from jaxnet_init.core.param import Param
from jaxnet_init.core.paths import is_collection, join
from jaxnet_init.core.spec import Layer, Wrapper, leaves_unsaid
from jaxnet_init.core.wiring import Signal, Wiring


def wiring_of(root: Node, are_apart: Callable[[str], bool] = lambda _: False) -> Wiring:
    """With paths within `root`. Each layer starts with a signal whose source is (path, node).

    The items of a dict or a list count as a series, unless `are_apart` is true of its path.
    """
    unclear: dict[str, None] = {}

    def through(node: Node, path: str, x: Signal) -> Signal:
        def part(name: str, x: Signal) -> Signal:
            return through(node.children[name], join(path, name), x)

        spec = node.spec
        if isinstance(spec, Param):
            return Signal("weights", [x], [path]) if spec.role == "weight" else x
        weights = (param.role == "weight" for param in node.table.values())
        is_unsaid = isinstance(spec, Layer | Wrapper) and leaves_unsaid(spec, "wire")
        if is_unsaid and sum(weights) > node.is_leaf:
            unclear[path or type(spec).__name__] = None
        if isinstance(spec, Wrapper):
            return spec.wire(x, functools.partial(part, ""))
        if isinstance(spec, Foreign):
            return Signal("concat", spec.signals(x, path), loops=x.loops)
        if is_collection(spec) and are_apart(path):
            return Signal("concat", [part(name, x) for name in node.children] or [x])
        if node.is_layer:
            x = Signal("plain", [x], source=(path, node))
            if type(spec).wire is not Layer.wire:
                return spec.wire(x, part)
        return functools.reduce(lambda x, name: part(name, x), node.children, x)

    output = through(root, "", Signal(is_input=True))
    return Wiring([output], list(unclear))
