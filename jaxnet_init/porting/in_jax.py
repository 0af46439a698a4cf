"""Run a spec one operation at a time, so that a change of one parameter costs only what follows."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxnet_init.base.progress import progress
from jaxnet_init.base.types import Array, Shape
from jaxnet_init.graph.jaxprs import Graph, Op, Var, needed
from jaxnet_init.graph.model import Origin
from jaxnet_init.graph.products import PRODUCTS, sums_over_something
from jaxnet_init.graph.reading import Reading
from jaxnet_init.graph.traced import Traced
from jaxnet_init.graph.usage import is_channels_last
from jaxnet_init.porting.distances import SEVEN_BITS, TEN_BITS, as_floats, tolerance_of
from jaxnet_init.porting.events import Event, Recording


@dataclasses.dataclass(eq=False)
class Slot:
    """One value of a variable. In a stack of layers, a variable has one for each step.

    Attributes:
        upstream: a bit for each parameter that it depends on.
    """

    var: Var
    maker: Node | None = None
    upstream: int = 0
    users: list[Node] = dataclasses.field(default_factory=list)
    value: jax.Array | None = None


@dataclasses.dataclass(eq=False)
class Node:
    """One run of an operation. Without `op`, it takes a step's slice or stacks the results."""

    op: Op | None
    compute: Callable[..., Sequence[jax.Array]]
    inputs: list[Slot]
    outputs: list[Slot]


