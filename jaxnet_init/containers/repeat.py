"""One layer many times over, as a scan."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef

from jaxnet_init.base import checks
from jaxnet_init.base.arrays import Arrays
from jaxnet_init.base.errors import located
from jaxnet_init.base.types import PyTree
from jaxnet_init.base.values import leaf, static
from jaxnet_init.containers import slices
from jaxnet_init.containers.children import as_layers
from jaxnet_init.core import masks
from jaxnet_init.core.context import Arguments, Context, Effects
from jaxnet_init.core.node import Node, Table
from jaxnet_init.core.outline import walk
from jaxnet_init.core.paths import as_name, join
from jaxnet_init.core.side_inputs import SideInputs
from jaxnet_init.core.spec import Cache, Spec, Wrapper, as_module
from jaxnet_init.core.wiring import Signal
from jaxnet_init.initializers.protocol import Initializer


def _as_each(value: object, name: str) -> object:
    return value if callable(value) else as_layers(value, name)


class Repeat(Wrapper):
    """Run `n` independent copies of a layer in turn, in a time to compile that `n` does not change.

    Parameters and statistics are stacked on axis 0, under the paths of `layer`. Each slice has the
    fans of one layer, and dropout keys of its own. The layer must keep its input's shape.

    Attributes:
        layer: the spec of one slice.
        n: how many slices there are.
        each: a function `each(layer, i)` that returns the layer of slice `i`. The layers may differ
            only in leaves, such as a rate, an `lr` or an initializer's scale. It is called at once,
            and the field then holds the `n` layers.
        name: its name in paths.
        remat: whether the backward pass recomputes each slice from its input, to save memory.
            Otherwise it keeps the results of products and convolutions, and recomputes the rest.

    >>> kernel = jx.describe(jx.Repeat(jx.Dense(64, 64), 16))["kernel"]
    >>> kernel.shape, kernel.fan_in
    ((16, 64, 64), 64.0)
    """

    is_container = True

    layer: Spec = leaf(check=as_module)
    n: int = static(check=checks.size)
    remat: bool = static(default=False, check=checks.flag, kw_only=True)
    name: str | None = static(default=None, check=as_name, kw_only=True)
    each: Callable[[Spec, int], Spec] | Sequence[Spec] | None = leaf(
        default=None, check=_as_each, kw_only=True
    )

    def check(self) -> None:
        if callable(each := self.each):
            made = (as_module(each(self.layer, i), f"each(layer, {i})") for i in range(self.n))
            vars(self)["each"] = tuple(made)
        if self.each is not None:
            if len(self._slices) != self.n:
                raise ValueError(f"each has {len(self._slices)} layers; give it n, {self.n}")
            slices.check_alike(self._slices)

    def replace(self, /, **changes: object) -> Self:
        if self.each is not None and "layer" in changes and "each" not in changes:
            raise ValueError("Repeat: each has made its slices of the old layer; pass each= again")
        return super().replace(**changes)

    @property
    def _slices(self) -> Sequence[Spec]:
        """The layer of each slice, or the one that all share."""
        return self.each if isinstance(self.each, Sequence) else [self.layer]

    @property
    def _wrapped(self) -> Spec:
        return self._slices[0]

    def choose_inits(self, inner: Node, *, load: bool) -> Mapping[str, Initializer]:
        if self.each is None:
            return {}
        tables, chosen = [walk(each, inner.path, inits="named").table for each in self._slices], {}
        for path in inner.table:
            with located(join(inner.path, path)):
                if (init := slices.stacked_init([table[path] for table in tables])) is not None:
                    chosen[path] = init
        return chosen

    def edit(self, table: Table) -> Table:
        others, stacked = [walk(each).table for each in self._slices[1:]], {}
        for path, param in table.items():
            params = [param, *(other[path] for other in others)]
            with located(path):
                slices.refuse_others(params)
            stacked[path] = param.replace(
                shape=(self.n, *param.shape),
                stacked=param.stacked + 1,
                lr=slices.stacked_lr(params),
            )
        return stacked

    def wire(self, x: Signal, through: Callable[[Signal], Signal]) -> Signal:
        return x.repeated(self.n, through)

    def forward(self, params: PyTree, x: PyTree, ctx: Context) -> PyTree:
        leaves, structure = jax.tree.flatten(self._wrapped)
        fixed = tuple(None if _may_vary(item) else item for item in leaves)
        frame = _Frame(
            structure, fixed, self.n, self.remat, ctx.path, ctx.train, ctx.frozen, ctx.dtype
        )
        traced = {place: item for place, item in enumerate(leaves) if _may_vary(item)}
        own = slices.leaves_that_differ(self._slices) if self.each else {}
        keys = jax.random.split(ctx.key(), self.n) if ctx.has_key else None
        more = Arrays.of((ctx.arguments.inputs, dict(ctx.inputs.given)))
        cache = ctx.arguments.cache
        if cache and ctx.path:
            cache = {at: array for at, array in cache.items() if at.startswith(f"{ctx.path}/")}
        output, found = _scan(frame, traced, (params, own, keys), x, more, ctx.mask, cache)
        for name in found.asked:
            ctx.inputs.get(name)
        ctx.absorb(Effects(found.masks.get("new", ctx.mask), found.statistics, cache=found.cache))
        return output

    def _cache_around(self, inside: Callable[[np.dtype], Cache], dtype: np.dtype) -> Cache:
        return {at: jnp.broadcast_to(a, (self.n, *a.shape)) for at, a in inside(dtype).items()}


class _Frame(NamedTuple):
    """What is static in a scan. `fixed` has None for each of the layer's leaves that is traced."""

    structure: PyTreeDef
    fixed: tuple[object, ...]
    n: int
    remat: bool
    path: str
    train: bool
    frozen: frozenset[str]
    dtype: np.dtype | None


