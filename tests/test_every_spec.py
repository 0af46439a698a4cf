import json
import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.test_util import check_grads

import jaxnet_init as jx
from tests import models
from tests.specs import SPECS
from tests.support import by_path, cpu_mesh, normals, run

pytestmark = pytest.mark.usefixtures("quick_compiles")

X = normals(2, 6, 4)
ADOPTED = {name: models.model(name).adopted() for name in models.NAMES}
EVERY = [*SPECS, *ADOPTED.values()]


def forward(spec, params, x, key, mask=None):
    x = (abs(x) * 2).astype(int) if isinstance(spec, jx.Embedding) else x
    return run(spec, params, x, key=key, train=True, mask=mask)


@pytest.mark.slow
class EverySpec(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True, with_device=True)
    def test_init_and_apply(self):
        key = jax.random.key(0)
        for spec in EVERY:
            params = jx.init(spec, key)
            chex.assert_trees_all_close(self.variant(jx.init)(spec, key), params, atol=1e-6)
            output = self.variant(forward)(spec, params, X, key)
            chex.assert_trees_all_close(output, forward(spec, params, X, key), atol=1e-5)

    @chex.variants(with_jit=True, without_jit=True)
    def test_vmap(self):
        def start(spec, key):
            return forward(spec, jx.init(spec, key), X, key)

        keys = jax.random.split(jax.random.key(0), 3)
        for spec in EVERY:
            mapped = self.variant(jax.vmap(start, (None, 0)))(spec, keys)
            np.testing.assert_allclose(mapped, [start(spec, key) for key in keys], atol=1e-5)

    @chex.variants(with_jit=True, without_jit=True)
    def test_grad(self):
        def loss(params, x, spec, key):
            return jnp.sin(forward(spec, params, x, key)).sum()

        key = jax.random.key(0)
        for spec in EVERY:
            params = jx.init(spec, key)
            grads = by_path(self.variant(jax.grad(loss))(params, X, spec, key))
            moving = {path for path, grad in grads.items() if grad.any()}
            assert moving == {path for path, p in jx.describe(spec).items() if not p.frozen}


def in_dtype(spec, dtype):
    """Every other spec follows its input."""
    return spec.replace(dtype=dtype) if isinstance(spec, jx.ComputeDtype) else spec


each_own = pytest.mark.parametrize("spec", SPECS, ids=range(len(SPECS)))
each = pytest.mark.parametrize("spec", EVERY, ids=range(len(EVERY)))


class TestEach:
    @each_own
    @pytest.mark.slow
    def test_input_gradients_match_finite_differences(self, spec, key, x64):
        spec = in_dtype(spec, np.float64)
        params = jx.init(spec, key, dtype=np.float64)
        check_grads(lambda x: forward(spec, params, x, key), (X.astype(np.float64),), 1, eps=1e-6)

    @each_own
    @pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
    @pytest.mark.slow
    def test_half_precision(self, spec, key, dtype):
        params = jx.init(spec, key, dtype=dtype)
        rounded = jax.tree.map(lambda array: array.astype(dtype), jx.init(spec, key))
        # These work some parameters out from the kernel, once that is rounded.
        slack = float(jnp.finfo(dtype).eps) * isinstance(spec, jx.LoRA | jx.WeightNorm)
        chex.assert_trees_all_close(params, rounded, rtol=0, atol=2 * slack, strict=True)
        assert forward(in_dtype(spec, dtype), params, X.astype(dtype), key).dtype == dtype

    @each
    @pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
    @pytest.mark.slow
    def test_a_sharded_batch_changes_nothing(self, spec, key, axis_type, request):
        if axis_type == AxisType.Explicit and spec is ADOPTED["Equinox with statistics"]:
            reason = "JAX cannot differentiate a mapped pmean on explicit axes"
            request.applymarker(pytest.mark.xfail(reason=reason, raises=ValueError))

        @jax.jit
        def grads(params, x, mask):
            return jax.grad(lambda p: jnp.sin(forward(spec, p, x, key, mask)).sum())(params)

        params, mask = jx.init(spec, key), X[..., 0] > -0.5
        expected = grads(params, X, mask)
        with jax.set_mesh(cpu_mesh(axis_type)):
            params = jax.device_put(params, jax.P())
            sharded = grads(params, *jax.device_put((X, mask), jax.P("a")))
        chex.assert_trees_all_close(*jax.device_get((sharded, expected)), atol=1e-4)

    @each
    def test_it_lowers_for_every_platform(self, spec, key):
        export = jax.export.export(jax.jit(forward), platforms=("cpu", "cuda", "tpu"))
        assert "custom_call" not in export(spec, jx.init(spec, key), X, key).mlir_module()

    @each_own
    def test_it_is_a_value(self, spec):
        twins = [
            pickle.loads(pickle.dumps(spec)),
            jax.tree.map(lambda leaf: leaf, spec),
            eval(repr(spec), {**vars(jx.constraints), **vars(jx.initializers), **vars(jx)}),
            jx.from_config(json.loads(json.dumps(jx.to_config(spec), allow_nan=False))),
        ]
        assert {spec, *twins} == {spec}
        assert SPECS.count(spec) == 1


def test_every_public_spec_is_listed():
    public = [getattr(jx, name) for name in jx.__all__]
    bases = (jx.Layer, jx.Wrapper)
    classes = {kind for kind in public if isinstance(kind, type) and issubclass(kind, bases)}
    assert classes - set(bases) == set(map(type, SPECS))


def test_different_specs_have_different_treedefs():
    assert len({jax.tree.structure(spec) for spec in EVERY}) == len(EVERY)
