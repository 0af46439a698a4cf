import functools

import chex
import flax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxnet_init as jx
from jaxnet_init import constraints
from tests.support import assert_close, by_path, normals, scrambled

X = normals(8, 4)
STEM = jx.Sequential(jx.Dense(4, 4), jx.BatchNorm(4), jx.Dropout(0.5), name="stem")
NET = jx.Sequential(jx.Frozen(STEM), jx.Dense(4, 2, name="head"))


pytestmark = pytest.mark.usefixtures("users_settings")


def stepped(spec, tx, params, grads):
    tx = jx.optimizer(spec, tx)
    updates, _ = jax.jit(tx.update)(grads, tx.init(params), params)
    return optax.apply_updates(params, updates)


@pytest.mark.parametrize(
    "make",
    [
        lambda spec: optax.adamw(0.1, weight_decay=0.1),
        lambda spec: optax.adamw(0.1, weight_decay=0.1, mask=jx.decay_mask(spec)),
        lambda spec: optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(0.1, momentum=0.9)),
        lambda spec: optax.MultiSteps(optax.lion(0.1), 2),
        lambda spec: optax.adafactor(0.1),
        lambda spec: optax.apply_if_finite(optax.lamb(0.1), 1),
    ],
)
def test_frozen_leaves_keep_their_bits_and_the_rest_train_as_if_alone(key, make):
    def train(spec, tx, params, grads):
        state = tx.init(params)
        for _ in range(4):
            updates, state = jax.jit(tx.update)(grads, state, params)
            params = optax.apply_updates(params, updates)
        return params, sum(map(np.size, jax.tree.leaves(state)))

    params, head = scrambled(jx.init(NET, key)), NET.layers[1]
    params["stem"]["dense_0"]["bias"] = jnp.array([-0.0, 0.0, 1.0, jnp.inf])
    grads = {"stem": jax.tree.map(lambda a: a * jnp.nan, params["stem"]), "head": params["head"]}
    after, held = train(NET, jx.optimizer(NET, make(NET)), params, grads)
    alone, held_alone = train(head, make(head), params["head"], grads["head"])
    for path, array in by_path(params["stem"]).items():
        assert by_path(after["stem"])[path].tobytes() == array.tobytes()
    assert_close(after["head"], alone, 1e-6)
    assert held == held_alone


def test_frozen_holds_through_dropout_and_statistics(key):
    params, state = jx.init(NET, key), jx.init_state(NET)
    y, after = jx.apply_with_state(NET, params, state, X, key=key, train=True)
    chex.assert_trees_all_equal((y, after), jx.apply_with_state(NET, params, state, X))


def test_a_param_can_be_frozen_by_its_own_layer(key):
    class Fixed(jx.Layer):
        def parts(self):
            return {"gain": jx.Param((), role="scale", frozen=True)}

        def forward(self, params, x, ctx):
            return x * params["gain"]

    assert jax.grad(lambda p: jx.apply(Fixed(), p, X).sum())(jx.init(Fixed(), key)) == {"gain": 0}


def test_a_line_search_works_on_the_trained_part(key):
    net = jx.Sequential(jx.Frozen(jx.Dense(4, 4)), jx.Dense(4, 1))
    params, tx = jx.init(net, key), jx.optimizer(net, optax.lbfgs())

    def loss(params):
        return jnp.square(jx.apply(net, params, X) - 1).mean()

    @jax.jit
    def step(params, state):
        value, grad = jax.value_and_grad(loss)(params)
        updates, state = tx.update(grad, state, params, value=value, grad=grad, value_fn=loss)
        return optax.apply_updates(params, updates), state

    after, state = params, tx.init(params)
    for _ in range(20):
        after, state = step(after, state)
    assert loss(after) < 1e-4
    chex.assert_trees_all_equal(after["dense_0"], params["dense_0"])


@pytest.mark.parametrize(
    ("tx", "name"),
    [
        (optax.contrib.sophia(0.1), "obj_fn"),
        (optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.5), opaque_mode=True), "grad_fn"),
    ],
)
def test_an_objective_gets_the_frozen_parameters_too(key, tx, name):
    net = jx.Sequential(jx.Frozen(jx.Dense(4, 4, name="stem")), jx.Dense(4, 1, name="head"))
    params = jx.init(net, key)

    @functools.partial(jax.jit, static_argnums=0)
    def updates(tx, params, fixed):
        def loss(part):
            return jnp.square(jx.apply(net, fixed | part, X) - 1).mean()

        objective = {"obj_fn": loss, "grad_fn": lambda part, _: jax.grad(loss)(part)}[name]
        return tx.update(jax.grad(loss)(params), tx.init(params), params, **{name: objective})[0]

    expected = updates(tx, {"head": params["head"]}, params)
    assert_close(updates(jx.optimizer(net, tx), params, {})["head"], expected["head"])


def test_the_state_is_the_inner_transformations(key):
    tx = jx.optimizer(NET, optax.inject_hyperparams(optax.adam)(0.5))
    state = tx.init(jx.init(NET, key))
    assert state.hyperparams["learning_rate"] == 0.5
    moved = optax.tree_map_params(tx, lambda moment: moment + 1, state)
    assert (optax.tree.get(moved, "mu")["head"]["bias"] == 1).all()


