import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnet_init as jx


def test_a_function_is_called_once_for_each_slice(key):
    shapes = []

    def init(key, shape, dtype):
        shapes.append(shape)
        return jax.random.normal(key, shape, dtype)

    drawn = jx.init(jx.Param((2, 3, 4, 5), init, stacked=2), key)
    assert shapes == [(4, 5)] * 6
    assert drawn.shape == (2, 3, 4, 5)
    assert len(np.unique(drawn)) == 120


def test_a_function_gets_the_parameters_key_and_float32(key):
    init = jax.nn.initializers.orthogonal()
    drawn = jx.init({"w": jx.Param((4, 4), init)}, key, dtype=jnp.bfloat16)["w"]
    expected = init(jx.key_for(key, "w"), (4, 4)).astype(jnp.bfloat16)
    np.testing.assert_array_equal(drawn, expected, strict=True)


def test_an_unhashable_callable_that_returns_numpy(key):
    @dataclasses.dataclass
    class Fill:
        value: float

        def __call__(self, key, shape, dtype):
            return np.full(shape, self.value)

    assert jax.jit(jx.init)(jx.Param((2,), Fill(3.0)), key).tolist() == [3, 3]


def test_a_subclass_sees_true_fans_and_one_slice(key):
    class fan_in(jx.Initializer):
        def draw(self, key, target):
            return jnp.full(target.shape, target.fan_in, target.dtype)

    assert jx.init(jx.Dense(7, 2, bias_init=fan_in()), key)["bias"].tolist() == [7, 7]
    assert jx.init(jx.Param((2, 3, 1), fan_in(), stacked=1), key).tolist() == [[[3]] * 3] * 2
    assert fan_in()(key, (2, 1), jnp.float16).tolist() == [[2], [2]]


@pytest.mark.parametrize(
    ("init", "error", "message"),
    [
        (jx.initializers.he_normal, TypeError, r"kernel_init is he_normal itself.*he_normal\(\)"),
        (jax.nn.initializers.he_normal, TypeError, "^kernel: he_normal returned .*call it"),
        (np.ones((2, 3)), TypeError, r"float64\[2, 3\]; pass .*supplied\(array\)"),
        ("he", TypeError, "kernel_init is 'he'"),
        (lambda *_: jnp.ones(3), ValueError, r"^kernel: .*shape \(3,\).*shape \(2, 3\)"),
        (lambda: 1, TypeError, "^kernel: .*3 were given"),
    ],
)
def test_what_is_not_an_initializer(key, init, error, message):
    with pytest.raises(error, match=message):
        jx.init(jx.Dense(2, 3, kernel_init=init), key)


def test_any_other_error_keeps_its_type_and_gains_the_path(key):
    with pytest.raises(KeyError) as raised:
        jx.init({"w": jx.Param((), lambda *_: {}["missing"])}, key)
    assert raised.value.__notes__ == ["in w"]


def test_a_constant_for_one_gate_that_overflows_its_dtype_is_refused():
    init = jx.initializers.per_gate((0, 1e6))
    for _ in range(4):  # later calls take another route
        with pytest.raises(ValueError, match="overflow float16"):
            init(jax.random.key(0), (8,), np.float16)
