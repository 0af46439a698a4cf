import chex
import jax
import numpy as np

import jaxnet_init as jx
from tests.support import normals

X = normals(5, 4)


def test_gradients_flow_through_but_not_into_it(key):
    def grads(middle):
        net = jx.Sequential(jx.Dense(4, 4), middle, jx.Dense(4, 1))
        return jax.grad(lambda params: jx.apply(net, params, X).sum())(jx.init(net, key))

    free, frozen = grads(jx.Dense(4, 4)), grads(jx.Frozen(jx.Dense(4, 4)))
    assert all(grad.all() for grad in free.pop("dense_1").values())
    assert not any(grad.any() for grad in frozen.pop("dense_1").values())
    chex.assert_trees_all_close(frozen, free)


def test_it_runs_in_inference_mode_and_needs_no_key(key):
    block = jx.Sequential(jx.Dense(4, 4), jx.AlphaDropout(0.5))
    params = jx.init(block, key)
    frozen = jx.apply(jx.Frozen(block), params, X, train=True)
    np.testing.assert_array_equal(frozen, jx.apply(block, params, X))


def test_a_wrapped_collection_is_copied():
    layers = {"a": [jx.Dense(1, 1)]}
    spec = jx.Frozen(layers)
    layers["a"].clear()
    assert jx.param_keys(spec) == ["a/0/kernel", "a/0/bias"]
    assert hash(spec) == hash(jx.Frozen({"a": [jx.Dense(1, 1)]}))
