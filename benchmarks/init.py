"""Init: the first call, later calls, peak memory, and how they grow."""

import functools
import itertools
import math
import statistics

import jax

import jaxnet_init as jx
from benchmarks import workloads
from benchmarks.harness import OURS, first_calls, in_fresh_process, medians, report, verdict


def _title(network: str) -> str:
    shapes = workloads.NETWORKS[network]
    weights = sum(map(math.prod, shapes)) / 1e6
    return f"{network} ({len(shapes)} arrays, {len(set(shapes))} shapes, {weights:.1f} M weights)"


def first() -> None:
    for network in ("widening MLP", "ResNet-50 kernels", "GPT-2 kernels"):
        shapes = workloads.NETWORKS[network]
        contenders = {
            OURS: functools.partial(workloads.ours, shapes=shapes),
            "jaxnet_init under jit": functools.partial(workloads.ours, shapes=shapes, jit=True),
            "Flax NNX": functools.partial(workloads.flax_nnx, shapes=shapes),
            "JAX, jitted": functools.partial(workloads.jitted_jax, shapes=shapes),
            "PyTorch normal_": functools.partial(workloads.pytorch, shapes=shapes),
        }
        targets = {"PyTorch normal_": 1} if "GPT" in network else {"Flax NNX": 40}
        first_calls(f"First init: {_title(network)}", contenders, targets, rounds=3)


def whole_resnet() -> None:
    contenders = {
        OURS: functools.partial(workloads.our_resnet),
        "Flax NNX": functools.partial(workloads.nnx_resnet),
        "Flax Linen, lazy_init": functools.partial(workloads.linen_resnet, jit=False),
        "Flax Linen, jitted": functools.partial(workloads.linen_resnet, jit=True),
    }
    targets = dict.fromkeys(list(contenders)[1:], 30)
    first_calls("First init: all of ResNet-50, with its statistics", contenders, targets)


def later() -> None:
    for network, name in (
        ("wide MLP", "lecun_normal"),
        ("GPT-2 kernels", "lecun_normal"),
        ("GPT-2 kernels", "normal"),
    ):
        shapes = workloads.NETWORKS[network]
        mine, theirs = (
            getattr(module, name)() for module in (jx.initializers, jax.nn.initializers)
        )
        calls = {
            OURS: workloads.ours(shapes, init=mine),
            "jaxnet_init under jit": workloads.ours(shapes, init=mine, jit=True),
            "JAX, jitted": workloads.jitted_jax(shapes, init=theirs),
            "JAX, jitted, Philox key": workloads.jitted_jax(shapes, init=theirs, impl="philox2x32"),
            "PyTorch normal_": workloads.pytorch(shapes),
        }
        targets = {"JAX, jitted": 4, "PyTorch normal_": 2}
        report(f"Later init, {name}: {_title(network)}", medians(calls, 7), targets)


def memory() -> None:
    print("\nPeak memory of a first init, above the idle process")
    networks = ("deep narrow MLP", "ResNet-50 kernels", "GPT-2 kernels")
    for library, network in itertools.product((OURS, "jaxnet_init under jit"), networks):
        run = in_fresh_process(
            workloads.ours, shapes=workloads.NETWORKS[network], jit=library != OURS
        )
        if "peak" not in run:
            print("  measured on Linux only, and without --touch-memory")
            return
        peak, size = run["peak"] / 1e6, run["bytes"] / 1e6
        limit = 1.1 * size + 100
        print(
            f"  {library:<24}{network:<20}{peak:>6.0f} MB for {size:.0f} MB of parameters"
            f"   target {limit:.0f} MB: {verdict(peak <= limit)}"
        )


def scaling() -> None:
    print("\nTen times as much, with a limit of 12× in time and in memory")
    for title, sizes in (
        ("layers", ((1000, 16), (10000, 16))),
        ("weights", ((10, 1000), (10, 3162))),
    ):
        small, large = (
            [in_fresh_process(workloads.flat_stack, layers=n, width=width) for _ in range(3)]
            for n, width in sizes
        )
        for part in (part for part in ("call", "peak") if part in small[0]):
            before, after = (
                statistics.median(run[part] for run in runs) for runs in (small, large)
            )
            unit, scale = ("s", 1) if part == "call" else ("MB", 1e6)
            print(
                f"  {title:<10}{before / scale:>8.2f} to {after / scale:>7.2f} {unit:<3}"
                f"{after / before:>6.1f}×: {verdict(after <= 12 * before)}"
            )
