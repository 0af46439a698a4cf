"""Run any function as if its kernels had low-rank updates, without forming those.

The function is traced. An update follows its kernel through casts, reshapes, slices and loops, and
at a product it is applied one factor at a time. At any other operation it is added to the kernel.
"""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from jaxnet_init.base.arrays import Arrays
from jaxnet_init.base.runtime import placed_by_compiler
from jaxnet_init.base.types import PyTree, Shape
from jaxnet_init.core import marks
from jaxnet_init.graph.jaxprs import Call, scan_layout, trace

_SAME = ("convert_element_type", "copy", "name", "reshard", "sharding_constraint")


class Factors(NamedTuple):
    """The kernel stands for `(kernel + (a * b).sum(-1)) * gain[..., 0]`.

    Each has the kernel's axes and one more. `a` has length 1 on the kernel's outputs, and the
    others on its inputs.
    """

    a: jax.Array
    b: jax.Array
    gain: jax.Array | None = None


class _Value(NamedTuple):
    array: jax.Array
    factors: Factors | None = None

    def whole(self) -> jax.Array:
        if self.factors is None:
            return self.array
        a, b, gain = self.factors
        updated = self.array.astype(a.dtype) + jnp.einsum("...r,...r", a, b)
        return (updated if gain is None else updated * gain[..., 0]).astype(self.array.dtype)


def call_factored(
    function: Callable[[dict[str, jax.Array]], PyTree],
    kernels: dict[str, jax.Array],
    factors: Mapping[str, Factors],
) -> PyTree:
    """`function(kernels)`, where each kernel has these factors."""
    skeletons = []

    def flat(arrays: list[jax.Array]) -> list[jax.Array]:
        result = Arrays.of(function(dict(zip(kernels, arrays, strict=True))))
        skeletons.append(result.skeleton)
        return result.arrays

    jaxpr = trace(flat, list(kernels.values()))
    return skeletons[0].filled(
        _results(jaxpr, [_Value(kernels[at], factors[at]) for at in kernels])
    )


def _results(jaxpr: Jaxpr, args: Sequence[_Value]) -> list[jax.Array]:
    return [value.whole() for value in _run(jaxpr, args)]


def _run(jaxpr: Jaxpr, args: Sequence[_Value]) -> list[_Value]:
    known = dict(
        zip((*jaxpr.constvars, *jaxpr.invars), (*map(_Value, jaxpr.consts), *args), strict=True)
    )

    def read(atoms: Sequence[Var | Literal]) -> list[_Value]:
        return [_Value(atom.val) if isinstance(atom, Literal) else known[atom] for atom in atoms]

    for eqn in jaxpr.eqns:
        # With its scopes, which hold the marks that reports go by.
        names = source_info_util.current_name_stack() + eqn.source_info.name_stack
        with source_info_util.user_context(eqn.source_info.traceback, name_stack=names):
            known.update(zip(eqn.outvars, _step(eqn, read(eqn.invars)), strict=True))
    return read(jaxpr.outvars)


def _step(eqn: JaxprEqn, args: list[_Value]) -> list[_Value]:
    name, params, bind = eqn.primitive.name, eqn.params, Call(eqn, "", [], [], ()).bind
    held = [position for position, value in enumerate(args) if value.factors]
    if not held or marks.note_on(eqn) is not None:
        return list(map(_Value, bind(*(value.array for value in args))))
    if name == "jit":
        return _run(params["jaxpr"], args)
    if (outputs := _through_a_body(eqn, args, bind)) is not None:
        return list(map(_Value, outputs))
    (position, *more), arrays = held, [value.array for value in args]
    factors = args[position].factors
    assert factors is not None
    if not more and (moved := _moved(eqn, position, factors, arrays)):
        return list(map(_Value, bind(*arrays), moved, strict=True))
    low_rank = {"dot_general": _product, "conv_general_dilated": _convolution}.get(name)
    if not more and low_rank and (update := low_rank(eqn, position, factors)):
        (y,), x = bind(*arrays), arrays[1 - position]
        dtype = arrays[position].dtype
        factors = Factors(factors.a.astype(dtype), factors.b.astype(dtype), factors.gain)
        return [_Value(placed_by_compiler(update, jax.typeof(y).sharding.spec, y, x, factors))]
    return list(map(_Value, bind(*(value.whole() for value in args))))


