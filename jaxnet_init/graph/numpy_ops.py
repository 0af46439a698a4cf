"""The primitives that NumPy can run with no compiling: keys, scalars, constants and layouts.

A Threefry key is held as one `uint64`, so that arrays of keys move like any others.
"""

import math
from collections.abc import Callable, Sequence
from types import EllipsisType

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxnet_init.base.destinations import Destination
from jaxnet_init.base.host import compact
from jaxnet_init.base.types import PyTree, Shape
from jaxnet_init.graph.jaxprs import Op, Var
from jaxnet_init.random.keys import is_counter_based
from jaxnet_init.random.threefry import threefry

_KEY = jax.random.key_dtype("threefry2x32")
_MOST_FOR_ERF = 2**12

# These say where an array is, and change no value.
PLACEMENTS = ("sharding_constraint", "reshard")

# A parameter outside this list might change what a primitive means.
_UNDERSTOOD = {
    *("axis", "bit_width", "broadcast_dimensions", "copy_semantics", "devices", "dimension"),
    *("dimensions", "dtype", "impl", "limit_indices", "new_dtype", "new_sizes", "out_sharding"),
    *("permutation", "shape", "sharding", "sizes", "srcs", "start_indices", "strides", "weak_type"),
}


def fits_numpy(var: Var) -> bool:
    """Whether NumPy can hold it."""
    dtype = getattr(var.aval, "dtype", None)
    return (isinstance(dtype, np.dtype) and dtype != jax.dtypes.float0) or dtype == _KEY


def to_numpy(value: ArrayLike, var: Var) -> np.ndarray:
    """The value of a variable that `fits_numpy`."""
    if var.is_key:
        return _wrap(np.asarray(jax.random.key_data(value)))
    return np.asarray(value, var.aval.dtype)


def to_jax(array: np.ndarray, var: Var, to: Destination) -> jax.Array:
    """Undo `to_numpy`."""
    if var.is_key:
        return jax.random.wrap_key_data(jax.device_put(words(array), to), impl="threefry2x32")
    return jax.device_put(array, to)


def words(keys: np.ndarray) -> np.ndarray:
    """Each key's two words, on a new last axis."""
    return np.stack(_halves(keys), axis=-1)


def counts_up(op: Op) -> bool:
    """Whether a draw or a split hashes the counters 0, 1, 2 and so on."""
    with op.eqn.ctx.manager:
        is_plain = _is_understood(op) and op.inputs[0].aval.dtype == _KEY
        return is_plain and is_counter_based("threefry2x32")


def evaluate(op: Op, args: list[np.ndarray]) -> list[np.ndarray] | None:
    """The outputs, or None if JAX has to compute them."""
    if op.name in PLACEMENTS:
        return args
    if not (_is_understood(op) and all(map(fits_numpy, op.outputs))):
        return None
    with np.errstate(all="ignore"):
        if op.name in _LAYOUTS and (op.name != "random_split" or counts_up(op)):
            result = _LAYOUTS[op.name](op.params, *args)
            return [np.asarray(each) for each in (result if type(result) is list else [result])]
        if op.name in _ELEMENTWISE and _agrees_with_xla(op, args):
            (output,) = op.outputs
            result = np.asarray(_ELEMENTWISE[op.name](*map(compact, args)))
            return [np.broadcast_to(result.astype(output.aval.dtype), output.shape)]
    return None


def _is_understood(op: Op) -> bool:
    return all(
        name in _UNDERSTOOD or value is None or (name, value) == ("num_streams", 1)
        for name, value in op.params.items()
    )


def _agrees_with_xla(op: Op, args: list[np.ndarray]) -> bool:
    """Integer division, casts to integers and the narrowest floats differ at their edges."""
    given, made = op.inputs[0].aval.dtype, op.outputs[0].aval.dtype
    if not all(d == jnp.bfloat16 or getattr(d, "kind", "") in tuple("biuf") for d in (given, made)):
        return False
    if jnp.issubdtype(made, jnp.floating):
        return made.itemsize > 1 and (op.name != "erf" or compact(args[0]).size <= _MOST_FOR_ERF)
    return given.kind in "biu" and op.name not in ("div", "pow")


