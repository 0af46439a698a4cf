"""Run a sequence in pieces. Each layer keeps what it needs of the earlier ones in a cache."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxnet_init.base import checks
from jaxnet_init.base.errors import listing, located, suggest
from jaxnet_init.base.runtime import is_eager, own_transfers
from jaxnet_init.base.types import PyTree
from jaxnet_init.core import masks
from jaxnet_init.core.context import Arguments
from jaxnet_init.core.forward import run_root, statistics_in
from jaxnet_init.core.node import Node
from jaxnet_init.core.outline import Outline
from jaxnet_init.core.paths import join
from jaxnet_init.core.spec import Cache, Layer, Spec, Wrapper, as_module, leaves_unsaid
from jaxnet_init.core.trees import by_path


def init_cache(spec: Spec, batch: int, length: int, *, dtype: DTypeLike = float) -> PyTree:
    """Make an empty cache for `apply_with_cache`: nested dicts of arrays, under the layers' paths.

    A layer that looks ahead, such as `Bidirectional`, is an error that names its path.

    Args:
        spec: a layer or a wrapper.
        batch: the number of sequences.
        length: the most real steps that attention has to take in, over all the pieces.
        dtype: that of what is kept, where no `ComputeDtype` states one. It defaults to JAX's float.

    >>> jax.tree.map(jnp.shape, jx.init_cache(jx.Sequential(jx.LSTM(4, 8)), 2, 100))
    {'lstm_0': {'c': (2, 8), 'h': (2, 8)}}
    """
    outline = Outline.of(as_module(spec, "spec"))
    with located("init_cache"):
        sizes = checks.size(batch, "batch"), checks.size(length, "length")
        if not checks.is_float(dtype := jax.dtypes.canonicalize_dtype(dtype)):
            raise ValueError(f"dtype is {dtype}; pass a float such as float32")
    with own_transfers():
        return outline.nest(_empty(outline.root, *sizes, np.dtype(dtype)))


def apply_with_cache(
    spec: Spec,
    params: PyTree,
    cache: PyTree,
    x: PyTree,
    *,
    state: PyTree = None,
    key: jax.Array | None = None,
    train: bool = False,
    mask: PyTree = None,
    **inputs: PyTree,
) -> tuple[PyTree, PyTree]:
    """Run the next steps of a sequence, and return `(output, new cache)`.

    The pieces give what `apply` gives for the whole. The cache keeps its shapes and dtypes, so one
    compiled step serves for all. Steps past its length are an error, or NaN under a trace.

    Args:
        spec: a layer or a wrapper.
        params: a tree like `init`'s.
        cache: from `init_cache` or from the last call, or any tree of that form.
        x: the next steps, as (batch, time, ...).
        state: the running statistics, if the spec has any. They cannot move in this call.
        key: needed if `train` is true and a layer draws random numbers.
        train: whether dropout is on. Static under `jit`.
        mask: (batch, time), true on the real steps of this piece. The others leave no trace.
        inputs: side inputs, as for `apply`.

    >>> spec, x = jx.GRU(4, 8), jnp.ones((2, 5, 4))
    >>> params, cache = jx.init(spec, jax.random.key(0)), jx.init_cache(spec, 2, 5)
    >>> _, cache = jx.apply_with_cache(spec, params, cache, x[:, :4])
    >>> last, cache = jx.apply_with_cache(spec, params, cache, x[:, 4:])
    >>> bool(jnp.allclose(last, jx.apply(spec, params, x)[:, 4:], atol=1e-5))
    True
    """
    outline = Outline.of(as_module(spec, "spec"))
    with located("apply_with_cache"):
        batch, time = masks.with_time(x, "the input")[1]
        old = _read(cache, outline, batch)
        if mask is not None and (shape := np.shape(mask)) != (batch, time):
            raise ValueError(
                f"mask has shape {shape}; give it this piece's (batch, time), {batch, time}, "
                "since the cache remembers the padding of earlier pieces"
            )
        state = statistics_in(outline, params, state, "pass state=, from jx.init_state")
    arguments = Arguments((), inputs, params, cache=old)
    output, effects, _ = run_root(outline, params, state, x, arguments, key, train, mask)
    if effects.statistics:
        raise ValueError(
            f"apply_with_cache: training would move {listing(list(effects.statistics))}, and "
            "pieces would not give what the whole gives; pass train=False, or use jx.Frozen"
        )
    new = old | effects.cache
    if is_eager():
        _check_room(outline.root, new)
    return output, outline.nest(new)


def _empty(node: Node, batch: int, length: int, dtype: np.dtype) -> Cache:
    """The arrays of this node and of all inside it, by path."""

    def inside(dtype: np.dtype) -> Cache:
        caches = (_empty(child, batch, length, dtype) for child in node.children.values())
        return {path: array for cache in caches for path, array in cache.items()}

    if not isinstance(spec := node.spec, Layer | Wrapper):
        return {}
    with located(node.place):
        if leaves_unsaid(spec, "init_cache"):
            raise ValueError(
                f"{type(spec).__name__} does not say what it needs of earlier steps; give it "
                "init_cache(self, batch, length, dtype), which returns {} if it needs nothing"
            )
        own = spec.init_cache(batch, length, dtype)
        if not isinstance(own, dict) or not all(isinstance(a, jax.Array) for a in own.values()):
            raise TypeError(f"init_cache returned {checks.brief(own)}; return {{name: JAX array}}")
        found = spec._cache_around(inside, dtype)
        paths = {join(node.path, name): array for name, array in own.items()}
        if taken := [name for name in own if name in node.children] or [*paths.keys() & found]:
            raise ValueError(f"init_cache returned {taken[0]!r}, which is taken; rename it")
    return paths | found


def _read(cache: PyTree, outline: Outline, batch: int) -> Cache:
    """A cache's arrays by path, if it fits the spec at some length."""
    if (wanted := outline.cache_shapes.get(batch)) is None:
        empty = functools.partial(_empty, outline.root, batch, dtype=np.dtype(np.float32))
        short, long = (jax.eval_shape(functools.partial(empty, length)) for length in (1, 2))
        wanted = outline.cache_shapes[batch] = {
            path: tuple(
                a if a == b else None for a, b in zip(x.shape, long[path].shape, strict=True)
            )
            for path, x in short.items()
        }
    found, repair = by_path(cache), f"make it with jx.init_cache(spec, {batch}, length)"
    if missing := [path for path in wanted if path not in found]:
        raise ValueError(f"the cache lacks {listing(missing)}, so it is not this spec's; {repair}")
    if extra := [path for path in found if path not in wanted]:
        near = suggest(extra[0], wanted)
        raise ValueError(
            f"the spec has no place for the cache's {listing(extra)} ({near}); {repair}"
        )
    for path, shape in wanted.items():
        sizes = getattr(found[path], "shape", (-1,))
        if len(sizes) != len(shape) or any(
            size not in (None, own) for size, own in zip(shape, sizes, strict=True)
        ):
            raise ValueError(
                f"the cache has {checks.brief(found[path])} at {path!r}, where shape "
                f"{str(shape).replace('None', 'length')} belongs for a batch of {batch}; {repair}"
            )
    return {path: jnp.asarray(found[path]) for path in wanted}


def _check_room(root: Node, cache: Cache) -> None:
    owned: dict[str, Cache] = {}
    for path, array in cache.items():
        owner, _, name = path.rpartition("/")
        owned.setdefault(owner, {})[name] = array
    for node in root.descendants():
        if node.path in owned and isinstance(node.spec, Layer | Wrapper):
            with located(node.place), own_transfers():
                node.spec.check_cache(owned[node.path])
