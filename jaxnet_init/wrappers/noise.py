"""Noise on a layer's weights, drawn once for each training call. Frozen weights get none."""

import jax
import jax.numpy as jnp

from jaxnet_init.base import checks
from jaxnet_init.base.checks import Scalar
from jaxnet_init.base.types import PyTree
from jaxnet_init.base.values import leaf, static
from jaxnet_init.core.context import Context
from jaxnet_init.core.param import WEIGHT_ROLES, Param, as_roles
from jaxnet_init.core.spec import Wrapper
from jaxnet_init.noise.plain import dropout, gaussian_noise
from jaxnet_init.random.keys import key_for


class _Noisy(Wrapper):
    """What the wrappers that perturb weights share.

    Attributes:
        roles: the roles of the parameters that get noise.
    """

    may_draw = True

    roles: tuple[str, ...] = static(default=WEIGHT_ROLES, check=as_roles, kw_only=True)

    def forward(self, params: PyTree, x: PyTree, ctx: Context) -> PyTree:
        def perturbed(path: str, param: Param, array: jax.Array) -> jax.Array:
            if param.frozen or param.role not in self.roles:
                return array
            return self._perturb(key_for(ctx.key(), path), array)

        return super().forward(ctx.map_params(perturbed, params) if ctx.train else params, x, ctx)

    def _perturb(self, key: jax.Array, array: jax.Array) -> jax.Array:
        raise NotImplementedError


class DropConnect(_Noisy):
    """`dropout` on the weights and embeddings, or on the parameters of `roles` (Wan et al., 2013).

    The batch shares one mask, and kept weights are divided by 1 - rate.

    Attributes:
        rate: the probability that a weight is dropped.

    >>> spec, key = jx.DropConnect(jx.Dense(4, 2), 1.0), jax.random.key(0)
    >>> jx.apply(spec, jx.init(spec, key), jnp.ones(4), key=key, train=True).tolist()
    [0.0, 0.0]
    """

    rate: Scalar = leaf(check=checks.probability)

    def _perturb(self, key: jax.Array, array: jax.Array) -> jax.Array:
        return dropout(key, array, self.rate)


class WeightNoise(_Noisy):
    """Add N(0, stddev²) to what `DropConnect` would drop, or multiply it by N(1, stddev²).

    Attributes:
        stddev: the standard deviation of the noise.
        multiplicative: whether the noise multiplies the weights.
    """

    stddev: Scalar = leaf(check=checks.non_negative)
    multiplicative: bool = static(default=False, check=checks.flag, kw_only=True)

    def _perturb(self, key: jax.Array, array: jax.Array) -> jax.Array:
        if self.multiplicative:
            return array + array * gaussian_noise(key, jnp.zeros_like(array), self.stddev)
        return gaussian_noise(key, array, self.stddev)
