"""One first init in this process, printed as JSON: `python -m benchmarks.fresh LIBRARY NETWORK`."""

import functools
import json
import sys
import time

from benchmarks import workloads

LIBRARIES = {
    "jaxnet_init": workloads.ours,
    "jaxnet_init under jit": functools.partial(workloads.ours, jit=True),
    "Flax NNX": workloads.flax_nnx,
    "JAX, jitted": workloads.jitted_jax,
    "PyTorch normal_": workloads.pytorch,
}


def _memory(field: str) -> int:
    """A line of Linux's account of this process, in bytes."""
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith(field))


def main(library: str, network: str) -> None:
    start = time.perf_counter()
    init = LIBRARIES[library](workloads.NETWORKS[network])
    ready = time.perf_counter()
    idle = _memory("VmRSS") if sys.platform == "linux" else 0
    arrays = [getattr(array, "block_until_ready", lambda a=array: a)() for array in init()]
    result = {"start": ready - start, "init": time.perf_counter() - ready}
    if idle:
        result |= {"peak": _memory("VmHWM") - idle, "bytes": sum(a.nbytes for a in arrays)}
    print(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
