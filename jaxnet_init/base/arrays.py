"""The arrays in a pytree, apart from its flags, numbers and functions."""

import dataclasses
from collections.abc import Sequence
from typing import Self

import jax
from jax.tree_util import PyTreeDef

from jaxnet_init.base import checks
from jaxnet_init.base.types import PyTree


@dataclasses.dataclass(frozen=True)
class Skeleton:
    """A pytree without its arrays.

    Attributes:
        others: the other leaves, with None in place of each array.
        refs: the positions of the arrays that were in a `jax.Ref`.
    """

    structure: PyTreeDef
    others: tuple[object, ...]
    refs: frozenset[int]
    types: tuple[type, ...]  # of the other leaves, since `1 == 1.0 == True`

    def __hash__(self) -> int:
        return len(self.others)  # its leaves need not be hashable

    @property
    def positions(self) -> list[int]:
        """Which of the leaves are arrays."""
        return [position for position, leaf in enumerate(self.others) if leaf is None]

    def filled(self, arrays: Sequence[PyTree]) -> PyTree:
        """The tree with these arrays."""
        leaves = list(self.others)
        for position, array in zip(self.positions, arrays, strict=True):
            leaves[position] = jax.new_ref(array) if position in self.refs else array
        return jax.tree.unflatten(self.structure, leaves)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Arrays:
    """Any pytree, as one that JAX's transformations take: only its arrays are leaves."""

    arrays: list[PyTree]
    skeleton: Skeleton = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, tree: PyTree) -> Self:
        """A `jax.ShapeDtypeStruct` counts as an array, and a `jax.Ref` is read."""
        leaves, structure = jax.tree.flatten(tree)
        refs = frozenset(i for i, leaf in enumerate(leaves) if isinstance(leaf, jax.Ref))
        leaves = [leaf[...] if i in refs else leaf for i, leaf in enumerate(leaves)]
        kinds = (*checks.ARRAY_TYPES, jax.ShapeDtypeStruct)
        others = tuple(None if isinstance(leaf, kinds) else leaf for leaf in leaves)
        arrays = [leaf for leaf in leaves if isinstance(leaf, kinds)]
        return cls(arrays, Skeleton(structure, others, refs, tuple(map(type, others))))

    def tree(self) -> PyTree:
        return self.skeleton.filled(self.arrays)
