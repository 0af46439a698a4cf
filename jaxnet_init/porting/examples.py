"""The inputs that two models are checked on."""

from collections.abc import Sequence

import jax
import numpy as np

from jaxnet_init.base import checks
from jaxnet_init.base.arrays import Arrays
from jaxnet_init.base.runtime import is_eager, working_dtype
from jaxnet_init.base.types import Array, PyTree
from jaxnet_init.porting.distances import as_floats


def require_values(args: Sequence[PyTree]) -> None:
    """Refuse inputs that cannot be run."""
    is_abstract = any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(args))
    if is_abstract or not (args and is_eager()):
        raise TypeError("it runs both models; pass real example inputs, outside any jit or vmap")


def examples_from(args: Sequence[PyTree]) -> list[Sequence[PyTree]]:
    """The user's inputs and a variation. The variation is first if they are as plain as ones."""
    return sorted([args, _varied(args)], key=lambda each: _is_plain(Arrays.of(each).arrays[0]))


def _is_plain(array: Array) -> bool:
    return len(np.unique(np.ravel(array)[:4096])) <= 2


def _varied(args: Sequence[PyTree]) -> Sequence[PyTree]:
    """Other inputs in the same ranges. After the first, what looks like a mask stays."""
    split, random = Arrays.of(tuple(args)), np.random.default_rng(0)

    def varied(position: int, array: Array) -> Array:
        if not np.issubdtype(working_dtype(array.dtype), np.number) or (
            position and _is_plain(array)
        ):
            return array
        values = as_floats(array)
        if checks.is_float(array.dtype):
            noise = (values.std() or 1.0) * random.standard_normal(values.shape)
            return (values + noise).astype(array.dtype)
        high = max(values.max(initial=0), 1) + 1
        return random.integers(min(values.min(initial=high), high - 2), high, values.shape).astype(
            array.dtype
        )

    return split.skeleton.filled([varied(*each) for each in enumerate(split.arrays)])
