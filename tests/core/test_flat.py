import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnet_init as jx

NET = jx.Sequential(jx.Dense(2, 3, name="z"), jx.Frozen(jx.Dense(3, 1, name="a")))


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(
    ("order", "kernel"), [("C", [[0, 1, 2], [3, 4, 5]]), ("F", [[0, 2, 4], [1, 3, 5]])]
)
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_declaration_order(transform, order, kernel, dtype):
    vector = np.arange(13).astype(dtype)
    tree = transform(lambda v: jx.unflatten(NET, v, order=order))(vector)
    assert jax.tree.map(lambda a: a.tolist(), tree) == {
        "z": {"kernel": kernel, "bias": [6, 7, 8]},
        "a": {"kernel": [[9], [10], [11]], "bias": [12]},
    }
    back = transform(lambda t: jx.flatten(NET, t, order=order))(tree)
    np.testing.assert_array_equal(back, vector, strict=True)


def test_the_gradient_of_the_vector_is_the_vector_of_gradients(key):
    def loss(params):
        return jx.apply(NET, params, jnp.ones((4, 2))).sum()

    params = jx.init(NET, key)
    flat = jax.grad(lambda v: loss(jx.unflatten(NET, v)))(jx.flatten(NET, params))
    np.testing.assert_allclose(flat, jx.flatten(NET, jax.grad(loss)(params)), rtol=1e-6)
    assert flat[:9].all()
    assert not flat[9:].any()


def test_mixed_precision_survives_a_round_trip(key):
    spec = [jx.Param((2, 2), dtype=jnp.bfloat16), jx.Param((2, 2))]
    params = jx.init(spec, key)
    chex.assert_trees_all_equal(jx.unflatten(spec, jx.flatten(spec, params)), params, strict=True)


def test_a_numpy_vector_is_copied():
    vector = np.zeros(13)
    tree = jx.unflatten(NET, vector)
    vector += 1
    assert not jx.flatten(NET, tree).any()


@pytest.mark.parametrize("shape", [(12,), (14,), (13, 1), ()])
def test_a_vector_of_the_wrong_size(shape):
    with pytest.raises(ValueError, match=r"13 parameters; pass shape \(13,\)") as raised:
        jx.unflatten(NET, np.zeros(shape))
    assert f"vector has shape {shape}" in str(raised.value)


def test_bad_input(key):
    with pytest.raises(ValueError, match=r"order is 'K'.*'C', 'F'"):
        jx.flatten(NET, jx.init(NET, key), order="K")
    with pytest.raises(ValueError, match=r"float32\[3, 2\] at 'kernel', where shape \(2, 3\)"):
        jx.flatten(jx.Dense(2, 3), {"kernel": jnp.ones((3, 2)), "bias": jnp.ones(3)})
    with pytest.raises(TypeError, match="'bias' is int32"):
        jx.flatten(jx.Dense(1, 1), {"kernel": jnp.ones((1, 1)), "bias": jnp.ones(1, int)})
