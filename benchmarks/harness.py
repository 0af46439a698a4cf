"""Timing and printing."""

import json
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax

OURS = "jaxnet_init"


def seconds(call: Callable[[], Any]) -> float:
    """Time one call, to the end of its work but without freeing its result."""
    start = time.perf_counter()
    result = jax.block_until_ready(call())  # noqa: F841
    return time.perf_counter() - start


def medians(
    calls: Mapping[str, Callable[[], Any]], rounds: int, *, in_a_row: int = 1
) -> dict[str, float]:
    """Warm each call up, then time them in turn, so that they share the machine's moods.

    Each turn makes a call `in_a_row` times, and the last one counts.
    """
    times: dict[str, list[float]] = {name: [] for name in calls}
    order = random.Random(0)  # a call inherits the cache and the heap of the one before it
    for _ in range(rounds + 2):
        for name in order.sample(list(calls), len(calls)):
            times[name].append([seconds(calls[name]) for _ in range(in_a_row)][-1])
    return {name: statistics.median(samples[2:]) for name, samples in times.items()}


def in_fresh_process(workload: Callable[..., Any], **arguments: Any) -> dict[str, float]:
    """Run one measurement of `benchmarks.fresh`. `later=n` also times that many later calls."""
    name = f"{workload.__module__}:{workload.__name__}"
    command = [sys.executable, "-m", "benchmarks.fresh", name, json.dumps(arguments)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def first_calls(
    title: str,
    contenders: Mapping[str, Any],
    targets: Mapping[str, float] = {},
    limits: Mapping[str, float] = {},
    rounds: int = 5,
) -> dict[str, float]:
    """Report the median first call of each `functools.partial` of a workload."""
    runs = [
        {name: in_fresh_process(each.func, **each.keywords) for name, each in contenders.items()}
        for _ in range(rounds)
    ]
    call, start = (
        {name: statistics.median(run[name][part] for run in runs) for name in contenders}
        for part in ("call", "start")
    )
    report(title, call, targets, limits)
    print("  not counted, set-up:", ", ".join(f"{k} {time:.2f} s" for k, time in start.items()))
    return call


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"


def report(
    title: str,
    times: Mapping[str, float],
    targets: Mapping[str, float] = {},
    limits: Mapping[str, float] = {},
) -> None:
    """Print each time, its ratio to ours, and whether that meets its target or limit."""
    print(f"\n{title}")
    for name, time_taken in times.items():
        ratio = time_taken / times[OURS]
        line = f"  {name:<28}{time_taken * 1e3:>11.3f} ms{ratio:>8.2f}×"
        if name in targets:
            line += f"   target {targets[name]}×: {verdict(ratio >= targets[name])}"
        if name in limits:
            line += f"   limit {limits[name]}×: {verdict(ratio <= limits[name])}"
        print(line, flush=True)
