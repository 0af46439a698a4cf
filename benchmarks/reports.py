"""What looking costs: `diagnose`, `layer_stats` and `summary`."""

from functools import partial
from statistics import median

import jax
import optax

import jaxnet_init as jx
from benchmarks import workloads
from benchmarks.harness import OURS, in_fresh_process, medians, report, verdict

NETWORKS = ("MLP, 16 layers of 128", "MLP, 8 layers of 1,024", "ResNet-50", "GPT", "1,000 tanh")


def diagnose() -> None:
    for name in NETWORKS:
        call = partial(workloads.looked_at, name=name)
        ways = {
            OURS: partial(call, look=True),
            "of a function": partial(call, look=True, as_function=True),
            "gradient step": partial(call, look=False),
        }
        runs = {
            way: [in_fresh_process(each.func, **each.keywords) for _ in range(3)]
            for way, each in ways.items()
        }
        print(f"\ndiagnose, beside a step of gradient descent: {name}")
        for title, part, limit in (("first call", "call", 2), ("peak memory", "peak", 2)):
            _multiples(title, {way: median(r[part] for r in runs[way]) for way in ways}, limit)
        _multiples("later calls", medians({way: make() for way, make in ways.items()}, 15), 3)


def _multiples(title: str, costs: dict[str, float], limit: float) -> None:
    spec, function, step = costs.values()
    met = verdict(max(spec, function) <= limit * step)
    ratios = f"spec {spec / step:.2f}×, function {function / step:.2f}×"
    print(f"  {title:<14}{ratios}   limit {limit}×: {met}")


def layer_stats() -> None:
    for name in NETWORKS:
        times = medians(_steps(*workloads.classifier(name)), 21)
        targets = {"training step": round(1 / 1.15, 2) if name == "GPT" else 0.8}
        report(f"A training step with grad_with_stats: {name}", times, targets)


def _steps(net, params, state, x, loss):
    tx, options = optax.adamw(1e-3), {"key": jax.random.key(0), "train": True}

    def objective(params, state, x):
        output, state = jx.apply_with_state(net, params, state, x, **options)
        return loss(output), state

    @partial(jax.jit, static_argnums=0)
    def step(how, params, moments, state, x):
        stats = None
        if how == OURS:
            _, grads, new, stats = jx.grad_with_stats(
                net, params, x, loss=loss, state=state, **options
            )
        else:
            grads, new = jax.grad(objective, has_aux=True)(params, state, x)
        if how == "with layer_stats beside it":
            stats = jx.layer_stats(net, params, x, loss=loss, state=state, **options)
        updates, moments = tx.update(grads, moments, params)
        return optax.apply_updates(params, updates), moments, new, stats

    ways = (OURS, "training step", "with layer_stats beside it")
    return {how: partial(step, how, params, tx.init(params), state, x) for how in ways}


def summary() -> None:
    run = in_fresh_process(workloads.large_summary)
    grown = f", and the process grew by {run['peak'] / 1e6:.0f} MB" if "peak" in run else ""
    print(
        f"\nThe summary of 1.6 B parameters in 48 blocks took {run['call']:.2f} s{grown}"
        f"   target 1 s: {verdict(run['call'] < 1)}"
    )
