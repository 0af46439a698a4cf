"""A forward and a backward pass with probes, for a function that is not a spec."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxnet_init.core.outline import Table
from jaxnet_init.reports import losses, measures
from jaxnet_init.reports.found_layers import Found, KeepingDerivatives, find_layers
from jaxnet_init.reports.passes import Loss, random_like
from jaxnet_init.reports.probes import FIELDS, first_array
from jaxnet_init.reports.rows import Rows, lay_out
from jaxnet_init.tracing.graph import Graph, Op, every_op, run, run_scan
from jaxnet_init.tracing.model import Model, check_function

# Arrays by the `id` of a layer's operation, since a pytree's keys have to be sorted.
type ByLayer = dict[int, jax.Array]


def measure(
    fn: Callable[..., Any], params: Any, x: Any, loss: Loss | None
) -> tuple[Rows, list[Any], list[Any]]:
    """The rows, a table for each layer, and one for each parameter."""

    def result(params: Any, x: Any) -> Any:
        if first_array(output := fn(params, x)) is None:
            raise TypeError("the output has no floats, and so no gradient; return the logits")
        return first_array(output) if loss is None else losses.traced(loss, output)(output)

    check_function(fn)
    model = Model(result, params, (x,), KeepingDerivatives())
    layers, table = find_layers(model, params)
    if not layers:
        raise ValueError(
            "the function has no dense, convolution or embedding layer outside a recurrence; "
            "pass the parameters second and a batch third"
        )

    passes = jax.jit(functools.partial(_both_passes, model, layers, table, loss is not None))
    of_layers, of_params = passes(model.params.arrays, model.args.arrays)
    rows = lay_out([spot for spot, _ in layers.values()], table, table, is_spec=False)
    return rows, of_layers, of_params


def _both_passes(
    model: Model,
    layers: dict[Op, Found],
    table: Table,
    ends_in_loss: bool,
    arrays: list[Any],
    inputs: list[Any],
) -> tuple[list[jax.Array], list[jax.Array]]:
    def forward(trained: dict[str, Any], probes: ByLayer) -> tuple[jax.Array, ByLayer]:
        new = {model.indices[path]: array for path, array in trained.items()}
        merged = [new.get(index, array) for index, array in enumerate(arrays)]
        (y,), seen = _run(model.graph, layers, [*merged, *inputs], probes)
        return y, seen

    trained = {path: arrays[model.indices[path]] for path in table}
    probes = {id(op): jnp.zeros(spot.stack, float) for op, (spot, _) in layers.items()}
    y, pull_back, seen = jax.vjp(forward, trained, probes, has_aux=True)
    grads, sizes = pull_back(jnp.ones_like(y) if ends_in_loss else random_like(y))
    joined = (jnp.concatenate([seen[at].astype(float), sizes[at][..., None]], -1) for at in probes)
    of_params = [measures.of_slices(trained[at], grads[at], p.stacked) for at, p in table.items()]
    return [each.reshape(-1, len(FIELDS)) for each in joined], of_params


def _run(
    graph: Graph, layers: dict[Op, Found], inputs: Sequence[Any], probes: ByLayer
) -> tuple[list[Any], ByLayer]:
    """The outputs, and each layer's `OF_OUTPUTS`, since the backward pass may stop short of it."""
    seen: ByLayer = {}

    def bind(op: Op, *args: Any) -> list[Any]:
        inside = (id(each) for body in op.bodies for each in every_op(body) if each in layers)
        if own := {at: probes[at] for at in inside}:
            outputs, stacked = run_scan(
                op, args, functools.partial(_run, op.bodies[0], layers), own
            )
            seen.update(stacked)
            return outputs
        outputs = op.bind(*args)
        if op not in layers:
            return outputs
        batch_first = jnp.moveaxis(jnp.atleast_1d(outputs[0]), layers[op].batch_axis, 0)
        seen[id(op)] = measures.of_output(jax.lax.stop_gradient(batch_first), None)
        return [_sized(outputs[0], probes[id(op)])]

    return run(graph.ops, dict(zip(graph.inputs, inputs, strict=True)), graph.outputs, bind), seen


@jax.custom_vjp
def _sized(y: jax.Array, probe: jax.Array) -> jax.Array:
    """`y`. The probe's "gradient" is the mean absolute gradient of `y`."""
    return y


_sized.defvjp(lambda y, _: (y, None), lambda _, grad: (grad, measures.mean_abs(grad).astype(float)))
