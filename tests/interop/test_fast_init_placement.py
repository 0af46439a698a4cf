"""`fast_init` and both Flax entry points leave each array where `jax.jit` or its metadata says."""

import contextlib

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from jax import NamedSharding, P, lax, random
from jax.sharding import AxisType

import jaxnet_init as jx
from benchmarks import flax_twins
from jaxnet_init.interop import evaluation, pending
from jaxnet_init.random import routes, tiles
from tests.interop.like_jit import assert_like_jit
from tests.support import cpu_mesh

pytestmark = pytest.mark.usefixtures("users_settings")
either_axes = pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
LECUN = jax.nn.initializers.lecun_normal()
AUTO = cpu_mesh(AxisType.Auto)


def on(*spec):
    return NamedSharding(AUTO, P(*spec))


def split(array, *spec):
    return lax.with_sharding_constraint(array, on(*spec))


def stack(key, make):
    return lax.map(make, random.split(key, 4))


WITH_NO_PROGRAM = {
    "a constraint": lambda k: (split(LECUN(k, (6, 10)), "a", "b"), jnp.ones(3)),
    "a constant": lambda k: split(jnp.ones((4, 4)), None, "b"),
    "a cast after it": lambda k: split(LECUN(k, (6, 10)), "b").astype(jnp.bfloat16) * 2,
    "two in a row": lambda k: split(split(LECUN(k, (6, 10)), "a"), None, "b"),
    "heads": lambda k: split(LECUN(k, (6, 12)).reshape(6, 4, 3), None, ("a", "b")),
    "a transpose before it": lambda k: split(LECUN(k, (6, 10)).T, "a"),
    "under vmap": lambda k: jax.vmap(lambda k: split(LECUN(k, (6, 4)), "a"))(random.split(k, 3)),
    "a split stack": lambda k: split(stack(k, lambda k: LECUN(k, (6, 4))), "a", None, "b"),
    "a key too": lambda k: (split(LECUN(k, (2, 2)), "a"), random.split(k)),
}
WITH_A_PROGRAM = {
    "orthogonal": lambda k: (split(random.orthogonal(k, 4), "a"), LECUN(k, (3, 3))),
    "a transpose after it": lambda k: split(LECUN(k, (6, 10)), "a").T,
    "in a loop": lambda k: lax.fori_loop(0, 2, lambda _, w: split(w * 2, "a"), LECUN(k, (4, 4))),
    "shard_map": lambda k: jax.shard_map(jnp.sin, mesh=AUTO, in_specs=P("a"), out_specs=P("a"))(
        LECUN(k, (4, 4))
    ),
    "only in dead code": lambda k: [split(LECUN(k, (4, 4)), "a"), LECUN(k, (3, 3))][1],
}


@pytest.mark.parametrize("name", WITH_NO_PROGRAM)
def test_constraints_only_say_where_an_array_ends_up(key, name, compiles):
    jx.fast_init(WITH_NO_PROGRAM[name], key)
    assert set(compiles) <= {"jit(rows)"}
    assert_like_jit(WITH_NO_PROGRAM[name], key)


@pytest.mark.parametrize("name", WITH_A_PROGRAM)
def test_what_needs_a_program_is_placed_as_by_jit(key, name):
    assert_like_jit(WITH_A_PROGRAM[name], key)


@pytest.mark.parametrize("name", WITH_NO_PROGRAM)
def test_arrays_too_large_for_the_host(key, name, monkeypatch):
    monkeypatch.setattr(routes, "MOST_FROM_HOST", 0)
    monkeypatch.setattr(evaluation, "BATCH_BYTES", 0)
    assert_like_jit(WITH_NO_PROGRAM[name], key)


@pytest.mark.parametrize("sharding", [on(), on("a")], ids=["replicated", "split"])
def test_arguments_on_a_mesh(key, sharding):
    x = jax.device_put(np.ones(4, np.float32), sharding)
    assert_like_jit(lambda key, x: (LECUN(key, (4, 4)), x * 2), key, x)
    assert_like_jit(lambda key, x: LECUN(key, (4, 4)), key, x)


def test_explicit_axes(key, compiles):
    def init(key):
        drawn = random.normal(key, (6, 10), out_sharding=P("a", "b")) * 0.5
        zeros = jnp.zeros((4, 2), out_sharding=P("b"))
        return drawn, zeros, jax.sharding.reshard(LECUN(key, (4, 6)), P(None, "a")), jnp.ones(3)

    def with_a_program(key):
        return jnp.cumsum(init(key)[2], axis=0)

    with jax.set_mesh(cpu_mesh(AxisType.Explicit)):
        jx.fast_init(init, key)
        assert set(compiles) <= {"jit(rows)"}
        assert_like_jit(init, key)
        assert_like_jit(with_a_program, key)


def init_tree(key):
    return {"w": [LECUN(key, (4, 6)), split(LECUN(key, (2, 8)), "a")], "b": jnp.zeros(6)}


@pytest.mark.parametrize(
    "out_shardings", [on("b"), {"w": on(None, "a"), "b": on()}, {"w": [on("a"), None], "b": None}]
)
def test_out_shardings(key, out_shardings):
    assert_like_jit(init_tree, key, out_shardings=out_shardings)
    traced = jax.jit(lambda key: jx.fast_init(init_tree, key, out_shardings=out_shardings))(key)
    eager = jx.fast_init(init_tree, key, out_shardings=out_shardings)
    assert traced["w"][0].sharding.is_equivalent_to(eager["w"][0].sharding, 2)


