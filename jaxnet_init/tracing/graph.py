"""The one walk over a jaxpr. It gives a graph in which only loops and branches nest."""

import dataclasses
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn, Literal

from jaxnet_init.base.runtime import plainly

# Primitives that only call a jaxpr, and their names for the parameter that holds it.
_CALLS = (
    *("jit", "remat2", "eval_jaxpr", "xla_metadata_call"),
    *("custom_jvp_call", "custom_vjp_call", "custom_vmap_call"),
)
_CALLED = ("jaxpr", "call_jaxpr", "call")
_BODIES = {"scan": "jaxpr", "while": "body_jaxpr", "cond": "branches"}
_PLACEMENTS = ("sharding", "in_shardings", "out_shardings", "devices", "dst_sharding", "mesh")


@dataclasses.dataclass(eq=False, slots=True)
class Var:
    """An array in the graph: an input, a constant, or an output of `source`."""

    aval: Any
    constant: Any = None
    source: Op | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return getattr(self.aval, "shape", ())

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
class Op:
    """One use of a primitive. A body takes the last of the inputs, and gives all the outputs."""

    eqn: JaxprEqn
    name: str
    inputs: list[Var]
    outputs: list[Var]
    bodies: list[Graph]
    calls: tuple[JaxprEqn, ...]

    @property
    def params(self) -> dict[str, Any]:
        return self.eqn.params

    @property
    def is_vmapped(self) -> bool:
        """Whether it was traced under `vmap`."""
        return any("vmap(" in str(eqn.source_info.name_stack) for eqn in (*self.calls, self.eqn))

    def scan_layout(self) -> tuple[int, int]:
        """A scan's counts of constants and carries, by shape, as JAX keeps them private."""

        def whole(outer: list[Var], inner: list[Var]) -> int:
            return sum(a.shape == b.shape for a, b in zip(outer, inner, strict=True))

        carries = whole(self.outputs, self.bodies[0].outputs)
        return whole(self.inputs, self.bodies[0].inputs) - carries, carries

    def carries(self) -> list[Var]:
        """The inputs of a loop's body that each step takes from the one before."""
        if self.name == "scan":
            consts, carries = self.scan_layout()
            return self.bodies[0].inputs[consts : consts + carries]
        return self.bodies[0].inputs[self.params["body_nconsts"] :] if self.name == "while" else []

    def bind(self, *args: Any) -> list[Any]:
        """Run it in JAX."""
        primitive = self.eqn.primitive
        with self.eqn.ctx.manager:
            result = primitive.bind(*args, **primitive.get_bind_params(self.params))
        return list(result) if primitive.multiple_results else [result]


class Walker:
    """Builds a graph, with every call inlined.

    Attributes:
        saw_placement: whether anything names a device, a mesh or a sharding.
    """

    def __init__(self) -> None:
        self.saw_placement = False

    def graph(self, jaxpr: Any, calls: tuple[JaxprEqn, ...] = ()) -> Graph:
        inputs, ops = [Var(var.aval) for var in jaxpr.invars], list[Op]()
        return Graph(inputs, ops, self.inline(jaxpr, inputs, ops, calls))

    def inline(
        self, jaxpr: Any, inputs: Sequence[Var], ops: list[Op], calls: tuple[JaxprEqn, ...]
    ) -> list[Var]:
        """Append the jaxpr's operations on these inputs to `ops`, and return its outputs."""
        known = dict(zip(jaxpr.invars, inputs, strict=True))
        for var, value in zip(jaxpr.constvars, jaxpr.consts, strict=True):
            known[var] = Var(var.aval, value)
            self.saw_placement |= getattr(value, "committed", False)

        def read(atoms: Iterable[Any]) -> list[Var]:
            return [Var(a.aval, a.val) if isinstance(a, Literal) else known[a] for a in atoms]

        for eqn in jaxpr.eqns:
            name, args = eqn.primitive.name, read(eqn.invars)
            self.saw_placement |= _places(eqn)
            if name in _CALLS and not self.keeps(eqn):
                (called,) = (eqn.params[key] for key in _CALLED if key in eqn.params)
                results = self.inline(called, args, ops, (*calls, eqn))
            else:
                op = Op(eqn, name, args, [], [], calls)
                op.outputs = [Var(var.aval, source=op) for var in eqn.outvars]
                if name in _BODIES:
                    bodies = jax.tree.leaves(eqn.params[_BODIES[name]])
                    op.bodies = [self.graph(body, (*calls, eqn)) for body in bodies]
                results = self.emit(op, ops)
            known.update(zip(eqn.outvars, results, strict=True))
        return read(jaxpr.outvars)

    def keeps(self, eqn: JaxprEqn) -> bool:
        """Whether a call stays one operation."""
        return False

    def emit(self, op: Op, ops: list[Op]) -> list[Var]:
        """Append one operation, and return what stands for its outputs."""
        ops.append(op)
        return op.outputs


def _places(eqn: JaxprEqn) -> bool:
    for name in _PLACEMENTS:
        given = eqn.params.get(name)
        for each in given if isinstance(given, tuple) else (given,):
            is_place = isinstance(each, jax.sharding.Sharding | jax.Device) or name == "mesh"
            if each and is_place and not getattr(getattr(each, "mesh", each), "empty", False):
                return True
    return False


def trace(function: Callable[..., Any], *args: Any) -> Any:
    """`jax.jit(function).trace`, in which this library uses only ordinary operations."""
    with plainly(True), jax.disable_jit(False):  # or loops would unroll and calls lose their names
        return jax.jit(function).trace(*args)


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
        if not wanted.isdisjoint(op.outputs):
            wanted.update(var for var in op.inputs if var not in known)
            found.append(op)
    return found[::-1]


def sources(ops: Sequence[Op], outputs: Iterable[Var]) -> list[Var]:
    """What these operations and outputs take from elsewhere."""
    made = {var for op in ops for var in op.outputs}
    taken = (*(var for op in ops for var in op.inputs), *outputs)
    return [var for var in dict.fromkeys(taken) if var not in made]


def run(
    ops: Sequence[Op],
    values: dict[Var, Any],
    outputs: Iterable[Var],
    bind: Callable[..., Sequence[Any]] = Op.bind,
) -> list[Any]:
    """Compute outputs in JAX. `bind(op, *args)` runs each operation."""

    def read(variables: Iterable[Var]) -> list[Any]:
        return [values.get(var, var.constant) for var in variables]

    for op in ops:
        values.update(zip(op.outputs, bind(op, *read(op.inputs)), strict=True))
    return read(outputs)


def run_scan(
    op: Op, args: Sequence[Any], step: Callable[..., Any], more: Any = None
) -> tuple[list[Any], Any]:
    """Run a scan with another body: `step(inputs, a slice of more) -> (outputs, more to stack)`."""
    consts, carries = op.scan_layout()

    def body(carry: list[Any], each: Any) -> Any:
        outputs, extra = step([*args[:consts], *carry, *each[0]], each[1])
        return outputs[:carries], (outputs[carries:], extra)

    first, xs = list(args[consts : consts + carries]), (args[consts + carries :], more)
    carry, (ys, extra) = jax.lax.scan(body, first, xs, op.params["length"], op.params["reverse"])
    return [*carry, *ys], extra
