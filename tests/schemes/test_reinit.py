import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import jaxnet_init as jx
from benchmarks import flax_twins
from examples.gpt import gpt
from examples.resnet import resnet
from jaxnet_init import initializers, presets
from tests.support import assert_close, by_path, cpu_mesh, cpu_only, normals

pytestmark = pytest.mark.usefixtures("users_settings")


def layers(*specs):
    return jx.Sequential(*(each for spec in specs for each in (spec, jx.Activation("tanh"))))


def block(*inside):
    return jx.Residual(layers(*inside, jx.Dense(8, 8)))


X, IDS = normals(2, 6, 8), np.ones((2, 6), np.int32)
DENSE = jx.Dense(8, 8)
PLAIN = layers(jx.Conv(8, 8, (3,), groups=2), jx.Repeat(layers(DENSE), 5), jx.Dense(8, 3))
RESIDUAL = jx.Sequential(DENSE, jx.Repeat(block(DENSE), 4), block(DENSE, DENSE), jx.Dense(8, 3))
MIXED = layers(
    jx.ConvTranspose(8, 6, (4,), strides=2), jx.LayerNorm(6), jx.RNN(6, 5, use_bias=False)
)


@pytest.mark.parametrize(
    ("spec", "x", "rules"),
    [
        (PLAIN, X, presets.critical("tanh")),
        (PLAIN, X, {jx.select(layer=jx.Conv): presets.torch(), "dense_0/bias": initializers.ones}),
        (RESIDUAL, X, presets.fixup()),
        (resnet((2, 1), 4, classes=3), normals(1, 16, 16, 3), presets.gpt2()),
        (gpt(9, 6, 8, 2, 3, 0.1), IDS, presets.gpt2()),
        *[(MIXED, X, p()) for p in (presets.he, presets.torch, presets.flax, presets.dl4j)],
        (MIXED, X, {jx.select(role="weight"): initializers.glorot_uniform()}),
    ],
)
def test_a_function_gets_what_its_spec_would(spec, x, rules, key):
    def forward(params, x):
        return jx.apply_with_state(spec, params, jx.init_state(spec), x)

    again = jx.reinit(forward, jx.init(spec, key), key, x, rules=rules)
    assert_close(again, jx.init(jx.WithInit(spec, rules), key))


@pytest.mark.parametrize("scanned", [True, False])
def test_gpt2_counts_the_branches_of_a_flax_model(scanned, key):
    model = flax_twins.GPT(50, 6, 64, 2, 4, 0.1, scanned)
    params = by_path(jx.linen.init(model, key, IDS, rules=presets.gpt2(1.0))["params"])
    stds = {"/".join(p.split("/")[-2:]): float(a.std()) for p, a in params.items()}
    for name, std in {"query": 1, "out": 8**-0.5, "Dense_0": 1, "Dense_1": 8**-0.5}.items():
        assert stds[f"{name}/kernel"] == pytest.approx(std, rel=0.05)


def test_unit_variance_goes_through_another_layout(key):
    model, x = eqx.nn.ConvTranspose1d(64, 96, 4, 2, groups=2, key=key), normals(64, 200)
    rules = {"weight": initializers.lecun_normal(), "bias": initializers.zeros}
    assert jx.reinit(lambda m, x: m(x), model, key, x, rules=rules)(x).var() == pytest.approx(
        1, abs=0.05
    )


def test_fused_gates_and_late_stacks_are_orthogonal_one_by_one(key):
    def forward(w, x):
        return jax.lax.scan(lambda x, w: (sum(jnp.split(x @ w, 3, -1)), None), x, w.swapaxes(0, 1))

    w = jx.reinit(forward, jnp.zeros((8, 5, 24)), key, X, rules={"*": initializers.orthogonal()})
    gates = np.reshape(w, (8, 15, 8)).swapaxes(0, 1)
    np.testing.assert_allclose(np.linalg.svd(gates, compute_uv=False), 1, atol=1e-5)


def test_presets_leave_norms_and_statistics_and_the_original(key):
    rngs = nnx.Rngs(0)
    norm = nnx.BatchNorm(
        4, scale_init=nn.initializers.zeros, bias_init=nn.initializers.ones, rngs=rngs
    )
    model = nnx.Sequential(
        nnx.Linear(8, 4, param_dtype=jnp.bfloat16, rngs=rngs), norm, nnx.Dropout(0.5, rngs=rngs)
    )
    old = model.layers[0].kernel[...]
    new = jx.reinit(lambda m, x: m(x), model, key, X, rules=presets.he())
    assert_close(nnx.state(new.layers[1]), nnx.state(norm), 0)
    assert new.layers[0].kernel.dtype == jnp.bfloat16
    assert (new.layers[0].kernel[...] != old).any()
    assert model.layers[0].kernel[...] is old


@cpu_only
@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_boxes_and_shardings_are_kept(axis_type, key):
    model = nn.Dense(4, kernel_init=nn.with_partitioning(nn.initializers.zeros, (None, "b")))
    variables, mesh = model.init(key, X), cpu_mesh(axis_type)
    placed = jax.device_put(variables, nn.get_sharding(variables, mesh))
    new, alone = (
        jx.reinit(model.apply, v, key, X, rules=presets.torch()) for v in (placed, variables)
    )
    assert new["params"]["kernel"].names == (None, "b")
    for a, b in zip(jax.tree.leaves(new), jax.tree.leaves(placed), strict=True):
        assert a.sharding.is_equivalent_to(b.sharding, a.ndim)
    assert_close(*jax.device_get((new, alone)))


def test_under_jit_and_vmap(key):
    def again(key):
        return jx.reinit(lambda w, x: x @ w, jnp.zeros((8, 3)), key, X, rules=presets.he())

    keys = jax.random.split(key)
    assert_close(jax.jit(jax.vmap(again))(keys)[1], again(keys[1]))


def test_unknown_fans_are_an_error_until_they_are_stated(key):
    def again(init):
        params = {"w": jnp.zeros((8, 500))}
        return jx.reinit(lambda p, x: x @ jnp.sin(p["w"]), params, key, X, rules={"w": init})["w"]

    for init in (
        initializers.he_normal(),
        initializers.orthogonal(),
        presets.he(),
        presets.torch(),
        presets.keras(),
        presets.dl4j(),
    ):
        with pytest.raises(ValueError, match=r"w: .*does not give a .*in_axis=0, out_axis=1"):
            again(init)
    assert again(initializers.he_normal(0, 1)).std() == pytest.approx(0.5, rel=0.05)
    assert jnp.linalg.norm(again(initializers.orthogonal(column_axis=1))) == pytest.approx(8**0.5)


def test_bad_input(key):
    params = {"kernel": jnp.zeros((8, 3))}
    with pytest.raises(ValueError, match=r"^reinit: 'kernal' in rules .* did you mean 'kernel'"):
        jx.reinit(lambda p, x: x @ p["kernel"], params, key, X, rules={"kernal": initializers.ones})
    with pytest.raises(TypeError, match=r"^reinit: key is 0"):
        jx.reinit(lambda p, x: x @ p["kernel"], params, 0, X, rules=presets.he())
