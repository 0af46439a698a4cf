"""Whether each layer's changes keep their size as a model grows."""

import math
from collections.abc import Callable, Mapping, Sequence

import jax
import numpy as np
lazy import optax

from jaxnet_init.base import checks
from jaxnet_init.base.errors import located
from jaxnet_init.base.progress import progress
from jaxnet_init.base.types import PyTree
from jaxnet_init.core.forward import apply_with_state
from jaxnet_init.core.initialize import init, init_state
from jaxnet_init.core.outline import Outline
from jaxnet_init.core.spec import Spec, as_module
from jaxnet_init.core.trees import by_path
from jaxnet_init.graph.layers import find_layers
from jaxnet_init.graph.reading import Reading
from jaxnet_init.graph.traced import trace_call
from jaxnet_init.reports.outputs import outputs_of
from jaxnet_init.scale.slopes import CoordCheck, Measures
from jaxnet_init.training.optimizer import optimizer


def coord_check(
    make: Callable[[PyTree], Spec],
    sizes: Sequence[float],
    tx: optax.GradientTransformation,
    *args: PyTree,
    loss: Callable[[PyTree], jax.Array],
    steps: int = 3,
    key: jax.Array | None = None,
    **inputs: PyTree,
) -> CoordCheck:
    """Train `make(size)` for a few steps at each size, and report how each layer's change grows.

    Under muP no layer's change depends on the size. The result has `slopes`, the verdict `ok`, the
    `first` layer at fault, and `plot()`. Only the layers that every size has are listed.

    Args:
        make: gives the spec for a size, such as `lambda width: jx.MuP(net(width), net(64))`.
        sizes: at least two widths or depths. A range of 8 or more gives clear slopes.
        tx: a plain Optax optimizer. It is put inside `jx.optimizer` for each size.
        args: one batch of inputs, which every step uses. The model runs in inference mode.
        loss: a function from the model's output to one number.
        steps: how many steps to take.
        key: for the first values. It defaults to `jax.random.key(0)`.
        inputs: that batch's `mask` and side inputs, as for `apply`.

    >>> import optax
    >>> mlp = lambda n: jx.Sequential(jx.Dense(8, n), jx.Activation("relu"), jx.Dense(n, 1))
    >>> x = jax.random.normal(jax.random.key(1), (16, 8))
    >>> loss = lambda y: ((y - 1) ** 2).mean()
    >>> jx.coord_check(mlp, [64, 256, 1024], optax.adam(1e-3), x, loss=loss).first
    'dense_1'
    >>> under_mup = lambda n: jx.MuP(mlp(n), mlp(64))
    >>> jx.coord_check(under_mup, [64, 256, 1024], optax.adam(1e-3), x, loss=loss).ok
    True
    """
    with located("coord_check"):
        numbers = tuple(float(checks.positive(size, "a size")) for size in sizes)
        if len(set(numbers)) < 2:
            raise ValueError(f"sizes is {checks.brief(sizes)}; pass at least two, as in [64, 512]")
        steps, key = checks.size(steps, "steps"), jax.random.key(0) if key is None else key
        runs = [
            _measure(as_module(make(size), "make(size)"), tx, args, inputs, loss, steps, key)
            for size in progress(sizes, "coord_check")
        ]
        paths = [path for path in runs[0] if all(path in run for run in runs)]
        if not any(run[path].change for run in runs for path in paths):
            raise ValueError(
                "no layer changed; use a loss with a gradient, and a rate above 0 from the start"
            )
    return CoordCheck(numbers, {path: [run[path] for run in runs] for path in paths})


def _measure(
    spec: Spec,
    tx: optax.GradientTransformation,
    args: Sequence[PyTree],
    inputs: Mapping[str, PyTree],
    loss: Callable[[PyTree], jax.Array],
    steps: int,
    key: jax.Array,
) -> dict[str, Measures]:
    outline, tx = Outline.of(spec), optimizer(spec, tx)
    params, state = init(spec, key), init_state(spec)

    def loss_at(params: PyTree) -> jax.Array:
        return loss(apply_with_state(spec, params, state, *args, **inputs)[0])

    @jax.jit
    def step(params: PyTree, moments: PyTree) -> PyTree:
        grads = jax.grad(loss_at)(params)
        updates, moments = tx.update(grads, moments, params)
        return optax.apply_updates(params, updates), moments

    trained, moments = params, tx.init(params)
    for _ in range(steps):
        trained, moments = step(trained, moments)
    signature, arrays, _, _ = trace_call(spec, params, args, {"state": state, **inputs})
    places, old, new = dict(signature.indices), by_path(params), by_path(trained)

    def outputs(values: Mapping[str, jax.Array]) -> PyTree:
        changed = {places[path]: array for path, array in values.items()}
        return outputs_of(signature, [changed.get(at, array) for at, array in enumerate(arrays)])

    before, after, measures = outputs(old), outputs(new), {}
    for layer in find_layers(Reading(signature).uses):
        own, path = [at for at in layer.paths if at in old], layer.path
        without = outputs(new | {at: old[at] for at in own})[path] if own else after[path]
        factors = outline.params[own[-1]]._factors if own else None  # the last sets the output
        multiplier = 1.0 if factors is None else factors.multiplier
        sizes = _size(before[path]), _size(after[path], before[path]), _size(after[path], without)
        measures[path] = Measures(
            sizes[0] / max(multiplier, 1), sizes[1] / max(multiplier, 1), sizes[2] / multiplier
        )
    return measures


def _size(output: PyTree, other: PyTree = None) -> float:
    """The root mean square of an output, or of its difference from another."""
    with np.errstate(all="ignore"):
        values = _flat(output) if other is None else _flat(output) - _flat(other)
        return float(np.nan_to_num(np.sqrt(np.mean(values**2)), nan=math.inf, posinf=math.inf))


def _flat(output: PyTree) -> np.ndarray:
    return np.concatenate([np.asarray(a, np.float64).ravel() for a in jax.tree.leaves(output)])
