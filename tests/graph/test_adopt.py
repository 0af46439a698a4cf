"""An adopted model is a spec. The reference is always the model's own call."""

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx

import jaxnet_init as jx
from jaxnet_init import initializers, presets
from jaxnet_init.graph.forms import arrays_in
from tests.models import KEY, NAMES, X, model
from tests.support import Jitter, assert_close, by_path, cpu_mesh, cpu_only, normals, run

pytestmark = pytest.mark.usefixtures("users_settings", "quick_compiles")

TRAIN = {"key": KEY, "train": True}


@pytest.fixture(params=NAMES)
def net(request):
    found = model(request.param)
    return found._replace(own=copied(found.own))


def copied(tree):
    """NNX changes a model in place, and Equinox uses its state up."""
    return jax.tree.map(lambda leaf: leaf, tree)


def test_it_computes_what_the_model_does_at_any_shape(net, key):
    spec, x = net.adopted(), normals(3, 2, 4)
    params = jx.init(spec, key)
    assert all(
        type(node) is dict for node in (params, *params.values()) if not hasattr(node, "shape")
    )
    assert_close(run(spec, params, x, **TRAIN), net(copied(net.own), x))
    assert_close(jx.apply(spec, copied(net.own), x, **TRAIN), net(copied(net.own), x))


def test_the_table_is_that_of_infer(net):
    inferred = jx.infer(lambda own, x: net.fn(own, x, KEY, True, None), net.own, X)
    assert jx.describe(net.adopted()) == {
        at: p for at, p in inferred.items() if p.role != "statistic"
    }
    assert len(jx.weight_keys(net.adopted())) == 2


def test_merge_gives_the_own_form_with_the_new_state(net, key):
    spec = net.adopted()
    params, state = jx.init(spec, key), jx.init_state(spec)
    assert eqx.tree_equal(jx.merge(spec, params), net.own)
    merged = jx.merge(spec, params, jx.apply_with_state(spec, params, state, X, **TRAIN)[1])
    assert jax.tree.structure(merged) == jax.tree.structure(net.own)
    output = net.fn(own := copied(net.own), X, KEY, True, None)
    moved = [*arrays_in(output[1] if isinstance(output, tuple) else own).values()] * bool(state)
    for array in moved:
        assert any(
            a.shape == array.shape and np.allclose(a, array, atol=1e-6)
            for a in arrays_in(merged).values()
        )
    assert eqx.tree_equal(merged, net.own) != bool(state)


def wrappers(spec):
    first, last = jx.weight_keys(spec)
    source = by_path(jx.init(spec, KEY)) | by_path(jx.init_state(spec))
    return [
        jx.Scaled(spec, lr=0.1, where=first),
        jx.Constrained(spec, jx.constraints.unit_norm(), where=(first, last)),
        jx.Frozen(spec, where=first),
        jx.DropConnect(spec, 0.0),
        jx.WeightNoise(spec, 0.0),
        jx.TimeDistributed(jx.Sequential(jx.Activation(lambda x: x[:, None]), spec, jx.Flatten())),
        jx.MaskZero(spec),
        jx.Pretrained(jx.WithInit(spec, presets.he()), source, layout="flax"),
        jx.Sequential(spec),
        jx.Parallel(spec, spec, merge="mean"),
        jx.Repeat(spec, 1),
    ]


@pytest.mark.slow
def test_every_wrapper_and_container(net, key):
    spec, y = net.adopted(), net(copied(net.own))
    for wrapped, expected in [
        *((each, y) for each in wrappers(spec)),
        (jx.Frozen(spec), net(copied(net.own), train=False)),
        (jx.Residual(spec), X + y),
        (jx.LastTimeStep(spec), y[:, -1]),
        (jx.Bidirectional(spec, "mean"), y),
        (jx.Repeat(spec, 2), net(copied(net.own), y)),
    ]:
        assert_close(run(wrapped, jx.init(wrapped, key), X, **TRAIN), expected, 1e-4)


def test_a_tie_inside_the_model_is_merged(net, key):
    first, last = jx.weight_keys(net.adopted())
    spec = jx.Tied(net.adopted(), last, to=first, transpose=True)
    params = jx.init(spec, key)
    arrays = arrays_in(merged := jx.merge(spec, params))
    assert last not in by_path(params)
    np.testing.assert_array_equal(arrays[last], arrays[first].T)
    assert_close(run(spec, params, X, **TRAIN), net(merged))


def test_users_keep_their_own_training_loop(net, key):
    first = jx.weight_keys(net.adopted())[0]
    spec = jx.Frozen(net.adopted(), where=first)
    own, rest = eqx.partition(net.own, eqx.is_inexact_array)
    tx = jx.optimizer(spec, optax.adamw(0.1, mask=lambda tree: jx.decay_mask(spec, tree)))
    grads = jax.grad(lambda own: jnp.sin(jx.apply(spec, eqx.combine(own, rest), X, **TRAIN)).sum())(
        own
    )
    before, after = (
        arrays_in(own),
        arrays_in(optax.apply_updates(own, tx.update(grads, tx.init(own), own)[0])),
    )
    assert {at for at in before if (before[at] != after[at]).any()} == set(jx.param_keys(spec)) - {
        first
    }
    chex.assert_trees_all_equal(jx.flatten(spec, net.own), jx.flatten(spec, jx.init(spec, key)))


