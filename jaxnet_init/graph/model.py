"""A traced call as a graph, with the origin of every variable."""

import enum
import functools
from collections.abc import Sequence

import jax

from jaxnet_init.base import checks
from jaxnet_init.core import marks
from jaxnet_init.graph.batches import batch_axes
from jaxnet_init.graph.jaxprs import WRITES, Call, Graph, Op, Var, Walker, every_op
from jaxnet_init.graph.products import PRODUCTS
from jaxnet_init.graph.traced import Signature


class Origin(enum.IntEnum):
    """The most that a variable depends on."""

    CONSTANT = 0
    PARAMETERS = 1
    DATA = 2


class Model:
    """The graph of a traced call.

    Attributes:
        indices: for the path of each parameter and statistic, its place among the inputs.
        statistics, unmarked: the paths that are known to be state, and those that may be.
        outputs: those that are not new state.
    """

    def __init__(self, signature: Signature, arrays: Sequence[jax.Array] = ()) -> None:
        """With the call's `arrays`, the numbers that the function closed over are known."""
        self.graph = Walker().graph(signature.program.jaxpr)
        self.indices = dict(signature.indices)
        self.statistics, self.unmarked = signature.statistics, signature.unmarked
        self.outputs = [self.graph.outputs[index] for index in signature.outputs]
        for var, array in zip(self.graph.inputs[: signature.closed_over], arrays, strict=False):
            var.constant = array if checks.is_concrete(array) and array.size == 1 else None
        self.data = [var for i in signature.data if not (var := self.graph.inputs[i]).is_key]
        self._origins = {self.var(path): Origin.PARAMETERS for path in self.indices}
        self._origins |= dict.fromkeys(self.data, Origin.DATA)
        self._spread(self.graph)

    @functools.cached_property
    def masks(self) -> dict[Call, Var]:
        """The mask that holds at each operation that has one."""
        found: dict[Call, Var] = {}
        last, holds = None, False
        for op in every_op(self.graph):
            match op.note:
                case marks.Mask():
                    last, holds = op.inputs[0], True
                case marks.Output() | marks.Unmasked():
                    holds = False
            if last and (holds or getattr(op.note, "is_masked", False)):
                found[op] = last
        return found

    @functools.cached_property
    def batch_axes(self) -> dict[Var, int]:
        """Where the first axis of the first input lies, in each variable that has it."""
        return batch_axes(self.graph, self.data[0]) if self.data else {}

    def var(self, path: str) -> Var:
        """The parameter at this path."""
        return self.graph.inputs[self.indices[path]]

    def origin(self, *variables: Var) -> Origin:
        origins = (self._origins.get(var, Origin.CONSTANT) for var in variables)
        return max(origins, default=Origin.CONSTANT)

    def _spread(self, graph: Graph) -> None:
        for op in graph.ops:
            if op.bodies:
                self._spread_inside(op)
                continue
            origins = [self.origin(var) for var in op.inputs]
            # A layer's output is a signal, even if its input is a constant such as a first state.
            is_layer = op.name in (*PRODUCTS, "gather") and origins.count(Origin.PARAMETERS) == 1
            origin = Origin.DATA if is_layer else self.origin(*op.inputs)
            written = op.inputs[:1] if op.name in WRITES else []
            self._origins.update(dict.fromkeys(op.outputs + written, origin))

    def _spread_inside(self, op: Op) -> None:
        for body in op.bodies:
            for inner, outer in zip(body.inputs[::-1], op.inputs[::-1], strict=False):
                self._origins[inner] = self.origin(outer)
            # A carry takes on the origin of what the step before gave it.
            while True:
                self._spread(body)
                fed = zip(op.carries(), body.outputs, strict=False)
                risen = {c: self.origin(y) for c, y in fed if self.origin(y) > self.origin(c)}
                if not risen:
                    break
                self._origins.update(risen)
        for index, var in enumerate(op.outputs):
            self._origins[var] = self.origin(*(body.outputs[index] for body in op.bodies))
