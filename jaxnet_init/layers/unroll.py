"""The loop over time that all recurrent layers share."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jaxnet_init.base.runtime import plainly, working_dtype
from jaxnet_init.core.masks import Mask
from jaxnet_init.layers.affine import affine
from jaxnet_init.random.whole import materialised

# Arrays of (batch, hidden). The first is the output, h.
State = tuple[jax.Array, ...]
Step = Callable[[State, jax.Array, Any], State]


def _loop(
    step: Step,
    states: int,
    kernel: jax.Array,
    real: Mask,
    inputs: jax.Array,
    aside: Any,
    *,
    store: Callable[[Any], Any] = lambda gates: gates,
) -> jax.Array:
    """Every h of `state = step(state, h @ kernel + inputs[t], aside[t])`, where `real[t]`."""
    # Products take the narrow dtype. The state does not, or small changes to it would round away.
    wide = working_dtype(inputs.dtype)
    # The backward pass keeps only the gates. The rest is quicker to recompute than to store.
    policy = jax.checkpoint_policies.save_only_these_names("gates")

    @functools.partial(jax.checkpoint, prevent_cse=False, policy=policy)
    def advance(state: State, each: Any) -> tuple[State, jax.Array]:
        is_real, inputs, aside = each
        recurrent = jnp.dot(state[0].astype(kernel.dtype), kernel, preferred_element_type=wide)
        gates, aside = store((checkpoint_name(recurrent + inputs, "gates"), aside))
        new = step(state, gates, aside)
        if is_real is not None:
            new = tuple(jnp.where(is_real[:, None], *pair) for pair in zip(new, state, strict=True))
        return new, new[0]

    start = jnp.zeros_like(inputs.sum(0)[:, : len(kernel)], wide)  # and so sharded like the batch
    # On CPU, a scan converts the whole of a narrow stack each time that it writes one step.
    fed = jax.tree.map(lambda array: array.astype(wide), (inputs, aside))
    return jax.lax.scan(advance, (start,) * states, (real, *fed))[1].astype(kernel.dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def unroll(
    step: Step, states: int, kernel: jax.Array, real: Mask, inputs: jax.Array, aside: Any
) -> jax.Array:
    """`_loop`. On CPU, a step that slices its own input out of the sequence is not vectorised."""

    def store(arrays: Any) -> Any:
        return jax.lax.platform_dependent(
            cpu=lambda: materialised(lambda: arrays), default=lambda: arrays
        )

    return _loop(
        step, states, kernel, real, inputs, aside, store=(lambda a: a) if plainly.value else store
    )


@unroll.defjvp
def _unroll_jvp(
    step: Step, states: int, primals: Any, tangents: Any
) -> tuple[jax.Array, jax.Array]:
    # The ordinary derivative, except that a change of the kernel enters as a change of the inputs.
    # Its gradient is then one large product after the loop, not a product and a sum in each step.
    (kernel, real, *fed), (kernel_dot, _, inputs_dot, aside_dot) = primals, tangents
    outputs, linear = jax.linearize(functools.partial(_loop, step, states, kernel, real), *fed)
    previous = jnp.pad(outputs, ((1, 0), (0, 0), (0, 0)))[:-1]
    return outputs, linear(inputs_dot + affine(previous, kernel_dot, None), aside_dot)
