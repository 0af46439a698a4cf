"""The initializer protocol, and plain functions as initializers."""

import functools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding
from jax.typing import ArrayLike, DTypeLike

from jaxnet_init.base import checks, shards
from jaxnet_init.base.runtime import own_transfers, vector_jit, working_dtype
from jaxnet_init.base.values import HeldFunction, Value
from jaxnet_init.initializers.target import Target
from jaxnet_init.random.counted import Distribution
from jaxnet_init.random.distributions import REACH
from jaxnet_init.random.draws import Draw, draw_one, draw_shards
from jaxnet_init.random.keys import as_key


class Initializer(Value):
    """A rule for an array's first values: a hashable pytree, callable like JAX's initializers.

    To add one, declare its fields and write `draw`. Stacks and half precision are handled for you.

    >>> class signs(jx.Initializer):
    ...     gain: float = jx.leaf(default=1.0)
    ...
    ...     def draw(self, key, target):
    ...         scale = self.gain / target.fan_in**0.5
    ...         return scale * jax.random.rademacher(key, target.shape, target.dtype)
    >>> abs(jx.init(jx.Dense(4, 1, kernel_init=signs()), jax.random.key(0))["kernel"]).tolist()
    [[0.5], [0.5], [0.5], [0.5]]
    """

    def __call__(
        self,
        key: jax.Array,
        shape: Sequence[int],
        dtype: DTypeLike | None = None,
        out_sharding: Sharding | jax.P | None = None,
    ) -> jax.Array:
        """Make one array.

        Args:
            key: a PRNG key.
            shape: the array's shape. Its last two axes are taken for inputs and outputs.
            dtype: the array's dtype. It defaults to the initializer's own, then to JAX's float.
            out_sharding: where the array goes. Each device makes only its share.
        """
        wanted = checks.dtype(self.dtype_for(dtype, float), "dtype")
        available = jax.dtypes.canonicalize_dtype(wanted)
        if available != wanted:
            warnings.warn(f"{wanted} needs jax_enable_x64; using {available}", stacklevel=2)
        target = _by_shape(checks.shape(shape, "shape"), available)
        return self.fill(key, target, cast("Sharding | None", out_sharding))

    def dtype_for(self, requested: DTypeLike | None, default: DTypeLike) -> DTypeLike:
        """The caller's dtype, else this initializer's own, else `default`."""
        choices = (requested, getattr(self, "dtype", None))
        return next((dtype for dtype in choices if dtype is not None), default)

    def draw(self, key: jax.Array, target: Target) -> jax.Array:
        """Return values of `target.shape` for one slice, in `target.dtype` (float32 or wider).

        Args:
            key: a PRNG key for this slice alone.
            target: the slice's shape, dtype, fans and axes.
        """
        raise NotImplementedError(f"{type(self).__name__} must define draw(self, key, target)")

    def key_path(self, path: str) -> str:
        """The path whose key `init` uses for the parameter at `path`.

        Parameters that are drawn together, as the factors of one product are, return the same.
        """
        return path

    def plan(self, target: Target) -> Draw | None:
        """If the elements are independent, describe them, so that draws can be batched."""
        return None

    def fill(self, key: jax.Array, target: Target, sharding: Sharding | None = None) -> jax.Array:
        """Make the whole array, stack and all."""
        draw = self.plan(target)
        if sharding is None:
            return self._fill_slices(key, target) if draw is None else draw_one(key, draw)
        sharding = shards.as_sharding(sharding, "the sharding")
        shards.check_divides(sharding, target.shape)
        with shards.mesh_of(sharding), own_transfers():
            array = None if draw is None else draw_shards(key, draw, sharding)
            return self._fill_shards(key, target, sharding) if array is None else array

    def _fill_shards(self, key: jax.Array, target: Target, sharding: Sharding) -> jax.Array:
        if isinstance(sharding, jax.NamedSharding):
            return _fill_and_place(self, key, target._bare(), sharding)
        return shards.place(self.fill(key, target), sharding)

    def _fill_slices(self, key: jax.Array, target: Target) -> jax.Array:
        one, keys = _one_slice(target), _slice_keys(key, target)
        slices = [self._checked_draw(key, one) for key in keys]
        # Always a new buffer: two layers that shared one could not both be donated.
        array = jnp.array(slices if target.stacked else slices[0], target.dtype)
        return array.reshape(target.shape)

    def _checked_draw(self, key: jax.Array, target: Target) -> jax.Array:
        values = self.draw(key, target)
        if not isinstance(values, checks.ARRAY_TYPES):
            repair = "call it to get the initializer" if callable(values) else "return an array"
            raise TypeError(f"{self!r} returned {checks.brief(values)}; {repair}")
        if values.shape != target.shape:
            raise ValueError(
                f"{self!r} returned shape {values.shape}; make it return shape {target.shape}"
            )
        return values


