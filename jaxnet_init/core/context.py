"""What a forward pass knows beyond its parameters and its input."""

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol, Self

import jax
from jax.extend.core import get_opaque_trace_state

from jaxnet_init.base.errors import located, suggest
from jaxnet_init.core.masks import Mask
from jaxnet_init.core.outline import InputChecks, Node
from jaxnet_init.core.param import Param
from jaxnet_init.core.paths import join
from jaxnet_init.core.trees import map_by_path
from jaxnet_init.random.keys import Keys


@dataclasses.dataclass
class Effects:
    """What running a layer gives besides its output.

    Attributes:
        mask: the output's mask.
        statistics: new values, by path.
        ended_time: whether the time axis was reduced away.
        observed: for an observer, each child's output and the trace that it belongs to.
    """

    mask: Mask = None
    statistics: dict[str, jax.Array] = dataclasses.field(default_factory=dict)
    ended_time: bool = False
    observed: list[tuple[Any, Any]] = dataclasses.field(default_factory=list)


class Observer(Protocol):
    """A pytree that sees every output, for reports. A `Repeat` scans over its leaves."""

    def observe(self, node: Node, earlier: Any, output: Any, mask: Mask) -> Any:
        """Return the output unchanged. `earlier` has the input and the children's outputs."""

    def inside(self, node: Node) -> Self:
        """The part of this observer that the node needs."""


@dataclasses.dataclass(frozen=True)
class Context:
    """The `ctx` of `forward`: one layer's view of the current call.

    Attributes:
        train: whether dropout is on and statistics move.
        mask: None, or bools over the input's leading axes that are true on real values:
            (batch, time), or (batch,) where time is gone.
    """

    _node: Node
    train: bool
    mask: Mask = None
    _keys: tuple[dict[str, int], Keys] | None = None
    effects: Effects = dataclasses.field(default_factory=Effects)
    _observer: Observer | None = None
    _in_loop: bool = False
    _input_checks: InputChecks = frozendict()

    @property
    def path(self) -> str:
        """This layer's path."""
        return self._node.path

    def call(self, name: str, params: Any, x: Any) -> Any:
        """Run the child called `name`. `params` are the caller's; the child gets its share."""
        children = self._node.children
        if name not in children:
            raise ValueError(f"no part is called {name!r}; {suggest(name, children)}")
        return self.run(children[name], params.get(name, {}), x)

    def call_wrapped(self, params: Any, x: Any) -> Any:
        """Run the layer inside this wrapper."""
        return self.run(self._node.children[""], params, x)

    def run(self, node: Node, params: Any, x: Any) -> Any:
        """Run a node and take on its effects. Every forward pass goes through here."""
        inner = self.replace(_node=node, effects=Effects(self.mask))
        with located(node.place):
            if node.path in self._input_checks and not node.wrappers:
                self._input_checks[node.path](x)
            output = node.spec.forward(params, x, inner)
        self.absorb(inner.effects)
        if self._observer is None:
            return output
        # What a child gave inside a scan of the layer's own is gone by now.
        trace = get_opaque_trace_state()
        earlier = [x, *(y for made_in, y in inner.effects.observed if made_in == trace)]
        output = self._observer.observe(node, earlier, output, inner.output_mask)
        self.effects.observed.append((trace, output))
        return output

    def absorb(self, effects: Effects) -> None:
        """Make a child's effects this layer's own."""
        self.effects.mask = effects.mask
        self.effects.statistics.update(effects.statistics)
        self.effects.ended_time |= effects.ended_time

    def replace(self, **changes: Any) -> Self:
        """Return a context with another `train` or `mask`, to call children with."""
        if unknown := changes.keys() - vars(self).keys():
            raise TypeError(f"a context has no field {min(unknown)!r}; pass train= or mask=")
        changed = object.__new__(type(self))  # several times quicker than `dataclasses.replace`
        vars(changed).update(vars(self), **changes)
        return changed

    @property
    def has_key(self) -> bool:
        """Whether the call was given a key."""
        return self._keys is not None

    def key(self) -> jax.Array:
        """This layer's own key, the same on every request: for a layer, `key_for(key, path)`."""
        if self._keys is None:
            raise ValueError(
                "this layer draws random numbers, but key is None; "
                "pass key= to apply, or in Flax an RNG stream called 'dropout'"
            )
        rows, keys = self._keys
        return keys[rows[_stream(self._node)]]

    def with_key(self, key: jax.Array | None) -> Self:
        """Return a context in which this layer and all inside it derive their keys from `key`."""
        if key is None:
            return self.replace(_keys=None)
        nodes = (node for node in self._node.descendants() if not isinstance(node.spec, Param))
        rows = {_stream(node): row for row, node in enumerate(nodes)}
        return self.replace(_keys=(rows, Keys.for_paths(key, list(rows))))

    def update(self, name: str, value: jax.Array) -> None:
        """Set the next value of one of this layer's statistics, if training."""
        if self.train:
            self.effects.statistics[join(self.path, name)] = value

    def map_params(self, function: Callable[[str, Param, jax.Array], Any], params: Any) -> Any:
        """Replace each array of `params` by `function(path within this spec, Param, array)`."""
        table = self._node.table
        return map_by_path(
            lambda path, array: function(path, table[path], array) if path in table else array,
            params,
        )

    @property
    def output_mask(self) -> Mask:
        """The mask that this layer will pass on: the last child's, or else its input's."""
        return self.effects.mask

    def pass_mask(self, mask: Mask) -> None:
        """Pass on another mask, because the output's steps are not the input's."""
        self.effects.mask = mask

    def end_time(self) -> None:
        """Say that the output has no time axis. Examples without a real step stay masked."""
        mask = self.output_mask
        self.pass_mask(None if mask is None else mask.any(tuple(range(1, mask.ndim))))
        self.effects.ended_time = True


def _stream(node: Node) -> str:
    # Wrappers share their layer's path. No real path ends in a slash, so these never collide.
    return node.path + "/" * node.wrappers