def _through_a_body(
    eqn: JaxprEqn, args: list[_Value], bind: Callable[..., list[jax.Array]]
) -> Sequence[jax.Array] | None:
    params = eqn.params
    match eqn.primitive.name:
        case "remat2":
            options = {name: params[name] for name in ("prevent_cse", "policy")}
            return jax.checkpoint(lambda *args: _results(params["jaxpr"], args), **options)(*args)
        case "cond":
            leaves, structure = jax.tree.flatten(args[1:])

            def flat(branch: Jaxpr, *leaves: jax.Array) -> list[jax.Array]:
                return _results(branch, jax.tree.unflatten(structure, leaves))

            branches = (
                trace(functools.partial(flat, each), *leaves) for each in params["branches"]
            )
            return bind(args[0].array, *leaves, branches=tuple(branches))
        case "scan":
            body, (consts, carries) = params["jaxpr"], scan_layout(eqn)

            def step(carry: list[jax.Array], each: list[_Value]) -> PyTree:
                outputs = _results(body, [*args[:consts], *map(_Value, carry), *each])
                return outputs[:carries], outputs[carries:]

            # A factor that every step shares cannot be sliced with its kernel.
            xs = [
                value
                if all(len(each) == params["length"] for each in jax.tree.leaves(value))
                else _Value(value.whole())
                for value in args[consts + carries :]
            ]
            first = [value.whole() for value in args[consts : consts + carries]]
            carry, ys = lax.scan(
                step, first, xs, params["length"], params["reverse"], params["unroll"]
            )
            return [*carry, *ys]
    return None


def _moved(
    eqn: JaxprEqn, position: int, factors: Factors, arrays: Sequence[jax.Array]
) -> list[Factors] | None:
    """The factors of each output, if the operation only moves the kernel or scales it."""
    name, params, shape = eqn.primitive.name, eqn.params, arrays[position].shape

    def each(change: Callable[[jax.Array], jax.Array]) -> Factors:
        return jax.tree.map(change, factors)

    def cut(starts: Sequence[int], ends: Sequence[int]) -> Factors:
        pairs = list(map(slice, starts, ends, strict=True))
        return each(
            lambda f: f[
                *(c if n > 1 else slice(None) for c, n in zip(pairs, f.shape, strict=False))
            ]
        )

    new = _shape(eqn.outvars[0])
    if name in _SAME and jnp.issubdtype(params.get("new_dtype", np.float32), jnp.floating):
        return [factors]
    if name == "transpose":
        return [each(lambda f: f.transpose(*params["permutation"], len(shape)))]
    if name == "slice" and params["strides"] is None:
        return [cut(params["start_indices"], params["limit_indices"])]
    if name == "split":
        edges, axis = list(itertools.accumulate(params["sizes"], initial=0)), params["axis"]
        starts = ([0] * axis + [edge] + [0] * (len(shape) - axis - 1) for edge in edges[:-1])
        return [
            cut(at, [a + n for a, n in zip(at, _shape(v), strict=True)])
            for at, v in zip(starts, eqn.outvars, strict=True)
        ]
    if name == "mul" and not jnp.shape(number := arrays[1 - position]):
        return [factors._replace(b=factors.b * jnp.asarray(number, factors.b.dtype))]
    is_reshape = name in ("squeeze", "broadcast_in_dim") or (
        name == "reshape" and not params["dimensions"]
    )
    if is_reshape and math.prod(new) == math.prod(shape):
        shapes = [_reshaped(f.shape[:-1], shape, new) for f in jax.tree.leaves(factors)]
        if None not in shapes:
            return [
                each(lambda f: f.reshape(*_reshaped(f.shape[:-1], shape, new) or (), f.shape[-1]))
            ]
    return None


def _shape(atom: Var | Literal) -> Shape:
    return getattr(atom.aval, "shape", ())


