"""One forward and one backward pass, with statistics of every layer and parameter."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxnet_init.base import checks
from jaxnet_init.base.errors import listing, located
from jaxnet_init.core import masks
from jaxnet_init.core.forward import forward
from jaxnet_init.core.outline import Outline
from jaxnet_init.core.spec import Spec, as_module
from jaxnet_init.core.trees import read
from jaxnet_init.initializers import normal
from jaxnet_init.random.keys import as_key
from jaxnet_init.reports import measures
from jaxnet_init.reports.findings import find
from jaxnet_init.reports.probes import FIELDS, Log, Probes, first_array, fitting, places
from jaxnet_init.reports.report import Report
from jaxnet_init.reports.rows import Rows, label, rows_of

Loss = Callable[[Any], jax.Array]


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
        layers, params, x = jax.device_get((self.layers, self.params, self.input))
        return Report(self._rows, layers, params, find(self._rows, layers, params, x))


class Step(NamedTuple):
    """What `grad_with_stats` returns. `loss` is None if no loss was given."""

    loss: Any
    grads: Any
    state: Any
    stats: Stats


def diagnose(
    spec: Spec,
    params: Any,
    x: Any,
    *,
    state: Any = None,
    key: jax.Array | None = None,
    train: bool = False,
    loss: Loss | None = None,
    mask: Any = None,
) -> Report:
    """Run one forward and one backward pass, and report each layer's signal, gradient and faults.

    Args:
        spec, params, x, state, key, train, mask: as for `apply_with_state`. Use a real batch.
        loss: from the output to a scalar. Without one, a fixed standard normal is pulled back.

    >>> net = jx.Sequential(jx.Dense(8, 8, kernel_init=jx.initializers.normal(1e4)), jx.Dense(8, 2))
    >>> x = jax.random.normal(jax.random.key(1), (32, 8))
    >>> finding = jx.diagnose(net, jx.init(net, jax.random.key(0)), x).findings[0]
    >>> finding.kind, finding.path
    ('exploding', 'dense_0')
    """
    return _step(spec, params, x, state, key, train, loss, mask, False).stats.report()


def layer_stats(
    spec: Spec,
    params: Any,
    x: Any,
    *,
    state: Any = None,
    key: jax.Array | None = None,
    train: bool = False,
    loss: Loss | None = None,
    mask: Any = None,
) -> Stats:
    """The numbers of `diagnose` as a pytree, for use inside `jit`, `scan` or `vmap`.

    >>> net = jx.Repeat(jx.Dense(8, 8), 3)
    >>> stats = jax.jit(jx.layer_stats)(net, jx.init(net, jax.random.key(0)), jnp.ones((4, 8)))
    >>> stats.layer_labels, stats.layers["std"].shape
    (['Dense[0]', 'Dense[1]', 'Dense[2]'], (3,))
    """
    return _step(spec, params, x, state, key, train, loss, mask, False).stats


def grad_with_stats(
    spec: Spec,
    params: Any,
    x: Any,
    *,
    loss: Loss,
    state: Any = None,
    key: jax.Array | None = None,
    train: bool = False,
    mask: Any = None,
) -> Step:
    """Return `(loss, grads, new state, layer_stats)`, all from the same two passes."""
    return _step(spec, params, x, state, key, train, loss, mask, True)


def _step(
    spec: Spec,
    params: Any,
    x: Any,
    state: Any,
    key: Any,
    train: bool,
    loss: Any,
    mask: Any,
    has_grads: bool,
) -> Step:
    # The loss runs between two programs. Inside one, whatever it closes over would go stale.
    with located("diagnose"):
        spec, train = as_module(spec, "spec"), checks.flag(train, "train")
        key = None if key is None else as_key(key)
        mask = None if mask is None else masks.as_mask(mask, x)
        if not (loss is None or callable(loss)):
            raise TypeError(f"loss is {checks.brief(loss)}; pass a function of the output")
    output, pull_back, (state, rows) = _forward(spec, params, x, state, key, train, mask)
    value, cotangent = (None, None) if loss is None else _differentiate(loss, output)
    grads, stats = _backward(spec, params, x, mask, output, pull_back, cotangent, rows, has_grads)
    return Step(value, grads, state, stats)


@functools.partial(jax.jit, static_argnames="train")
def _forward(spec: Spec, params: Any, x: Any, state: Any, key: Any, train: bool, mask: Any) -> Any:
    outline, log = Outline(spec), Log()
    if outline.statistics and state is None:
        raise ValueError(
            f"the spec keeps the statistics {listing(list(outline.statistics))}; "
            "pass state=jx.init_state(spec), and train=True to see it as it trains"
        )

    def run(params: Any, probes: dict[str, jax.Array]) -> tuple[Any, Any]:
        observer = Probes(probes, log)
        return forward(outline, params, state or {}, x, key, train, mask, observer)

    stacks = {place.node.path: place.stack for place in places(outline.root)}
    probes = {path: jnp.zeros((*stack, len(FIELDS) + 1), float) for path, stack in stacks.items()}
    output, pull_back, statistics = jax.vjp(run, params, probes, has_aux=True)
    if first_array(output) is None:
        raise TypeError("the output has no floats, and so no gradient; leave out the last layer")
    return output, pull_back, (outline.nest(statistics), rows_of(outline, log))


def _differentiate(loss: Loss, output: Any) -> tuple[jax.Array, Any]:
    value, pull_back = jax.vjp(loss, output)
    if getattr(value, "shape", None) != () or first_array(value) is None:
        raise TypeError(f"loss returned {checks.brief(value)}; return one float, as with .mean()")
    return value, pull_back(jnp.ones_like(value))[0]


@functools.partial(jax.jit, static_argnames="has_grads")
def _backward(
    spec: Spec,
    params: Any,
    x: Any,
    mask: Any,
    output: Any,
    pull_back: Any,
    cotangent: Any,
    rows: Rows,
    has_grads: bool,
) -> tuple[Any, Stats]:
    grads, probes = pull_back(
        jax.tree.map(_random_like, output) if cotangent is None else cotangent
    )
    seen = [probes[path].reshape(-1, len(FIELDS) + 1) for path in rows.layer_paths]
    *sums, calls = _gathered(seen, rows.layer_order, len(FIELDS) + 1)
    layers = {name: total / jnp.maximum(calls, 1) for name, total in zip(FIELDS, sums, strict=True)}

    table, measured = Outline(spec).params, []
    values, by_path = read(params, table, "params"), read(grads, table, "grads")
    for path, param in table.items():
        value, grad = values[path], by_path[path]
        grad = jnp.zeros_like(value) if grad.dtype == jax.dtypes.float0 else grad
        measured.append(measures.of_slices(value, grad, param.stacked))
    columns = _gathered(measured, rows.param_order, len(measures.OF_PARAMS))

    signal = first_array(x)
    given = None if signal is None else measures.of_output(signal, fitting(mask, signal))
    inputs = None if given is None else dict(zip(measures.OF_OUTPUTS, given, strict=True))
    stats = Stats(layers, dict(zip(measures.OF_PARAMS, columns, strict=True)), inputs, rows)
    return grads if has_grads else None, stats


def _random_like(y: jax.Array) -> Any:
    if first_array(y) is None:
        return np.zeros(y.shape, jax.dtypes.float0)
    return jnp.zeros_like(y) + normal(1.0)(jax.random.key(0), y.shape, y.dtype)


def _gathered(tables: list[jax.Array], order: tuple[int, ...], width: int) -> list[jax.Array]:
    """The columns of these tables, one after another, with their rows in this order."""
    table = jnp.concatenate([jnp.zeros((0, width), float), *(t.astype(float) for t in tables)])
    return list(table[np.array(order, np.int32)].T)
