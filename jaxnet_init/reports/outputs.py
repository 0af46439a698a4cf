"""Each layer's output."""

import collections
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxnet_init.base.errors import located
from jaxnet_init.base.types import PyTree
from jaxnet_init.core.spec import Spec
from jaxnet_init.graph.jaxprs import Call, Var, read
from jaxnet_init.graph.layers import find_layers
from jaxnet_init.graph.reading import Reading
from jaxnet_init.graph.running import Values, finish, run_visiting
from jaxnet_init.graph.traced import Signature, trace_call


def outputs(
    spec: Spec | Callable[..., PyTree], params: PyTree, *args: PyTree, **options: PyTree
) -> dict[str, jax.Array]:
    """Return `{path: array}` with the output of each layer that has a row in `diagnose`.

    A layer in a `Repeat` or a scan has a leading axis for that, and one that is called several
    times has one for its calls. If those differ in shape, it gives a tuple.

    Args:
        spec: a spec, or any function `fn(params, *args, **options)`.
        params: its parameters. For a function, they are in the model's own form.
        args: the inputs of the model.
        options: for a spec, `state`, `key`, `train` and `mask`, as in `apply_with_state`. A
            function gets them all as keywords.

    >>> net = jx.Sequential(jx.Repeat(jx.Dense(4, 4), 3), jx.Activation("relu"))
    >>> seen = jx.outputs(net, jx.init(net, jax.random.key(0)), jnp.ones((2, 4)))
    >>> {path: y.shape for path, y in seen.items()}
    {'dense_0': (3, 2, 4), 'activation_0': (2, 4)}
    """
    with located("outputs"):
        signature, arrays, _, _ = trace_call(spec, params, args, options)
    return dict(outputs_of(signature, arrays))


@functools.partial(jax.jit, static_argnums=0)
def outputs_of(signature: Signature, arrays: list[jax.Array]) -> dict[str, jax.Array]:
    """`outputs` of a traced call."""
    reading = Reading(signature)
    taps = [(layer.path, tap) for layer in find_layers(reading.uses) for tap in layer.taps]
    wanted: dict[Call, list[Var]] = collections.defaultdict(list)
    for _, tap in taps:
        wanted[tap.step].append(tap.var)

    def visit(step: Call, values: Values, _: None) -> list[jax.Array]:
        finish(step, values)
        return [jnp.asarray(value) for value in read(values, wanted[step])]

    visits = {step: functools.partial(visit, step) for step in wanted}
    found = run_visiting(reading.model.graph, arrays, visits)[1]
    calls = collections.defaultdict(list)
    for path, tap in taps:
        calls[path].append(found[tap.step][wanted[tap.step].index(tap.var)])
    # Ordered, since `jit` sorts the keys of a plain dict.
    return collections.OrderedDict((path, _joined(each)) for path, each in calls.items())


def _joined(calls: list[jax.Array]) -> PyTree:
    if len({(y.shape, y.dtype) for y in calls}) > 1:
        return tuple(calls)
    return jnp.stack(calls) if len(calls) > 1 else calls[0]
