"""What matters on a GPU or a TPU, as a Markdown table: `python -m benchmarks.accelerator`."""

import functools
import importlib.util
import os
import platform
import statistics
from collections.abc import Iterator
from importlib.metadata import version

from benchmarks import calls, starts
from benchmarks.harness import in_fresh_process

_ROUNDS = 3

type Row = tuple[str, str, str, str]


def _first(workload, rounds: int = _ROUNDS, **arguments) -> dict[str, float]:
    runs = [in_fresh_process(workload, later=3, **arguments) for _ in range(rounds)]
    return {part: statistics.median(run[part] for run in runs) for part in runs[0]}


def _ms(seconds: float) -> str:
    return f"{seconds * 1e3:,.0f} ms" if seconds > 0.01 else f"{seconds * 1e3:.3f} ms"


def _start_rows(work: str, runs: dict[str, dict[str, float]]) -> Iterator[Row]:
    for name, run in runs.items():
        programs = f", {run['programs']:.0f} programs for the device" if "programs" in run else ""
        yield work, name, _ms(run["call"]) + programs, _ms(run["later"])


def rows(machine: dict) -> Iterator[Row]:
    has_torch = machine["platform"] == "gpu" and importlib.util.find_spec("torch")
    for model in ("ResNet-50", "GPT-2"):
        linen = functools.partial(_first, starts.in_linen, model=model)
        runs = {
            "`jx.init`": _first(starts.as_spec, model=model),
            "`jx.linen.init`": linen(how="ours"),
            "Linen, `lazy_init`": linen(how="eager", rounds=1),
            "Linen, `jax.jit`": linen(how="jit", rounds=1),
        }
        if has_torch:
            runs["`torch.nn`"] = _first(starts.in_torch, model=model, device="cuda")
        yield from _start_rows(f"Init of {model}", runs)
    if machine["devices"] > 1:
        nnx = functools.partial(_first, starts.sharded, library="NNX")
        runs = {"`jx.nnx.init`": nnx(how="ours"), "NNX, `jax.jit`": nnx(how="jit", rounds=1)}
        yield from _start_rows("Init of 16 sharded layers", runs)
    for work, times in in_fresh_process(calls.on_accelerator, torch=bool(has_torch)).items():
        yield from ((work, name, "", _ms(seconds)) for name, seconds in times.items())


def main() -> None:
    # This process starts no backend, since a TPU serves one process at a time.
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    machine = in_fresh_process(calls.machine)
    if machine["platform"] == "cpu":
        raise SystemExit("JAX finds no accelerator; install its build for yours, as in jax[cuda13]")
    packages = ", ".join(f"{name} {version(name)}" for name in ("jax", "flax"))
    print(f"{machine['devices']} × {machine['kind']}, {os.process_cpu_count()} host cores")
    print(f"Python {platform.python_version()}, {packages}\n")
    print("| Work | By | First call | Later calls |\n|---|---|---|---|")
    for row in rows(machine):
        print("|", " | ".join(row), "|", flush=True)


if __name__ == "__main__":
    main()
