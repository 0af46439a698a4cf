"""What a PyTorch checkpoint does not record has to be stated, where the two defaults differ."""

import copy
import pickle

import jax
import numpy as np
import pytest

import jaxnet_init as jx
from tests.support import assert_close, normals, peer
from tests.weights.test_torch_layout import assert_loads, output_of, trained

nn = peer("torch").nn


def pretrained(layer, module):
    return jx.Pretrained(layer, module.state_dict(), layout="torch")


@pytest.mark.parametrize(
    ("layer", "module", "setting", "value"),
    [
        (jx.Conv(4, 3, (3,)), nn.Conv1d(4, 3, 3), "padding", 0),
        (jx.ConvTranspose(4, 3, (3,)), nn.ConvTranspose1d(4, 3, 3), "padding", 2),
        (jx.GroupNorm(4, 2), nn.GroupNorm(2, 4), "epsilon", 1e-5),
        (jx.LayerNorm(4), nn.LayerNorm(4), "epsilon", 1e-5),
        (jx.RMSNorm(4), nn.RMSNorm(4), "epsilon", 1.1920929e-07),
    ],
)
def test_the_value_in_the_message_gives_pytorchs_output(key, layer, module, setting, value):
    with pytest.raises(ValueError, match=f"write {setting}={value}"):
        jx.init(pretrained(layer, module), key)
    x = normals(2, 5, 4) / 1000  # small enough for epsilon to matter
    is_last = isinstance(layer, jx.LayerNorm | jx.RMSNorm)
    assert_loads(layer.replace(**{setting: value}), module, x, channels_first=not is_last)


def test_our_default_loads_when_it_is_stated_or_makes_no_difference():
    assert_loads(jx.Conv(4, 3, (3,), padding="SAME"), nn.Conv1d(4, 3, 3, 1, 1), channels_first=True)
    assert_loads(jx.LayerNorm(4, epsilon=1e-6), nn.LayerNorm(4, 1e-6))
    assert_loads(jx.Conv(4, 3, (1,), strides=2), nn.Conv1d(4, 3, 1, 2), channels_first=True)
    spread = jx.ConvTranspose(4, 3, (2,), strides=2)
    assert_loads(spread, nn.ConvTranspose1d(4, 3, 2, 2), channels_first=True)


@pytest.mark.parametrize(("name", "form"), [("gelu_exact", "none"), ("gelu_tanh", "tanh")])
def test_gelu_says_which_it_is(key, name, form):
    def net(name):
        return jx.Sequential(jx.Dense(4, 4, name="0"), jx.Activation(name))

    module = nn.Sequential(nn.Linear(4, 4), nn.GELU(form))
    with pytest.raises(ValueError, match="'gelu_exact', or 'gelu_tanh'"):
        jx.init(pretrained(net("gelu"), module), key)
    assert_loads(net(name), module)


@pytest.mark.parametrize(
    "passed_on",
    [
        copy.deepcopy,
        lambda spec: pickle.loads(pickle.dumps(spec)),
        lambda spec: jax.tree.map(lambda leaf: leaf, spec),
        lambda spec: spec.replace(layer=spec.layer.replace(name="other")),
    ],
)
def test_what_was_stated_survives_copies_and_jit_mixes_up_no_twins(key, passed_on):
    module, init = nn.Conv1d(4, 3, 3), jax.jit(jx.init)
    stated, unstated = jx.Conv(4, 3, (3,), padding="SAME"), jx.Conv(4, 3, (3,))
    assert init(passed_on(pretrained(stated, module)), key)["kernel"].shape == (3, 4, 3)
    with pytest.raises(ValueError, match="padding"):
        init(passed_on(pretrained(unstated, module)), key)


def test_a_stored_config_states_its_values_and_one_written_by_hand_may_not(key):
    config = jx.to_config(jx.LayerNorm(4))
    assert jx.init(pretrained(jx.from_config(config), nn.LayerNorm(4)), key)["scale"].all()
    del config["epsilon"]
    with pytest.raises(ValueError, match="epsilon"):
        jx.init(pretrained(jx.from_config(config), nn.LayerNorm(4)), key)


def test_other_layouts_and_drawn_layers_keep_our_defaults(key):
    source = {"scale": np.full(4, 2.0), "bias": np.ones(4)}
    assert jx.init(jx.Pretrained(jx.LayerNorm(4), source, layout="flax"), key)["bias"].all()
    net = jx.Sequential(jx.Dense(4, 4, name="0"), jx.LayerNorm(4, name="new"))
    spec = pretrained(net, nn.Sequential(nn.Linear(4, 4))).replace(skip="new/*")
    assert not jx.init(spec, key)["new"]["bias"].any()


def test_flatten_between_two_sources(key):
    module = trained(nn.Sequential(nn.Conv2d(2, 3, 1), nn.Flatten(), nn.Linear(12, 2)))

    def net(flatten):
        conv, head = jx.Conv(2, 3, (1, 1)), jx.Dense(12, 2)
        return jx.Sequential(pretrained(conv, module[0]), flatten, pretrained(head, module[2]))

    with pytest.raises(ValueError, match="channels_first"):
        jx.init(net(jx.Flatten()), key)
    spec, x = net(jx.Flatten(channels_first=True)), normals(3, 2, 2, 2)
    assert_close(jx.apply(spec, jx.init(spec, key), x), output_of(module, x, True))


def test_flatten_of_an_image_is_refused_only_if_it_has_colours(key):
    module = trained(nn.Sequential(nn.Flatten(), nn.Linear(12, 2)))
    layers = jx.Sequential(jx.Flatten(), jx.Dense(12, 2, name="1"))
    params = jx.init(spec := pretrained(layers, module), key)
    grey = normals(2, 3, 4, 1)
    assert_close(jx.apply(spec, params, grey), output_of(module, grey, True))
    for apply in (jx.apply, jax.jit(jx.apply)):
        with pytest.raises(ValueError, match=r"3 channels.*channels_first"):
            apply(spec, params, normals(2, 2, 2, 3))