def test_reports_and_lsuv(net, key):
    spec = net.adopted()
    params, options = jx.init(spec, key), {"state": jx.init_state(spec), **TRAIN}
    assert jx.summary(spec, X.shape).trainable == jx.num_params(spec)
    reports = (
        jx.diagnose(spec, params, X, **options),
        jx.diagnose(net.fn, net.own, X, mask=None, **TRAIN),
    )
    ours, expected = (report.to_dict()["layers"] for report in reports)
    assert [row["path"] for row in ours] == [row["path"] for row in expected]
    np.testing.assert_allclose(
        *([[r["std"], r["grad_mean_abs"]] for r in rows] for rows in (ours, expected)), 1e-4
    )
    assert reports[0].findings == reports[1].findings == []
    assert float(net(jx.lsuv(spec, net.own, X, **TRAIN)).var()) == pytest.approx(1, abs=1e-3)
    seen = jax.jit(lambda params: jx.outputs(spec, params, X, **options))(params)
    assert float(seen[ours[-1]["path"]].std()) == pytest.approx(
        float(net(copied(net.own)).std()), 1e-4
    )


def test_what_is_no_parameter_stays(net, key):
    spec = jx.WithInit(net.adopted(), {"*": initializers.normal(1.0)})
    before, after = arrays_in(net.own), arrays_in(jx.merge(spec, jx.init(spec, key)))
    changed = {path for path in before if (before[path] != after[path]).any()}
    assert changed == set(jx.param_keys(spec))
    assert not any(word in path for path in changed for word in ("shift", "mean", "var", "steps"))


@cpu_only
@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
@pytest.mark.slow
def test_shardings_are_kept(net, key, axis_type):
    mesh = cpu_mesh(axis_type)

    def placed(array):
        split = jax.P(None, "b") if array.shape == (4, 8) and axis_type.name == "Auto" else jax.P()
        return jax.device_put(array, jax.NamedSharding(mesh, split))

    own = jax.tree.map(lambda leaf: placed(leaf) if eqx.is_array(leaf) else leaf, net.own)
    spec = jx.WithInit(net._replace(own=own).adopted(), presets.he())
    params = jx.init(spec, key)
    for tree in (params, jx.merge(spec, jax.device_get(params))):
        for path, array in arrays_in(tree).items():
            assert array.sharding.is_equivalent_to(arrays_in(own)[path].sharding, array.ndim)
    alone = jx.WithInit(net.adopted(), presets.he())
    assert_close(*jax.device_get((params, jx.init(alone, key))))


def test_an_abstract_model_allocates_nothing_and_needs_values(key, compiles):
    abstract = nnx.eval_shape(lambda: nnx.Linear(2**17, 2**17, rngs=nnx.Rngs(0)))
    arrays = len(jax.live_arrays())
    compiles.clear()
    spec = jx.adopt(
        lambda model, x: model(x), abstract, jax.ShapeDtypeStruct((1, 2**17), np.float32)
    )
    assert jx.num_params(spec) == 2**34 + 2**17
    assert (len(jax.live_arrays()) <= arrays, compiles) == (True, [])
    with pytest.raises(ValueError, match=r"abstract, so it has no values for 'bias', 'kernel'"):
        jx.init(spec, key)
    small = jx.adopt(
        lambda m, x: m(x), nnx.eval_shape(lambda: nnx.Linear(4, 3, rngs=nnx.Rngs(0))), X
    )
    small = jx.WithInit(small, presets.he())
    assert jx.merge(small, jax.jit(jx.init)(small, key))(X).shape == (2, 6, 3)


def test_the_summary_of_an_abstract_model_with_random_streams():
    def make(rngs):
        return nnx.Sequential(nnx.Dropout(0.5, rngs=rngs), nnx.Linear(4, 3, rngs=rngs))

    spec = jx.adopt(lambda model, x: model(x), nnx.eval_shape(lambda: make(nnx.Rngs(0))), X)
    assert "(7, 3)" in str(jx.summary(spec, (7, 4)))


def test_an_nnx_model_keeps_its_mode_its_streams_and_its_shared_variables(key):
    rngs = nnx.Rngs(0)
    layer = nnx.Linear(4, 4, rngs=rngs)
    own = nnx.Sequential(layer, nnx.Dropout(0.5, rngs=rngs), layer)
    spec, twin = jx.adopt(lambda model, x: model(x), own, X), nnx.clone(own)
    assert jx.num_params(spec) == 20
    for _ in range(2):
        assert_close(jx.apply(spec, own, X), twin(X))
    assert_close(jx.apply(jx.Frozen(spec), own, X), layer(layer(X)))
    own.eval()
    assert_close(jx.apply(spec, own, X), layer(layer(X)))
    merged = jx.merge(spec, jx.init(spec, key))
    assert merged.layers[0].kernel is merged.layers[2].kernel


