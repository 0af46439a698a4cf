"""Constants. None of these looks at its key."""

import math

import jax
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxnet_init.base import checks
from jaxnet_init.base.checks import Scalar
from jaxnet_init.base.host import copy_into, numpy_for
from jaxnet_init.base.types import Array
from jaxnet_init.base.values import leaf, static
from jaxnet_init.initializers.protocol import Initializer, elementwise, require_floats
from jaxnet_init.initializers.target import Target
from jaxnet_init.random.draws import Draw


def _as_constant(value: object, name: str) -> complex | Array:
    array = checks.numbers(value, name)
    if isinstance(array, jax.Array) and (array.ndim or isinstance(array, jax.core.Tracer)):
        return array
    return array.copy() if array.ndim else array.item()


class constant(Initializer):
    """Fill with `value`, which is broadcast as in JAX.

    Attributes:
        value: a number, or an array that broadcasts to the shape.
        dtype: the dtype when the caller names none.

    >>> jx.initializers.constant(0.5)(jax.random.key(0), (2,))
    Array([0.5, 0.5], dtype=float32)
    """

    value: ArrayLike = leaf(check=_as_constant)
    dtype: DTypeLike | None = static(default=None, check=checks.dtype)

    def plan(self, target: Target) -> Draw:
        if not isinstance(self.value, jax.Array):  # refuse an overflow
            copy_into(np.empty(np.shape(self.value), target.dtype), np.asarray(self.value))
        return elementwise(target, None, self.value)


def _as_values(value: object, name: str) -> tuple[Scalar, ...]:
    if not isinstance(value, tuple | list) or not value:
        raise TypeError(f"{name} is {checks.brief(value)}; pass a tuple of numbers")
    return tuple(checks.finite(item, f"an item of {name}") for item in value)


class per_gate(Initializer):
    """Fill each gate of a fused parameter with its own number.

    Attributes:
        values: one number for each gate, in the order in which the layer stores them.

    >>> spec = jx.GRU(1, 2, bias_init=jx.initializers.per_gate((0, 3, 0)))
    >>> jx.init(spec, jax.random.key(0))["bias"].tolist()
    [0.0, 0.0, 3.0, 3.0, 0.0, 0.0]
    """

    values: tuple[Scalar, ...] = leaf(check=_as_values)

    def plan(self, target: Target) -> Draw:
        gates, width = len(self.values), target.shape[-1] if target.shape else 1
        if target.blocks not in (1, gates) or width % gates:
            raise ValueError(
                f"per_gate has {gates} values for {target.blocks} gates in shape {target.shape}; "
                "pass one for each gate"
            )
        xp = numpy_for(*self.values)
        return elementwise(target, None, xp.repeat(xp.array(self.values), width // gates))


def _as_chance(value: object, name: str) -> Scalar:
    chance = checks.probability(value, name)
    if isinstance(chance, float) and chance in (0, 1):
        raise ValueError(f"{name} is {chance}, which needs an infinite bias; keep it inside (0, 1)")
    return chance


def _as_chances(value: object, name: str) -> Scalar | tuple[Scalar, ...]:
    value = np.asarray(value).tolist() if checks.is_concrete(value) else value
    is_several = isinstance(value, tuple | list)
    return (checks.one_or_several(_as_chance) if is_several else _as_chance)(value, name)


class prior(Initializer):
    """The bias ln(p / (1 - p)), with which a sigmoid starts at probability p (Lin et al., 2017).

    Attributes:
        p: one probability for all outputs, or a sequence with one for each.

    >>> round(float(jx.initializers.prior(0.01)(jax.random.key(0), ())), 3)
    -4.595
    """

    p: Scalar | tuple[Scalar, ...] = leaf(check=_as_chances)

    def plan(self, target: Target) -> Draw:
        require_floats(target)
        xp = numpy_for(*jax.tree.leaves(self.p))
        p = xp.asarray(self.p)
        if p.ndim and p.size != math.prod(target.slice_shape):
            raise ValueError(
                f"p has {p.size} probabilities for a bias of shape {target.slice_shape}; "
                "pass one, or one for each output"
            )
        p = p.reshape(target.slice_shape) if p.ndim else p
        return elementwise(target, None, xp.log(p) - xp.log1p(-p))


class _Fixed(Initializer):
    """A constant that is used by its name, without a call."""

    name: str
    value: int

    def plan(self, target: Target) -> Draw:
        return elementwise(target, None, self.value)

    def __repr__(self) -> str:
        return self.name


zeros: Initializer = _Fixed("zeros", 0)
ones: Initializer = _Fixed("ones", 1)


def zeros_init() -> Initializer:
    """Return `zeros`, as Flax's function of this name does."""
    return zeros


def ones_init() -> Initializer:
    """Return `ones`, as Flax's function of this name does."""
    return ones
