"""The operations that hand values on unchanged, and searches that pass through operations."""

import collections
from collections.abc import Collection, Iterator, Sequence

from jaxnet_init.graph.jaxprs import Op, Var

# These take any number of arrays, and give each back in its place.
_SIDE_BY_SIDE = ("device_put", "optimization_barrier")
# These leave each value where it is, and at most round it.
IDENTITIES = (
    *_SIDE_BY_SIDE,
    *("convert_element_type", "copy", "layout_constraint", "name", "reduce_precision"),
    *("relayout", "reshard", "sharding_constraint", "with_memory_space_constraint"),
)
MOVES = (*IDENTITIES, "broadcast_in_dim", "reshape", "squeeze", "stop_gradient", "transpose")


def operands(var: Var) -> Sequence[Var]:
    """The variables that it is computed from."""
    if (op := var.source) is None:
        return ()
    return [op.inputs[op.outputs.index(var)]] if op.name in _SIDE_BY_SIDE else op.inputs


def result(op: Op, position: int) -> Var:
    """The first output that depends on this input."""
    return op.outputs[position if op.name in _SIDE_BY_SIDE else 0]


def unmoved(var: Var) -> Var:
    """The variable whose values it holds."""
    while var.source is not None and var.source.name in MOVES:
        var = operands(var)[0]
    return var


def made_from(var: Var, through: Collection[str]) -> set[Var]:
    """The variable, and all that it comes from by these operations alone."""
    found, pending = {var}, [var]
    while pending:
        if (op := (var := pending.pop()).source) is not None and op.name in through:
            pending += set(operands(var)) - found
            found.update(operands(var))
    return found


def makers(var: Var, through: Collection[str]) -> Iterator[Op]:
    """The operations that give the variables of `made_from`."""
    return (each.source for each in made_from(var, through) if each.source)


class Takers:
    """Searches forward among some operations."""

    def __init__(self, ops: Sequence[Op]) -> None:
        self._users = collections.defaultdict[Var, list[tuple[Op, int]]](list)
        for op in ops:
            for position, var in enumerate(op.inputs):
                self._users[var].append((op, position))

    def of(self, var: Var, through: Collection[str]) -> Iterator[tuple[Op, int]]:
        """Each operation that takes it, or what these operations make of it, and in which place."""
        seen = {var}
        for each in (pending := [var]):
            for op, position in self._users[each]:
                yield op, position
                if op.name in through and (made := result(op, position)) not in seen:
                    seen.add(made)
                    pending.append(made)

    def first(self, var: Var, through: Collection[str], name: str, position: int = 0) -> Op | None:
        """The nearest of those that has this name, and takes it in this place."""
        found = (op for op, at in self.of(var, through) if (op.name, at) == (name, position))
        return next(found, None)
