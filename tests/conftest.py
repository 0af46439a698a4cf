import gc
import os

import jax
import pytest
from hypothesis import settings

os.environ["KERAS_BACKEND"] = "jax"
# The hub's client overflows on a timeout that is longer than the system can wait, about 24 days.
if int(os.environ.get("HF_HUB_ETAG_TIMEOUT", 0)) > 10**6:
    os.environ["HF_HUB_ETAG_TIMEOUT"] = str(10**6)
jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")
# Accelerators otherwise multiply float32 at lower precision than the references do.
jax.config.update("jax_default_matmul_precision", "highest")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


# JAX's caches hold millions of objects, and collections would go over them again and again.
gc.set_threshold(100_000, 20, 1000)


@pytest.fixture(autouse=True)
def in_the_checkout(monkeypatch, request):
    """Stored specs name their weight file from there."""
    monkeypatch.chdir(request.config.rootpath)


@pytest.fixture
def key():
    return jax.random.key(7)


@pytest.fixture(scope="module")
def quick_compiles():
    """For modules that compile hundreds of tiny programs."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)
    jax.clear_caches()  # these programs round differently


@pytest.fixture
def users_settings():
    """JAX's default promotion rules, which other libraries need."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def compiles():
    """A list that gains the name of each program that XLA compiles."""
    names = []

    def listen(event, duration, fun_name=None):
        if event.endswith("backend_compile_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield names
    jax.monitoring.unregister_event_duration_listener(listen)
