"""Optax transformations that follow what a spec declares."""

import collections
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
lazy import optax

from jaxnet_init.base import checks
from jaxnet_init.base.errors import located
from jaxnet_init.base.types import PyTree
from jaxnet_init.core.node import Table
from jaxnet_init.core.outline import Outline
from jaxnet_init.core.param import WEIGHT_ROLES, Param
from jaxnet_init.core.paths import is_collection, join
from jaxnet_init.core.spec import Spec
from jaxnet_init.core.trees import find_in, is_box, leaf_paths, map_by_path
from jaxnet_init.training import states, steps

_ORDINARY, _NO_PARAMETER = Param(()), Param((), frozen=True)

# The arguments of `update` that Optax calls with parameters.
_OBJECTIVES = {"value_fn", "obj_fn", "grad_fn"}


def decay_mask(spec: Spec, params: PyTree = None) -> PyTree:
    """A tree of bools like the parameters, for the `mask=` of `optax.adamw` and its kin.

    It is true only for weights and embeddings that are not frozen and whose `decay` is on.
    Given the `params` of a Flax model that holds the spec, it has their form. Outside the spec it
    is then true for what Flax calls `kernel` or `embedding`.

    >>> jx.decay_mask(jx.Repeat(jx.Dense(4, 4), 3))
    {'kernel': True, 'bias': False}
    """
    outline = Outline.of(spec)
    table = outline.params if params is None else table_in(outline, params, "decay_mask")
    decays = {
        path: p.role in WEIGHT_ROLES and p.decay and not p.frozen for path, p in table.items()
    }
    if params is None:
        return outline.nest(decays)
    return like_params(
        params, lambda at: decays.get(at, at.split("/")[-1] in ("kernel", "embedding"))
    )


def table_in(outline: Outline, tree: PyTree, name: str) -> Table:
    """The spec's Params by their paths in a tree that holds them, for the call of this name."""

    def is_hidden(node: PyTree) -> bool:  # as frozen parameters are, inside `optimizer`
        return isinstance(node, optax.MaskedNode)

    tree = jax.tree.map(lambda node: ... if is_hidden(node) else node, tree, is_leaf=is_hidden)
    table, spare = outline.params, outline.spare
    paths = leaf_paths(tree)
    if outline.models and not any(path.startswith("params/") for path in paths):
        # A Linen model is trained on that one collection.
        table = {path.removeprefix("params/"): param for path, param in table.items()}
    with located(name):
        is_whole = not is_collection(outline.root.unwrapped.spec)
        prefix = find_in(tree, table, spare, is_whole=is_whole)
    table = dict.fromkeys(spare, _NO_PARAMETER) | table
    return {join(prefix, path): param for path, param in table.items()}


def like_params(tree: PyTree, choose: Callable[[str], object]) -> PyTree:
    """A choice in place of each array, or of its box, so that Optax masks the two together."""
    return map_by_path(
        lambda path, _: choose(path), jax.tree.map(lambda _: 0, tree, is_leaf=is_box)
    )


def optimizer(
    spec: Spec, tx: optax.GradientTransformation
) -> optax.GradientTransformationExtraArgs:
    """Wrap an Optax transformation so that it obeys `Frozen`, `Scaled`, `Constrained` and `MuP`.

    `tx` never sees frozen parameters: they hold no moments, count toward no norm and stay the same
    to the bit. Its updates are then multiplied by each `lr`, and changed so that they land inside
    the constraints. The state is that of `tx`. Put clipping and the like inside `tx`.

    A constrained parameter's update is in float32 or wider, and `optax.apply_updates` rounds the
    sum. An `lr` is refused where `tx` steers by a copy of the parameter, as Prodigy does.

    The parameters may be those of a Flax model that holds the spec. The rest are trained as usual.

    >>> import optax
    >>> spec = {"old": jx.Frozen(jx.Param((), jx.initializers.ones))}
    >>> params, tx = jx.init(spec, jax.random.key(0)), jx.optimizer(spec, optax.adamw(0.1))
    >>> updates, _ = tx.update({"old": jnp.ones(())}, tx.init(params), params)
    >>> float(optax.apply_updates(params, updates)["old"])
    1.0
    """
    if not (hasattr(tx, "init") and hasattr(tx, "update")):
        raise TypeError(f"tx is {checks.brief(tx)}; pass a transformation such as optax.adam(1e-3)")
    outline = Outline.of(spec)
    adjusts = any(map(steps.is_adjusted, outline.params.values()))
    is_sized = any(steps.rate_by_size(param) != 1 for param in outline.params.values())

    def locate(tree: PyTree) -> tuple[Table, PyTree]:
        """The Param at each path of the tree, and a mask of what is trained."""
        table = collections.defaultdict(lambda: _ORDINARY, table_in(outline, tree, "optimizer"))
        return table, like_params(tree, lambda path: not table[path].frozen)

    def init(params: PyTree) -> PyTree:
        masked = optax.masked(tx, lambda tree: locate(tree)[1])
        if adjusts:
            states.refuse_copies(masked.init, params, locate(params)[0])
        state = masked.init(params).inner_state
        if is_sized:
            states.refuse_followers(state)
        return state

    def update(
        updates: PyTree, state: PyTree, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, PyTree]:
        table, trained = locate(updates)
        for name in _OBJECTIVES & extra.keys():
            extra[name] = _of_trained_part(extra[name], trained, params, name == "grad_fn")
        masked = optax.masked(tx, lambda _: trained, mask_compatible_extra_args=True)
        seen = (
            map_by_path(lambda path, value: steps.for_decay(table[path], value), params)
            if is_sized
            else params
        )
        updates, (new,) = masked.update(updates, optax.MaskedState(state), seen, **extra)
        new, shifts = states.steer(state, new, table) if adjusts else (new, {})

        def adjust(path: str, update: jax.Array, value: jax.Array | None = None) -> jax.Array:
            with located(path or "Param"):
                return _adjusted(table[path], update, value, shifts.get(path))

        return map_by_path(adjust, updates, *[] if params is None else [params]), new

    return optax.GradientTransformationExtraArgs(init, update)


def _of_trained_part(function: Any, trained: PyTree, params: PyTree, gives_grads: bool) -> Any:
    """A function of all the parameters, as one of those that `tx` sees."""

    def pick(if_trained: PyTree, if_frozen: PyTree) -> PyTree:
        return jax.tree.map(lambda mark, a, b: a if mark else b, trained, if_trained, if_frozen)

    @functools.wraps(function)  # a line search reads its signature
    def call(part: PyTree, *args: object, **options: object) -> PyTree:
        result = function(pick(part, params), *args, **options)
        return pick(result, part) if gives_grads else result

    return function and call


def _adjusted(
    param: Param, update: jax.Array, value: jax.Array | None, shift: jax.Array | None
) -> jax.Array:
    """`shift` stands in for the factor, where the state has taken that."""
    if param.frozen:
        # Adding +0 would turn a weight of -0 into +0.
        return -jnp.zeros_like(update if value is None else value)
    if not steps.is_adjusted(param):
        return update
    step = steps.scaled(param, update) if shift is None else update.astype(shift.dtype) + shift
    return steps.constrained(param, step, value) if param.constraints else step.astype(update.dtype)
