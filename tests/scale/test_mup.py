"""muP's factors, against the paper's table, Microsoft's `mup` and forward multipliers."""

import functools

import chex
import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx

import jaxnet_init as jx
from examples.gpt import gpt
from examples.smollm2 import Llama
from tests.support import by_path, cpu_mesh, normals, peer

pytestmark = pytest.mark.usefixtures("users_settings")
KEY, X, IDS = jax.random.key(0), normals(4, 8), np.arange(12).reshape(2, 6)


def mlp(n, **options):
    return jx.Sequential(*(jx.Dense(*sizes, **options) for sizes in [(8, n), (n, n), (n, 50)]))


def linen(model, x=IDS):
    return jx.adopt(model.apply, jx.linen.init(model, KEY, x), x)


def in_haiku(n):
    model = hk.without_apply_rng(hk.transform(lambda x: hk.nets.MLP([n, n, 50])(x)))
    return jx.adopt(model.apply, model.init(KEY, X), X)


def in_nnx(n):
    rngs = nnx.Rngs(0)
    return jx.adopt(
        lambda m, x: m(x),
        nnx.Sequential(*(nnx.Linear(*s, rngs=rngs) for s in [(8, n), (n, n), (n, 50)])),
        X,
    )


MLPS = {
    "a spec": mlp,
    "a fixed spread": functools.partial(mlp, kernel_init=jx.initializers.normal(0.02)),
    "orthogonal": functools.partial(mlp, kernel_init=jx.initializers.orthogonal()),
    "a rule": lambda n: jx.WithInit(mlp(n), jx.presets.torch()),
    "Linen": lambda n: linen(nn.Sequential([nn.Dense(n), nn.Dense(n), nn.Dense(50)]), X),
    "NNX": in_nnx,
    "Equinox": lambda n: jx.adopt(lambda m, x: jax.vmap(m)(x), eqx.nn.MLP(8, 50, n, 2, key=KEY), X),
    "Haiku": in_haiku,
}


def spreads(spec):
    params = by_path(jx.init(spec, KEY))
    return np.array([params[path].std() for path in jx.weight_keys(spec)])


def rates(spec):
    return {path: param.lr for path, param in jx.describe(spec).items()}


def multipliers(spec):
    """By path, those that are not 1."""
    found = {path: param._factors.multiplier for path, param in jx.describe(spec).items()}
    return {path: round(factor, 6) for path, factor in found.items() if factor != 1}


@pytest.mark.parametrize("name", MLPS)
@pytest.mark.slow
def test_the_papers_table_at_four_times_the_width(name):
    wide, base = MLPS[name](512), MLPS[name](128)
    np.testing.assert_allclose(
        spreads(jx.MuP(wide, base)) / spreads(base), [1, 0.5, 0.25], rtol=0.08
    )
    for optimizer, expected in {
        "adam": [1, 0.25, 0.25],
        "sgd": [4, 1, 0.25],
        "muon": [1, 1, 0.25],
    }.items():
        found = rates(jx.MuP(wide, base, optimizer=optimizer))
        assert [found[path] for path in jx.weight_keys(wide)] == expected
    chex.assert_trees_all_equal(jx.init(jx.MuP(base, base), KEY), jx.init(base, KEY))


