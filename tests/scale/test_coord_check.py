"""`coord_check` passes right models, and names the layer of each planted mistake."""

import jax
import numpy as np
import optax
import pytest

import jaxnet_init as jx
from examples.gpt import gpt
from examples.training import cross_entropy
from tests.scale.test_mup import Transformer, linen
from tests.support import normals

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("users_settings")]
X, WIDTHS = normals(16, 8), [64, 256, 1024]
IDS = np.random.default_rng(0).integers(20, size=(4, 9))


def mlp(n, **hidden):
    relu = jx.Activation("relu")
    layers = (
        jx.Dense(8, n, name="in"),
        relu,
        jx.Dense(n, n, name="a"),
        relu,
        jx.Dense(n, n, name="b", **hidden),
    )
    return jx.Sequential(*layers, relu, jx.Dense(n, 3, name="head"))


def right(n, optimizer="adam"):
    return jx.MuP(mlp(n), mlp(64), optimizer=optimizer)


def check(make, tx=optax.adam(1e-3)):  # noqa: B008
    return jx.coord_check(make, WIDTHS, tx, X, loss=lambda y: cross_entropy(y, np.arange(16) % 3))


def check_language_model(make, sizes):
    return jx.coord_check(
        make, sizes, optax.adam(2e-3), IDS[:, :-1], loss=lambda y: cross_entropy(y, IDS[:, 1:])
    )


@pytest.mark.parametrize("optimizer", ["adam", "sgd", "muon"])
def test_a_right_mlp_passes(optimizer):
    muon = optax.contrib.muon(1e-3, muon_weight_dimension_numbers=jx.muon_axes(mlp(64)))
    result = check(
        lambda n: right(n, optimizer),
        {"adam": optax.adam(1e-3), "sgd": optax.sgd(0.01), "muon": muon}[optimizer],
    )
    assert result.ok, result
    assert max(map(abs, result.slopes.values())) < 0.3
    assert str(result).endswith("Every layer's changes keep their size.")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "sizes"),
    [
        (lambda n: jx.MuP(gpt(20, 8, n, 4, 2, 0.0), gpt(20, 8, 32, 4, 2, 0.0)), [32, 128, 512]),
        (lambda n: jx.MuP(gpt(20, 8, 32, 4, n, 0.0), gpt(20, 8, 32, 4, 2, 0.0)), [2, 8, 32]),
        (
            lambda n: jx.MuP(
                linen(Transformer(n, 1, n // 16, "fused")), linen(Transformer(32, 1, 2, "fused"))
            ),
            [32, 128, 512],
        ),
    ],
    ids=["larger heads, tied", "deeper", "more heads, in Linen"],
)
def test_a_right_transformer_passes(make, sizes):
    result = check_language_model(make, sizes)
    assert result.ok, result


MISTAKES = {
    "no muP": (mlp, "a", "rate has to fall"),
    "a hidden rate that stays": (
        lambda n: jx.Scaled(right(n), lr=n / 64, where="b/kernel"),
        "b",
        "rate has to fall",
    ),
    "a head's rate that stays": (
        lambda n: jx.Scaled(right(n), lr=n / 64, where="head/kernel"),
        "head",
        "rate has to fall",
    ),
    "an input's rate that falls": (
        lambda n: jx.Scaled(right(n), lr=64 / n, where="in/*"),
        "in",
        "stops learning",
    ),
    "a hidden rate that falls twice": (
        lambda n: jx.Scaled(right(n), lr=64 / n, where="b/*"),
        "b",
        "stops learning",
    ),
    "a spread that stays": (
        lambda n: jx.Scaled(
            mlp(n, kernel_init=jx.initializers.normal(0.1)),
            lr=64 / n,
            where=("a/kernel", "b/kernel", "head/kernel"),
        ),
        "b",
        "first spread",
    ),
    "the rates of another optimizer": (lambda n: right(n, "sgd"), "in", "rate has to fall"),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_placed(name):
    make, layer, repair = MISTAKES[name]
    result = check(make)
    assert (result.ok, result.first) == (False, layer), result
    assert repair in " ".join(str(result).split())


@pytest.mark.slow
def test_a_transformer_without_mup_fails_in_width_and_in_depth():
    wider = check_language_model(lambda n: gpt(20, 8, n, 4, 2, 0.0), [32, 128, 512])
    assert wider.first.startswith("blocks/attention")
    deeper = check_language_model(lambda n: gpt(20, 8, 32, 4, n, 0.0), [2, 8, 32])
    assert not deeper.ok, deeper


def test_the_slope_of_one_step_is_known_and_is_plotted():
    def make(n):
        return jx.Sequential(
            jx.Frozen(jx.Dense(8, n, kernel_init=jx.initializers.ones)), jx.Dense(n, 1, name="<b>")
        )

    result = jx.coord_check(
        make, [4, 16], optax.sgd(0.1), X, loss=lambda y: y.mean(), steps=1, key=jax.random.key(1)
    )
    sums = X.sum(1)
    changes = [np.sqrt(np.mean((n * sums * sums.mean() + 1) ** 2)) for n in (4, 16)]
    assert result.slopes["<b>"] == pytest.approx(
        np.log(changes[1] / changes[0]) / np.log(4), abs=1e-3
    )
    assert "<b>:" not in result._repr_html_().replace("<b>Fault:", "")
    assert len(result.plot().axes[0].lines) == 2


@pytest.mark.parametrize(
    ("sizes", "rate", "message"), [([64], 1e-3, "at least two"), ([8, 16], 0.0, "no layer changed")]
)
def test_bad_input(sizes, rate, message):
    with pytest.raises(ValueError, match=f"^coord_check: .*{message}"):
        jx.coord_check(mlp, sizes, optax.sgd(rate), X, loss=lambda y: y.sum())
