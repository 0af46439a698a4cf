"""Initializers that shape a kernel as a whole, one group, gate and slice at a time."""

import functools
import math

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxnet_init.base import checks
from jaxnet_init.base.checks import Scalar
from jaxnet_init.base.runtime import quicker_on_cpu
from jaxnet_init.base.types import Shape
from jaxnet_init.base.values import leaf, static
from jaxnet_init.initializers.protocol import Compiled, elementwise, is_complex, require_floats
from jaxnet_init.initializers.target import Target
from jaxnet_init.random import distributions
from jaxnet_init.random.keys import is_typed
from jaxnet_init.random.whole import map_uniform


class identity(Compiled):
    """Make the layer pass its input through, times `gain`.

    A convolution gets the identity at its centre tap. Each group and each fused gate gets its own.
    Unequal sizes are an error unless `partial=True`, which passes the leading channels.

    Attributes:
        gain: the value on the diagonal.
        partial: whether the numbers of inputs and outputs may differ.
        dtype: the dtype when the caller names none.

    >>> jx.initializers.identity(2.0)(jax.random.key(0), (2, 2)).tolist()
    [[2.0, 0.0], [0.0, 2.0]]
    """

    gain: Scalar = leaf(default=1.0, check=checks.finite)
    partial: bool = static(default=False, check=checks.flag, kw_only=True)
    dtype: DTypeLike | None = static(default=None, check=checks.dtype, kw_only=True)

    def _fill_slices(self, key: jax.Array, target: Target) -> jax.Array:
        # The key goes unused, so any will do, as for JAX's constants.
        return super()._fill_slices(key if is_typed(key) else jax.random.key(0), target)

    def draw(self, key: jax.Array, target: Target) -> jax.Array:
        window, inputs, parts, outputs = target.kernel()
        if inputs != outputs and not self.partial:
            raise ValueError(
                f"identity needs as many outputs as inputs, but shape {target.shape} maps {inputs} "
                f"to {outputs}; make them equal, or use identity(partial=True)"
            )
        if any(size % 2 == 0 for size in window):
            raise ValueError(
                f"identity needs a centre tap, but shape {target.shape} has the even window "
                f"{window}; use odd sizes"
            )
        eye = jnp.eye(inputs, outputs, dtype=target.dtype) * jnp.asarray(self.gain, target.dtype)
        return target.from_kernel(_at_centre(jnp.tile(eye, (1, parts)), window))


class orthogonal(Compiled):
    """A uniformly random orthogonal matrix, times `scale` (Saxe et al., 2014).

    The columns are the outputs, or `column_axis` if that is given, and all other axes are rows.
    Whichever are fewer come out orthonormal. Each group and each fused gate is drawn apart.

    Attributes:
        scale: the factor on the matrix, which is then each of its singular values.
        column_axis: the axis of the columns. None takes the layer's outputs, or the last axis.
        dtype: the dtype when the caller names none.

    >>> w = jx.initializers.orthogonal()(jax.random.key(0), (5, 3))
    >>> bool(jnp.allclose(w.T @ w, jnp.eye(3), atol=1e-6))
    True
    """

    scale: Scalar = leaf(default=1.0, check=checks.finite)
    column_axis: int | None = static(default=None, check=checks.integer)
    dtype: DTypeLike | None = static(default=None, check=checks.dtype)

    def draw(self, key: jax.Array, target: Target) -> jax.Array:
        if not is_complex(target):
            require_floats(target)
        if self.column_axis is not None and len(target.shape) > 1:
            columns = checks.axes_of(target.shape, (self.column_axis,), "column_axis")
            rows = tuple(axis for axis in range(len(target.shape)) if axis not in columns)
            target = Target(target.shape, dtype=target.dtype, in_axes=rows, out_axes=columns)
        window, inputs, parts, outputs = target.kernel()
        if not target.size:
            return jnp.zeros(target.shape, target.dtype)

        def matrix(key: jax.Array) -> jax.Array:
            return _haar(key, math.prod(window) * inputs, outputs, target)

        q = (
            matrix(key)
            if parts == 1
            else jax.vmap(matrix, out_axes=1)(jax.random.split(key, parts))
        )
        return target.from_kernel(q * jnp.asarray(self.scale, target.dtype))


