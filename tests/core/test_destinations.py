"""The host's route to any device or mesh. Simulated devices run the code that a GPU runs."""

import math
import weakref

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import NamedSharding, P
from jax.extend.random import threefry_2x32
from jax.sharding import AxisType

import jaxnet_init as jx
from examples.gpt import gpt
from examples.resnet import resnet
from jaxnet_init.base import destinations
from jaxnet_init.base.destinations import Shard
from jaxnet_init.random import distributions, routes, tiles
from jaxnet_init.random.counted import Counted, OfUniform
from tests.support import cpu_mesh, normals, run_python

UNIT, FLOAT32 = jx.initializers.uniform(1.0), np.dtype("float32")
CUBE = jax.sharding.Mesh(np.reshape(jax.devices("cpu"), (2, 2, 2)), ("a", "b", "c"))


def on(*spec):
    return NamedSharding(cpu_mesh(AxisType.Auto), P(*spec))


def unit_draw(words, shape):
    scalars = [np.full(words.shape[:-1], value, FLOAT32) for value in (1, 0)]
    return Counted(OfUniform(distributions.uniform, FLOAT32), words, scalars, shape, FLOAT32)


def uniforms_at(words, counters):
    a, b = np.asarray(threefry_2x32(words, np.uint32(np.divmod(counters.ravel(), 2**32))))
    return np.float32(((a ^ b) >> 9) / 2**23).reshape(counters.shape)


@given(
    st.lists(st.sampled_from([0, 2, 6, 14]), min_size=3, max_size=3),
    st.sampled_from([2, 6, 94, 2046, 2048, 2050]),
    st.permutations(["a", "b", "c", None, None, None]),
    st.integers(0, 2),
)
def test_any_split_of_any_shape_has_jaxs_bits(leading, last, names, stacked):
    shape, sharding = (*leading, last), NamedSharding(CUBE, P(*names[:4]))
    words = np.random.default_rng(0).integers(2**32, size=(*shape[:stacked], 2), dtype=np.uint32)
    (drawn,) = routes.make([unit_draw(words, shape)], [sharding])
    assert (drawn.sharding, drawn.shape) == (sharding, shape)
    if drawn.size:
        corner = tuple(size - 1 for size in shape[:stacked])
        expected = jax.random.uniform(jax.random.wrap_key_data(words[corner]), shape[stacked:])
        np.testing.assert_array_equal(np.asarray(drawn)[corner], expected)


