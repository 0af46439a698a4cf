import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import AxisType, NamedSharding
from jax.test_util import check_grads
from scipy import integrate

import jaxnet_init as jx
from jaxnet_init.noise.selu import saturation
from tests.support import cpu_mesh, cpu_only, normals, peer

ALPHA_PRIME = -1.7580993408473766
traced = jax.jit(jx.alpha_dropout, static_argnames=("train", "broadcast_dims", "fixed_point"))
either_way = pytest.mark.parametrize("dropout", [jx.alpha_dropout, traced], ids=["eager", "jit"])


def mask_of(key, rate, shape):
    return np.asarray(jax.random.bernoulli(key, 1 - np.float32(rate), shape))


def by_formula(key, x, rate, shape=None):
    keep = 1 - rate
    a = (keep + ALPHA_PRIME**2 * keep * rate) ** -0.5
    kept = np.where(mask_of(key, rate, shape or x.shape), np.asarray(x, np.float64), ALPHA_PRIME)
    return a * kept - a * rate * ALPHA_PRIME


@pytest.mark.parametrize(
    ("rate", "a", "b", "dropped"),
    [
        (0.05, 0.9548444760, 0.0839355722, -1.5947758717),
        (0.1, 0.9212845161, 0.1619709701, -1.4577387305),
        (0.2, 0.8789035834, 0.3090399621, -1.2361598486),
        (0.5, 0.8864048947, 0.7791939305, -0.7791939305),
    ],
)
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-6), (np.float64, 1e-9)])
def test_reference_values(key, x64, rate, a, b, dropped, dtype, tolerance):
    x = normals(500).astype(dtype)
    expected = np.where(mask_of(key, rate, x.shape), a * x + b, dropped).astype(dtype)
    np.testing.assert_allclose(
        jx.alpha_dropout(key, x, rate), expected, atol=tolerance, strict=True
    )


@given(
    st.integers(0, 2**31 - 1),
    st.floats(1e-4, 0.999),
    st.sampled_from([(), (0, 2), (7,), (9001,), (1000, 3), (1, 5000), (3, 40, 64)]),
)
def test_the_mask_is_bernoullis(seed, rate, shape):
    key = jax.random.key(seed)
    kept = jx.alpha_dropout(key, np.ones(shape, np.float32), rate) > 0
    np.testing.assert_array_equal(kept, mask_of(key, rate, shape), strict=True)


@pytest.mark.parametrize(("impl", "partitionable"), [("rbg", True), ("threefry2x32", False)])
def test_other_generators(impl, partitionable):
    key, x = jax.random.key(0, impl=impl), normals(8, 9)
    with jax.threefry_partitionable(partitionable):
        np.testing.assert_allclose(
            jx.alpha_dropout(key, x, 0.3), by_formula(key, x, 0.3), atol=1e-6
        )


def test_a_legacy_key(key):
    x = normals(50)
    legacy = jx.alpha_dropout(jax.random.PRNGKey(7), x, 0.3)
    np.testing.assert_array_equal(legacy, jx.alpha_dropout(key, x, 0.3))


def test_it_is_pytorchs(key):
    torch = peer("torch")
    torch.manual_seed(0)
    theirs = torch.nn.functional.alpha_dropout(torch.full((999,), 0.7), 0.3, training=True)
    ours = jx.alpha_dropout(key, np.full(999, 0.7), 0.3)
    np.testing.assert_allclose(np.unique(ours), np.unique(theirs.numpy()), atol=1e-6)


@pytest.mark.parametrize("fixed_point", [(0.0, 1.0), (-0.1, 2.0), (0.3, 0.5)])
@pytest.mark.parametrize("rate", [0.05, 0.5, 0.9])
def test_the_fixed_point_is_kept(key, rate, fixed_point):
    mean, variance = fixed_point
    x = mean + variance**0.5 * normals(1000, 1000)
    y = np.asarray(jx.alpha_dropout(key, x, rate, fixed_point=fixed_point), np.float64)
    assert y.mean() == pytest.approx(mean, abs=0.006)
    assert y.var() == pytest.approx(variance, rel=0.015)


def test_the_selu_of_a_fixed_point():
    assert saturation(0.0, 1.0) == pytest.approx(ALPHA_PRIME, rel=1e-14)
    assert saturation(-0.1, 2.0) == pytest.approx(-1.97690220 * 1.07385124, rel=1e-7)


@given(st.floats(-2.99, 2.99), st.floats(1e-3, 100))
def test_the_selu_keeps_its_fixed_point(offset, variance):
    mean = offset * variance**0.5
    limit = saturation(mean, variance)

    def expect(function, low, high):
        def weighted(t):
            return function(mean + variance**0.5 * t) * np.exp(-t * t / 2) / (2 * np.pi) ** 0.5

        return integrate.quad(weighted, low, high)[0]

    left, right = (-12, -offset), (-offset, 12)
    slope = (mean + limit * expect(np.expm1, *left)) / expect(lambda z: z, *right)
    second = expect(lambda z: (slope * z) ** 2, *right) + expect(
        lambda z: (limit * np.expm1(z)) ** 2, *left
    )
    assert limit < 0 < slope
    assert second - mean**2 == pytest.approx(variance, rel=1e-4)


