"""Another library's init function, with far less compiling.

An init is mostly key arithmetic, random bits, elementwise operations and constants. NumPy does the
first and the last, shared tile programs do the rest, and one `jit` does whatever is left.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params
from jax.extend.core.primitives import convert_element_type_p
from jax.typing import ArrayLike

from jaxnet_init.base import checks
from jaxnet_init.base.arrays import Arrays
from jaxnet_init.base.host import home_of, host_copy, on_host
from jaxnet_init.base.types import PyTree
from jaxnet_init.graph import numpy_ops
from jaxnet_init.graph.jaxprs import Op, Var, Walker, needed, read, run, sources, trace
from jaxnet_init.interop.tiles import Draws

_XLAS_KEYS = [jax.random.key_dtype(impl) for impl in ("rbg", "unsafe_rbg")]


def fast_init(fn: Callable[..., PyTree], *args: PyTree) -> PyTree:
    """Return what `jax.jit(fn)(*args)` does, to rounding, and sooner if `fn` draws parameters.

    The gain is on one CPU device. Under a trace, on a mesh or an accelerator, or if `fn` has side
    effects or places arrays, this is `jax.jit`. Outputs that are not arrays, such as the flags and
    functions in an Equinox model, stay as they are.

    >>> def init(key):
    ...     return [jax.random.normal(k, (n, n)) for n, k in enumerate(jax.random.split(key), 2)]
    >>> fast, jitted = jx.fast_init(init, jax.random.key(0)), jax.jit(init)(jax.random.key(0))
    >>> bool(jnp.allclose(fast[1], jitted[1]))
    True
    """
    if not callable(fn):
        raise TypeError(f"fn is {checks.brief(fn)}; pass a function, such as model.init")
    leaves, jitted = jax.tree.leaves(args), _jitted(fn)
    if on_host(*leaves):
        with jax.disable_jit(False):  # or loops would unroll
            traced = jitted.trace(*args)
        if (plan := _PLANS.get(traced.jaxpr)) is None:
            plan = _PLANS[traced.jaxpr] = _Plan(traced.jaxpr)
        if not plan.is_for_jit:
            return jax.tree.unflatten(traced.out_tree, _Run(plan, leaves).outputs()).tree()
    return jitted(*args).tree()


_JITTED: weakref.WeakKeyDictionary[Callable[..., PyTree], jax.stages.Wrapped] = (
    weakref.WeakKeyDictionary()
)


def _jitted(fn: Callable[..., PyTree]) -> jax.stages.Wrapped:
    """`fn` with only arrays as outputs. As under `jit`, a trace lasts as long as it does."""
    if fn not in _JITTED:
        alive = weakref.proxy(fn)
        _JITTED[fn] = jax.jit(lambda *args: Arrays.of(alive(*args)))
    return _JITTED[fn]


class _Unlooper(Walker):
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


class _Plan:
    """What is kept between calls of one function."""

    def __init__(self, jaxpr: Jaxpr) -> None:
        walker = _Unlooper()
        self.inputs, ops, self.outputs = walker.graph(jaxpr)
        self.ops = needed(ops, self.outputs)
        self.sources = sources(self.ops, self.outputs)
        draws = [op for op in self.ops if op.name == "random_bits"]
        self.keys = [op.inputs[0] for op in draws if numpy_ops.counts_up(op)]
        # Writes to a reference inside the function are no effect of the whole, but have an order.
        has_effects = bool(jaxpr.effects) or any(op.eqn.effects for op in ops)
        self.is_for_jit = has_effects or walker.saw_placement or bool(draws and not self.keys)
        self.compiled = functools.cache(_compiled)


_PLANS: weakref.WeakKeyDictionary[Jaxpr, _Plan] = weakref.WeakKeyDictionary()


def _compiled(
    ops: Sequence[Op], inputs: Sequence[Var], outputs: Sequence[Var]
) -> jax.stages.Wrapped:
    def rest(*args: jax.Array) -> list[jax.Array]:
        values = {var: _typed(arg, var) for var, arg in zip(inputs, args, strict=True)}
        run(ops, values)
        return read(values, outputs)

    return jax.jit(rest)


def _typed(array: jax.Array, var: Var) -> jax.Array:
    """Restore a weak type, which NumPy has no way to hold."""
    if not var.aval.weak_type:
        return array
    return convert_element_type_p.bind(array, new_dtype=array.dtype, weak_type=True, sharding=None)


class _Run:
    """One call. Each value is in NumPy if it can be, and else in JAX."""

    def __init__(self, plan: _Plan, args: Sequence[ArrayLike]) -> None:
        self._plan, self._device = plan, home_of(*args)
        self._known: dict[Var, np.ndarray] = {}
        self._in_jax: dict[Var, Any] = {}
        self._unshared: dict[int, int] = {}
        given = dict(zip(plan.inputs, args, strict=True))
        self._store({var: given.get(var, var.constant) for var in plan.sources})

    def __contains__(self, var: object) -> bool:
        return var in self._known or var in self._in_jax

    def outputs(self) -> list[jax.Array]:
        plan = self._plan
        self._without_compiling()
        if keys := [var for var in plan.keys if var not in self]:
            self._store(self._by_jit(keys))  # one small program opens the way to their draws
            self._without_compiling()
        rest = self._by_jit([v for v in plan.outputs if v not in self._known or v.aval.weak_type])

        def output(var: Var) -> jax.Array:
            if var not in rest:
                return numpy_ops.to_jax(self._own(self._known[var]), var, self._device)
            if var.aval.dtype == jax.dtypes.float0:  # the gradient of an integer, on no device
                return rest[var]
            return jax.device_put(rest[var], self._device, may_alias=False)

        return [output(var) for var in plan.outputs]

    def _store(self, values: dict[Var, Any]) -> None:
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
            draws, left = Draws(known), []
            for op in ops:
                is_ready = all(var in known for var in op.inputs)
                if is_ready and (made := numpy_ops.evaluate(op, [known[var] for var in op.inputs])):
                    known.update(zip(op.outputs, made, strict=True))
                elif not draws.take(op):
                    left.append(op)
            if not (ends := [var for var in sources(left, outputs) if var in draws]):
                return
            known.update(drawn := draws.draw(ends))
            self._unshared.update({array.ctypes.data: array.nbytes for array in drawn.values()})
            ops = left

    def _by_jit(self, outputs: Sequence[Var]) -> dict[Var, jax.Array]:
        if not outputs:
            return {}
        ops = needed(self._plan.ops, outputs, self)
        inputs = [var for var in sources(ops, outputs) if var.constant is None or var.shape]
        args = [
            numpy_ops.to_jax(self._known[var], var, self._device)
            if var in self._known
            else self._in_jax[var]
            for var in inputs
        ]
        results = self._plan.compiled(tuple(ops), tuple(inputs), tuple(outputs))(*args)
        return dict(zip(outputs, results, strict=True))

    def _own(self, array: np.ndarray) -> np.ndarray:
        """A buffer that nothing else holds, since two leaves that share one cannot be donated."""
        if array.flags.c_contiguous and self._unshared.get(array.ctypes.data) == array.nbytes:
            del self._unshared[array.ctypes.data]
            return array
        return host_copy(array, array.shape, array.dtype)
