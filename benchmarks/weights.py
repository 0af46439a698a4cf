"""Loading pretrained weights, and what rules and presets add to an init."""

import functools
import tempfile
from pathlib import Path

import jax
import numpy as np
from safetensors.numpy import load_file, save_file

import jaxnet_init as jx
from benchmarks import workloads
from benchmarks.harness import OURS, first_calls, in_fresh_process, medians, report, verdict
from examples.distilgpt2 import distilgpt2

READING = "safetensors alone"


def load() -> None:
    net, key = distilgpt2(), jax.random.key(0)
    path, target = net.source.path, {READING: round(1 / 1.5, 2)}
    contenders = {
        OURS: functools.partial(workloads.our_distilgpt2),
        READING: functools.partial(workloads.read_file, path=path),
    }
    first_calls("Loading DistilGPT2: first call", contenders, target)
    calls = {OURS: lambda: jx.init(net, key), READING: lambda: load_file(path)}
    report("Loading DistilGPT2: later calls", medians(calls, 7), target)
    if "peak" in (run := in_fresh_process(workloads.our_distilgpt2)):
        largest = 4 * max(param.size for param in jx.describe(net).values())
        peak, limit = run["peak"] / 1e6, (run["bytes"] + largest) / 1e6 + 100
        print(f"  peak memory {peak:.0f} MB   target {limit:.0f} MB: {verdict(peak <= limit)}")

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "linear.safetensors"
        save_file({f"{i}.weight": np.ones((4096, 2048), np.float32) for i in range(8)}, path)
        stack = jx.Repeat(jx.Dense(2048, 4096, use_bias=False), 8)
        net = jx.Pretrained(stack, path, layout="torch")
        report("Loading and transposing 8 kernels of 2048 × 4096", medians(calls, 7))


def rules() -> None:
    contenders = {OURS: functools.partial(workloads.our_resnet)} | {
        f"with {name}": functools.partial(workloads.our_resnet, rules=name)
        for name in ("three rules", "torch", "keras", "he", "fixup", "gpt2")
    }
    first_calls(
        "First init of ResNet-50: default initializers, then rules and presets",
        contenders,
        limits=dict.fromkeys(list(contenders)[1:], 1.1),
        rounds=11,
    )
    contenders = {
        OURS: functools.partial(workloads.deep_stack, preset=False),
        "with critical": functools.partial(workloads.deep_stack, preset=True),
    }
    title = "First init of 1,000 orthogonal layers of 64: set by hand, then by the preset"
    first_calls(title, contenders, limits={"with critical": 1.1})