@either_way
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_rate_zero_and_inference_change_no_bit(key, dropout, dtype):
    x = np.array([-0.0, 1e-39, 0.1, np.inf, np.nan], dtype)
    for y in (dropout(key, x, 0), dropout(key, x, 0.0), dropout(None, x, 0.5, train=False)):
        assert np.asarray(y)[:4].tobytes() == x[:4].tobytes()
        assert np.isnan(y[4])


@either_way
def test_rate_one_gives_the_mean_and_no_gradient(key, dropout):
    x = np.float32([1, np.inf, np.nan])
    assert dropout(key, x, 1.0).tolist() == [0, 0, 0]
    assert dropout(key, x, 1, fixed_point=(-0.125, 2.0)).tolist() == [-0.125] * 3
    x_grad, rate_grad = jax.grad(lambda *args: dropout(key, *args).sum(), (0, 1))(x, 1.0)
    assert x_grad.tolist() == [0, 0, 0]
    assert rate_grad == 0


@pytest.mark.parametrize("rate", [1.5, -1, -1e-12, 1.0000002, np.nan, np.inf])
def test_a_rate_outside_the_unit_interval(key, rate):
    x = normals(20)
    for form in (rate, np.float32(rate), jnp.float32(rate)):
        with pytest.raises(ValueError, match=r"rate is .*\[0, 1\]"):
            jx.alpha_dropout(key, x, form, train=False)
    with pytest.raises(ValueError, match=r"keep_prob is .*\[0, 1\]"):
        jx.alpha_dropout_affine(key, x, rate, 1, 0, 0)
    assert np.isnan(traced(key, x, rate)).all()
    assert np.isnan(jax.jit(jx.alpha_dropout_affine)(key, x, rate, 1, 0, 0)).all()


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision(key, dtype):
    x = np.ones(10**6, dtype)
    y = jx.alpha_dropout(key, x, np.float64(0.001))
    expected = jx.alpha_dropout(key, x.astype(np.float32), 0.001).astype(dtype)
    np.testing.assert_array_equal(y, expected, strict=True)
    assert np.mean(np.asarray(y < 0)) == pytest.approx(0.001, rel=0.1)


def test_a_dropped_inf_or_nan_does_not_leak(key):
    x = np.where(mask_of(key, 0.5, (100,)), 1, np.tile([np.inf, np.nan], 50)).astype(np.float32)
    total = jax.value_and_grad(lambda *args: jx.alpha_dropout(key, *args).sum(), (0, 1))(x, 0.5)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(total))


@pytest.mark.parametrize(
    ("dims", "shape"), [((1,), (4, 1, 6)), ([0, -1], (1, 5, 1)), (2, (4, 5, 1))]
)
def test_broadcast_dims(key, dims, shape):
    x = normals(4, 5, 6)
    y = jx.alpha_dropout(key, x, 0.4, broadcast_dims=dims)
    np.testing.assert_allclose(y, by_formula(key, x, 0.4, shape), atol=1e-6)


def test_the_affine_form(key):
    x = normals(30, 4)
    expected = 2 * np.where(jax.random.bernoulli(key, 0.7, x.shape), x, -3) + 0.5
    np.testing.assert_allclose(
        jx.alpha_dropout_affine(key, x, 0.7, 2, -3, 0.5), expected, atol=1e-6
    )
    check_grads(
        lambda x, *numbers: jx.alpha_dropout_affine(key, x, 0.7, *numbers),
        (x, 2.0, -3.0, 0.5),
        order=2,
        eps=0.1,
    )


@pytest.mark.parametrize("shape", [(6, 5), (999, 3)])
def test_transformations(key, shape):
    x, keys, rates = normals(*shape), jax.random.split(key, 3), np.float32([0.1, 0.3, 0.5])
    expected = [by_formula(key, x, float(rate)) for key, rate in zip(keys, rates, strict=True)]
    mapped = jax.vmap(jx.alpha_dropout, (0, None, 0))(keys, x, rates)
    _, scanned = jax.lax.scan(
        lambda _, each: (None, jx.alpha_dropout(each[0], x, each[1])), None, (keys, rates)
    )
    np.testing.assert_allclose([mapped, scanned], [expected] * 2, atol=1e-5)

    def drop(x):
        return jx.alpha_dropout(key, x, 0.2)

    slopes = [
        jax.jvp(drop, (x,), (np.ones_like(x),))[1],
        jax.grad(lambda x: drop(x).sum())(x),
        jax.jit(jax.grad(lambda x: jax.checkpoint(drop)(x).sum()))(x),
    ]
    np.testing.assert_allclose(slopes, [mask_of(key, 0.2, shape) * 0.8789035834] * 3, atol=1e-6)


def test_one_compile_serves_all_rates(key, compiles):
    x = jnp.asarray(normals(11, 13))
    compiles.clear()
    for rate in (0.1, 0.25, np.float32(0.3), np.float64(0.4), 1):
        jx.alpha_dropout(key, x, rate)
    assert len(compiles) == 1


