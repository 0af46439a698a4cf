"""Settings that change JAX's numbers change ours with them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnet_init as jx

SHAPE = (1000, 100)


@pytest.fixture(
    params=[("jax_legacy_random_uniform", False), ("jax_random_normal_mode", "high")], autouse=True
)
def setting(request, users_settings):
    name, value = request.param
    before = jax.config.values[name]
    jax.config.update(name, value)
    yield
    jax.config.update(name, before)


@pytest.mark.parametrize(
    ("name", "tolerance"),
    [("uniform", 0), ("normal", 1e-4), ("truncated_normal", 1e-4), ("orthogonal", 1e-6)],
)
def test_initializers(key, name, tolerance):
    ours, jaxs = (getattr(module, name)(1.0) for module in (jx.initializers, jax.nn.initializers))
    np.testing.assert_allclose(ours(key, SHAPE), jaxs(key, SHAPE), atol=tolerance, rtol=0)


def test_noise_and_masks(key):
    noise = jx.gaussian_noise(key, jnp.zeros(SHAPE), 1.0)
    np.testing.assert_allclose(noise, jax.random.normal(key, SHAPE), atol=1e-4)
    # At an odd multiple of 2⁻²⁴, the last bit of a uniform number decides.
    u = np.asarray(jax.random.uniform(key, SHAPE))
    keep = u.ravel()[np.argmax(u * 2**24 % 2)]
    kept = jx.alpha_dropout_affine(key, jnp.ones(SHAPE), keep, 1, 0, 0)
    np.testing.assert_array_equal(kept, jax.random.bernoulli(key, keep, SHAPE))
