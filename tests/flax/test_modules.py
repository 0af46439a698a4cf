"""Specs as Linen and NNX modules. A Flax that does not import fails these; it skips none."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import linen as nn
from flax import nnx
from flax.training.train_state import TrainState

import jaxnet_init as jx
from tests.specs import SPECS
from tests.support import assert_close, by_path, cpu_mesh, cpu_only, normals, run, run_python

pytestmark = pytest.mark.usefixtures("users_settings")

X, EYE = normals(6, 4), np.eye(4, dtype=np.float32)
NET = jx.Sequential(
    jx.Frozen(jx.Dense(4, 4, kernel_init=jx.initializers.supplied(EYE), name="stem")),
    jx.BatchNorm(4, momentum=0.5, name="norm"),
    jx.AlphaDropout(0.5),
    jx.Dense(4, 4, name="head"),
)
SPLIT = {"*/kernel": (None, "b"), "head/kernel": jax.P("a"), "norm/mean": ("b",)}


class LinenModel(nn.Module):
    lift: object = None

    @nn.compact
    def __call__(self, x, train):
        module = self.lift(jx.linen.Module, static_argnums=2) if self.lift else jx.linen.Module
        return nn.Dense(2)(module(NET, name="body")(x, train))


class NNXModel(nnx.Module):
    def __init__(self, rngs):
        self.body, self.out = jx.nnx.Module(NET, rngs=rngs), nnx.Linear(4, 2, rngs=rngs)

    def __call__(self, x):
        return self.out(self.body(x))


def pure(model, kind=nnx.Param):
    return nnx.to_pure_dict(nnx.state(model, kind))


@pytest.mark.parametrize("spec", SPECS, ids=lambda spec: type(spec).__name__)
def test_every_spec_has_its_own_tree_and_can_train(spec, key):
    x = np.ones((2, 5), np.int32) if isinstance(spec, jx.Embedding) else normals(2, 5, 4)
    params, state = jax.eval_shape(lambda: (jx.init(spec, key), jx.init_state(spec)))
    variables = jax.eval_shape(lambda: jx.linen.Module(spec).init(key, x, True))
    assert (variables.get("params", {}), variables.get("batch_stats", {})) == (params, state)

    def in_nnx():
        model = jx.nnx.Module(spec, rngs=nnx.Rngs(0))
        return pure(model), pure(model, nnx.BatchStat), model(x)

    assert jax.eval_shape(in_nnx)[:2] == (params, state)


@pytest.mark.parametrize("lift", [None, nn.jit, nn.remat])
def test_linen_modes_statistics_and_streams(lift, key):
    model = LinenModel(lift)
    variables = model.init(key, X, True)
    assert_close(variables["batch_stats"]["body"], jx.init_state(NET), 0)
    expected = nn.Dense(2).apply(
        {"params": variables["params"]["Dense_0"]}, run(NET, variables["params"]["body"], X)
    )
    assert_close(model.apply(variables, X, False), expected)
    step = jax.jit(
        lambda key: model.apply(variables, X, True, rngs={"dropout": key}, mutable="batch_stats")
    )
    (first, moved), (second, _) = map(step, jax.random.split(key))
    assert_close(moved["batch_stats"]["body"]["norm"]["mean"], X.mean(0) / 2)
    assert (first != second).any()


def test_linen_jit_tells_supplied_arrays_apart(key):
    module = nn.jit(jx.linen.Module)
    for array in (EYE, 2 * EYE, jnp.full((4, 4), 3.0)):
        spec = jx.Dense(4, 4, kernel_init=jx.initializers.supplied(array))
        assert_close(module(spec).init(key, X)["params"]["kernel"], array, 0)


def test_linen_scan(key):
    class Step(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return jx.linen.Module(NET, sharding=SPLIT, name="body")(x, train=True), None

    axes, streams = {"params": 0, "batch_stats": 0}, {"params": True, "dropout": True}
    model = nn.scan(
        Step, axes, split_rngs=streams, length=3, metadata_params={nn.PARTITION_NAME: None}
    )()
    variables = jx.linen.init(model, key, X, None)
    assert_close(variables, model.init(key, X, None))
    kernels = variables["params"]["body"]["head"]["kernel"]
    assert kernels.names == (None, "a", None)
    assert (kernels.value[0] != kernels.value[1]).all()
    _, moved = model.apply(variables, X, None, rngs={"dropout": key}, mutable="batch_stats")
    assert_close(moved["batch_stats"]["body"]["norm"]["mean"].value[0], X.mean(0) / 2)


def test_nnx_modes_statistics_and_streams():
    model = NNXModel(nnx.Rngs(0))
    body, call = model.body, nnx.jit(lambda model: model(X))
    expected = run(NET, pure(body), X)
    for view in (
        nnx.view(body, deterministic=True, use_running_average=True),
        functools.partial(body, train=False),
    ):
        assert_close(jax.jit(lambda view=view: view(X))(), expected)
    sampling = nnx.view(model, use_running_average=True)
    assert (call(sampling) != call(sampling)).any()
    assert not body.norm["mean"][...].any()
    quiet = nnx.view(model, deterministic=True)
    assert_close(call(quiet), call(quiet), 0)
    assert_close(body.norm["mean"][...], X.mean(0) * 0.75)
    model.eval()
    assert_close(call(model), nnx.merge(*nnx.split(model))(X))
    model.train()
    assert (call(model) != call(model)).any()


def test_nnx_stacks(key):
    models = nnx.vmap(lambda key: jx.nnx.Module(NET, rngs=nnx.Rngs(key)))(jax.random.split(key, 3))
    nnx.scan(lambda x, model: model(x), out_axes=nnx.Carry)(jnp.asarray(X), models)
    assert_close(models.norm["mean"][0], X.mean(0) / 2)


def assert_only_the_stem_is_still(old, new):
    for path, array in by_path(old).items():
        if "kernel" in path:
            assert (array == by_path(new)[path]).all() == ("stem" in path), path


@pytest.mark.parametrize("where", [NET, {"body": NET}])
def test_frozen_holds_in_flaxs_optimisers(where, key):
    tx = jx.optimizer(
        where, optax.adamw(0.1, weight_decay=0.5, mask=functools.partial(jx.decay_mask, where))
    )
    variables = LinenModel().init(key, X, False)
    state = TrainState.create(apply_fn=None, params=variables["params"], tx=tx)
    grads = jax.grad(lambda p: LinenModel().apply({**variables, "params": p}, X, False).sum())(
        state.params
    )
    assert_only_the_stem_is_still(state.params, state.apply_gradients(grads=grads).params)

    model = NNXModel(nnx.Rngs(0))
    old, optimizer = pure(model), nnx.Optimizer(model, tx, wrt=nnx.Param)
    nnx.jit(lambda m, o: o.update(m, nnx.grad(lambda m: m(X).sum())(m)))(model, optimizer)
    assert_only_the_stem_is_still(old, pure(model))
    decayed = [path for path, on in by_path(jx.decay_mask(where, old)).items() if on]
    assert decayed == ["body/head/kernel", "out/kernel"]


@cpu_only
def test_sharding_metadata(key):
    with jax.set_mesh(cpu_mesh(jax.sharding.AxisType.Auto)):
        key = jax.random.key(0)
        variables = jx.linen.Module(NET, sharding=SPLIT).init(key, X)
        make = functools.partial(jx.nnx.Module, NET, sharding=SPLIT)
        model = jx.nnx.init(lambda rngs: make(rngs=rngs), key, X, rules={"head/*": jx.presets.he()})
        optimizer = nnx.Optimizer(model, jx.optimizer(NET, optax.adam(0.1)), wrt=nnx.Param)
        nnx.jit(lambda m, o: o.update(m, nnx.grad(lambda m: m(X).sum())(m)))(model, optimizer)
        assert nn.get_partition_spec(variables)["params"]["stem"]["kernel"] == jax.P(None, "b")
    for kernel in (variables["params"]["head"]["kernel"].value, model.head["kernel"][...]):
        assert kernel.addressable_shards[0].data.shape == (2, 4)
    assert model.norm["mean"].out_sharding == ("b",)


def test_orbax(tmp_path, key):
    model = jx.nnx.init(NNXModel, key)
    model(X)
    variables = jx.linen.init(LinenModel(), key, X, True)
    graph, abstract = nnx.split(nnx.eval_shape(lambda: NNXModel(nnx.Rngs(1))))
    with ocp.StandardCheckpointer() as files:
        files.save(tmp_path / "saved", {"nnx": nnx.state(model), "linen": variables})
        files.wait_until_finished()
        here = key.sharding
        abstract = jax.tree.map(lambda a: a.update(sharding=here), abstract)
        restored = files.restore(tmp_path / "saved", {"nnx": abstract, "linen": variables})
    assert_close(restored["linen"], variables, 0)
    assert_close(nnx.merge(graph, restored["nnx"])(X), model(X), 0)


def test_a_module_adds_nothing_to_a_jitted_call(key):
    spec = jx.Sequential(jx.Dense(4, 4), jx.LayerNorm(4))
    module, model = jx.linen.Module(spec), jx.nnx.Module(spec, rngs=nnx.Rngs(0))
    calls = [
        (lambda p: jx.apply(spec, p, X, train=True), pure(model)),
        (lambda p: module.apply({"params": p}, X, True), pure(model)),
        (lambda model: model(X), model),
    ]
    assert len({str(jax.make_jaxpr(call)(first)) for call, first in calls}) == 1


def test_alpha_dropout_takes_the_place_of_dropout(key):
    expected = jx.alpha_dropout(key, X, 0.3, broadcast_dims=(0,))
    layer = jx.linen.AlphaDropout(0.3, (0,), rng_collection="noise")
    assert_close(layer.apply({}, X, False, key), expected, 0)
    assert layer.apply({}, X, deterministic=True) is X
    assert (layer.apply({}, X, False, rngs={"noise": key}) != X).all()

    layer = jx.nnx.AlphaDropout(0.3, broadcast_dims=(0,), rngs=nnx.Rngs(dropout=0))
    assert_close(layer(X, rngs=key), expected, 0)
    assert nnx.view(layer, deterministic=True)(X) is X
    assert not jnp.array_equal(*(nnx.jit(lambda m: m(jnp.ones((1, 99))))(layer) for _ in "ab"))


@pytest.mark.parametrize("rate", [np.float32(0), 1])
def test_a_certain_rate_takes_no_key_as_in_flax(rate):
    expected = nn.Dropout(rate, deterministic=False).apply({}, X)
    assert_close(jx.linen.AlphaDropout(rate, deterministic=False).apply({}, X), expected, 0)
    assert_close(jx.nnx.AlphaDropout(rate)(X), expected, 0)


def test_boxed_variables_serve_as_parameters(key):
    module = jx.nnx.Module(NET, rngs=nnx.Rngs(0))
    module.eval()
    params, state = nnx.state(module, nnx.Param, nnx.BatchStat)
    assert_close(jx.apply_with_state(NET, params, state, X)[0], module(X))
    assert jx.diagnose(NET, params, X, state=state).to_dict()["params"][-1]["grad_mean_abs"] > 0


def test_view_info_lists_the_modes():
    assert "noise are off" in nnx.view_info(jx.nnx.Module(NET, rngs=nnx.Rngs(0)))


def test_init_follows_the_default_kind_of_variable(key):
    def make(rngs):
        return nnx.Linear(4, 2, rngs=rngs)

    with nnx.var_defaults(ref=True):
        ours = jx.nnx.init(make, key, X, rules={"bias": jx.initializers.ones})
        own = make(nnx.Rngs(key))
    assert ours.kernel.ref == own.kernel.ref
    assert_close(ours(X), own(X) + 1)


def test_our_initializers_in_stock_layers(key):
    def kernels(init):
        attention = nn.MultiHeadAttention(2, kernel_init=init).init(key, X)
        return attention, pure(nnx.Conv(4, 3, (2,), kernel_init=init, rngs=nnx.Rngs(0)))

    assert_close(kernels(jx.initializers.he_normal()), kernels(nn.initializers.he_normal()))


def test_init_gives_the_models_own_values_but_for_the_rules(key):
    rules = {"*head/bias": jx.initializers.ones}
    own = LinenModel().init(key, X, train=True)
    own["params"]["body"]["head"]["bias"] += 1
    abstract = jax.ShapeDtypeStruct(X.shape, X.dtype)
    assert_close(jx.linen.init(LinenModel(), key, abstract, train=True, rules=rules), own)

    own, ours = NNXModel(nnx.Rngs(key)), jx.nnx.init(NNXModel, key, X, rules=rules)
    own.body.head["bias"][...] += 1
    assert_close((ours(X), pure(ours, nnx.BatchStat)), (own(X), pure(own, nnx.BatchStat)))


def test_supplied_weights_inside_a_model_outlast_rules_and_lsuv(key):
    source = {"weight": EYE, "bias": np.ones(4, np.float32)}
    spec = jx.Sequential(jx.Pretrained(jx.Dense(4, 4), source, layout="torch"), jx.Dense(4, 4))
    model, rules = jx.linen.Module(spec), {"*": jx.initializers.constant(3)}
    ruled = jx.linen.init(model, key, X, rules=rules)
    assert (ruled["params"]["dense_1"]["kernel"] == 3).all()
    for variables in (ruled, jx.lsuv(model.apply, ruled, X)):
        assert_close(variables["params"]["dense_0"], {"kernel": EYE, "bias": source["bias"]}, 0)


@pytest.mark.parametrize(("ours", "other"), [("linen", "nnx"), ("nnx", "linen")])
def test_either_imports_without_the_other(ours, other):
    code = f"import sys, jaxnet_init as jx; jx.{ours}; print('jaxnet_init.{other}' in sys.modules)"
    assert run_python("-c", code).strip() == "False"


def test_bad_input(key):
    module, rngs = jx.linen.Module(NET), nnx.Rngs(0)
    variables = module.init(key, X)
    twice = dict.fromkeys("ab", variables["params"])
    cases = {
        r"alpha_dropout_0: .*stream called 'dropout'": lambda: module.apply(variables, X, True),
        r"state does not fit .*'norm/mean'": lambda: module.apply(
            {"params": variables["params"]}, X
        ),
        r"^Module: spec is \[": lambda: jx.linen.Module([NET]),
        r"^Module: rngs is 0; pass nnx.Rngs": lambda: jx.nnx.Module(NET, rngs=0),
        r"its own 'train'; .*name=": lambda: jx.nnx.Module(
            jx.Sequential(jx.Dense(1, 1, name="train")), rngs=rngs
        ),
        r"head/bias: sharding names 2 axes": lambda: jx.nnx.Module(
            NET, rngs=rngs, sharding={"head/*": ("a", "b")}
        ),
        r"^AlphaDropout: rate is 1\.5": lambda: jx.linen.AlphaDropout(1.5),
        r"^AlphaDropout: rate is -1": lambda: jx.nnx.AlphaDropout(-1),
        r"^AlphaDropout: rngs is None": lambda: jx.nnx.AlphaDropout(0.5)(X),
        r"'params': key is 0": lambda: jx.linen.init(module, 0, X),
        r"^lsuv: fn is the model Module itself": lambda: jx.lsuv(module, variables, X),
        r"^diagnose: fn is the model Module itself": lambda: jx.diagnose(module, variables, X),
        r"^lsuv: .*NNXModel itself; pass lambda model, x": lambda: jx.lsuv(NNXModel(rngs), X),
        r"(?s)is NNXModel.*jx.adopt": lambda: jx.summary(NNXModel(rngs)),
        r"make_model is a NNXModel": lambda: jx.nnx.init(NNXModel(rngs), key),
        r"rules need example inputs": lambda: jx.nnx.init(NNXModel, key, rules=jx.presets.he()),
        r"fits the tree at 'a', 'b'.*\{'a': spec\}": lambda: jx.optimizer(NET, optax.sgd(1)).init(
            twice
        ),
    }
    for message, call in cases.items():
        with pytest.raises((TypeError, ValueError), match=message):
            call()


def test_an_adopted_linen_model_keeps_its_own_variables_in_a_module(key):
    model = nn.Sequential([nn.Dense(3), nn.BatchNorm(use_running_average=False)])
    variables = model.init(key, X)
    call = functools.partial(model.apply, mutable=["batch_stats"])
    hosted = jx.linen.Module(jx.adopt(call, variables, X))
    assert_close(hosted.init(key, X), variables)
    assert_close(hosted.apply(variables, X, mutable=["batch_stats"]), call(variables, X))
