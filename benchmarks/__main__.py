"""Run the benchmarks: all of them, or those named."""

import argparse
import os
import platform
from importlib.metadata import version

import cpuinfo
import jax

from benchmarks import (
    adopted,
    depth,
    destinations,
    dropout,
    foreign,
    init,
    language,
    networks,
    pieces,
    porting,
    reports,
    transfer,
    tuning,
    weights,
)
from benchmarks.sweep import dropouts, initializers, layers, queries
from benchmarks.zoo import score

BENCHMARKS = {
    "dropout": dropout.dropout,
    "step": dropout.step,
    "first": init.first,
    "later": init.later,
    "mesh": destinations.mesh,
    "beside-torch": destinations.beside_torch,
    "memory": init.memory,
    "scaling": init.scaling,
    "initializers": initializers.initializers,
    "dropouts": dropouts.dropouts,
    "layers": layers.layers,
    "queries": queries.queries,
    "resnet-init": init.whole_resnet,
    "resnet": networks.resnet_step,
    "gpt": networks.gpt_step,
    "tagger": networks.tagger_step,
    "repeat": networks.repeat,
    "generate": language.generation,
    "llama": language.training,
    "pieces": pieces.pieces,
    "window": language.window,
    "load": weights.load,
    "port": porting.port,
    "mup": tuning.mup,
    "transfer": transfer.transfer,
    "lora": tuning.lora,
    "rules": weights.rules,
    "fast-init": foreign.fast_init,
    "modules": foreign.modules,
    "adopt": adopted.large,
    "adopted-step": adopted.step,
    "depth": depth.depth,
    "diagnose": reports.diagnose,
    "stats": reports.layer_stats,
    "summary": reports.summary,
    "zoo": score.zoo,
    "zoo-harm": score.harm,
}

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("names", nargs="*", metavar="name", help=", ".join(BENCHMARKS))
parser.add_argument(
    "--touch-memory",
    action="store_true",
    help="before each first call, fill and free 1 GB: a virtual machine may have handed its free "
    "pages back to the host. Peak memory is then not measured",
)
options = parser.parse_args()
names = options.names or list(BENCHMARKS)
os.environ["TOUCH_MEMORY"] = "1" if options.touch_memory else ""
if unknown := set(names) - set(BENCHMARKS):
    parser.error(f"no benchmark is called {min(unknown)!r}; choose from {', '.join(BENCHMARKS)}")

# A first call that found its programs on disk would not be a first call.
os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
jax.config.update("jax_enable_compilation_cache", False)

cpu = cpuinfo.get_cpu_info()
vectors = next((flag for flag in ("avx512f", "avx2", "asimd") if flag in cpu.get("flags", ())), "")
device = jax.devices()[0].device_kind
print(f"{cpu.get('brand_raw')} {vectors}, {os.cpu_count()} cores; JAX runs on {device}")
packages = ", ".join(f"{name} {version(name)}" for name in ("jax", "flax", "torch", "numpy"))
print(f"Python {platform.python_version()}, {packages}; PyTorch runs on the CPU")
print("Each ratio is that row's time over jaxnet_init's.")
for name in names:
    BENCHMARKS[name]()
