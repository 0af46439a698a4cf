import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnet_init as jx
from jaxnet_init.base.host import host_copy
from jaxnet_init.initializers import supplied
from tests.support import normals


@pytest.mark.parametrize("run", [jx.init, jax.jit(jx.init, static_argnames="dtype")])
@pytest.mark.parametrize(
    "form", [np.array, jnp.array, np.ndarray.tolist, np.asfortranarray, lambda a: lambda: a]
)
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_the_values_arrive(key, run, form, dtype):
    values = normals(4, 3)
    drawn = run(jx.Param((4, 3), supplied(form(values))), key, dtype=dtype)
    np.testing.assert_array_equal(drawn, values.astype(dtype), strict=True)


@pytest.mark.parametrize("shape", [(3,), (1, 3), (3, 4), (12,), ()])
@pytest.mark.parametrize("lazy", [False, True])
def test_nothing_is_broadcast_or_reshaped(key, shape, lazy):
    init = supplied((lambda: np.ones(shape)) if lazy else np.ones(shape))
    with pytest.raises(ValueError, match=r"^head/kernel: ") as raised:
        jx.init(jx.Sequential(jx.Dense(4, 3, kernel_init=init, name="head")), key)
    assert f"shape {shape}, but (4, 3) is needed" in str(raised.value)


def test_a_function_runs_only_when_values_are_needed(key):
    calls = []
    spec = jx.Dense(1, 2, bias_init=supplied(lambda: calls.append(1) or np.ones(2)))
    jx.describe(spec), jx.num_params(spec), repr(spec), hash(spec)
    assert not calls
    jx.apply(spec, jx.init(spec, key), np.ones(1))
    assert calls == [1]


@pytest.mark.parametrize("run", [jx.init, jax.jit(jx.init)])
def test_later_changes_do_not_reach_parameters(key, run):
    # JAX would adopt an aligned buffer without copying it.
    source = host_copy(1.0, (64, 64), np.dtype("float32"))
    drawn = run(jx.Param((64, 64), supplied(source)), key).block_until_ready()
    source[:] = 2
    assert drawn.max() == 1


def test_parameters_can_be_donated_without_harming_the_source(key):
    source = jnp.ones((2, 2))
    inits = [supplied(source), lambda *_: source, jx.initializers.ones] * 2
    params = jx.init([jx.Param((2, 2), init) for init in inits], key)
    doubled = jax.jit(lambda tree: [2 * a for a in tree], donate_argnums=0)(params)
    np.testing.assert_array_equal(doubled, np.full((6, 2, 2), 2))
    assert source.sum() == 4


def test_arrays_are_not_baked_into_programs(key):
    spec = jx.Param((300, 300), supplied(normals(300, 300)))
    assert len(jax.jit(jx.init).lower(spec, key).as_text()) < 20000


@pytest.mark.parametrize(
    ("values", "dtype", "error", "message"),
    [
        (np.array([1j]), np.float32, TypeError, "complex128, which float32 cannot hold"),
        (np.array([0.5]), np.int32, TypeError, "float64, which int32 cannot hold"),
        (np.array([1e5]), np.float16, ValueError, "overflow float16"),
        (np.array([2**40]), np.int32, ValueError, "overflow int32"),
        (lambda: None, np.float32, TypeError, "None; pass numbers"),
    ],
)
def test_values_that_would_be_lost(key, values, dtype, error, message):
    with pytest.raises(error, match=f"^w: .*{message}"):
        jx.init({"w": jx.Param((1,), supplied(values), dtype=dtype)}, key)
