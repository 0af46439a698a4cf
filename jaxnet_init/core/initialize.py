"""From a spec and a key to arrays."""

from collections.abc import Mapping

import jax
from jax.sharding import Sharding
from jax.typing import DTypeLike

from jaxnet_init.base import shards
from jaxnet_init.base.errors import listing, located
from jaxnet_init.base.progress import progress
from jaxnet_init.base.runtime import own_transfers
from jaxnet_init.base.types import PyTree
from jaxnet_init.core.node import Table
from jaxnet_init.core.outline import Outline
from jaxnet_init.core.param import Param
from jaxnet_init.core.paths import join
from jaxnet_init.core.queries import resolve
from jaxnet_init.core.selectors import BySelector, by_selector, last_matches
from jaxnet_init.core.spec import Spec, Wrapper
from jaxnet_init.initializers.given import Given, original
from jaxnet_init.random.draws import draw_from_host, draw_many
from jaxnet_init.random.keys import Keys, as_key

type Shardings = Sharding | jax.P | BySelector[Sharding | jax.P] | None


def init(
    spec: Spec, key: jax.Array, *, dtype: DTypeLike | None = None, sharding: Shardings = None
) -> PyTree:
    """Draw a spec's parameters.

    Each one depends only on `key`, its path and its own `Param`. The call works under `jit` and
    `vmap`, but is quickest without them: it then compiles one program for each distribution,
    however many shapes there are.

    Args:
        spec: a layer, a wrapper, a `Param`, or any dict, list or tuple of specs.
        key: a PRNG key, typed or legacy.
        dtype: for every Param that states none. It defaults to the initializer's, then to float32.
        sharding: one `Sharding`, or `{selector: Sharding}`, where the last match wins and the rest
            are replicated. Each device makes only its share, of the same values as without.

    Returns:
        Nested dicts of arrays, inside the same dicts, lists and tuples as `spec`.

    >>> net = jx.Sequential(jx.Dense(4, 2), jx.Activation("selu"))
    >>> jax.tree.map(jnp.shape, jx.init(net, jax.random.key(0)))
    {'dense_0': {'bias': (2,), 'kernel': (4, 2)}}
    """
    outline = Outline(spec, "loaded")
    arrays, shardings = _draw(outline, resolve(outline.params, dtype), key, sharding)
    return outline.nest(_finished(outline, arrays, shardings))


def init_state(spec: Spec, *, sharding: Shardings = None) -> PyTree:
    """Make a spec's running statistics, as a tree apart so that no optimiser touches them.

    Args:
        spec: any spec.
        sharding: as for `init`.
    """
    outline = Outline(spec, "loaded")
    with own_transfers():
        key = jax.random.key(0)
    return outline.nest(_draw(outline, resolve(outline.statistics, None), key, sharding)[0])


def _draw(
    outline: Outline, table: Table, key: jax.Array, sharding: Shardings
) -> tuple[dict[str, jax.Array], dict[str, Sharding]]:
    with located("init"):
        key = as_key(key)
        shardings = {} if sharding is None else _shardings(outline, table, sharding)
    return draw_table(table, key, shardings), shardings


def _finished(
    outline: Outline, arrays: dict[str, jax.Array], shardings: Mapping[str, Sharding]
) -> dict[str, jax.Array]:
    """With the values that wrappers work out from the drawn ones, inner wrappers first."""
    for node in reversed(list(outline.root.descendants())):
        if node.wrappers and type(node.spec).finish_init is not Wrapper.finish_init:
            paths = {path: join(node.path, path) for path in node.table}
            paths = {path: whole for path, whole in paths.items() if whole in arrays}
            inits = {path: outline.params[whole].init for path, whole in paths.items()}
            loaded = {
                p for p, i in inits.items() if isinstance(i, Given) and i is not node.table[p].init
            }
            values = {path: arrays[whole] for path, whole in paths.items()}
            with located(node.place), own_transfers():
                for path, array in node.spec.finish_init(node, values, loaded).items():
                    array, whole = array.astype(values[path].dtype), paths[path]
                    sharding = shardings.get(whole) or outline.params[whole].placement
                    arrays[whole] = array if sharding is None else shards.place(array, sharding)
    return arrays


