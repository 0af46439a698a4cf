"""Random bits and the elementwise operations after them, as programs for the core's tiles."""

import collections
import functools
import math
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.typing import ArrayLike

from jaxnet_init.base.host import host_buffer
from jaxnet_init.base.runtime import vector_jit
from jaxnet_init.graph import numpy_ops
from jaxnet_init.graph.jaxprs import Op, Var, needed
from jaxnet_init.random.keys import Keys
from jaxnet_init.random.rows import ROW, fill_in_tiles, row_counters
from jaxnet_init.random.threefry import random_bits

type Known = Mapping[Var, np.ndarray]

_NAMES = (
    "abs add and bitcast_convert_type ceil clamp convert_element_type copy cos div eq erf erf_inv "
    "exp expm1 floor ge gt integer_pow le log log1p logistic lt max min mul ne neg not or pow rem "
    "round rsqrt select_n shift_left shift_right_logical sign sin sqrt square stop_gradient sub "
    "tan tanh xor"
)
_ELEMENTWISE = frozenset(_NAMES.split())

# Each key takes at least a row, so very many tiny draws are quicker in a program of their own.
_MOST_TINY_DRAWS = 2**13


class _Step(NamedTuple):
    """An operand is a constant, or the index of the bits, a column or an earlier step."""

    primitive: Primitive
    params: tuple[tuple[str, object], ...]
    operands: tuple[int | tuple[np.dtype, int], ...]


class _Program(NamedTuple):
    """Free of shapes and scales, so that all the arrays of one distribution share it."""

    bit_width: int
    steps: tuple[_Step, ...]


class Draws:
    """Collects the chains of operations that start at random bits, and then draws their ends."""

    def __init__(self, known: Known) -> None:
        self._known = known
        self._chains: dict[Var, list[Op]] = {}

    def __contains__(self, var: object) -> bool:
        return var in self._chains

    def take(self, op: Op) -> bool:
        """Start or extend a chain with this operation, if a tile can run it."""
        chain = self._new_chain(op) if op.name == "random_bits" else self._chain_for(op)
        if chain is not None:
            chain.append(op)
            self._chains[op.outputs[0]] = chain
        return chain is not None

    def draw(self, variables: Sequence[Var]) -> dict[Var, np.ndarray]:
        """A new host buffer for each of these."""
        arrays = {var: host_buffer(var.shape, var.aval.dtype) for var in variables}
        groups = collections.defaultdict(list)
        for var, array in arrays.items():
            bits, *ops = needed(self._chains[var], [var])
            keys = self._known[bits.inputs[0]]
            program, scalars = _program(bits, ops)
            columns = [self._per_key(scalar, bits).ravel() for scalar in scalars]
            slices = list(array.reshape(keys.size, math.prod(bits.params["shape"])))
            kinds = tuple(column.dtype for column in columns)
            groups[program, kinds].append((slices, keys.ravel(), *columns))
        # Threads let the programs compile side by side. They inherit none of this one's settings.
        fill = functools.partial(_fill, jax.default_device.value, jax.enable_x64.value)
        with ThreadPoolExecutor() as threads:
            list(threads.map(fill, (program for program, _ in groups), groups.values()))
        return arrays

    def _new_chain(self, op: Op) -> list[Op] | None:
        keys = self._known.get(op.inputs[0])
        if keys is None or not numpy_ops.counts_up(op):
            return None
        return [] if keys.size <= _MOST_TINY_DRAWS or math.prod(op.params["shape"]) >= ROW else None

    def _chain_for(self, op: Op) -> list[Op] | None:
        chain = next((self._chains[var] for var in op.inputs if var in self._chains), None)
        if chain is None or op.name not in _ELEMENTWISE:
            return None
        bits = chain[0]
        slice_rank = len(bits.params["shape"])

        def fits(var: Var) -> bool:
            if var not in self._known:
                return self._chains.get(var) is chain
            sizes = numpy_ops.compact(self._known[var]).shape[::-1]
            return all(size == 1 for size in sizes[:slice_rank])

        is_same_shape = op.outputs[0].shape == bits.outputs[0].shape
        return chain if is_same_shape and all(map(fits, op.inputs)) else None

    def _per_key(self, var: Var, bits: Op) -> np.ndarray:
        shape = bits.inputs[0].shape + (1,) * len(bits.params["shape"])
        return np.broadcast_to(numpy_ops.compact(self._known[var]), shape)


def _fill(device: jax.Device | None, x64: bool, program: _Program, members: list[Any]) -> None:
    slices, *tables = zip(*members, strict=True)
    keys, *columns = map(np.concatenate, tables)
    with jax.default_device(device), jax.enable_x64(x64):
        fill_in_tiles(
            [array for each in slices for array in each],
            functools.partial(_rows, program),
            Keys(numpy_ops.words(keys), "threefry2x32"),
            *(column[:, None] for column in columns),
        )


def _program(bits: Op, ops: Sequence[Op]) -> tuple[_Program, list[Var]]:
    """The chain as a program, and the scalars that it takes."""
    drawn = [*bits.outputs, *(op.outputs[0] for op in ops)]
    index = {var: position for position, var in enumerate(drawn)}
    scalars: list[Var] = []

    def operand(var: Var) -> int | tuple[np.dtype, int]:
        if var in index:
            return index[var]
        if var.constant is not None and var.aval.dtype.kind == "u" and not var.shape:
            return var.aval.dtype, int(var.constant)  # a shift or a mask, the same for every array
        scalars.append(var)
        return -len(scalars)

    steps = [
        _Step(op.eqn.primitive, tuple(op.params.items()), tuple(map(operand, op.inputs)))
        for op in ops
    ]
    return _Program(bits.params["bit_width"], tuple(steps)), scalars


@vector_jit("program")
def _rows(program: _Program, words: jax.Array, starts: jax.Array, *columns: jax.Array) -> jax.Array:
    values = [random_bits(*row_counters(words, starts), program.bit_width)]

    def read(operand: int | tuple[np.dtype, int]) -> ArrayLike:
        if not isinstance(operand, int):
            return operand[0].type(operand[1])
        return values[operand] if operand >= 0 else columns[~operand]

    for primitive, params, operands in program.steps:
        args = [read(operand) for operand in operands]
        if primitive.name in ("select_n", "clamp"):  # which do not broadcast
            args = [jnp.broadcast_to(arg, values[0].shape) for arg in args]
        values.append(primitive.bind(*args, **dict(params)))
    return values[-1]