def _halves(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return (keys >> np.uint64(32)).astype(np.uint32), keys.astype(np.uint32)


def _join(high: np.ndarray, low: np.ndarray) -> np.ndarray:
    return (high.astype(np.uint64) << np.uint64(32)) | low.astype(np.uint64)


def _wrap(words: np.ndarray) -> np.ndarray:
    return np.asarray(_join(words[..., 0], words[..., 1]))


def _fold_in(keys: np.ndarray, counters: np.ndarray) -> np.ndarray:
    return _join(*threefry(*_halves(keys), *_halves(counters.astype(np.uint64))))


def _split(params: PyTree, keys: np.ndarray) -> np.ndarray:
    shape = params["shape"]
    counters = np.arange(math.prod(shape)).reshape(shape)
    return _fold_in(keys.reshape(keys.shape + (1,) * len(shape)), counters)


def _seed(_: object, seed: np.ndarray) -> np.ndarray:
    """A seed of under 64 bits fills the low word, with its sign."""
    return (seed if seed.itemsize == 8 else seed.astype(np.uint32)).astype(np.uint64)


def _broadcast(array: np.ndarray, shape: Shape, kept: Sequence[int]) -> np.ndarray:
    new = [axis for axis in range(len(shape)) if axis not in kept]
    return np.broadcast_to(np.expand_dims(array, new), shape)


def _slice(params: PyTree, array: np.ndarray) -> np.ndarray:
    steps = params["strides"] or (1,) * array.ndim
    index: tuple[slice | EllipsisType, ...] = (
        *map(slice, params["start_indices"], params["limit_indices"], steps, strict=True),
        ...,
    )
    return array[index]


def _reshape(params: PyTree, array: np.ndarray) -> np.ndarray:
    return array.transpose(params["dimensions"] or range(array.ndim)).reshape(params["new_sizes"])


def _iota(params: PyTree) -> np.ndarray:
    shape, axis = params["shape"], params["dimension"]
    return _broadcast(np.arange(shape[axis]).astype(params["dtype"]), shape, [axis])


_LAYOUTS: dict[str, Callable[..., np.ndarray | list[np.ndarray]]] = {
    **dict.fromkeys(("copy", "device_put", "random_clone", "stop_gradient"), lambda _, *x: list(x)),
    "broadcast_in_dim": lambda p, x: _broadcast(x, p["shape"], p["broadcast_dimensions"]),
    "concatenate": lambda p, *xs: np.concatenate(xs, p["dimension"]),
    "iota": _iota,
    "reshape": _reshape,
    "slice": _slice,
    "split": lambda p, x: np.split(x, np.cumsum(p["sizes"])[:-1], p["axis"]),
    "squeeze": lambda p, x: x.squeeze(p["dimensions"]),
    "stack": lambda p, *xs: np.stack(xs, p["axis"]),
    "transpose": lambda p, x: x.transpose(p["permutation"]),
    "unstack": lambda p, x: list(np.moveaxis(x, p["axis"], 0)),
    "random_fold_in": lambda _, keys, data: _fold_in(keys, data.astype(np.uint32)),
    "random_seed": _seed,
    "random_split": _split,
    "random_unwrap": lambda _, keys: words(keys),
    "random_wrap": lambda _, data: _wrap(data),
    "threefry2x32": lambda _, *words: list(threefry(*np.broadcast_arrays(*words))),
}
_ELEMENTWISE: dict[str, Callable[..., np.ndarray]] = {
    "add": np.add,
    "convert_element_type": np.asarray,
    "div": np.divide,
    "erf": np.vectorize(math.erf, [float]),
    "max": np.maximum,
    "min": np.minimum,
    "mul": np.multiply,
    "neg": np.negative,
    "nextafter": np.nextafter,
    "pow": np.power,
    "sqrt": np.sqrt,
    "sub": np.subtract,
}