def draw_table(
    table: Table, key: jax.Array, shardings: Mapping[str, Sharding]
) -> dict[str, jax.Array]:
    """An array for each path of a table that leaves nothing open."""
    require_values(table)
    shardings = {at: own for at, p in table.items() if (own := p.placement)} | {**shardings}
    for path, param in table.items():
        with located(path or "Param"):
            _check_param(param, shardings.get(path))
    paths = [param.init.key_path(path) for path, param in table.items()]
    with own_transfers():
        return _draw_each(table, Keys.for_paths(key, paths), shardings)


def _draw_each(table: Table, keys: Keys, shardings: Mapping[str, Sharding]) -> dict[str, jax.Array]:
    anywhere = keys.anywhere() if shardings else keys
    arrays, by_host, by_program = {}, {}, {}
    is_a_load = len(table) > 1 and any(isinstance(param.init, Given) for param in table.values())
    entries = progress(table.items(), "init: loading") if is_a_load else table.items()
    for index, (path, param) in enumerate(entries):
        with located(path or "Param"):
            if (plan := param.init.plan(param)) is not None and plan.goes_by_host(keys):
                by_host[index] = plan, shardings.get(path, keys.home)
            elif isinstance(param.init, Given):  # which needs no key
                arrays[index] = param.init.placed(param, shardings.get(path, keys.home))
            elif path in shardings:
                arrays[index] = param.init.fill(anywhere[index], param, shardings[path])
            elif plan is not None:
                by_program[index] = plan
            else:
                array = param.init.fill(keys[index], param)
                arrays[index] = array if keys.home is None else jax.device_put(array, keys.home)
    if by_program:
        drawn = draw_many(keys.take(list(by_program)), list(by_program.values()))
        arrays.update(zip(by_program, drawn, strict=True))
    if by_host:
        plans, destinations = zip(*by_host.values(), strict=True)
        drawn = draw_from_host(keys.take(list(by_host)), plans, destinations)
        arrays.update(zip(by_host, drawn, strict=True))
    return {path: arrays[index] for index, path in enumerate(table)}


def require_values(table: Table) -> None:
    """Refuse what only an abstract model could give."""
    inits = {path: param.init for path, param in table.items()}
    if paths := [at for at, i in inits.items() if isinstance(i, original) and i.values is None]:
        raise ValueError(
            f"the model is abstract, so it has no values for {listing(paths, 24)}; adopt one that "
            "has, load them with jx.Pretrained, or give each an initializer with jx.WithInit"
        )


def _check_param(param: Param, sharding: Sharding | None) -> None:
    if jax.dtypes.canonicalize_dtype(param.dtype) != param.dtype:
        raise ValueError(
            f"dtype is {param.dtype}, which JAX would narrow; "
            "call jax.config.update('jax_enable_x64', True) first, or ask for 32 bits"
        )
    if sharding is not None:
        shards.check_divides(sharding, param.shape)


def _shardings(outline: Outline, table: Table, sharding: Shardings) -> dict[str, Sharding]:
    """A sharding for every path. What no selector matches is replicated."""
    if not isinstance(sharding, Mapping):
        return dict.fromkeys(table, shards.as_sharding(sharding, "sharding"))
    rules = by_selector(shards.as_sharding)(sharding, "sharding")
    # Parameters and statistics both, so that one mapping serves `init` and `init_state`.
    chosen = last_matches(rules, outline.stored_sites(), "sharding")
    if not rules:
        return {}
    first = rules[0][1]
    rest = first.update(spec=jax.P()) if isinstance(first, jax.NamedSharding) else first
    return {path: chosen.get(path, rest) for path in table}
