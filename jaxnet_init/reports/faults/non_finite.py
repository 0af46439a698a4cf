"""From a layer that shows a NaN or an overflow to the operation that made it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun

from jaxnet_init.base.types import PyTree
from jaxnet_init.graph.jaxprs import Walker, trace
from jaxnet_init.reports.faults.evidence import Evidence, Fault, fault_at
from jaxnet_init.reports.faults.operations import Culprit, Run
from jaxnet_init.reports.passes import cotangent
from jaxnet_init.reports.survey import Surveyed


def explained(fault: Fault, call: Surveyed, evidence: Evidence) -> Fault:
    """The fault of that operation, if there is one, and else this fault as it is."""
    culprit = None
    if fault.kind == "non_finite" and not fault.is_own:
        is_forward = not np.isfinite([*evidence.sizes, evidence.loss or 0]).all()
        culprit, others = _search(_ends, call)
        if not (culprit or is_forward):
            culprit, others = _search(_gradients, call)
        # A later layer may have hidden it from the outputs, as a ReLU hides a negative infinity.
        culprit = culprit or next(iter(others), None)
    elif fault.kind in ("dead", "vanishing", "collapsed") and _has_float16(call):
        # An overflow may end as zeros, as it does in a norm.
        culprit = next((each for each in _search(_ends, call)[1] if each.is_overflow), None)
    return fault if culprit is None else _placed(fault, culprit, call, evidence)


def _has_float16(call: Surveyed) -> bool:
    made = (var for op in call.survey.live for var in op.outputs if var.is_inexact)
    return any(var.aval.dtype == np.float16 for var in made)


def _search(function: PyTree, call: Surveyed) -> tuple[Culprit | None, list[Culprit]]:
    """The culprit of the function's results, and all the others."""

    def with_origin(culprit: Culprit) -> Culprit:
        # JAX gives the operations of a derivative the traceback of the one that they come from.
        traceback = culprit.op.eqn.source_info.traceback
        origins = (op for op in call.ops if op.eqn.source_info.traceback is traceback)
        return (
            culprit._replace(forward=next(origins, culprit.op))
            if function is _gradients
            else culprit
        )

    graph, run = Walker().graph(trace(functools.partial(function, call), call.arrays)), Run()
    found = run.blame_in(graph, call.arrays)
    return found and with_origin(found), list(map(with_origin, run.culprits))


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


def _placed(fault: Fault, culprit: Culprit, call: Surveyed, evidence: Evidence) -> Fault:
    """The operation lies in the row that shows it, or between that and the row before."""
    rows, i = evidence.rows, fault.row
    is_growth = fault.kind == "non_finite" and fault.spoils
    said, remedy = f"is where {culprit}.", fault.remedy if is_growth else culprit.remedy
    lines = [call.rows_with().sources[row.site] for row in rows.layers[i : i + 1]]
    attention = next((row for row in rows.gauges["attention"] if row.after == i), None)
    if (culprit.forward or culprit.op).is_in_layer or culprit.source in lines or not i:
        found = evidence.at_layer("non_finite", min(i, len(rows.layers) - 1), said, remedy)
    elif attention:
        found = fault_at(attention, i, "non_finite", said, remedy)
    else:
        said = f"is followed by an operation at fault: {culprit}."
        found = evidence.at_layer("non_finite", i - 1, said, remedy)
    return found._replace(source=culprit.source)
