"""Run an init function's graph with far less compiling.

An init is mostly key arithmetic, random bits, elementwise operations and constants. NumPy does the
first and the last, shared tile programs do the rest, and one `jit` does whatever is left.
"""

import functools
import math
from collections.abc import Sequence

import jax
import numpy as np
from jax.extend.core import Jaxpr
from jax.extend.core.primitives import convert_element_type_p
from jax.typing import ArrayLike

from jaxnet_init.base.destinations import BATCH_BYTES, Destination, is_host
from jaxnet_init.graph import numpy_ops
from jaxnet_init.graph.jaxprs import Op, Var, needed, read, run, sources
from jaxnet_init.interop.chains import Chains
from jaxnet_init.interop.placement import Placement, by_type, unsplit
from jaxnet_init.interop.unloop import Unlooper
from jaxnet_init.random.counted import Counted
from jaxnet_init.random.routes import Source
from jaxnet_init.random.tiles import draw_whole


class Plan:
    """What is kept between calls of one function."""

    def __init__(self, jaxpr: Jaxpr) -> None:
        self.inputs, ops, self.outputs = Unlooper().graph(jaxpr)
        self.ops = needed(ops, self.outputs)
        self.sources = sources(self.ops, self.outputs)
        self.placement = Placement(self.ops)
        draws = [op for op in self.ops if op.name == "random_bits"]
        self.keys = [op.inputs[0] for op in draws if numpy_ops.counts_up(op)]
        # Writes to a reference inside the function are no effect of the whole, but have an order.
        has_effects = bool(jaxpr.effects) or any(op.eqn.effects for op in ops)
        self.is_for_jit = has_effects or self.placement.is_opaque or bool(draws and not self.keys)
        self.compiled = functools.cache(_compiled)

    def taken(self, args: Sequence[ArrayLike]) -> dict[Var, ArrayLike]:
        """The arguments and constants that the outputs depend on."""
        given = dict(zip(self.inputs, args, strict=True))
        return {var: given[var] if var.constant is None else var.constant for var in self.sources}


def _compiled(
    ops: Sequence[Op], inputs: Sequence[Var], outputs: Sequence[tuple[Var, Destination]]
) -> jax.stages.Wrapped:
    def rest(*args: jax.Array) -> list[jax.Array]:
        values = {var: _typed(arg, var) for var, arg in zip(inputs, args, strict=True)}
        run(ops, values)
        return read(values, (var for var, _ in outputs))

    return jax.jit(rest, out_shardings=[destination for _, destination in outputs])


def _typed(array: jax.Array, var: Var) -> jax.Array:
    """Restore a weak type, which NumPy has no way to hold."""
    if not var.aval.weak_type:
        return array
    return convert_element_type_p.bind(array, new_dtype=array.dtype, weak_type=True, sharding=None)


class Run:
    """One call. Each value is in NumPy if it can be, and else in JAX."""

    def __init__(
        self, plan: Plan, taken: dict[Var, ArrayLike], destinations: Sequence[Destination]
    ) -> None:
        self._plan, self._destinations = plan, destinations
        self._home = next((unsplit(each) for each in destinations if each is not None), None)
        self._known: dict[Var, np.ndarray] = {}
        self._in_jax: dict[Var, ArrayLike] = {}
        self._undrawn: dict[Var, Counted] = {}
        # What the host may hold whole, if that is not where the results stay.
        self._room = math.inf if is_host(self._home) else BATCH_BYTES
        self._store(taken)

    def __contains__(self, var: object) -> bool:
        return var in self._known or var in self._in_jax

    def outputs(self) -> list[jax.Array | Source]:
        """Each output at its destination, or else what it can be made from with no program."""
        plan = self._plan
        self._without_compiling()
        if keys := [var for var in plan.keys if var not in self]:
            # One small program opens the way to their draws.
            drawn = self._by_jit([(var, by_type(var, self._home)) for var in keys])
            self._store(dict(zip(keys, drawn, strict=True)))
            self._without_compiling()
        ready = self._undrawn | self._known
        pairs = list(zip(plan.outputs, self._destinations, strict=True))
        left = {i: (v, to) for i, (v, to) in enumerate(pairs) if v not in ready or v.aval.weak_type}
        results = dict(zip(left, self._by_jit(list(left.values())), strict=True))

        def unmade(var: Var, to: Destination) -> jax.Array | Source:
            return numpy_ops.to_jax(self._known[var], var, to) if var.is_key else ready[var]

        return [results[i] if i in results else unmade(*pair) for i, pair in enumerate(pairs)]

    def _store(self, values: dict[Var, ArrayLike]) -> None:
        for var, value in values.items():
            if numpy_ops.fits_numpy(var):
                self._known[var] = numpy_ops.to_numpy(value, var)
            else:
                self._in_jax[var] = value

    def _without_compiling(self) -> None:
        """Go as far as NumPy and the tiles can. Draws wait for each other, to share their tiles."""
        known, outputs = self._known, self._plan.outputs
        ops = needed(self._plan.ops, outputs, self)
        while ops:
            chains, left = Chains(known), []
            for op in ops:
                is_ready = all(var in known for var in op.inputs)
                if is_ready and (made := numpy_ops.evaluate(op, [known[var] for var in op.inputs])):
                    known.update(zip(op.outputs, made, strict=True))
                elif not chains.take(op):
                    left.append(op)
            self._undrawn |= {var: chains.counted(var) for var in outputs if var in chains}
            ends = [var for var in sources(left, ()) if var in chains]
            self._room -= sum(var.aval.size * var.aval.dtype.itemsize for var in ends)
            if not ends or self._room < 0:
                return
            known.update(zip(ends, draw_whole(list(map(chains.counted, ends))), strict=True))
            ops = left

    def _by_jit(self, outputs: Sequence[tuple[Var, Destination]]) -> list[jax.Array]:
        if not outputs:
            return []
        variables = [var for var, _ in outputs]
        ops = needed(self._plan.ops, variables, self)
        inputs = [var for var in sources(ops, variables) if var.constant is None or var.shape]
        args = [
            numpy_ops.to_jax(self._known[var], var, by_type(var, self._home))
            if var in self._known
            else self._in_jax[var]
            for var in inputs
        ]
        return list(self._plan.compiled(tuple(ops), tuple(inputs), tuple(outputs))(*args))
