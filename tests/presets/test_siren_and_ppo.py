"""SIREN and PPO, against what each promises of a model's outputs."""

import json

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from scipy import stats

import jaxnet_init as jx
from jaxnet_init.presets import mimetic, ppo, siren
from tests.support import by_path, normals

pytestmark = pytest.mark.usefixtures("users_settings", "quick_compiles")
KEY, X = jax.random.key(0), normals(32, 8)
POINTS = np.random.default_rng(0).uniform(-1, 1, (256, 2)).astype(np.float32)
SINE = jx.Activation(lambda x: jnp.sin(30 * x))


def sines(depth, sine=SINE):
    hidden = jx.Repeat(jx.Sequential(jx.Dense(128, 128), sine), depth)
    return jx.Sequential(jx.Dense(2, 128), SINE, hidden)


def by_hand(layer):
    def forward(p, x):
        x = jnp.sin(30 * (x @ p["first"]))
        return jax.lax.scan(lambda x, p: (jnp.sin(layer(x, *p)), None), x, p["rest"])[0]

    rest = normals(20, 128, 128), np.zeros((20, 128), np.float32)
    return jx.adopt(forward, {"first": normals(2, 128), "rest": rest}, POINTS)


def in_equinox():
    model = eqx.filter_eval_shape(eqx.nn.MLP, 2, 128, 128, 8, *[SINE.function] * 2, key=KEY)
    return jx.adopt(lambda model, x: jax.vmap(model)(x), model, POINTS)


# Each with the factor in its later sines.
SIRENS = {
    "a spec": (30, lambda: sines(20)),
    "a factor in the first sine only": (1, lambda: sines(20, jx.Activation(jnp.sin))),
    "Equinox": (30, in_equinox),
    "a factor on the sum": (10, lambda: by_hand(lambda x, w, b: 10 * (x @ w + b))),
    "on the product": (10, lambda: by_hand(lambda x, w, b: 10 * (x @ w) + b)),
    "on the kernel": (10, lambda: by_hand(lambda x, w, b: x @ (10 * w) + b)),
    "on the input": (10, lambda: by_hand(lambda x, w, b: 10 * x @ w + b)),
}


def distance_from_arcsine(spec, params):
    y = np.ravel(jx.apply(spec, params, POINTS))
    return stats.kstest(y, stats.arcsine(-1, 2).cdf).statistic


@pytest.mark.parametrize("name", SIRENS)
def test_sines_keep_their_distribution_through_depth(name):
    omega, make = SIRENS[name]
    params = jx.init(spec := jx.WithInit(make(), siren()), KEY)
    assert distance_from_arcsine(spec, params) < 0.15
    # Kernels that were too large would give that distribution too, but only as noise.
    hidden = np.asarray(by_path(params)[jx.weight_keys(spec)[-1]])
    assert (omega * hidden).var() * 128 == pytest.approx(2, rel=0.03)


def test_the_wrong_omega_loses_that_distribution():
    spec = jx.WithInit(sines(20, jx.Activation(jnp.sin)), siren(30))
    assert distance_from_arcsine(spec, jx.init(spec, KEY)) > 0.3


def test_sirens_bounds_in_linen():
    model = nn.Sequential(
        [nn.Dense(128), SINE.function, nn.Dense(128), SINE.function, nn.Dense(64)]
    )
    variables = jx.linen.init(model, KEY, POINTS, rules=siren())
    found = {path: abs(array).max() for path, array in by_path(variables["params"]).items()}
    expected = {"layers_0/kernel": 0.5, "layers_0/bias": 2**-0.5}
    for name in "layers_2", "layers_4":
        expected |= {f"{name}/kernel": 0.00722, f"{name}/bias": 128**-0.5}
    assert found == pytest.approx(expected, rel=0.05)


def test_siren_is_told_what_it_cannot_see():
    layers = {"in": jx.Dense(2, 6), "hidden": jx.Dense(6, 6)}
    with pytest.raises(ValueError, match=r"cannot tell whether only 'hidden/kernel'.*first="):
        jx.describe(jx.WithInit(layers, siren(30)))
    with pytest.raises(ValueError, match=r"hidden/kernel: siren finds no sine.*omega=30"):
        jx.describe(jx.WithInit(layers, siren(first="in/*")))
    table = jx.describe(jx.WithInit(layers, siren(10, first="in/*")))
    assert (table["in/kernel"].init.scale, table["hidden/kernel"].init.scale) == (0.5, 0.1)
    for net in sines(2, jx.Activation("tanh")), by_hand(lambda x, w, b: b * (x @ w)):
        with pytest.raises(ValueError, match="finds no sine"):
            jx.describe(jx.WithInit(net, {"*[lt0]": siren()}))


