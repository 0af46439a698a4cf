"""Tiles, shared programs, whole arrays and JAX's own route all give JAX's bits."""

import concurrent.futures
import re

import chex
import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.extend.random import threefry_2x32
from jax.sharding import AxisType, NamedSharding

import jaxnet_init as jx
from jaxnet_init.random import distributions, rows
from jaxnet_init.random.counted import OfUniform
from tests.support import cpu_mesh, cpu_only

UNIT = jx.initializers.uniform(1.0)
AROUND_ROWS_AND_TILES = [0, 1, 1023, 1024, 1025, 16 * 1024 + 1, 512 * 1024, 512 * 1024 + 1]


def by_jax(key, shapes):
    keys = [jx.key_for(key, str(index)) for index in range(len(shapes))]
    return list(map(jax.random.uniform, keys, shapes, strict=True))


@given(st.lists(st.sampled_from(AROUND_ROWS_AND_TILES), max_size=6), st.integers(0, 99))
def test_arrays_that_share_tiles(sizes, seed):
    key, shapes = jax.random.key(seed), [(size,) for size in sizes]
    drawn = jx.init([jx.Param(shape, UNIT) for shape in shapes], key)
    chex.assert_trees_all_equal(drawn, by_jax(key, shapes), strict=True)


@settings(max_examples=12)
@given(st.lists(st.sampled_from([0, 1, 3, 47, 48, 101]), max_size=3).map(tuple))
def test_a_whole_array_of_any_shape(shape):
    key = jax.random.key(0)
    drawn = jax.jit(lambda key: UNIT(key, shape))(key)
    np.testing.assert_array_equal(drawn, jax.random.uniform(key, shape), strict=True)


def test_small_large_and_many_arrays_under_jit(key):
    shapes = [(), (0, 3), (5, 3), (2**23 + 1,), *[(2**10, 2**11)] * 5]
    drawn = jax.jit(jx.init)([jx.Param(shape, UNIT) for shape in shapes], key)
    chex.assert_trees_all_equal(drawn, by_jax(key, shapes), strict=True)


def test_counters_carry_into_the_high_word():
    _, starts = rows.layout([rows.blocks_of((3,)), rows.blocks_of((2**16, 2**16 + 1))], False)
    around_carry = starts[2**22 : 2**22 + 2]
    words, args = np.uint32([[5, 6]] * 2), np.float32([[1, 1], [0, 0]])
    formula = OfUniform(distributions.uniform, np.dtype("float32"))
    drawn = rows.rows(formula, words, around_carry, *args)
    counters = np.arange(2**32 - 1024, 2**32 + 1024)
    a, b = threefry_2x32(words[0], np.uint32(np.divmod(counters, 2**32)))
    np.testing.assert_array_equal(drawn.ravel(), (np.asarray(a ^ b) >> 9) / 2**23)


@pytest.mark.parametrize("run", [jx.init, jax.jit(jx.init)])
@pytest.mark.parametrize(("impl", "partitionable"), [("rbg", True), ("threefry2x32", False)])
def test_other_generators_give_jaxs_numbers_too(run, impl, partitionable):
    key, shapes = jax.random.key(0, impl=impl), [(5, 3), (7,)]
    with jax.threefry_partitionable(partitionable):
        drawn = run([jx.Param(shape, UNIT) for shape in shapes], key)
        chex.assert_trees_all_equal(drawn, by_jax(key, shapes))


@cpu_only
def test_new_shapes_compile_nothing(key, compiles):
    def net(start):
        return [jx.Dense(width, width + 1) for width in range(start, start + 130)]

    jax.clear_caches()
    jx.init(net(100), key)
    assert len(compiles) == 1
    jx.unflatten(net(200), jx.flatten(net(200), jx.init(net(200), key)))
    assert len(compiles) == 1


@cpu_only
def test_under_jit_the_hash_is_not_copied_for_each_array(key):
    spec = [jx.Dense(width, width) for width in range(3, 23)]
    for init, keys in [(jx.init, key), (jax.vmap(jx.init, (None, 0)), jax.random.split(key))]:
        program = jax.jit(init).lower(spec, keys).compile().as_text()
        assert 20 <= len(re.findall(r" xor\(", program)) < 3 * 20