def test_the_decay_mask_goes_by_role():
    net = jx.Sequential(
        jx.Embedding(5, 4),
        jx.Repeat(jx.Sequential(jx.LayerNorm(4), jx.MultiHeadAttention(4, 2), name="blocks"), 2),
        jx.PReLU(4),
        jx.Frozen(jx.Dense(4, 4)),
        jx.Scaled(jx.Scaled(jx.Dense(4, 4), decay=False), lr=2),
    )
    mask = by_path(jx.decay_mask(net))
    assert set(mask) == set(jx.param_keys(net))
    attention = "blocks/multi_head_attention_0"
    assert {path for path, decays in mask.items() if decays} == {
        "embedding_0/embedding",
        *(f"{attention}/{part}/kernel" for part in ("query", "key", "value", "out")),
    }


def test_a_scale_is_that_learning_rate(key):
    layer = jx.Dense(4, 4)
    params = scrambled(jx.init(layer, key))

    def scaled(lr):
        spec = [jx.Scaled(jx.Scaled(layer, lr=lr), lr=0.5), layer]
        return stepped(spec, optax.adamw(0.1, weight_decay=0.5), [params] * 2, [params] * 2)

    expected = [
        stepped(layer, optax.adamw(lr, weight_decay=0.5), params, params) for lr in (0.01, 0.1)
    ]
    assert_close(scaled(0.2), expected, 1e-6)
    assert_close(jax.jit(scaled)(0.2), expected, 1e-6)


@pytest.mark.parametrize(
    ("constraint", "low", "high"),
    [
        (constraints.max_norm(0.9), 0, 0.9),
        (constraints.min_max_norm(0.8, 1.1), 0.8, 1.1),
        (constraints.unit_norm(), 1, 1),
    ],
)
@pytest.mark.parametrize(
    ("layer", "path", "axes"),
    [
        (jx.Dense(4, 30), "kernel", 0),
        (jx.Repeat(jx.Conv(2, 2, (2, 1)), 9), "kernel", (1, 2, 3)),
        (jx.MultiHeadAttention(4, 2), "query/kernel", 0),
        (jx.MultiHeadAttention(4, 2), "out/kernel", (0, 1)),
        (jx.Embedding(30, 4), "embedding", 1),
    ],
)
def test_norms_are_each_units(key, constraint, low, high, layer, path, axes):
    params = scrambled(jx.init(layer, key))
    free, held = (
        by_path(stepped(spec, optax.sgd(0.1), params, params))
        for spec in (layer, jx.Constrained(layer, constraint))
    )
    weights = np.asarray(free[path])
    norms = np.sqrt(np.square(weights).sum(axes, keepdims=True))
    assert_close(held[path], weights / norms * norms.clip(low, high), 1e-6)
    for bias in jx.bias_keys(layer):
        np.testing.assert_array_equal(held[bias], free[bias])


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_constraints_follow_the_scale_in_order_and_spare_frozen_leaves(key, dtype):
    layer = jx.Dense(30, 30, use_bias=False)
    inner = jx.Constrained([jx.Scaled(layer, lr=3), jx.Frozen(layer)], constraints.non_negative())
    spec = jx.Constrained(inner, constraints.unit_norm())
    params = jx.init(spec, key, dtype=dtype)
    trained, frozen = stepped(spec, optax.sgd(0.1), params, params[::-1])
    assert trained["kernel"].dtype == dtype
    assert trained["kernel"].min() == 0
    np.testing.assert_allclose(np.linalg.norm(np.float32(trained["kernel"]), axis=0), 1, atol=0.01)
    chex.assert_trees_all_equal(frozen, params[1])


def test_a_function_constrains_each_slice_of_the_chosen_roles(key):
    spec = jx.Constrained(jx.Repeat(jx.Dense(3, 3), 2), lambda b: b - b.mean(), roles="bias")
    params = scrambled(jx.init(spec, key))
    after = stepped(spec, optax.sgd(0.0), params, params)
    assert_close(after, params | {"bias": params["bias"] - params["bias"].mean(1, keepdims=True)})


def test_a_unit_of_zeros_stays_finite(key):
    layer = jx.Dense(2, 2, kernel_init=jx.initializers.zeros)
    spec, params = jx.Constrained(layer, constraints.unit_norm()), jx.init(layer, key)
    assert_close(stepped(spec, optax.sgd(0.1), params, params), params)


def test_any_mapping_holds_the_parameters(key):
    params = scrambled(jx.init(NET, key))
    stored = flax.core.freeze(params)
    expected = stepped(NET, optax.adam(0.1), params, params)
    assert_close(stepped(NET, optax.adam(0.1), stored, stored).unfreeze(), expected)


def test_bad_input(key):
    layer, sgd = jx.Dense(2, 2), optax.sgd(0.1)
    params = jx.init(layer, key)
    with pytest.raises(TypeError, match=r"tx is .*optax\.adam\(1e-3\)"):
        jx.optimizer(layer, optax.adam)
    with pytest.raises(ValueError, match=r"^optimizer: .*lacks 'kernel'"):
        jx.optimizer(layer, sgd).init({"bias": params["bias"]})
    tx = jx.optimizer(jx.Constrained(layer, jnp.abs), sgd)
    with pytest.raises(ValueError, match=r"^kernel: .*update\(grads, state, params\)"):
        tx.update(params, tx.init(params))
    with pytest.raises(ValueError, match=r"^kernel: sum returned float32\[\]"):
        stepped(jx.Constrained(layer, jnp.sum), sgd, params, params)
    with pytest.raises(TypeError, match="max_norm itself; call it"):
        jx.Constrained(layer, constraints.max_norm)
    with pytest.raises(ValueError, match=r"minimum is 2\.0"):
        constraints.min_max_norm(2, 1)
    with pytest.raises(ValueError, match=r"lr is -1\.0"):
        jx.Scaled(layer, lr=-1)
