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
from jaxnet_init.core.context import Arguments, Context, Effects
from jaxnet_init.core.foreign import Foreign
from jaxnet_init.core.outline import Outline
from jaxnet_init.core.side_inputs import SideInputs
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
        inputs: more inputs by position, for an adopted model.
        key: needed if `train` is true and a layer draws random numbers.
        train: whether dropout is on. Static under `jit`.
        mask: (batch, time), true on real steps. The others change no result.
        named: side inputs, which any layer may read from `ctx.inputs`, and which an adopted model
            gets as keyword arguments. One that no layer reads is an error.

    >>> net = jx.Sequential(jx.Dense(4, 2), jx.AlphaDropout(0.1))
    >>> jx.apply(net, jx.init(net, jax.random.key(0)), jnp.ones((8, 4))).shape
    (8, 2)
    """
    outline = Outline.of(as_module(spec, "spec"))
    with located("apply"):
        repair = "call jx.apply_with_state, with a state from jx.init_state"
        statistics = statistics_in(outline, params, None, repair)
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
    """Compute a spec's output and its next running statistics, as `(output, new state)`.

    Args:
        spec: a layer or a wrapper.
        params: a tree like `init`'s, or an adopted model's own form.
        state: the running statistics, from `init_state` or from the last call.
        x: the input, channels last.
        inputs: more inputs by position, for an adopted model.
        key: needed if `train` is true and a layer draws random numbers.
        train: whether dropout is on and the statistics move. Static under `jit`.
        mask: (batch, time), true on real steps.
        named: side inputs, as for `apply`.
    """
    outline, arguments = Outline.of(as_module(spec, "spec")), Arguments(inputs, named, params)
    output, statistics = forward(outline, params, state, x, arguments, key, train, mask)
    return output, outline.nest(statistics) if statistics else {}


def statistics_in(outline: Outline, params: PyTree, state: PyTree, repair: str) -> PyTree:
    """The statistics by path, from `state` or from a model's own form."""
    if (statistics := read_state(params, state, outline.statistics)) is None:
        paths = listing(list(outline.statistics))
        raise ValueError(f"the spec keeps the statistics {paths}; {repair}")
    return statistics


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
    output, effects, statistics = run_root(outline, params, state, x, arguments, key, train, mask)
    if not effects.statistics:
        return output, statistics
    updated = read(statistics | effects.statistics, outline.statistics, "the updated state")
    # The dtypes stay, or the state could not be carried through a scan.
    return output, {path: jnp.asarray(updated[path], old.dtype) for path, old in statistics.items()}


def run_root(
    outline: Outline,
    params: PyTree,
    state: PyTree,
    x: PyTree,
    arguments: Arguments,
    key: jax.Array | None,
    train: bool,
    mask: PyTree,
) -> tuple[PyTree, Effects, dict[str, jax.Array]]:
    """The output, all else that the layers gave, and the old statistics by path."""
    root, train = outline.root, checks.flag(train, "train")
    with located("apply"):
        statistics = read(state, outline.statistics, "state")
        values = read(params, outline.params, "params", outline.spare) | statistics
        _check_taken(outline, x, arguments, key=key is not None, train=train)
        model, unchecked = root.unwrapped.spec, None
        if mask is not None and isinstance(model, Foreign) and model.takes("mask"):
            # It is the model's own, of any shape. Wrappers and reports go by it if they can.
            arguments = arguments._replace(named={**arguments.named, "mask": mask})
            mask = masks.real_steps(mask) if masks.is_over_steps(mask, x) else None
        elif mask is not None:
            mask, unchecked = masks.as_mask(mask, x), mask
        # A model's own inputs may be objects that a copy would cut off from their owner.
        named = arguments.named
        inputs = SideInputs(
            jax.tree.map(_from_numpy, named) if named and not outline.models else named
        )
        ctx = Context(
            root,
            train,
            mask,
            inputs=inputs,
            arguments=arguments,
            _input_checks=outline.input_checks,
        )
        ctx, (values, x) = ctx.with_key(key), jax.tree.map(_from_numpy, (values, x))
    if not is_eager():  # so that `reinit` and `lsuv` keep them, whatever model the spec lies in
        marks.mark(marks.Supplied(), [values[path] for path in outline.supplied])
    x = x if "mask" in arguments.named else masks.defuse(x, mask)
    with own_transfers():
        output = ctx.run(root, outline.nest(outline.derive.to_run(values)), x)
    if inputs:
        with located("apply"):
            inputs.check_all_read()
    return masks.spoiled(output, unchecked), ctx.effects, statistics


def _check_taken(outline: Outline, x: PyTree, arguments: Arguments, **given: bool) -> None:
    """Refuse an argument that nothing would take."""
    if not outline.models:
        if x is ... or arguments.inputs:
            count = len(arguments.inputs) + (x is not ...)
            raise TypeError(
                f"the spec takes one input by position, but got {count}; "
                "pass x, and then key=, train=, mask= and any side input by name"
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