@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
def test_against_microsofts_mup(optimizer):
    torch, mup = peer("torch"), peer("mup")

    def theirs(n):
        layers = (
            torch.nn.Conv1d(3, n, 3),
            torch.nn.LayerNorm(n),
            torch.nn.Conv1d(n, 3 * n * n // 64, 3),
        )
        return torch.nn.Sequential(*layers, mup.MuReadout(3 * n * n // 64, 200, bias=False))

    def ours(n):
        layers = (
            jx.Conv(3, n, (3,)),
            jx.LayerNorm(n),
            jx.Conv(n, 3 * n * n // 64, (3,), use_bias=True),
        )
        return jx.WithInit(
            jx.Sequential(*layers, jx.Dense(3 * n * n // 64, 200, use_bias=False)),
            jx.presets.torch(),
        )

    module = mup.set_base_shapes(theirs(256), theirs(64), delta=theirs(128))
    groups = (mup.MuAdam if optimizer == "adam" else mup.MuSGD)(
        module.parameters(), lr=1.0
    ).param_groups
    rate_of = {id(tensor): group["lr"] for group in groups for tensor in group["params"]}
    spec = jx.MuP(ours(256), ours(64), optimizer=optimizer)
    params = by_path(jx.init(spec, KEY))
    for (path, rate), tensor in zip(rates(spec).items(), module.parameters(), strict=True):
        # It has a forward multiplier on the head, which is folded in here.
        c = 1 / module[3].width_mult() if path == "dense_0/kernel" else 1
        assert rate == pytest.approx(
            rate_of[id(tensor)] * c ** (1 if optimizer == "adam" else 2)
        ), path
        assert params[path].std() == pytest.approx(tensor.detach().std().item() * c, rel=0.15), path


class Transformer(nn.Module):
    width: int = 16
    depth: int = 2
    heads: int = 2
    kind: str = "plain"

    @nn.compact
    def __call__(self, ids):
        def attend(x):
            if self.kind != "fused":
                return nn.MultiHeadAttention(self.heads, normalize_qk=self.kind == "qk norm")(x)
            q, k, v = jnp.split(
                nn.Dense(3 * self.width)(x).reshape(*x.shape[:2], 3 * self.heads, -1), 3, 2
            )
            return nn.Dense(self.width)(
                jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape)
            )

        def block(module, x, _):
            x += attend(nn.LayerNorm()(x))
            y = nn.Dense(self.width)(nn.gelu(nn.Dense(4 * self.width)(nn.LayerNorm()(x))))
            return x + (nn.LayerNorm()(y) if self.kind == "norm after" else y), None

        tokens = nn.Embed(20, self.width)
        x = tokens(ids)
        if self.kind == "scanned":

            class Block(nn.Module):
                __call__ = nn.compact(block)

            scan = nn.scan(Block, {"params": 0}, split_rngs={"params": True}, length=self.depth)
            x, _ = scan(name="h")(x, None)
        for _ in range(0 if self.kind == "scanned" else self.depth):
            x, _ = block(self, x, None)
        return (
            nn.Dense(20)(nn.LayerNorm()(x))
            if self.kind != "tied"
            else tokens.attend(nn.LayerNorm()(x))
        )


def grown(kind, **sizes):
    return jx.MuP(linen(Transformer(kind=kind, **sizes)), linen(Transformer(kind=kind)))


def short(found):
    return {
        path.removeprefix("params/").replace("MultiHeadAttention", "A"): c
        for path, c in found.items()
    }


def both(layer, factor, first="kernel"):
    return {f"{layer}/{first}": factor, f"{layer}/bias": factor}


@pytest.mark.parametrize(
    ("kind", "sizes", "expected"),
    [
        ("plain", {"width": 64, "heads": 8}, {}),
        ("plain", {"width": 64}, both("A_0/query", 0.5) | both("A_1/query", 0.5)),
        ("qk norm", {"width": 64}, {"A_0/query_ln/scale": 0.5, "A_1/query_ln/scale": 0.5}),
        ("tied", {"width": 64, "heads": 8}, both("LayerNorm_4", 0.25, "scale")),
        ("scanned", {"depth": 8}, both("h/A_0/out", 0.25) | both("h/Dense_0", 0.25)),
        (
            "plain",
            {"depth": 4},
            {
                k: v
                for i in range(4)
                for k, v in (both(f"A_{i}/out", 0.5) | both(f"Dense_{2 * i}", 0.5)).items()
            },
        ),
        ("norm after", {"depth": 1}, both("A_0/out", 2) | both("LayerNorm_2", 2, "scale")),
    ],
)
def test_multipliers_are_folded_into_the_right_parameters(kind, sizes, expected):
    assert short(multipliers(grown(kind, **sizes))) == expected


@pytest.mark.slow
def test_a_fused_projection_scales_the_logits_and_nothing_else():
    model, spec = Transformer(64, kind="fused"), grown("fused", width=64)
    params, factors = by_path(model.init(KEY, IDS)), multipliers(spec)

    def output(change):
        return jx.apply(spec, {at: a * change(at, a) for at, a in params.items()}, IDS)

    def on_queries(path, array):
        return jnp.repeat(jnp.array([0.5, 1, 1]), 64) if array.shape[-1] == 192 else 1

    np.testing.assert_allclose(
        output(lambda at, _: factors.get(at, 1)), output(on_queries), atol=1e-4
    )
    assert abs(output(on_queries) - output(lambda *_: 1)).max() > 0.01


def test_flaxs_numbered_layers_find_their_places_in_a_shallower_base():
    found = rates(grown("plain", width=64, heads=8, depth=4))
    assert [found[f"params/Dense_{index}/kernel"] for index in (4, 5, 8)] == [0.125, 0.25, 0.25]
    assert found["params/Dense_8/bias"] == 1


def test_a_spec_and_an_nnx_model_with_everything_at_once():
    spec = jx.MuP(gpt(20, 8, 64, 2, 8, 0.1), gpt(20, 8, 16, 2, 2, 0.1))
    assert multipliers(spec) == {
        **both("blocks/attention/body/multi_head_attention_0/query", 0.5),
        **both("blocks/attention/body/multi_head_attention_0/out", 0.25),
        **both("blocks/mlp/body/dense_1", 0.25),
        **both("layer_norm_0", 0.25, "scale"),
    }
    assert (jx.init(spec, KEY)["layer_norm_0"]["scale"] == 0.25).all()

    def llama(n, depth):
        return jx.adopt(lambda m, ids: m(ids), Llama(nnx.Rngs(0), 20, depth, (n, 2 * n, 2, 1)), IDS)

    found = multipliers(jx.MuP(llama(64, 4), llama(16, 1)))
    last = {
        path: c
        for path, c in found.items()
        if not path.startswith(("blocks/0", "blocks/1", "blocks/2"))
    }
    assert last == {
        "blocks/3/queries/kernel": 0.5,
        "blocks/3/mix/kernel": 0.25,
        "blocks/3/narrow/kernel": 0.25,
        "last_norm/scale": 0.25,
    }


def test_experts_and_their_router():
    def moe(n, depth=1):
        def forward(p, x):
            x = x @ p["in"]
            for block in p["blocks"]:
                hidden = jax.nn.relu(jnp.einsum("bi,eio->beo", x, block["up"]))
                each = jnp.einsum("bei,eio->beo", hidden, block["down"])
                x += jnp.einsum("be,beo->bo", jax.nn.softmax(x @ block["router"]), each)
            return x

        block = {"up": normals(4, n, 2 * n), "down": normals(4, 2 * n, n), "router": normals(n, 4)}
        return jx.adopt(forward, {"in": normals(8, n), "blocks": [block] * depth}, X)

    table = jx.describe(jx.MuP(moe(64, 2), moe(16)))
    found = {name: table[f"blocks/1/{name}"]._factors[:2] for name in ("up", "down", "router")}
    assert found == {"up": (0.5, 0.25), "down": (0.25, 0.125), "router": (0.25, 0.25)}


@pytest.mark.parametrize(
    "tx",
    [
        optax.adamw(0.1, weight_decay=0.5),
        optax.chain(optax.add_decayed_weights(0.5), optax.sgd(0.1)),
    ],
)
def test_the_rates_are_applied_and_the_decay_of_a_step_stays(tx):
    spec = jx.MuP(mlp(64), mlp(16))
    params, wrapped = jx.init(spec, KEY), jx.optimizer(spec, tx)
    still, pushed = (
        wrapped.update(jax.tree.map(f, params), wrapped.init(params), params)[0]
        for f in (jnp.zeros_like, jnp.ones_like)
    )
    chex.assert_trees_all_close(still, jax.tree.map(lambda a: -0.05 * a, params), atol=1e-7)
    np.testing.assert_allclose(
        pushed["dense_1"]["kernel"] - still["dense_1"]["kernel"], -0.025, rtol=1e-4
    )


def test_it_composes_with_wrappers_rules_and_sharding():
    rules = {"dense_1/kernel": jx.initializers.normal(0.1)}
    inside = jx.MuP(*(jx.WithInit(mlp(n), rules) for n in (512, 128)))
    outside = jx.WithInit(jx.MuP(mlp(512), mlp(128)), rules)
    chex.assert_trees_all_equal(jx.init(inside, KEY), jx.init(outside, KEY))
    assert spreads(outside)[1] == pytest.approx(0.05, rel=0.01)
    split = jax.NamedSharding(cpu_mesh(jax.sharding.AxisType.Auto), jax.P("a"))
    chex.assert_trees_all_equal(
        *jax.device_get([jx.init(inside, KEY, sharding=s) for s in (split, None)])
    )
    table = jx.describe(jx.Scaled(jx.MuP(jx.Frozen(mlp(64), where="dense_0/*"), mlp(16)), lr=0.5))
    assert (table["dense_0/kernel"].frozen, table["dense_1/kernel"].lr) == (True, 0.125)
    given = jx.MuP(jx.Pretrained(mlp(64), params := jx.init(mlp(64), KEY), layout="flax"), mlp(16))
    chex.assert_trees_all_equal(jx.init(given, KEY), params)


def test_an_abstract_model_takes_its_spreads_from_the_base():
    model = nn.Sequential([nn.Dense(512), nn.Dense(512), nn.Dense(50)])
    large = jx.WithInit(
        jx.adopt(model.apply, jax.eval_shape(model.init, KEY, X), X), jx.presets.he()
    )
    base = jx.WithInit(MLPS["Linen"](128), jx.presets.he())
    np.testing.assert_allclose(
        spreads(jx.MuP(large, base)) / spreads(base), [1, 0.5, 0.25], rtol=0.08
    )


def test_the_summary_shows_the_factors():
    lines = str(jx.summary(jx.MuP(mlp(64), mlp(16)))).splitlines()
    assert lines[0].endswith("spread ×  rate ×")
    assert lines[6].split()[-2:] == ["0.5", "0.25"]


def step_under_mup(tx, **extra):
    spec = jx.MuP(mlp(64), mlp(16))
    params, tx = jx.init(spec, KEY), jx.optimizer(spec, tx)
    return jax.eval_shape(lambda p: tx.update(p, tx.init(p), p, **extra), params)[0]


@pytest.mark.parametrize(
    "tx",
    [
        optax.lamb(0.1),
        optax.adafactor(0.1),
        optax.contrib.dog(),
        optax.contrib.sophia(0.1),
        optax.MultiSteps(optax.lars(0.1), 2),
        optax.chain(optax.adaptive_grad_clip(0.1), optax.sgd(0.1)),
    ],
)
def test_a_transformation_that_reads_the_parameters_is_refused(tx):
    with pytest.raises(ValueError, match=r"reads 'dense_1/kernel', 'dense_2/kernel' for more"):
        step_under_mup(tx, obj_fn=lambda params: optax.tree.norm(params))


@pytest.mark.parametrize(
    "tx",
    [
        optax.lion(0.1),
        optax.adafactor(0.1, multiply_by_parameter_scale=False, weight_decay_rate=0.1),
        optax.MultiSteps(optax.apply_if_finite(optax.adamw(0.1), 1), 2),
        optax.inject_hyperparams(optax.adamw)(0.1),
        optax.flatten(optax.adamw(0.1)),
        optax.contrib.muon(0.1, weight_decay=0.1),
    ],
)
def test_one_that_only_decays_them_is_taken(tx):
    assert step_under_mup(tx)["dense_1"]["kernel"].shape == (64, 64)


def test_optax_can_map_over_the_parameters_in_the_state():
    spec = jx.MuP(mlp(64), mlp(16))
    tx = jx.optimizer(spec, optax.adam(0.1))
    shapes = optax.tree.map_params(tx, jnp.shape, jax.eval_shape(tx.init, jx.init(spec, KEY)))
    assert shapes[0].mu["dense_1"]["kernel"] == (64, 64)


def test_muon_on_an_equinox_model_which_is_callable():
    model = eqx.nn.MLP(8, 2, 16, 2, key=KEY)
    spec, params = jx.adopt(lambda m, x: m(x), model, X[0]), eqx.filter(model, eqx.is_array)
    tx = optax.contrib.muon(0.1, muon_weight_dimension_numbers=jx.muon_axes(spec, params))
    state = jax.eval_shape(lambda p: tx.update(p, tx.init(p), p)[1], params)
    moments = jax.tree.leaves(state.inner_states["muon"].inner_state[0].mu)
    assert [moment.shape for moment in moments] == [(16, 16)]


class Narrow(jx.MultiHeadAttention):
    """Heads of a size of their own, with a norm on the queries."""

    size: int = 4

    def parts(self):
        kernel = jx.Param((self.features, self.num_heads, self.size), in_axes=0, out_axes=(1, 2))
        parts = super().parts() | {name: {"kernel": kernel} for name in ("query", "key")}
        return parts | {"query_norm": {"scale": jx.Param((self.size,), role="scale")}}


def test_the_size_of_a_head_is_read_from_its_kernel():
    assert multipliers(jx.MuP(Narrow(64, 2), Narrow(16, 2))) == {}
    assert multipliers(jx.MuP(Narrow(16, 2, size=16), Narrow(16, 2))) == {"query_norm/scale": 0.5}


def masked(n):
    return jx.adopt(
        lambda p, x: x @ p["a"] @ (p["w"] * jnp.tri(n)), {"a": normals(8, n), "w": normals(n, n)}, X
    )


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda: jx.MuP(mlp(64), jx.Sequential(jx.Dense(8, 16), jx.Dense(16, 50))),
            "nothing in the place of 'dense_2/kernel'",
        ),
        (
            lambda: jx.MuP(jx.Sequential(jx.Dense(8, 8)), mlp(16)),
            "nothing in the place of the base's",
        ),
        (
            lambda: jx.MuP(jx.Dense(8, 8), jx.Conv(8, 8, (3,))),
            r"'kernel' is a weight of shape \(8, 8\), but",
        ),
        (
            lambda: jx.MuP(*(jx.Repeat(jx.Dense(8, 8), n) for n in (8, 2))),
            "'kernel' has more layers in series",
        ),
        (lambda: jx.MuP(masked(64), masked(16)), "w: .*does not show its fans"),
        (
            lambda: jx.MuP(
                *(
                    jx.Repeat(jx.Residual(jx.Sequential(jx.Dense(8, 8), jx.Activation("tanh"))), n)
                    for n in (8, 2)
                )
            ),
            "no parameter sets the size of the residual branch of 'body/dense_0/kernel'",
        ),
        (lambda: step_under_mup(optax.contrib.schedule_free_adamw()), "schedule-free"),
    ],
)
def test_bad_input(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_muons_axes():
    net = jx.Sequential(
        jx.Conv(3, 8, (3,)),
        jx.Repeat(jx.Residual(jx.Conv(8, 8, (3,))), 2),
        jx.MultiHeadAttention(8, 2),
        jx.Dense(8, 2),
    )
    found = {
        path: tuple(axes)
        for path, axes in jax.tree.leaves_with_path(
            jx.muon_axes(net), lambda x: isinstance(x, tuple)
        )
    }
    assert list(found.values()) == [
        ((0,), (1, 2)),
        ((0, 1), (2,)),
        ((0,), (1, 2)),
        ((0,), (1, 2)),
        ((1, 2), (3,)),
    ]


@pytest.mark.parametrize("kind", ["scanned", "tied"])
@pytest.mark.slow
def test_muon_makes_each_hidden_matrix_orthogonal(kind):
    variables = Transformer(kind=kind).init(KEY, IDS)
    spec, params = linen(Transformer(kind=kind)), variables["params"]
    axes = jx.muon_axes(spec, params)
    block = axes.get("h", axes)
    assert axes["Embed_0"]["embedding"] is block["Dense_0"]["bias"] is None
    assert block["Dense_0"]["kernel"] is not None
    assert kind == "tied" or axes["Dense_0"]["kernel"] is None
    tx = jx.optimizer(
        spec, optax.contrib.muon(1.0, ns_steps=12, muon_weight_dimension_numbers=axes)
    )
    updates, _ = tx.update(
        jax.tree.map(lambda a: normals(*a.shape), params), tx.init(params), params
    )
    values = np.linalg.svdvals(
        updates.get("h", updates)["MultiHeadAttention_0"]["out"]["kernel"].reshape(-1, 16, 16)
    )
    assert 0.6 < values.min() <= values.max() < 1.2
