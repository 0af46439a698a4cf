"""One first call in this process, printed as JSON: `python -m benchmarks.fresh WORKLOAD ARGS`.

WORKLOAD names a function of `benchmarks.workloads`. It prepares the call and returns it, and the
call returns a list of arrays.
"""

import json
import os
import sys
import time

import numpy as np

from benchmarks import workloads


def _memory(field: str) -> int:
    """A line of Linux's account of this process, in bytes."""
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith(field))


def main(workload: str, arguments: str) -> None:
    start = time.perf_counter()
    call = getattr(workloads, workload)(**json.loads(arguments))
    if touched := os.environ.get("TOUCH_MEMORY"):
        np.ones(2**30, np.uint8)
    ready = time.perf_counter()
    idle = _memory("VmRSS") if sys.platform == "linux" and not touched else 0
    arrays = [getattr(array, "block_until_ready", lambda a=array: a)() for array in call()]
    result = {"start": ready - start, "call": time.perf_counter() - ready}
    if idle:
        result |= {"peak": _memory("VmHWM") - idle, "bytes": sum(a.nbytes for a in arrays)}
    print(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
