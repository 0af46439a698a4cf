"""Sets that weights are projected onto after each update. `Constrained` attaches them."""

import jax
import jax.numpy as jnp

from jaxnet_init.base import checks
from jaxnet_init.base.checks import Scalar
from jaxnet_init.base.runtime import working_dtype
from jaxnet_init.base.values import HeldFunction, Value, leaf

__all__ = ["Constraint", "max_norm", "min_max_norm", "non_negative", "unit_norm"]


class Constraint(Value):
    """Subclass this for a constraint that needs to know which weights belong to one unit."""

    def project(self, weights: jax.Array, axes: tuple[int, ...]) -> jax.Array:
        """Return the nearest allowed values.

        Args:
            weights: one parameter, or one slice of a stacked one.
            axes: the axes along which one unit's incoming weights lie.
        """
        raise NotImplementedError(f"{type(self).__name__} must define project(self, weights, axes)")


class max_norm(Constraint):
    """Keep the L2 norm of each unit's incoming weights at most `maximum`.

    Attributes:
        maximum: the largest norm that a unit may have.

    >>> jx.constraints.max_norm(2.5).project(jnp.array([[3.0, 1.0], [4.0, 1.0]]), (0,)).tolist()
    [[1.5, 1.0], [2.0, 1.0]]
    """

    maximum: Scalar = leaf(check=checks.non_negative)

    def project(self, weights: jax.Array, axes: tuple[int, ...]) -> jax.Array:
        return _clip_norms(weights, axes, 0.0, self.maximum)


class min_max_norm(Constraint):
    """Keep the L2 norm of each unit's incoming weights between two bounds.

    A unit whose weights are all zero has no direction, so it stays as it is.

    Attributes:
        minimum: the smallest norm that a unit may have.
        maximum: the largest.
    """

    minimum: Scalar = leaf(check=checks.non_negative)
    maximum: Scalar = leaf(check=checks.non_negative)

    def check(self) -> None:
        bounds = (self.minimum, self.maximum)
        if all(isinstance(bound, float) for bound in bounds) and self.minimum > self.maximum:
            raise ValueError(f"minimum is {self.minimum}; keep it at most maximum, {self.maximum}")

    def project(self, weights: jax.Array, axes: tuple[int, ...]) -> jax.Array:
        return _clip_norms(weights, axes, self.minimum, self.maximum)


class unit_norm(Constraint):
    """Keep the L2 norm of each unit's incoming weights at 1."""

    def project(self, weights: jax.Array, axes: tuple[int, ...]) -> jax.Array:
        return _clip_norms(weights, axes, 1.0, 1.0)


class non_negative(Constraint):
    """Set negative weights to zero."""

    def project(self, weights: jax.Array, axes: tuple[int, ...]) -> jax.Array:
        return jnp.maximum(weights, 0)


class _FromFunction(Constraint, HeldFunction):
    def project(self, weights: jax.Array, axes: tuple[int, ...]) -> jax.Array:
        return self.function(weights)


def _clip_norms(weights: jax.Array, axes: tuple[int, ...], low: Scalar, high: Scalar) -> jax.Array:
    wide = jnp.asarray(weights, working_dtype(weights.dtype))
    # In units of the largest weight, so that no square overflows or vanishes.
    largest = jnp.abs(wide).max(axes, keepdims=True, initial=0)
    unit = jnp.where(largest > 0, largest, 1)
    shrunk = wide / unit.astype(wide.dtype)
    length = jnp.sqrt(jnp.maximum(jnp.square(jnp.abs(shrunk)).sum(axes, keepdims=True), 1))
    norms = length * unit
    wanted = jnp.clip(norms, jnp.asarray(low, norms.dtype), jnp.asarray(high, norms.dtype))
    clipped = shrunk * (wanted / length).astype(wide.dtype)
    return jnp.where(wanted == norms, wide, clipped).astype(weights.dtype)


def as_constraint(value: object, name: str) -> Constraint:
    """Check an argument that takes a constraint, or a function from an array to one like it."""
    if isinstance(value, Constraint):
        return value
    checks.not_uncalled(value, name, object)
    if not callable(value):
        raise TypeError(
            f"{name} is {checks.brief(value)}; "
            "pass a function, or a constraint such as jx.constraints.max_norm(3.0)"
        )
    return _FromFunction(value)


as_constraints = checks.one_or_several(as_constraint)
