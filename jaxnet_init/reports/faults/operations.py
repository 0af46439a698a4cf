"""Which operation made a NaN or an infinity. The call is run again, one operation at a time."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxnet_init.base.host import all_finite
from jaxnet_init.base.shards import fetch
from jaxnet_init.graph.jaxprs import Graph, Op, Var, needed, read
from jaxnet_init.graph.sources import source_of


class Culprit(NamedTuple):
    """An operation, what it took at one entry, and what it gave there.

    Attributes:
        steps: the step of each scan around it.
        forward: the operation whose derivative it is part of, if it is part of one.
    """

    op: Op
    taken: Sequence[complex]
    given: np.ndarray
    steps: tuple[int, ...] = ()
    forward: Op | None = None

    @property
    def source(self) -> str | None:
        return source_of(self.op)

    @property
    def is_overflow(self) -> bool:
        return bool(np.isinf(self.given)) and all(0 < abs(each) < np.inf for each in self.taken)

    @property
    def sees_nothing(self) -> bool:
        """Whether it is a softmax's shift of a row that is masked throughout."""
        return self.op.name == "sub" and list(self.taken) == [-np.inf, -np.inf]

    def __str__(self) -> str:
        values = " and ".join(f"{each:.3g}" for each in self.taken)
        is_whole = any(var.shape not in ((), self.op.outputs[0].shape) for var in self.op.inputs)
        where = f"in the derivative of {self.forward.name}, " if self.forward else ""
        result = "NaN" if np.isnan(self.given) else "infinity"
        of = "values as large as " * (is_whole and self.op.name not in _BROADCASTING)
        return f"{where}{self.op.name} of {of}{values} gives {result} in {self.given.dtype}"

    @property
    def remedy(self) -> str:
        name = (self.forward or self.op).name
        if self.sees_nothing:
            return (
                "A row of attention has nothing to see. Mask with jnp.finfo(dtype).min, not -inf."
            )
        if name == "gather":
            return "Check the ids against the size of their table."
        if name == "exp" and self.is_overflow:
            return "Subtract the largest value first, as jax.nn.softmax and logsumexp do."
        if self.is_overflow:
            is_narrow = self.given.dtype == np.float16
            return "Compute it in float32 or bfloat16." if is_narrow else "Keep its inputs smaller."
        if name in ("div", "integer_pow", "log", "pow", "rsqrt", "sqrt"):
            return f"Keep the {'divisor' if name == 'div' else 'input'} of {name} above 0."
        return f"Keep the input of {name} where its value and its slope are finite."


_BROADCASTING = ("add", "div", "mul", "pow", "sub")


class _Value(NamedTuple):
    array: jax.Array
    blame: int | None = None  # the number of the culprit, if it has NaN or infinity because of one


@dataclasses.dataclass
class Run:
    """Runs a graph. `culprits` has each operation that made a NaN or an infinity, in order."""

    culprits: list[Culprit] = dataclasses.field(default_factory=list)
    _steps: list[int] = dataclasses.field(default_factory=list)

    def blame_in(self, graph: Graph, arrays: Sequence[jax.Array]) -> Culprit | None:
        """The first one whose NaN or infinity reaches an output."""
        blames = [each.blame for each in self._graph(graph, list(map(_Value, arrays)))]
        return next((self.culprits[n] for n in sorted(n for n in blames if n is not None)), None)

    def _graph(self, graph: Graph, inputs: Sequence[_Value]) -> list[_Value]:
        known = dict(zip(graph.inputs, inputs, strict=True))

        def values(variables: Sequence[Var]) -> list[_Value]:
            return [known.get(var) or _Value(read({}, [var])[0]) for var in variables]

        for op in needed(graph.ops, graph.outputs):
            known.update(zip(op.outputs, self._op(op, values(op.inputs)), strict=True))
        return values(graph.outputs)

    def _op(self, op: Op, inputs: list[_Value]) -> list[_Value]:
        if op.name == "cond":
            return self._graph(op.bodies[int(inputs[0].array)], inputs[1:])
        if op.name == "scan" and op.params["length"]:
            return self._scan(op, inputs)
        arrays = [each.array for each in inputs]
        blame, outputs = _earliest(inputs), []
        for array in op.bind(*arrays):
            is_sound = not isinstance(array, jax.Array) or all_finite(array)
            if not is_sound and blame is None and (found := _culprit(op, arrays, array)):
                blame = len(self.culprits)
                self.culprits.append(found._replace(steps=tuple(self._steps)))
            outputs.append(_Value(array, None if is_sound else blame))
        return outputs

    def _scan(self, op: Op, inputs: list[_Value]) -> list[_Value]:
        (consts, carries), order = op.scan_layout(), -1 if op.params["reverse"] else 1
        carry, steps = inputs[consts : consts + carries], list[list[_Value]]()
        for step in range(op.params["length"])[::order]:
            xs = [_Value(each.array[step], each.blame) for each in inputs[consts + carries :]]
            xs = [each if not all_finite(each.array) else _Value(each.array) for each in xs]
            self._steps.append(step)
            outputs = self._graph(op.bodies[0], [*inputs[:consts], *carry, *xs])
            self._steps.pop()
            carry, steps = outputs[:carries], [*steps, outputs[carries:]]
        ys = zip(*steps[::order], strict=True)
        return [*carry, *(_Value(jnp.stack([v.array for v in y]), _earliest(y)) for y in ys)]


def _earliest(values: Sequence[_Value]) -> int | None:
    return min((each.blame for each in values if each.blame is not None), default=None)


def _culprit(op: Op, inputs: Sequence[jax.Array], output: jax.Array) -> Culprit | None:
    """None if it only hands on an infinity that nothing is blamed for, such as a mask's."""
    floats = (array for array, var in zip(inputs, op.inputs, strict=True) if var.is_inexact)
    given, *taken = map(np.asarray, fetch([output, *floats]))
    has_nan, is_new = np.isnan(given).any(), all(np.isfinite(each).all() for each in taken)
    if not (is_new or (has_nan and not any(np.isnan(each).any() for each in taken))):
        return None
    index = np.unravel_index(
        np.argmax(np.isnan(given) if has_nan else np.isinf(given)), given.shape
    )

    def entry(array: np.ndarray) -> complex:
        if op.name in _BROADCASTING or array.shape == given.shape:
            return np.broadcast_to(array, given.shape)[index].item()
        return np.abs(array).max().item()

    return Culprit(op, [entry(each) for each in taken if each.size], given[index])
