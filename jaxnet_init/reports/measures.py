"""Statistics of arrays, in float32 or wider. Values are scaled first, so that none overflows.

Each is computed by the library whose array it is given: in a program by JAX, or else by NumPy.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxnet_init.base.host import numpy_for
from jaxnet_init.base.runtime import placed_by_compiler, working_dtype
from jaxnet_init.base.types import Array, PyTree

OF_OUTPUTS = ("mean", "std", "mean_abs", "batch_std", "dead_units")
OF_PARAMS = ("mean_abs", "std", "grad_mean_abs")

# XLA's CPU backend vectorises several sums at once only if they are this short.
_SHORT_SUM = 8
_IN_CACHE = 2**17

type _Measure = Callable[[Array, Array | None, int], list[Array]]


def _by_slice(measure: _Measure) -> Callable[..., Array]:
    """From a measure of (slices, batch, entries), one that gives a table with a row for each slice.

    That takes an array of (*stack, batch, ..., units), another that broadcasts against it or None,
    the count of stacked axes, and that of units.
    """

    def table(first: Array, second: Array | None, stacked: int, width: int) -> PyTree:
        xp, (batch, *units) = numpy_for(first), first.shape[stacked:] or (1,)
        shape = math.prod(first.shape[:stacked]), batch, math.prod(units)
        step = max(_IN_CACHE // (batch * shape[2] or 1) if xp is np else shape[0], 1)

        def shaped(array: Array) -> Array:
            whole = xp.broadcast_to(array, first.shape).reshape(shape)
            return whole if first.size else xp.zeros((shape[0], 1, 1), array.dtype)

        a, b = shaped(first), None if second is None else shaped(second)
        parts = (slice(start, start + step) for start in range(0, shape[0] or 1, step))
        blocks = (measure(a[part], None if b is None else b[part], width) for part in parts)
        return xp.concatenate([xp.stack(columns, axis=1) for columns in blocks])

    @functools.partial(jax.jit, static_argnums=(2, 3))
    def in_program(first: jax.Array, second: Array | None, stacked: int, width: int) -> jax.Array:
        whole = functools.partial(table, stacked=stacked, width=width)
        return placed_by_compiler(whole, jax.P(), first, second)

    def either(first: Array, second: Array | None, stacked: int, width: int = 1) -> Array:
        return (in_program if isinstance(first, jax.Array) else table)(
            first, second, stacked, width
        )

    return either


@_by_slice
def of_outputs(y: Array, real: Array | None, units: int) -> list[Array]:
    """`OF_OUTPUTS`, of the real values. A unit is dead if it is 0 at every example and step."""
    xp, y = numpy_for(y), _wide(y, real)
    scale = _scale(size := _mean_abs(y, real))
    if real is None:
        counts, shares, start = y.shape[1], 1 / y.shape[2], y[:, 0]
    else:
        counts = real.sum(1, y.dtype)
        shares, counts = counts / xp.maximum(counts.sum(1, keepdims=True), 1), xp.maximum(counts, 1)
        start = (y / counts[:, None]).sum(1)
    # Taken from a value of each unit, so that a large common offset cancels before it is squared.
    moved = _wide(y - start[:, None], real)
    moved *= 1 / scale[:, None, None]
    total, square = _sum_and_squares(moved)
    variances = xp.maximum(square / counts - xp.square(total / counts), 0)
    means = start / scale[:, None] + total / counts
    first = means[:, :1] if real is None else (means * shares).sum(1, keepdims=True)
    offsets, is_zero = means - first, (variances == 0) & (means == 0)
    terms = (offsets, offsets * offsets + variances, xp.sqrt(variances))
    offset, spread, batch_std = _sums([term * shares for term in terms])
    dead = is_zero.reshape(len(y), -1, math.gcd(units, y.shape[2])).all(1).sum(1, y.dtype)
    std = xp.sqrt(xp.maximum(spread - offset * offset, 0))
    return [(first[:, 0] + offset) * scale, std * scale, size, batch_std * scale, dead]


@_by_slice
def of_gradients(grad: Array, real: Array | None, _: int) -> list[Array]:
    """The mean absolute value of the real values."""
    return [_mean_abs(_wide(grad, real), real)]


@_by_slice
def of_params(values: Array, grads: Array | None, _: int) -> list[Array]:
    """`OF_PARAMS`."""
    assert grads is not None
    scale = _scale(size := _mean_abs(values := _wide(values)))
    centred = values * (1 / scale[:, None, None])
    centred -= centred.mean((1, 2), keepdims=True)
    centred *= centred
    return [size, centred.mean((1, 2)) ** 0.5 * scale, _mean_abs(_wide(grads))]


def _wide(x: Array, real: Array | None = None) -> Array:
    """In float32 or wider, and with zeros where it is not real."""
    xp = numpy_for(x)
    x = xp.abs(x) if jnp.iscomplexobj(x) else x
    x = xp.asarray(
        x, working_dtype(x.dtype) if jnp.issubdtype(x.dtype, jnp.floating) else np.float32
    )
    return x if real is None else xp.where(real, x, 0)


def _mean_abs(x: Array, real: Array | None = None) -> Array:
    sizes = numpy_for(x).abs(x)
    if real is None:
        sizes *= 1 / (x.shape[1] * x.shape[2])
    else:
        sizes /= numpy_for(x).maximum(real.sum((1, 2), x.dtype, keepdims=True), 1)
    return sizes.sum((1, 2))


def _scale(size: Array) -> Array:
    info = np.finfo(size.dtype)
    return size.clip(float(info.tiny) * 2**10, float(info.max) / 2**10)


def _sum_and_squares(x: Array) -> list[Array]:
    """Over axis 1, in one pass."""
    if isinstance(x, np.ndarray):
        return [np.einsum("sbu->su", x), np.einsum("sbu,sbu->su", x, x)]
    short = math.gcd(x.shape[1], _SHORT_SUM)
    parts = _together([term.reshape(len(x), short, -1, x.shape[2]) for term in (x, x * x)])
    return [part.sum(1) for part in parts]


def _sums(terms: list[Array]) -> list[Array]:
    """The sum of each row of each term."""
    if isinstance(terms[0], np.ndarray):
        return [term.sum(1) for term in terms]
    if (size := terms[0].shape[1]) <= 2**10:
        return _together(terms)
    # In two steps, or a long sum would lose its small terms.
    padded = (jnp.pad(term, ((0, 0), (0, -size % _SHORT_SUM))) for term in terms)
    return [part.sum(1) for part in _together([t.reshape(len(t), _SHORT_SUM, -1) for t in padded])]


def _together(terms: list[Array]) -> list[Array]:
    """The sum of each over axis 1, as one operation of XLA."""
    zeros = [np.zeros((), term.dtype) for term in terms]
    return list(lax.reduce(terms, zeros, lambda a, b: list(map(lax.add, a, b, strict=True)), (1,)))