class Machine:
    """A traced call with its stacks unrolled. A value is computed when it is asked for.

    Attributes:
        params: the slots of the parameters and the statistics, by path.
        slots: for each variable, its slots by their indices in the stacks around it.
    """

    def __init__(self, traced: Traced) -> None:
        signature = traced.signature
        self.reading, self.nodes = Reading(signature, traced.arrays), list[Node]()
        self.slots = collections.defaultdict[Var, dict[Shape, Slot]](dict)
        graph = self.reading.model.graph
        inputs = [Slot(var) for var in graph.inputs]
        for slot, array in zip(inputs, traced.arrays, strict=True):
            slot.value = None if isinstance(array, jax.ShapeDtypeStruct) else array
        self.params = {path: inputs[index] for path, index in signature.indices}
        for bit, slot in enumerate(self.params.values()):
            slot.upstream = 1 << bit
        self.data = [inputs[index] for index in signature.data]
        floats = [var for var in self.reading.model.outputs if var.is_inexact]
        if not floats:
            raise TypeError("the spec's output has no floats to compare; return the logits")
        self._unroll(graph._replace(outputs=floats[:1]), inputs, ())
        self.output = self.slots[floats[0]][()]

    @property
    def may_move_channels(self) -> bool:
        """Whether its images could have their channels last."""
        ops = [n.op for n in self.nodes if n.op and n.op.name == "conv_general_dilated"]
        return not ops or is_channels_last(ops[0]) or any(map(is_channels_last, ops))

    @functools.cached_property
    def tolerance(self) -> float:
        """The relative error that its dtypes and the device's products explain."""
        products = [node.op for node in self.nodes if node.op and node.op.name in PRODUCTS]
        variables = [self.output.var, *(var for op in products for var in op.inputs)]
        by_dtype = tolerance_of(var.aval.dtype for var in variables if var.is_inexact)
        is_full = all("HIGHEST" in str(op.params.get("precision")) for op in products)
        by_device = {"gpu": TEN_BITS, "tpu": SEVEN_BITS}.get(jax.default_backend(), 0)
        return by_dtype if is_full else max(by_dtype, by_device)

    def is_data(self, slot: Slot) -> bool:
        return self.reading.model.origin(slot.var) == Origin.DATA

    def weighted_input(self, node: Node) -> Slot | None:
        """The data that a product, a convolution or a recurrent layer multiplies by parameters."""
        if node.op and node.op.name == "scan":
            sliced = node.inputs[sum(node.op.scan_layout()) :]
            is_weighted = any(slot.upstream and not self.is_data(slot) for slot in node.inputs)
            return next((s for s in sliced if is_weighted and s.var.is_inexact), None)
        if node.op is None or not sums_over_something(node.op):
            return None
        weights = [slot for slot in node.inputs[:2] if slot.upstream and not self.is_data(slot)]
        return next((s for s in node.inputs[:2] if s not in weights), None) if weights else None

    def set(self, slot: Slot, value: Array) -> None:
        """Give an input a value, and forget what followed from the old one."""
        pending = [slot]
        while pending:
            for node in pending.pop().users:
                pending += [each for each in node.outputs if each.value is not None]
                for each in node.outputs:
                    each.value = None
        slot.value = jax.device_put(np.asarray(value, slot.var.aval.dtype))

    def get(self, slot: Slot) -> np.ndarray:
        """A slot's value."""
        pending = [slot]
        while pending:
            if pending[-1].value is not None or (node := pending[-1].maker) is None:
                pending.pop()
            elif lacking := [each for each in node.inputs if each.value is None and each.maker]:
                pending += lacking
            else:
                results = node.compute(*(each.value for each in node.inputs))
                for output, value in zip(node.outputs, results, strict=True):
                    output.value = value
        return as_floats(slot.value) if slot.var.is_inexact else np.empty(0)

    def record(self) -> tuple[Recording, dict[Slot, Event]]:
        """The whole run, and the event that made each slot."""
        made, events = dict[Slot, Event](), []
        paths = {slot: [path] for path, slot in self.params.items()}
        for node in progress(self.nodes, "compare: running"):
            names = [name for slot in node.inputs for name in paths.get(slot, ())]
            if names and not any(map(self.is_data, node.outputs)):
                paths |= dict.fromkeys(node.outputs, names)
                continue
            values = [self.get(slot) for slot in node.outputs]
            parents = [made[slot] for slot in node.inputs if slot in made]
            name, settings = node.op.name if node.op else "view", _settings(node)
            operands = []
            if node.op and sums_over_something(node.op):
                operands = [self.get(slot) for slot in node.inputs[:2] if slot not in paths]
            for slot, value in zip(node.outputs, values, strict=True):
                floats = value if slot.var.is_inexact else None
                events.append(Event(name, floats, parents, names, operands, settings))
                made[slot] = events[-1]
        tensors = {path: self.get(slot) for path, slot in self.params.items()}
        return Recording(events, self.get(self.output), tensors, self.tolerance), made

    def _unroll(self, graph: Graph, inputs: Sequence[Slot], index: Shape) -> list[Slot]:
        known = dict(zip(graph.inputs, inputs, strict=True))

        def read(variables: Sequence[Var]) -> list[Slot]:
            return [known.get(var) or Slot(var, value=var.constant) for var in variables]

        for op in needed(graph.ops, graph.outputs):
            if self._is_stack(op):
                outputs = self._steps(op, read(op.inputs), index)
            else:
                outputs = self._add(op, op.bind, read(op.inputs), op.outputs)
            known.update(zip(op.outputs, outputs, strict=True))
        for var, slot in known.items():
            self.slots[var][index] = slot
        return read(graph.outputs)

    def _is_stack(self, op: Op) -> bool:
        sliced = op.inputs[sum(op.scan_layout()) :] if op.name == "scan" else ()
        return any(self.reading.model.origin(var) == Origin.PARAMETERS for var in sliced)

    def _steps(self, scan: Op, inputs: list[Slot], index: Shape) -> list[Slot]:
        (body,), (consts, carries) = scan.bodies, scan.scan_layout()
        carry, results, sliced = inputs[consts : consts + carries], {}, consts + carries
        for at in range(scan.params["length"])[:: -1 if scan.params["reverse"] else 1]:
            pairs = zip(inputs[sliced:], body.inputs[sliced:], strict=True)
            take = functools.partial(_take, at)
            slices = [self._add(None, take, [whole], [var])[0] for whole, var in pairs]
            outputs = self._unroll(body, [*inputs[:consts], *carry, *slices], (*index, at))
            carry, results[at] = outputs[:carries], outputs[carries:]
        columns = zip(*(results[at] for at in sorted(results)), strict=True)
        stacked = zip(columns, scan.outputs[carries:], strict=True)
        return carry + [self._add(None, _stack, list(ys), [var])[0] for ys, var in stacked]

    def _add(
        self,
        op: Op | None,
        compute: Callable[..., Sequence[jax.Array]],
        inputs: list[Slot],
        variables: Sequence[Var],
    ) -> list[Slot]:
        self.nodes.append(node := Node(op, compute, inputs, []))
        upstream = functools.reduce(int.__or__, (slot.upstream for slot in inputs), 0)
        node.outputs += [Slot(var, node, upstream) for var in variables]
        for slot in inputs:
            slot.users.append(node)
        return node.outputs


def _take(index: int, array: jax.Array) -> list[jax.Array]:
    return [jax.lax.dynamic_index_in_dim(array, np.int32(index), keepdims=False)]


def _stack(*arrays: jax.Array) -> list[jax.Array]:
    return [jnp.stack(arrays)]


def _settings(node: Node) -> dict[str, object]:
    """Of a node that has run."""
    if (op := node.op) is None:
        return {}
    if op.name in ("rsqrt", "sqrt") and (added := node.inputs[0].maker) and added.op:
        numbers = [each.value for each in added.inputs if not each.var.shape]
        return (
            {"epsilon": float(np.asarray(numbers[0]))} if numbers and added.op.name == "add" else {}
        )
    is_plain = op.name == "conv_general_dilated" and max(op.params["lhs_dilation"]) == 1
    if is_plain or op.name.startswith("reduce_window"):
        return {"padding": list(op.params["padding"])}
    return {}
