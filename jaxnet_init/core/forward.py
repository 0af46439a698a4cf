"""Run a spec on an input."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from jaxnet_init.base import checks
from jaxnet_init.base.errors import listing, located
from jaxnet_init.base.host import host_copy
from jaxnet_init.base.runtime import own_transfers, plainly
from jaxnet_init.core import masks
from jaxnet_init.core.context import Context, Observer
from jaxnet_init.core.outline import Outline
from jaxnet_init.core.spec import Spec, as_module
from jaxnet_init.core.trees import read
from jaxnet_init.initializers.given import SUPPLIED, Given


def apply(
    spec: Spec,
    params: Any,
    x: Any,
    *,
    key: jax.Array | None = None,
    train: bool = False,
    mask: Any = None,
) -> Any:
    """Compute a spec's output.

    Args:
        spec: a layer or a wrapper, without running statistics.
        params: a tree like `init`'s. It is checked against the spec, by path.
        x: the input, channels last.
        key: needed if `train` is true and a layer draws random numbers.
        train: whether dropout is on. Static under `jit`.
        mask: (batch, time), true on real steps. The others change no result.

    >>> net = jx.Sequential(jx.Dense(4, 2), jx.AlphaDropout(0.1))
    >>> jx.apply(net, jx.init(net, jax.random.key(0)), jnp.ones((8, 4))).shape
    (8, 2)
    """
    outline = Outline.of(as_module(spec, "spec"))
    if outline.statistics:
        raise ValueError(
            f"the spec keeps the statistics {listing(list(outline.statistics))}; "
            "call jx.apply_with_state, with a state from jx.init_state"
        )
    return forward(outline, params, {}, x, key, train, mask)[0]


def apply_with_state(
    spec: Spec,
    params: Any,
    state: Any,
    x: Any,
    *,
    key: jax.Array | None = None,
    train: bool = False,
    mask: Any = None,
) -> tuple[Any, Any]:
    """Return `(output, new state)`, given a state from `init_state`. Otherwise as `apply`."""
    outline = Outline.of(as_module(spec, "spec"))
    output, statistics = forward(outline, params, state, x, key, train, mask)
    return output, outline.nest(statistics) if statistics else {}


def forward(
    outline: Outline,
    params: Any,
    state: Any,
    x: Any,
    key: Any,
    train: bool,
    mask: Any,
    observer: Observer | None = None,
) -> tuple[Any, dict[str, jax.Array]]:
    """The output, and the new statistics by path."""
    with located("apply"):
        statistics = read(state, outline.statistics, "state")
        values = read(params, outline.params, "params") | statistics
        mask = None if mask is None else masks.as_mask(mask, x)
        train, root = checks.flag(train, "train"), outline.root
        ctx = Context(root, train, mask, _observer=observer, _input_checks=outline.input_checks)
        ctx, (values, x) = ctx.with_key(key), jax.tree.map(_from_numpy, (values, x))
    if plainly.value:
        values |= _marked_as_supplied(outline.root.spec, values)
    x = masks.defuse(x, mask)
    with own_transfers():
        output = ctx.run(root, outline.bind(values), x)
    if not (updates := ctx.effects.statistics):
        return output, statistics
    updated = read(outline.nest(statistics | updates), outline.statistics, "the updated state")
    # The dtypes stay, or the state could not be carried through a scan.
    return output, {path: jnp.asarray(updated[path], old.dtype) for path, old in statistics.items()}


def _from_numpy(leaf: Any) -> Any:
    """As under jit, layers see JAX arrays, not NumPy's with their other promotion rules."""
    if not isinstance(leaf, np.ndarray):
        return leaf
    if leaf.dtype.kind in "iu":  # an id that wrapped around would find another's row
        leaf = host_copy(leaf, leaf.shape, jax.dtypes.canonicalize_dtype(leaf.dtype))
    return jnp.asarray(leaf)


def _marked_as_supplied(spec: Spec, values: dict[str, Any]) -> dict[str, Any]:
    """So that `reinit` and `lsuv` leave them alone, whatever model the spec lies in."""
    table = Outline(spec, "named").params
    given = (path for path, param in table.items() if isinstance(param.init, Given))
    return {path: checkpoint_name(values[path], SUPPLIED) for path in given}
