"""Join the outputs of branches, and their masks."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxnet_init.base import checks
from jaxnet_init.base.types import PyTree
from jaxnet_init.core import masks
from jaxnet_init.core.context import Context
from jaxnet_init.core.wiring import Kind

_MERGES: dict[str, Callable[[Sequence[jax.Array]], jax.Array]] = {
    "concat": functools.partial(jnp.concatenate, axis=-1),
    "add": functools.partial(functools.reduce, operator.add),
    "mul": functools.partial(functools.reduce, operator.mul),
    "mean": lambda arrays: _MERGES["add"]([array / len(arrays) for array in arrays]),
}
KINDS: dict[str, Kind] = {"concat": "concat", "add": "sum", "mean": "sum", "mul": "plain"}

as_merge = checks.one_of(_MERGES)


class Branch(NamedTuple):
    """A branch's output and its mask."""

    output: PyTree
    mask: masks.Mask


def run_branch(ctx: Context, name: str, params: PyTree, x: PyTree) -> Branch:
    """Run the child called `name`."""
    return Branch(ctx.call(name, params, x), ctx.output_mask)


def merge(how: str, branches: Mapping[str, Branch], ctx: Context, repair: str) -> PyTree:
    """Merge outputs array by array, and pass on as real what is real in all of them."""
    alike = slice(-1 if how == "concat" else None)
    if len({masks.form_of(branch.output, alike) for branch in branches.values()}) > 1:
        shapes = {name: jax.tree.map(jnp.shape, each.output) for name, each in branches.items()}
        found = ", ".join(f"{name} gives {shape}" for name, shape in shapes.items())
        raise ValueError(f"cannot {how} these shapes: {found}; {repair}")
    first, *rest = branches.values()
    outputs, mask = [first.output], first.mask
    for output, other in rest:
        if mask is not None and other is not None and other is not mask:
            output, mask = _reconcile(output, other, mask)
        outputs.append(output)
        mask = other if mask is None else mask
    ctx.pass_mask(mask)
    merged = jax.tree.map(lambda *arrays: _MERGES[how](arrays), *outputs)
    # A branch that did not know of a new mask may have carried padding through.
    return merged if mask is ctx.mask else masks.blank_all(merged, mask)


def _reconcile(output: PyTree, own: jax.Array, other: jax.Array) -> tuple[PyTree, jax.Array]:
    """Line an output up with another branch's, and return it with the mask of both."""
    if not own.ndim == other.ndim == 2:
        return output, masks.both(own, other)
    # A stride or a shrinking window moves real steps to the front. Where both branches have as
    # many, they are the same steps, so they are paired in order.
    paired = own.sum(axis=1) == other.sum(axis=1)

    def lined_up(array: jax.Array) -> jax.Array:
        if not masks.covers(own, array):
            return array
        moved = masks.unpack(masks.pack(array, own), other)
        return jnp.where(masks.spread(paired, array), moved, array)

    return jax.tree.map(lined_up, output), jnp.where(paired[:, None], other, own) & other
