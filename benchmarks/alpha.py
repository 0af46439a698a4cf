"""The alpha dropout to compare with."""

import jax
import jax.numpy as jnp

RATE = 0.1


def usual_alpha_dropout(key: jax.Array, x: jax.Array, rate: float) -> jax.Array:
    """What people write by hand."""
    alpha_prime, keep = -1.7580993408473766, 1 - rate
    a = (keep + alpha_prime**2 * keep * rate) ** -0.5
    mask = jax.random.bernoulli(key, keep, x.shape)
    return a * jnp.where(mask, x, alpha_prime) - a * rate * alpha_prime
