"""`fast_init` against `jax.jit`, on what it recognises and on what it must leave alone."""

import gc

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from jax import lax, random
from jax.extend.core import Primitive
from jax.interpreters import mlir

import jaxnet_init as jx
from benchmarks import flax_twins
from tests.interop.like_jit import assert_like_jit
from tests.support import cpu_mesh, cpu_only

pytestmark = pytest.mark.usefixtures("users_settings")

IMAGES, IDS = np.ones((1, 8, 8, 3), np.float32), np.ones((1, 4), np.int32)
LECUN = jax.nn.initializers.lecun_normal()


def key_chain(key):
    def step(key, _):
        key, own = random.split(key)
        return key, LECUN(own, (3, 4))

    return lax.scan(step, key, length=3)


def nested_scans(key):
    def outer(total, pair):
        key, scale = pair
        inner = lax.map(lambda key: scale * LECUN(key, (3, 5)), random.split(key, 2))
        return total + inner.sum(), (inner, total, jnp.ones(2))

    return lax.scan(outer, 0.0, (random.split(key, 3), jnp.arange(1.0, 4)), reverse=True)


def old_counters(key):
    with jax.threefry_partitionable(False):
        return random.normal(random.split(key)[1], (3, 4))


def on_host(array):
    return jax.pure_callback(lambda a: np.cumsum(a).reshape(a.shape), array, array)


def written_through_a_reference(key):
    table = jax.new_ref(LECUN(key, (3, 4)))
    table[0] = jnp.zeros(4)
    return table[...]


UNMAPPABLE = Primitive("unmappable")
UNMAPPABLE.def_abstract_eval(lambda aval: aval)
mlir.register_lowering(UNMAPPABLE, mlir.lower_fun(jnp.negative, multiple_results=False))


def haiku(key):
    net = hk.transform(lambda x: hk.nets.MLP([5, 2])(hk.Conv2D(4, 3)(x)))
    return net.init(key, IMAGES)


