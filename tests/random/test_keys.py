import hashlib
import struct

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.extend.random import threefry_2x32

import jaxnet_init as jx
from jaxnet_init.random.threefry import threefry
from tests.support import run_python

words = st.integers(0, 2**32 - 1)


@given(words, words, words, words)
def test_threefry_is_jaxs(a, b, c, d):
    key, counter = np.uint32([a, b]), np.uint32([c, d])
    ours = threefry(*key[:, None], *counter[:, None])
    np.testing.assert_array_equal(np.concatenate(ours), threefry_2x32(key, counter))


@given(st.text(), st.integers(0, 2**31 - 1))
def test_key_for_hashes_64_bits_of_the_path(path, seed):
    key = jax.random.key(seed)
    digest = np.uint32(struct.unpack(">2I", hashlib.sha256(path.encode()).digest()[:8]))
    expected = threefry_2x32(jax.random.key_data(key), digest)
    np.testing.assert_array_equal(jax.random.key_data(jx.key_for(key, path)), expected)


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_key_for_is_the_same_under_jit_and_keeps_the_key_type(impl):
    key = jax.random.key(1, impl=impl)
    folded = jx.key_for(key, "a/b")
    assert folded == jax.jit(lambda key: jx.key_for(key, "a/b"))(key)
    assert folded != jx.key_for(key, "a/c")
    assert folded.dtype == key.dtype


def test_a_legacy_key_gives_a_legacy_key():
    expected = jax.random.key_data(jx.key_for(jax.random.key(3), "a"))
    for legacy in (jax.random.PRNGKey(3), np.uint32([0, 3])):
        np.testing.assert_array_equal(jx.key_for(legacy, "a"), expected, strict=True)


def test_keys_are_the_same_in_another_process(key):
    code = "import jax, jaxnet_init as jx; print(jx.key_for(jax.random.PRNGKey(7), 'é/kernel'))"
    here = jax.random.key_data(jx.key_for(key, "é/kernel"))
    assert run_python("-c", code, PYTHONHASHSEED="99").strip() == str(here)


@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [
        (42, TypeError, r"key is 42, not a PRNG key; pass jax\.random\.key\(42\)"),
        (None, TypeError, r"key is None.*jax\.random\.key\(seed\)"),
        (np.ones(2, np.float32), TypeError, r"float32\[2\], not a PRNG key"),
        (jax.numpy.array(3), TypeError, "not a PRNG key"),
        (jax.random.split(jax.random.key(0), 3), ValueError, r"shape \(3,\).*vmap"),
        (jax.random.split(jax.random.PRNGKey(0), 3), ValueError, r"shape \(3,\).*vmap"),
    ],
)
@pytest.mark.parametrize(
    "use",
    [
        lambda key: jx.key_for(key, "a"),
        lambda key: jx.init(jx.Dense(2, 2), key),
        lambda key: jx.init(jx.Activation("relu"), key),
        lambda key: jx.initializers.normal()(key, (2,)),
        lambda key: jx.initializers.orthogonal()(key, (2, 2)),
        lambda key: jx.alpha_dropout(key, np.ones(2), 0.0),
        lambda key: jx.alpha_dropout_affine(key, np.ones(2), 0.5, 1, 0, 0),
    ],
)
def test_what_is_not_one_key_is_refused(use, bad, error, message):
    with pytest.raises(error, match=message):
        use(bad)


@pytest.mark.parametrize("generator", ["threefry2x32", "philox2x32", "philox4x32", "rbg"])
def test_a_legacy_key_of_the_default_generator(generator):
    spec = jx.Dense(3, 2)
    with jax.default_prng_impl(generator):
        legacy, typed = jx.init(spec, jax.random.PRNGKey(1)), jx.init(spec, jax.random.key(1))
    np.testing.assert_array_equal(legacy["kernel"], typed["kernel"])
