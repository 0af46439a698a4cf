"""First inits of whole models: on a mesh, and beside PyTorch."""

from functools import partial

from benchmarks import starts
from benchmarks.harness import OURS, first_calls, in_fresh_process, report, verdict

_DEVICES = 4
_on_mesh = partial(starts.sharded, simulated=_DEVICES)


def mesh() -> None:
    title = f"16 sharded layers on {_DEVICES} simulated devices"
    for library in ("NNX", "Linen"):
        call = partial(_on_mesh, library=library)
        contenders = {
            OURS: partial(call, how="ours"),
            "jaxnet_init, as a spec": partial(_on_mesh, library="spec", how="ours"),
            "eager": partial(call, how="eager"),
            "jax.jit": partial(call, how="jit"),
        }
        targets = {"eager": 20, "jax.jit": 20}
        times = first_calls(f"First init: {title}, {library}", contenders, targets, rounds=3)
        ratio = min(times["eager"], times["jax.jit"]) / times["jaxnet_init, as a spec"]
        print(f"  the spec leads the faster peer {ratio:.1f}×   target 30×: {verdict(ratio >= 30)}")
    later = {
        name: in_fresh_process(starts.sharded, later=21, library=at, how=how, simulated=_DEVICES)
        for name, (at, how) in {
            OURS: ("spec", "ours"),
            "jx.nnx.init": ("NNX", "ours"),
            "jx.linen.init": ("Linen", "ours"),
            "NNX, jax.jit": ("NNX", "jit"),
            "Linen, jax.jit": ("Linen", "jit"),
        }.items()
    }
    targets = {"NNX, jax.jit": 2, "Linen, jax.jit": 2}
    report(f"Later init: {title}", {name: run["later"] for name, run in later.items()}, targets)


def beside_torch() -> None:
    for model in ("ResNet-50", "GPT-2"):
        contenders = {
            OURS: partial(starts.as_spec, model=model),
            "jx.linen.init": partial(starts.in_linen, model=model, how="ours"),
            "torch.nn": partial(starts.in_torch, model=model, device="cpu"),
        }
        first_calls(f"First init: all of {model}", contenders)