def _reshaped(factor: Shape, old: Shape, new: Shape) -> Shape | None:
    """A factor's shape when its kernel goes from `old` to `new`, unless an axis would mix kinds."""
    axes = [(size, own == size) for own, size in zip(factor, old, strict=True) if size > 1]
    runs = [
        [math.prod(n for n, _ in run), varies]
        for varies, run in itertools.groupby(axes, lambda a: a[1])
    ]
    shape = []
    for size in new:
        if size > 1 and runs[0][0] % size:
            return None
        shape.append(size if size > 1 and runs[0][1] else 1)
        if size > 1:
            runs[0][0] //= size
            runs = runs[runs[0][0] == 1 :]
    return tuple(shape)


type _Update = Callable[[jax.Array, jax.Array, Factors], jax.Array]


def _product(eqn: JaxprEqn, position: int, factors: Factors) -> _Update | None:
    """The product with the updated kernel, from that with the plain one."""
    sides = eqn.params["dimension_numbers"]
    summed, batch = (each[position] for each in sides)
    own, rank = range(factors.a.ndim - 1), factors.a.ndim - 1
    free = [axis for axis in own if axis not in (*summed, *batch)]
    # Both factors vary along the axes of a stack, which the product may keep or sum over.
    stack = [axis for axis in own if factors.a.shape[axis] > 1 and factors.b.shape[axis] > 1]
    inputs, outputs = ([axis for axis in axes if axis not in stack] for axes in (summed, free))
    lengths = [*(factors.a.shape[axis] for axis in outputs), *(factors.b.shape[a] for a in inputs)]
    if max(lengths, default=1) > 1 or (factors.gain is not None and len(inputs) < len(summed)):
        return None
    shared = {
        x: w for each in sides for w, x in zip(each[position], each[1 - position], strict=True)
    }
    rank_of_x = len(_shape(eqn.invars[1 - position]))
    of_x = [shared.get(axis, rank + 1 + axis) for axis in range(rank_of_x)]
    of_a, of_b = ([axis for axis in own if axis not in gone] for gone in (outputs, inputs))
    others = [label for label in of_x if label > rank]
    narrow = [*dict.fromkeys([*batch, *stack]), *others, rank]
    result = [*batch, *(others + free if position else free + others)]

    def update(y: jax.Array, x: jax.Array, factors: Factors) -> jax.Array:
        einsum = functools.partial(jnp.einsum, precision=eqn.params["precision"])
        a, b = factors.a.squeeze(outputs).astype(x.dtype), factors.b.squeeze(inputs).astype(x.dtype)
        inner = einsum(x, of_x, a, [*of_a, rank], narrow)
        y += einsum(inner, narrow, b, [*of_b, rank], result).astype(y.dtype)
        if factors.gain is None:
            return y
        gain = factors.gain.squeeze((*inputs, rank))
        return einsum(y.astype(gain.dtype), result, gain, of_b, result).astype(y.dtype)

    return update


def _convolution(eqn: JaxprEqn, position: int, factors: Factors) -> _Update | None:
    _, (outputs, *inputs), (_, features, *_) = eqn.params["dimension_numbers"]
    groups = eqn.params["feature_group_count"] * eqn.params["batch_group_count"]
    is_plain = position == 1 and groups == 1 == factors.a.shape[outputs]
    if not is_plain or any(factors.b.shape[axis] > 1 for axis in inputs):
        return None

    def update(y: jax.Array, x: jax.Array, factors: Factors) -> jax.Array:
        kernel = jnp.swapaxes(factors.a, outputs, -1)[..., 0]
        (inner,) = Call(eqn, "", [], [], ()).bind(x, kernel, out_sharding=None)
        b = factors.b.reshape(-1, factors.b.shape[-1]).astype(y.dtype)
        last = jnp.moveaxis(y, features, -1) + jnp.tensordot(inner, b, (features, 1))
        if factors.gain is not None:
            last *= jnp.expand_dims(factors.gain.ravel(), range(y.ndim - 1)).astype(y.dtype)
        return jnp.moveaxis(last, -1, features)

    return update
