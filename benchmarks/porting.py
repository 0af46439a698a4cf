"""`port`, and loading and exporting what it found, on SmolLM2."""

import functools
import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks import workloads
from benchmarks.harness import OURS, first_calls, in_fresh_process, verdict

READING = "safetensors alone"


def _ids() -> Any:
    import numpy as np

    return np.random.default_rng(0).integers(3, 40000, (1, 12))


def porting(depth: int, found: str) -> Callable[[], Any]:
    """The first `depth` blocks, from tracing the model to the last check."""
    from transformers import AutoModelForCausalLM

    from examples.smollm2 import REPOSITORY, port_from

    module = AutoModelForCausalLM.from_pretrained(REPOSITORY)
    module.model.layers = module.model.layers[:depth]

    def port() -> list[Any]:
        spec = port_from(module, _ids(), depth=depth)
        Path(found).write_text(json.dumps({"rename": spec.rename, "layout": spec.layout}))
        return []

    return port


def loading(file: str, found: str, dtype: str, out: str | None = None) -> Callable[[], Any]:
    """Into the NNX model, with no PyTorch; or from there to the file `out`."""
    import jax
    from flax import nnx

    import jaxnet_init as jx
    from examples.smollm2 import Llama

    shapes = nnx.eval_shape(lambda: Llama(nnx.Rngs(0)))
    model = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, dtype), shapes)
    spec, key = jx.adopt(lambda model, ids: model(ids), model, _ids()), jax.random.key(0)
    spec = jx.Pretrained(spec, file, **json.loads(Path(found).read_text()))
    if out is None:
        return lambda: jax.tree.leaves(jx.init(spec, key))
    params = jax.block_until_ready(jx.init(spec, key))
    return lambda: list(jx.export(spec, params, file=out).values())


def reading(path: str) -> Callable[[], Any]:
    import ml_dtypes  # noqa: F401  # which gives NumPy its bfloat16

    return workloads.read_file(path)


def port() -> None:
    from huggingface_hub import hf_hub_download

    from examples.smollm2 import REPOSITORY

    file = hf_hub_download(REPOSITORY, "model.safetensors")
    with tempfile.TemporaryDirectory() as folder:
        found, out = f"{folder}/found.json", f"{folder}/model.safetensors"
        times = {n: in_fresh_process(porting, depth=n, found=found)["call"] for n in (3, 15, 30)}
        print("\nPorting SmolLM2:", ", ".join(f"{n} blocks {s:.1f} s" for n, s in times.items()))
        print(f"  limit 30 s: {verdict(times[30] < 30)}")
        print(f"  at most 10× for 10× the depth: {verdict(times[30] < 10 * times[3])}")
        for dtype, width in (("bfloat16", 2), ("float32", 4)):
            load = functools.partial(loading, file=file, found=found, dtype=dtype)
            contenders = {OURS: load, READING: functools.partial(reading, path=file)}
            title = f"Loading SmolLM2's bfloat16 file into NNX, as {dtype}"
            first_calls(title, contenders, {READING: round(1 / 1.5, 2)})
            run = in_fresh_process(loading, **load.keywords)
            written = in_fresh_process(loading, **load.keywords, out=out)
            print(f"  exporting to a file takes {written['call']:.2f} s")
            if "peak" in run:
                _memory("loading", run["peak"], run["bytes"] + 49152 * 576 * width + 1e8)
                _memory("exporting", written["peak"], run["bytes"] + 1e8)


def _memory(work: str, peak: float, limit: float) -> None:
    met = verdict(peak <= limit)
    print(f"  {work} peaks at {peak / 1e6:.0f} MB   limit {limit / 1e6:.0f} MB: {met}")
