"""Run a spec on an input."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxnet_init.base import checks
from jaxnet_init.base.errors import listing, located
from jaxnet_init.base.host import host_copy
from jaxnet_init.base.runtime import is_eager, own_transfers
from jaxnet_init.base.types import PyTree
from jaxnet_init.core import marks, masks
from jaxnet_init.core.context import Arguments, Context
from jaxnet_init.core.foreign import Foreign
from jaxnet_init.core.outline import Outline
from jaxnet_init.core.spec import Spec, as_module
from jaxnet_init.core.trees import read, read_state


def apply(
    spec: Spec,
    params: PyTree,
    x: PyTree = ...,
    *inputs: PyTree,
    key: jax.Array | None = None,
    train: bool = False,
    mask: PyTree = None,
    **named: PyTree,
) -> PyTree:
    """Compute a spec's output.

    Args:
        spec: a layer or a wrapper, without running statistics.
        params: a tree like `init`'s, or an adopted model's own form. It is checked by path.
        x: the input, channels last.
        inputs, named: more inputs, for an adopted model.
        key: needed if `train` is true and a layer draws random numbers.
        train: whether dropout is on. Static under `jit`.
        mask: (batch, time), true on real steps. The others change no result.

    >>> net = jx.Sequential(jx.Dense(4, 2), jx.AlphaDropout(0.1))
    >>> jx.apply(net, jx.init(net, jax.random.key(0)), jnp.ones((8, 4))).shape
    (8, 2)
    """
    outline = Outline.of(as_module(spec, "spec"))
    with located("apply"):
        statistics = read_state(params, None, outline.statistics)
    if statistics is None:
        raise ValueError(
            f"the spec keeps the statistics {listing(list(outline.statistics))}; "
            "call jx.apply_with_state, with a state from jx.init_state"
        )
    arguments = Arguments(inputs, named, params, has_state=False)
    return forward(outline, params, statistics, x, arguments, key, train, mask)[0]


def apply_with_state(
    spec: Spec,
    params: PyTree,
    state: PyTree,
    x: PyTree = ...,
    *inputs: PyTree,
    key: jax.Array | None = None,
    train: bool = False,
    mask: PyTree = None,
    **named: PyTree,
) -> tuple[PyTree, PyTree]:
    """Return `(output, new state)`, given a state from `init_state`. Otherwise as `apply`."""
    outline, arguments = Outline.of(as_module(spec, "spec")), Arguments(inputs, named, params)
    output, statistics = forward(outline, params, state, x, arguments, key, train, mask)
    return output, outline.nest(statistics) if statistics else {}


def forward(
    outline: Outline,
    params: PyTree,
    state: PyTree,
    x: PyTree,
    arguments: Arguments,
    key: jax.Array | None,
    train: bool,
    mask: PyTree,
) -> tuple[PyTree, dict[str, jax.Array]]:
    """The output, and the new statistics by path."""
    root, train = outline.root, checks.flag(train, "train")
    with located("apply"):
        statistics = read(state, outline.statistics, "state")
        values = read(params, outline.params, "params", outline.spare) | statistics
        _check_taken(outline, x, arguments, key=key is not None, train=train)
        model = root.unwrapped.spec
        if mask is not None and isinstance(model, Foreign) and model.takes("mask"):
            # It is the model's own, of any shape. Wrappers and reports go by it if they can.
            arguments = arguments._replace(named={**arguments.named, "mask": mask})
            mask = masks.real_steps(mask) if masks.is_over_steps(mask, x) else None
        elif mask is not None:
            mask = masks.as_mask(mask, x)
        ctx = Context(root, train, mask, arguments=arguments, _input_checks=outline.input_checks)
        ctx, (values, x) = ctx.with_key(key), jax.tree.map(_from_numpy, (values, x))
    if not is_eager():  # so that `reinit` and `lsuv` keep them, whatever model the spec lies in
        marks.mark(marks.Supplied(), [values[path] for path in outline.supplied])
    x = x if "mask" in arguments.named else masks.defuse(x, mask)
    with own_transfers():
        output = ctx.run(root, outline.nest(outline.derive.to_run(values)), x)
    if not (updates := ctx.effects.statistics):
        return output, statistics
    updated = read(statistics | updates, outline.statistics, "the updated state")
    # The dtypes stay, or the state could not be carried through a scan.
    return output, {path: jnp.asarray(updated[path], old.dtype) for path, old in statistics.items()}


def _check_taken(outline: Outline, x: PyTree, arguments: Arguments, **given: bool) -> None:
    """Refuse an argument that nothing would take."""
    if not outline.models:
        if x is ... or arguments.inputs or arguments.named:
            more = [*arguments.named, *["another input"] * len(arguments.inputs)]
            raise TypeError(
                f"the spec takes one input, but got {listing(more) or 'none'}; pass x, and then "
                "only key=, train= and mask="
            )
    elif outline.root.unwrapped is outline.models[0]:
        model, has_noise = outline.models[0].spec, any(w.may_draw for w in outline.wrappers)
        given["train"] &= not any(param._service for param in outline.statistics.values())
        for name, is_given in given.items():
            if is_given and not (has_noise or model.takes(name)):
                raise TypeError(
                    f"{name}= was passed, but the model was adopted without it; leave it out, or "
                    f"pass {name}= to jx.adopt too"
                )


def _from_numpy(leaf: PyTree) -> PyTree:
    """As under jit, layers see JAX arrays, not NumPy's with their other promotion rules."""
    if not isinstance(leaf, np.ndarray):
        return leaf
    if leaf.dtype.kind in "iu":  # an id that wrapped around would find another's row
        leaf = host_copy(leaf, leaf.shape, jax.dtypes.canonicalize_dtype(leaf.dtype))
    return jnp.asarray(leaf)
