"""Low-rank adapters."""

import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from jaxnet_init.base import checks
from jaxnet_init.base.runtime import is_eager
from jaxnet_init.base.types import PyTree
from jaxnet_init.base.values import leaf, static
from jaxnet_init.core.context import Context, Effects
from jaxnet_init.core.derived import Derived
from jaxnet_init.core.node import Node, ParamInLayer
from jaxnet_init.core.outline import nest
from jaxnet_init.core.param import Param
from jaxnet_init.core.paths import join
from jaxnet_init.core.spec import Spec, as_module
from jaxnet_init.core.trees import by_path
from jaxnet_init.derived.factored import Factors, call_factored
from jaxnet_init.derived.kernels import Matrix, OnKernels, by_slice, fresh, served, vector
from jaxnet_init.initializers import variance_scaling, zeros
from jaxnet_init.weights.adapters import LORA_LEAVES


class LoRA(OnKernels):
    """Freeze a spec, and train a low-rank update of its kernels (Hu et al., 2021).

    A kernel W becomes W + (alpha / rank) A B, where A and B lie beside it as `<leaf>_lora_a` and
    `<leaf>_lora_b`. Each slice of a stack, each gate and each group has factors of its own. At
    first the outputs are unchanged. As under `Frozen`, the spec runs in inference mode.

    Attributes:
        layer: the spec or the adopted model to adapt.
        rank: the rank of each update, at most the smaller of a kernel's inputs and outputs.
        alpha: the update is scaled by `alpha / rank`. It defaults to `rank`.
        where: a selector for the kernels. The default is every dense one.
        init: `"zero"` draws A and zeros B. `"pissa"` takes both from W's top singular vectors, and
            subtracts them from W (Meng et al., 2024).
        dora: whether each unit has a trained length, `<leaf>_lora_magnitude` (Liu et al., 2024).

    >>> spec = jx.LoRA(jx.Dense(64, 32), 4)
    >>> {path: param.shape for path, param in jx.describe(spec).items() if not param.frozen}
    {'kernel_lora_a': (64, 4), 'kernel_lora_b': (4, 32)}
    """

    layer: Spec = leaf(check=as_module)
    rank: int = static(check=checks.size)
    alpha: float | None = static(default=None, check=checks.positive, kw_only=True)
    init: str = static(default="zero", check=checks.one_of(("zero", "pissa")), kw_only=True)
    dora: bool = static(default=False, check=checks.flag, kw_only=True)

    @property
    def _scale(self) -> float:
        return 1.0 if self.alpha is None else self.alpha / self.rank

    def forward(self, params: PyTree, x: PyTree, ctx: Context) -> PyTree:
        inner = ctx.node.children[""]
        ctx = ctx.replace(
            frozen=ctx.frozen | {join(ctx.path, at) for at in inner.table}, train=False
        )
        arrays, adapters = by_path(params), dict[str, PyTree]()
        for path, matrix in served(ctx.node.table, inner.table, "lora_a"):
            names = [name for name in (f"{path}_{name}" for name in LORA_LEAVES) if name in arrays]
            if names:  # or else the update is in the kernel already
                adapters[path] = matrix, self._scale, arrays[path], *map(arrays.pop, names)
        if is_eager() or not adapters:
            merged = {path: _merged(*adapter) for path, adapter in adapters.items()}
            return super().forward(nest(inner, arrays | merged), x, ctx)
        effects = Effects(ctx.mask)

        def run(kernels: dict[str, jax.Array]) -> PyTree:
            output = ctx.replace(effects=effects).call_wrapped(nest(inner, arrays | kernels), x)
            return output, effects.mask, effects.cache

        factors = {path: _factors(*adapter) for path, adapter in adapters.items()}
        output, effects.mask, effects.cache = call_factored(
            run, {path: arrays[path] for path in factors}, factors
        )
        ctx.absorb(effects)
        return output

    def finish_init(
        self, node: Node, values: Mapping[str, jax.Array], loaded: set[str]
    ) -> dict[str, jax.Array]:
        changed = {}
        for path, matrix in served(node.table, node.children[""].table, "lora_a"):
            a, b, magnitude = (f"{path}_{name}" for name in LORA_LEAVES)
            if self.dora:
                changed[magnitude] = by_slice(matrix.lengths, values[path], matrix)
            if self.init == "pissa" and not {path, a} <= loaded:
                split = functools.partial(_pissa, matrix, self.rank, self._scale)
                changed[path], changed[a], changed[b] = by_slice(split, values[path], matrix)
                loaded = loaded - {path}  # a base that was loaded alone still has to give them up
        return fresh(changed, loaded)

    def _changed(self, param: Param) -> Param:
        return param.replace(frozen=True)

    def _is_default(self, site: ParamInLayer) -> bool:
        return not site.param.kernel().window

    def _beside(self, kernel: Param, matrix: Matrix) -> dict[str, Param]:
        if self.rank > (most := min(matrix.rows, matrix.columns // matrix.parts)):
            raise ValueError(
                f"rank is {self.rank}, but this kernel's is at most {most}; "
                "lower the rank, or leave the kernel out with where="
            )
        stack, inputs, outputs = map(matrix.sizes, matrix[1:4])
        a = Param(
            (*stack, *inputs, matrix.parts * self.rank),
            variance_scaling(1 / 3, "fan_in", "uniform"),
            in_axes=tuple(range(len(inputs))),
            stacked=len(stack),
        )
        out_axes = tuple(range(1, len(outputs) + 1))
        b = Param(
            (*stack, self.rank, *outputs),
            zeros,
            in_axes=(0,),
            out_axes=out_axes,
            stacked=len(stack),
        )
        more = [vector(matrix, matrix.outputs, role="scale")] * self.dora
        return dict(zip(LORA_LEAVES, (a, b, *more), strict=False))

    def _derivation(self, matrix: Matrix, inputs: tuple[str, ...]) -> Derived:
        merge = functools.partial(_merged, matrix, self._scale)
        return Derived(merge, inputs, _kind="lora", _may_wait=True)


def _as_matrices(
    matrix: Matrix, scale: float, a: jax.Array, b: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """(*stack, rows, ranks) and (*stack, ranks, columns). A part's ranks reach only its columns."""
    a = matrix.stacked(a, matrix.rows, -1)
    b = matrix.stacked(b, 1, -1, matrix.parts, matrix.columns // matrix.parts)
    own = np.eye(matrix.parts, dtype=b.dtype)[:, None, :, None] * scale
    return a, matrix.stacked(
        b * jnp.broadcast_to(own, (*b.shape[:-4], *own.shape)), -1, matrix.columns
    )


@functools.partial(jax.jit, static_argnums=(0, 1))
def _merged(
    matrix: Matrix,
    scale: float,
    kernel: jax.Array,
    a: jax.Array,
    b: jax.Array,
    *magnitude: jax.Array,
) -> jax.Array:
    flat, (a, b) = matrix.flat(kernel), _as_matrices(matrix, scale, a, b)
    updated = flat + (a @ b).astype(flat.dtype)
    if magnitude:
        updated *= _gain(matrix, flat, a, b, *magnitude).astype(flat.dtype)
    return matrix.like(kernel, updated)


def _factors(
    matrix: Matrix,
    scale: float,
    kernel: jax.Array,
    a: jax.Array,
    b: jax.Array,
    *magnitude: jax.Array,
) -> Factors:
    def spread(array: jax.Array, axes: tuple[int, ...]) -> jax.Array:
        """From (*stack, these axes as one, ranks) to the kernel's axes and then the ranks."""
        order = (*matrix.stack, *axes)
        array = array.reshape(*matrix.sizes(order), -1).transpose(*np.argsort(order), len(order))
        return jnp.expand_dims(array, [axis for axis in range(kernel.ndim) if axis not in order])

    a, b = _as_matrices(matrix, scale, a, b)
    gains = [
        spread(_gain(matrix, matrix.flat(kernel), a, b, m).mT, matrix.outputs) for m in magnitude
    ]
    return Factors(spread(a, matrix.inputs), spread(b.mT, matrix.outputs), *gains)


def _gain(
    matrix: Matrix, flat: jax.Array, a: jax.Array, b: jax.Array, magnitude: jax.Array
) -> jax.Array:
    """Each unit's magnitude over the length of its updated weights, which are not formed.

    As in the paper, no gradient goes through that length.
    """
    flat, a, b = jax.lax.stop_gradient((flat.astype(a.dtype), a, b))
    squares = (jnp.square(flat), b * (2 * (a.mT @ flat) + (a.mT @ a) @ b))
    square = sum(each.sum(-2, keepdims=True) for each in squares)
    return matrix.stacked(magnitude, 1, -1) * jax.lax.rsqrt(jnp.where(square > 0, square, 1))


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _pissa(matrix: Matrix, rank: int, scale: float, kernel: jax.Array) -> tuple[jax.Array, ...]:
    """What is left of the kernel, A and B."""
    flat, stack = matrix.flat(kernel), matrix.sizes(matrix.stack)
    parts = jnp.moveaxis(matrix.stacked(flat, matrix.rows, matrix.parts, -1), -2, -3)
    u, values, vt = jnp.linalg.svd(parts, full_matrices=False)
    root = jnp.sqrt(values[..., :rank] / scale)
    a, b = u[..., :rank] * root[..., None, :], root[..., None] * vt[..., :rank, :]
    top = jnp.moveaxis(jnp.matmul(a, b, precision="highest") * scale, -3, -2).reshape(flat.shape)
    a = jnp.moveaxis(a, -3, -2).reshape(*stack, *matrix.sizes(matrix.inputs), -1)
    b = jnp.moveaxis(b, -3, -2).reshape(*stack, rank, *matrix.sizes(matrix.outputs))
    return matrix.like(kernel, flat - top), a, b
