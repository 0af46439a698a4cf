"""`fast_init` against `jax.jit`, on init programs that are put together at random."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax, random

from tests.interop.like_jit import assert_like_jit

pytestmark = pytest.mark.usefixtures("users_settings", "quick_compiles")

GENERATORS = ["threefry2x32"] * 4 + ["rbg", "unsafe_rbg", "philox2x32", "threefry4x32"]
SEEDS = [np.int8(-3), np.int16(-300), np.int32(-(2**31)), np.uint8(200), np.uint32(2**32 - 1), 7]
SAMPLERS = [
    random.uniform,
    random.normal,
    lambda key, shape: random.truncated_normal(key, -2, 2, shape),
    lambda key, shape: random.uniform(key, shape, jnp.bfloat16),
    lambda key, shape: random.bits(key, shape, np.uint8),
    lambda key, shape: random.bernoulli(key, 0.3, shape),
    lambda key, shape: random.randint(key, shape, -5, 5),
    lambda key, shape: jnp.full(shape, 0.5),
    lambda key, shape: jnp.arange(np.prod(shape, dtype=int)).reshape(shape) - 3,
]
STEPS = [
    jnp.transpose,
    jnp.ravel,
    jnp.flip,
    jnp.tanh,
    lambda a: jnp.atleast_1d(a)[1::2],
    lambda a: jnp.sort(a.ravel()),
    lambda a: jnp.stack([a, a], axis=-1),
    lambda a: a / 4 + 1,
    lambda a: jnp.maximum(a, a * a),
    lambda a: jnp.where(a > 0, a, 0),
    lambda a: jax.pure_callback(lambda a: np.roll(a, 1), a, a),
]
# Each makes an init function of another.
NESTS = [
    jax.jit,
    jax.checkpoint,
    lambda f: lambda key: f(random.fold_in(key, 3)),
    lambda f: lambda key: [f(each) for each in random.split(key)],
    lambda f: lambda key: jax.vmap(f)(random.split(key, 3)),
    lambda f: lambda key: lax.map(f, random.split(key, 3)),
    lambda f: lambda key: lax.map(f, random.split(key, 0)),
    lambda f: lambda key: lax.scan(lambda n, k: (n + 1, (n, f(k))), 0, random.split(key)),
    lambda f: lambda key: lax.scan(lambda k, _: (random.split(k)[0], f(k)), key, length=2)[1],
    lambda f: lambda key: lax.cond(random.bernoulli(key), f, f, random.fold_in(key, 1)),
    lambda f: lambda key: (f(key), jax.grad(lambda n: 2.0 * n, allow_int=True)(1)),
]


@st.composite
def programs(draw):
    shape = tuple(draw(st.lists(st.integers(0, 40), max_size=3)))
    sampler, steps = (
        draw(st.sampled_from(SAMPLERS)),
        draw(st.lists(st.sampled_from(STEPS), max_size=4)),
    )

    def init(key):
        arrays = [sampler(key, shape)]
        for step in steps:
            arrays.append(step(arrays[-1]))
        return arrays

    # A callback has no rule for `vmap`, so `jit` itself would fail.
    nests = [nest for nest in NESTS if not (nest is NESTS[4] and STEPS[-1] in steps)]
    chosen = draw(st.lists(st.sampled_from(nests), max_size=3))
    return functools.reduce(lambda inner, nest: nest(inner), chosen, init)


@settings(max_examples=60)
@given(programs(), st.sampled_from(GENERATORS), st.sampled_from(SEEDS))
@pytest.mark.slow
def test_random_programs(program, generator, seed):
    def init(seed):
        return program(random.key(seed, impl=generator)), random.uniform(random.key(seed), (2,))

    assert_like_jit(init, seed)
