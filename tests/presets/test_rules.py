import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnet_init as jx
from jaxnet_init.initializers import constant, ones
from tests.support import by_path

ONE = jx.Dense(1, 1)
NET = jx.Sequential(
    jx.Embedding(1, 1),
    jx.Repeat(jx.Sequential(jx.Conv(1, 1, 1), jx.BatchNorm(1), name="stack"), 1),
    jx.MultiHeadAttention(1, 1, use_bias=False, name="a[0]"),
)
either_way = pytest.mark.parametrize("init", [jx.init, jax.jit(jx.init)], ids=["eager", "jit"])


def values(params):
    return {path: array.item() for path, array in by_path(params).items()}


@either_way
def test_the_nearest_setting_wins_and_then_the_last(key, init):
    inner = jx.Sequential(ONE.replace(kernel_init=constant(1.0)), ONE, ONE, name="in")
    # Sorting these keys, as jit does to a dict, would change the result.
    inner = jx.WithInit(inner, {"dense_[01]/kernel": constant(9.0), "*_[01]/kernel": constant(2.0)})
    rules = {"in/*": constant(3.0), "*/dense_2/bias": constant(4.0)}
    assert values(init(jx.WithInit(jx.Sequential(inner), rules), key)) == {
        "in/dense_0/kernel": 1,
        "in/dense_1/kernel": 2,
        "in/dense_2/kernel": 3,
        "in/dense_0/bias": 3,
        "in/dense_1/bias": 3,
        "in/dense_2/bias": 4,
    }


@pytest.mark.parametrize(
    ("selector", "paths"),
    [
        ("stack/*/bias", ["stack/conv_0/bias", "stack/batch_norm_0/bias"]),
        ("*y/kernel", ["a[0]/query/kernel", "a[0]/key/kernel"]),
        ("a[0]/out/kernel", ["a[0]/out/kernel"]),
        ("*/embedding_0/*", ["embedding_0/embedding"]),
        (
            jx.select(role=["scale", "embedding"]),
            ["embedding_0/embedding", "stack/batch_norm_0/scale"],
        ),
        (jx.select(layer=jx.BatchNorm), ["stack/batch_norm_0/scale", "stack/batch_norm_0/bias"]),
        (jx.select("*/out/*", "weight", (jx.Conv, jx.MultiHeadAttention)), ["a[0]/out/kernel"]),
    ],
)
def test_selectors(key, selector, paths):
    spec = jx.WithInit(NET, {selector: constant(7.0)})
    before, after = values(jx.init(NET, key)), values(jx.init(spec, key))
    assert after == before | dict.fromkeys(paths, 7)
    assert values(jx.init_state(spec)) == values(jx.init_state(NET))


@either_way
def test_rules_replace_a_layers_defaults_but_not_its_arguments(key, init):
    spec = jx.WithInit([jx.LSTM(1, 1), jx.LSTM(1, 1, forget_bias=1.0)], {"*": constant(5.0)})
    default, stated = init(spec, key)
    assert default["bias"].tolist() == default["recurrent_kernel"][0].tolist() == [5] * 4
    assert stated["bias"].tolist() == [0, 1, 0, 0]


def test_a_rule_may_be_a_function_or_a_preset(key):
    rules = {"0/*": lambda key, shape, dtype: jnp.full(shape, 2, dtype), "1/*": jx.presets.torch()}
    first, second = jx.init(jx.WithInit([ONE, ONE], rules), key)
    assert values(first) == {"kernel": 2, "bias": 2}
    assert second["bias"].any()


def test_vmap_sweeps_a_rule(key):
    def start(value):
        return jx.init(jx.WithInit(ONE, {"bias": constant(value)}), key)["bias"]

    assert jax.vmap(start)(jnp.arange(2.0)).tolist() == [[0], [1]]


@pytest.mark.parametrize(
    ("rules", "error", "message"),
    [
        ({"stack/conv_0/kernal": ones}, ValueError, "^WithInit: .*mean 'stack/conv_0/kernel'"),
        ({"kernel": ones}, ValueError, r"'kernel' in rules matches no .*mean '\*/kernel'"),
        ({"*/mean": ones}, ValueError, "matches no parameter"),
        ({jx.select(layer=jx.Dense): ones}, ValueError, r"select\(layer=Dense\) in rules"),
        ({jx.select("stack/*", "embedding"): ones}, ValueError, "check its role and layer"),
        ({3: ones}, TypeError, "a key of rules is 3; pass a glob"),
        ({"*": np.ones(1)}, TypeError, r"rules\['\*'\] is float64\[1\]; pass .*supplied"),
        (ones, TypeError, "say where it applies"),
        (jx.presets.he, TypeError, r"call it: he\("),
        ("he", TypeError, "rules is 'he'; pass a dict"),
    ],
)
def test_bad_rules(rules, error, message):
    with pytest.raises(error, match=message):
        jx.WithInit(NET, rules)