def test_frozen_statistics_stay_in_the_own_form():
    rngs = nnx.Rngs(0)
    own = nnx.Sequential(nnx.BatchNorm(4, rngs=rngs), nnx.BatchNorm(4, momentum=0.5, rngs=rngs))
    jx.apply(jx.Frozen(jx.adopt(lambda model, x: model(x), own, X), where="layers/0/*"), own, X)
    assert [(layer.var[...] != 1).any() for layer in own.layers] == [False, True]


def test_a_linen_model_trains_on_its_params_collection_and_returns_its_cache(key):
    module, x = nn.MultiHeadDotProductAttention(2, decode=True), X[:, :1]
    variables = module.init(key, X)
    spec = jx.adopt(lambda v, x: module.apply(v, x, mutable="cache"), variables, x)
    for step in (1, 2):
        variables |= jx.apply(spec, variables, x)[1]
        assert variables["cache"]["cache_index"] == step
    tx, params = jx.optimizer(jx.Frozen(spec, where="*/out/*"), optax.sgd(1.0)), variables["params"]
    updates = tx.update(params, tx.init(params))[0]
    assert (updates["out"]["kernel"].any(), updates["key"]["kernel"].all()) == (False, True)


def test_more_inputs_and_the_calls_own_key_and_mask(key):
    def fn(w, x, y, *, scale, key, mask):
        return scale * (x @ w + y) * mask * jax.random.uniform(key)

    w, options = normals(4, 4), {"scale": 2.0, "key": key, "mask": normals(2, 1, 4)}
    spec = jx.adopt(fn, w, X, X, **options)
    assert_close(jx.apply(spec, w, X, -X, **options), fn(w, X, -X, **options))
    stack = jx.Repeat(jx.adopt(lambda w, x, y: x @ w + y, w, X, X), 2)
    assert_close(jx.apply(stack, jx.init(stack, key), X, -X), (X @ w - X) @ w - X)


def test_refs_are_read_and_given_back(key):
    own = {"w": jax.new_ref(jnp.ones((4, 300))), "table": jax.new_ref(jnp.ones((9, 4)))}
    new = jx.reinit(
        lambda p, ids: p["table"][ids] @ p["w"][...], own, key, jnp.arange(3), rules=presets.he()
    )
    assert isinstance(new["w"], jax.Ref)
    assert float(new["w"][...].var()) == pytest.approx(0.5, rel=0.15)
    assert float(new["table"][...].std()) == pytest.approx(0.5, rel=0.4)


def test_a_step_compiles_to_the_same_program_as_the_model_alone(key):
    net = model("Linen")
    spec = jx.Scaled(jx.WithInit(net.adopted(), presets.he()), lr=0.1)

    def operations(fn):
        lowered = jax.jit(jax.grad(lambda own: fn(own).sum())).lower(net.own)
        return lowered.as_text()

    assert operations(lambda own: jx.apply(spec, own, X, **TRAIN)) == operations(net)


def test_bad_input(key):
    params = {"kernel": normals(4, 4)}
    spec = jx.adopt(lambda p, x: x @ p["kernel"], params, X)
    assert jx.apply(Jitter(spec), params, X, **TRAIN).shape == X.shape

    def broken(params, x):
        raise ZeroDivisionError("the user's own")

    cases = {
        "^the user's own": lambda: jx.adopt(broken, params, X),
        r"^adopt: fn is the model Dense itself": lambda: jx.adopt(nn.Dense(2), params, X),
        r"'kernal' \(did you mean 'kernel'": lambda: jx.apply(spec, {"kernal": X}, X),
        r"at 'kernel', where shape \(4, 4\)": lambda: jx.merge(spec, {"kernel": X}),
        "'kernal' in where matches no .*'kernel'": lambda: jx.Frozen(spec, where="kernal"),
        "'kernal' in where": lambda: jx.lsuv(spec, params, X, where=("kernel", "kernal")),
        "key= was passed, but .* without it": lambda: jx.apply(spec, params, X, key=key),
        "train= was passed": lambda: jx.apply(spec, params, X, train=True),
        "there is a mask, but": lambda: jx.apply(jx.MaskZero(spec), params, X),
        "got 2 inputs, but .* with 1": lambda: jx.apply(spec, params, X, X),
        "no layer reads the side input 'scale'": lambda: jx.apply(jx.Sequential(), {}, X, scale=1),
        "has no config": lambda: jx.to_config(jx.Frozen(spec)),
    }
    for message, call in cases.items():
        with pytest.raises((TypeError, ValueError, ZeroDivisionError), match=message):
            call()
