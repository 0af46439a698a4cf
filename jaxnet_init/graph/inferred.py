"""A Param that was read from a function, and how rules and presets apply to it."""

from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding
from jax.typing import DTypeLike

from jaxnet_init.base import shards
from jaxnet_init.base.host import numpy_for, on_host
from jaxnet_init.base.runtime import is_eager, own_transfers
from jaxnet_init.base.types import Array, Shape
from jaxnet_init.base.values import Value, leaf, static
from jaxnet_init.core.param import Param, Usage
from jaxnet_init.core.spec import Layer
from jaxnet_init.initializers.given import Given, original
from jaxnet_init.initializers.protocol import Initializer
from jaxnet_init.initializers.target import Target

_HOW_TO_STATE = (
    "state its axes in a rule, as in he_normal(in_axis=0, out_axis=1) or "
    "orthogonal(column_axis=1), or its scale, as in normal(0.02)"
)


NO_VALUES = original(None)


class InferredParam(Param):
    """A Param read from a function. What could not be read is None, and is never guessed.

    Attributes:
        late_axes: the stacked axes that do not lead, counted from the end.
        has_axes: whether `in_axes` and `out_axes` are known.
        as_used: the rest of its `usage`.
        factor: the constant that the function multiplies the kernel or its product by.
        like: the built-in layer that uses a parameter in this way, if there is one.
        is_by_design: whether its use shows that the model sets it for reasons of its own.
        own: the model's own values.
        sharding: where those lie.
        witness: if zeros here would be on purpose, a kernel to show that the model has been drawn.
    """

    is_adopted = True

    late_axes: Shape = static(default=(), kw_only=True)
    has_axes: bool = static(default=True, kw_only=True)
    as_used: Usage = static(default=Usage(), kw_only=True)
    factor: float = static(default=1.0, kw_only=True)
    like: Layer | None = static(default=None, kw_only=True)
    is_recurrent: bool = static(default=False, kw_only=True)
    is_supplied: bool = static(default=False, kw_only=True)
    is_by_design: bool = static(default=False, kw_only=True)
    own: original = leaf(default=NO_VALUES, kw_only=True)
    sharding: Sharding | None = static(default=None, kw_only=True)
    witness: Callable[[], jax.Array | None] | None = static(default=None, kw_only=True)

    @property
    def stack_axes(self) -> Shape:
        late = (len(self.shape) + axis for axis in self.late_axes if self.stacked)
        return (*range(max(self.stacked - len(self.late_axes), 0)), *late)

    @property
    def slice_shape(self) -> Shape:
        stack = self.stack_axes
        return tuple(size for axis, size in enumerate(self.shape) if axis not in stack)

    @property
    def placement(self) -> Sharding | None:
        return self.sharding

    @property
    def usage(self) -> Usage:
        return self.as_used._replace(has_axes=self.has_axes)

    def fans(self) -> tuple[float | None, float | None]:
        return self.fan_in, self.fan_out

    def resolved(self, dtype: DTypeLike | None = None) -> Self:
        init = self.init or self.own
        if self.late_axes and not isinstance(init, Given | _Fitted):
            init = _Fitted(init)
        return self._unchecked(init=init, own=NO_VALUES, witness=None)

    def is_on_purpose(self, values: Array, witness: Array | None) -> Array | bool:
        """Whether it is a bias of one constant other than 0, or zeros where those are a design."""
        if self.role == "bias" and values.size:
            flat = _readable(values).reshape(-1)
            return (flat[0] != 0) & (flat == flat[0]).all()
        if self.role != "weight" or witness is None:
            return False
        return ~_any(values) & _any(witness)

    def _from_preset(self, choose: Callable[[], Initializer | None]) -> Initializer | None:
        if self.is_by_design:
            return None
        values, witness = self.own.values, self.witness if self.role == "weight" else None
        is_kept = values is not None and self.is_on_purpose(values, witness and witness())
        is_known = not isinstance(is_kept, jax.core.Tracer)
        if (is_known and is_kept) or (init := choose()) is None:
            return None
        if not is_known:
            return _Fitted(init, self.factor, is_kept, values)
        return init if self.factor == 1 else _Fitted(init, self.factor)

    def _in_layer(self, layer: Value | None, name: str) -> tuple[Value | None, str]:
        return self.like, "recurrent_kernel" if self.is_recurrent else name.rpartition("/")[2]

    def _lacks(self, mode: str) -> str:
        return f"the way that the function uses it does not give a {mode}; {_HOW_TO_STATE}"

    def _axis_order(self) -> tuple[Shape, Shape, Shape]:
        if not self.has_axes:
            raise ValueError(self._lacks("side of inputs and a side of outputs"))
        return super()._axis_order()


# A device sends this many elements in far less time than it compiles a program to read them.
_MOST_FETCHED = 2**20


def _readable(array: Array) -> Array:
    """In NumPy if it can be, where no shape has to be compiled."""
    if not (isinstance(array, jax.Array) and is_eager() and array.is_fully_addressable):
        return array
    with own_transfers():
        return np.asarray(array) if on_host(array) or array.size <= _MOST_FETCHED else array


def _any(array: Array) -> Array:
    array = _readable(array)
    is_plain = isinstance(array, np.ndarray) and array.size and array.flat[0]
    return np.asarray(True) if is_plain else numpy_for(array).any(array)


class _Fitted(Initializer):
    """`init` over the model's `factor`, with the stacked axes where the model has them.

    Traced values cannot be inspected, so `is_kept` says when the `own` ones stay.
    """

    init: Initializer = leaf()
    factor: float = static(default=1.0)
    is_kept: Array | bool | None = leaf(default=None)
    own: Array | None = leaf(default=None)

    def key_path(self, path: str) -> str:
        return self.init.key_path(path)

    def fill(self, key: jax.Array, target: Target, sharding: Sharding | None = None) -> jax.Array:
        assert isinstance(target, InferredParam)
        stack, leading = target.stack_axes, tuple(range(target.stacked))
        shape = (*(target.shape[axis] for axis in stack), *target.slice_shape)
        # Initializers take stacked axes first.
        inner = target._unchecked(shape=shape, late_axes=())
        array = self.init.fill(key, inner, sharding if stack == leading else None)
        if self.factor != 1:
            array = (array * (1 / self.factor)).astype(target.dtype)
        array = jnp.moveaxis(array, leading, stack)
        if self.is_kept is not None and self.own is not None:
            array = jnp.where(self.is_kept, jnp.broadcast_to(self.own, array.shape), array)
        return array if sharding is None else shards.place(array, sharding)

    def __repr__(self) -> str:
        return repr(self.init) + (f" / {self.factor:g}" if self.factor != 1 else "")
