"""What a report measures besides layers: residual streams, attention and routers."""

import bisect
import collections
import functools
import math
import posixpath
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxnet_init.base.host import numpy_for
from jaxnet_init.base.runtime import placed_by_compiler, working_dtype
from jaxnet_init.base.types import Array, Shape
from jaxnet_init.core.wiring import Wiring
from jaxnet_init.graph.jaxprs import OWN_DERIVATIVE, Call, Op, Var, needed, read, run, sources
from jaxnet_init.graph.layers import FoundLayer, Picks, stacks_around
from jaxnet_init.graph.model import Origin
from jaxnet_init.graph.moves import MOVES, Takers
from jaxnet_init.graph.reading import Reading
from jaxnet_init.graph.running import Values
from jaxnet_init.graph.signals import Made
from jaxnet_init.graph.softmaxes import ADJUSTMENTS, attention_at, factors_back, find_softmaxes

COLUMNS = {
    "streams": ("shortcut", "branch"),
    "attention": ("logit_std", "logit_max", "entropy", "step_std"),
    "routers": ("busiest", "idle"),
}
# The operations that pick the largest entries, with the parameter that names their axis.
_CHOICES = {"argmax": "axes", "top_k": "axis", "approx_top_k": "reduction_dimension"}
# Masks add -10,000 or less to a logit.
_UNSEEN = -5e3


class Dial(NamedTuple):
    """Some of a gauge's numbers, which `measure` takes from `var` once `step` has run.

    Attributes:
        inside: the operations within the step that lead to `var`, which are then run again.
    """

    step: Call
    var: Var
    measure: Callable[[jax.Array], list[jax.Array]]
    inside: Sequence[Op] = ()

    def read(self, values: Values) -> jax.Array:
        given = sources(self.inside, [self.var])
        own = dict(zip(given, jax.lax.stop_gradient(read(values, given)), strict=True))
        run(self.inside, own)
        wide = jnp.asarray(own[self.var], working_dtype(self.var.aval.dtype))
        return placed_by_compiler(lambda x: jnp.stack(self.measure(x)).astype(float), jax.P(), wide)


class Gauge(NamedTuple):
    """One row of one of the tables in `COLUMNS`, or a row for each slice of its stacks.

    Attributes:
        op: the addition, the start of the softmax, or the choice of experts.
        stacks, picks: as for a `FoundLayer`.
        paths: the parameters that could set its numbers.
        size: the size of a head, the count of experts, or 0.
        factor, is_masked: as for `Attention`.
    """

    table: str
    path: str
    op: Op
    dials: tuple[Dial, ...]
    stacks: tuple[Op, ...]
    picks: Picks
    paths: tuple[str, ...]
    size: int = 0
    factor: float = 1.0
    is_masked: bool = False

    @property
    def is_open(self) -> bool:
        return not any(dial.step.closed_by for dial in self.dials)

    def table_from(self, readings: Sequence[Array]) -> Array:
        """From its dials' numbers, (slices, columns). The steps of other loops are averaged."""
        steps = tuple(axis for axis, loop in enumerate(self.op.scans) if loop not in self.stacks)
        joined = numpy_for(*readings).concatenate(readings, -1)
        return joined.mean(steps).reshape(-1, joined.shape[-1])