@pytest.mark.parametrize(
    ("shape", "spans"),
    [
        ((2**33, 6), (range(2**32 // 6 - 300, 2**32 // 6 + 300), range(3, 6))),
        ((2**34,), (range(2**32 - 700, 2**32 + 700),)),
        ((3, 2**33), (range(3), range(2**32 - 5, 2**32 + 70_000))),
    ],
)
def test_a_shard_that_crosses_32_bits_of_counter(shape, spans):
    array = unit_draw(np.uint32([5, 6]), shape)
    (drawn,) = tiles.Tiles([array], has_gaps=True).draw([array], [Shard(0, spans, [None])])
    counters = np.ravel_multi_index(np.ix_(*spans), shape)
    np.testing.assert_array_equal(drawn, uniforms_at(array.words, counters))


@pytest.mark.parametrize("net", [resnet(), gpt(1024, 64, 96, 4, 12, 0.1)], ids=["resnet", "gpt"])
def test_nothing_is_compiled_for_the_destination(key, net, compiles):
    last = jax.sharding.make_single_device_sharding(jax.devices()[-1])
    for sharding in (None, last, {"*/bias": on("a")}):
        jx.init(net, key, sharding=sharding), jx.init_state(net, sharding=sharding)
    with jax.set_mesh(on().mesh):
        assert jax.tree.leaves(jx.init(net, key))[0].sharding == on()
    assert set(compiles) <= {"jit(rows)"}


def test_initializers_alone_and_reinit_compile_nothing_for_it_either(key, compiles):
    elsewhere, x = jax.device_put(key, jax.devices()[-1]), np.ones(6, np.float32)
    params = {"w": jx.initializers.lecun_normal()(key, (6, 34), out_sharding=on("a", "b"))}
    params["b"] = jx.initializers.zeros(key, (34,), out_sharding=on("b"))
    new = jx.reinit(lambda p, x: x @ p["w"] + p["b"], params, key, x, rules=jx.presets.he())
    assert jax.tree.map(lambda array: array.sharding, new) == {"w": on("a", "b"), "b": on("b")}
    assert jx.initializers.he_normal()(elsewhere, (7, 33)).devices() == elsewhere.devices()
    assert set(compiles) <= {"jit(rows)"}


LOADED = jx.Pretrained(
    jx.Repeat(jx.Dense(64, 64, use_bias=False), 4),
    {f"{index}.weight": normals(64, 64, seed=index) for index in range(4)},
    layout="torch",
)


@pytest.mark.parametrize("spec", [[jx.Param((4, 64, 64))] * 3, LOADED], ids=["drawn", "loaded"])
def test_the_host_holds_two_shards_at_most(key, monkeypatch, spec):
    expected, held, counts = jx.init(spec, key), weakref.WeakValueDictionary(), []
    put = destinations._put

    def copy_as_an_accelerator_does(batch, buffers):
        held.update({id(buffer): buffer for buffer in buffers})
        counts.append(len(held))
        return put(batch, [buffer.copy() for buffer in buffers])

    monkeypatch.setattr(destinations, "BATCH_BYTES", 100)
    monkeypatch.setattr(destinations, "_put", copy_as_an_accelerator_does)
    drawn = jx.init(spec, key, sharding=on(None, "a", "b"))
    chex.assert_trees_all_equal(*jax.device_get((drawn, expected)))
    assert max(counts) <= 2 < len(counts)


@pytest.mark.parametrize("split", [None, ("a", "b"), (None, ("a", "b"))])
def test_large_arrays_of_one_shape_share_a_device_program(key, monkeypatch, compiles, split):
    sharding = on(*split) if split else jax.sharding.make_single_device_sharding(jax.devices()[-1])
    spec = [jx.Param((20, 28), init) for init in (UNIT, UNIT, UNIT, jx.initializers.ones)]
    spec += [jx.Param((20, 60), jx.initializers.ones), jx.Param((4, 4), UNIT)]
    expected = jax.device_get(jx.init(spec, key))
    monkeypatch.setattr(routes, "MOST_FROM_HOST", 2 * math.prod((20, 28)))
    drawn = jx.init(spec, key, sharding=sharding)
    assert len([name for name in compiles if name != "jit(rows)"]) == 2
    assert all(array.sharding.is_equivalent_to(sharding, 2) for array in drawn)
    chex.assert_trees_all_equal(jax.device_get(drawn), expected)


def test_replicas_can_be_donated(key):
    params = jx.init(jx.Dense(64, 64), key, sharding=on("a"))
    expected = jax.tree.map(lambda array: np.array(array) + 1, jx.init(jx.Dense(64, 64), key))
    stepped = jax.jit(lambda p: jax.tree.map(lambda a: a + 1, p), donate_argnums=0)(params)
    for name, array in stepped.items():
        for share in array.addressable_shards:
            np.testing.assert_array_equal(share.data, expected[name][share.index])


@pytest.mark.parametrize("level", ["disallow", "disallow_explicit"])
def test_under_a_transfer_guard(key, level):
    spec = [jx.Dense(8, 8), jx.Param((8, 8), jx.initializers.orthogonal()), LOADED]
    expected = jax.device_get(jx.init(spec, key))
    with jax.transfer_guard(level):
        drawn = [jx.init(spec, key, sharding=sharding) for sharding in (None, on("a"))]
        foreign = jx.fast_init(
            lambda key: jax.random.uniform(key, (4,)), key, out_shardings=on("a")
        )
    chex.assert_trees_all_close(expected, *jax.device_get(drawn), atol=1e-6)
    np.testing.assert_array_equal(foreign, jax.random.uniform(key, (4,)))


def test_a_sharding_keeps_its_kind_of_memory(key):
    pinned = on("a").with_memory_kind("pinned_host")
    drawn = jx.init(jx.Param((4, 4)), key, sharding=pinned)
    assert {share.data.sharding.memory_kind for share in drawn.addressable_shards} == {
        "pinned_host"
    }


NO_CPU = """
import jax, numpy as np
jax.config.update("jax_num_cpu_devices", 2)
if jax.default_backend() == "cpu":  # answer as JAX does when it has only an accelerator
    devices = jax.local_devices
    jax.local_devices = lambda backend=None: devices(backend=backend and "absent")
import jaxnet_init as jx
from jaxnet_init.base.destinations import host_device

assert host_device() is None
key, unit = jax.random.key(0), jx.initializers.uniform(1.0)
expected = jax.random.uniform(jx.key_for(key, "0"), (8, 8))
given = jx.Param((2,), jx.initializers.supplied(np.ones(2)))
spec = [jx.Param((8, 8), unit), given, jx.Dense(2, 2)]
split = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("a",)), jax.P("a"))
for sharding in (None, split):
    assert (np.asarray(jx.init(spec, key, sharding=sharding)[0]) == expected).all()
    alone = unit(jx.key_for(key, "0"), (8, 8), out_sharding=sharding)
    foreign = jx.fast_init(lambda k: unit(jx.key_for(k, "0"), (8, 8)), key, out_shardings=sharding)
    assert (np.asarray(alone) == expected).all() and (np.asarray(foreign) == expected).all()
print(foreign.sharding == alone.sharding == split)
"""


def test_a_process_with_no_cpu_backend():
    platform = {"gpu": "cuda"}.get(jax.default_backend(), jax.default_backend())
    assert run_python("-c", NO_CPU, JAX_PLATFORMS=platform).splitlines()[-1] == "True"


def test_half_precision_is_rounded_once_for_any_destination(key):
    drawn = jx.init(jx.Param((6, 70)), key, dtype=jnp.bfloat16, sharding=on("a", "b"))
    np.testing.assert_array_equal(drawn, np.asarray(jx.init(jx.Param((6, 70)), key), jnp.bfloat16))
