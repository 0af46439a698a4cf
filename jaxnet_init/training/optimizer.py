"""Optax transformations that follow what a spec declares."""

import collections
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
lazy import optax

from jaxnet_init.base import checks
from jaxnet_init.base.errors import located
from jaxnet_init.base.types import PyTree
from jaxnet_init.core.node import Table
from jaxnet_init.core.outline import Outline
from jaxnet_init.core.param import WEIGHT_ROLES, Param
from jaxnet_init.core.spec import Spec
from jaxnet_init.core.trees import map_by_path
from jaxnet_init.training import decay, states, steps
from jaxnet_init.training.holders import like_params, table_in

_ORDINARY = Param(())

# The arguments of `update` that Optax calls with parameters.
_OBJECTIVES = {"value_fn", "obj_fn", "grad_fn"}


def decay_mask(spec: Spec, params: PyTree = None) -> PyTree:
    """Return a tree of bools like the parameters, for the `mask=` of `optax.adamw` and its kin.

    It is true only for weights and embeddings that are not frozen and whose `decay` is on.

    Args:
        spec: any spec.
        params: the parameters, if they are in a model's own form or are those of a Flax model that
            holds the spec. The mask then has that form. Outside the spec it is true for what Flax
            calls `kernel` or `embedding`.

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

    Args:
        spec: the model, with the wrappers that say how it is trained.
        tx: any Optax transformation. Under `MuP` it may read the parameters only to decay them.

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
    is_sized = any(decay.rate_by_size(param) != 1 for param in outline.params.values())
    is_checked = not is_sized

    def locate(tree: PyTree) -> tuple[Table, PyTree]:
        """The Param at each path of the tree, and a mask of what is trained."""
        table = collections.defaultdict(lambda: _ORDINARY, table_in(outline, tree, "optimizer"))
        return table, like_params(tree, lambda path: not table[path].frozen)

    def init(params: PyTree) -> PyTree:
        masked = optax.masked(tx, lambda tree: locate(tree)[1])
        if adjusts and jax.tree.leaves(params):  # `optax.tree.map_params` passes a bare stand-in
            states.refuse_copies(masked.init, params, locate(params)[0])
        return masked.init(params).inner_state

    def update(
        updates: PyTree, state: PyTree, params: PyTree = None, **extra: PyTree
    ) -> tuple[PyTree, PyTree]:
        nonlocal is_checked
        table, trained = locate(updates)
        for name in filter(extra.get, _OBJECTIVES):
            extra[name] = _of_trained_part(extra[name], trained, params, name == "grad_fn")
        masked = optax.masked(tx, lambda _: trained, mask_compatible_extra_args=True)
        step = functools.partial(masked.update, updates, optax.MaskedState(state), **extra)
        if not is_checked and params is not None:
            decay.refuse_other_uses(step, params, table)
            is_checked = True
        updates, (new,) = step(decay.over_rates(params, table) if is_sized else params)
        new, shifts = states.steer(state, new, table) if adjusts else (new, {})

        def adjust(path: str, update: jax.Array, value: jax.Array | None = None) -> jax.Array:
            with located(path or "Param"):
                return _adjusted(table[path], update, value, shifts.get(path))

        return map_by_path(adjust, updates, *[] if params is None else [params]), new

    return optax.GradientTransformationExtraArgs(init, update)


def _of_trained_part(
    function: Callable[..., PyTree], trained: PyTree, params: PyTree, gives_grads: bool
) -> Callable[..., PyTree]:
    """A function of all the parameters, as one of those that `tx` sees."""

    def pick(if_trained: PyTree, if_frozen: PyTree) -> PyTree:
        return jax.tree.map(lambda mark, a, b: a if mark else b, trained, if_trained, if_frozen)

    @functools.wraps(function)  # a line search reads its signature
    def call(part: PyTree, *args: object, **options: object) -> PyTree:
        result = function(pick(part, params), *args, **options)
        return pick(result, part) if gives_grads else result

    return call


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
