"""One row of the table that every feature reads."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import jax.numpy as jnp
from jax.sharding import Sharding
from jax.typing import DTypeLike

from jaxnet_init import initializers
from jaxnet_init.base import checks
from jaxnet_init.base.checks import Scalar
from jaxnet_init.base.types import Shape
from jaxnet_init.base.values import Value, leaf, static
from jaxnet_init.constraints import Constraint, as_constraints
from jaxnet_init.initializers.protocol import Initializer, as_initializer
from jaxnet_init.initializers.target import Target

_DEFAULT_INITS: dict[str, Initializer] = {
    "weight": initializers.lecun_normal(),
    "bias": initializers.zeros,
    "scale": initializers.ones,
    "embedding": initializers.variance_scaling(1.0, "fan_in", "normal"),
    "statistic": initializers.zeros,
}
ROLES = tuple(_DEFAULT_INITS)
WEIGHT_ROLES = ("weight", "embedding")

as_roles = checks.one_or_several(checks.one_of([role for role in ROLES if role != "statistic"]))


class Derivation(Value):
    """A way to compute a parameter from stored ones. `core/derived.py` carries it out."""

    @property
    def reads_itself(self) -> bool:
        """Whether it changes the parameter's own stored array, and does not replace it."""
        return False

    def anchored(self, path: str, param: Param) -> Derivation:
        """The same, once it knows where the wrapper that added it has the parameter."""
        return self


class Tie(Derivation):
    """Takes the values of the parameter at a path."""

    to: str
    transpose: bool


def _as_derivation(value: object, name: str) -> Derivation:
    if not isinstance(value, Derivation):
        raise TypeError(f"{name} is {checks.brief(value)}; pass jx.Derived(function, inputs)")
    return value


class Usage(NamedTuple):
    """What a function shows of a parameter, besides its axes, that a checkpoint's layout needs.

    Attributes:
        has_axes: whether `in_axes` and `out_axes` are known.
        order: the axes of one slice, in the order in which the data has them.
        is_flipped: whether the function reverses a kernel's window itself.
        channels: for a kernel that reads a flattened image with its channels last, their count.
    """

    has_axes: bool = True
    order: Shape = ()
    is_flipped: bool = False
    channels: int | None = None


class Service(NamedTuple):
    """What a parameter that a wrapper added is for.

    Attributes:
        name: the end of its own name, after that of the kernel that it lies beside.
        kernel, layer: that kernel, with no values, and its layer.
    """

    name: str
    kernel: Param
    layer: Value | None


class Sizing(Protocol):
    """What `MuP` does to a parameter."""

    @property
    def spread(self) -> float: ...
    @property
    def rate(self) -> float: ...
    @property
    def multiplier(self) -> float: ...
    def fitted(self, param: Param) -> Initializer: ...


class Param(Target):
    """What one parameter is. Alone it is also a spec, which yields one array.

    Besides the fields of `Target` (`dtype`, `fan_in`, `fan_out`, `in_axes`, `out_axes`, `groups`,
    `blocks`, `stacked`), it has these.

    Attributes:
        init: an initializer or a `(key, shape, dtype)` function. None leaves the choice to a
            wrapper, then to `default_init`, and then to the role's default.
        role: `"weight"`, `"bias"`, `"scale"`, `"embedding"`, or `"statistic"` for running state.
        default_init: the layer's own default, where that is not the role's.
        frozen: whether training leaves it alone.
        lr: a factor on its updates, or None. It is an array where the slices of a stack differ.
        decay: whether weight decay may apply, if it is a weight or an embedding.
        constraints: what it is projected onto after each update, in order.
        derived: how the layer's array is computed from stored ones, if it is. See `Derived`.

    >>> jx.init(jx.Param((2,), jx.initializers.ones), jax.random.key(0))
    Array([1., 1.], dtype=float32)
    """

    is_adopted: ClassVar[bool] = False

    init: Any = leaf(default=None, check=as_initializer)
    role: str = static(default="weight", check=checks.one_of(ROLES), kw_only=True)
    default_init: Any = leaf(default=None, check=as_initializer, kw_only=True)
    frozen: bool = static(default=False, check=checks.flag, kw_only=True)
    lr: Scalar | None = leaf(default=None, check=checks.or_array(checks.non_negative), kw_only=True)
    decay: bool = static(default=True, check=checks.flag, kw_only=True)
    constraints: tuple[Constraint, ...] = leaf(default=(), check=as_constraints, kw_only=True)
    derived: tuple[Derivation, ...] = static(
        default=(), check=checks.one_or_several(_as_derivation), kw_only=True
    )
    _service: Service | None = static(default=None, kw_only=True)
    _factors: Sizing | None = static(default=None, kw_only=True)

    def derive(self, derivation: Derivation) -> Self:
        """Return this Param with one more derivation, as a wrapper's `edit` adds it."""
        return self.replace(derived=(*self.derived, derivation))

    @property
    def is_stored(self) -> bool:
        """Whether it has an array of its own."""
        return all(step.reads_itself for step in self.derived)

    @property
    def tie(self) -> Tie | None:
        """Set if it stands for another parameter."""
        return next((step for step in self.derived[::-1] if isinstance(step, Tie)), None)

    @property
    def stack_axes(self) -> Shape:
        """The axes that index independent slices. An adopted model may have them anywhere."""
        return tuple(range(self.stacked))

    @property
    def placement(self) -> Sharding | None:
        """Where `init` puts it, unless it is told."""
        return None

    @property
    def usage(self) -> Usage:
        """A spec's layers use their parameters as declared."""
        return Usage()

    def _in_layer(self, layer: Value | None, name: str) -> tuple[Value | None, str]:
        """The layer and the name that selectors and presets go by."""
        return layer, name

    def _from_preset(self, choose: Callable[[], Initializer | None]) -> Initializer | None:
        """What comes of a preset's choice."""
        return choose()

    def fans(self) -> tuple[float | None, float | None]:
        if self.role != "embedding" or not self.slice_shape:
            return super().fans()
        # A lookup reads one row, so the vocabulary has no bearing on the scale.
        features = float(self.slice_shape[-1])
        return self.fan_in or features, self.fan_out or features

    @property
    def default(self) -> Initializer:
        """The initializer that applies when nothing chooses one."""
        return self.default_init or _DEFAULT_INITS[self.role]

    def resolved(self, dtype: DTypeLike | None = None) -> Self:
        """This Param with nothing left open: its own settings, then `dtype`, then the defaults."""
        init = self.init or self.default
        dtype = jnp.dtype(init.dtype_for(dtype, "float32") if self.dtype is None else self.dtype)
        fan_in, fan_out = self.fans()
        return self._unchecked(init=init, dtype=dtype, fan_in=fan_in, fan_out=fan_out)
