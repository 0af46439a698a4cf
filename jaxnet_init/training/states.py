"""Transformations whose state takes for granted that their updates are applied as they are."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.extend.core import Var
lazy import optax

from jaxnet_init.base.errors import listing, located
from jaxnet_init.core.node import Table
from jaxnet_init.core.trees import leaf_paths, map_by_path
from jaxnet_init.training import steps


def refuse_copies(init: optax.TransformInitFn, params: optax.Params, table: Table) -> None:
    """Refuse an `lr` on a parameter that the state holds a copy of.

    Such a transformation steers by the distance from its copy, so a factor on its updates is not
    a factor on its rate. `steer` keeps the copy of a schedule-free one in step, and DoG's own rate
    is such a factor.
    """
    paths = leaf_paths(params)
    scaled = {
        path
        for path in paths
        if not (table[path].frozen or any(steps.has_factor(table[path], n) for n in (0, 1)))
    }
    if not scaled:
        return

    def rest_of_state(params: optax.Params) -> optax.OptState:
        state = _change(optax.contrib.ScheduleFreeState, lambda s: s._replace(z=None), init(params))
        return _change((optax.contrib.DoGState, optax.contrib.DoWGState), lambda _: None, state)

    jaxpr = jax.make_jaxpr(rest_of_state)(params)
    read = {var for var in jaxpr.outvars if isinstance(var, Var)}
    for eqn in reversed(jaxpr.eqns):
        if not read.isdisjoint(eqn.outvars):
            read.update(var for var in eqn.invars if isinstance(var, Var))
    pairs = zip(paths, jaxpr.invars, strict=True)
    if copied := [path for path, var in pairs if var in read and path in scaled]:
        raise ValueError(
            f"optimizer: tx keeps a copy of {listing(copied)} and steers by it, so the lr of "
            "jx.Scaled would not scale its learning rate. If tx wraps another transformation, as "
            "sam does, put jx.optimizer around that one; else drop lr=, and give those parameters "
            "a transformation of their own with optax.partition"
        )


def steer(
    old: optax.OptState, new: optax.OptState, table: Table
) -> tuple[optax.OptState, dict[str, jax.Array]]:
    """The new state as it is after adjusted updates, and by path what to add to some of those.

    A schedule-free transformation steps a sequence z, and its parameters follow z's average. So
    z takes the factor and the constraints, and the parameter moves by its share of that change.
    """
    shifts: dict[str, jax.Array] = {}

    def schedule_free(
        state: optax.contrib.ScheduleFreeState, before: optax.contrib.ScheduleFreeState
    ) -> optax.contrib.ScheduleFreeState:
        b1, total, earlier = map(steps.widened, (state.b1, state.weight_sum, before.weight_sum))
        share = 1 - b1 + b1 * (total - earlier) / jnp.where(total > 0, total, 1)

        def moved(path: str, z: jax.Array, last: jax.Array) -> jax.Array:
            if not steps.is_adjusted(param := table[path]):
                return z
            given, start = steps.widened(z), steps.widened(last)
            with located(path or "Param"):
                wanted = steps.projected(param, start + steps.scaled(param, given - start))
            wanted = wanted.astype(z.dtype)
            shifts[path] = share.astype(given.dtype) * (steps.widened(wanted) - given)
            return wanted

        return state._replace(z=map_by_path(moved, state.z, before.z))

    new = _change(optax.contrib.ScheduleFreeState, schedule_free, new, old)
    # A line search keeps the loss and gradient of where it meant to go. Infinity marks them stale.
    searches = optax.ScaleByZoomLinesearchState, optax.ScaleByBacktrackingLinesearchState
    new = _change(searches, lambda s: s._replace(value=jnp.full_like(s.value, jnp.inf)), new)
    return new, shifts


def _change(
    kinds: type | tuple[type, ...], function: Callable[..., optax.OptState], *states: optax.OptState
) -> optax.OptState:
    """The first state, with `function` of the matching parts in place of each of these kinds."""

    def each(part: optax.OptState, *others: optax.OptState) -> optax.OptState:
        return function(part, *others) if isinstance(part, kinds) else part

    return jax.tree.map(each, *states, is_leaf=lambda part: isinstance(part, kinds))
