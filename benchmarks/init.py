"""Init: the first call, later calls, peak memory, and initializers on their own."""

import functools
import itertools
import math

import jax
from flax import linen

import jaxnet_init as jx
from benchmarks import workloads
from benchmarks.harness import OURS, first_calls, in_fresh_process, medians, report, verdict


def _title(network: str) -> str:
    shapes = workloads.NETWORKS[network]
    weights = sum(map(math.prod, shapes)) / 1e6
    return f"{network} ({len(shapes)} arrays, {len(set(shapes))} shapes, {weights:.1f} M weights)"


def first() -> None:
    for network in ("widening MLP", "ResNet-50 kernels"):
        shapes = workloads.NETWORKS[network]
        contenders = {
            OURS: functools.partial(workloads.ours, shapes=shapes),
            "jaxnet_init under jit": functools.partial(workloads.ours, shapes=shapes, jit=True),
            "Flax NNX": functools.partial(workloads.flax_nnx, shapes=shapes),
            "JAX, jitted": functools.partial(workloads.jitted_jax, shapes=shapes),
            "PyTorch normal_": functools.partial(workloads.pytorch, shapes=shapes),
        }
        first_calls(f"First init: {_title(network)}", contenders, {"Flax NNX": 40})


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
        targets = {"JAX, jitted": 4, "PyTorch normal_": 1.5}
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


def initializers() -> None:
    key, keys = jax.random.key(0), jax.random.split(jax.random.key(0), 16)
    interfaces = {
        "eager": lambda init, shape: functools.partial(init, key, shape),
        "jit": lambda init, shape: functools.partial(jax.jit(lambda k: init(k, shape)), key),
        "vmap": lambda init, shape: functools.partial(jax.vmap(lambda k: init(k, shape)), keys),
        "Linen": lambda init, shape: functools.partial(
            linen.Dense(shape[1], kernel_init=init).init, key, jax.numpy.ones(shape[0])
        ),
    }
    print("\nOne initializer, later calls: JAX's time over ours (ours in ms)")
    print(f"  {'':<30}" + "".join(f"{interface:>18}" for interface in interfaces))
    for name in ("lecun_normal", "normal", "he_uniform", "orthogonal"):
        pair = {OURS: getattr(jx.initializers, name)(), "JAX": getattr(jax.nn.initializers, name)()}
        for shape in ((8, 32), (333, 777), (50021, 7)):
            line = f"  {f'{name} {shape}':<30}"
            for call in interfaces.values():
                times = medians({who: call(init, shape) for who, init in pair.items()}, 9)
                line += f"{times['JAX'] / times[OURS]:>8.1f}× ({times[OURS] * 1e3:>6.2f})"
            print(line, flush=True)
