"""Keep the weight decay of a step as it is in the base, whatever rate `MuP` sets.

An update is multiplied by the rate, so the transformation is shown each parameter divided by it.
That is right only if the transformation reads parameters for nothing but their decay.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxnet_init.base.errors import listing
from jaxnet_init.base.types import PyTree
from jaxnet_init.core.node import Table
from jaxnet_init.core.param import Param
from jaxnet_init.core.trees import leaf_paths, map_by_path
from jaxnet_init.graph.constants import distinct
from jaxnet_init.graph.jaxprs import Var, Walker, trace
from jaxnet_init.graph.views import Follower, Stop, View, as_output, joined, others


def rate_by_size(param: Param) -> float:
    """The part of its `lr` that `MuP` set."""
    return 1.0 if param._factors is None or param.frozen else param._factors.rate


def over_rates(params: PyTree, table: Table) -> PyTree:
    """The parameters as weight decay has to see them."""

    def over_rate(path: str, value: jax.Array) -> jax.Array:
        rate = rate_by_size(table[path])
        return value if rate == 1 else value * jnp.asarray(1 / rate, value.dtype)

    return map_by_path(over_rate, params)


def refuse_other_uses(update: Callable[[PyTree], PyTree], params: PyTree, table: Table) -> None:
    """Raise if `update(params)` does more with a parameter than add a multiple of it."""
    graph = Walker().graph(trace(update, params))
    follower = Follower(graph)

    def only_decays(var: Var) -> bool:
        stops = follower.stops(var, View.of(var.shape), _through_a_number)
        live = (stop for stop in stops if stop.op in follower.live)
        return all(stop.op.name in ("add", "sub") and stop.view.factor is None for stop in live)

    inputs = zip(leaf_paths(params), graph.inputs, strict=True)
    if read := [at for at, var in inputs if rate_by_size(table[at]) != 1 and not only_decays(var)]:
        raise ValueError(
            f"optimizer: tx reads {listing(read)} for more than weight decay, as LAMB, Adafactor, "
            "line searches and schedule-free optimizers do, so MuP's rates do not hold for it. Use "
            "Adam, SGD or Muon with a schedule, and chain any clipping by the parameters' size "
            "outside jx.optimizer"
        )


def _through_a_number(stop: Stop) -> View | None:
    if stop.op.name == "concatenate":  # as in `optax.flatten`
        return joined(stop)
    is_scaled = stop.op.name == "mul" and distinct(others(stop)[0]) == 1
    return as_output(stop).replace(factor=None) if is_scaled else None