def test_out_shardings_as_specs_and_beside_other_leaves(key):
    with jax.set_mesh(AUTO):
        name, w = jx.fast_init(lambda key: ("w", LECUN(key, (4, 4))), key, out_shardings=P("b"))
    assert (name, w.sharding) == ("w", on("b"))


@pytest.mark.parametrize(
    ("out_shardings", "error", "message"),
    [
        (on(("a", "b")), ValueError, r"^out_shardings\['b'\]: .*cannot split shape \(6,\)"),
        ({"w": on()}, ValueError, "^out_shardings is no prefix of the outputs"),
        ({"w": "a", "b": None}, TypeError, r"^out_shardings\['w'\]\[0\]: it is 'a'; pass jax"),
        (P("a"), ValueError, "no mesh is set"),
    ],
)
def test_bad_out_shardings(key, out_shardings, error, message):
    with pytest.raises(error, match=message):
        jx.fast_init(init_tree, key, out_shardings=out_shardings)


def sharded_nnx(rngs):
    def linear(rngs):
        return nnx.Linear(6, 8, kernel_init=nnx.with_partitioning(LECUN, ("a", "b")), rngs=rngs)

    return nnx.Sequential(linear(rngs), nnx.Linear(8, 3, rngs=rngs))


@either_axes
def test_nnx_metadata(key, axis_type, compiles):
    with jax.set_mesh(mesh := cpu_mesh(axis_type)):
        model = jx.nnx.init(sharded_nnx, key)
        assert set(compiles) <= {"jit(rows)"}
        expected = sharded_nnx(nnx.Rngs(key))
    assert model.layers[0].kernel[...].sharding == NamedSharding(mesh, P("a", "b"))
    leaves = [jax.device_get(jax.tree.leaves(each)) for each in (model, expected)]
    chex.assert_trees_all_close(*leaves, atol=1e-6)


@either_axes
@pytest.mark.parametrize("is_logical", [False, True])
def test_linens_boxes(key, axis_type, is_logical, compiles):
    box, names = (
        (nn.with_logical_partitioning, ("in", "out"))
        if is_logical
        else (nn.with_partitioning, ("b", None))
    )
    rules = nn.logical_axis_rules([("in", "b")]) if is_logical else contextlib.nullcontext()

    class Table(nn.Module):
        @nn.compact
        def __call__(self):
            return self.param("w", box(LECUN, names), (4, 6), unbox=False)

    with jax.set_mesh(mesh := cpu_mesh(axis_type)), rules:
        w = jx.linen.init(Table(), key)["params"]["w"]
    assert set(compiles) <= {"jit(rows)"}
    assert w.names == names
    assert w.value.sharding.is_equivalent_to(NamedSharding(mesh, P("b")), 2)
    np.testing.assert_allclose(w.value, Table().init(key)["params"]["w"].value, atol=1e-6)


@pytest.mark.parametrize("scanned", [False, True])
def test_a_transformer_compiles_nothing_for_its_device(key, scanned, compiles):
    elsewhere, ids = jax.device_put(key, jax.devices()[-1]), np.ones((1, 4), np.int32)
    variables = jx.linen.init(flax_twins.GPT(50, 8, 16, 2, 3, 0.1, scanned), elsewhere, ids)
    assert all(array.devices() == elsewhere.devices() for array in jax.tree.leaves(variables))
    assert set(compiles) <= {"jit(rows)"}


class Mixed(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Dense(64, kernel_init=nn.with_partitioning(LECUN, ("a", "b")))(x)
        x = x * self.param("gain", nn.initializers.normal(1.0), (64,))
        x = nn.Dense(64, bias_init=nn.initializers.normal(1.0))(nn.relu(x))
        return nn.Dense(64, kernel_init=nn.initializers.normal(0.0))(nn.relu(x))


@pytest.mark.parametrize("rules", [jx.presets.he(), {"Dense_0/kernel": jx.initializers.normal()}])
def test_what_rules_replace_is_never_drawn(key, rules, monkeypatch):
    x, sizes, draw = np.ones((2, 64), np.float32), [], tiles.Tiles.draw

    def counting(self, arrays, shards):
        sizes.extend(np.prod(shard.shape) for shard in shards)
        return draw(self, arrays, shards)

    with jax.set_mesh(AUTO):
        expected = jx.linen.init(Mixed(), key, x, rules=rules)
        monkeypatch.setattr(pending, "_FEWEST_TO_SKIP", 0)
        monkeypatch.setattr(tiles.Tiles, "draw", counting)
        variables = jx.linen.init(Mixed(), key, x, rules=rules)
    chex.assert_trees_all_equal(variables, expected)
    for ours, theirs in zip(*map(jax.tree.leaves, (variables, expected)), strict=True):
        assert ours.sharding == theirs.sharding
    assert not np.any(variables["params"]["Dense_2"]["kernel"])
    assert 3 * 64 * 64 < sum(sizes) < 3.2 * 64 * 64
