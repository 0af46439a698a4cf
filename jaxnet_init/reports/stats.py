"""One forward and one backward pass, with statistics of every layer and parameter."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxnet_init.base import checks
from jaxnet_init.base.errors import located
from jaxnet_init.base.host import on_host
from jaxnet_init.base.runtime import vector_jit
from jaxnet_init.base.shards import fetch
from jaxnet_init.base.types import Array, PyTree
from jaxnet_init.core.spec import Spec
from jaxnet_init.graph.forms import arrays_in
from jaxnet_init.graph.traced import Traced, trace_call, with_arrays
from jaxnet_init.reports import measures
from jaxnet_init.reports.findings import find
from jaxnet_init.reports.passes import Passes, both_passes
from jaxnet_init.reports.report import Report
from jaxnet_init.reports.rows import Rows, label
from jaxnet_init.reports.survey import Loss, Survey, survey_of

type Model = Spec | Callable[..., PyTree]

# Of all outputs together. Past this, copies of them and their gradients would take a gigabyte.
_MOST_COPIED = 2**27


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Stats:
    """The numbers of `diagnose`, as a pytree.

    Attributes:
        layers: `{statistic: vector}`, with an entry for each of `layer_labels`.
        params: likewise, for `param_labels`.
        input: the statistics of the input, or None if it has no floats.
    """

    layers: dict[str, jax.Array]
    params: dict[str, jax.Array]
    input: dict[str, jax.Array] | None
    _rows: Rows

    @property
    def layer_labels(self) -> list[str]:
        return [row.label for row in self._rows.layers]

    @property
    def param_labels(self) -> list[str]:
        return [label(*row) for row in self._rows.params]

    def report(self) -> Report:
        """Fetch the numbers and look for faults. Call this outside `jit`."""
        if (shape := self.layers["mean"].shape)[:-1]:
            raise ValueError(
                f"these are the statistics of {shape[:-1]} calls; "
                "take one, as in jax.tree.map(lambda a: a[-1], stats)"
            )
        layers, params, x = fetch((self.layers, self.params, self.input))
        return Report(self._rows, layers, params, find(self._rows, layers, params, x))


class Step(NamedTuple):
    """What `grad_with_stats` returns."""

    loss: jax.Array
    grads: PyTree
    state: PyTree
    stats: Stats


def diagnose(
    spec: Model,
    params: PyTree,
    x: PyTree,
    *inputs: PyTree,
    loss: Loss | None = None,
    **options: PyTree,
) -> Report:
    """Run one forward and one backward pass, and report each layer's signal, gradient and faults.

    Args:
        spec: a spec, or any `fn(params, x, *inputs, **options)`.
        params, x, inputs: as for `apply`. Use a real batch.
        loss: from the output to a scalar. Without one, a fixed standard normal is pulled back.
        options: for a spec, `state`, `key`, `train` and `mask`, as in `apply_with_state`.

    >>> net = jx.Sequential(jx.Dense(8, 8, kernel_init=jx.initializers.normal(1e4)), jx.Dense(8, 2))
    >>> x = jax.random.normal(jax.random.key(1), (32, 8))
    >>> finding = jx.diagnose(net, jx.init(net, jax.random.key(0)), x).findings[0]
    >>> finding.kind, finding.path
    ('exploding', 'dense_0')
    """
    with jax.transfer_guard("allow"):  # for the spec's scalars, and the numbers to be read
        traced, survey, arrays = _prepare(spec, params, (x, *inputs), loss, options)
        size = sum(row.size for row in survey.rows.layers)
        if size > _MOST_COPIED or not on_host(*traced.arrays):
            return _in_program(survey, arrays, False)[0].report()
        # In NumPy, since compiling the statistics would take longer than the passes.
        passes, arrays = jax.tree.map(np.asarray, _copies(survey, arrays)), traced.arrays
        with np.errstate(all="ignore"):
            return _measured(survey, arrays, passes, np).report()


def layer_stats(
    spec: Model,
    params: PyTree,
    x: PyTree,
    *inputs: PyTree,
    loss: Loss | None = None,
    **options: PyTree,
) -> Stats:
    """The numbers of `diagnose` as a pytree, for use inside `jit`, `scan` or `vmap`.

    >>> net = jx.Repeat(jx.Dense(8, 8), 3)
    >>> stats = jax.jit(jx.layer_stats)(net, jx.init(net, jax.random.key(0)), jnp.ones((4, 8)))
    >>> stats.layer_labels, stats.layers["std"].shape
    (['Dense[0]', 'Dense[1]', 'Dense[2]'], (3,))
    """
    return _in_program(*_prepare(spec, params, (x, *inputs), loss, options)[1:], False)[0]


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
    """
    traced, survey, arrays = _prepare(spec, params, (x, *inputs), loss, options)
    stats, (value, grads, state) = _in_program(survey, arrays, True)
    rest = {at: a for at, a in arrays_in(params).items() if at not in grads}
    grads = with_arrays(params, grads | jax.tree.map(jnp.zeros_like, rest))
    return Step(value, grads, traced.outline.nest(state) if traced.outline else state, stats)


