"""A layer run over a sequence in both directions."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxnet_init.base.types import PyTree
from jaxnet_init.base.values import leaf, static
from jaxnet_init.containers.merge import KINDS, Branch, as_merge, merge, run_branch
from jaxnet_init.core import masks
from jaxnet_init.core.context import Context
from jaxnet_init.core.spec import Cache, Layer, Spec, as_module, looks_ahead
from jaxnet_init.core.wiring import Signal, Through


class Bidirectional(Layer):
    """Run `layer` as `forward`, and an independent copy as `backward` on the reversed sequence.

    The second output is reversed again and merged with the first: `"concat"`, `"add"`, `"mul"` or
    `"mean"`. Around a `LastTimeStep`, it merges the final state of each direction.

    Attributes:
        layer: the spec of each direction.
        merge: how the two outputs are joined.

    >>> jx.bias_keys(jx.Bidirectional(jx.LSTM(4, 8)))
    ['forward/bias', 'backward/bias']
    """

    child_copies = 2

    layer: Spec = leaf(check=as_module)
    merge: str = static(default="concat", check=as_merge)

    def parts(self) -> dict[str, Spec]:
        return {"forward": self.layer, "backward": self.layer}

    def wire(self, x: Signal, through: Through) -> Signal:
        return Signal(KINDS[self.merge], [through(name, x) for name in self.parts()])

    def init_cache(self, batch: int, length: int, dtype: np.dtype) -> Cache:
        raise looks_ahead("its backward direction reads later steps; use one direction")

    def forward(self, params: PyTree, x: PyTree, ctx: Context) -> PyTree:
        x, steps = masks.with_time(x, "the input")

        def flipped(array: jax.Array) -> jax.Array:
            has_time = jnp.ndim(array) > 2 or jnp.shape(array) == steps
            return jnp.flip(array, 1) if has_time else array

        forward = run_branch(ctx, "forward", params, x)
        reverse = ctx.replace(mask=_reversed(ctx.mask))
        output, mask = run_branch(reverse, "backward", params, jax.tree.map(flipped, x))
        if not ctx.effects.ended_time:
            output = jax.tree.map(flipped, output)
        mask = ctx.mask if mask is reverse.mask else _reversed(mask)
        branches = {"forward": forward, "backward": Branch(output, mask)}
        return merge(self.merge, branches, ctx, "make the directions agree")


def _reversed(mask: masks.Mask) -> masks.Mask:
    return jnp.flip(mask, 1) if mask is not None and masks.has_steps(mask) else mask