@cpu_only
def test_a_training_step_hashes_once(key):
    step = jax.jit(jax.grad(lambda w, key, x: (jx.alpha_dropout(key, x @ w, 0.1) @ w).var()))
    program = step.lower(normals(64, 64), key, normals(50, 64)).compile().as_text()
    assert 20 <= len(re.findall(r" xor\(", program)) < 2 * 20


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize(
    "function",
    [
        jx.alpha_dropout,
        lambda key, x, rate: jx.alpha_dropout_affine(key, x, rate, 2.0, -1.0, 0.5),
        jax.grad(lambda *args: jx.alpha_dropout(*args).sum(), 1),
    ],
)
def test_it_lowers_to_plain_xla(key, platform, dtype, function):
    x = jax.ShapeDtypeStruct((1000, 7), dtype)
    exported = jax.export.export(jax.jit(function), platforms=[platform])(key, x, 0.1)
    assert exported.platforms == (platform,)
    assert [(aval.shape, aval.dtype) for aval in exported.out_avals] == [(x.shape, dtype)]
    assert set(re.findall(r"custom_call @(\w+)", exported.mlir_module())) <= {"Sharding"}


@pytest.mark.parametrize("shape", ["9, 4", "batch, 4"])
def test_an_export_for_every_platform_runs(key, shape):
    x = normals(9, 4)
    abstract = jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), x.dtype)
    exported = jax.export.export(traced, platforms=["cpu", "cuda", "tpu"])(key, abstract, 0.3)
    np.testing.assert_allclose(exported.call(key, x, 0.3), by_formula(key, x, 0.3), atol=1e-6)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("shape", [(64, 128), (4096, 2)])
@pytest.mark.parametrize("ambient", [False, True])
def test_the_mask_is_sharded_like_the_input(key, axis_type, shape, ambient):
    mesh, values = cpu_mesh(axis_type), normals(*shape)
    x = jax.device_put(values, NamedSharding(mesh, jax.P("a", "b")))
    expected, shared = by_formula(key, values, 0.2), by_formula(key, values, 0.2, (1, shape[1]))
    slope = jax.jit(lambda key, x: jax.jvp(lambda x: jx.alpha_dropout(key, x, 0.2), (x,), (x,)))
    with jax.set_mesh(mesh if ambient else None):
        y = jx.alpha_dropout(key, x, 0.2)
        np.testing.assert_allclose(
            jx.alpha_dropout(key, x, 0.2, broadcast_dims=[0]), shared, atol=1e-6
        )
        programs = [traced.lower(key, x, 0.2), slope.lower(key, x)]
    assert y.sharding.is_equivalent_to(x.sharding, 2)
    np.testing.assert_allclose(y, expected, atol=1e-6)
    for program in programs:
        sizes = re.findall(r"u32\[([\d,]+)\]", program.compile().as_text())
        assert max(np.prod(eval(size)) for size in sizes) == x.size // 4


def test_inside_shard_map(key):
    x = normals(2000, 3)
    each = jax.shard_map(
        lambda x: jx.alpha_dropout(key, x, 0.2),
        mesh=cpu_mesh(AxisType.Auto),
        in_specs=jax.P("a"),
        out_specs=jax.P("a"),
    )
    expected = np.concatenate([by_formula(key, half, 0.2) for half in np.split(x, 2)])
    np.testing.assert_allclose(jax.jit(lambda x: jax.vjp(each, x)[0])(x), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": np.arange(3)}, TypeError, "x has dtype int32; pass floats"),
        ({"x": np.ones(3, bool), "train": False}, TypeError, "x has dtype bool"),
        ({"rate": np.ones(3)}, TypeError, r"rate is float64\[3\]; pass one real number"),
        ({"rate": True}, TypeError, "rate is True"),
        ({"train": "no"}, TypeError, "train is 'no'"),
        ({"broadcast_dims": (1,)}, ValueError, r"broadcast_dims is \(1,\), but shape \(3,\)"),
        ({"fixed_point": 1.0}, TypeError, r"pass \(mean, variance\)"),
        ({"fixed_point": (0, 0)}, ValueError, "variance is 0.0"),
        ({"fixed_point": (5, 1)}, ValueError, r"the fixed point \(5.0, 1.0\).*keep the mean"),
    ],
)
def test_bad_input(key, changes, error, message):
    with pytest.raises(error, match=message):
        jx.alpha_dropout(**{"key": key, "x": np.ones(3), "rate": 0.1, **changes})


def test_debug_nans_finds_none_of_its_own(key):
    x = normals(9)
    with jax.debug_nans(True), jax.disable_jit():
        np.testing.assert_allclose(
            jx.alpha_dropout(key, x, 0.3), by_formula(key, x, 0.3), atol=1e-6
        )


def test_a_traced_train_flag_names_the_repair(key):
    with pytest.raises(TypeError, match=r"train is traced.*static_argnames"):
        jax.jit(jx.alpha_dropout)(key, np.ones(3), 0.1, train=True)
