"""Argument checks. Each takes a value and its name, and returns the value in one normal form.

Normal forms keep `1`, `1.0` and `np.int64(1)` from meaning different things to `jit`'s cache, and
keep NumPy scalars from promoting half precision. Traced numbers pass unchecked.
"""

import functools
import math
import operator
import reprlib
import sys
from collections.abc import Callable, Collection, Mapping
from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.typing import DTypeLike

from jaxnet_init.base.errors import suggest
from jaxnet_init.base.types import Array, PyTree

type Check = Callable[[Any, str], Any]

# A Python number, or an array where the number is traced.
type Scalar = float | jax.Array

ARRAY_TYPES = (np.ndarray, np.generic, jax.Array)


def brief(value: object) -> str:
    """Show a user's value in a message, at a bounded length."""
    if isinstance(value, ARRAY_TYPES) and (value.ndim or isinstance(value, jax.Array)):
        return f"{value.dtype}{list(value.shape)}"
    shortener = reprlib.Repr()
    shortener.maxstring = shortener.maxother = 80
    return shortener.repr(value)


def is_concrete(value: object) -> bool:
    """Whether it is an array whose values can be read."""
    return isinstance(value, ARRAY_TYPES) and not isinstance(value, Tracer)


def optional(check: Check) -> Check:
    """Let `None` through."""
    return lambda value, name: None if value is None else check(value, name)


def one_or_several(check: Check) -> Check:
    """One value or a sequence of them, as a tuple."""

    def check_each(value: object, name: str) -> tuple[object, ...]:
        items = value if isinstance(value, tuple | list) else [value]
        return tuple(check(item, f"an item of {name}") for item in items)

    return check_each


def not_uncalled(value: object, name: str, base: type, arguments: str = "...") -> None:
    """Refuse a class where an instance of it belongs."""
    if isinstance(value, type) and issubclass(value, base):
        raise TypeError(
            f"{name} is {value.__name__} itself; call it: {value.__name__}({arguments})"
        )


def integer(value: Any, name: str) -> int:
    """An integer of any library, but not a bool or a float."""
    if not isinstance(value, bool | np.bool_):
        try:
            return operator.index(value)
        except TypeError:
            pass
    raise TypeError(f"{name} is {brief(value)}; pass a Python integer")


def at_least(least: int) -> Check:
    """An integer no smaller than `least`."""

    def check(value: object, name: str) -> int:
        if (count := integer(value, name)) < least:
            raise ValueError(f"{name} is {count}; pass an integer of {least} or more")
        return count

    return check


size = at_least(1)
count = at_least(0)


def text(value: object, name: str) -> str:
    """A string."""
    if not isinstance(value, str):
        raise TypeError(f"{name} is {brief(value)}; pass a string, in quotes")
    return str(value)


def integers(value: Any, name: str) -> tuple[int, ...]:
    """One integer or a sequence of them, as a tuple."""
    if isinstance(value, tuple | list | range) or getattr(value, "shape", ()) != ():
        return tuple(integer(item, f"an item of {name}") for item in value)
    return (integer(value, name),)


def shape(value: object, name: str) -> tuple[int, ...]:
    """Sizes of zero or more."""
    sizes = integers(value, name)
    if min(sizes, default=0) < 0:
        raise ValueError(f"{name} is {sizes}; pass sizes of 0 or more")
    return sizes


def axes_of(shape: tuple[int, ...], axes: tuple[int, ...], name: str) -> tuple[int, ...]:
    """Axes of `shape`, counted from the front."""
    rank = len(shape)
    if not all(-rank <= axis < rank for axis in axes):
        raise ValueError(f"{name} is {axes}, but shape {shape} has {rank} axes; name only those")
    return tuple(axis % rank for axis in axes)


def numbers(value: Any, name: str) -> Array:
    """An array of numbers, from JAX, PyTorch or anything that NumPy can read."""
    if type(value) is np.ndarray and value.dtype.kind in "biufc":
        return value
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        kind = str(value.dtype).removeprefix("torch.")
        if kind.startswith(("bfloat", "float8")):  # which have no NumPy form of their own
            bits = getattr(sys.modules["torch"], f"int{8 * value.itemsize}")
            value = value.view(bits).numpy().view(jnp.dtype(kind))
    try:
        array = value if isinstance(value, jax.Array) else np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} is {brief(value)}; pass rows of equal length") from error
    if not is_numeric(array.dtype):
        raise TypeError(f"{name} is {brief(value)}; pass numbers")
    return array


def not_empty(tree: PyTree) -> None:
    """Refuse inputs on which nothing can be measured."""
    arrays = [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, ARRAY_TYPES)]
    if arrays and not arrays[0].size:
        raise ValueError(f"the input is {brief(arrays[0])}; pass at least one example")


