"""A report on one call: its statistics, and the checks that need more than statistics."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from jaxnet_init.base import checks
from jaxnet_init.base.errors import located
from jaxnet_init.base.host import on_host
from jaxnet_init.base.progress import waiting
from jaxnet_init.base.runtime import vector_jit
from jaxnet_init.base.shards import fetch
from jaxnet_init.base.types import PyTree
from jaxnet_init.initializers import normal
from jaxnet_init.reports.faults import leaks, non_finite, weights
from jaxnet_init.reports.faults.evidence import Fault
from jaxnet_init.reports.findings import causes, findings
from jaxnet_init.reports.focus import focus_of
from jaxnet_init.reports.passes import Passes, both_passes
from jaxnet_init.reports.report import Report
from jaxnet_init.reports.stats import Model, Stats, measured, surveyed
from jaxnet_init.reports.survey import Loss, Survey, Surveyed

# Of all outputs together. Past this, copies of them and their gradients would take a gigabyte.
_MOST_COPIED = 2**27


def diagnose(
    spec: Model,
    params: PyTree,
    x: PyTree,
    *inputs: PyTree,
    loss: Loss | None = None,
    causal: bool = False,
    **options: PyTree,
) -> Report:
    """Run the model forward and backward, and report each layer's signal, gradient and faults.

    Args:
        spec: a spec, or any function `fn(params, x, *inputs, **options)`.
        params: its parameters. For a function, they are in the model's own form.
        x: a batch of real inputs.
        inputs: any further inputs of the model.
        loss: a function from the output to a scalar. Without one, a fixed array of standard normal
            numbers is pulled back.
        causal: whether no step may depend on a later one. Steps lie along the second axis of `x`
            and of the output.
        options: for a spec, `state`, `key`, `train` and `mask`, as in `apply_with_state`. A
            function gets them all as keywords.

    >>> net = jx.Sequential(jx.Dense(8, 8, kernel_init=jx.initializers.normal(1e4)), jx.Dense(8, 2))
    >>> x = jax.random.normal(jax.random.key(1), (32, 8))
    >>> finding = jx.diagnose(net, jx.init(net, jax.random.key(0)), x).findings[0]
    >>> finding.kind, finding.path
    ('exploding', 'dense_0')
    """
    # The guard would stop the spec's scalars, and the numbers to be read.
    with jax.transfer_guard("allow"), np.errstate(all="ignore"):
        call = surveyed(spec, params, (x, *inputs), loss, options)
        with located("diagnose"):
            _check_causal(call.survey, checks.flag(causal, "causal"))
        with waiting("diagnose: running"):
            return _Examination(call, causal).report()


def _check_causal(survey: Survey, causal: bool) -> None:
    focus, outputs = focus_of(survey), survey.model.graph.outputs
    if causal and not any(focus.has_steps(outputs[index].shape) for index in focus.outputs):
        shapes = [each.shape for each in (*survey.model.data[:1], *survey.model.outputs[:1])]
        raise ValueError(
            f"causal is True, but the input and the output have the shapes {shapes}; "
            "both have to start with (batch, steps), so map the model over a batch if it takes none"
        )


class _Examination:
    def __init__(self, call: Surveyed, causal: bool) -> None:
        self._call, self._survey, self._causal = call, call.survey, causal
        size = sum(row.size for row in self._survey.rows.layers)
        # In NumPy if it can be, since compiling the statistics would take longer than the passes.
        self._in_numpy = size <= _MOST_COPIED and on_host(*call.traced.arrays)

    def report(self) -> Report:
        more = self._measure()
        evidence = self._evidence
        more += [*self._leaks(), *non_finite.hidden_overflow(self._call, evidence)]
        faults = [non_finite.explained(f, self._call, evidence) for f in causes(evidence, more)]
        found = findings(faults, self._call.rows_with(f.site for f in faults)) if faults else []
        return Report(evidence.rows, evidence.tables, found, evidence.notes)

    def _measure(self) -> list[Fault]:
        """Take the statistics, and look for copies. The passes' arrays are freed after that."""
        survey, arrays = self._survey, self._call.arrays
        stats, passes = self._run(arrays, is_focused=False)
        self._evidence = (stats or measured(survey, arrays, passes, np))._evidence()
        self._evidence.chance = fetch(passes.chance)
        self._excuse_fresh_statistics()
        values: PyTree = {path: arrays[survey.model.indices[path]] for path in survey.params}
        values = jax.tree.map(np.asarray, values) if self._in_numpy else values
        return list(weights.copies(self._evidence, values, passes.grads))

    def _run(self, arrays: list[jax.Array], *, is_focused: bool) -> tuple[Stats | None, Passes]:
        if not self._in_numpy:
            return _in_program(self._survey, arrays, np.bool_(is_focused))
        return None, jax.tree.map(np.asarray, _copies(self._survey, arrays, np.bool_(is_focused)))

    def _excuse_fresh_statistics(self) -> None:
        """Statistics that have seen no data leave a signal as it is, which training would not."""
        if not (found := self._survey.running):
            return
        i, paths = found
        values = fetch([self._call.arrays[self._survey.model.indices[path]] for path in paths])
        if all(np.isin(np.unique(each), (0, 1)).all() for each in values):
            self._evidence.judged = i
            self._evidence.notes.append(
                f"{self._survey.rows.layers[i].label} runs on statistics that have seen no data, "
                "so later sizes were not judged. Run the model in training mode to judge them."
            )

    def _leaks(self) -> Iterator[Fault]:
        focus, evidence = focus_of(self._survey), self._evidence
        is_finite = np.isfinite(evidence.layers["grad_mean_abs"]).all()
        if not (focus.outputs and is_finite and (self._causal or focus.grid[0] > 1)):
            return
        # A factor of zeros would hide a leak until it has been trained.
        arrays, indices = list(self._call.arrays), self._survey.model.indices
        zeros = (
            evidence.rows.params[at].path for at in np.flatnonzero(evidence.params["mean_abs"] == 0)
        )
        for path in {path for path in zeros if evidence.rows.facts[path].role != "bias"}:
            arrays[indices[path]] = _stirred(arrays[indices[path]])
        reached = fetch(self._run(arrays, is_focused=True)[1].reached)

        def strays(mask: np.ndarray) -> np.ndarray:
            passes = fetch(_copies(self._survey, arrays, np.True_))
            taps = (tap for layer in self._survey.layers for tap in layer.taps)
            seen = [
                each._replace(grad=np.where(leaks.over_output(mask, tap), each.grad, 0), mask=None)
                for each, tap in zip(passes.taps, taps, strict=True)
            ]
            stats = measured(self._survey, arrays, passes._replace(taps=seen), np)
            return np.asarray(stats.layers["grad_mean_abs"]) > 0

        yield from leaks.faults(evidence, self._call, focus, reached, self._causal, strays)


def _stirred(array: jax.Array) -> jax.Array:
    return array + normal(0.02)(jax.random.key(0), array.shape, array.dtype)


@vector_jit("survey")
def _in_program(
    survey: Survey, arrays: list[jax.Array], is_focused: np.bool_
) -> tuple[Stats, Passes]:
    passes = both_passes(survey, arrays, is_focused, in_place=True)
    return measured(survey, arrays, passes, jnp), passes._replace(state={}, taps=[], dials=[])


@vector_jit("survey")
def _copies(survey: Survey, arrays: list[jax.Array], is_focused: np.bool_) -> Passes:
    return both_passes(survey, arrays, is_focused, in_place=False)._replace(state={})
