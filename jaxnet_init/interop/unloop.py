"""A scan that only draws each step's parameters is a `vmap`, which needs no program."""

import jax
from jax.extend.core import JaxprEqn, jaxprs_in_params

from jaxnet_init.graph.jaxprs import Op, Var, Walker, needed, read, run, sources, trace

_XLAS_KEYS = [jax.random.key_dtype(impl) for impl in ("rbg", "unsafe_rbg")]


class Unlooper(Walker):
    """Turns the outputs of a scan that do not depend on its carry into those of a `vmap`."""

    def emit(self, op: Op, ops: list[Op]) -> list[Var]:
        results = list(super().emit(op, ops))
        if op.name != "scan":
            return results
        (body,), (consts, carries) = op.bodies, op.scan_layout()
        carried = set(op.carries())
        for inner in body.ops:
            if not (carried.isdisjoint(inner.inputs) and _maps_alike(inner.eqn)):
                carried.update(inner.outputs)
        free = {i: y for i, y in enumerate(body.outputs) if i >= carries and y not in carried}
        if not (free and op.params["length"]):
            return results
        steps = needed(body.ops, free.values())
        used = set(sources(steps, free.values()))
        taken = [i for i, var in enumerate(body.inputs) if var in used]

        def step(*args: jax.Array) -> list[jax.Array]:
            values = {body.inputs[i]: arg for i, arg in zip(taken, args, strict=True)}
            run(steps, values)
            return read(values, free.values())

        axes = tuple(None if i < consts else 0 for i in taken)
        mapped = jax.vmap(step, axes, axis_size=op.params["length"])
        inputs = [op.inputs[i] for i in taken]
        try:
            jaxpr = trace(mapped, *(var.aval for var in inputs))
        except NotImplementedError:  # a user's primitive needs no rule for `vmap`
            return results
        for index, var in zip(free, self.inline(jaxpr, inputs, ops, op.calls), strict=True):
            results[index] = var
        return results


def _maps_alike(eqn: JaxprEqn) -> bool:
    """Whether `vmap` gives what a loop does. It changes a callback's calls, and XLA's own bits."""
    dtypes = (getattr(var.aval, "dtype", None) for var in eqn.invars)
    return not (
        eqn.effects
        or "vmap_method" in eqn.params
        or eqn.primitive.name.startswith("rng_")
        or any(dtype in _XLAS_KEYS for dtype in dtypes)
    ) and all(_maps_alike(each) for inner in jaxprs_in_params(eqn.params) for each in inner.eqns)
