"""An array whose elements follow from a key and their own positions, and are not yet drawn.

Element i of a draw depends only on its key and on the counter i. So any part of the array can be
made alone, on the host or on a device, and all routes agree.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxnet_init.base.runtime import working_dtype
from jaxnet_init.base.types import Array, Shape
from jaxnet_init.random.threefry import unit_floats

type Distribution = Callable[..., jax.Array]

# An elementwise function of a key's two words, a counter's two words and any scalars. It is
# hashable and holds no shape, so that all the arrays of one distribution share a program.
type Formula = Callable[..., jax.Array]


class Counted(NamedTuple):
    """The leading axes of `shape` may be a stack, whose slices each count from 0.

    Attributes:
        words: each slice's key, along the last axis.
        scalars: each has one value for each slice.
    """

    formula: Formula
    words: Array
    scalars: Sequence[Array]
    shape: Shape
    dtype: np.dtype

    @property
    def stacked(self) -> int:
        """How many axes the stack has."""
        return self.words.ndim - 1


@dataclasses.dataclass(frozen=True)
class OfUniform:
    """The formula for `distribution(u, *scalars)`, or for the one scalar if there is none."""

    distribution: Distribution | None
    dtype: np.dtype

    def __call__(
        self, key0: jax.Array, key1: jax.Array, high: jax.Array, low: jax.Array, *scalars: jax.Array
    ) -> jax.Array:
        if self.distribution is None:
            return jnp.asarray(scalars[0], self.dtype)
        u = unit_floats(key0, key1, high, low, working_dtype(self.dtype))
        return self.distribution(u, *scalars).astype(self.dtype)