@functools.lru_cache(maxsize=64)
def is_float(dtype: DTypeLike) -> bool:
    """Whether it is a real float. Cached, like all that a tiny eager call has to ask."""
    return bool(jnp.issubdtype(dtype, jnp.floating))


@functools.lru_cache(maxsize=64)
def is_numeric(dtype: np.dtype) -> bool:
    """Whether it holds numbers or bools."""
    return bool(jnp.issubdtype(dtype, jnp.number) or dtype == np.bool_)


def as_array(value: object) -> jax.Array:
    """One array. `jnp.asarray` would stack several, and is slow even when it has nothing to do."""
    if isinstance(value, jax.Array):
        return value
    leaves = jax.tree.leaves(value)
    if any(leaf is not value and np.ndim(leaf) for leaf in leaves):
        raise TypeError(
            f"the input is a {type(value).__name__} of arrays, where one array belongs; "
            "pick one or join them first, as with jx.Activation(lambda pair: pair[0])"
        )
    return jnp.asarray(value)


def floats(value: object, name: str) -> jax.Array:
    """A JAX array of real floats."""
    array = as_array(value)
    if not is_float(array.dtype):
        raise TypeError(f"{name} has dtype {array.dtype}; pass floats, as in x.astype('float32')")
    return array


def flag(value: object, name: str) -> bool:
    """A bool that is known before tracing."""
    if type(value) is bool:
        return value
    if isinstance(value, Tracer):
        raise TypeError(f"{name} is traced, but picks a branch; list it in jit's static_argnames")
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} is {brief(value)}; pass True or False")
    return bool(value)


def real(value: Any, name: str) -> Scalar:
    """One real number, as a Python float."""
    if type(value) is float:
        return value
    if isinstance(value, ARRAY_TYPES):
        kinds = (jnp.floating, jnp.integer)
        is_real = not value.ndim and any(jnp.issubdtype(value.dtype, kind) for kind in kinds)
    else:
        is_real = isinstance(value, Real) and not isinstance(value, bool)
    if not is_real:
        raise TypeError(f"{name} is {brief(value)}; pass one real number")
    if isinstance(value, int) and abs(value) > sys.float_info.max:
        raise ValueError(f"{name} is {brief(value)}; pass a number that a float can hold")
    return value if isinstance(value, Tracer) else float(value)


def within(low: float, high: float, wanted: str) -> Check:
    """A finite number in the closed interval."""

    def check(value: object, name: str) -> Scalar:
        number = real(value, name)
        if isinstance(number, float) and not (low <= number <= high and math.isfinite(number)):
            raise ValueError(f"{name} is {number}; pass {wanted}")
        return number

    return check


finite = within(-math.inf, math.inf, "a finite number")
non_negative = within(0.0, math.inf, "a finite number of 0 or more")
positive = within(sys.float_info.min, math.inf, "a finite number above 0")
probability = within(0.0, 1.0, "a probability in [0, 1]")


def or_array(check: Check) -> Check:
    """Also accept an array, which is copied if its owner could change it."""

    def check_or_copy(value: object, name: str) -> object:
        if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim):
            try:
                return np.array(value, float)
            except (TypeError, ValueError, OverflowError) as error:
                repair = "pass real numbers, in rows of equal length"
                raise TypeError(f"{name} is {brief(value)}; {repair}") from error
        return value if isinstance(value, jax.Array) and value.ndim else check(value, name)

    return check_or_copy


def one_of(options: Collection[str]) -> Check:
    """One of a few names."""

    def check(value: object, name: str) -> str:
        if not isinstance(value, str) or value not in options:
            raise ValueError(f"{name} is {brief(value)}, unknown here; {suggest(value, options)}")
        return value

    return check


def pairs(check_key: Check, check_value: Check) -> Check:
    """A mapping, or its items, as a tuple of pairs in the same order."""

    def check(value: Any, name: str) -> tuple[tuple[object, object], ...]:
        items = list(value.items()) if isinstance(value, Mapping) else value
        is_sequence = isinstance(items, tuple | list)
        if not (is_sequence and all(isinstance(i, tuple | list) and len(i) == 2 for i in items)):
            raise TypeError(f"{name} is {brief(value)}; pass a dict")
        return tuple(
            (check_key(key, f"a key of {name}"), check_value(item, f"{name}[{brief(key)}]"))
            for key, item in items
        )

    return check


def dtype(value: Any, name: str) -> np.dtype:
    """A numeric dtype. Python's own number types mean JAX's defaults for them."""
    try:
        parsed = jnp.dtype(value)
    except TypeError, ValueError, SyntaxError:
        parsed = np.dtype(object)
    if not is_numeric(parsed):
        raise TypeError(f"{name} is {brief(value)}; pass a dtype such as jnp.float32")
    is_python_type = any(value is kind for kind in (int, float, complex))
    return np.dtype(jax.dtypes.canonicalize_dtype(parsed)) if is_python_type else parsed
