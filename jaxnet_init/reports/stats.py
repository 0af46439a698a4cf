"""One forward and one backward pass, with statistics of every layer and parameter."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxnet_init.base.errors import located
from jaxnet_init.base.host import on_host
from jaxnet_init.base.runtime import vector_jit
from jaxnet_init.base.shards import fetch
from jaxnet_init.core.outline import Outline
from jaxnet_init.core.spec import Layer, Spec, Wrapper
from jaxnet_init.core.trees import read
from jaxnet_init.reports import any_model, in_numpy, measures
from jaxnet_init.reports.findings import find
from jaxnet_init.reports.passes import Call, Loss, both_passes, check_batch_and_loss, prepare
from jaxnet_init.reports.probes import (
    FIELDS,
    Copy,
    first_array,
    fitting,
    is_real,
)
from jaxnet_init.reports.report import Report
from jaxnet_init.reports.rows import Rows, label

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
        spec: a spec, or any `fn(params, x)`, whose layers are then found as by `infer`.
        params, x, state, key, train, mask: as for `apply_with_state`. Use a real batch.
        loss: from the output to a scalar. Without one, a fixed standard normal is pulled back.

    >>> net = jx.Sequential(jx.Dense(8, 8, kernel_init=jx.initializers.normal(1e4)), jx.Dense(8, 2))
    >>> x = jax.random.normal(jax.random.key(1), (32, 8))
    >>> finding = jx.diagnose(net, jx.init(net, jax.random.key(0)), x).findings[0]
    >>> finding.kind, finding.path
    ('exploding', 'dense_0')
    """
    with jax.transfer_guard("allow"):  # for the spec's scalars, and the numbers to be read
        if callable(spec) and not isinstance(spec, Layer | Wrapper | type):
            return _of_function(spec, params, x, loss, state, key, train or None, mask).report()
        call = prepare(spec, params, x, state, key, train, mask, loss)
        return (_on_host(call) or _in_program(call, False).stats).report()


def _of_function(fn: Any, params: Any, x: Any, loss: Loss | None, *for_specs: Any) -> Stats:
    with located("diagnose"):
        if any(option is not None for option in for_specs):
            raise TypeError(
                "state, key, train and mask are for a spec; set them inside the function"
            )
        check_batch_and_loss(x, loss)
        rows, *tables = any_model.measure(fn, params, x, loss)
    return _assembled(np, rows, *fetch((*tables, _of_input(x, None))))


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
    return _in_program(prepare(spec, params, x, state, key, train, mask, loss), False).stats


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
    return _in_program(prepare(spec, params, x, state, key, train, mask, loss), True)


@vector_jit("has_grads")
def _in_program(call: Call, has_grads: bool) -> Step:
    stacks, width = call.survey.stacks, len(FIELDS) + 1
    probes = {path: jnp.zeros((*stack, width), float) for path, stack in stacks.items()}
    value, grads, state, probes = both_passes(call, probes)
    seen = (probes[path].reshape(-1, width) for path in stacks)
    layers = [table[:, :-1] / jnp.maximum(table[:, -1:], 1) for table in seen]
    params = [measures.of_slices(*each) for each in _with_grads(call, grads)]
    stats = _assembled(jnp, call.survey.rows, layers, params, _of_input(call.x, call.mask))
    return Step(value, grads, state, stats) if has_grads else Step(None, None, None, stats)


def _of_input(x: Any, mask: Any) -> jax.Array | None:
    signal = first_array(x)
    return None if signal is None else measures.of_output(signal, fitting(mask, signal))


def _on_host(call: Call) -> Stats | None:
    """The same, measured in NumPy, since compiling the statistics takes longer than the passes."""
    survey, arrays = call.survey, jax.tree.leaves((call.params, call.x))
    size = sum(row.size for row in survey.rows.layers)
    signal = first_array(call.x)
    is_plain = survey.log.is_plain and call.mask is None and size <= _MOST_COPIED
    measured = [*jax.tree.leaves(call.params), *[signal] * (signal is not None)]
    if not (is_plain and on_host(*arrays) and all(map(is_real, measured))):
        return None
    grads, copies, is_single = _copies(call)
    if not is_single:  # the copies of a layer that ran more than once are sums
        return None
    pairs = zip(copies, survey.stacks.values(), strict=True)
    layers = [in_numpy.of_outputs(y, grad, len(stack)) for (y, grad), stack in pairs]
    params = [in_numpy.of_params(*each) for each in _with_grads(call, grads)]
    given = None if signal is None else in_numpy.of_outputs(signal, signal, 0)[0, :-1]
    return _assembled(np, survey.rows, layers, params, given)


@vector_jit()
def _copies(call: Call) -> tuple[Any, list[Any], jax.Array]:
    def probe(path: str, stack: tuple[int, ...]) -> Copy:
        like = jnp.zeros((*stack, *call.survey.log.shapes[path][0]), float)
        return Copy(like, like, jnp.zeros(stack, float))

    probes = {path: probe(path, stack) for path, stack in call.survey.stacks.items()}
    _, grads, _, copies = both_passes(call, probes)
    calls = jnp.concatenate([jnp.ones(1, float), *(copy.calls.ravel() for copy in copies.values())])
    return grads, [copies[path][:2] for path in probes], calls.max() == 1


def _with_grads(call: Call, grads: Any) -> Iterator[tuple[Any, Any, int]]:
    """Each parameter, its gradient, and its count of stacked axes."""
    table = Outline.of(call.spec).params
    values, by_path = read(call.params, table, "params"), read(grads, table, "grads")
    for path, param in table.items():
        value, grad = values[path], by_path[path]
        grad = jnp.zeros_like(value) if grad.dtype == jax.dtypes.float0 else grad
        yield value, grad, param.stacked


def _assembled(xp: Any, rows: Rows, layers: list[Any], params: list[Any], given: Any) -> Stats:
    """From a table for each path, with a row for each slice."""

    def columns(tables: list[Any], order: tuple[int, ...], names: tuple[str, ...]) -> Any:
        table = xp.concatenate([t.astype(float) for t in (xp.zeros((0, len(names))), *tables)])
        return dict(zip(names, table[np.array(order, np.int32)].T, strict=True))

    return Stats(
        columns(layers, rows.layer_order, FIELDS),
        columns(params, rows.param_order, measures.OF_PARAMS),
        None if given is None else dict(zip(measures.OF_OUTPUTS, given, strict=True)),
        rows,
    )