FUNCTIONS = {
    "half precision": lambda k: [LECUN(k, (33, 40), d) for d in (jnp.bfloat16, jnp.float16)],
    "many rows": lambda k: [
        random.uniform(k, (700, 801)),
        random.uniform(k, ()),
        jnp.zeros((0, 2)),
    ],
    "layouts": lambda k: jnp.split(jnp.stack([LECUN(k, (4, 6)).T] * 2).reshape(4, 12) * 2, [1]),
    "scan": nested_scans,
    "keys carried by a scan": key_chain,
    "keys that need JAX": lambda k: LECUN(random.split(k, 5)[jnp.array([3, 1])][0], (3, 3)),
    "a seed that is drawn": lambda k: LECUN(random.key(random.randint(k, (), -9, 0)), (3, 3)),
    "vmap": lambda k: jax.vmap(lambda k, s: s * LECUN(k, (3, 4)), out_axes=1)(
        random.split(k, 4), jnp.arange(4.0)
    ),
    "remat in jit": jax.jit(jax.checkpoint(lambda k: LECUN(k, (3, 4)))),
    "cond": lambda k: lax.cond(
        random.uniform(k) > 0.5, lambda: random.normal(k, (2,)), lambda: jnp.ones(2)
    ),
    "orthogonal": lambda k: jax.nn.initializers.orthogonal()(k, (5, 3)),
    "a scale for each column": lambda k: random.normal(k, (3, 4)) * jnp.arange(4),
    "other samplers": lambda k: (
        random.bernoulli(k, 0.3, (9,)),
        random.randint(k, (9,), 2, 70),
        random.permutation(k, 7),
        random.normal(k, (3,), jnp.complex64),
    ),
    "weak types": lambda k: (
        jnp.asarray(1.5),
        jnp.full(3, 2),
        random.key_data(k),
        random.fold_in(k, 2**32 - 1),
    ),
    "integers at their edges": lambda k: (
        lax.div(-7, 2),
        jnp.int8(127) + 1,
        jnp.full(2, 1e20).astype(int),
    ),
    "old counters": old_counters,
    "a callback in a scan": lambda k: lax.map(lambda k: on_host(LECUN(k, (3, 4))), random.split(k)),
    "XLA's bits in a scan": lambda k: (
        LECUN(k, (2, 2)),
        lax.map(lambda k: LECUN(k, (3, 4)), random.split(random.key(1, impl="rbg"), 3)),
    ),
    "a primitive that cannot be mapped": lambda k: lax.map(
        lambda k: UNMAPPABLE.bind(LECUN(k, (3, 4))), random.split(k)
    ),
    "gradients of integers": lambda k: jax.grad(lambda p: (p[0] * p[1]).sum(), allow_int=True)(
        (LECUN(k, (3, 4)), jnp.arange(4))
    ),
    "a reference": written_through_a_reference,
    "our initializers": lambda k: nn.Conv(5, 3, kernel_init=jx.initializers.he_normal()).init(
        k, IMAGES
    ),
    "our init": lambda k: jx.init(jx.Repeat(jx.LSTM(3, 3), 2), k),
    "ResNet": lambda k: flax_twins.ResNet((1,), 2, 3).init(k, IMAGES),
    "scanned GPT": lambda k: flax_twins.GPT(9, 4, 8, 2, 3, 0.1).init(k, IDS),
    "init with output": lambda k: flax_twins.GPT(9, 4, 8, 2, 1, 0.1).init_with_output(k, IDS),
    "NNX": lambda k: nnx.MultiHeadAttention(2, 4, dropout_rate=0.1, rngs=nnx.Rngs(k)),
    "Equinox": lambda k: eqx.filter(eqx.nn.MLP(3, 2, 4, 1, key=k), eqx.is_array),
    "Haiku": haiku,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_it_returns_what_jit_does(name, key):
    assert_like_jit(FUNCTIONS[name], key)


@pytest.mark.parametrize(
    "make", [random.PRNGKey, lambda seed: random.key(seed, impl="rbg"), lambda seed: -seed]
)
def test_other_keys_and_seeds(make):
    def init(key, scale):
        key = key if key.dtype != np.int32 else random.key(key)
        return scale * LECUN(random.fold_in(key, 1), (3, 4))

    assert_like_jit(init, make(5), 2.0)


@pytest.mark.parametrize("kind", [np.int8, np.int16, np.int32, np.uint8, np.uint16, np.uint32])
def test_seeds_of_every_width_at_their_ends(kind):
    def init(seeds):
        return jax.vmap(lambda seed: random.fold_in(random.key(seed), seed))(seeds)

    assert_like_jit(init, np.array([np.iinfo(kind).min, np.iinfo(kind).max - 2], kind))


def test_float64(x64):
    assert_like_jit(lambda seed: LECUN(random.key(seed), (5, 300), float), -(2**40))


@cpu_only
def test_shapes_and_stacks_share_one_program(key, compiles):
    def init(key):
        stack = lax.map(lambda key: LECUN(key, (7, 9)), random.split(key, 3))
        ours = jx.initializers.zeros(key, (3,))
        return stack, ours, [LECUN(random.fold_in(key, n), (n, 3)).T for n in range(1, 9)]

    jx.fast_init(init, key)
    assert len(compiles) <= 1


def test_a_second_call_compiles_nothing(key, compiles):
    other = random.key(1)
    jx.fast_init(FUNCTIONS["orthogonal"], key)
    compiles.clear()
    jx.fast_init(FUNCTIONS["orthogonal"], other)
    assert not compiles


def test_no_two_leaves_share_a_buffer(key):
    def init(key, given):
        w, q = LECUN(key, (16, 16)), jnp.sort(LECUN(key, (2, 2)))
        return w, w, w.ravel(), w[:8], jnp.zeros(3), jnp.zeros(3), q, q, given

    given = jnp.ones(64)
    arrays = (*jx.fast_init(init, key, given), given)
    assert len({array.unsafe_buffer_pointer() for array in arrays}) == len(arrays)


def test_effects_happen(key):
    seen = []
    jx.fast_init(lambda key: (jax.debug.callback(seen.append, 1), LECUN(key, (2, 2))), key)
    jax.effects_barrier()
    assert seen == [1]


@cpu_only
def test_placement_is_kept(key):
    split = jax.NamedSharding(cpu_mesh(jax.sharding.AxisType.Auto), jax.P("a"))

    def init(key):
        return LECUN(key, (4, 4)), jnp.ones(2)

    assert_like_jit(init, jax.device_put(key, jax.devices()[3]))
    assert_like_jit(jax.jit(init, out_shardings=split), key)
    assert_like_jit(
        lambda key: (lax.with_sharding_constraint(init(key)[0], split), jnp.array(1)), key
    )
    with jax.default_device(jax.devices()[2]):
        assert_like_jit(init, random.key(0))
    with jax.set_mesh(split.mesh):
        assert_like_jit(init, key)


def test_under_a_trace(key):
    keys, init = random.split(key), FUNCTIONS["remat in jit"]
    mapped = jax.vmap(lambda key: jx.fast_init(init, key))(keys)
    np.testing.assert_allclose(mapped[1], init(keys[1]), atol=1e-6)


def test_bad_input(key):
    with pytest.raises(TypeError, match=r"fn is 3; pass a function"):
        jx.fast_init(3, key)
    with pytest.raises(ZeroDivisionError):
        jx.fast_init(lambda: 1 / 0)
    assert gc.isenabled()


def test_numbers_flags_and_functions_stay_as_they_are(key):
    def make(key):
        assert gc.isenabled()
        return eqx.nn.Sequential([eqx.nn.MLP(4, 4, 8, 1, key=key), eqx.nn.Dropout(0.1)])

    for model in (jx.fast_init(make, key), jx.fast_init(make, jax.random.key(7, impl="rbg"))):
        assert jax.tree.map(eqx.is_array, model) == jax.tree.map(eqx.is_array, make(key))
    assert eqx.tree_equal(jx.fast_init(make, key), make(key), atol=1e-6)
