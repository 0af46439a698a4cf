"""Casts to the dtype that a `ComputeDtype` asks for."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxnet_init.base import checks
from jaxnet_init.base.types import PyTree
from jaxnet_init.core.node import Node
from jaxnet_init.core.trees import map_by_path


def cast(tree: PyTree, dtype: np.dtype) -> PyTree:
    """A tree's arrays of floats in `dtype`. One without any stays itself, as a Flax `Rngs` must."""

    def is_other(leaf: object) -> bool:
        is_array = isinstance(leaf, checks.ARRAY_TYPES)
        return is_array and checks.is_float(leaf.dtype) and leaf.dtype != dtype  # type: ignore[attr-defined]

    if not any(map(is_other, jax.tree.leaves(tree))):
        return tree
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype) if is_other(leaf) else leaf, tree)


def cast_own(node: Node, params: PyTree, dtype: np.dtype) -> PyTree:
    """Cast a layer's own parameters. Its child layers may yet ask for another dtype."""

    def one(path: str, array: jax.Array) -> jax.Array:
        child = node.children.get(path.partition("/")[0])
        is_own = path in node.table and not (child and child.unwrapped.is_layer)
        return cast(array, dtype) if is_own and node.table[path].role != "statistic" else array

    return params if node.spec.is_container else map_by_path(one, params)
