"""What `Scaled` and `Constrained` make of one parameter's update."""

import jax
import jax.numpy as jnp

from jaxnet_init.base import checks
from jaxnet_init.base.runtime import working_dtype
from jaxnet_init.constraints import Constraint
from jaxnet_init.core.param import Param


def is_adjusted(param: Param) -> bool:
    """Whether it is trained, and with other updates than the transformation gives."""
    return not param.frozen and (bool(param.constraints) or not has_factor(param, 1))


def has_factor(param: Param, factor: float) -> bool:
    """Whether its `lr` is known to be this number."""
    lr = 1.0 if param.lr is None else param.lr
    return isinstance(lr, float) and lr == factor


def widened(array: jax.Array) -> jax.Array:
    """The array in float32, if it is narrower."""
    return jnp.asarray(array, working_dtype(array.dtype))


def scaled(param: Param, update: jax.Array) -> jax.Array:
    """The update times `lr`, in float32 or wider."""
    update = widened(update)
    return update if param.lr is None else update * jnp.asarray(param.lr, update.dtype)


def constrained(param: Param, step: jax.Array, value: jax.Array | None) -> jax.Array:
    """A step from `value` that lands inside the constraints.

    It stays in float32 or wider. In half precision, 300 - 299.4 would come out as 0.5 or as 0.
    """
    if value is None:
        raise ValueError("a constraint needs the parameters; call update(grads, state, params)")
    value = widened(value)
    return projected(param, value + step.astype(value.dtype)) - value


def projected(param: Param, weights: jax.Array) -> jax.Array:
    """The weights after each of the constraints in turn."""
    for constraint in param.constraints:
        weights = _project(constraint, param, weights)
    return weights


def _project(constraint: Constraint, param: Param, weights: jax.Array) -> jax.Array:
    shape = param.slice_shape
    if (stack := param.stack_axes) != (leading := tuple(range(len(stack)))):
        # By negative axes, since the parameters may be stacked once more.
        stack, leading = (tuple(a - len(param.shape) for a in each) for each in (stack, leading))
        first = param._unchecked(shape=(*(param.shape[a] for a in stack), *shape), late_axes=())
        moved = _project(constraint, first, jnp.moveaxis(weights, stack, leading))
        return jnp.moveaxis(moved, leading, stack)
    if weights.ndim > len(shape):
        return jax.vmap(lambda weights: _project(constraint, param, weights))(weights)
    if param.role == "weight" and len(shape) > 1:
        units = param._axis_order()[2]
    else:  # an embedding has a unit for each token, and a bias or a scale is one unit
        units = (0,) if param.role == "embedding" else ()
    result = constraint.project(weights, tuple(a for a in range(len(shape)) if a not in units))
    if getattr(result, "shape", None) != shape:
        raise ValueError(
            f"{constraint!r} returned {checks.brief(result)}; make it return shape {shape}"
        )
    return result