@cpu_only
def test_under_jit_scratch_memory_is_bounded(key):
    program = jax.jit(jx.init).lower([jx.Param((2000, 1000))] * 12, key).compile()
    assert program.memory_analysis().temp_size_in_bytes < 40e6


@pytest.mark.parametrize("init", [UNIT, jx.initializers.ones, jx.initializers.orthogonal()])
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit])
def test_out_sharding(key, init, transform):
    mesh, expected = cpu_mesh(AxisType.Explicit), init(key, (6, 10))
    with jax.set_mesh(mesh):
        for sharding in (jax.P("a", "b"), NamedSharding(mesh, jax.P(None, "a")), jax.P()):
            drawn = transform(lambda key, s=sharding: init(key, (6, 10), None, s))(key)
            wanted = NamedSharding(mesh, getattr(sharding, "spec", sharding))
            assert drawn.sharding.is_equivalent_to(wanted, 2)
            np.testing.assert_allclose(drawn, expected, atol=1e-6)


@pytest.mark.parametrize("partitions", [jax.P("a", None), jax.P()])
def test_out_sharding_brings_its_own_mesh(key, partitions):
    sharding = NamedSharding(cpu_mesh(AxisType.Explicit), partitions)
    for init in (UNIT, jx.initializers.ones, jx.initializers.identity()):
        drawn = init(key, (6, 6), out_sharding=sharding)
        assert drawn.sharding.is_equivalent_to(sharding, 2)
        np.testing.assert_array_equal(drawn, init(key, (6, 6)))


SPEC = [jx.Dense(6, 70), jx.Param((4, 4), jx.initializers.orthogonal())]


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_a_mesh_changes_no_value(key, axis_type):
    mesh, expected = cpu_mesh(axis_type), jax.device_get(jx.init(SPEC, key))
    results = [jx.init(SPEC, jax.device_put(key, NamedSharding(mesh, jax.P())))]
    with jax.set_mesh(mesh):
        results += [jx.init(SPEC, key), jax.jit(jx.init)(SPEC, key)]
    chex.assert_trees_all_close(expected, *jax.device_get(results), atol=1e-6)


def test_init_inside_shard_map(key):
    keys, mesh = jax.random.split(key, 2), cpu_mesh(AxisType.Auto)
    each = jax.vmap(lambda key: jx.init(SPEC[0], key))
    mapped = jax.shard_map(each, mesh=mesh, in_specs=jax.P("a"), out_specs=jax.P("a"))
    chex.assert_trees_all_close(jax.device_get(jax.jit(mapped)(keys)), each(keys), atol=1e-6)


@cpu_only
def test_results_land_on_the_keys_device_or_the_default_one(key):
    device = jax.devices()[2]
    spec = [SPEC, jx.Param((2,), jx.initializers.supplied(np.ones(2)))]
    with jax.default_device(device):
        by_default = jx.init(spec, key)
    for params in (by_default, jx.init(spec, jax.device_put(key, device))):
        assert {d for array in jax.tree.leaves(params) for d in array.devices()} == {device}


@pytest.mark.parametrize(
    "setting",
    [
        jax.disable_jit,
        lambda: jax.debug_nans(True),
        jax.checking_leaks,
        lambda: jax.transfer_guard("disallow"),
        lambda: jax.enable_x64(True),
    ],
)
def test_jax_settings_change_no_value(key, setting):
    expected = jx.init(SPEC, key)
    with setting():
        drawn = jx.init(SPEC, key)
    chex.assert_trees_all_close(drawn, expected, atol=1e-6)


def test_threads_do_not_disturb_each_other(key):
    spec, keys = jx.Dense(1500, 1500), list(jax.random.split(key, 6))
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        together = list(pool.map(lambda key: jx.init(spec, key), keys))
    chex.assert_trees_all_equal(together, [jax.jit(jx.init)(spec, key) for key in keys])
