import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxnet_init as jx
from jaxnet_init.initializers import (
    binomial,
    constant,
    dl4j,
    he_normal,
    log_normal,
    normal,
    singa,
    truncated_normal,
    uniform,
    variance_scaling,
)

N = stats.norm
FAN_IN, FAN_OUT = 9 * 50, 9 * 200


def U(limit):
    return stats.uniform(-limit, 2 * limit)


def TN(stddev):
    return stats.truncnorm(-2, 2, scale=stddev)


LAWS = [
    (normal(2.0, mean=-1.0), N(-1, 2)),
    (uniform(5.0, minval=2.0), stats.uniform(2, 3)),
    (truncated_normal(2.0, mean=3.0), stats.truncnorm(-2, 2, 3, 2)),
    (truncated_normal(1.0, lower=1.0, upper=3.0), stats.truncnorm(1, 3)),
    (log_normal(0.5, mean=1.0), stats.lognorm(0.5, scale=math.e)),
    (dl4j("normal"), N(0, FAN_IN**-0.5)),
    (dl4j("Lecun_Normal"), N(0, FAN_IN**-0.5)),
    (dl4j("XAVIER_FAN_IN"), N(0, FAN_IN**-0.5)),
    (dl4j("XAVIER"), N(0, (2 / (FAN_IN + FAN_OUT)) ** 0.5)),
    (dl4j("XAVIER_UNIFORM"), U((6 / (FAN_IN + FAN_OUT)) ** 0.5)),
    (dl4j("SIGMOID_UNIFORM"), U(4 * (6 / (FAN_IN + FAN_OUT)) ** 0.5)),
    (dl4j("XAVIER_LEGACY"), N(0, (50 + 200) ** -0.5)),
    (dl4j("UNIFORM"), U(FAN_IN**-0.5)),
    (dl4j("RELU"), N(0, (2 / FAN_IN) ** 0.5)),
    (dl4j("RELU_UNIFORM"), U((6 / FAN_IN) ** 0.5)),
    (dl4j("LECUN_UNIFORM"), U(3 / FAN_IN**0.5)),
    *[
        law
        for mode, fan in {"IN": FAN_IN, "OUT": FAN_OUT, "AVG": (FAN_IN + FAN_OUT) / 2}.items()
        for law in [
            (dl4j(f"VAR_SCALING_NORMAL_FAN_{mode}"), TN(fan**-0.5)),
            (dl4j(f"VAR_SCALING_UNIFORM_FAN_{mode}"), U(3 / fan**0.5)),
        ]
    ],
    (singa("gaussian", 3.0), N(0, 3)),
    (singa("uniform", 3.0), U(3)),
    (singa("gaussian_sqrt_fan_in", 2.0), N(0, 2 / FAN_IN**0.5)),
    (singa("uniform_sqrt_fan_in"), U((3 / FAN_IN) ** 0.5)),
    (singa("uniform_sqrt_fan_in_out", 2.0), U(2 / (FAN_IN + FAN_OUT) ** 0.5)),
]


@pytest.mark.parametrize(("init", "law"), LAWS, ids=[repr(init) for init, _ in LAWS])
def test_draws_follow_their_law(key, init, law):
    values = np.asarray(init(key, (3, 3, 50, 200)), np.float64).ravel()
    assert stats.kstest(values, law.cdf).pvalue > 0.001
    assert values.std() == pytest.approx(law.std(), rel=0.015)


def test_schemes_that_draw_nothing(key):
    assert dl4j("zero")(key, (2,)).tolist() == [0, 0]
    assert dl4j("ones")(key, (2,)).tolist() == [1, 1]
    assert dl4j("identity")(key, (2, 2)).tolist() == [[1, 0], [0, 1]]
    assert singa("constant", 0.5)(key, (2,)).tolist() == [0.5, 0.5]


@pytest.mark.parametrize("bounds", [(-2, 2), (-0.01, 0.01), (0, np.inf), (-1, 3)])
def test_exact_std(key, bounds):
    plain, exact = (
        truncated_normal(0.3, None, *bounds, exact_std=flag)(key, (50,)) for flag in (False, True)
    )
    np.testing.assert_allclose(exact * float(stats.truncnorm(*bounds).std()), plain, rtol=1e-5)


