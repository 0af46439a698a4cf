"""Kernels with a length for each unit, and kernels whose largest singular value is 1."""

import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from jaxnet_init.base import checks
from jaxnet_init.base.types import PyTree
from jaxnet_init.base.values import static
from jaxnet_init.core.context import Context
from jaxnet_init.core.derived import Derived
from jaxnet_init.core.node import Node
from jaxnet_init.core.param import Param
from jaxnet_init.core.trees import by_path, map_by_path
from jaxnet_init.derived.kernels import Matrix, OnKernels, by_slice, fresh, served, vector

# How often PyTorch iterates before its first estimate.
_FIRST_STEPS = 15


class WeightNorm(OnKernels):
    """Each unit's weights are a direction times a length (Salimans and Kingma, 2016).

    The kernel holds the directions, and `<leaf>_norm` beside it holds the lengths. They start as
    those of the kernel, so at first the outputs are unchanged.

    Attributes:
        layer: the spec or the adopted model whose kernels are normalised.
        where: a selector for the kernels. The default is all of them.

    >>> jx.param_keys(jx.WeightNorm(jx.Dense(4, 2)))
    ['kernel', 'kernel_norm', 'bias']
    """

    def finish_init(
        self, node: Node, values: Mapping[str, jax.Array], loaded: set[str]
    ) -> dict[str, jax.Array]:
        lengths = {
            f"{path}_norm": by_slice(functools.partial(_lengths, matrix), values[path], matrix)
            for path, matrix in served(node.table, node.children[""].table, "norm")
        }
        return fresh(lengths, loaded)

    def _beside(self, kernel: Param, matrix: Matrix) -> dict[str, Param]:
        lr: PyTree = kernel.lr
        if getattr(lr, "ndim", 0):  # one for each slice of a stack
            lr = lr.reshape(lr.shape[: len(matrix.stack) + len(matrix.outputs)])
        settings = {"dtype": kernel.dtype, "frozen": kernel.frozen, "lr": lr}
        return {"norm": vector(matrix, matrix.outputs, role="scale", **settings)}

    def _derivation(self, matrix: Matrix, inputs: tuple[str, ...]) -> Derived:
        return Derived(functools.partial(_with_lengths, matrix), inputs, _kind="norm")


class SpectralNorm(OnKernels):
    """Divide each kernel by its largest singular value (Miyato et al., 2018).

    The estimate's two vectors, `<leaf>_u` and `<leaf>_v`, are statistics. Each training call moves
    them by `steps` steps of power iteration. While they are 0, as `init_state` gives them, a call
    first takes 15 steps from a fixed start.

    Attributes:
        layer: the spec or the adopted model whose kernels are normalised.
        where: a selector for the kernels. The default is all of them.
        steps: how many steps of power iteration each training call takes.

    >>> spec = jx.SpectralNorm(jx.Dense(8, 2))
    >>> kernel = jx.merge(spec, jx.init(spec, jax.random.key(0)))["kernel"]
    >>> round(float(np.linalg.norm(kernel, 2)), 2)
    1.0
    """

    steps: int = static(default=1, check=checks.size, kw_only=True)

    def forward(self, params: PyTree, x: PyTree, ctx: Context) -> PyTree:
        arrays, changed = by_path(params), {}
        for path, matrix in served(ctx.node.table, ctx.node.children[""].table, "u"):
            if ctx.train and not ctx.node.table[path].frozen:
                # The kernel is divided by the old estimate already, which the new one undoes.
                names = f"{path}_u", f"{path}_v"
                given = (arrays[path], *map(arrays.__getitem__, names))
                changed[path], *vectors = _iterated(matrix, self.steps, *given)
                for name, value in zip(names, vectors, strict=True):
                    ctx.update(name, value)
        return super().forward(map_by_path(changed.get, params), x, ctx)

    def _beside(self, kernel: Param, matrix: Matrix) -> dict[str, Param]:
        sides = {"u": matrix.outputs, "v": matrix.inputs}
        return {name: vector(matrix, axes, role="statistic") for name, axes in sides.items()}

    def _derivation(self, matrix: Matrix, inputs: tuple[str, ...]) -> Derived:
        return Derived(lambda *arrays: _iterated(matrix, 0, *arrays)[0], inputs, _kind="spectral")


_lengths = jax.jit(Matrix.lengths, static_argnums=0)


@functools.partial(jax.jit, static_argnums=0)
def _with_lengths(matrix: Matrix, kernel: jax.Array, lengths: jax.Array) -> jax.Array:
    flat = matrix.flat(kernel)
    return matrix.like(kernel, flat * (matrix.stacked(lengths, 1, -1) * _inverse_length(flat, -2)))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _iterated(
    matrix: Matrix, steps: int, kernel: jax.Array, u: jax.Array, v: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The kernel over its largest singular value, and the vectors of that estimate."""
    flat = matrix.flat(kernel)
    fixed = jax.lax.stop_gradient(flat)
    vectors = jax.lax.stop_gradient(
        [matrix.stacked(each, -1).astype(flat.dtype) for each in (u, v)]
    )

    def step(_: object, vectors: list[jax.Array]) -> list[jax.Array]:
        u = _unit(jnp.einsum("...io,...i->...o", fixed, vectors[1]))
        return [u, _unit(jnp.einsum("...io,...o->...i", fixed, u))]

    is_fresh = ~vectors[1].any(-1, keepdims=True)
    start = np.random.default_rng(0).standard_normal(matrix.rows).astype(flat.dtype)
    vectors[1] = jnp.where(is_fresh, jnp.broadcast_to(start, vectors[1].shape), vectors[1])
    new_u, new_v = jax.lax.fori_loop(
        0, jnp.where(is_fresh.any(), _FIRST_STEPS, 0) + steps, step, vectors
    )
    largest = abs(jnp.einsum("...i,...io,...o->...", new_v, flat, new_u))[..., None, None]
    divided = matrix.like(kernel, flat / jnp.where(largest == 0, 1, largest))
    return divided, new_u.reshape(u.shape), new_v.reshape(v.shape)


def _unit(vectors: jax.Array) -> jax.Array:
    return vectors * _inverse_length(vectors, -1)


def _inverse_length(array: jax.Array, axis: int) -> jax.Array:
    """Zeros have no direction, and stay zeros."""
    square = jnp.square(array).sum(axis, keepdims=True)
    return jax.lax.rsqrt(jnp.where(square == 0, 1, square))
