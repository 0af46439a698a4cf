"""One tour of the product under each of JAX's settings, from threads, and for a long time."""

import contextlib
import gc
import json
import pickle
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxnet_init as jx
from tests.specs import SPECS
from tests.support import assert_close, cpu_only, normals, run_python

pytestmark = pytest.mark.usefixtures("quick_compiles")

NET = jx.Sequential(
    jx.Dense(np.int64(4), np.uint8(4), name="größe"),
    jx.Repeat(jx.Sequential(jx.Conv(4, 4, [3]), jx.AlphaDropout(0.2), jx.BatchNorm(4)), 2),
    jx.Dense(4, 1, kernel_init=jx.initializers.orthogonal(), name="頭"),
)
X = normals(3, 5, 4)


def total(params, state, x):
    return jx.apply_with_state(NET, params, state, x)[0]


def tour(make_key, x):
    """Every key is fresh, so that a reuse could only be the library's."""
    params, state = jx.init(NET, make_key()), jx.init_state(NET)
    vector = jx.flatten(NET, params)
    report = jx.diagnose(NET, params, x, state=state, key=make_key(), train=True, loss=jnp.sum)
    foreign = jx.diagnose(lambda p, x: jax.nn.relu(x @ p["kernel"]), params["größe"], x)
    rows = report.to_dict()["layers"] + foreign.to_dict()["layers"]
    return {
        "params": jx.unflatten(NET, vector),
        "jitted": jax.jit(lambda key: jx.init(NET, key))(make_key()),
        "trained": jx.apply_with_state(NET, params, state, x, key=make_key(), train=True),
        "noise": jx.gaussian_noise(make_key(), x, 0.5),
        "direct": jx.initializers.he_uniform()(make_key(), [2, np.int32(3)], np.float32),
        "fast": jx.fast_init(lambda key: jax.random.normal(key, (3,), np.float32), make_key()),
        "again": jx.reinit(total, params, make_key(), state, x, rules=jx.presets.he()),
        "unit": jx.lsuv(NET, params, x),
        "stds": np.float32([row["std"] for row in rows]),
    }


@pytest.fixture(scope="module")
def expected():
    return tour(lambda: jax.random.key(0), jnp.asarray(X))


SETTINGS = {
    "x64": lambda: jax.enable_x64(True),
    "debug_nans": lambda: jax.debug_nans(True),
    "leaks": jax.checking_leaks,
    "key reuse": lambda: jax.debug_key_reuse(True),
    "transfer guard": lambda: jax.transfer_guard("disallow"),
    "no jit": jax.disable_jit,
    "another device": lambda: jax.default_device(jax.devices()[-1]),
}


@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.slow
def test_a_setting_changes_no_result(name, expected):
    x, keys = jnp.asarray(X), [jax.random.key(0) for _ in range(9)]
    with SETTINGS[name]():
        results = tour(keys.pop, x)
    assert_close(*jax.device_get((results, expected)), 1e-4)


def test_legacy_keys(expected):
    assert_close(tour(lambda: jax.random.PRNGKey(0), X), expected, 1e-5)


@pytest.mark.parametrize(("impl", "partitionable"), [("rbg", True), ("threefry2x32", False)])
@pytest.mark.slow
def test_other_generators_give_jaxs_numbers(impl, partitionable):
    with jax.threefry_partitionable(partitionable):
        key = jax.random.key(0, impl=impl)
        results = tour(lambda: key, X)
        kernel = jax.nn.initializers.lecun_normal()(jx.key_for(key, "größe/kernel"), (4, 4))
        assert_close(results["params"]["größe"]["kernel"], kernel)
        assert_close(results["jitted"], results["params"])
        assert_close(results["noise"], X + jax.random.normal(key, X.shape) / 2)


@cpu_only
def test_results_land_on_the_default_device():
    with jax.default_device(device := jax.devices()[-1]):
        results = tour(lambda: jax.random.key(0), X) | {"stds": None}
    assert {d for array in jax.tree.leaves(results) for d in array.devices()} == {device}


def test_threads(expected):
    together = threading.Barrier(4)

    def work(_):
        together.wait()
        return tour(lambda: jax.random.key(0), X)

    with ThreadPoolExecutor(4) as threads:
        for results in threads.map(work, range(4)):
            assert_close(results, expected, 0)
    assert gc.isenabled()


@pytest.mark.parametrize("batch", [0, 1])
def test_empty_and_single_batches(batch, key):
    params, state, x = jx.init(NET, key), jx.init_state(NET), X[:batch, :1]
    y, new = jx.apply_with_state(NET, params, state, x, key=key, train=True)
    report = jx.diagnose(NET, params, x, state=state) if batch else None
    assert y.shape == (batch, 1, 1)
    assert all(np.isfinite(array).all() for array in jax.tree.leaves((y, new)))
    assert not batch or not report.findings


def test_nothing_is_measured_on_an_empty_batch(key):
    params = jx.init(NET, key)
    for call in (jx.diagnose, jx.lsuv):
        with pytest.raises(ValueError, match=r"float32\[0, 5, 4\].*at least one example"):
            call(NET, params, X[:0], state=jx.init_state(NET))


