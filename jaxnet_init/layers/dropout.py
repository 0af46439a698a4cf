"""Dropout and noise as layers. Each draws with `key_for(key, path)`, and only in training."""

from collections.abc import Callable

import jax
from jax.typing import ArrayLike

from jaxnet_init.base import checks
from jaxnet_init.base.checks import Scalar
from jaxnet_init.base.types import PyTree
from jaxnet_init.base.values import leaf, static
from jaxnet_init.core.context import Context
from jaxnet_init.core.spec import Layer
from jaxnet_init.noise.alpha import alpha_dropout
from jaxnet_init.noise.plain import dropout, gaussian_dropout, gaussian_noise
from jaxnet_init.noise.selu import STANDARD, as_fixed_point


class _Noise(Layer):
    """What the layers of noise share.

    Attributes:
        broadcast_dims: the axes along which one draw is shared.
    """

    may_draw = True

    broadcast_dims: tuple[int, ...] = static(default=(), check=checks.integers, kw_only=True)

    def _run(
        self, function: Callable[..., jax.Array], ctx: Context, *args: ArrayLike, **options: object
    ) -> jax.Array:
        key = ctx.key() if ctx.train else None
        return function(key, *args, train=ctx.train, broadcast_dims=self.broadcast_dims, **options)


class AlphaDropout(_Noise):
    """`alpha_dropout` in training, with the key `key_for(key, path)`; otherwise nothing.

    Attributes:
        rate: the probability that a unit is dropped.
        fixed_point: the mean and the variance that are kept.

    >>> x = jnp.ones(3)
    >>> jx.apply(jx.AlphaDropout(1.0), {}, x, key=jax.random.key(0), train=True).tolist()
    [0.0, 0.0, 0.0]
    """

    rate: Scalar = leaf(check=checks.probability)
    fixed_point: tuple[float, float] = static(default=STANDARD, check=as_fixed_point, kw_only=True)

    def forward(self, params: PyTree, x: PyTree, ctx: Context) -> jax.Array:
        return self._run(alpha_dropout, ctx, x, self.rate, fixed_point=self.fixed_point)


class Dropout(_Noise):
    """`dropout` in training; otherwise nothing.

    Attributes:
        rate: the probability that a unit is dropped.
    """

    rate: Scalar = leaf(check=checks.probability)

    def forward(self, params: PyTree, x: PyTree, ctx: Context) -> jax.Array:
        return self._run(dropout, ctx, x, self.rate)


class GaussianDropout(_Noise):
    """`gaussian_dropout` in training; otherwise nothing.

    Attributes:
        rate: the noise has the variance of ordinary dropout at this rate.
    """

    rate: Scalar = leaf(check=checks.probability)

    def forward(self, params: PyTree, x: PyTree, ctx: Context) -> jax.Array:
        return self._run(gaussian_dropout, ctx, x, self.rate)


class GaussianNoise(_Noise):
    """`gaussian_noise` in training; otherwise nothing.

    Attributes:
        stddev: the standard deviation of the noise.
    """

    stddev: Scalar = leaf(check=checks.non_negative)

    def forward(self, params: PyTree, x: PyTree, ctx: Context) -> jax.Array:
        return self._run(gaussian_noise, ctx, x, self.stddev)
