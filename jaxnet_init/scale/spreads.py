"""Start a parameter with the spread that its counterpart has in a smaller model."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from jaxnet_init.base import shards
from jaxnet_init.base.checks import Scalar
from jaxnet_init.base.host import numpy_for
from jaxnet_init.base.runtime import working_dtype
from jaxnet_init.base.types import Array
from jaxnet_init.base.values import leaf
from jaxnet_init.core.param import Param
from jaxnet_init.initializers.given import Given, original
from jaxnet_init.initializers.protocol import Initializer, elementwise
from jaxnet_init.initializers.target import Target
from jaxnet_init.random import distributions
from jaxnet_init.random.draws import Draw

# Enough values to tell a spread to a part in a thousand.
_SAMPLE = 2**20


class Factors(NamedTuple):
    """What `MuP` does to one parameter.

    Attributes:
        spread: its first spread, over that in the base. It includes the multiplier.
        rate: the factor on its learning rate.
        multiplier: the factor that muP would have on it in the forward pass.
        base: gives its counterpart, with any initializer that the base chooses.
    """

    spread: float
    rate: float
    multiplier: float
    base: Callable[[], Param]

    def fitted(self, param: Param) -> Initializer:
        """The initializer of a resolved Param, scaled. Loaded values stay as they are."""
        init = param.init
        if isinstance(init, Given) and (not isinstance(init, original) or init.values is None):
            return init
        return _Fitted(init, self)


class _Fitted(Initializer):
    init: Initializer = leaf()
    factors: Factors

    def key_path(self, path: str) -> str:
        return self.init.key_path(path)

    def plan(self, target: Target) -> Draw | None:
        draw = self.init.plan(target)
        if draw is None or draw.distribution is distributions.log_normal:
            return None
        # The first arguments of each distribution are its scale and its offset.
        times, (*scaled,) = self._times(target), draw.args[:2]
        return elementwise(target, draw.distribution, *(a * times for a in scaled), *draw.args[2:])

    def fill(self, key: jax.Array, target: Target, sharding: Sharding | None = None) -> jax.Array:
        if self.plan(target) is not None:
            return super().fill(key, target, sharding)
        array, times = self.init.fill(key, target, sharding), self._times(target)
        if isinstance(times, float) and times == 1:
            return array
        array = _scaled(array, times)
        return array if sharding is None else shards.place(array, sharding)

    def _times(self, target: Target) -> Scalar:
        factors, base = self.factors, self.factors.base()
        # A rule from outside `MuP` holds for the base too.
        is_shared = base.init is None and not isinstance(self.init, original)
        base = (base._unchecked(init=self.init) if is_shared else base).resolved(target.dtype)
        if isinstance(base.init, original) and base.init.values is None:
            raise ValueError(
                "the base is abstract, so it shows no spread; adopt one with its values"
            )
        own, theirs = self.init.plan(target), base.init.plan(base)
        if own and own.distribution is None:
            return factors.multiplier
        is_constant: Array | bool
        if own and theirs and own.distribution is theirs.distribution and own.has_scalar_args:
            ours, wanted, is_constant, noise = own.args[0], theirs.args[0], False, 0.0
        else:
            (ours, is_constant, size), (wanted, _, fewer) = (
                _measured(self.init, target),
                _measured(base.init, base),
            )
            noise = 3 / min(size, fewer) ** 0.5
        xp = numpy_for(ours, wanted)
        ratio = wanted / xp.where(ours == 0, 1, ours)
        # Two samples of one distribution differ a little.
        is_alike = (abs(ratio - 1) <= noise) & (target.slice_shape == base.slice_shape)
        times = xp.where(
            is_constant, factors.multiplier, xp.where(is_alike, 1, ratio) * factors.spread
        )
        return times if isinstance(times, jax.Array) else float(times)

    def __repr__(self) -> str:
        return repr(self.init)


def _measured(init: Initializer, target: Target) -> tuple[Array, Array, int]:
    """The root mean square of a sample, whether the sample is one constant, and its size."""
    if isinstance(init, original):
        values = init.values
    else:
        with jax.ensure_compile_time_eval():
            values = init.fill(jax.random.key(0), target)
    assert values is not None
    if not isinstance(values, jax.core.Tracer):
        values = shards.fetch(values) if values.size <= _SAMPLE else shards.fetch(_sample(values))
    xp, flat = numpy_for(values), values.reshape(-1).astype(working_dtype(values.dtype))
    return xp.sqrt(xp.mean(abs(flat) ** 2)), (flat == flat[:1]).all(), max(flat.size, 1)


def _sample(values: Array) -> Array:
    """Of the last axis all, and of the longest other one every so many."""
    axis, step = int(np.argmax(values.shape[:-1] or [0])), -(-values.size // _SAMPLE)
    with jax.ensure_compile_time_eval():
        return values[(*[slice(None)] * axis, slice(None, None, step))]


@jax.jit
def _scaled(array: jax.Array, times: Scalar) -> jax.Array:
    wide = working_dtype(array.dtype)
    return (array.astype(wide) * jnp.asarray(times, wide)).astype(array.dtype)
