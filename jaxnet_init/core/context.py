"""What a forward pass knows beyond its parameters and its input."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxnet_init.base import checks
from jaxnet_init.base.errors import located, suggest
from jaxnet_init.base.runtime import is_eager
from jaxnet_init.base.types import PyTree
from jaxnet_init.core import marks
from jaxnet_init.core.masks import Mask
from jaxnet_init.core.node import InputChecks, Node
from jaxnet_init.core.param import Param
from jaxnet_init.core.paths import join
from jaxnet_init.core.precision import cast, cast_own
from jaxnet_init.core.side_inputs import SideInputs
from jaxnet_init.core.trees import map_by_path
from jaxnet_init.random.keys import Keys


@dataclasses.dataclass
class Effects:
    """What running a layer gives besides its output.

    Attributes:
        mask: the output's mask.
        statistics: new values, by path.
        ended_time: whether the time axis was reduced away.
        cache: the arrays for the next piece of the sequence, by path.
    """

    mask: Mask = None
    statistics: dict[str, jax.Array] = dataclasses.field(default_factory=dict)
    ended_time: bool = False
    cache: dict[str, jax.Array] = dataclasses.field(default_factory=dict)


class Arguments(NamedTuple):
    """What a call was given besides its first input.

    Attributes:
        inputs: more inputs by position, which only adopted models take.
        named: the side inputs.
        params: as they were passed, perhaps in a model's own form.
        has_state: whether the statistics were passed apart from those.
        cache: its arrays by path, if the input is one piece of a sequence.
    """

    inputs: tuple[PyTree, ...] = ()
    named: Mapping[str, PyTree] = frozendict()
    params: PyTree = None
    has_state: bool = True
    cache: Mapping[str, jax.Array] | None = None


@dataclasses.dataclass(frozen=True)
class Context:
    """The `ctx` of `forward`: one layer's view of the current call.

    Attributes:
        node: this layer, with its path, its children and its table of Params.
        train: whether dropout is on and statistics move.
        mask: None, or bools over the input's leading axes that are true on real values:
            (batch, time), or (batch,) where time is gone.
        effects: what this layer has given so far besides its output.
        frozen: the paths that `Frozen` has reached. A layer with no others runs as in inference.
        in_loop: whether this lies in a scan, where a convolution takes a form that is quicker.
        transposed: the paths of the parameters that `Tied` has transposed.
        arguments: all else that the call was given, for the library's own use.
        inputs: the side inputs, by name. Reading one that was not passed is an error.
        dtype: what a `ComputeDtype` around this layer asks for, or None. The layer's input and
            parameters have been cast to it already.
    """

    node: Node
    train: bool
    mask: Mask = None
    effects: Effects = dataclasses.field(default_factory=Effects)
    frozen: frozenset[str] = frozenset()
    in_loop: bool = False
    transposed: frozenset[str] = frozenset()
    inputs: SideInputs = dataclasses.field(default_factory=lambda: SideInputs({}))
    dtype: np.dtype | None = None
    arguments: Arguments = Arguments()  # noqa: RUF009
    _keys: tuple[jax.Array, dict[str, int], Keys] | None = None
    _input_checks: InputChecks = frozendict()

    @property
    def path(self) -> str:
        """This layer's path."""
        return self.node.path

    @property
    def is_frozen(self) -> bool:
        """Whether `Frozen` has reached all of this layer's parameters and statistics."""
        table = self.node.table if self.frozen else ()
        return bool(table) and all(join(self.path, path) in self.frozen for path in table)

    def call(self, name: str, params: PyTree, x: PyTree) -> PyTree:
        """Run the child called `name`. `params` are the caller's; the child gets its own part."""
        children = self.node.children
        if name not in children:
            raise ValueError(f"no part is called {name!r}; {suggest(name, children)}")
        return self.run(children[name], params.get(name, {}), x)

    def call_wrapped(self, params: PyTree, x: PyTree) -> PyTree:
        """Run the layer inside this wrapper."""
        return self.run(self.node.children[""], params, x)

    def run(self, node: Node, params: PyTree, x: PyTree) -> PyTree:
        """Run a node and take on its effects. Every forward pass goes through here."""
        inner = self.replace(node=node, effects=Effects(self.mask))
        if inner.train and inner.is_frozen:
            inner = inner.replace(train=False)
        with located(node.place):
            if node.is_layer and node.path in self._input_checks:
                self._input_checks[node.path](x)
            if node.is_layer and not is_eager():
                output = inner._traced_forward(params, x)
            else:
                output = inner._forward(params, x)
            self.absorb(inner.effects)
        return output

    def _forward(self, params: PyTree, x: PyTree) -> PyTree:
        """The spec's own `forward`, in the dtype that is asked for."""
        spec, dtype = self.node.spec, self.dtype
        if dtype is None or not self.node.is_layer:
            return spec.forward(params, x, self)
        x = cast(x, dtype) if self.node.is_leaf or not self.node.children else x
        if spec.is_precise:
            return cast(spec.forward(params, x, self), dtype)
        return spec.forward(cast_own(self.node, params, dtype), x, self)

    def _traced_forward(self, params: PyTree, x: PyTree) -> PyTree:
        """In a scope with the layer's name, and with the marks that reports go by."""
        layer, is_leaf = self.node.spec, self.node.is_leaf
        if is_leaf:
            marks.mark(marks.Mask(), self.mask)
        name = self.path.rpartition("/")[2] or type(layer).__name__
        with marks.scope(name, marks.Inside() if is_leaf else None):
            output = self._forward(params, x)
        if not is_leaf:
            return output
        if output is x:  # or its gradient could not be told from that of the input
            output = jax.tree.map(lambda a: jnp.copy(a) if isinstance(a, jax.Array) else a, output)
        marks.mark(marks.Mask(), mask := self.output_mask)
        leaves, is_masked = tuple(self.node.table), mask is not None
        note = marks.Output(self.path, type(layer), layer._activation, leaves, is_masked)
        marks.mark(note, output)
        return output

    def apart(self) -> Self:
        """Return a context with `effects` of its own, for a step inside a scan or a `cond`.

        Return what they hold from the step, and hand that to `absorb` outside it.
        """
        return self.replace(effects=Effects(self.mask), in_loop=True)

    def absorb(self, effects: Effects) -> None:
        """Make a child's effects this layer's own."""
        self.effects.mask = effects.mask
        self.effects.statistics.update(effects.statistics)
        self.effects.ended_time |= effects.ended_time
        if effects.cache and not effects.cache.keys().isdisjoint(self.effects.cache):
            raise ValueError("this layer runs twice, but has one cache; use two layers and jx.Tied")
        self.effects.cache.update(effects.cache)

    def replace(self, **changes: object) -> Self:
        """Return a context with another `train` or `mask`, to call children with."""
        if unknown := changes.keys() - vars(self).keys():
            raise TypeError(f"a context has no field {min(unknown)!r}; pass train= or mask=")
        changed = object.__new__(type(self))  # several times quicker than `dataclasses.replace`
        vars(changed).update(vars(self), **changes)
        return changed

    def with_inputs(self, **inputs: PyTree) -> Self:
        """Return a context with more side inputs, to call children with."""
        return self.replace(inputs=self.inputs.adding(inputs))

    @property
    def has_cache(self) -> bool:
        """Whether the input is one piece of a sequence, as in `apply_with_cache`."""
        return self.arguments.cache is not None

    def cached(self, name: str) -> jax.Array:
        """One of the arrays of this layer's `init_cache`, as the last piece left it."""
        if (path := join(self.path, name)) not in (cache := self.arguments.cache or {}):
            raise ValueError(
                f"the cache has no {name!r}; return it from init_cache, and read it only if "
                "ctx.has_cache"
            )
        return cache[path]

    def keep(self, name: str, value: jax.Array) -> None:
        """Set one of this layer's cached arrays for the next piece. Its shape and dtype stay."""
        if jnp.shape(value) != (old := self.cached(name)).shape:
            raise ValueError(
                f"the cache's {name!r} would become {checks.brief(value)}; keep shape {old.shape}"
            )
        self.effects.cache[join(self.path, name)] = jnp.asarray(value, old.dtype)

    def without_cache(self) -> Self:
        """Return a context for children whose second axis is not the time of the sequence."""
        return self.replace(arguments=self.arguments._replace(cache=None))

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
        _, rows, keys = self._keys
        return keys[rows[_stream(self.node)]]

    def with_key(self, key: jax.Array | None) -> Self:
        """Return a context in which this layer and all inside it derive their keys from `key`."""
        if key is None:
            return self.replace(_keys=None)
        nodes = (node for node in self.node.descendants() if not isinstance(node.spec, Param))
        rows = {_stream(node): row for row, node in enumerate(nodes)}
        return self.replace(_keys=(key, rows, Keys.for_paths(key, list(rows))))

    def update(self, name: str, value: jax.Array) -> None:
        """Set the next value of one of this layer's statistics, if training."""
        if self.train and (path := join(self.path, name)) not in self.frozen:
            self.effects.statistics[path] = value

    def map_params(
        self, function: Callable[[str, Param, jax.Array], jax.Array], params: PyTree
    ) -> PyTree:
        """Replace each array of `params` by `function(path within this spec, Param, array)`."""
        table = self.node.table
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
