"""A convolution as products with shifted copies of its input, where XLA's own is slow on CPU.

That is inside a loop, whose gradient then falls back on a naive kernel; with groups; and on an
input smaller than the window.
"""

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxnet_init.base.runtime import working_dtype
from jaxnet_init.layers.windows import Axis, Pads, Sizes

# Each tap is an operation to compile.
MOST_TAPS = 64


def convolve_by_taps(
    x: jax.Array, kernel: jax.Array, axes: Sequence[Axis], pads: Pads, dilations: Sizes
) -> jax.Array:
    """For (batch, *sizes, features), and a kernel of (*window, features / groups, outputs)."""
    taps = _taps(x, kernel.shape[:-2], axes, pads, dilations)
    inputs, outputs = kernel.shape[-2:]
    groups, places = x.shape[-1] // inputs, taps[0].shape[:-1]
    kernel = kernel.reshape(len(taps), inputs, groups, outputs // groups)
    if inputs == 1:
        wide = working_dtype(x.dtype)
        weights = kernel.astype(wide).reshape(len(taps), *[1] * len(places), outputs)
        repeated = (jnp.repeat(tap.astype(wide), outputs // groups, -1) for tap in taps)
        terms = [tap * weight for tap, weight in zip(repeated, weights, strict=True)]
        return sum(terms[1:], terms[0]).astype(x.dtype)
    patches = lax.collapse(jnp.concatenate(taps, -1), 0, -1)
    if groups == 1:
        return (patches @ kernel.reshape(-1, outputs)).reshape(*places, outputs)
    patches = patches.reshape(len(patches), len(taps), groups, inputs)
    return jnp.einsum("ntgi,tigo->ngo", patches, kernel).reshape(*places, outputs)


def _taps(
    x: jax.Array, window: Sizes, axes: Sequence[Axis], pads: Pads, dilations: Sizes
) -> list[jax.Array]:
    """For each position in the window, the inputs that it meets."""
    gaps = [(*pad, (a.stride - 1) * a.transposed) for pad, a in zip(pads, axes, strict=True)]
    x = lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), *gaps, (0, 0, 0)])
    steps = [1, *(1 if axis.transposed else axis.stride for axis in axes), 1]
    reach = np.subtract(x.shape, [0, *(axis.span - 1 for axis in axes), 0])
    offsets = (range(0, n * gap, gap) for n, gap in zip(window, dilations, strict=True))
    starts = ((0, *offset, 0) for offset in itertools.product(*offsets))
    return [lax.slice(x, start, (reach + start).tolist(), steps) for start in starts]
