"""One first call in this process, printed as JSON: `python -m benchmarks.fresh WORKLOAD ARGS`.

WORKLOAD is `module:function`. It prepares the call and returns it, and the call returns a list of
arrays. If it returns a dict instead, that is printed.
"""

import json
import os
import pkgutil
import statistics
import sys
import time
from collections.abc import Callable

import numpy as np


def _memory(field: str) -> int:
    """A line of Linux's account of this process, in bytes."""
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith(field))


def _seconds(call: Callable[[], list]) -> tuple[float, list]:
    start = time.perf_counter()
    arrays = [getattr(array, "block_until_ready", lambda a=array: a)() for array in call()]
    return time.perf_counter() - start, arrays


def _measure(call: Callable[[], list], later: int) -> dict[str, float]:
    programs = []

    def count(event: str, _: float, fun_name: str = "") -> None:
        # The host's tile programs run on its CPU, whatever the destination.
        if event.endswith("backend_compile_duration") and fun_name != "jit(rows)":
            programs.append(fun_name)

    if jax := sys.modules.get("jax"):
        jax.monitoring.register_event_duration_secs_listener(count)
    if touched := os.environ.get("TOUCH_MEMORY"):
        np.ones(2**30, np.uint8)
    idle = _memory("VmRSS") if sys.platform == "linux" and not touched else 0
    first, arrays = _seconds(call)
    result = {"call": first} | ({"programs": len(programs)} if jax else {})
    if idle and not later:
        result |= {"peak": _memory("VmHWM") - idle, "bytes": sum(a.nbytes for a in arrays)}
    if later:
        result["later"] = statistics.median(_seconds(call)[0] for _ in range(later))
    return result


def main(workload: str, arguments: str) -> None:
    start, options = time.perf_counter(), json.loads(arguments)
    later = options.pop("later", 0)
    result = pkgutil.resolve_name(workload)(**options)
    if callable(result):
        result = {"start": time.perf_counter() - start} | _measure(result, later)
    print(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