def _prepare(
    model: Model,
    params: PyTree,
    inputs: Sequence[PyTree],
    loss: Loss | None,
    options: Mapping[str, PyTree],
) -> tuple[Traced, Survey, list[jax.Array]]:
    """The call, what it shows without running, and the arrays of the model and the loss."""
    with located("diagnose"):
        checks.not_empty(inputs[0])
        if not (loss is None or callable(loss)):
            raise TypeError(f"loss is {checks.brief(loss)}; pass a function of the output")
        traced = trace_call(model, params, inputs, options)
        survey, closed_over = survey_of(traced, loss)
    return traced, survey, [*traced.arrays, *closed_over]


@vector_jit("survey", "has_grads")
def _in_program(survey: Survey, arrays: list[jax.Array], has_grads: bool) -> tuple[Stats, PyTree]:
    passes = both_passes(survey, arrays, in_place=True)
    step = (passes.loss, passes.grads, passes.state) if has_grads else None
    return _measured(survey, arrays, passes, jnp), step


@vector_jit("survey")
def _copies(survey: Survey, arrays: list[jax.Array]) -> Passes:
    return both_passes(survey, arrays, in_place=False)._replace(loss=None, state={})


def _measured(survey: Survey, arrays: list[jax.Array], passes: Passes, xp: ModuleType) -> Stats:
    """The statistics, computed by NumPy or by JAX."""

    def columns(tables: list[Array], order: tuple[int, ...], names: tuple[str, ...]) -> PyTree:
        table = xp.concatenate([t.astype(float) for t in (xp.zeros((0, len(names))), *tables)])
        return dict(zip(names, table[np.array(order, np.int32)].T, strict=True))

    calls, params, given = iter(passes.taps), [], None
    layers = [
        functools.reduce(xp.add, (next(calls).table(tap, layer) for tap in layer.taps))
        / len(layer.taps)
        for layer in survey.layers
    ]
    for path, param in survey.params.items():
        pair = xp.asarray(arrays[survey.model.indices[path]]), passes.grads[path]
        values, grads = (xp.moveaxis(a, param.stack_axes, range(len(param.stack))) for a in pair)
        params.append(measures.of_params(values, grads, len(param.stack)))
    if (index := survey.input) is not None:
        table = measures.of_outputs(xp.atleast_2d(arrays[index]), passes.input_mask, 0)
        given = dict(zip(measures.OF_OUTPUTS, table[0], strict=True))
    return Stats(
        columns(layers, survey.rows.layer_order, (*measures.OF_OUTPUTS, "grad_mean_abs")),
        columns(params, survey.rows.param_order, measures.OF_PARAMS),
        given,
        survey.rows,
    )
