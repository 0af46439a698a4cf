"""Properties of layers, containers and wrappers nested at random."""

import functools
import json

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxnet_init as jx
from tests.support import assert_close, by_path, normals, scrambled

pytestmark = [pytest.mark.usefixtures("quick_compiles"), pytest.mark.slow]

# All of these keep the shape (batch, time, 4).
LAYERS = [
    jx.Dense(4, 4),
    jx.Conv(4, 4, (3,), groups=2),
    jx.Conv(4, 4, (2,), padding="CAUSAL", dilation=2),
    jx.ConvTranspose(4, 4, (2,)),
    jx.PositionEmbedding(12, 4),
    jx.MultiHeadAttention(4, 2),
    jx.MultiHeadAttention(4, 1, causal=True),
    jx.LayerNorm(4, epsilon=0.1),
    jx.GroupNorm(4, 2, epsilon=0.1),
    jx.BatchNorm(4, epsilon=0.1, momentum=0.5),
    jx.RNN(4, 4),
    jx.LSTM(4, 4),
    jx.GRU(4, 4),
    jx.MaxPool((3,), strides=1, padding="SAME"),
    jx.AvgPool((2,), strides=1, padding="SAME"),
    jx.TimeDistributed(jx.Sequential(jx.BatchNorm(4, epsilon=0.1), jx.PReLU())),
    jx.Tied(jx.MultiHeadAttention(4, 2), "key/kernel", to="query/kernel"),
]
NESTS = [
    lambda a, b: jx.Sequential(a, b),
    lambda a, b: jx.Residual(a, b),
    lambda a, b: jx.Parallel(a, b, merge="mean"),
    lambda a, b: jx.Residual(a),
    lambda a, b: jx.Repeat(a, 2),
    lambda a, b: jx.Bidirectional(a, "add"),
    lambda a, b: jx.Frozen(a),
    lambda a, b: jx.MaskZero(a, 77.0),
    lambda a, b: jx.DropConnect(a, 0.2),
    lambda a, b: jx.WeightNoise(a, 0.1),
    lambda a, b: jx.Constrained(a, jx.constraints.max_norm(1.0)),
    lambda a, b: jx.Scaled(a, lr=0.5),
]
# These change the time axis, or end it.
ENDINGS = [
    jx.Conv(4, 4, (3,), strides=2),
    jx.Conv(4, 4, (5,), strides=3),
    jx.Conv(4, 4, (3,), padding="VALID"),
    jx.Conv(4, 4, (2,), strides=2, padding=((2, 1),)),
    jx.ConvTranspose(4, 4, (3,), strides=2),
    jx.ConvTranspose(4, 4, (3,), padding="VALID"),
    jx.MaxPool((3,), strides=2, padding="SAME"),
    jx.AvgPool((2,)),
    jx.Residual(jx.Sequential(jx.Conv(4, 4, 3, padding=0), jx.ConvTranspose(4, 4, 3, padding=2))),
    jx.Residual(jx.Conv(4, 4, (3,), strides=2), jx.Conv(4, 4, (1,), strides=2)),
    jx.Bidirectional(jx.Conv(4, 2, (3,), strides=2)),
    jx.Bidirectional(jx.LastTimeStep(jx.LSTM(4, 2))),
    jx.GlobalAvgPool(),
]


def nestings(depth):
    if not depth:
        return st.sampled_from(LAYERS)
    inner = st.integers(0, depth - 1).flatmap(nestings)
    return st.builds(lambda nest, a, b: nest(a, b), st.sampled_from(NESTS), inner, inner)


@settings(max_examples=60)
@given(nestings(5))
def test_queries_agree_with_init(spec):
    params = jx.init(spec, jax.random.key(0))
    arrays, table = by_path(params), jx.describe(spec)
    assert {path: p.shape for path, p in table.items()} == {k: a.shape for k, a in arrays.items()}
    assert jx.param_keys(spec) == list(table)
    assert jx.num_params(spec) == sum(array.size for array in arrays.values())
    assert jx.bias_keys(spec) == [path for path in table if path.endswith("bias")]
    assert jx.weight_keys(spec) == [p for p in table if p.endswith(("kernel", "embedding"))]
    assert all(path.endswith(("mean", "var")) for path in by_path(jx.init_state(spec)))
    assert jax.tree.structure(jx.decay_mask(spec)) == jax.tree.structure(params)
    for order in "CF":
        vector = jx.flatten(spec, params, order=order)
        assert vector.tolist() == [v for p in table for v in np.ravel(arrays[p], order).tolist()]
        chex.assert_trees_all_equal(jx.unflatten(spec, vector, order=order), params)
    assert jx.from_config(json.loads(json.dumps(jx.to_config(spec)))) == spec


# Left padding, right padding and gaps.
MASK = np.array([[0, 0, 0, 0, 1, 1, 1, 1, 1], [1, 1, 1, 1, 1, 0, 0, 0, 0], [0, 1, 0, 1] * 2 + [1]])


