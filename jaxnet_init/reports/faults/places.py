"""Whether an operation at fault is a layer's own, or lies between that layer and the one before."""

from collections.abc import Sequence

from jaxnet_init.graph.jaxprs import Op
from jaxnet_init.graph.sources import source_of
from jaxnet_init.layers.normalization import Norm
from jaxnet_init.reports.survey import Survey, Surveyed


def leading_to(i: int, survey: Survey) -> list[int]:
    """The sites of the operations that run after row `i - 1` has ended, until row `i` does."""
    rows, ops = survey.rows.layers, survey.ops
    start = rows[i - 1].site + 1 if i else 0
    end = rows[i].site + 1 if i < len(rows) else len(ops)
    shared = (scan for scan in ops[end - 1].scans[::-1] if scan in ops[start - 1].scans)
    if start < end or (scan := next(shared, None)) is None:
        return [*range(min(start, end - 1), end)]
    # Row `i` starts the next slice of a stack.
    inside = [site for site, op in enumerate(ops) if scan in op.calls]
    return [*range(start, inside[-1] + 1), *range(inside[0], end)]


def lies_in_row(op: Op, i: int, call: Surveyed) -> bool:
    """For an operation that leads to row `i`, whether it is that layer's own.

    A spec's layer marks its operations. In a function, they are those of the layer's lines of code.
    """
    rows = call.survey.rows.layers
    if op.is_in_layer or not i:
        return True
    if i == len(rows):
        return False
    ops = [call.ops[site] for site in leading_to(i, call.survey)]
    own = _from_its_sums(ops) if issubclass(rows[i].kind, Norm) else ops[-1:]
    return source_of(op) in map(source_of, own)


def _from_its_sums(ops: Sequence[Op]) -> Sequence[Op]:
    """A norm starts with the first sum that is over the same axes as that of its variance."""
    sums = [(at, op.params["axes"]) for at, op in enumerate(ops) if op.name == "reduce_sum"]
    return ops[next((at for at, axes in sums if axes == sums[-1][1]), -1) :]
