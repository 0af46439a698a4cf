"""The inputs that two models are checked on."""

from typing import NamedTuple

import jax
import numpy as np

from jaxnet_init.base import checks
from jaxnet_init.base.arrays import Arrays
from jaxnet_init.base.runtime import is_eager, working_dtype
from jaxnet_init.base.types import Array, PyTree
from jaxnet_init.core.side_inputs import OPTIONS
from jaxnet_init.porting.distances import as_floats


class Example(NamedTuple):
    """The inputs of one call: by position, and side inputs by name."""

    args: tuple[PyTree, ...]
    named: dict[str, PyTree]


def as_example(args: tuple[PyTree, ...], named: dict[str, PyTree]) -> Example:
    """Refuse inputs that cannot be run."""
    leaves = jax.tree.leaves(example := Example(args, named))
    if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in leaves) or not (args and is_eager()):
        raise TypeError("it runs both models; pass real example inputs, outside any jit or vmap")
    if options := [name for name in named if name in (*OPTIONS, "state")]:
        raise TypeError(
            f"it takes no {options[0]}=, since both models run in inference with no mask; leave it "
            "out, or adopt a function that takes it by position"
        )
    return example


def examples_from(given: Example) -> list[Example]:
    """The user's inputs and a variation. The variation is first if they are as plain as ones."""
    return sorted([given, _varied(given)], key=lambda each: _is_plain(Arrays.of(each).arrays[0]))


def _is_plain(array: Array) -> bool:
    return len(np.unique(np.ravel(array)[:4096])) <= 2


def _varied(given: Example) -> Example:
    """Other inputs in the same ranges. After the first, what looks like a mask stays."""
    split, random = Arrays.of(given), np.random.default_rng(0)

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
