import copy
import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnet_init as jx
from jaxnet_init import initializers


def scaler(factor):
    class Scaler(jx.Layer):
        setting: object = None

        def forward(self, params, x, ctx):
            return x * factor

    return Scaler


def test_classes_with_the_same_name_and_fields_do_not_share_a_program():
    run = jax.jit(jx.apply)
    assert [float(run(scaler(n)(), {}, 1.0)) for n in range(40)] == list(range(40))


def test_equal_statics_of_different_types_stay_apart():
    kind = scaler(1)
    specs = [kind(setting) for setting in (1, 1.0, True, (1,), (1.0,))]
    assert len(set(specs)) == len({jax.tree.structure(spec) for spec in specs}) == 5


def test_a_static_list_is_frozen_at_construction():
    sizes = [1, [np.int64(2)]]
    spec = scaler(1)(sizes)
    sizes[1].append(3)
    assert spec == type(spec)((1, (2,)))


@pytest.mark.parametrize("value", [np.ones(2), jnp.ones(2), {"a": 1}])
def test_a_static_field_refuses_what_it_cannot_compare(value):
    with pytest.raises(TypeError, match=r"Scaler: setting is .*jx\.leaf"):
        scaler(1)(value)


def test_numbers_are_normalised():
    assert jx.Dense(np.int32(4), jnp.array(2)) == jx.Dense(4, 2)
    assert jx.AlphaDropout(np.float32(0.5)) == jx.AlphaDropout(jnp.array(0.5))
    assert jx.AlphaDropout(1) == jx.AlphaDropout(1.0)
    assert jx.Param([2, np.int8(3)], dtype="float16") == jx.Param((2, 3), dtype=jnp.float16)


def test_arrays_compare_by_identity():
    array = np.ones(3)
    spec = initializers.supplied(array)
    assert spec == initializers.supplied(array)
    assert hash(spec) == hash(initializers.supplied(array))
    assert spec != initializers.supplied(array.copy())
    assert spec != copy.deepcopy(spec)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(spec)).source, array)


def test_specs_are_immutable_and_replace_checks():
    spec = jx.Dense(4, 2)
    with pytest.raises(dataclasses.FrozenInstanceError):
        spec.in_features = 3
    assert spec.replace(in_features=3) == jx.Dense(3, 2)
    with pytest.raises(ValueError, match="in_features is -3"):
        spec.replace(in_features=-3)
    with pytest.raises(TypeError, match="no field 'features'"):
        spec.replace(features=3)
    assert (
        jx.param_keys(jx.Sequential(spec).replace(layers=[spec.replace(name="a")]))[0] == "a/kernel"
    )


@pytest.mark.parametrize("leaf", [None, 7, "text", jax.ShapeDtypeStruct((), np.float32)])
def test_unflattening_runs_no_checks(leaf):
    net = jx.Sequential(jx.Frozen(jx.AlphaDropout(0.1)))
    assert jax.tree.map(lambda _: leaf, net).layers[0].layer.rate is leaf


def test_rates_scales_and_arrays_are_the_leaves():
    array = np.ones(2)
    dense = jx.Dense(
        2, 2, kernel_init=initializers.orthogonal(3.0), bias_init=initializers.supplied(array)
    )
    scale, source, rate = jax.tree.leaves(jx.Sequential(dense, jx.AlphaDropout(0.25)))
    assert (scale, rate) == (3.0, 0.25)
    assert source is array


@pytest.mark.parametrize(
    "text",
    [
        "Sequential(Frozen(Dense(64, 256, name='stem')), Activation('selu'), name='net')",
        "Dense(4, 2, use_bias=False, kernel_init=he_normal(in_axis=0), bias_init=ones)",
        "AlphaDropout(0.05, broadcast_dims=(1,), fixed_point=(-0.1, 2.0))",
        "Param((3, 4), normal(0.02, dtype='bfloat16', mean=1.0), role='embedding')",
        "variance_scaling(2.0, 'fan_out', 'uniform')",
        "Frozen({'a': [Dense(1, 2)]})",
        "singa('gaussian', 2.0)",
    ],
)
def test_specs_print_as_typed(text):
    assert repr(eval(text, {**vars(jx), **vars(initializers)})) == text


def test_a_subclass_of_sequential_keeps_its_constructor():
    class Block(jx.Sequential):
        pass

    assert jx.weight_keys(jx.Sequential(Block(jx.Dense(1, 1)))) == ["block_0/dense_0/kernel"]


def test_copy_replace_checks_as_replace_does():
    net = jx.Sequential(jx.Dense(2, 2))
    assert copy.replace(net, name="body") == jx.Sequential(jx.Dense(2, 2), name="body")
    with pytest.raises(ValueError, match="out_features is -1"):
        copy.replace(net.layers[0], out_features=-1)


def test_a_field_whose_type_is_defined_later():
    class Outer(jx.Layer):
        inner: Inner = jx.leaf()

    class Inner(jx.Layer):
        pass

    assert Outer(Inner()).inner == Inner()
