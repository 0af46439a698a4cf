"""Configs as people write them in YAML or JSON."""

import json

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import jaxnet_init as jx
from jaxnet_init import initializers, presets

DENSE, ITS_CONFIG = jx.Dense(4, 2), "{type: Dense, in_features: 4, out_features: 2}"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("{type: LayerNorm, features: 4, epsilon: 1e-5}", jx.LayerNorm(4, epsilon=1e-5)),
        ("{type: Dense, in_features: 1e3, out_features: 2.0}", jx.Dense(1000, 2)),
        ("{type: RMSNorm, features: '4', name: '7'}", jx.RMSNorm(4, name="7")),
        ("{type: Dropout, rate: 1e-1, name: None}", jx.Dropout(0.1, name="None")),
        (
            "{type: Dense, in_features: 4, out_features: 2, use_bias: 'False', kernel_init: zeros}",
            jx.Dense(4, 2, use_bias=False, kernel_init=initializers.zeros),
        ),
        (
            "{type: WithInit, layer: DENSE, "
            "rules: {'*': he_normal, bias: {type: normal, stddev: 2e-2}}}",
            jx.WithInit(DENSE, {"*": initializers.he_normal(), "bias": initializers.normal(0.02)}),
        ),
        (
            "{type: WithInit, layer: DENSE, rules: presets.torch}",
            jx.WithInit(DENSE, presets.torch()),
        ),
        ("{type: Scaled, layer: DENSE, lr: 1e-2}", jx.Scaled(DENSE, lr=0.01)),
        (
            "{type: Pretrained, layer: DENSE, source: w.npz, "
            "layout: {'*': torch}, rename: {'': '0'}}",
            jx.Pretrained(DENSE, "w.npz", layout={"*": "torch"}, rename={"": "0"}),
        ),
    ],
)
def test_it_means_what_python_would(text, expected):
    config = yaml.safe_load(text.replace("DENSE", ITS_CONFIG))
    assert jx.from_config(config) == jx.from_config(json.loads(json.dumps(config))) == expected


@given(st.floats(1e-30, 1e30), st.sampled_from(["{!r}", "{:e}", "{:.0E}"]))
def test_json_read_as_yaml_keeps_its_numbers(number, form):
    text = form.format(number)
    config = yaml.safe_load(f'{{"type": "LayerNorm", "features": 4, "epsilon": {text}}}')
    assert jx.from_config(config).epsilon == float(text)


def test_a_users_fields_go_by_their_annotations():
    @jx.register("Annotated")
    class Mine(jx.Layer):
        size: int
        rate: float
        label: str

    spec = jx.from_config({"type": "Annotated", "size": "1e3", "rate": "1e-5", "label": "1e-5"})
    assert (repr(spec.size), spec.rate, spec.label) == ("1000", 1e-5, "1e-5")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{type: Dense, in_features: 4.5, out_features: 2}", "in_features is 4.5"),
        ("{type: LayerNorm, features: 4, epsilon: '1,5'}", "epsilon is '1,5'"),
        ("{type: LayerNorm, features: 4, name: 0}", "name is 0.*in quotes"),
        (
            "{type: WithInit, layer: DENSE, rules: {bias: {type: zero}}}",
            r"rules\['bias'\].*'zeros'",
        ),
    ],
)
def test_what_stays_unclear_is_refused(text, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jx.from_config(yaml.safe_load(text.replace("DENSE", ITS_CONFIG)))
