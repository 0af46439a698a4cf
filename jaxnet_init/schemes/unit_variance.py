"""The factor that gives one layer's output variance 1."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxnet_init.base.runtime import working_dtype
from jaxnet_init.graph.jaxprs import Op, Var, read, run
from jaxnet_init.graph.layers import features_of, mask_shape
from jaxnet_init.graph.products import PRODUCTS, Use
from jaxnet_init.graph.running import Values
from jaxnet_init.graph.views import WHOLE, View, leaf_axes


@dataclasses.dataclass(frozen=True)
class Point:
    """Where a layer is measured: at its product, or else where its kept bias is added.

    Attributes:
        view: the operation's output, in terms of the kernel.
        position: at a bias, which of the two inputs is the product.
    """

    op: Op
    uses: list[Use]
    view: View
    mask: Var | None
    position: int | None = None

    def calibrate(self, values: Values, _: None) -> jax.Array:
        """Run the operation as if the kernel were rescaled, and return each slice's s, or NaN.

        For a product y and a bias b, `s y + b` has variance 1.
        """
        args, mean, output = read(values, self.op.inputs), self._mean(values), self.op.outputs[0]
        if self.position is not None:
            y, bias = args[self.position], args[1 - self.position]
        else:
            y, bias = self._without_overflow(args), jnp.zeros((), output.aval.dtype)
        signal, offset = self._by_piece(y), self._by_piece(bias)
        real = jnp.where(self._real(values), signal, 0)
        peak = jnp.abs(real).max(self._within, keepdims=True, initial=0)  # so no square overflows
        a = real / peak.astype(real.dtype)
        a, b = a - mean(a), offset - mean(offset)
        aa, ab, bb = (mean(u * v.conj()).real for u, v in ((a, a), (a, b), (b, b)))
        factor = (jnp.sqrt(ab * ab + aa * (1 - bb)) - ab) / aa / peak / self._factor
        is_sound = (aa > np.finfo(aa.dtype).eps ** 1.5) & (bb < 1) & jnp.isfinite(factor)
        total = signal * jnp.where(is_sound, factor, 1).astype(signal.dtype) + offset
        values[output] = total.astype(output.aval.dtype).reshape(output.shape)
        return jnp.where(is_sound, factor, jnp.nan).squeeze(self._within)

    def variance(self, values: Values, _: None) -> jax.Array:
        """Run the operation as it is, and return each slice's variance."""
        run([self.op], values)
        y, mean = self._by_piece(values[self.op.outputs[0]]) * self._factor, self._mean(values)
        return mean(jnp.square(jnp.abs(y - mean(y)))).squeeze(self._within)

    @property
    def _factor(self) -> float:
        """What the function still multiplies the output by."""
        return self.uses[0].factor_after if self.position is None else 1.0

    @property
    def _within(self) -> tuple[int, ...]:
        """The pieces that lie within one slice."""
        stack = leaf_axes(self.uses[0].stack)
        return tuple(i for i, piece in enumerate(self.view.pieces()) if piece.axis not in stack)

    def _without_overflow(self, args: list[jax.Array]) -> jax.Array:
        if self.op.name not in PRODUCTS or self.op.outputs[0].aval.dtype != np.float16:
            return self.op.bind(*args)[0]
        wide = [jnp.asarray(arg, np.float32) for arg in args[:2]]
        return self.op.bind(*wide, *args[2:], preferred_element_type=np.dtype(np.float32))[0]

    def _by_piece(self, array: jax.typing.ArrayLike, dtype: np.dtype | None = None) -> jax.Array:
        output = self.op.outputs[0]
        whole = jnp.broadcast_to(array, output.shape).astype(
            dtype or working_dtype(output.aval.dtype)
        )
        return whole.reshape([piece.size for piece in self.view.pieces()])

    def _real(self, values: Values) -> jax.Array:
        shape = self.op.outputs[0].shape
        fitted = self.mask and mask_shape(self.mask.shape, shape, features_of(self.view))
        real = jnp.reshape(read(values, [self.mask])[0], fitted) if self.mask and fitted else True
        return self._by_piece(real, np.dtype(bool))

    def _mean(self, values: Values) -> Callable[[jax.Array], jax.Array]:
        real = self._real(values) if self.mask else None
        return lambda array: array.mean(self._within, keepdims=True, where=real)


def rescaled(array: jax.Array, use: Use, output: View, factor: jax.Array) -> jax.Array:
    """Multiply the part of `array` that this use takes. `factor` has its scans, then its stack."""
    scanned = {op: axis for axis, op in use.view.picked.items()}
    axes = [scanned[op] for op in use.view.inside]
    axes += [piece.axis for piece in output.pieces() if piece.axis in leaf_axes(use.stack)]
    wide = array.astype(working_dtype(array.dtype))
    factor = jnp.expand_dims(factor, range(len(axes), array.ndim)).astype(wide.dtype)
    spans = (use.view.spans.get(axis, WHOLE) for axis in range(array.ndim))
    part = tuple(
        slice(int(a * n), int(b * n)) for (a, b), n in zip(spans, array.shape, strict=True)
    )
    scaled = wide[part] * jnp.moveaxis(factor, range(len(axes)), axes)
    return (wide.at[part].set(scaled) if use.view.spans else scaled).astype(array.dtype)
