"""What the core needs of a layer that stands for another library's model."""

from collections.abc import Mapping

import jax
import numpy as np

from jaxnet_init.base.types import PyTree
from jaxnet_init.core.node import Table
from jaxnet_init.core.spec import Cache, Layer, looks_ahead
from jaxnet_init.core.wiring import Signal


class Foreign(Layer):
    """A layer with a table in place of parts. `jx.adopt` makes one."""

    def table(self) -> Table:
        """Its parameters and statistics, by path."""
        raise NotImplementedError

    def others(self) -> Mapping[str, jax.ShapeDtypeStruct | None]:
        """The leaves of the model's own form that are not in the table, and each abstract one."""
        raise NotImplementedError

    def takes(self, name: str) -> bool:
        """Whether the model is called with `key`, `train` or `mask`."""
        raise NotImplementedError

    def signals(self, x: Signal, path: str) -> list[Signal]:
        """Its outputs, if it lies at `path` and takes `x`."""
        raise NotImplementedError

    def own_form(self, arrays: Mapping[str, jax.Array], given: PyTree) -> PyTree:
        """The model with these arrays. `given` has the other leaves, if it is in that form."""
        raise NotImplementedError

    def init_cache(self, batch: int, length: int, dtype: np.dtype) -> Cache:
        raise looks_ahead("it is another library's model; use that library's own cache")
