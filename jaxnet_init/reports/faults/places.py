"""Whether an operation at fault is a layer's own, or lies between that layer and the one before."""

from collections.abc import Sequence

from jaxnet_init.graph.jaxprs import Op
from jaxnet_init.graph.sources import source_of
from jaxnet_init.layers.normalization import Norm
from jaxnet_init.reports.survey import Surveyed


def lies_in_row(op: Op, i: int, call: Surveyed) -> bool:
    """For an operation that runs after row `i - 1` has ended, and before row `i` does.

    A spec's layer marks its operations. In a function, they are those of the layer's lines of code.
    """
    rows = call.survey.rows.layers
    if op.is_in_layer or not i:
        return True
    if i == len(rows):
        return False
    end = rows[i].site + 1
    ops = call.ops[min(rows[i - 1].site + 1, rows[i].site) : end]
    own = _from_its_sums(ops) if issubclass(rows[i].kind, Norm) else ops[-1:]
    return source_of(op) in map(source_of, own)


def _from_its_sums(ops: Sequence[Op]) -> Sequence[Op]:
    """A norm starts with the first sum that is over the same axes as that of its variance."""
    sums = [(at, op.params["axes"]) for at, op in enumerate(ops) if op.name == "reduce_sum"]
    return ops[next((at for at, axes in sums if axes == sums[-1][1]), -1) :]
