"""Every planted fault is found at its layer, no healthy network is flagged, and remedies work."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnet_init as jx
from tests.reports.zoo import DIGITS, FAULTY, HEALTHY, Plan

pytestmark = pytest.mark.usefixtures("users_settings", "quick_compiles")

SEEDS = range(3)


def findings(net, x, seed, adjust=lambda net, params, x: params):
    key = jax.random.key(seed)
    params = adjust(net, jx.init(net, key), x)
    return jx.diagnose(net, params, x, state=jx.init_state(net), key=key, train=True).findings


def with_default_initializers(layer):
    def is_init(node):
        return isinstance(node, jx.Initializer)

    return jax.tree.map(lambda node: None if is_init(node) else node, layer, is_leaf=is_init)


def remedied(plan, message):
    """What a user who follows the message has: a plan and a change of parameters, for each way."""
    change = dataclasses.replace
    if "Replace sigmoid by tanh" in message:
        plan = change(plan, activation="tanh")
    if preset := re.search(r"Use jx\.WithInit\(net, (jx\.presets\..*?\))\)", message):
        yield (change(plan, rules=eval(preset[1])),)
    if "jx.lsuv(net, params, x)" in message:
        yield plan, jx.lsuv
    if re.search(r"Give odd\S* its default initializers|draw or load them again", message):
        yield (change(plan, odd=with_default_initializers(plan.odd)),)
    if "Replace or remove odd" in message:
        yield (change(plan, odd=None),)
    if above := re.search(r"Keep the input of (log|sqrt) above 0", message):
        safe = getattr(jnp, above[1])
        yield (change(plan, odd=plan.odd.replace(function=lambda x: x + 0.1 * safe(abs(x) + 1))),)
    if "Lower the noise of odd" in message:
        yield (change(plan, odd=plan.odd.replace(rate=0.1)),)
    if "Wrap the blocks in jx.Residual" in message:
        yield (change(plan, is_residual=True),)
    if "Standardise the input" in message:
        yield (change(plan, x=plan.x / plan.x.std()),)
    if "fill in or drop its NaNs" in message:
        yield (change(plan, x=np.nan_to_num(plan.x)),)


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_network_is_not_flagged(name):
    assert [findings(*HEALTHY[name], seed) for seed in SEEDS] == [[]] * len(SEEDS)


@pytest.mark.slow
@pytest.mark.parametrize("name", FAULTY)
def test_a_fault_is_found_and_its_remedy_clears_it(name):
    plan, kind, path = FAULTY[name]
    for seed in SEEDS:
        (found,) = findings(plan.net(), plan.x, seed)
        assert (found.kind, found.path[: len(path)]) == (kind, path), found.message
    assert ("drift" in found.message) == (path == "stack"), found.message
    ways = list(remedied(plan, found.message))
    assert ways, found.message
    for better, *adjust in ways:
        assert findings(better.net(), better.x, seed, *adjust) == [], found.message


def test_one_slice_of_a_stack(key):
    net = Plan(depth=9).net()
    params = jx.init(net, key)
    layer = params["stack"]["dense_0"]
    layer["kernel"] = layer["kernel"].at[5].multiply(1e-5)
    (found,) = jx.diagnose(net, params, DIGITS).findings
    assert (found.kind, found.path, found.slice) == ("vanishing", "stack/dense_0", (5,))


def test_growth_is_named_before_the_overflow_that_it_causes():
    net = Plan(depth=60, rules={"*/kernel": jx.initializers.normal(1)}).net()
    assert [found.kind for found in findings(net, DIGITS, 0)] == ["exploding", "non_finite"]


def test_a_loss_at_fault(key):
    net = Plan().net()
    report = jx.diagnose(net, jx.init(net, key), DIGITS, loss=lambda y: jnp.sqrt(y).mean())
    (found,) = report.findings
    assert (found.kind, found.path, "sqrt of -" in found.message) == ("non_finite", "head", True)
    assert "test_findings.py" in found.source
