"""How a call is running, and how to compute in it."""

import contextlib
import functools
from collections.abc import Callable
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state
from jax.typing import ArrayLike, DTypeLike

from jaxnet_init.base.types import PyTree

with jax.core.eval_context():
    _OUTSIDE_ANY_TRACE = get_opaque_trace_state()

# The scope of a choice between forms that compute the same.
SAME_ON_CPU = "same_on_cpu"

WIDE_VECTORS: dict[str, str | bool | int] = {"xla_cpu_prefer_vector_width": 512}


def is_eager() -> bool:
    """Whether no transformation is tracing. Concrete arguments do not prove that."""
    return bool(get_opaque_trace_state() == _OUTSIDE_ANY_TRACE)


def quicker_on_cpu(
    ordinary: Callable[..., jax.Array], on_cpu: Callable[..., jax.Array], *args: jax.Array
) -> jax.Array:
    """`ordinary(*args)`, which the CPU computes by `on_cpu`. A reader of jaxprs sees the first."""
    with jax.named_scope(SAME_ON_CPU):
        return jax.lax.platform_dependent(*args, cpu=on_cpu, default=ordinary)


def quicker_on_cuda(
    ordinary: Callable[..., jax.Array], on_cuda: Callable[..., jax.Array], *args: PyTree
) -> jax.Array:
    """As `quicker_on_cpu`, for an NVIDIA GPU."""
    with jax.named_scope(SAME_ON_CPU):
        return jax.lax.platform_dependent(*args, cuda=on_cuda, default=ordinary)


def own_transfers() -> contextlib.AbstractContextManager[None]:
    """Let this library's keys and values move. A user's transfer guard is about their data."""
    return jax.transfer_guard("allow")


@functools.cache
def working_dtype(dtype: DTypeLike) -> np.dtype:
    """The dtype to compute in: float32 for the narrower floats, else `dtype` itself."""
    dtype = np.dtype(dtype)
    is_narrow = dtype.itemsize < 4 and jnp.issubdtype(dtype, jnp.floating)
    return np.dtype(np.float32) if is_narrow else dtype


def device_scalar(number: ArrayLike, dtype: np.dtype) -> jax.Array:
    """A number as an array. Eager calls reuse it, since moving it is most of a small call."""
    if isinstance(number, float) and number and is_eager() and _is_default_placement():
        return _cached_scalar(number, dtype)
    return jnp.asarray(number, dtype)


@functools.lru_cache(maxsize=256)
def _cached_scalar(number: float, dtype: np.dtype) -> jax.Array:
    return jax.device_put(np.asarray(number, dtype))


def _is_default_placement() -> bool:
    return jax.sharding.get_abstract_mesh().empty and jax.default_device.value is None


def sharded_like_batch(
    function: Callable[..., jax.Array], x: jax.Array, *rest: PyTree
) -> jax.Array:
    """`function(x, *rest)`, for an operation whose output JAX cannot place on explicit mesh axes.

    The output is split along its first axis as `x` is.
    """
    return placed_by_compiler(function, jax.P(*jax.typeof(x).sharding.spec[:1]), x, *rest)


def placed_by_compiler(function: Callable[..., jax.Array], spec: jax.P, *args: PyTree) -> jax.Array:
    """`function(*args)`, with explicit mesh axes made automatic inside, and this spec after."""
    shardings = [jax.typeof(array).sharding for array in jax.tree.leaves(args)]
    if not (split := [sharding for sharding in shardings if any(sharding.spec)]):
        return function(*args)
    placed = split[0].update(spec=spec)
    with jax.sharding.use_abstract_mesh(placed.mesh):
        return jax.sharding.auto_axes(function, out_sharding=placed)(*args)


@functools.cache
def _is_cpu() -> bool:
    return jax.default_backend() == "cpu"


def vector_jit[Function: Callable[..., object]](
    *static_argnames: str,
) -> Callable[[Function], Function]:
    """`jax.jit`, with the widest CPU vectors wherever XLA lets a function ask for them."""

    def decorate(function: Function) -> Function:
        nested = jax.jit(function, static_argnames=static_argnames)
        # Only an outermost jit may carry compiler options.
        outermost = jax.jit(
            function, static_argnames=static_argnames, compiler_options=WIDE_VECTORS
        )

        @functools.wraps(function)
        def call(*args: object, **kwargs: object) -> object:
            return (outermost if is_eager() and _is_cpu() else nested)(*args, **kwargs)

        return cast(Function, call)

    return decorate
