"""A source that goes on where the spec ends is refused, unless `ignore` accepts that."""

import ast
import re

import chex
import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxnet_init as jx
from tests.support import normals, peer

nn = peer("torch").nn


def load(spec, source, layout="torch", **options):
    source = source.state_dict() if isinstance(source, nn.Module) else source
    return jx.init(jx.Pretrained(spec, source, layout=layout, **options), jax.random.key(0))


def linears(*names, shape=(3, 3)):
    return {f"{name}.weight": normals(*shape, seed=seed) for seed, name in enumerate(names)}


def dense(name=None):
    return jx.Dense(3, 3, use_bias=False, name=name)


@pytest.mark.parametrize(
    ("spec", "source", "named"),
    [
        (jx.LSTM(3, 4), nn.LSTM(3, 4, num_layers=2), "_l1"),
        (jx.GRU(3, 4), nn.GRU(3, 4, bidirectional=True), "_l0_reverse"),
        (jx.Repeat(jx.RNN(4, 4), 2), nn.RNN(4, 4, 3), "_l2"),
        (jx.Bidirectional(jx.GRU(3, 4)), nn.GRU(3, 4, 2, bidirectional=True), "_l1"),
        (jx.Sequential(dense("0"), dense("2")), linears("0", "2", "4"), "4.weight"),
        (jx.Sequential(dense("fc1"), dense("fc2")), linears("fc1", "fc2", "fc3"), "fc3.weight"),
        (jx.Sequential(dense("0"), dense("2")), linears("0", "1", "2"), "1.weight"),
        (jx.Repeat(jx.Repeat(dense(), 1), 2), linears("0.0", "0.1", "1.0", "1.1"), "0.1.weight"),
    ],
)
def test_more_layers_are_refused_and_the_repair_in_the_message_works(spec, source, named):
    with pytest.raises(ValueError, match=f"goes on where the spec ends.*{named}") as raised:
        load(spec, source)
    ignore = ast.literal_eval(re.search(r"ignore=(\[.*\])", str(raised.value))[1])
    assert jx.flatten(spec, load(spec, source, ignore=ignore)).size == jx.num_params(spec)


@given(taken=st.integers(1, 12), stored=st.integers(1, 12), prefix=st.sampled_from(["h", "b2.h"]))
def test_a_stack_loads_only_at_the_depth_of_its_source(taken, stored, prefix):
    source, spec = linears(*(f"{prefix}.{i}" for i in range(stored))), jx.Repeat(dense(), taken)
    options = {"rename": {"": prefix}}
    if taken != stored:
        with pytest.raises(ValueError, match="goes on" if taken < stored else "missing"):
            load(spec, source, **options)
    if taken <= stored:
        ignore = [f"{prefix}.{i}.*" for i in range(taken, stored)]
        kernels = load(spec, source, ignore=ignore, **options)["kernel"]
        np.testing.assert_array_equal(kernels.mT, list(source.values())[:taken])


def test_the_same_holds_for_flax_names():
    source = {f"Dense_{i}": {"kernel": normals(3, 3)} for i in range(3)}
    spec = jx.Sequential(dense("Dense_0"), dense("Dense_1"))
    with pytest.raises(ValueError, match=r"goes on .*Dense_2"):
        load(spec, source, "flax")
    assert set(load(spec, source, "flax", ignore="Dense_2/*")) == {"Dense_0", "Dense_1"}


@pytest.mark.parametrize(
    "extra",
    [
        linears("classifier"),
        linears("2", shape=(10, 3)),
        {"step": np.array(100), "0.num_batches_tracked": np.array(5)},
    ],
    ids=["a named head", "a numbered head", "counters"],
)
def test_a_head_or_a_counter_may_be_left_over(extra):
    spec, source = jx.Sequential(dense("0"), dense("1")), linears("0", "1")
    chex.assert_trees_all_equal(load(spec, source | extra), load(spec, source))


def test_one_layer_may_be_picked_and_another_skipped():
    source = linears("h.0", "h.1", "h.2")
    picked = load(dense(), source, rename={"": "h.1"})
    np.testing.assert_array_equal(picked["kernel"].T, source["h.1.weight"])
    params = load(jx.Sequential(*map(dense, "012")), source, rename={"": "h"}, skip="2/*")
    assert not np.allclose(params["2"]["kernel"].T, source["h.2.weight"])


def test_ignore_hides_nothing_that_is_needed_and_has_to_match():
    source = linears("0", "1")
    spec = jx.Pretrained(jx.Repeat(dense(), 1), source, layout="torch", ignore="*")
    assert spec.unused() == ["1.weight"]
    with pytest.raises(ValueError, match=r"'1\.wieght' in ignore matches no tensor.*'1\.weight'"):
        load(spec.layer, source, ignore="1.wieght")
