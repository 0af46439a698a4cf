import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxnet_init as jx


@given(st.lists(st.tuples(st.floats(-1e3, 1e3), st.integers(1, 99)), min_size=1, max_size=9))
def test_it_is_the_weighted_mean(pairs):
    metrics = jx.Metrics()
    for value, count in pairs:
        metrics = metrics.add({"a/b": value}, count=count)
    values, counts = zip(*pairs, strict=True)
    assert metrics.compute()["a/b"] == pytest.approx(np.average(values, weights=counts), abs=1e-3)


def test_arrays_count_their_elements_in_a_scan():
    def step(metrics, row):
        return metrics.add(loss=row.astype(jnp.float16), right=row > 60000), None

    rows = jnp.full((5000, 4), 60000.0).at[:, 0].set(64000)
    metrics, _ = jax.lax.scan(step, jx.Metrics("loss", "right").add(right=np.ones(20000)), rows)
    assert str(metrics) == "loss 6.1e+04, right 0.625"


def test_nothing_added():
    with jax.debug_nans(True):
        metrics = jx.Metrics("loss", "error").add(loss=1.0)
        assert (str(metrics), list(metrics.compute())) == ("loss 1, error: nothing added", ["loss"])
        assert (str(jx.Metrics()), metrics.reset().compute()) == ("nothing added", {})
    assert jnp.isnan(jax.jit(jx.Metrics.compute)(metrics)["error"])
    assert str(metrics.add(loss=np.nan, error=np.nan, count=0)) == str(metrics)
    assert metrics.add(loss=np.inf).add(loss=1).compute()["loss"] == np.inf


def test_bad_input():
    with pytest.raises(ValueError, match="no mean is called 'los'; did you mean 'loss'"):
        jx.Metrics("loss").add(los=1)
    with pytest.raises(ValueError, match=r"count is -1\.0"):
        jx.Metrics().add(loss=1, count=-1)
    with pytest.raises(TypeError, match=r"as in add\(loss="):
        jx.Metrics().add(0.5)
