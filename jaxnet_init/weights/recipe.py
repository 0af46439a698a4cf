"""How one slice of a parameter is made from a source's tensors."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxnet_init.initializers.target import Shape


class Recipe(NamedTuple):
    """The tensors that it needs, with their shapes, and what to do with them in that order."""

    needs: dict[str, Shape]
    convert: Callable[..., Any] = lambda array: array


def numpy_for(*arrays: Any) -> Any:
    """NumPy for NumPy's arrays, which it converts without compiling, and JAX for JAX's."""
    return jnp if any(isinstance(array, jax.Array) for array in arrays) else np


def side_by_side(*arrays: Any) -> Any:
    """Join gates along the last axis."""
    return numpy_for(*arrays).concatenate(arrays, axis=-1)