class _Found(NamedTuple):
    """A step's effects, as a pytree.

    Attributes:
        masks: the output's mask under `"new"`, if the layer changes it.
        asked: the names of the side inputs that were asked for, as keys.
    """

    masks: dict[str, PyTree]
    statistics: dict[str, jax.Array]
    cache: Cache
    asked: dict[str, None]


def _may_vary(leaf: object) -> bool:
    """A rate of 0 stays a number, so that its dropout is left out."""
    return isinstance(leaf, checks.ARRAY_TYPES) or (isinstance(leaf, float) and leaf != 0)


# Jitted on the spec, or each eager call would compile its scan again.
@functools.partial(jax.jit, static_argnums=0)
def _scan(
    frame: _Frame,
    traced: dict[int, PyTree],
    stacked: PyTree,
    x: PyTree,
    more: Arrays,
    mask: masks.Mask,
    cache: Cache | None,
) -> tuple[PyTree, _Found]:
    """`stacked` has the slices' parameters, their own leaves by place, and their keys."""
    by_position, named = more.tree()

    @jax.jit
    def step(
        x: PyTree, changed: PyTree, each: PyTree, cache: Cache | None
    ) -> tuple[PyTree, _Found]:
        params, own, key = each
        leaves = dict(enumerate(frame.fixed)) | traced | own
        node = walk(jax.tree.unflatten(frame.structure, leaves.values()), frame.path)
        inputs = SideInputs(named, dtype=frame.dtype)
        ctx = Context(
            node,
            frame.train,
            changed.get("new", mask),
            frozen=frame.frozen,
            inputs=inputs,
            dtype=frame.dtype,
            arguments=Arguments(by_position, cache=cache),
        )
        ctx = ctx.apart().with_key(key)
        output, effects = ctx.run(node, params, x), ctx.effects
        changed = {"new": effects.mask} if changed or effects.mask is not mask else {}
        return output, _Found(
            changed, effects.statistics, effects.cache, dict.fromkeys(inputs.asked)
        )

    # A scan stacks all that it keeps, so elementwise results are cheaper to compute again.
    kept = None if frame.remat else jax.checkpoint_policies.dots_saveable
    recomputed = jax.checkpoint(step, prevent_cse=False, policy=kept)

    def body(carry: PyTree, each: PyTree) -> tuple[PyTree, dict[str, jax.Array]]:
        # The cache is carried whole, so that it can be updated in place.
        (x, changed, cache), (index, each) = carry, each
        own = jax.tree.map(lambda array: array[index], cache)
        # Fused with its update, a slice would make XLA copy the whole stack in every step.
        x, found = recomputed(x, changed, each, own and jax.lax.optimization_barrier(own))
        if cache is not None:
            put = functools.partial(jax.lax.dynamic_update_index_in_dim, index=index, axis=0)
            cache = cache | {at: put(cache[at], new) for at, new in found.cache.items()}
        return (x, found.masks, cache), found.statistics

    one = jax.eval_shape(lambda tree: jax.tree.map(lambda array: array[0], tree), (stacked, cache))
    output, found = step.eval_shape(x, {}, *one)
    changed = {name: _first_mask(mask, new) for name, new in found.masks.items()}
    if cache:
        cache = cache | {at: _split_like(new, cache[at]) for at, new in found.cache.items()}
    steps = jnp.arange(frame.n) if cache else None, stacked
    (x, changed, cache), statistics = jax.lax.scan(
        body, (_like(output, x), changed, cache), steps, length=frame.n
    )
    return x, _Found(changed, statistics, {at: cache[at] for at in found.cache}, found.asked)  # type: ignore[index]


def _like(output: PyTree, x: PyTree) -> PyTree:
    """`x` in the dtype that the layer gives, since a scan cannot change it on the way."""
    if masks.form_of(output) != masks.form_of(x):
        given, taken = (jax.tree.map(jnp.shape, tree) for tree in (output, x))
        raise ValueError(
            f"Repeat feeds the layer its own output, but it turns shape {taken} into {given}; "
            "repeat only a part that keeps the shape"
        )
    return jax.tree.map(lambda array, wanted: array.astype(wanted.dtype), x, output)


def _split_like(one: jax.Array, stack: jax.Array) -> jax.Array:
    """The stack on the explicit mesh axes of a new slice, since a scan cannot change those."""
    spec = jax.typeof(one).sharding.spec
    return jax.sharding.reshard(stack, jax.P(None, *spec)) if any(spec) else stack


def _first_mask(mask: masks.Mask, like: jax.ShapeDtypeStruct) -> jax.Array:
    return masks.both(jnp.ones(like.shape, bool), mask)