@pytest.mark.parametrize(
    ("n", "p"), [(1, 0.3), (10, 0.5), (1000, 0.002), (10**6, 0.9), (0, 0.5), (5, 0), (5, 1)]
)
def test_binomial_is_the_quantile_of_jaxs_uniform(key, n, p):
    drawn = np.asarray(binomial(n, p)(key, (20000,)))
    expected = stats.binom.ppf(np.asarray(jax.random.uniform(key, (20000,)), float), n, p)
    assert np.abs(drawn - expected).max() <= 1
    assert np.mean(drawn == expected) > (0.95 if n > 1000 else 0.999)


@pytest.mark.parametrize(
    ("param", "std"),
    [
        (jx.Param((3, 3, 1, 256), he_normal(), groups=256), 0.471),
        (jx.Param((3, 3, 1, 256), variance_scaling(2, "fan_out", "normal"), groups=256), 0.471),
        (jx.Param((256, 8, 32), in_axes=0, out_axes=(1, 2)), 0.0625),
        (jx.Param((16, 64, 64), stacked=1), 0.125),
        (jx.Param((64, 400), variance_scaling(1, "fan_out", "normal"), blocks=4), 0.1),
        (jx.Param((5000,), fan_in=25), 0.2),
        (jx.Param((5000, 16), role="embedding"), 0.25),
        (jx.Param((100, 400), he_normal(in_axis=1, out_axis=0), fan_in=7), (2 / 400) ** 0.5),
        (jx.Param((100, 400), he_normal(in_axis=-2), fan_in=7), (2 / 100) ** 0.5),
    ],
    ids=repr,
)
def test_fans_come_from_the_param_unless_axes_are_given(key, param, std):
    assert float(jx.init(param, key).std()) == pytest.approx(std, rel=0.03)


def test_scales_can_be_differentiated(key):
    for make in (normal, lambda s: truncated_normal(s, lower=-1.0), lambda s: singa("uniform", s)):

        def total(scale, make=make):
            return jx.init(jx.Param((4, 3), make(scale)), key).sum()

        assert jax.grad(total)(2.0) == pytest.approx(float(total(1.0)), rel=1e-4)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: normal(-1), ValueError, "normal: stddev is -1.0; pass a finite number of 0"),
        (lambda: normal(math.nan), ValueError, "stddev is nan"),
        (lambda: normal("0.1"), TypeError, "stddev is '0.1'; pass one real number"),
        (lambda: normal(dtype="float33"), TypeError, "dtype is 'float33'"),
        (lambda: uniform(1, minval=2), ValueError, "minval is 2.0"),
        (lambda: constant("a"), TypeError, "value is 'a'"),
        (lambda: constant(["a"]), TypeError, r"value is \['a'\]"),
        (lambda: truncated_normal(lower=2, upper=-2), ValueError, "lower below upper"),
        (lambda: binomial(10**7, 0.5), ValueError, "at most 1000000"),
        (lambda: binomial(3, 1.5), ValueError, "p is 1.5"),
        (lambda: variance_scaling(1, "fanin", "normal"), ValueError, "did you mean 'fan_in'"),
        (lambda: dl4j("xaver"), ValueError, "did you mean 'XAVIER'"),
        (lambda: dl4j("distribution"), ValueError, "takes data.*log_normal"),
        (lambda: dl4j("SUPPLIED"), ValueError, r"supplied\(array\)"),
        (lambda: singa("gauss"), ValueError, "did you mean 'gaussian'"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    ("param", "message"),
    [
        (jx.Param((3,), he_normal()), r"shape \(3,\) does not give a fan_in.*fan_in="),
        (jx.Param((3, 3), he_normal(in_axis=2)), r"in_axis is \(2,\)"),
        (jx.Param((3,), normal(), dtype=int), "dtype is int32"),
        (jx.Param((3,), constant([1, 2])), r"an argument has shape \(2,\)"),
        (
            jx.Param((3,), constant(1e6), dtype=jnp.float16),
            "values as large as .* overflow float16",
        ),
        (jx.Param((3,), truncated_normal(lower=6, upper=8)), r"the interval \(6.0, 8.0\)"),
    ],
)
def test_what_cannot_be_drawn_is_refused_by_path(key, param, message):
    with pytest.raises(ValueError, match=f"^a/0: {message}"):
        jx.init({"a": [param]}, key)