# What an argument such as `kernel_init` takes: an `Initializer`, or any such function.
type InitializerLike = Callable[..., jax.Array]


class Compiled(Initializer):
    """An initializer whose `draw` is pure JAX, so that a whole stack is one program."""

    def _fill_slices(self, key: jax.Array, target: Target) -> jax.Array:
        with own_transfers():
            return _draw_stack(self, as_key(key), target)


class FromFunction(Initializer, HeldFunction):
    """A plain `(key, shape, dtype)` function."""

    def draw(self, key: jax.Array, target: Target) -> jax.Array:
        return self.function(key, target.shape, target.dtype)


def as_initializer(value: object, name: str) -> Initializer:
    """Check an argument that takes an initializer."""
    if isinstance(value, Initializer):
        return value
    checks.not_uncalled(value, name, Initializer, arguments="")
    if callable(value):
        return FromFunction(value)
    repair = "an initializer, such as jx.initializers.he_normal()"
    if isinstance(value, checks.ARRAY_TYPES):
        repair = "jx.initializers.supplied(array)"
    raise TypeError(f"{name} is {checks.brief(value)}; pass {repair}")


def elementwise(target: Target, distribution: Distribution | None, *args: ArrayLike) -> Draw:
    """Plan `distribution(u, *args)` for each element, or the constant `args[0]`."""
    for arg in args:
        if not (shape := getattr(arg, "shape", ())):
            continue
        sizes = zip(reversed(shape), reversed(target.shape), strict=False)
        if len(shape) > len(target.shape) or any(have not in (1, want) for have, want in sizes):
            raise ValueError(
                f"an argument has shape {shape}; pass one that broadcasts to {target.shape}"
            )
    if distribution is not None:
        require_floats(target)
        if not any(isinstance(arg, jax.Array) for arg in args):
            require_room(target, REACH[distribution](*args))
    return Draw(distribution, args, target.shape, target.dtype)


def require_room(target: Target, reach: float | np.ndarray) -> None:
    """Refuse a distribution whose tail, of this size, the dtype cannot hold."""
    largest = float(reach.max(initial=0) if isinstance(reach, np.ndarray) else reach)
    if largest > _largest_in(target.dtype):
        raise ValueError(
            f"values as large as {largest:.3g} can be drawn, and overflow {target.dtype}; "
            "use a smaller scale or a wider dtype"
        )


@functools.cache
def _largest_in(dtype: np.dtype) -> float:
    if dtype == np.bool_:
        return 1.0
    return float((jnp.finfo if jnp.issubdtype(dtype, jnp.inexact) else jnp.iinfo)(dtype).max)


def require_floats(target: Target) -> None:
    """Refuse a dtype that a real distribution cannot be drawn in."""
    if not checks.is_float(target.dtype):
        raise ValueError(f"dtype is {target.dtype}; draw these values in a float such as float32")


def is_complex(target: Target) -> bool:
    """Whether the draw belongs on JAX's own route."""
    return bool(np.dtype(target.dtype).kind == "c")


@vector_jit("target", "sharding")
def _fill_and_place(
    initializer: Initializer, key: jax.Array, target: Target, sharding: Sharding
) -> jax.Array:
    """In one program, so that the compiler divides as much of the work as it can."""
    return shards.place(initializer.fill(key, target), sharding)


@vector_jit()
def _draw_stack(initializer: Initializer, key: jax.Array, target: Target) -> jax.Array:
    one = _one_slice(target)
    if target.stacked:
        values = jax.vmap(lambda key: initializer.draw(key, one))(_slice_keys(key, target))
    else:
        values = initializer.draw(key, one)
    return values.astype(target.dtype).reshape(target.shape)


@functools.lru_cache(maxsize=256)
def _by_shape(shape: tuple[int, ...], dtype: np.dtype) -> Target:
    target = Target(shape, dtype=dtype)
    fan_in, fan_out = target.fans()
    return target._unchecked(fan_in=fan_in, fan_out=fan_out)


def _one_slice(target: Target) -> Target:
    return target._unchecked(shape=target.slice_shape, stacked=0, dtype=working_dtype(target.dtype))


def _slice_keys(key: jax.Array, target: Target) -> jax.Array | list[jax.Array]:
    slices = math.prod(target.shape[: target.stacked])
    return jax.random.split(key, slices) if target.stacked else [key]
