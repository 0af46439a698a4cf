"""The conventions that every dropout function shares."""

from collections.abc import Callable, Sequence
from typing import cast

import jax
from jax.typing import ArrayLike

from jaxnet_init.base import checks
from jaxnet_init.base.checks import Scalar
from jaxnet_init.base.runtime import device_scalar, working_dtype
from jaxnet_init.random.keys import as_key


def perturb(
    program: Callable[..., jax.Array],
    key: jax.Array | None,
    x: ArrayLike,
    amount: Scalar,
    train: bool,
    broadcast_dims: int | Sequence[int],
    *settings: object,
) -> jax.Array:
    """Check the arguments, then run `program(key, x, amount, shared axes, *settings)` if need be.

    `amount` reaches it as an array, in the dtype to compute in.
    """
    x = checks.floats(x, "x")
    shared_axes: tuple[int, ...] = ()
    if broadcast_dims is not shared_axes:
        broadcast_dims = checks.integers(broadcast_dims, "broadcast_dims")
        shared_axes = checks.axes_of(x.shape, broadcast_dims, "broadcast_dims")
    if not checks.flag(train, "train"):
        return x
    key = as_key(cast(jax.Array, key))
    if isinstance(amount, float) and amount == 0:
        return x
    return program(key, x, device_scalar(amount, working_dtype(x.dtype)), shared_axes, *settings)
