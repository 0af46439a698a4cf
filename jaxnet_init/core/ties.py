"""Parameters that stand for another parameter."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp

from jaxnet_init.base.errors import suggest
from jaxnet_init.core.param import Param, Tie
from jaxnet_init.core.paths import join


def find_source(path: str, param: Param, tie: Tie, params: Mapping[str, Param]) -> str:
    """The path of what the Param at `path` stands for.

    A path that the root lacks is sought from the nearest container outward, so a network with a
    tie inside still works as part of a larger one.
    """
    names = path.split("/")
    scopes = ["", *("/".join(names[:depth]) for depth in range(len(names) - 1, 0, -1))]
    found = next((full for scope in scopes if (full := join(scope, tie.to)) in params), None)
    if found is None:
        raise ValueError(
            f"it is tied to {tie.to!r}, where no parameter is stored; {suggest(tie.to, params)}"
        )
    source = params[found]
    if not _fits(source, param, tie.transpose):
        repair = "tie it to a parameter of that shape"
        if _fits(source, param, not tie.transpose):
            repair = f"pass transpose={not tie.transpose}"
        raise ValueError(
            f"it needs shape {param.shape}, but {found!r} has {source.shape}"
            f"{' before it is transposed' if tie.transpose else ''}; {repair}"
        )
    return found


def _fits(source: Param, param: Param, transpose: bool) -> bool:
    shape = source.slice_shape
    if transpose and len(shape) < 2:
        return False
    shape = (*shape[:-2], shape[-1], shape[-2]) if transpose else shape
    stack, wanted = source.shape[: source.stacked], param.shape[: param.stacked]
    return shape == param.slice_shape and stack == wanted[: len(stack)]


def borrow(array: jax.Array, source: Param, param: Param, tie: Tie) -> jax.Array:
    """The source's array as `param` sees it. Every slice of a stack gets the same one."""
    array = jnp.swapaxes(array, -1, -2) if tie.transpose else array
    repeated = range(source.stacked, param.stacked)
    return jnp.broadcast_to(jnp.expand_dims(array, repeated), param.shape)
