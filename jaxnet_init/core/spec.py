"""The specs that have a forward pass, `Layer` and `Wrapper`, and what counts as a spec."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar

import jax
import numpy as np

from jaxnet_init.base import checks
from jaxnet_init.base.types import PyTree
from jaxnet_init.base.values import Value, leaf, static
from jaxnet_init.core.context import Context
from jaxnet_init.core.node import Inits, InputChecks, Node, Table
from jaxnet_init.core.param import Param
from jaxnet_init.core.paths import as_name, check_nesting, is_collection, items_of, rebuild
from jaxnet_init.core.selectors import SelectableTable
from jaxnet_init.core.wiring import Signal, Through
from jaxnet_init.initializers.protocol import Initializer

type Spec = Param | Layer | Wrapper | Mapping[str, Spec] | Mapping[int, Spec] | Sequence[Spec]

type Cache = dict[str, jax.Array]

MOST_LAYERS = 100_000


class Sealed[Held: Value]:
    """A spec as one hashable object, for a library that must not look at the arrays inside."""

    def __init__(self, spec: Held) -> None:
        self.spec = spec

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sealed) and self.spec == other.spec

    def __hash__(self) -> int:
        return hash(self.spec)


class _Module(Value):
    """A spec with a forward pass."""

    # How many times each spec among its fields is a part of it.
    child_copies: ClassVar[int] = 1

    # Whether it only arranges other layers. `unwrap` stops at such a wrapper, as at `Repeat`.
    is_container: ClassVar[bool] = False

    # Whether `ComputeDtype` casts its output and not its parameters, which would lose too much.
    is_precise: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_nesting(self._nesting)
        if self._layers > MOST_LAYERS:
            raise ValueError(
                f"{self._title()} holds more than {MOST_LAYERS:,} layers; "
                "put those that are alike in a jx.Repeat"
            )

    @functools.cached_property
    def _layers(self) -> int:
        """Itself and all inside it. A few nested containers can double that many times over."""
        return 1 + self.child_copies * sum(item._layers for item in self._inside)

    @functools.cached_property
    def _inside(self) -> list[_Module]:
        fields = [getattr(self, field.name) for field in self._fields]
        inside = jax.tree.leaves(fields, is_leaf=lambda value: isinstance(value, Value))
        return [item for item in inside if isinstance(item, _Module)]

    @functools.cached_property
    def _nesting(self) -> int:
        return max((item._nesting + 1 for item in self._inside), default=0)

    @property
    def __fn_or_cls__(self) -> Sealed[_Module]:
        """What `flax.linen.jit` keys its cache by. It would else iterate over supplied arrays."""
        return Sealed(self)

    @property
    def may_draw(self) -> bool:
        """Whether its own `forward` might ask for a key, as any that a user wrote might."""
        return not type(self).forward.__module__.startswith("jaxnet_init.")

    def forward(self, params: PyTree, x: PyTree, ctx: Context) -> PyTree:
        """Compute the output for `x`, given this spec's own parameters."""
        raise NotImplementedError(
            f"{type(self).__name__} must define forward(self, params, x, ctx)"
        )

    def init_cache(self, batch: int, length: int, dtype: np.dtype) -> Cache:
        """Return `{name: array}` for what it keeps between the pieces of a sequence, or `{}`.

        `forward` reads them with `ctx.cached` and sets them with `ctx.keep`. A spec of your own has
        to define this before it runs in pieces. One that looks ahead should raise.
        """
        return {}

    def check_cache(self, cache: Cache) -> None:
        """Raise if its cache has overflowed. Only a call outside any trace asks, after each piece.

        The arrays have the leading axes of any `Repeat` around this spec.
        """

    def _cache_around(self, inside: Callable[[np.dtype], Cache], dtype: np.dtype) -> Cache:
        """The empty caches of the specs inside it."""
        return inside(dtype)


class Layer(_Module):
    """Subclass this for a layer or a container: declare its parts, and write its forward pass.

    Annotated fields become constructor arguments. They are static unless marked with `leaf`.

    Attributes:
        name: its name in paths. Without one, a container calls it by its type and a count.

    >>> class Gain(jx.Layer):
    ...     features: int
    ...
    ...     def parts(self):
    ...         return {"scale": jx.Param((self.features,), role="scale")}
    ...
    ...     def forward(self, params, x, ctx):
    ...         return x * params["scale"]
    >>> jx.param_keys(jx.Sequential(Gain(3), Gain(3, name="last")))
    ['gain_0/scale', 'last/scale']
    """

    name: str | None = static(default=None, check=as_name, kw_only=True)

    def parts(self) -> Mapping[str, Spec]:
        """Name this layer's Params and child specs, in order."""
        return {}

    def wire(self, x: Signal, through: Through) -> Signal:
        """Say how the signal runs through the parts, for presets that scale by depth.

        Write it as `forward`, with `through(name, x)` for a part, and `+` and `*` to combine
        signals. A layer with at most one kernel and no child that has any need not define it.
        """
        raise NotImplementedError

    @property
    def _activation(self) -> str | None:
        """The name of the activation function that this layer is, for reports."""
        return None

    def _title(self) -> str:
        return type(self).__name__ + ("" if self.name is None else f" {self.name!r}")


