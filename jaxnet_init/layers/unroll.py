"""The loop over time that all recurrent layers share."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jaxnet_init.base.runtime import working_dtype
from jaxnet_init.base.types import PyTree
from jaxnet_init.core.masks import Mask
from jaxnet_init.layers.affine import affine

# Arrays of (batch, hidden). The first is the output, h.
type State = tuple[jax.Array, ...]

# On CPU, one product for all steps pays only where a step's own would be this thin and this wide.
_LARGEST_THIN_BATCH, _SMALLEST_WIDE_KERNEL = 15, 2**10


class Cell(NamedTuple):
    """`feed(params, x)` gives what adds to `h @ recurrent_kernel`, and what `step` takes aside."""

    feed: Callable[[PyTree, jax.Array], tuple[jax.Array, jax.Array | None]]
    step: Callable[[State, jax.Array, PyTree], State]
    states: int


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def unroll(
    cell: Cell, params: PyTree, x: jax.Array, real: Mask, start: State
) -> tuple[jax.Array, State]:
    """Every h, for `x` and `real` with time first. Where a step is not real, the state stays.

    It also gives the last state, unless `start` is empty, which stands for zeros.
    """
    kernel, feed = params["recurrent_kernel"], functools.partial(cell.feed, params)
    is_known = not jax.export.is_symbolic_dim(batch := x.shape[1])
    is_thin = (
        is_known and batch <= _LARGEST_THIN_BATCH and params["kernel"].size >= _SMALLEST_WIDE_KERNEL
    )
    if is_thin or jax.default_backend() != "cpu":
        return _loop(cell, kernel, real, start, feed(x))
    return _loop(cell, kernel, real, start, x, feed)


@unroll.defjvp
def _unroll_jvp(cell: Cell, primals: PyTree, tangents: PyTree) -> tuple[PyTree, PyTree]:
    # The ordinary derivative, except that a change of the kernel enters as a change of the inputs.
    # Its gradient is then one large product after the loop, not a product and a sum in each step.
    (params, x, real, start), (params_dot, x_dot, _, start_dot) = primals, tangents
    fed, (inputs_dot, aside_dot) = jax.jvp(cell.feed, (params, x), (params_dot, x_dot))
    loop = functools.partial(_loop, cell, params["recurrent_kernel"], real)
    (outputs, end), linear = jax.linearize(loop, start, fed)
    first = start[0].astype(outputs.dtype)[None] if start else jnp.zeros_like(outputs[:1])
    previous = jnp.concatenate([first, outputs])[:-1]
    inputs_dot += affine(previous, params_dot["recurrent_kernel"], None)
    return (outputs, end), linear(start_dot, (inputs_dot, aside_dot))


def _loop(
    cell: Cell,
    kernel: jax.Array,
    real: Mask,
    start: State,
    steps: PyTree,
    feed: Callable[[jax.Array], PyTree] | None = None,
) -> tuple[jax.Array, State]:
    """`steps` are what `cell.feed` gives, or else what `feed` takes."""
    # Products take the narrow dtype. The state does not, or small changes to it would round away.
    wide = working_dtype(kernel.dtype)
    # The backward pass keeps only the gates. The rest is quicker to recompute than to store.
    policy = jax.checkpoint_policies.save_only_these_names("gates")

    def widened(arrays: PyTree) -> PyTree:
        return jax.tree.map(lambda array: array.astype(wide), arrays)

    @functools.partial(jax.checkpoint, prevent_cse=False, policy=policy)
    def advance(state: State, each: PyTree) -> tuple[State, jax.Array]:
        is_real, (inputs, aside) = each[0], widened(feed(each[1])) if feed else each[1]
        recurrent = jnp.dot(state[0].astype(kernel.dtype), kernel, preferred_element_type=wide)
        new = cell.step(state, checkpoint_name(recurrent + inputs, "gates"), aside)
        if is_real is not None:
            new = tuple(jnp.where(is_real[:, None], *pair) for pair in zip(new, state, strict=True))
        return new, new[0]

    # Made from the inputs, so that it is sharded like them.
    first = feed(steps.sum(0))[0] if feed else steps[0].sum(0)
    zeros = jnp.zeros_like(first[:, : len(kernel)], wide)
    state = tuple(zeros + array for array in widened(start)) or (zeros,) * cell.states
    # On CPU, a scan converts the whole of a narrow stack each time that it writes one step.
    end, outputs = jax.lax.scan(advance, state, (real, steps if feed else widened(steps)))
    return outputs.astype(kernel.dtype), end if start else ()
