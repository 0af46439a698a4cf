"""What a forward pass knows beyond its parameters and its input."""

import dataclasses
from typing import Any, Self

import jax

from jaxnet_init.base.errors import located, suggest
from jaxnet_init.core.outline import Node
from jaxnet_init.core.param import Param
from jaxnet_init.core.paths import join
from jaxnet_init.random.keys import Keys


@dataclasses.dataclass(frozen=True)
class Context:
    """The `ctx` of `forward`: one layer's view of the current call.

    Attributes:
        train: whether dropout is on and statistics move.
        mask: (batch, time), true on real steps, or None.
    """

    _node: Node
    train: bool
    mask: Any = None
    _keys: tuple[dict[str, int], Keys] | None = None
    _updates: dict[str, jax.Array] = dataclasses.field(default_factory=dict)

    @property
    def path(self) -> str:
        """This layer's path."""
        return self._node.path

    def call(self, name: str, params: Any, x: Any) -> Any:
        """Run the child called `name`. `params` are the caller's; the child gets its share."""
        children = self._node.children
        if name not in children:
            raise ValueError(f"no part is called {name!r}; {suggest(name, children)}")
        return self.replace(_node=children[name]).run(params.get(name, {}), x)

    def call_wrapped(self, params: Any, x: Any) -> Any:
        """Run the layer inside this wrapper."""
        return self.replace(_node=self._node.children[""]).run(params, x)

    def run(self, params: Any, x: Any) -> Any:
        """Run this context's own layer. Every forward pass goes through here."""
        with located(self._node.place):
            return self._node.spec.forward(params, x, self)

    def replace(self, **changes: Any) -> Self:
        """Return a context with another `train` or `mask`, to call children with."""
        return dataclasses.replace(self, **changes)

    def key(self) -> jax.Array:
        """This layer's own key, the same on every request: for a layer, `key_for(key, path)`."""
        if self._keys is None:
            raise ValueError("this layer draws random numbers, but key is None; pass key= to apply")
        rows, keys = self._keys
        return keys[rows[_stream(self._node)]]

    def with_key(self, key: jax.Array) -> Self:
        """Return a context in which this layer and all inside it derive their keys from `key`."""
        nodes = (node for node in self._node.descendants() if not isinstance(node.spec, Param))
        rows = {_stream(node): row for row, node in enumerate(nodes)}
        return self.replace(_keys=(rows, Keys.for_paths(key, list(rows))))

    def update(self, name: str, value: jax.Array) -> None:
        """Set the next value of one of this layer's statistics, if training."""
        if self.train:
            self._updates[join(self.path, name)] = value


def _stream(node: Node) -> str:
    # Wrappers share their layer's path. No real path ends in a slash, so these never collide.
    return node.path + "/" * node.wrappers
