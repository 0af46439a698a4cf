"""Workloads that take their own measurements in a fresh process, and return them."""

import functools
from typing import Any


def machine() -> dict[str, Any]:
    import jax

    device = jax.devices()[0]
    return {"platform": device.platform, "kind": device.device_kind, "devices": jax.device_count()}


def on_accelerator(torch: bool) -> dict[str, dict[str, float]]:
    """Later calls of alpha dropout and of `sparse`, each to the end of its work."""
    import jax

    import jaxnet_init as jx
    from benchmarks.alpha import RATE, usual_alpha_dropout
    from benchmarks.harness import medians

    key, times = jax.random.key(0), {}
    usual = jax.jit(lambda key, x: usual_alpha_dropout(key, x, RATE))
    for shape in ((8, 32), (4096, 1024), (16384, 16384)):
        x = jax.random.normal(key, shape)
        calls = {
            "`jx.alpha_dropout`": functools.partial(jx.alpha_dropout, key, x, RATE),
            "JAX by hand, jitted": functools.partial(usual, key, x),
        }
        if torch:
            calls["PyTorch"] = _in_torch(
                shape, lambda nn, x: nn.functional.alpha_dropout(x, RATE, True)
            )
        times[f"Alpha dropout, {shape[0]:,} × {shape[1]:,}"] = medians(calls, 41, in_a_row=3)
    calls = {
        "`jx.initializers.sparse`": functools.partial(
            jx.initializers.sparse(0.9), key, (4096, 4096)
        )
    }
    if torch:
        calls["PyTorch"] = _in_torch((4096, 4096), lambda nn, x: nn.init.sparse_(x, 0.9))
    return times | {"`sparse`, 4,096 × 4,096": medians(calls, 3)}


def _in_torch(shape, function):
    import torch

    x = torch.randn(shape, device="cuda")
    return lambda: (function(torch.nn, x), torch.cuda.synchronize())