def test_a_redefined_class_is_not_taken_for_the_old_one(key):
    outputs = []
    for factor in (1, 2):

        @jx.register("Redefined")
        class Redefined(jx.Layer):
            def forward(self, params, x, ctx, factor=factor):
                return factor * x

        spec = jx.Repeat(jx.from_config({"type": "Redefined"}), 2)
        std = jx.diagnose(spec, {}, X).to_dict()["layers"][-1]["std"]
        outputs.append((float(jax.jit(jx.apply)(spec, {}, 1.0)), round(std / X.std())))
    assert outputs == [(1, 1), (4, 4)]


def test_a_recurring_call_keeps_its_bits():
    """In a fresh process, where both of its programs are compiled alike."""
    code = """
import jax, jaxnet_init as jx
for name in ("lecun_normal", "normal", "uniform", "truncated_normal"):
    for shape in ((5, 9), (131, 77)):
        init = getattr(jx.initializers, name)()
        print(len({init(jax.random.key(0), shape).tobytes() for _ in range(20)}))
"""
    assert run_python("-c", code).split() == ["1"] * 8


def test_a_recurring_flat_view_stays_right(key):
    spec = {"a": jx.Param((2, 3), dtype="bfloat16"), "b": jx.Param((3, 1))}
    params = jx.init(spec, key)
    for _ in range(20):
        again = jx.unflatten(spec, jx.flatten(spec, params, order="F"), order="F")
        assert jax.tree.all(
            jax.tree.map(lambda a, b: a.dtype == b.dtype and (a == b).all(), again, params)
        )


def test_a_used_spec_pickles_as_small_as_a_new_one():
    spec = jx.Sequential(jx.Dense(2, 2))
    before = pickle.dumps(spec)
    jx.num_params(spec)
    assert pickle.dumps(spec) == before


@cpu_only
@pytest.mark.slow
def test_thousands_of_inits_leave_nothing_behind(key, compiles):
    def inits(start, count):
        for number in range(start, start + count):
            init = jx.initializers.normal(1 / number)
            spec = jx.Dense(1 + number % 37, 1 + number % 41, kernel_init=init)
            jx.num_params(spec), jx.init(spec, key)
        gc.collect()
        return tracemalloc.get_traced_memory()[0], len(jax.live_arrays())

    inits(1, 1600)
    compiles.clear()
    tracemalloc.start()
    try:
        (size, arrays), (later_size, later_arrays) = inits(2000, 300), inits(3000, 1200)
    finally:
        tracemalloc.stop()
    assert not compiles
    assert later_size - size < 100_000
    assert later_arrays <= arrays


JUNK = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(max_size=5)
    | st.sampled_from([10**30, 10**400, "Dense", "relu", "*", "zeros", "list", "dict"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(["type", "items", "name", "layer", "value"]), inner, max_size=3
        )
    ),
    max_leaves=6,
)


def slots(data):
    for key in data if isinstance(data, dict) else range(len(data)):
        yield data, key
        if isinstance(data[key], dict | list):
            yield from slots(data[key])


@settings(max_examples=1000)
@given(st.sampled_from(SPECS), st.integers(0, 999), JUNK)
def test_a_damaged_config_gives_a_spec_or_a_clean_error(spec, position, junk):
    config = json.loads(json.dumps(jx.to_config(spec)))
    places = list(slots(config))
    owner, key = places[position % len(places)]
    owner[key] = junk
    with contextlib.suppress(TypeError, ValueError):
        rebuilt = jx.from_config(config)
        jx.describe(rebuilt)
        assert jx.from_config(jx.to_config(rebuilt)) == rebuilt


@settings(max_examples=300)
@given(
    st.text("*?[]!-/\\^a.(ekrnl\0", max_size=12)
    | JUNK.filter(lambda j: not isinstance(j, list | dict))
)
def test_any_selector_matches_or_gives_a_clean_error(selector):
    with contextlib.suppress(TypeError, ValueError):
        spec = jx.WithInit(NET, {selector: jx.initializers.ones})
        assert any(param.init == jx.initializers.ones for param in jx.describe(spec).values())


def doubled(times):
    config = {"type": "Dense", "in_features": 1, "out_features": 1}
    for _ in range(times):
        config = {"type": "Bidirectional", "layer": config}
    return config


def shared(times):
    """As a YAML file's anchors give."""
    config = {"type": "Flatten"}
    for _ in range(times):
        config = {"type": "Sequential", "layers": [config] * 9}
    return config


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (doubled(60), "more than 100,000 layers"),
        (shared(30), "more than 1,000,000 values"),
        (doubled(300), "more than 100 specs deep"),
        ({"type": "Dense", "in_features": 10**10, "out_features": 10**10}, r"more than 2\^56"),
        ({"type": "Repeat", "layer": doubled(0), "n": 10**30}, r"more than 2\^56"),
    ],
    ids=["doubled", "shared", "deep", "wide", "repeated"],
)
def test_a_config_past_the_limits_is_refused(config, message):
    with pytest.raises(ValueError, match=message):
        jx.from_config(config)


def test_a_glob_with_many_stars_does_not_backtrack():
    with pytest.raises(ValueError, match="matches no parameter"):
        jx.WithInit(
            jx.Sequential(jx.Dense(1, 1, name="a" * 200)), {"*a" * 60 + "x": jx.presets.he()}
        )
