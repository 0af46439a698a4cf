"""Updates over weights, scalars for a logger, and where a run diverges."""

import json
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from matplotlib import pyplot

import jaxnet_init as jx
from examples.divergence import history
from tests.support import normals

pytestmark = pytest.mark.usefixtures("users_settings")

X = normals(8, 16)
NET = jx.Sequential(jx.Repeat(jx.Dense(16, 16), 2, name="stack"), jx.Dense(16, 4, name="head"))


def test_each_slices_update_over_its_weights(key):
    params = jx.init(NET, key)
    step = jx.grad_with_stats(NET, params, X, loss=jnp.var)
    stats = jax.jit(type(step.stats).with_updates)(step.stats, step.grads)
    ratios = dict(zip(stats.param_labels, stats.params["update_ratio"].tolist(), strict=True))
    kernel, grad = params["stack"]["kernel"][1], step.grads["stack"]["kernel"][1]
    assert ratios["stack/kernel[1]"] == pytest.approx(
        float(abs(grad).mean() / abs(kernel).mean()), 1e-5
    )


@pytest.mark.parametrize("ratio", [0.5, 1e-6])
def test_a_rate_that_does_not_suit_a_layer_and_its_remedy(key, ratio):
    params = jx.init(NET, key)
    stats, updates = jx.layer_stats(NET, params, X), jax.tree.map(lambda p: 1e-3 * p, params)
    updates["head"]["kernel"] *= ratio / 1e-3
    (found,) = stats.with_updates(updates).report().findings
    assert (found.kind, found.path) == ("rate", "head")
    factor = float(found.message.rstrip(".").rpartition(" ")[2])
    updates["head"]["kernel"] *= 1 / factor if "Divide" in found.message else factor
    assert stats.with_updates(updates).report().findings == []


def test_any_models_statistics_flatten_for_a_logger():
    model = nnx.Sequential(nnx.Linear(16, 4, rngs=nnx.Rngs(0)), nnx.relu)
    step = jx.grad_with_stats(lambda model, x: model(x), model, X, loss=jnp.mean)
    flat = json.loads(json.dumps((stats := step.stats.with_updates(step.grads)).flat()))
    assert flat["loss"] == pytest.approx(float(model(X).mean()))
    assert flat["layers/layers/0/relu/std"] == pytest.approx(float(model(X).std()), 1e-5)
    assert jax.jit(type(stats).flat)(stats) == pytest.approx(flat)
    assert pickle.loads(pickle.dumps(stats)).flat() == flat


@pytest.mark.slow
def test_logits_that_grow_at_a_high_rate():
    calm, wild = history(3e-3), history(1e-1)
    assert calm.divergence is None
    assert calm.stats.loss[-1] < wild.stats.loss[-1] / 2
    found, logits = wild.divergence, wild.stats.attention["logit_max"]
    end, block = np.argwhere(logits > 100)[0]
    assert (found.measure, found.slice) == ("logit_max", (block,))
    assert "attention" in found.path
    assert 0 < found.step <= end
    assert logits[found.step - 1, block] < 3 * logits[0, block]
    assert [line.get_xdata()[0] for line in wild.plot().axes[0].lines] == [0, found.step]
    pyplot.close()


def test_the_first_layer_with_a_nan_and_its_step(key):
    params = jx.init(NET, key)
    broken = jax.tree.map(np.array, params)
    broken["stack"]["kernel"][1, 0, 0] = np.nan
    kept = [
        jx.layer_stats(NET, each, X[:size])
        for each, size in ((params, 8), (params, 5), (broken, 8))
    ]
    run = jx.History(kept, steps=[0, 10, 20])
    assert run.divergence[:4] == (20, "stack", (1,), "mean_abs")
    assert "test_history.py" in str(run)
    assert run.plot().legends[0].get_texts()[0].get_text() == "stack[1]"
    assert str(jx.History(kept[:2])) == "No divergence in 2 recorded steps."
    pyplot.close()


def test_bad_input(key):
    stats = jx.layer_stats(NET, params := jx.init(NET, key), X)
    other = jx.layer_stats(jx.Dense(16, 4), params["head"], X)
    for call, message in {
        lambda: jx.History([]): r"History: stats is \[\]; pass a list",
        lambda: jx.History(stats): "statistics of one call",
        lambda: jx.History([stats, other]): r"stats\[1\] has other layers",
        lambda: jx.History([stats], steps=[1, 2]): "pass 1 numbers",
        lambda: stats.with_updates(params["head"]): "updates lacks 'stack/kernel'",
        lambda: stats.labels("heads"): "table is 'heads'",
    }.items():
        with pytest.raises((TypeError, ValueError), match=message):
            call()
