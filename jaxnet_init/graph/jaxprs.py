"""The one walk over a jaxpr. It gives a graph in which only loops and branches nest."""

import dataclasses
import functools
from collections.abc import (
    Callable,
    Container,
    Hashable,
    Iterable,
    Iterator,
    Mapping,
    MutableMapping,
    Sequence,
)
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from jaxnet_init.base.runtime import SAME_ON_CPU
from jaxnet_init.core import marks

# Primitives that only call a jaxpr, and their names for the parameter that holds it.
OWN_DERIVATIVE = ("custom_jvp_call", "custom_vjp_call")
_CALLS = (
    *("jit", "remat2", "eval_jaxpr", "xla_metadata_call", "composite", "custom_vmap_call"),
    *OWN_DERIVATIVE,
)
_CALLED = ("jaxpr", "call_jaxpr", "call")
_BODIES = {"scan": "jaxpr", "while": "body_jaxpr", "cond": "branches"}
WRITES = ("swap", "addupdate")  # to the `jax.Ref` that is their first input


@dataclasses.dataclass(eq=False, slots=True)
class Var:
    """An array in the graph: an input, a constant, or an output of `source`."""

    aval: Any  # most often a `ShapedArray`, but references and tokens have types of their own
    constant: jax.Array | None = None
    source: Op | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return getattr(self.aval, "shape", ())

    @property
    def is_inexact(self) -> bool:
        """Whether it holds real or complex floats."""
        dtype = getattr(self.aval, "dtype", np.bool_)
        return bool(jax.dtypes.issubdtype(dtype, np.inexact))

    @property
    def is_key(self) -> bool:
        """Whether it is an array of keys, of any kind."""
        return bool(jax.dtypes.issubdtype(self.aval.dtype, jax.dtypes.prng_key))


class Graph(NamedTuple):
    """Operations in an order in which they can run."""

    inputs: list[Var]
    ops: list[Op]
    outputs: list[Var]


@dataclasses.dataclass(eq=False, slots=True)
class Call:
    """One equation of a jaxpr.

    Attributes:
        calls: the calls, loops and branches around it, outermost first.
    """

    eqn: JaxprEqn
    name: str
    inputs: list[Var]
    outputs: list[Var]
    calls: tuple[Call, ...]

    @property
    def params(self) -> Mapping[str, Any]:
        return self.eqn.params

    @property
    def scans(self) -> list[Op]:
        """The scans around it, outermost first."""
        return [call for call in self.calls if isinstance(call, Op) and call.name == "scan"]

    @property
    def closed_by(self) -> Call | None:
        """The outermost call around it that a run cannot enter, or not with its derivative kept."""
        for call in self.calls:
            if call.name in OWN_DERIVATIVE or (isinstance(call, Op) and call.name != "scan"):
                return call
        return None

    def bind(self, *args: jax.Array, **changes: object) -> list[jax.Array]:
        """Run it in JAX, with any changes to its parameters."""
        primitive = self.eqn.primitive
        with self.eqn.ctx.manager:
            result = primitive.bind(*args, **primitive.get_bind_params(self.eqn.params | changes))
        return list(result) if primitive.multiple_results else [result]


@dataclasses.dataclass(eq=False, slots=True)
class Op(Call):
    """One that is not inlined. A body takes the last of the inputs, and gives all the outputs.

    Attributes:
        note: what a spec says of the input, if this is one of its marks. Those have no output.
    """

    bodies: list[Graph] = dataclasses.field(default_factory=list)
    note: Hashable = None

    @property
    def is_vmapped(self) -> bool:
        """Whether it was traced under `vmap`."""
        return any("vmap(" in str(each.eqn.source_info.name_stack) for each in (*self.calls, self))

    @property
    def is_in_layer(self) -> bool:
        """Whether a spec's layer emitted it."""
        return any(marks.is_in_layer(each.eqn) for each in (*self.calls, self))

    def scan_layout(self) -> tuple[int, int]:
        return scan_layout(self.eqn)

    def carries(self) -> list[Var]:
        """The inputs of a loop's body that each step takes from the one before."""
        if self.name == "scan":
            consts, carries = self.scan_layout()
            return self.bodies[0].inputs[consts : consts + carries]
        return self.bodies[0].inputs[self.params["body_nconsts"] :] if self.name == "while" else []


