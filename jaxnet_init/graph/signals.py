"""The signals of a traced model, from which `core/wiring.py` works out its branches."""

from collections.abc import Sequence
from typing import NamedTuple

from jaxnet_init.core.paths import join
from jaxnet_init.core.wiring import Kind, Signal
from jaxnet_init.graph.jaxprs import WRITES, Graph, Op, Var
from jaxnet_init.graph.uses import Uses

_KINDS: dict[str, Kind] = {
    **dict.fromkeys(("exp", "exp2", "logistic", "tanh"), "gate"),
    **dict.fromkeys(("concatenate", "stack"), "concat"),
    **dict.fromkeys(("add", "addupdate", "dynamic_update_slice", "scatter", "scatter-add"), "sum"),
    **dict.fromkeys(("scatter-sub", "select_n", "sub", "swap"), "sum"),
}


class Made(NamedTuple):
    """The source of a signal that an operation made.

    Attributes:
        gains, offsets: the paths of the parameters that it multiplies by, and that it adds.
        is_lookup: whether it reads a table.
        is_shifted: whether it multiplies by a function of a parameter, such as 1 + gain.
    """

    op: Op
    gains: Sequence[str]
    offsets: Sequence[str]
    is_lookup: bool
    is_shifted: bool


def signals_of(uses: Uses, x: Signal | None = None, path: str = "") -> dict[Var, Signal]:
    """A signal for each variable that has one, if the model lies at `path` and takes `x`."""
    loops = x.loops if x else ()
    signals = {
        var: Signal(loops=loops, is_input=True) for var in uses.model.data if _is_number(var)
    }
    if x and signals:
        signals[next(iter(signals))] = x
    recurrences = {loop for cell in uses.cells for loop in cell.shared_over}

    def follow(graph: Graph, loops: tuple[int, ...], is_recurrent: bool) -> None:
        for op in graph.ops:
            if op.bodies:
                enter(op, loops, is_recurrent)
                continue
            taken = [var for var in dict.fromkeys(op.inputs) if var in signals]
            own = [use for use in uses.by_op.get(op, ()) if use.result]
            weights = [join(path, use.path) for use in own if use.role == "weight"]
            if not (taken or any(use.role != "scale" for use in own)):
                continue
            kind = "weights" if weights else _kind(op, taken, is_recurrent)
            kind = "scaled" if len(taken) == 1 and [u.role for u in own] == ["scale"] else kind
            inputs, made = map(signals.__getitem__, taken), _made(op, uses, path)
            signal = Signal(kind, inputs, weights, loops=loops, source=made)
            # An index that is computed from floats only routes the signal, as a mask does.
            takes_floats = any(var.is_inexact for var in taken)
            for var in op.outputs + op.inputs[: op.name in WRITES]:
                if var.is_inexact or (_is_number(var) and not takes_floats):
                    signals[var] = signal

    def enter(op: Op, loops: tuple[int, ...], is_recurrent: bool) -> None:
        is_series = op.name != "cond" and bool(uses.state_of(op))
        is_stack = is_series and op not in recurrences
        inside = (*loops, op.params.get("length", 1)) if is_stack else loops
        for body in op.bodies:
            for inner, outer in zip(body.inputs[::-1], op.inputs[::-1], strict=False):
                if outer in signals:
                    signals[inner] = Signal("plain", [signals[outer]], loops=inside)
            follow(body, inside, is_recurrent or op in recurrences)
        for index, var in enumerate(op.outputs):
            ends = [signals[end] for body in op.bodies if (end := body.outputs[index]) in signals]
            if ends:
                signals[var] = Signal("loop" if is_series else "sum", ends, loops=loops)

    follow(uses.model.graph, loops, False)
    return signals


def _made(op: Op, uses: Uses, path: str) -> Made:
    own = uses.by_op.get(op, ())
    scales = [use for use in own if use.role == "scale" and op.name == "mul"]
    gains = [join(path, use.path) for use in scales if use.view.factor is not None]
    offsets = [join(path, use.path) for use in own if op.name == "add"]
    is_lookup = any(use.role == "embedding" for use in own)
    return Made(op, gains, offsets, is_lookup, len(gains) < len(scales))


def _kind(op: Op, taken: list[Var], is_recurrent: bool) -> Kind:
    is_pair = op.name == "add" and len(taken) == 2 and taken[0].shape == taken[1].shape
    kind = "addition" if is_pair and not is_recurrent else _KINDS.get(op.name, "plain")
    return "plain" if kind == "sum" and len(taken) < 2 else kind


def _is_number(var: Var) -> bool:
    return var.is_inexact or getattr(getattr(var.aval, "dtype", None), "kind", "") in ("i", "u")
