"""Draw parts of any model again, by the rules and presets that specs take."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxnet_init.base import shards
from jaxnet_init.base.errors import located
from jaxnet_init.core.initialize import draw_table
from jaxnet_init.presets.depth import Network
from jaxnet_init.presets.with_init import as_rules, choose_inits
from jaxnet_init.random.keys import as_key
from jaxnet_init.tracing.infer import sites, unchanged
from jaxnet_init.tracing.model import Model
from jaxnet_init.tracing.residuals import Arrangement
from jaxnet_init.tracing.uses import Uses


def reinit(fn: Callable[..., Any], params: Any, key: jax.Array, *args: Any, rules: Any) -> Any:
    """Return `params` with what the rules match drawn again, by the fans that `infer` reads.

    Each array is drawn with `key_for(key, path)`, and keeps its dtype, box and sharding. A preset
    leaves norms and the biases of recurrent layers as the model made them.

    Args:
        fn: the forward pass, `fn(params, *args)`. It is traced, not run.
        params: any pytree, a whole NNX or Equinox model too.
        key: a PRNG key.
        args: example inputs.
        rules: a preset, or `{selector: initializer or preset}`, as for `WithInit`.

    >>> params, x = {"w": jnp.zeros((500, 8))}, jnp.ones(8)
    >>> forward = lambda params, x: params["w"] @ x
    >>> new = jx.reinit(forward, params, jax.random.key(0), x, rules=jx.presets.he())
    >>> round(float(new["w"].std()), 1)
    0.5
    """
    with located("reinit"):
        key, rules, model = as_key(key), as_rules(rules, "rules"), Model(fn, params, args)
        uses = Uses(model)
        found = [site for site in sites(model, uses, params) if site.param.role != "statistic"]
        arrangement = functools.cache(lambda: Arrangement(model, uses))
        network = Network(lambda: arrangement().chain(), lambda: arrangement().branches())
        inits = choose_inits(rules, found, network)
    table, stacks, shardings = {}, {}, {}
    for path, param, _, _ in found:
        if isinstance(init := inits.get(path, unchanged()), unchanged):
            continue
        # Initializers take stacked axes first.
        stack = getattr(param, "stack_axes", ())
        leading = tuple(range(len(stack)))
        shape = (*(param.shape[axis] for axis in stack), *param.slice_shape)
        table[path] = param._unchecked(init=init, shape=shape, stack_axes=leading)
        sharding = _placement(model.params.arrays[model.indices[path]])
        if stack != leading:
            stacks[path] = leading, stack, sharding
        elif sharding is not None:
            shardings[path] = sharding
    drawn = draw_table(table, key, shardings)
    for path, (leading, stack, sharding) in stacks.items():
        array = jnp.moveaxis(drawn[path], leading, stack)
        drawn[path] = array if sharding is None else shards.place(array, sharding)
    return model.with_params(drawn)


def _placement(array: Any) -> jax.sharding.Sharding | None:
    """Where an array was put, if it was put anywhere."""
    if isinstance(array, jax.core.Tracer):
        sharding = jax.typeof(array).sharding
        return sharding if any(sharding.spec) else None
    return getattr(array, "sharding", None) if getattr(array, "committed", True) else None
