import collections
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxnet_init as jx
from tests.support import by_path

sizes = st.integers(1, 4)
layers = st.recursive(
    st.builds(jx.Dense, sizes, sizes, use_bias=st.booleans()) | st.just(jx.AlphaDropout(0.1)),
    lambda inner: (
        inner.map(jx.Frozen) | st.lists(inner, max_size=3).map(lambda items: jx.Sequential(*items))
    ),
    max_leaves=5,
)
params = st.builds(
    jx.Param,
    st.lists(st.integers(0, 3), max_size=3),
    st.just(jx.initializers.normal()),
    role=st.sampled_from(["weight", "bias", "scale", "embedding"]),
)
specs = st.recursive(
    layers | params,
    lambda inner: st.one_of(
        inner.map(jx.Frozen),
        st.lists(inner, max_size=3),
        st.tuples(inner, inner),
        st.dictionaries(st.sampled_from(["l2", "l10", "é", "0"]), inner, max_size=3),
    ),
    max_leaves=6,
)


@given(specs, st.sampled_from("CF"))
def test_every_query_agrees_with_init(spec, order):
    tree = jx.init(spec, jax.random.key(0))
    arrays, table = by_path(tree), jx.describe(spec)
    assert {path: (p.shape, p.dtype) for path, p in table.items()} == {
        path: (array.shape, array.dtype) for path, array in arrays.items()
    }
    assert jx.param_keys(spec) == list(table) == jx.param_keys(jax.tree.map(lambda x: x, spec))
    assert jx.num_params(spec) == sum(array.size for array in arrays.values())
    assert jx.weight_keys(spec) == [path for path in table if jx.is_weight(spec, path)]
    assert jx.bias_keys(spec) == [path for path in table if jx.is_bias(spec, path)]
    vector = jx.flatten(spec, tree, order=order)
    assert vector.tolist() == [x for path in table for x in np.asarray(arrays[path]).ravel(order)]
    back = jx.unflatten(spec, vector, order=order)
    assert jax.tree.map(lambda a: a.tolist(), back) == jax.tree.map(lambda a: a.tolist(), tree)


def test_paths_and_roles():
    class RMSNorm2D(jx.Layer):
        def parts(self):
            return {"scale": jx.Param((2,), role="scale")}

    block = jx.Sequential(
        jx.Dense(2, 2, name="z"), jx.Frozen(jx.Dense(2, 2, use_bias=False)), RMSNorm2D()
    )
    spec = {
        "table": jx.Param((9, 2), role="embedding"),
        "net": jx.Sequential(jx.AlphaDropout(0.1), jx.Frozen(block), name="ignored"),
    }
    paths = [
        "net/sequential_0/z/kernel",
        "net/sequential_0/z/bias",
        "net/sequential_0/dense_0/kernel",
        "net/sequential_0/rms_norm2d_0/scale",
        "table",
    ]
    assert jx.param_keys(spec) == paths
    assert jx.weight_keys(spec) == [paths[0], paths[2], "table"]
    assert jx.bias_keys(spec) == [paths[1]]
    assert [param.frozen for param in jx.describe(spec).values()] == [True] * 4 + [False]


def test_a_bias_sees_its_layers_fans():
    for param in jx.describe(jx.Dense(4, 5)).values():
        assert (param.fan_in, param.fan_out) == (4, 5)


def test_collections_keep_their_nesting(key):
    pair = collections.namedtuple("pair", "left right")
    one = jx.Param((), jx.initializers.ones)
    spec = {"b": [one, jx.Activation("relu"), (one,)], "a": pair(one, {10: one, 2: one})}
    assert jx.param_keys(spec) == ["a/0", "a/1/2", "a/1/10", "b/0", "b/2/0"]
    tree = jx.init(spec, key)
    assert tree == {"a": pair(1, {2: 1, 10: 1}), "b": [1, {}, (1,)]}
    assert type(tree["a"]) is pair


def test_describing_allocates_nothing():
    before = len(jax.live_arrays())
    spec = [jx.Dense(10**6, 10**6)] * 70
    assert jx.num_params(spec) == 70 * (10**12 + 10**6)
    assert len(jx.describe(spec)) == 140
    assert len(jax.live_arrays()) <= before


def test_unwrap():
    dense = jx.Dense(2, 2)
    net = jx.Sequential(jx.Frozen(dense))
    assert jx.unwrap(dense) is dense
    assert jx.unwrap(jx.Frozen(jx.Frozen(net))) is net
    assert jx.unwrap(jx.Frozen({"a": [jx.Frozen(dense)]})) == {"a": [dense]}


@pytest.mark.parametrize("wrap", [jx.Frozen, jx.Sequential, lambda spec: [spec]])
def test_nesting_is_limited_to_100(key, wrap):
    spec = jx.Dense(2, 2)
    for _ in range(100):
        spec = wrap(spec)
    tree = jx.init(spec, key)
    assert jx.flatten(spec, tree).shape == (6,)
    assert "Dense" in repr(spec)
    assert spec == jax.tree.map(lambda x: x, spec) == pickle.loads(pickle.dumps(spec))
    if not isinstance(spec, list):
        assert jax.jit(jx.apply)(spec, tree, jnp.ones(2)).shape == (2,)
    with pytest.raises(ValueError, match="more than 100 deep"):
        jx.describe(wrap(spec))


def test_a_list_that_holds_itself_is_refused():
    loop = []
    loop.append(loop)
    for use in (jx.describe, jx.Frozen, jx.unwrap):
        with pytest.raises(ValueError, match="more than 100 deep"):
            use(loop)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jx.is_bias(jx.Dense(1, 1), "bais"), ValueError, "'bais'; did you mean 'bias'"),
        (lambda: jx.is_weight(jx.Dense(1, 1), 0), ValueError, "path 0; choose from 'kernel'"),
        (lambda: jx.describe({"a": [None]}), TypeError, "^a/0: .*None, not a spec"),
        (lambda: jx.describe({"a": jx.Dense}), TypeError, r"^a: .*instance: Dense\(...\)"),
        (lambda: jx.describe({"a/b": jx.Dense(1, 1)}), ValueError, "'a/b'; use a .*without '/'"),
        (lambda: jx.describe({1: [], "a": []}), TypeError, "a dict key is 1"),
        (lambda: jx.Param((3, -1)), ValueError, r"shape is \(3, -1\); pass sizes of 0 or more"),
        (lambda: jx.Param((3, 1.5)), TypeError, "an item of shape is 1.5"),
        (lambda: jx.Param((3,), role="wieght"), ValueError, "did you mean 'weight'"),
        (lambda: jx.Param((3, 4), groups=3), ValueError, "divide the 4 outputs"),
        (lambda: jx.Param((3, 4), in_axes=1), ValueError, "share an axis"),
        (lambda: jx.Param((3,), stacked=2), ValueError, "stacked is 2"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