class Gauges:
    """Finds them among the operations that reach an output, which come in order."""

    def __init__(
        self,
        reading: Reading,
        layers: Sequence[FoundLayer],
        ops: Sequence[Op],
        sites: Mapping[Call, int],
    ) -> None:
        self._reading, self._ops, self._sites, self._takers = reading, ops, sites, Takers(ops)
        self._owners = collections.defaultdict[str, list[FoundLayer]](list)
        for layer in layers:
            for path in layer.paths:
                self._owners[path].append(layer)
        self._giving = {tap.var: layer for layer in layers for tap in layer.taps}
        self.softmaxes = {
            softmax: attention_at(softmax, self._takers, reading.uses)
            for softmax in find_softmaxes(ops, self._takers)
        }

    def all(self, wiring: Wiring) -> list[Gauge]:
        return [*self._streams(wiring), *self._attention(), *self._routers()]

    def _gauge(
        self,
        table: str,
        layers: Sequence[FoundLayer],
        op: Op,
        dials: Sequence[Dial],
        paths: Sequence[str],
    ) -> Gauge:
        """It is named after these layers."""
        path, picks = (
            _shared_path({each.path for each in layers}),
            layers[0].picks if layers else (),
        )
        path = path or "attention" * (table == "attention")
        stacks = stacks_around(op, self._reading.uses)
        return Gauge(table, path, op, tuple(map(self._outside, dials)), stacks, picks, tuple(paths))

    def _layers_of(self, paths: Sequence[str], op: Op) -> list[FoundLayer]:
        """Each parameter's layer. Of the slices of a stack, it is the last before the operation."""

        def latest(layers: list[FoundLayer]) -> FoundLayer:
            count = bisect.bisect(layers, self._sites[op], key=self._site)
            return layers[count - 1 if count and layers[0].picks else 0]

        return [latest(self._owners[path]) for path in paths if path in self._owners]

    def _site(self, layer: FoundLayer) -> int:
        return self._sites[layer.taps[0].step]

    def _outside(self, dial: Dial) -> Dial:
        """Stepping into a function with a derivative of its own would lose that derivative."""
        closed = next((call for call in dial.step.calls if call.name in OWN_DERIVATIVE), None)
        if closed is None or any(isinstance(c, Op) for c in dial.step.calls[len(closed.calls) :]):
            return dial
        return dial._replace(step=closed, inside=needed(self._inside[closed], [dial.var]))

    @functools.cached_property
    def _inside(self) -> Mapping[Call, list[Op]]:
        found = collections.defaultdict(list)
        for op in self._ops:
            for call in op.calls:
                found[call].append(op)
        return found

    def _streams(self, wiring: Wiring) -> Iterator[Gauge]:
        for branch in wiring.branches():
            made = next(filter(wiring.is_stream, wiring.users(branch.end))).source
            if not isinstance(made, Made):
                continue
            members = sorted(self._layers_of(branch.members, made.op), key=self._site)
            if layers := self._layers_of(branch.chain.last, made.op) or members[-1:]:
                terms = sorted(made.op.inputs, key=lambda v: self._reading.signals[v] is branch.end)
                dials = [Dial(made.op, var, _size) for var in terms]
                yield self._gauge("streams", layers[:1], made.op, dials, branch.members)

    def _attention(self) -> Iterator[Gauge]:
        for softmax, found in self.softmaxes.items():
            if found is None or softmax.classes < 2:
                continue
            steps = found.mix.params["dimension_numbers"][0][found.values]
            dials = (
                Dial(softmax.first, softmax.logits, functools.partial(_of_logits, softmax.axes)),
                Dial(
                    found.mix, found.mix.inputs[found.values], functools.partial(_of_steps, steps)
                ),
            )
            layers = self._layers_of(found.paths, softmax.first)
            gauge = self._gauge("attention", layers, softmax.first, dials, found.paths)
            yield gauge._replace(size=found.size, factor=found.factor, is_masked=found.is_masked)

    def _routers(self) -> Iterator[Gauge]:
        """A layer whose largest outputs are picked, or whose softmax weights other signals."""
        choices = [
            (op, tuple(np.ravel(op.params[_CHOICES[op.name]]).tolist()), True)
            for op in self._ops
            if op.name in _CHOICES
        ]
        for softmax, attention in self.softmaxes.items():
            if not attention and softmax.weights and self._weights_a_signal(softmax.weights):
                choices.append((softmax.first, softmax.axes, False))
        taken = set[FoundLayer]()
        for op, axes, is_hard in choices:
            scores, count = op.inputs[0], math.prod(op.inputs[0].shape[axis] for axis in axes)
            layer = self._scoring(scores)
            if layer and layer not in taken and layer.taps[0].units == count > 1 == len(axes):
                taken.add(layer)
                dial = Dial(op, scores, functools.partial(_of_choices, axes[0], is_hard))
                gauge = self._gauge("routers", [layer], op, [dial], layer.paths)
                yield gauge._replace(size=count)

    def _scoring(self, scores: Var) -> FoundLayer | None:
        through = (*ADJUSTMENTS, "exp", "logistic")
        before = factors_back(scores, lambda op: op.name in through)
        layers = (self._giving[var] for var in before if var in self._giving)
        return next((layer for layer in layers if layer.paths), None)

    def _weights_a_signal(self, weights: Var) -> bool:
        origin = self._reading.model.origin
        return any(
            op.name in ("dot_general", "mul") and origin(op.inputs[1 - position]) == Origin.DATA
            for op, position in self._takers.of(weights, (*MOVES, "slice"))
        )


def _shared_path(paths: Collection[str]) -> str:
    return posixpath.commonpath(paths) or min(paths) if all(paths) and paths else ""


def _size(x: jax.Array) -> list[jax.Array]:
    # Not the root mean square, which a few huge entries would set in a trained language model.
    return [jnp.abs(x).mean()]


def _of_logits(axes: Shape, logits: jax.Array) -> list[jax.Array]:
    """Of the rows that have a choice. The entropy is a share of what uniform weights would have."""
    top = logits.max(axes, keepdims=True)
    shifted = jnp.where(is_seen := logits > _UNSEEN, logits - top, 0)
    powers = jnp.where(is_seen, jnp.exp(shifted), 0)
    terms = is_seen.astype(logits.dtype), shifted, shifted * shifted, powers, powers * shifted
    count, first, second, total, weighted = (term.sum(axes) for term in terms)
    has_choice, count, total = count > 1, jnp.maximum(count, 1), jnp.maximum(total, 1)
    spread = jnp.sqrt(jnp.maximum(second / count - jnp.square(first / count), 0))
    entropy, most = (jnp.log(total) - weighted / total).sum(), jnp.log(count).sum()
    return [
        spread.sum() / jnp.maximum(has_choice.sum(dtype=logits.dtype), 1),
        jnp.where(has_choice, jnp.abs(top.squeeze(axes)), 0).max(),
        jnp.where(most > 0, entropy / most, 1),
    ]


def _of_steps(axes: Shape, values: jax.Array) -> list[jax.Array]:
    """How far the steps lie from their mean, as a share of their size."""
    apart = jnp.abs(values - values.mean(tuple(axes), keepdims=True)).mean()
    return [jnp.where((size := jnp.abs(values).mean()) > 0, apart / size, 1)]


def _of_choices(axis: int, is_hard: bool, scores: jax.Array) -> list[jax.Array]:
    """The share of the tokens that the busiest expert gets, and how many experts get none."""
    scores = jnp.moveaxis(scores, axis, -1)
    if is_hard:
        shares = jax.nn.one_hot(scores.argmax(-1), scores.shape[-1], dtype=scores.dtype)
    else:
        shares = jax.nn.softmax(scores)
    load = shares.mean(range(scores.ndim - 1))
    return [load.max(), (load < 1e-6).sum(dtype=scores.dtype)]
