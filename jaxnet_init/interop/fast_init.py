"""Another library's init function, with far less compiling."""

import weakref
from collections.abc import Callable, Sequence

import jax
from jax.extend.core import Jaxpr

from jaxnet_init.base import checks, shards
from jaxnet_init.base.arrays import Arrays
from jaxnet_init.base.destinations import Destination, home_of, host_device
from jaxnet_init.base.errors import located
from jaxnet_init.base.runtime import is_eager, own_transfers
from jaxnet_init.base.types import PyTree
from jaxnet_init.interop.evaluation import Plan, Run
from jaxnet_init.interop.pending import Pending

_JITTED = weakref.WeakKeyDictionary[Callable[..., PyTree], jax.stages.Wrapped]()
_PLANS = weakref.WeakKeyDictionary[Jaxpr, Plan]()


def fast_init(fn: Callable[..., PyTree], *args: PyTree, out_shardings: PyTree = None) -> PyTree:
    """Return what `jax.jit(fn)(*args)` does, to rounding, and sooner if `fn` draws parameters.

    The host draws each shard and sends it to its device, so most models compile nothing for an
    accelerator or a mesh. Under a trace, or if `fn` has side effects, this is `jax.jit`. Outputs
    that are not arrays, such as the flags and functions in an Equinox model, stay as they are.

    Args:
        fn: An init function of any library.
        args: The arguments of `fn`, such as a key and example inputs.
        out_shardings: One sharding or a pytree of them, as for `jax.jit`. Where it is None, an
            output goes where the sharding constraints in `fn` put it.

    >>> def init(key):
    ...     return [jax.random.normal(k, (n, n)) for n, k in enumerate(jax.random.split(key), 2)]
    >>> fast, jitted = jx.fast_init(init, jax.random.key(0)), jax.jit(init)(jax.random.key(0))
    >>> bool(jnp.allclose(fast[1], jitted[1]))
    True
    """
    return begin(fn, *args, out_shardings=out_shardings).finish()


def begin(fn: Callable[..., PyTree], *args: PyTree, out_shardings: PyTree = None) -> Pending:
    """All of `fast_init` but the drawing."""
    if not callable(fn):
        raise TypeError(f"fn is {checks.brief(fn)}; pass a function, such as model.init")
    jitted = _jitted(fn)
    with jax.disable_jit(False):  # or loops would unroll
        traced = jitted.trace(*args)
    outputs: Arrays = jax.tree.unflatten(traced.out_tree, traced.jaxpr.out_avals)
    given = _each_sharding(out_shardings, outputs)
    if is_eager() and host_device() is not None:
        with own_transfers():
            if (started := _start(traced.jaxpr, jax.tree.leaves(args), given)) is not None:
                return Pending(outputs.skeleton, *started)
    if any(given):
        jitted = jax.jit(jitted, out_shardings=Arrays(given, outputs.skeleton))
    return Pending(outputs.skeleton, jitted(*args).arrays, given)


def _start(
    jaxpr: Jaxpr, args: Sequence[PyTree], given: Sequence[Destination]
) -> tuple[list[PyTree], list[Destination]] | None:
    """What `Run` gives and where it goes, or None if the function is for `jit`."""
    if (plan := _PLANS.get(jaxpr)) is None:
        plan = _PLANS[jaxpr] = Plan(jaxpr)
    taken = plan.taken(args)
    is_split = any(isinstance(a, jax.Array) and not a.is_fully_replicated for a in taken.values())
    if plan.is_for_jit or is_split:
        return None
    home = home_of(*taken.values())
    if (destinations := plan.placement.destinations(plan.outputs, given, home)) is None:
        return None
    return Run(plan, taken, destinations).outputs(), destinations


def _jitted(fn: Callable[..., PyTree]) -> jax.stages.Wrapped:
    """`fn` with only arrays as outputs. As under `jit`, a trace lasts as long as it does."""
    if fn not in _JITTED:
        alive = weakref.proxy(fn)
        _JITTED[fn] = jax.jit(lambda *args: Arrays.of(alive(*args)))
    return _JITTED[fn]


def _each_sharding(out_shardings: PyTree, outputs: Arrays) -> list[Destination]:
    """For each array among the outputs, the sharding of the subtree that holds it."""
    if out_shardings is None:
        return [None] * len(outputs.arrays)
    structure = outputs.skeleton.structure
    positions = jax.tree.unflatten(structure, range(structure.num_leaves))
    chosen: list[PyTree] = []

    def spread(sharding: PyTree, subtree: PyTree) -> None:
        chosen.extend(sharding for _ in jax.tree.leaves(subtree))

    with located("out_shardings is no prefix of the outputs"):
        jax.tree.map(spread, out_shardings, positions, is_leaf=lambda node: node is None)
    paths = [path for path, _ in jax.tree.leaves_with_path(positions)]
    shardings: list[Destination] = []
    for position, array in zip(outputs.skeleton.positions, outputs.arrays, strict=True):
        if (sharding := chosen[position]) is not None:
            with located(f"out_shardings{jax.tree_util.keystr(paths[position])}"):
                shards.check_divides(sharding := shards.as_sharding(sharding, "it"), array.shape)
        shardings.append(sharding)
    return shardings
