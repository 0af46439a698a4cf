"""How one slice of a parameter is made from a source's tensors."""

from collections.abc import Callable
from typing import NamedTuple

from jaxnet_init.base.host import numpy_for
from jaxnet_init.base.types import Array, Shape


class Recipe(NamedTuple):
    """The tensors that it needs, with their shapes, and what to do with them in that order."""

    needs: dict[str, Shape]
    convert: Callable[..., Array] = lambda array: array


def side_by_side(*arrays: Array) -> Array:
    """Join gates along the last axis."""
    return numpy_for(*arrays).concatenate(arrays, axis=-1)
