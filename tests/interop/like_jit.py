import jax
import jax.numpy as jnp
import numpy as np

import jaxnet_init as jx


def assert_like_jit(fn, *args, **options):
    ours, theirs = jx.fast_init(fn, *args, **options), jax.jit(fn, **options)(*args)
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        assert (type(a), jax.typeof(a)) == (type(b), jax.typeof(b))
        if a.dtype == jax.dtypes.float0:
            continue
        assert a.sharding.is_equivalent_to(b.sharding, a.ndim)
        assert (type(a.sharding), a.committed) == (type(b.sharding), b.committed)
        if jnp.issubdtype(a.dtype, jnp.inexact):
            eps = float(jnp.finfo(a.dtype).eps)
            a, b = np.asarray(a, complex), np.asarray(b, complex)
            largest = abs(b[np.isfinite(b)]).max(initial=0)
            np.testing.assert_allclose(a, b, 0, max(eps, min(50 * eps, 1e-5)) * largest)
        else:
            assert (a == b).all()
