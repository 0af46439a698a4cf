"""A forward and a backward pass with probes, for a function that is not a spec."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxnet_init.reports import losses, measures
from jaxnet_init.reports.found_layers import Found, KeepingDerivatives, find_layers
from jaxnet_init.reports.passes import Loss, random_like
from jaxnet_init.reports.probes import first_array
from jaxnet_init.reports.rows import Rows, lay_out
from jaxnet_init.tracing.graph import Graph, Op, every_op, run, run_scan
from jaxnet_init.tracing.model import Model, check_function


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

    @jax.jit
    def both_passes(arrays: list[Any], inputs: list[Any]) -> tuple[list[Any], list[Any]]:
        def forward(trained: dict[str, Any], probes: list[Any]) -> tuple[jax.Array, Any]:
            new = {model.indices[path]: array for path, array in trained.items()}
            merged = [new.get(index, array) for index, array in enumerate(arrays)]
            by_op = dict(zip(layers, probes, strict=True))
            (y,), seen = _run(model.graph, [*merged, *inputs], by_op, layers)
            return y, seen

        trained = {path: arrays[model.indices[path]] for path in table}
        probes = [jnp.zeros(spot.stack, float) for spot, _ in layers.values()]
        y, pull_back, seen = jax.vjp(forward, trained, probes, has_aux=True)
        grads, sizes = pull_back(random_like(y) if loss is None else jnp.ones_like(y))
        in_order = (op for op in every_op(model.graph) if op in layers)
        by_op = dict(zip(in_order, seen, strict=True))
        of_layers = [
            jnp.column_stack([by_op[op].reshape(size.size, -1).astype(float), size.ravel()])
            for op, size in zip(layers, sizes, strict=True)
        ]
        return of_layers, [
            measures.of_slices(trained[p], grads[p], table[p].stacked) for p in table
        ]

    rows = lay_out([spot for spot, _ in layers.values()], table, table, is_spec=False)
    of_layers, of_params = both_passes(model.params.arrays, model.args.arrays)
    return rows, of_layers, of_params


def _run(
    graph: Graph, inputs: Sequence[Any], probes: dict[Op, Any], layers: dict[Op, Found]
) -> tuple[list[Any], list[jax.Array]]:
    """The outputs, and each layer's `OF_OUTPUTS`, since the backward pass may stop short of it."""
    seen: list[jax.Array] = []

    def bind(op: Op, *args: Any) -> list[Any]:
        if inner := [each for body in op.bodies for each in every_op(body) if each in probes]:

            def step(inputs: list[Any], own: list[Any]) -> tuple[list[Any], list[jax.Array]]:
                return _run(op.bodies[0], inputs, dict(zip(inner, own, strict=True)), layers)

            outputs, stacked = run_scan(op, args, step, [probes[each] for each in inner])
            seen.extend(stacked)
            return outputs
        outputs = op.bind(*args)
        if op not in probes:
            return outputs
        batch_first = jnp.moveaxis(jnp.atleast_1d(outputs[0]), layers[op].batch_axis, 0)
        seen.append(measures.of_output(jax.lax.stop_gradient(batch_first), None))
        return [_sized(outputs[0], probes[op])]

    return run(graph.ops, dict(zip(graph.inputs, inputs, strict=True)), graph.outputs, bind), seen


@jax.custom_vjp
def _sized(y: jax.Array, probe: jax.Array) -> jax.Array:
    """`y`. The probe's "gradient" is the mean absolute gradient of `y`."""
    return y


_sized.defvjp(lambda y, _: (y, None), lambda _, grad: (grad, measures.mean_abs(grad).astype(float)))