class delta_orthogonal(orthogonal):
    """A convolution kernel that is `orthogonal` at its centre tap, else zero (Xiao et al., 2018).

    It keeps the norm of its input, so it needs at least as many outputs as inputs.

    Attributes:
        scale: the factor on the matrix, which is then each of its singular values.
        column_axis: the axis of the columns within the centre tap's matrix, as in JAX.
        dtype: the dtype when the caller names none.
    """

    def draw(self, key: jax.Array, target: Target) -> jax.Array:
        window, inputs, parts, outputs = target.kernel()
        if not window:
            raise ValueError(
                f"delta_orthogonal needs a window, but shape {target.shape} has none; "
                "use orthogonal()"
            )
        if inputs > outputs:
            raise ValueError(
                f"delta_orthogonal cannot keep norms when shape {target.shape} maps {inputs} "
                f"inputs to {outputs} outputs; add outputs, or use orthogonal()"
            )
        tap = Target((inputs, parts * outputs), dtype=target.dtype, blocks=parts)
        return target.from_kernel(_at_centre(super().draw(key, tap), window))


class sparse(Compiled):
    """Normal weights, with `ceil(sparsity × inputs)` zeros among each unit's (Martens, 2010).

    PyTorch's `sparse_` fixes the count of zeros that leave each input instead.

    Attributes:
        sparsity: the fraction of each unit's incoming weights that are zero.
        stddev: the standard deviation of the others.
        dtype: the dtype when the caller names none.

    >>> w = jx.initializers.sparse(0.7)(jax.random.key(0), (10, 3))
    >>> (w == 0).sum(axis=0).tolist()
    [7, 7, 7]
    """

    sparsity: Scalar = leaf(check=checks.probability)
    stddev: Scalar = leaf(default=1e-2, check=checks.non_negative)
    dtype: DTypeLike | None = static(default=None, check=checks.dtype)

    def _fill_slices(self, key: jax.Array, target: Target) -> jax.Array:
        elementwise(target, distributions.normal, self.stddev, 0.0)  # refuse an overflow
        return super()._fill_slices(key, target)

    def draw(self, key: jax.Array, target: Target) -> jax.Array:
        require_floats(target)
        window, inputs, parts, outputs = target.kernel()
        shape = (math.prod(window) * inputs, parts * outputs)
        value_key, choice_key = jax.random.split(key)
        scalars = jnp.asarray(self.stddev, target.dtype), jnp.zeros((), target.dtype)
        values = map_uniform(
            lambda u: distributions.normal(u, *scalars), value_key, shape, target.dtype
        )
        return target.from_kernel(
            jnp.where(_choose_rows(choice_key, shape, self.sparsity), 0, values)
        )


def _choose_rows(key: jax.Array, shape: Shape, fraction: Scalar) -> jax.Array:
    """Mark an exact count of rows in each column, by selection sampling, which needs no sort."""
    rows, columns = shape
    # A product that rounding left just above a whole number means that number.
    count = jnp.ceil(jnp.asarray(fraction, jnp.float32) * (rows * (1 - 3e-7)))

    def choose(wanted: jax.Array, row: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        u, rows_left = row
        chosen = u * rows_left < wanted
        return wanted - chosen.astype(wanted.dtype), chosen

    u = map_uniform(lambda u: u, key, shape, count.dtype)
    rows_left = jnp.arange(rows, 0, -1, dtype=count.dtype)

    def scan(unroll: int, u: jax.Array, rows_left: jax.Array) -> jax.Array:
        return jax.lax.scan(choose, jnp.full(columns, count), (u, rows_left), unroll=unroll)[1]

    # A GPU launches a kernel for each step. Unrolling would only slow the CPU's compile.
    return quicker_on_cpu(functools.partial(scan, 16), functools.partial(scan, 1), u, rows_left)


def _haar(key: jax.Array, rows: int, columns: int, target: Target) -> jax.Array:
    if is_complex(target) or not distributions.normals_follow_uniforms():
        return jax.random.orthogonal(key, rows, dtype=target.dtype, m=columns)
    tall = (max(rows, columns), min(rows, columns))
    q, r = jnp.linalg.qr(map_uniform(distributions.exact_standard_normal, key, tall, target.dtype))
    # QR leaves each column's sign open; tying it to R's diagonal makes the draw uniform.
    q = jnp.where(jnp.diagonal(r)[None] < 0, -q, q)
    return q.T if rows < columns else q


def _at_centre(matrix: jax.Array, window: Shape) -> jax.Array:
    margins = [((size - 1) // 2, size // 2) for size in window]
    return jnp.pad(jnp.expand_dims(matrix, range(len(window))), [*margins, (0, 0), (0, 0)])
