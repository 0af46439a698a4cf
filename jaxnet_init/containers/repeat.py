"""One layer many times over, as a scan."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.tree_util import PyTreeDef

from jaxnet_init.base import checks
from jaxnet_init.base.arrays import Arrays
from jaxnet_init.base.types import PyTree
from jaxnet_init.base.values import leaf, static
from jaxnet_init.core import masks
from jaxnet_init.core.context import Arguments, Context, Effects
from jaxnet_init.core.outline import walk
from jaxnet_init.core.param import Param
from jaxnet_init.core.paths import as_name
from jaxnet_init.core.spec import Spec, Wrapper, as_module
from jaxnet_init.core.wiring import Signal


class Repeat(Wrapper):
    """Run `n` independent copies of a layer in turn, in a time to compile that `n` does not change.

    Parameters and statistics are stacked on axis 0, under the paths of `layer`. Each slice has the
    fans of one layer, and dropout keys of its own. The layer must keep its input's shape.

    Attributes:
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

    def edit(self, table: dict[str, Param]) -> dict[str, Param]:
        return {
            path: param.replace(shape=(self.n, *param.shape), stacked=param.stacked + 1)
            for path, param in table.items()
        }

    def wire(self, x: Signal, through: Callable[[Signal], Signal]) -> Signal:
        return x.repeated(self.n, through)

    def forward(self, params: PyTree, x: PyTree, ctx: Context) -> PyTree:
        key = ctx.key() if ctx.has_key else None
        leaves, structure = jax.tree.flatten(self)
        traced = [item if _may_vary(item) else None for item in leaves]
        fixed = structure, tuple(None if _may_vary(item) else item for item in leaves)
        settings = ctx.path, ctx.train, ctx.frozen
        more = Arrays.of((ctx.arguments.inputs, dict(ctx.arguments.named)))
        output, mask, statistics = _scan(fixed, settings, traced, params, x, more, ctx.mask, key)
        ctx.absorb(Effects(mask["new"] if mask else ctx.mask, statistics))
        return output


def _may_vary(leaf: object) -> bool:
    """A rate of 0 stays a number, so that its dropout is left out."""
    return isinstance(leaf, checks.ARRAY_TYPES) or (isinstance(leaf, float) and leaf != 0)


# Jitted on the spec, or each eager call would compile its scan again.
@functools.partial(jax.jit, static_argnums=(0, 1))
def _scan(
    fixed: tuple[PyTreeDef, tuple[object, ...]],
    settings: tuple[str, bool, frozenset[str]],
    traced: PyTree,
    stacked: PyTree,
    x: PyTree,
    more: Arrays,
    mask: masks.Mask,
    key: jax.Array | None,
) -> tuple[PyTree, dict[str, jax.Array], dict[str, jax.Array]]:
    """The output, the mask if the layer changes it, and the stacked statistics."""
    leaves = (a if b is None else b for a, b in zip(fixed[1], traced, strict=True))
    spec = jax.tree.unflatten(fixed[0], leaves)
    path, train, frozen = settings
    node, arguments = walk(spec.layer, path), Arguments(*more.tree())

    @jax.jit
    def step(carry: PyTree, each: PyTree) -> tuple[PyTree, dict[str, jax.Array]]:
        (x, changed), (params, key) = carry, each
        ctx = Context(node, train, changed.get("new", mask), frozen=frozen, arguments=arguments)
        ctx = ctx.apart().with_key(key)
        output = ctx.run(node, params, x)
        is_new = changed or ctx.output_mask is not mask
        return (output, {"new": ctx.output_mask} if is_new else {}), ctx.effects.statistics

    slices = (stacked, None if key is None else jax.random.split(key, spec.n))
    one = jax.eval_shape(lambda slices: jax.tree.map(lambda array: array[0], slices), slices)
    (output, changed), _ = step.eval_shape((x, {}), one)
    start = _like(output, x), {name: _first_mask(mask, new) for name, new in changed.items()}
    # A scan stacks all that it keeps, so elementwise results are cheaper to compute again.
    kept = None if spec.remat else jax.checkpoint_policies.dots_saveable
    body = jax.checkpoint(step, prevent_cse=False, policy=kept)
    (output, changed), statistics = jax.lax.scan(body, start, slices, length=spec.n)
    return output, changed, statistics


def _like(output: PyTree, x: PyTree) -> PyTree:
    """`x` in the dtype that the layer gives, since a scan cannot change it on the way."""
    if masks.form_of(output) != masks.form_of(x):
        given, taken = (jax.tree.map(jnp.shape, tree) for tree in (output, x))
        raise ValueError(
            f"Repeat feeds the layer its own output, but it turns shape {taken} into {given}; "
            "repeat only a part that keeps the shape"
        )
    return jax.tree.map(lambda array, wanted: array.astype(wanted.dtype), x, output)


def _first_mask(mask: masks.Mask, like: jax.ShapeDtypeStruct) -> jax.Array:
    return masks.both(jnp.ones(like.shape, bool), mask)