class Walker:
    """Builds a graph, with every call inlined."""

    def graph(self, jaxpr: Jaxpr, calls: tuple[Call, ...] = ()) -> Graph:
        inputs, ops = [Var(var.aval) for var in jaxpr.invars], list[Op]()
        return Graph(inputs, ops, self.inline(jaxpr, inputs, ops, calls))

    def inline(
        self, jaxpr: Jaxpr, inputs: Sequence[Var], ops: list[Op], calls: tuple[Call, ...]
    ) -> list[Var]:
        """Append the jaxpr's operations on these inputs to `ops`, and return its outputs."""
        known = dict(zip(jaxpr.invars, inputs, strict=True))
        for var, value in zip(jaxpr.constvars, jaxpr.consts, strict=True):
            known[var] = Var(var.aval, value)

        def read(atoms: Iterable[Any]) -> list[Var]:
            return [Var(a.aval, a.val) if isinstance(a, Literal) else known[a] for a in atoms]

        for eqn in jaxpr.eqns:
            name, args = eqn.primitive.name, read(eqn.invars)
            if (note := marks.note_on(eqn)) is not None:
                ops.append(Op(eqn, "mark", args, [], calls, note=note))
                results = args
            elif (called := _called(eqn)) is not None:
                results = self._call(Call(eqn, name, args, [], calls), called, ops)
            else:
                op = Op(eqn, name, args, [], calls)
                op.outputs = [Var(var.aval, source=op) for var in eqn.outvars]
                if name in _BODIES:
                    bodies = jax.tree.leaves(eqn.params[_BODIES[name]])
                    op.bodies = [self.graph(body, (*calls, op)) for body in bodies]
                results = self.emit(op, ops)
            known.update(zip(eqn.outvars, results, strict=True))
        return read(jaxpr.outvars)

    def _call(self, call: Call, called: Jaxpr, ops: list[Op]) -> list[Var]:
        inside, taken = (*call.calls, call), call.inputs[len(call.inputs) - len(called.invars) :]
        for var in self.inline(called, taken, ops, inside):
            if var in taken and var.is_inexact:  # handed through, but perhaps not its gradient
                ops.append(copy := Op(_copying(), "copy", [var], [], inside))
                copy.outputs = [var := Var(var.aval, source=copy)]
            call.outputs.append(var)
        return call.outputs

    def emit(self, op: Op, ops: list[Op]) -> list[Var]:
        """Append one operation, and return what stands for its outputs."""
        ops.append(op)
        return op.outputs


def scan_layout(eqn: JaxprEqn) -> tuple[int, int]:
    """A scan's counts of constants and carries, by shape, as JAX keeps them private."""

    def whole(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        shapes = ([getattr(var.aval, "shape", ()) for var in each] for each in (outer, inner))
        return sum(a == b for a, b in zip(*shapes, strict=True))

    carries = whole(eqn.outvars, eqn.params["jaxpr"].outvars)
    return whole(eqn.invars, eqn.params["jaxpr"].invars) - carries, carries


def _called(eqn: JaxprEqn) -> Jaxpr | None:
    if eqn.primitive.name in _CALLS:
        return next(eqn.params[key] for key in _CALLED if key in eqn.params)
    if eqn.primitive.name in ("fma", "fmuladd"):  # read as the two operations that they fuse
        avals = (var.aval for var in eqn.invars)
        return trace(lambda a, b, c: jax.lax.add(jax.lax.mul(a, b), c), *avals)
    is_ours = eqn.primitive.name == "cond" and str(eqn.source_info.name_stack).endswith(SAME_ON_CPU)
    return eqn.params["branches"][-1] if is_ours else None


@functools.cache
def _copying() -> JaxprEqn:
    return trace(jnp.copy, np.float32(0)).eqns[0]


def trace(function: Callable[..., object], *args: object) -> Jaxpr:
    """`jax.make_jaxpr`, whatever JAX's settings."""
    with jax.disable_jit(False):  # or loops would unroll and calls lose their names
        return jax.make_jaxpr(function)(*args)


def every_op(graph: Graph) -> Iterator[Op]:
    """The operations of a graph and of its bodies, in the order in which they start."""
    for op in graph.ops:
        yield op
        for body in op.bodies:
            yield from every_op(body)


def needed(ops: Sequence[Op], outputs: Iterable[Var], known: Container[Var] = ()) -> list[Op]:
    """The operations that lead from what is known to these outputs, in order."""
    wanted, found = {var for var in outputs if var not in known}, []
    for op in reversed(ops):
        if not wanted.isdisjoint(op.outputs) or (op.name in WRITES and op.inputs[0] in wanted):
            wanted.update(var for var in op.inputs if var not in known)
            found.append(op)
    return found[::-1]


def sites_of(ops: Iterable[Op]) -> dict[Call, int]:
    """Each operation's place among these. A loop or a call ends with the last one inside it."""
    return {step: at for at, op in enumerate(ops) for step in (*op.calls, op)}


def live_ops(graph: Graph) -> Iterator[Op]:
    """Those of `every_op` whose results reach an output."""
    for op in needed(graph.ops, graph.outputs):
        yield op
        for body in op.bodies:
            yield from live_ops(body)


def sources(ops: Sequence[Op], outputs: Iterable[Var]) -> list[Var]:
    """What these operations and outputs take from elsewhere."""
    made = {var for op in ops for var in op.outputs}
    taken = (*(var for op in ops for var in op.inputs), *outputs)
    return [var for var in dict.fromkeys(taken) if var not in made]


def read(values: Mapping[Var, jax.Array], variables: Iterable[Var]) -> list[jax.Array]:
    """The value of each variable, which may be a constant."""
    return [
        values[var] if var.constant is None or var in values else var.constant for var in variables
    ]


def run(ops: Iterable[Call], values: MutableMapping[Var, jax.Array]) -> None:
    """Compute these operations in JAX, and add their outputs to `values`."""
    for op in ops:
        values.update(zip(op.outputs, op.bind(*read(values, op.inputs)), strict=True))