class Agent(nnx.Module):
    def __init__(self, actions):
        rngs = nnx.Rngs(0)
        self.torso = nnx.Linear(8, 16, rngs=rngs)
        self.pi, self.v = nnx.Linear(16, actions, rngs=rngs), nnx.Linear(16, 1, rngs=rngs)
        self.log_std = nnx.Param(jnp.full(actions, -0.5))

    def __call__(self, x):
        x = jnp.tanh(self.torso(x))
        return jax.nn.log_softmax(self.pi(x)), self.v(x)[:, 0], jnp.exp(self.log_std[...])


def agent(actions):
    return jx.adopt(lambda model, x: model(x), Agent(actions), X)


def tower(outputs, name=None):
    return jx.Sequential(jx.Dense(8, 16), jx.Activation("tanh"), jx.Dense(16, outputs), name=name)


def gains(spec, preset):
    """Of each kernel, whose singular values all have to be the same."""
    params = by_path(jx.init(jx.WithInit(spec, preset), KEY))
    values = {path: np.linalg.svdvals(params[path]) for path in jx.weight_keys(spec)}
    assert all(np.ptp(each) < 1e-5 for each in values.values())
    return [round(float(each[0]), 2) for _, each in sorted(values.items())]


def test_the_policy_starts_near_uniform():
    model = jx.reinit(lambda model, x: model(x), Agent(5), KEY, X, rules=ppo())
    log_chances, values, _ = model(X)
    assert (
        abs(jnp.exp(log_chances) - 0.2).max()
        < 0.005
        < 0.1
        < abs(jnp.exp(Agent(5)(X)[0]) - 0.2).max()
    )
    assert values.std() > 0.2
    assert (model.log_std[...] == -0.5).all()


def test_ppos_gains():
    assert gains(agent(5), ppo()) == gains(agent(1), ppo(policy="pi/*")) == [0.01, 1.41, 1]
    assert gains(jx.Parallel(tower(4, "a"), tower(1, "c")), ppo()) == [1.41, 0.01, 1.41, 1]
    assert gains({"a": tower(1), "c": tower(1)}, ppo("a/*", "c/*")) == [1.41, 0.01, 1.41, 1]
    assert gains(tower(1), ppo(policy=())) == gains(tower(1), ppo(value="*")) == [1.41, 1]
    actor = eqx.nn.MLP(8, 4, 16, 1, key=KEY)
    assert gains(jx.adopt(lambda model, x: model(x), actor, X[0]), ppo()) == [1.41, 0.01]
    assert (
        not jx.reinit(lambda model, x: model(x), actor, KEY, X[0], rules=ppo()).layers[1].bias.any()
    )


@pytest.mark.parametrize(
    ("make", "preset", "message"),
    [
        (lambda: agent(1), ppo(), "which of the heads 'pi/kernel', 'v/kernel' .*policy="),
        (lambda: tower(1), ppo(), "which of the heads 'dense_1/kernel'"),
        (lambda: {"torso": tower(8), "v": tower(1)}, ppo(value="v/*"), "which of 'torso/dense_0"),
        (lambda: tower(4), ppo("*", "*"), "both select 'dense_1/kernel'"),
        (lambda: tower(4), ppo("dense_1"), r"in policy matches no .* 'dense_1/\*'"),
    ],
)
def test_ppo_does_not_guess(make, preset, message):
    with pytest.raises(ValueError, match=message):
        jx.describe(jx.WithInit(make(), preset))


@pytest.mark.parametrize(
    "preset",
    [
        siren(),
        siren(10, first=()),
        ppo(),
        ppo(["a/*", jx.select(layer=jx.Dense)], ()),
        mimetic(qk_noise=0.5, kernels=("qkv", "qkv", "qkv", "out"), head_dim=8),
    ],
    ids=repr,
)
def test_configs(preset):
    spec = jx.WithInit(jx.Dense(2, 2), preset)
    assert jx.from_config(json.loads(json.dumps(jx.to_config(spec)))) == spec
