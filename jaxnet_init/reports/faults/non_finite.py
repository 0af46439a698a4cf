"""From a layer that shows a NaN or an overflow to the operation that made it."""

import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun

from jaxnet_init.base.types import PyTree
from jaxnet_init.graph.jaxprs import Walker, trace
from jaxnet_init.reports.faults.evidence import Evidence, Fault, fault_at
from jaxnet_init.reports.faults.operations import Culprit, Run
from jaxnet_init.reports.faults.places import lies_in_row
from jaxnet_init.reports.passes import cotangent
from jaxnet_init.reports.rows import Index
from jaxnet_init.reports.survey import Surveyed


def explained(fault: Fault, call: Surveyed, evidence: Evidence) -> Fault:
    """For a NaN that no parameter or input has, the fault of the operation that made it."""
    if fault.kind != "non_finite" or fault.is_own:
        return fault
    found, others = _search(_ends, call)
    is_backward = not found and np.isfinite([*evidence.sizes, evidence.loss or 0]).all()
    if is_backward:
        found, others = _search(_gradients, call)
    # A later layer may have hidden it from the outputs, as a ReLU hides a negative infinity.
    if (culprit := found or next(iter(others), None)) is None:
        return fault
    if is_backward:
        site = _site_of(culprit, call)
        culprit = culprit._replace(forward=culprit.op if site is None else call.ops[site])
    return _placed(
        culprit, fault.row, fault.remedy if fault.spoils else culprit.remedy, call, evidence
    )


def hidden_overflow(call: Surveyed, evidence: Evidence) -> Iterator[Fault]:
    """An overflow of float16 may leave no trace but zeros, as it does in a norm."""
    made = (var for op in call.survey.live for var in op.outputs if var.is_inexact)
    if not (np.isfinite(evidence.sizes).all() and any(v.aval.dtype == np.float16 for v in made)):
        return
    # A mask may well overflow, towards negative infinity.
    found = (c for c in _search(_ends, call)[1] if c.is_overflow and c.given > 0)
    if (culprit := next(found, None)) and (site := _site_of(culprit, call)) is not None:
        fault = _placed(
            culprit, _row_after(site, culprit.steps, evidence), culprit.remedy, call, evidence
        )
        yield fault._replace(spoils=True, is_own=True)


def _row_after(site: int, steps: Index, evidence: Evidence) -> int:
    """The first row that ends once an operation has run, at these steps of the scans around it."""
    rows = list(enumerate(evidence.rows.layers))
    own = [
        (i, row) for i, row in rows if row.slice and row.slice == steps[: len(row.slice)]
    ] or rows
    return next((i for i, row in own if row.site >= site), own[-1][0] + 1)


def _search(function: PyTree, call: Surveyed) -> tuple[Culprit | None, list[Culprit]]:
    """The culprit of the function's results, and all that there are."""
    graph, run = Walker().graph(trace(functools.partial(function, call), call.arrays)), Run()
    return run.blame_in(graph, call.arrays), run.culprits


def _site_of(culprit: Culprit, call: Surveyed) -> int | None:
    """JAX gives an operation's copies, and its derivative, the traceback that it has itself."""
    traceback = culprit.op.eqn.source_info.traceback
    sites = (at for at, op in enumerate(call.ops) if op.eqn.source_info.traceback is traceback)
    return next(sites, None)


def _ends(call: Surveyed, arrays: list[jax.Array]) -> list[jax.Array]:
    """The counted outputs, and then the loss."""
    signature, count = call.traced.signature, len(call.traced.arrays)
    outputs = jaxpr_as_fun(signature.program.jaxpr)(*arrays[:count])
    results = outputs[: len(signature.result.positions)]
    loss = jaxpr_as_fun(call.loss.jaxpr)(*arrays[count:], *results) if call.loss else []
    return [*(outputs[index] for index in call.survey.counted), *loss]


def _gradients(call: Surveyed, arrays: list[jax.Array]) -> PyTree:
    def of_params(params: dict[int, jax.Array]) -> list[jax.Array]:
        ends = _ends(call, [params.get(index, array) for index, array in enumerate(arrays)])
        return ends[-1:] if call.loss else ends

    model = call.survey.model
    places = [model.indices[path] for path in call.survey.params if model.var(path).is_inexact]
    ends, pull_back = jax.vjp(of_params, {place: arrays[place] for place in places})
    return pull_back(
        [jnp.ones_like(y) if call.loss else cotangent(i, y) for i, y in enumerate(ends)]
    )


def _placed(culprit: Culprit, i: int, remedy: str, call: Surveyed, evidence: Evidence) -> Fault:
    """The operation lies in row `i`, or between that and the row before."""
    rows, said = evidence.rows, f"is where {culprit}."
    attention = next((row for row in rows.gauges["attention"] if row.after == i), None)
    if lies_in_row(culprit.forward or culprit.op, i, call):
        found = evidence.at_layer("non_finite", min(i, len(rows.layers) - 1), said, remedy)
    elif attention:
        found = fault_at(attention, i, "non_finite", said, remedy)
    else:
        said = f"is followed by an operation at fault: {culprit}."
        found = evidence.at_layer("non_finite", i - 1, said, remedy)
    return found._replace(source=culprit.source)