def as_spec(value: object, name: str, depth: int = 0) -> Spec:
    """Check a spec, and copy its dicts and lists so that their owner cannot change it."""
    check_nesting(depth)
    if isinstance(value, Param | Layer | Wrapper):
        return value
    if not is_collection(value):
        raise TypeError(f"{name} is {checks.brief(value)}, not a spec; {_repair(value)}")
    items = (as_spec(item, f"an item of {name}", depth + 1) for item in items_of(value).values())
    return rebuild(value, list(items))


def as_module(value: object, name: str) -> Layer | Wrapper:
    """Check a spec that has to have a forward pass."""
    if isinstance(value, Layer | Wrapper) and isinstance(innermost(value), Layer):
        return value
    repair = "chain layers with jx.Sequential(*layers)" if is_collection(value) else _repair(value)
    raise TypeError(f"{name} is {checks.brief(value)}, which has no forward pass; {repair}")


def _repair(value: object) -> str:
    if isinstance(value, type):
        return f"pass an instance: {value.__name__}(...)"
    is_flax = any(kind.__module__.startswith("flax.") for kind in type(value).__mro__)
    if is_flax or hasattr(value, "init"):
        return "make a spec of the model with jx.adopt(fn, params, x)"
    if isinstance(value, str) or callable(value):
        return "wrap an activation in jx.Activation(...), or subclass jx.Layer"
    return "pass a layer such as jx.Dense(4, 2)"


class Wrapper(_Module):
    """Subclass this to edit another spec's Params, its forward pass, or both.

    A wrapper adds no level to paths, so wrapping changes neither a checkpoint nor a random draw.

    Attributes:
        layer: the spec that is wrapped.

    >>> class Zeroed(jx.Wrapper):
    ...     def edit(self, table):
    ...         return {path: p.replace(init=jx.initializers.zeros) for path, p in table.items()}
    >>> jx.init(Zeroed(jx.Dense(1, 2)), jax.random.key(0))["kernel"].tolist()
    [[0.0, 0.0]]
    """

    layer: Spec = leaf(check=as_spec)

    @property
    def _wrapped(self) -> Spec:
        """The spec that runs inside it."""
        return self.layer

    def edit(self, table: SelectableTable) -> Table:
        """Change, add to or drop the wrapped spec's Params, given by their paths within it.

        `table.select(where)` gives the paths that selectors match.
        """
        return table

    def choose_inits(self, inner: Node, *, load: bool) -> Mapping[str, Initializer]:
        """Choose initializers by path. Unlike `edit`, this is not called to run the spec.

        `load` is true if values are about to be made, and false if they are only described.
        """
        return {}

    def finish_init(
        self, node: Node, values: Mapping[str, jax.Array], loaded: set[str]
    ) -> Mapping[str, jax.Array]:
        """Return first values that depend on the drawn ones, by path within this wrapper's `node`.

        `values` have the leading axes of any stack around the wrapper. `loaded` has the paths whose
        values come from a source outside it.
        """
        return {}

    @property
    def supplies_values(self) -> bool:
        """Whether `choose_inits` may choose given values, which `reinit` and `lsuv` keep."""
        return False

    @classmethod
    def review(cls, root: Node, inits: Inits) -> InputChecks:
        """Look over a whole spec that holds such wrappers, and raise if they do not fit into it.

        Return, by a layer's path, any check that needs that layer's input.
        """
        return {}

    def wire(self, x: Signal, through: Callable[[Signal], Signal]) -> Signal:
        """Say how the signal runs through the wrapped spec, as `Layer.wire` does for parts."""
        return through(x)

    def forward(self, params: PyTree, x: PyTree, ctx: Context) -> PyTree:
        """Run the wrapped layer. Call this through `super()` with whatever you change."""
        return ctx.call_wrapped(params, x)


def leaves_unsaid(spec: Layer | Wrapper, method: str) -> bool:
    """Whether a user wrote its forward pass, and not this method to go with that."""
    owner = next(kind for kind in type(spec).__mro__ if vars(kind).keys() & {"forward", method})
    return method not in vars(owner) and not owner.__module__.startswith("jaxnet_init.")


def looks_ahead(why: str) -> ValueError:
    """The error of a layer that cannot run in pieces. `why` ends with the repair."""
    return ValueError(f"this layer cannot run in pieces, since {why}")


def unwrap(spec: Spec) -> Spec:
    """Strip the wrappers around a spec, or around each spec in a dict, list or tuple.

    A container, `Repeat` too, comes back with its children as they are.

    Args:
        spec: any spec.

    >>> jx.unwrap(jx.Frozen(jx.Frozen(jx.Dense(4, 2))))
    Dense(4, 2)
    """
    spec = as_spec(spec, "spec")
    while isinstance(spec, Wrapper) and not spec.is_container:
        spec = spec.layer
    if is_collection(spec):
        return rebuild(spec, [unwrap(item) for item in items_of(spec).values()])
    return spec


def name_of(spec: Spec) -> str | None:
    """A spec's name, or else that of what it wraps."""
    while getattr(spec, "name", None) is None and isinstance(spec, Wrapper):
        spec = spec.layer
    return getattr(spec, "name", None)


def innermost(spec: Spec) -> Spec:
    """What lies under a chain of wrappers."""
    while isinstance(spec, Wrapper):
        spec = spec.layer
    return spec
