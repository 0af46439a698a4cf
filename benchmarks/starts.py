"""Whole models, and each library's way to start them on JAX's default device or on a mesh."""

import contextlib
import functools
import itertools
from collections.abc import Callable
from typing import Any

from benchmarks.workloads import NETWORKS

type Start = Callable[[], Any]

GPT2 = (50257, 1024, 768, 12, 12, 0.1)
# 16 layers, no two of one shape.
_WIDTHS = list(itertools.pairwise(range(256, 1344, 64)))


def as_spec(model: str) -> Start:
    import jax

    import jaxnet_init as jx
    from examples.gpt import gpt
    from examples.resnet import resnet

    key, build = (
        jax.random.key(0),
        resnet if model == "ResNet-50" else functools.partial(gpt, *GPT2),
    )
    return lambda: jax.tree.leaves((jx.init(net := build(), key), jx.init_state(net)))


def in_linen(model: str, how: str) -> Start:
    import jax
    import numpy as np

    import jaxnet_init as jx
    from benchmarks import flax_twins as twins

    key, net, x = jax.random.key(0), twins.GPT(*GPT2, scanned=False), np.ones((1, 16), np.int32)
    if model == "ResNet-50":
        net, x = twins.ResNet(), np.ones((1, 64, 64, 3), np.float32)
    lazy = functools.partial(net.lazy_init, key, jax.ShapeDtypeStruct(x.shape, x.dtype))
    ours = functools.partial(jx.linen.init, net, key, x)
    run = {"ours": ours, "jit": functools.partial(jax.jit(net.init), key, x), "eager": lazy}[how]
    return lambda: jax.tree.leaves(run())


def in_torch(model: str, device: str) -> Start:
    """Building the same `torch.nn` layers, each with its default initialisation."""
    import torch
    from torch import nn

    def resnet() -> list[nn.Module]:
        *kernels, head = NETWORKS["ResNet-50 kernels"]
        convs = [nn.Conv2d(*shape[2:], shape[:2], bias=False) for shape in kernels]
        return [*convs, *(nn.BatchNorm2d(shape[-1]) for shape in kernels), nn.Linear(*head)]

    def gpt() -> list[nn.Module]:
        vocabulary, context, width, heads, depth, _ = GPT2
        blocks = [nn.TransformerEncoderLayer(width, heads, 4 * width) for _ in range(depth)]
        tables = [nn.Embedding(rows, width) for rows in (vocabulary, context)]
        return [*tables, *blocks, nn.LayerNorm(width)]

    def start() -> list[torch.Tensor]:
        with torch.device(device):
            net = nn.ModuleList(resnet() if model == "ResNet-50" else gpt())
        torch.get_device_module(device).synchronize()
        return list(net.state_dict().values())

    torch.empty(1, device=device)  # as making a key starts JAX's backend
    return start


def sharded(library: str, how: str, simulated: int = 0) -> Start:
    """16 dense layers, split by their outputs over all devices or this many simulated ones."""
    import jax
    import numpy as np
    from flax import linen as nn
    from flax import nnx

    import jaxnet_init as jx

    if simulated:
        jax.config.update("jax_num_cpu_devices", simulated)
    devices = jax.devices("cpu" if simulated else None)
    mesh, key = jax.sharding.Mesh(devices, ("model",)), jax.random.key(0)
    lecun, names = nn.initializers.lecun_normal(), (None, "model")

    def make(rngs: nnx.Rngs) -> nnx.Module:
        kernel_init = nnx.with_partitioning(lecun, names)
        return nnx.List([nnx.Linear(*w, kernel_init=kernel_init, rngs=rngs) for w in _WIDTHS])

    kernel_init = nn.with_partitioning(lecun, names)
    net = nn.Sequential([nn.Dense(width, kernel_init=kernel_init) for _, width in _WIDTHS])
    x = np.ones((1, _WIDTHS[0][0]), np.float32)
    spec = jx.Sequential(*(jx.Dense(*each) for each in _WIDTHS))
    split, whole = jax.NamedSharding(mesh, jax.P(*names)), jax.NamedSharding(mesh, jax.P())
    layers = {f"layers_{index}": {"kernel": split, "bias": whole} for index in range(len(_WIDTHS))}
    linen_jit = jax.jit(net.init, out_shardings={"params": layers})
    nnx_jit = jax.jit(lambda key: make(nnx.Rngs(key)))
    run = {
        ("spec", "ours"): lambda: jx.init(spec, key, sharding={"*/kernel": split}),
        ("NNX", "ours"): lambda: jx.nnx.init(make, key),
        ("NNX", "jit"): lambda: nnx_jit(key),
        ("NNX", "eager"): lambda: make(nnx.Rngs(key)),
        ("Linen", "ours"): lambda: jx.linen.init(net, key, x),
        ("Linen", "jit"): lambda: linen_jit(key, x),
        ("Linen", "eager"): lambda: jax.device_put(net.init(key, x), {"params": layers}),
    }[library, how]

    def start() -> Any:
        with contextlib.nullcontext() if library == "spec" else jax.set_mesh(mesh):
            return jax.tree.leaves(run())

    return start
