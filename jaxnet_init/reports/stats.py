"""One forward and one backward pass, with statistics of every layer and parameter."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxnet_init.base import checks
from jaxnet_init.base.errors import listing, located
from jaxnet_init.base.host import numpy_for
from jaxnet_init.base.runtime import is_eager, vector_jit
from jaxnet_init.base.shards import fetch
from jaxnet_init.base.types import Array, PyTree
from jaxnet_init.core.spec import Spec
from jaxnet_init.graph.forms import arrays_in
from jaxnet_init.graph.traced import trace_call, with_arrays
from jaxnet_init.reports import measures
from jaxnet_init.reports.faults.evidence import Evidence
from jaxnet_init.reports.findings import causes, findings
from jaxnet_init.reports.gauges import COLUMNS
from jaxnet_init.reports.passes import Passes, both_passes
from jaxnet_init.reports.report import Report
from jaxnet_init.reports.rows import ParamFacts, Rows, numbered
from jaxnet_init.reports.survey import Loss, Survey, Surveyed

type Model = Spec | Callable[..., PyTree]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Stats:
    """The numbers of `diagnose`, as a pytree.

    Attributes:
        layers: `{statistic: vector}`, with an entry for each of `layer_labels`.
        params: the same for the parameters, with an entry for each of `param_labels`.
        streams: the same for the residual sums, with an entry for each of `labels("streams")`.
        attention: the same for attention, with an entry for each of `labels("attention")`.
        routers: the same for the routers, with an entry for each of `labels("routers")`.
        input: the statistics of the input, or None if it has no floats.
        loss: the loss, or None if none was given.
    """

    layers: dict[str, jax.Array]
    params: dict[str, jax.Array]
    streams: dict[str, jax.Array]
    attention: dict[str, jax.Array]
    routers: dict[str, jax.Array]
    input: dict[str, jax.Array] | None
    loss: jax.Array | None
    _rows: Rows

    @property
    def layer_labels(self) -> list[str]:
        return self.labels("layers")

    @property
    def param_labels(self) -> list[str]:
        return self.labels("params")

    def labels(self, table: str) -> list[str]:
        """Return the name of each entry in a table.

        Args:
            table: `"layers"`, `"params"`, `"streams"`, `"attention"` or `"routers"`.
        """
        return [row.label for row in self._rows.of(checks.one_of(self._tables)(table, "table"))]

    def with_updates(self, updates: PyTree) -> Stats:
        """Add `params["update_ratio"]`: each parameter's mean absolute update over its own size.

        Args:
            updates: what the optimizer returned, in the form of the parameters.
        """
        arrays, facts = arrays_in(updates), self._rows.facts
        if missing := [path for path in facts if path not in arrays]:
            raise ValueError(
                f"with_updates: updates lacks {listing(missing)}; pass a tree like the gradients"
            )
        sizes = [measures.of_gradients(*_by_slice(facts[path], arrays[path])) for path in facts]
        size = _columns(jnp, sizes, self._rows.orders["params"], ["size"])["size"]
        ratio = jnp.where(size == 0, 0, size / self.params["mean_abs"])
        return copy.replace(self, params=self.params | {"update_ratio": ratio})

    def flat(self) -> dict[str, float]:
        """`{name: scalar}` for a logger, with names such as `layers/dense_0/std`.

        The scalars are Python's, and are fetched in one go. Under `jit` they are arrays.
        """
        self._check_single()
        tables, loss = fetch((self._tables, self.loss)) if is_eager() else (self._tables, self.loss)
        named: dict[str, PyTree] = {} if loss is None else {"loss": loss}
        for table, columns in tables.items():
            for number, name in enumerate(numbered(self.labels(table))):
                named |= {
                    f"{table}/{name}/{key}": column[number] for key, column in columns.items()
                }
        return {name: float(value) for name, value in named.items()} if is_eager() else named

    def report(self) -> Report:
        """Fetch the numbers and look for the faults that they show. Call this outside `jit`."""
        evidence = self._evidence()
        return Report(
            self._rows, evidence.tables, findings(causes(evidence), self._rows), evidence.notes
        )

    @property
    def _tables(self) -> dict[str, dict[str, jax.Array]]:
        return {name: getattr(self, name) for name in ("layers", "params", *COLUMNS)}

    def _evidence(self) -> Evidence:
        self._check_single()
        evidence = Evidence(self._rows, *fetch((self._tables, self.input, self.loss)))
        if closed := self._rows.unmeasured:
            evidence.notes.append(
                f"In a cond or a while loop, these were not measured: {listing(closed)}."
            )
        return evidence

    def _check_single(self) -> None:
        if (shape := self.layers["mean"].shape)[:-1]:
            raise ValueError(
                f"these are the statistics of {shape[:-1]} calls; take one, as in "
                "jax.tree.map(lambda a: a[-1], stats), or pass them to jx.History"
            )


class Step(NamedTuple):
    """What `grad_with_stats` returns.

    Attributes:
        loss: the value of the loss.
        grads: its gradients, in the form of the parameters.
        state: the new running statistics.
        stats: what `layer_stats` would return.
    """

    loss: jax.Array
    grads: PyTree
    state: PyTree
    stats: Stats


def layer_stats(
    spec: Model,
    params: PyTree,
    x: PyTree,
    *inputs: PyTree,
    loss: Loss | None = None,
    **options: PyTree,
) -> Stats:
    """Return the numbers of `diagnose` as a pytree, for use inside `jit`, `scan` or `vmap`.

    Args:
        spec: a spec, or any function `fn(params, x, *inputs, **options)`.
        params: its parameters. For a function, they are in the model's own form.
        x: a batch of inputs.
        inputs: any further inputs of the model.
        loss: a function from the output to a scalar. Without one, a fixed array of standard normal
            numbers is pulled back.
        options: for a spec, `state`, `key`, `train` and `mask`, as in `apply_with_state`. A
            function gets them all as keywords.

    >>> net = jx.Repeat(jx.Dense(8, 8), 3)
    >>> stats = jax.jit(jx.layer_stats)(net, jx.init(net, jax.random.key(0)), jnp.ones((4, 8)))
    >>> stats.layer_labels, stats.layers["std"].shape
    (['Dense[0]', 'Dense[1]', 'Dense[2]'], (3,))
    """
    return _stats_of(surveyed(spec, params, (x, *inputs), loss, options), False)[0]


def grad_with_stats(
    spec: Model,
    params: PyTree,
    x: PyTree,
    *inputs: PyTree,
    loss: Loss,
    **options: PyTree,
) -> Step:
    """Return `(loss, grads, new state, layer_stats)`, all from the same two passes.

    The gradients have the form of `params`, with zeros for its arrays that are no parameters. For
    a function, the new state is `{path: array}`.

    Args:
        spec: a spec, or any function `fn(params, x, *inputs, **options)`.
        params: its parameters. For a function, they are in the model's own form.
        x: a batch of inputs.
        inputs: any further inputs of the model.
        loss: a function from the output to a scalar.
        options: for a spec, `state`, `key`, `train` and `mask`, as in `apply_with_state`. A
            function gets them all as keywords.
    """
    call = surveyed(spec, params, (x, *inputs), loss, options)
    stats, (grads, state) = _stats_of(call, True)
    rest = {at: a for at, a in arrays_in(params).items() if at not in grads}
    grads = with_arrays(params, grads | jax.tree.map(jnp.zeros_like, rest))
    state = outline.nest(state) if (outline := call.traced.outline) else state
    return Step(jnp.asarray(stats.loss), grads, state, stats)


def surveyed(
    model: Model,
    params: PyTree,
    inputs: Sequence[PyTree],
    loss: Loss | None,
    options: Mapping[str, PyTree],
) -> Surveyed:
    """The call, once its arguments are checked."""
    with located("diagnose"):
        checks.not_empty(inputs[0])
        if not (loss is None or callable(loss)):
            raise TypeError(f"loss is {checks.brief(loss)}; pass a function of the output")
        return Surveyed(model, trace_call(model, params, inputs, options), loss)


def _stats_of(call: Surveyed, has_grads: bool) -> tuple[Stats, PyTree]:
    stats, step = _in_program(call.survey, call.arrays, has_grads)
    return copy.replace(stats, _rows=call.rows_with()), step


@vector_jit("survey", "has_grads")
def _in_program(survey: Survey, arrays: list[jax.Array], has_grads: bool) -> tuple[Stats, PyTree]:
    passes = both_passes(survey, arrays, None, in_place=True)
    step = (passes.grads, passes.state) if has_grads else None
    return measured(survey, arrays, passes, jnp), step


def measured(survey: Survey, arrays: list[jax.Array], passes: Passes, xp: ModuleType) -> Stats:
    """The statistics, computed by NumPy or by JAX."""
    calls, dials, given = iter(passes.taps), iter(passes.dials), None
    tables: dict[str, list[Array]] = {name: [] for name in ("params", *COLUMNS)}
    tables["layers"] = [
        functools.reduce(xp.add, (next(calls).table(tap, layer) for tap in layer.taps))
        / len(layer.taps)
        for layer in survey.layers
    ]
    for path, param in survey.params.items():
        values = xp.asarray(arrays[survey.model.indices[path]])
        tables["params"].append(measures.of_params(*_by_slice(param, values, passes.grads[path])))
    for gauge in survey.gauges:
        tables[gauge.table].append(gauge.table_from([next(dials) for _ in gauge.dials]))
    if (index := survey.input) is not None:
        x = xp.atleast_2d(arrays[index])
        table = measures.of_outputs(x, passes.input_mask, 0, x.shape[-1])
        given = dict(zip(measures.OF_OUTPUTS, table[0], strict=True))
    names = {
        "layers": (*measures.OF_OUTPUTS, "grad_mean_abs"),
        "params": measures.OF_PARAMS,
        **COLUMNS,
    }
    columns = {t: _columns(xp, tables[t], survey.rows.orders[t], names[t]) for t in tables}
    return Stats(**columns, input=given, loss=passes.loss, _rows=survey.rows)


def _by_slice(param: ParamFacts, first: Array, second: Array | None = None) -> PyTree:
    """The arguments of a measure, with the axes of the stack first."""
    stack = range(len(param.stack))
    pair = (
        a if a is None else numpy_for(a).moveaxis(a, param.stack_axes, stack)
        for a in (first, second)
    )
    return *pair, len(stack)


def _columns(
    xp: ModuleType, tables: Sequence[Array], order: Sequence[int], names: Sequence[str]
) -> dict[str, jax.Array]:
    table = xp.concatenate([t.astype(float) for t in (xp.zeros((0, len(names))), *tables)])
    return dict(zip(names, table[np.array(order, np.int32)].T, strict=True))
