"""Layers may hand each other any pytree of arrays."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnet_init as jx
from tests.support import assert_close, normals, run, scrambled

Pair = collections.namedtuple("Pair", "first second")
FORMS = [lambda *both: both, lambda *both: list(both), Pair, lambda a, b: {"a": a, "b": {"c": b}}]
A, B = normals(3, 5, 4), normals(3, 5, 4, seed=1)
MASK = np.array([[1, 1, 1, 1, 1], [1, 1, 0, 0, 0], [0, 1, 1, 1, 0]], bool)


class Each(jx.Layer):
    """One layer on each array, so what holds for an array is the reference."""

    layer: jx.Layer = jx.leaf()

    def parts(self):
        return {"layer": self.layer}

    def forward(self, params, x, ctx):
        return jax.tree.map(lambda array: ctx.call("layer", params, array), x)


DENSE, RNN = Each(jx.Dense(4, 4)), Each(jx.RNN(4, 4))
SPECS = [
    jx.Sequential(DENSE, DENSE),
    jx.Residual(DENSE),
    jx.Residual(DENSE, DENSE),
    *(jx.Parallel(DENSE, RNN, merge=merge) for merge in ("concat", "add", "mean", "mul")),
    jx.Repeat(jx.Residual(DENSE), 2, remat=True),
    jx.Bidirectional(RNN),
    jx.Bidirectional(jx.LastTimeStep(RNN)),
    jx.TimeDistributed(DENSE),
    jx.LastTimeStep(RNN),
    jx.MaskZero(RNN),
    jx.Frozen(DENSE),
    jx.DropConnect(DENSE, 0.5),
    jx.WeightNoise(DENSE, 0.1),
    jx.Scaled(jx.Constrained(DENSE, jx.constraints.unit_norm()), lr=0.5),
    jx.WithInit(DENSE, jx.presets.torch()),
    jx.Tied(jx.Residual(DENSE, DENSE), "shortcut/layer/kernel", to="body/layer/kernel"),
]

pytestmark = pytest.mark.usefixtures("quick_compiles")


@pytest.mark.parametrize("mask", [None, MASK], ids=["whole", "masked"])
@pytest.mark.parametrize("spec", SPECS, ids=lambda spec: type(spec).__name__)
def test_each_array_gets_what_it_would_alone(key, spec, mask):
    params, forward = scrambled(jx.init(spec, key)), jax.jit(run)
    alone = [forward(spec, params, x, mask=mask) for x in (A, B)]
    for form in FORMS:
        output, expected = forward(spec, params, form(A, B), mask=mask), form(*alone)
        assert jax.tree.structure(output) == jax.tree.structure(expected)
        if mask is not None and alone[0].ndim == 3:
            output, expected = jax.tree.map(lambda array: array[mask], (output, expected))
        assert_close(output, expected)


def test_nan_in_the_padding_reaches_no_gradient(key):
    x = {"a": np.where(MASK[..., None], A, np.nan), "b": B}
    grads = jax.grad(lambda p: run(DENSE, p, x, mask=MASK)["a"][MASK].sum())(jx.init(DENSE, key))
    np.testing.assert_allclose(grads["layer"]["kernel"][:, 0], A[MASK].sum(0), atol=1e-5)


def test_a_step_is_padding_only_if_every_array_marks_it():
    a, b = jnp.array([[[1.0], [0.0], [0.0]]]), jnp.array([[[5.0], [6.0], [0.0]]])
    spec = jx.LastTimeStep(jx.MaskZero(jx.Sequential()))
    assert [last.item() for last in jx.apply(spec, {}, (a, b))] == [0, 6]


def test_reports_take_them(key):
    spec = jx.Sequential(jx.Residual(DENSE), jx.Activation(sum), jx.Dense(4, 2, name="head"))
    params = jx.init(spec, key)
    head = jx.diagnose(spec, params, (A, B)).to_dict()["layers"][-1]
    assert head["std"] == pytest.approx(float(jx.apply(spec, params, (A, B)).std()), rel=1e-3)
    assert "(3, 5, 2)" in str(jx.summary(spec, (A, B)))


@pytest.mark.parametrize(
    ("spec", "x", "message"),
    [
        (jx.Dense(4, 4), (A, B), "a tuple of arrays, where one array belongs"),
        (jx.LayerNorm(4), [A, B], "a list of arrays"),
        (jx.Residual(jx.Activation(sum)), (A, B), "cannot add these shapes"),
        (jx.Repeat(jx.Activation(list), 2), (A, B), "Repeat feeds the layer its own output"),
        (jx.TimeDistributed(DENSE), (A, B[:, :2]), r"input\[1\].*the same steps"),
    ],
)
def test_what_does_not_fit_is_refused(key, spec, x, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jx.apply(spec, jx.init(spec, key), x)
