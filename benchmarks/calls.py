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
    return times | {"`sparse`, 4,096 × 4,096": medians(calls, 3)} | _attention()


def _attention() -> dict[str, dict[str, float]]:
    import jax
    import jax.numpy as jnp

    import jaxnet_init as jx
    from benchmarks.harness import medians

    spec = jx.MultiHeadAttention(1024, 16, num_kv_heads=4, rope_theta=1e4, causal=True)
    params, x = jx.init(spec, jax.random.key(0)), jnp.ones((4, 4096, 1024))

    @jax.jit
    @jax.grad
    def grads(params, spec, x):
        return jx.apply(jx.ComputeDtype(jx.Repeat(spec, 1), jnp.bfloat16), params, x).sum()

    params = jax.tree.map(lambda array: array[None], params)
    specs = {"`jx.MultiHeadAttention`": spec, "With `fused=False`": spec.replace(fused=False)}
    calls = {name: functools.partial(grads, params, each, x) for name, each in specs.items()}
    return {"Gradient of causal attention in bfloat16, 4 × 4,096 × 1,024": medians(calls, 11)}


def _in_torch(shape, function):
    import torch

    x = torch.randn(shape, device="cuda")
    return lambda: (function(torch.nn, x), torch.cuda.synchronize())
