import json
import math
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnet_init as jx
from jaxnet_init import constraints, initializers

DENSE = {"type": "Dense", "in_features": 4, "out_features": 2}


def through_json(spec):
    return jx.from_config(json.loads(json.dumps(jx.to_config(spec), allow_nan=False)))


@jx.register("Gated")
class Gated(jx.Layer):
    layers: list = jx.leaf()
    sizes: tuple = (1, (2, 3))
    gain: float | None = jx.leaf(default=1.0)

    def parts(self):
        return {f"gate_{index}": layer for index, layer in enumerate(self.layers)}


@jx.register("Tagged")
class Tagged(jx.Wrapper):
    tag: str = "a"


@jx.register("signs")
class signs(jx.Initializer):
    gain: float = jx.leaf()


@jx.register("cube")
def cube(x):
    return x**3


@jx.register("halves")
def halves(key, shape, dtype):
    return jnp.full(shape, 0.5, dtype)


@pytest.mark.parametrize(
    "spec",
    [
        Gated([Tagged(jx.Dense(1, 1, kernel_init=signs(2.0)), "é")], gain=None),
        jx.Constrained(jx.Activation(cube), cube),
        jx.Dense(1, 1, kernel_init=halves, bias_init=initializers.ones),
        jx.Activation(jax.nn.relu),
        {"type": [jx.Flatten()], "b": (jx.Flatten(), {2: jx.Param(()), 10: jx.Param((1,))})},
        (jx.Flatten(),),
        [],
        jx.Frozen({"a": [jx.Flatten()]}),
        jx.MaskZero(jx.Flatten(), math.nan),
        jx.describe(jx.Scaled(jx.Constrained(jx.LSTM(2, 2), constraints.unit_norm()), lr=2)),
        initializers.truncated_normal(1.0, jnp.bfloat16, -math.inf, 1.0),
        initializers.constant(3),
        initializers.variance_scaling(2.0, "fan_out", "uniform", (0, 1), batch_axis=()),
        initializers.xavier_normal(),
        initializers.zeros,
        constraints.min_max_norm(1, 2),
    ],
    ids=range(16),
)
def test_round_trip(spec):
    assert through_json(spec) == spec


def test_a_spec_that_went_through_jit():
    assert through_json(jax.jit(lambda spec: spec)(jx.Dropout(0.25))) == jx.Dropout(0.25)


def test_a_config_written_by_hand():
    config = {
        "type": "Sequential",
        "layers": [
            DENSE | {"kernel_init": {"type": "kaiming_normal"}, "name": None},
            {"type": "Frozen", "user_type": "Tagged", "layer": DENSE | {"user_type": None}},
        ],
    }
    before = json.dumps(config)
    first = jx.Dense(4, 2, kernel_init=initializers.he_normal())
    assert jx.from_config(config) == jx.Sequential(first, Tagged(jx.Dense(4, 2)))
    assert json.dumps(config) == before


def test_the_deepest_spec_goes_through():
    spec = jx.Dense(1, 1, kernel_init=initializers.per_gate((1,)))
    for _ in range(99):
        spec = jx.Sequential(spec)
    assert jx.param_keys(through_json(spec)) == jx.param_keys(spec)


