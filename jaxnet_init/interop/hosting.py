"""What a spec needs in order to live in another library's module."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxnet_init.base import checks
from jaxnet_init.base.errors import located
from jaxnet_init.base.types import PyTree
from jaxnet_init.core.caches import apply_with_cache
from jaxnet_init.core.context import Context
from jaxnet_init.core.forward import apply_with_state
from jaxnet_init.core.initialize import init, init_state
from jaxnet_init.core.outline import Outline
from jaxnet_init.core.param import Param
from jaxnet_init.core.selectors import BySelector, by_selector, last_matches
from jaxnet_init.core.spec import Layer, Spec, Wrapper
from jaxnet_init.core.trees import map_by_path
from jaxnet_init.noise.alpha import alpha_dropout
from jaxnet_init.wrappers.frozen import Frozen

type Names = tuple[str | tuple[str, ...] | None, ...]
type AxisNames = BySelector[Sequence[str | tuple[str, ...] | None] | jax.P]


def _as_partition(value: object, name: str) -> jax.P:
    if not isinstance(value, tuple | list | jax.P):
        raise TypeError(f"{name} is {checks.brief(value)}; pass axis names, as in (None, 'model')")
    return jax.P(*value)


as_axis_names = checks.optional(by_selector(_as_partition))


def first_values(
    spec: Spec, key: jax.Array | None, dtype: Any, axis_names: Any, box: Callable[..., object]
) -> PyTree:
    """Parameters, or without a key statistics, each as `box(array, its axis names or None)`.

    If the names are those of the current mesh, each device draws only its share.
    """
    outline, rules = Outline.of(spec), axis_names or ()
    names: dict[str, Names] = {}
    for path, partition in last_matches(rules, outline.stored_sites(), "sharding").items():
        shape = outline.root.table[path].shape
        if len(partition) > len(shape):
            with located(path):
                raise ValueError(f"sharding names {len(partition)} axes of {shape}; name fewer")
        names[path] = (*partition, *[None] * (len(shape) - len(partition)))
    used = set(jax.tree.leaves(names))
    is_on_mesh = used and used <= set(jax.sharding.get_abstract_mesh().axis_names)
    sharding = dict(rules) if is_on_mesh else None
    if key is None:
        tree = init_state(spec, sharding=sharding)
    else:
        tree = init(spec, key, dtype=dtype, sharding=sharding)
    return map_by_path(lambda path, array: box(array, names.get(path)), tree)


def run(
    spec: Spec, params: PyTree, state: PyTree, cache: PyTree, x: PyTree, /, **options: PyTree
) -> tuple[PyTree, PyTree]:
    """What a module's call returns, and the new statistics."""
    if cache is None:
        return apply_with_state(spec, params, state, x, **options)
    return apply_with_cache(spec, params, cache, x, state=state, **options), {}


def may_draw(spec: Layer | Wrapper) -> bool:
    """Whether training might ask for a key."""
    cache = vars(spec)
    if "_draws" not in cache:  # every training call asks
        parts = [spec._wrapped] if isinstance(spec, Wrapper) else spec.parts().values()
        inner = (may_draw(part) for part in parts if isinstance(part, Layer | Wrapper))
        cache["_draws"] = not _is_all_frozen(spec) and (spec.may_draw or any(inner))
    return bool(cache["_draws"])


def _is_all_frozen(spec: object) -> bool:
    return isinstance(spec, Frozen) and spec.where is None


def with_moving_statistics(spec: Layer | Wrapper, moving: bool) -> Layer | Wrapper:
    """A spec whose layers with statistics are in this mode, whatever that of the call."""

    def is_end(node: PyTree) -> bool:
        parts = node.parts().values() if isinstance(node, Layer) else ()
        has_state = any(isinstance(part, Param) and part.role == "statistic" for part in parts)
        return has_state or _is_all_frozen(node)

    return jax.tree.map(lambda n: _InMode(n, moving) if is_end(n) else n, spec, is_leaf=is_end)


class _InMode(Wrapper):
    train: bool

    def forward(self, params: PyTree, x: PyTree, ctx: Context) -> PyTree:
        return super().forward(params, x, ctx.replace(train=self.train))


def drop(module: Any, x: PyTree, next_key: Callable[[], jax.Array]) -> PyTree:
    """Alpha dropout with a module's settings. As in Flax, rates 0 and 1 take no key."""
    rate = checks.probability(module.rate, "rate")
    is_certain = isinstance(rate, float) and rate in (0, 1)
    if is_certain and rate == 0:
        return x
    key = jax.random.key(0) if is_certain else next_key()
    options = {"broadcast_dims": module.broadcast_dims, "fixed_point": module.fixed_point}
    return alpha_dropout(key, x, rate, **options)


def top_names(spec: Spec) -> tuple[list[str], list[str]]:
    """The first level of the paths of the parameters, and of the statistics."""
    outline = Outline.of(spec)
    tables = outline.params, outline.statistics
    params, statistics = ([*{path.partition("/")[0]: 0 for path in table}] for table in tables)
    return params, statistics
