"""From a spec and a key to arrays."""

from typing import Any

import jax

from jaxnet_init.base.errors import located
from jaxnet_init.core.outline import Outline, Table
from jaxnet_init.core.queries import resolve
from jaxnet_init.core.spec import Spec
from jaxnet_init.random.draws import draw_many
from jaxnet_init.random.keys import Keys


def init(spec: Spec, key: jax.Array, *, dtype: Any = None) -> Any:
    """Draw a spec's parameters.

    Each one depends only on `key`, its path and its own `Param`. The call works under `jit` and
    `vmap`, but is quickest without them: it then compiles one program for each distribution,
    however many shapes there are.

    Args:
        spec: a layer, a wrapper, a `Param`, or any dict, list or tuple of specs.
        key: a PRNG key, typed or legacy.
        dtype: for every Param that states none. It defaults to the initializer's, then to float32.

    Returns:
        Nested dicts of arrays, inside the same dicts, lists and tuples as `spec`.

    >>> net = jx.Sequential(jx.Dense(4, 2), jx.Activation("selu"))
    >>> jax.tree.map(jnp.shape, jx.init(net, jax.random.key(0)))
    {'dense_0': {'bias': (2,), 'kernel': (4, 2)}}
    """
    outline = Outline(spec)
    return outline.nest(_draw_table(resolve(outline.params, dtype), key))


def init_state(spec: Spec) -> Any:
    """Make a spec's running statistics, as a tree apart so that no optimiser touches them."""
    outline = Outline(spec)
    return outline.nest(_draw_table(resolve(outline.statistics, None), jax.random.key(0)))


def _draw_table(table: Table, key: jax.Array) -> dict[str, jax.Array]:
    with located("init"):
        keys = Keys.for_paths(key, list(table))
    arrays, plans = {}, {}
    for index, (path, param) in enumerate(table.items()):
        with located(path or "Param"):
            if jax.dtypes.canonicalize_dtype(param.dtype) != param.dtype:
                raise ValueError(
                    f"dtype is {param.dtype}, which JAX would narrow; "
                    "call jax.config.update('jax_enable_x64', True) first, or ask for 32 bits"
                )
            if (plan := param.init.plan(param)) is not None:
                plans[index] = plan
            else:
                array = param.init.fill(keys[index], param)
                arrays[index] = array if keys.device is None else jax.device_put(array, keys.device)
    arrays.update(zip(plans, draw_many(keys.take(list(plans)), list(plans.values())), strict=True))
    return {path: arrays[index] for index, path in enumerate(table)}