def cyclic():
    config = {"type": "Frozen"}
    config["layer"] = config
    return config


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (DENSE | {"type": "Dens"}, r"^config\.layers\[1\]: type is 'Dens'.*did you mean 'Dense'"),
        (DENSE | {"user_type": "Gatd"}, "user_type is 'Gatd'.*did you mean 'Gated'"),
        (DENSE | {"type": "this.s"}, "type is 'this.s', which is neither built in"),
        (DENSE | {"type": "Layer"}, "type is 'Layer'"),
        (DENSE | {"type": ["Dense"]}, r"type is \['Dense'\]; pass a string"),
        ({"in_features": 1}, 'no "type" among'),
        (DENSE | {"use_bais": 0, "name": "a"}, r"\[1\] \('a'\): .*'use_bais'; did you mean 'use_b"),
        ({"type": "Dense", "in_features": 1}, r"^config\.layers\[1\]: Dense lacks 'out_features'"),
        (DENSE | {"in_features": "four"}, r"^config\.layers\[1\]: Dense: in_features is 'four'"),
        (DENSE | {"in_features": None}, "in_features is None"),
        (DENSE | {"bias_init": {"type": "zero"}}, r"\[1\]\.bias_init: .*did you mean 'zeros'"),
        (DENSE | {"bias_init": {"type": "zeros", "value": 1}}, "zeros has no field 'value'"),
        (DENSE | {"bias_init": np.zeros(2)}, r"float64\[2\] is not JSON data"),
        (DENSE | {"format_version": 2}, "format_version is 2, but this release reads 1; upgrade"),
        ({"type": "dict", "items": [[1, DENSE], [1, DENSE]]}, "each key once"),
        ({"type": "list", "items": 3}, "items is 3"),
        ({"type": "float", "value": "1"}, "value is '1'"),
        ("Dense", r"^config\.layers: Dense lacks 'in_features'"),
        (cyclic(), "more than 100 specs deep"),
    ],
)
def test_a_bad_config(node, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jx.from_config({"type": "Sequential", "layers": [DENSE, node]})
    assert "this" not in sys.modules


def test_json_text_is_not_a_config():
    with pytest.raises(TypeError, match=r"json\.load"):
        jx.from_config(json.dumps(DENSE))


class Unlisted(jx.Dense):
    pass


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (jx.Activation(lambda x: x), "^body/activation_0/function: .*function <lambda>"),
        (
            jx.Frozen(jx.Dense(2, 2, kernel_init=initializers.supplied(np.eye(2)), name="head")),
            r"^body/head/kernel_init: .*array float64\[2, 2\]",
        ),
        (
            jx.Dense(1, 1, bias_init=initializers.supplied(lambda: np.ones(1))),
            "^body/dense_1/bias_init: .*<lambda>",
        ),
        (jx.Dense(1, 1, bias_init=jax.nn.initializers.normal()), r"one of jx\.initializers"),
        (jx.Residual(Unlisted(1, 1)), r'^body/residual_0/body: .*@jx\.register\("Unlisted"\)'),
        (Gated([], gain=object()), "^body/gated_0/gain: a config cannot hold <object"),
    ],
)
def test_what_cannot_be_written_is_refused_by_path(layer, message):
    with pytest.raises(ValueError, match=message):
        jx.to_config(jx.Sequential(jx.Sequential(jx.Dense(1, 1), layer, name="body")))


def test_a_class_may_be_defined_again():
    def define():
        @jx.register("Cell")
        class Cell(jx.Layer):
            pass

        return Cell

    old, new = define(), define()
    assert type(through_json(old())) is new


def test_bad_registrations():
    with pytest.raises(ValueError, match="'Dense' is built in"):
        jx.register("Dense")(Unlisted)
    with pytest.raises(ValueError, match=r"'Gated' is taken by .*Gated"):
        jx.register("Gated")(Unlisted)
    with pytest.raises(TypeError, match=r'write @jx\.register\("a name"\)'):
        jx.register(Unlisted)
    with pytest.raises(TypeError, match="cannot be registered"):
        jx.register("int")(int)
    with pytest.raises(ValueError, match="the field 'type', which configs use"):
        jx.register("Typed")(type("Typed", (jx.Layer,), {"__annotations__": {"type": str}}))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"type": "normal", "stddev": ["h"]}, r"stddev is \('h',\); pass real numbers"),
        ({"type": "constant", "value": [[1, 2], 3]}, "value is .*rows of equal length"),
        (
            {"type": "Conv", "in_features": 1, "out_features": 1, "kernel_size": [10**400]},
            "a size is too large .* in .*config",
        ),
    ],
)
def test_numbers_that_make_no_array_are_refused_by_place(config, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jx.from_config(config)
