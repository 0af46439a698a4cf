import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnet_init as jx
from jaxnet_init.initializers import delta_orthogonal, identity, orthogonal, sparse
from tests.support import normals


def convolve(x, kernel, groups):
    layout = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(
        x, kernel, (1, 1), "SAME", dimension_numbers=layout, feature_group_count=groups
    )


@pytest.mark.parametrize("groups", [1, 2, 6])
def test_an_identity_convolution_passes_its_input(key, groups):
    x = normals(2, 5, 5, 6)
    kernel = jx.init(jx.Param((3, 5, 6 // groups, 6), identity(), groups=groups), key)
    np.testing.assert_array_equal(convolve(x, kernel, groups), x)


def test_identity_fills_each_gate_head_and_slice(key):
    eye = np.eye(4)
    gates = jx.init(jx.Param((2, 4, 12), identity(0.5), blocks=3, stacked=1), key)
    np.testing.assert_array_equal(gates, [np.hstack([eye] * 3) / 2] * 2)
    heads = jx.init(jx.Param((2, 2, 4), identity(), in_axes=2, out_axes=(0, 1)), key)
    np.testing.assert_array_equal(heads.reshape(4, 4), eye)


@pytest.mark.parametrize("shape", [(2, 3), (3, 2)])
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.int32])
def test_partial_identity(shape, dtype):
    drawn = identity(partial=True)(None, shape, dtype)
    np.testing.assert_array_equal(drawn, np.eye(*shape, dtype=dtype), strict=True)


@pytest.mark.parametrize(
    ("init", "shape", "message"),
    [
        (identity(), (4, 3), r"shape \(4, 3\).*identity\(partial=True\)"),
        (identity(partial=True), (2, 3, 3), r"shape \(2, 3, 3\) has the even window"),
        (identity(), (3,), r"shape \(3,\) lacks"),
        (orthogonal(), (3,), r"shape \(3,\) lacks"),
        (delta_orthogonal(), (3, 3), r"shape \(3, 3\) has none"),
        (delta_orthogonal(), (3, 4, 2), "4 inputs to 2 outputs"),
    ],
)
def test_shapes_that_do_not_fit(key, init, shape, message):
    with pytest.raises(ValueError, match=f"^layer/w: .*{message}"):
        jx.init({"layer": {"w": jx.Param(shape, init)}}, key)


def test_orthogonal_draws_each_gate_of_each_slice_apart(key):
    drawn = jx.init(jx.Param((2, 32, 128), orthogonal(), blocks=4, stacked=1), key)
    gates = np.concatenate(np.split(np.asarray(drawn), 4, axis=-1))
    np.testing.assert_allclose(np.linalg.svd(gates, compute_uv=False), 1, atol=1e-5)
    assert np.abs(np.corrcoef(gates.reshape(8, -1)) - np.eye(8)).max() < 0.2


@pytest.mark.parametrize("shape", [(300, 300), (7, 500), (500, 7)])
def test_large_orthogonal_matrices_are_jaxs(key, shape):
    expected = jax.nn.initializers.orthogonal()(key, shape)
    np.testing.assert_allclose(orthogonal()(key, shape), expected, atol=1e-4 * expected.std())


@pytest.mark.parametrize("groups", [1, 2, 4])
def test_a_delta_orthogonal_convolution_keeps_norms(key, groups):
    x = normals(2, 5, 5, 4)
    kernel = jx.init(jx.Param((3, 3, 4 // groups, 8), delta_orthogonal(), groups=groups), key)
    norms = [np.linalg.norm(array, axis=-1) for array in (convolve(x, kernel, groups), x)]
    np.testing.assert_allclose(*norms, rtol=1e-5)


@pytest.mark.parametrize(("sparsity", "zeros"), [(0, 0), (0.1, 3), (0.11, 4), (0.9, 27), (1, 30)])
def test_sparse_counts_zeros_for_each_unit(key, sparsity, zeros):
    drawn = np.asarray(sparse(sparsity)(key, (3, 10, 2000)))
    assert set((drawn == 0).sum(axis=(0, 1))) == {zeros}
    np.testing.assert_allclose((drawn == 0).mean(axis=2), zeros / 30, atol=0.04)
    assert (drawn**2).sum() == pytest.approx((30 - zeros) * 2000 * 0.01**2, rel=0.06)
