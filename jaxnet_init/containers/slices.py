"""The slices of a stack, where each has leaves of its own."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxnet_init.base import checks
from jaxnet_init.base.types import PyTree
from jaxnet_init.base.values import leaf
from jaxnet_init.core.param import Param
from jaxnet_init.core.spec import Spec
from jaxnet_init.initializers.given import Given
from jaxnet_init.initializers.protocol import Initializer
from jaxnet_init.initializers.target import Target


def check_alike(slices: Sequence[Spec]) -> None:
    """Refuse slices that one scan could not run."""
    structures: list[object] = [jax.tree.structure(each) for each in slices]
    for index, other in enumerate(slices):
        if structures[index] != structures[0]:
            raise ValueError(
                f"each gives {other!r} for slice {index}, but {slices[0]!r} for slice 0; change "
                "only leaves such as a rate or an lr, or list the layers in jx.Sequential"
            )


def leaves_that_differ(slices: Sequence[Spec]) -> dict[int, jax.Array]:
    """By its place among a slice's leaves, each leaf that is not the same in all, stacked."""
    columns = enumerate(zip(*map(jax.tree.leaves, slices), strict=True))
    return {place: jnp.asarray(column) for place, column in columns if _differ(column)}


def stacked_lr(params: Sequence[Param]) -> PyTree:
    """The `lr` of the stack of these, as an array that broadcasts to it unless one number does."""
    rates: list[PyTree] = [param.lr for param in params]
    if not _differ(rates):
        return rates[0][None] if np.ndim(rates[0]) else rates[0]
    library = jnp if any(isinstance(rate, jax.Array) for rate in rates) else np
    ones = np.ones((1,) * len(params[0].shape))
    return library.stack(library.broadcast_arrays(*(ones * rate for rate in rates)))


def stacked_init(params: Sequence[Param]) -> Initializer | None:
    """An initializer for the stack of these, if theirs differ."""
    if not _differ(inits := tuple(param.init for param in params)):
        return None
    if isinstance(inits[0], Given):
        raise ValueError(
            "each supplies values by slice; supply the whole stack, outside the Repeat"
        )
    return by_slice(inits, params[0].stacked)


def refuse_others(params: Sequence[Param]) -> None:
    """Refuse a difference that the stack's one Param could not hold."""
    if _differ([param.constraints for param in params]):
        raise ValueError("each gives the slices different constraints; list them in jx.Sequential")


class by_slice(Initializer):
    """An initializer for each slice along one axis of a stack."""

    inits: tuple[Initializer, ...] = leaf()
    inner: int

    def key_path(self, path: str) -> str:
        return self.inits[0].key_path(path)

    def _fill_slices(self, key: jax.Array, target: Target) -> jax.Array:
        axis = target.stacked - self.inner - 1
        shape = target.shape[:axis] + target.shape[axis + 1 :]
        one, keys = (
            target._unchecked(shape=shape, stacked=target.stacked - 1),
            jax.random.split(key, len(self.inits)),
        )
        return jnp.stack(
            [init.fill(k, one) for init, k in zip(self.inits, keys, strict=True)], axis
        )


def _differ(values: Sequence[object]) -> bool:
    def is_same(a: object, b: object) -> bool:
        is_plain = not isinstance(a, checks.ARRAY_TYPES) and not isinstance(b, checks.ARRAY_TYPES)
        return a is b or (is_plain and a == b)

    return not all(is_same(value, values[0]) for value in values)
