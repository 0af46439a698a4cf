"""Random bits and the elementwise operations after them, as formulas that any route can draw."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.typing import ArrayLike

from jaxnet_init.base.host import compact
from jaxnet_init.graph import numpy_ops
from jaxnet_init.graph.jaxprs import Op, Var, needed
from jaxnet_init.random.counted import Counted
from jaxnet_init.random.rows import ROW
from jaxnet_init.random.threefry import random_bits

type Known = Mapping[Var, np.ndarray]

_NAMES = (
    "abs add and bitcast_convert_type ceil clamp convert_element_type copy cos div eq erf erf_inv "
    "exp expm1 floor ge gt integer_pow le log log1p logistic lt max min mul ne neg not or pow rem "
    "round rsqrt select_n shift_left shift_right_logical sign sin sqrt square stop_gradient sub "
    "tan tanh xor"
)
ELEMENTWISE = frozenset(_NAMES.split())

# Each key takes at least a row, so very many tiny draws are quicker in a program of their own.
_MOST_TINY_DRAWS = 2**13


class _Step(NamedTuple):
    """An operand is a constant, or the index of the bits, a scalar or an earlier step."""

    primitive: Primitive
    params: tuple[tuple[str, object], ...]
    operands: tuple[int | tuple[np.dtype, int], ...]


@dataclasses.dataclass(frozen=True)
class _Formula:
    """Free of shapes and scales, so that all the arrays of one distribution share it."""

    bit_width: int
    steps: tuple[_Step, ...]

    def __call__(
        self, key0: jax.Array, key1: jax.Array, high: jax.Array, low: jax.Array, *scalars: jax.Array
    ) -> jax.Array:
        values = [random_bits(key0, key1, high, low, self.bit_width)]

        def read(operand: int | tuple[np.dtype, int]) -> ArrayLike:
            if not isinstance(operand, int):
                return operand[0].type(operand[1])
            return values[operand] if operand >= 0 else scalars[~operand]

        for primitive, params, operands in self.steps:
            args = [read(operand) for operand in operands]
            if primitive.name in ("select_n", "clamp"):  # which do not broadcast
                args = [jnp.broadcast_to(arg, values[0].shape) for arg in args]
            values.append(primitive.bind(*args, **dict(params)))
        return values[-1]


class Chains:
    """Collects the chains of operations that start at random bits."""

    def __init__(self, known: Known) -> None:
        self._known = known
        self._chains: dict[Var, list[Op]] = {}

    def __contains__(self, var: object) -> bool:
        return var in self._chains

    def take(self, op: Op) -> bool:
        """Start or extend a chain with this operation, if a formula can hold it."""
        chain = self._new_chain(op) if op.name == "random_bits" else self._chain_for(op)
        if chain is not None:
            chain.append(op)
            self._chains[op.outputs[0]] = chain
        return chain is not None

    def counted(self, var: Var) -> Counted:
        """The array at one end of a chain."""
        bits, *ops = needed(self._chains[var], [var])
        keys = self._known[bits.inputs[0]]
        formula, scalars = _formula(bits, ops)

        def per_key(scalar: Var) -> np.ndarray:
            values = compact(self._known[scalar])
            return np.broadcast_to(values.reshape(values.shape[: keys.ndim]), keys.shape)

        words = numpy_ops.words(keys)
        return Counted(formula, words, list(map(per_key, scalars)), var.shape, var.aval.dtype)

    def _new_chain(self, op: Op) -> list[Op] | None:
        keys = self._known.get(op.inputs[0])
        if keys is None or not numpy_ops.counts_up(op):
            return None
        return [] if keys.size <= _MOST_TINY_DRAWS or math.prod(op.params["shape"]) >= ROW else None

    def _chain_for(self, op: Op) -> list[Op] | None:
        drawn = next((var for var in op.inputs if var in self._chains), None)
        if drawn is None:
            return None
        chain, shape = self._chains[drawn], op.outputs[0].shape if op.outputs else ()
        stack = chain[0].inputs[0].shape
        if _keeps_the_order(op):
            return chain if shape[: len(stack)] == stack else None

        def fits(var: Var) -> bool:
            if var not in self._known:
                return self._chains.get(var) is chain and var.shape == shape
            return all(size == 1 for size in compact(self._known[var]).shape[len(stack) :])

        return chain if op.name in ELEMENTWISE and all(map(fits, op.inputs)) else None


def _keeps_the_order(op: Op) -> bool:
    """Whether its output is the elements of its input, in the same row-major order."""
    is_reshape = op.name == "reshape" and op.params["dimensions"] is None
    return is_reshape or op.name in numpy_ops.PLACEMENTS


def _formula(bits: Op, ops: Sequence[Op]) -> tuple[_Formula, list[Var]]:
    """The chain as a formula, and the scalars that it takes."""
    index, scalars, steps = {bits.outputs[0]: 0}, list[Var](), list[_Step]()

    def operand(var: Var) -> int | tuple[np.dtype, int]:
        if var in index:
            return index[var]
        if var.constant is not None and var.aval.dtype.kind == "u" and not var.shape:
            return var.aval.dtype, int(var.constant)  # a shift or a mask, the same for every array
        scalars.append(var)
        return -len(scalars)

    for op in ops:
        if _keeps_the_order(op):
            index[op.outputs[0]] = index[op.inputs[0]]
            continue
        params = tuple((k, None if k.endswith("sharding") else v) for k, v in op.params.items())
        steps.append(_Step(op.eqn.primitive, params, tuple(map(operand, op.inputs))))
        index[op.outputs[0]] = len(steps)
    return _Formula(bits.params["bit_width"], tuple(steps)), scalars
