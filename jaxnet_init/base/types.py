"""Types that JAX has no name for."""

from typing import Any

import jax
import numpy as np

# Nested containers of arrays, such as parameters or a layer's input. No static type covers them.
type PyTree = Any

type Shape = tuple[int, ...]

type Array = jax.Array | np.ndarray
