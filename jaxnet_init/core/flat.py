"""Parameters or gradients as one vector, and back."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxnet_init.base import checks
from jaxnet_init.base.destinations import home_of
from jaxnet_init.base.errors import located
from jaxnet_init.base.host import host_buffer, host_copy, on_host
from jaxnet_init.base.types import PyTree, Shape
from jaxnet_init.core.outline import Outline
from jaxnet_init.core.spec import Spec
from jaxnet_init.core.trees import read

_order = checks.one_of(("C", "F"))
_MOST_COMPILED = 256  # arrays; more would take seconds to compile, so NumPy moves them


def flatten(spec: Spec, tree: PyTree, *, order: str = "C") -> jax.Array:
    """Join parameters or gradients into one vector, in declaration order.

    Floats of different widths take the wider one.

    Args:
        spec: any spec.
        tree: its parameters, or a tree like them.
        order: `"C"` lays each array out row-major, and `"F"` column-major.

    >>> params = {"kernel": jnp.array([[1, 2], [3, 4]]), "bias": jnp.array([5, 6])}
    >>> jx.flatten(jx.Dense(2, 2), params, order="F").tolist()
    [1, 3, 2, 4, 5, 6]
    """
    outline = Outline.of(spec)
    table = outline.params
    with located("flatten"):
        order = _order(order, "order")
        arrays = read(tree, table, "tree", outline.spare)
        dtype = _common_dtype(arrays)
    shapes = tuple(param.shape for param in table.values())
    if len(shapes) <= _MOST_COMPILED or not on_host(*arrays.values()):
        return _join(list(arrays.values()), dtype, order)
    vector = host_buffer([sum(param.size for param in table.values())], dtype)
    views = _split(vector, shapes, order)
    for view, array in zip(views, arrays.values(), strict=True):
        view[...] = array
    return jax.device_put(vector, home_of(*arrays.values()))


def unflatten(spec: Spec, vector: jax.typing.ArrayLike, *, order: str = "C") -> PyTree:
    """Undo `flatten`. Arrays have the vector's dtype, unless their Param states its own.

    Args:
        spec: any spec.
        vector: one number for each element of the parameters.
        order: as for `flatten`.

    >>> jx.unflatten(jx.Dense(1, 2), jnp.arange(4.0))["bias"].tolist()
    [2.0, 3.0]
    """
    outline = Outline.of(spec)
    params = outline.params.values()
    flat: Any = vector if isinstance(vector, jax.Array) else np.asarray(vector)
    with located("unflatten"):
        order = _order(order, "order")
        if flat.shape != (size := sum(param.size for param in params),):
            raise ValueError(
                f"vector has shape {flat.shape}, but the spec has {size} parameters; "
                f"pass shape ({size},), as jx.flatten returns"
            )
    shapes = tuple(param.shape for param in params)
    canonical, own = functools.cache(jax.dtypes.canonicalize_dtype), flat.dtype
    dtypes = [canonical(own if param.dtype is None else param.dtype) for param in params]
    if len(shapes) > _MOST_COMPILED and on_host(flat):
        views = _split(np.asarray(flat), shapes, order)
        arrays = jax.device_put(
            list(map(host_copy, views, shapes, dtypes, strict=True)), home_of(flat)
        )
    else:
        arrays = _compiled_split(flat, shapes, order, tuple(dtypes))
    return outline.nest(dict(zip(outline.params, arrays, strict=True)))


def _common_dtype(arrays: dict[str, jax.Array]) -> np.dtype:
    examples = {array.dtype: path for path, array in arrays.items()}
    if len({jnp.issubdtype(dtype, jnp.inexact) for dtype in examples}) > 1:
        found = ", ".join(f"{path!r} is {dtype}" for dtype, path in examples.items())
        raise TypeError(f"{found}; one vector would round the integers, so cast them first")
    with jax.numpy_dtype_promotion("standard"):
        return np.dtype(jnp.result_type(*examples or [np.float32]))


def _split(vector: Any, shapes: tuple[Shape, ...], order: str) -> list[Any]:
    """Cut a vector into arrays. Those of a NumPy vector are views of it."""
    bounds = itertools.pairwise(itertools.accumulate(map(math.prod, shapes), initial=0))
    return [
        vector[start:stop].reshape(shape, order=order)
        for (start, stop), shape in zip(bounds, shapes, strict=True)
    ]


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _compiled_split(
    vector: jax.Array, shapes: tuple[Shape, ...], order: str, dtypes: tuple[np.dtype, ...]
) -> list[jax.Array]:
    return list(map(jnp.astype, _split(vector, shapes, order), dtypes, strict=True))


@functools.partial(jax.jit, static_argnums=(1, 2))
def _join(arrays: Sequence[jax.Array], dtype: np.dtype, order: str) -> jax.Array:
    pieces = [jnp.ravel(array, order).astype(dtype) for array in arrays]
    return jnp.concatenate(pieces) if pieces else jnp.zeros(0, dtype)
