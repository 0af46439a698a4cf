"""Masks under XLA's usual optimisations, which `quick_compiles` would turn off."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxnet_init as jx
from tests.support import normals


def test_cross_attention_to_a_padded_context_compiles_in_bfloat16(key):
    """With these sizes, a selection in bfloat16 makes XLA abort on x86."""
    spec = jx.MultiHeadAttention(16, 2, context="memory")
    params, x, memory = jx.init(spec, key), normals(8, 5, 16), normals(8, 6, 16, seed=1)
    is_real = np.arange(6) < np.arange(8)[:, None]

    @jax.jit
    @jax.grad
    def gradient(params, spec, x, memory, is_real):
        y = jx.apply(spec, params, x, memory=memory, memory_mask=is_real)
        return jnp.square(y.astype(jnp.float32)).sum()

    half, full = (
        gradient(params, each, x, memory, is_real)["value"]["kernel"]
        for each in (jx.ComputeDtype(spec, jnp.bfloat16), spec)
    )
    assert np.linalg.norm(half - full) < 0.02 * np.linalg.norm(full)