def assert_padding_changes_nothing(layer, mask=MASK == 1, train=True):
    """In the real steps of the output, the statistics and the gradients."""
    # The GRU gathers every real step in order, and the norm sees the mask that is left.
    head = jx.LastTimeStep(jx.GRU(4, 4)) if layer not in ENDINGS[-2:] else jx.Dense(4, 4)
    net, key = jx.Sequential(layer, head, jx.BatchNorm(4, epsilon=1.0)), jax.random.key(0)
    params = scrambled(jax.eval_shape(jx.init, net, key))

    @jax.jit
    @functools.partial(jax.grad, has_aux=True)
    def results(params, x, mask):
        y, state = jx.apply_with_state(
            net, params, jx.init_state(net), x, key=key, train=train, mask=mask
        )
        return jnp.sin(y).sum(), (y, state)

    x, padded = normals(len(mask), mask[0].sum(), 4), np.full((*mask.shape, 4), np.nan, np.float32)
    padded[mask] = x.reshape(-1, 4)
    assert_close(results(params, padded, mask), results(params, x, None), 2e-4)


@pytest.mark.parametrize("layer", LAYERS + ENDINGS, ids=range(len(LAYERS + ENDINGS)))
def test_padding_changes_no_layers_result(layer):
    assert_padding_changes_nothing(layer)


@settings(max_examples=20)
@given(nestings(3), st.permutations([True] * 4 + [False] * 3), st.booleans())
def test_padding_changes_no_nestings_result(spec, row, train):
    assert_padding_changes_nothing(spec, np.array([row, row[::-1]]), train)


@pytest.mark.parametrize("layer", ENDINGS[:-2], ids=range(len(ENDINGS) - 2))
def test_each_example_is_padded_for_its_own_length(key, layer):
    net, lengths = jx.Sequential(layer, jx.GlobalAvgPool()), (0, 3, 4, 5, 8)
    params, x = scrambled(jx.init(net, key)), normals(5, 8, 4)
    y = jx.apply(net, params, x, mask=np.arange(8)[::-1] < np.array(lengths)[:, None])
    alone = [jx.apply(net, params, x[[i], -n:])[0] for i, n in enumerate(lengths) if n]
    assert_close(y, np.array([np.zeros(4, np.float32), *alone]))


@pytest.mark.parametrize("layer", [LAYERS[i] for i in (1, 5, 8, 9, 10, 11, 12, 13, 15)], ids=repr)
def test_masked_steps_give_zeros(key, layer):
    net = jx.Sequential(jx.GaussianNoise(1.0), layer)
    params, state = scrambled(jx.init(net, key)), jx.init_state(net)
    y, _ = jx.apply_with_state(net, params, state, normals(3, 9, 4), key=key, train=True, mask=MASK)
    np.testing.assert_array_equal(y.any(axis=-1), MASK)


@settings(max_examples=10)
@given(nestings(3))
def test_a_training_step_moves_nothing_frozen(inner):
    net, key = jx.Sequential(jx.Frozen(inner), inner, jx.Dense(4, 1)), jax.random.key(0)
    params, state = scrambled(jax.eval_shape(jx.init, net, key)), jx.init_state(net)
    tx = jx.optimizer(net, optax.adamw(0.1, weight_decay=0.1))

    def loss(params):
        y, moved = jx.apply_with_state(net, params, state, normals(2, 3, 4), key=key, train=True)
        return y.sum(), moved

    @jax.jit
    def step(params):
        grads, moved = jax.grad(loss, has_aux=True)(params)
        return optax.apply_updates(params, tx.update(grads, tx.init(params), params)[0]), moved

    with jax.numpy_dtype_promotion("standard"):  # for Optax
        before, after = (by_path(p) | by_path(s) for p, s in ((params, state), step(params)))
    changed = {path for path in before if (before[path] != after[path]).any()}
    table = jx.describe(net)
    assert changed & set(table) == {path for path in table if not table[path].frozen}
    assert not any(path.startswith(next(iter(net.parts())) + "/") for path in changed)


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (MASK.T, r"^apply: mask has shape \(9, 3\) and the input \(3, 9, 4\)"),
        (MASK[0], r"mask has shape \(9,\)"),
        ((MASK - 1) * 1e9, "values other than 0 and 1"),
    ],
)
def test_a_bad_mask(mask, message):
    with pytest.raises(ValueError, match=message):
        jx.apply(jx.GlobalAvgPool(), {}, normals(3, 9, 4), mask=mask)


def test_a_stale_mask_is_refused():
    net = jx.Sequential(jx.Activation(lambda x: x[:, ::2]), jx.GlobalAvgPool())
    with pytest.raises(ValueError, match=r"^global_avg_pool_0: the mask .*ctx\.pass_mask"):
        jx.apply(net, {}, normals(3, 9, 4), mask=MASK)
