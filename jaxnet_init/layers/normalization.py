"""Normalisation. Statistics are taken in float32 or wider, and over real steps only."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxnet_init.base import checks
from jaxnet_init.base.checks import Scalar
from jaxnet_init.base.runtime import working_dtype
from jaxnet_init.base.types import PyTree
from jaxnet_init.base.values import leaf, static
from jaxnet_init.core import masks
from jaxnet_init.core.context import Context
from jaxnet_init.core.param import Param
from jaxnet_init.core.spec import Cache, Layer, looks_ahead
from jaxnet_init.initializers import ones
from jaxnet_init.initializers.protocol import InitializerLike, as_initializer
from jaxnet_init.layers.features import per_feature, with_width


class Norm(Layer):
    """What the norms share.

    Attributes:
        features: the length of the last axis.
        epsilon: what is added to the variance before its root is taken.
        use_scale: whether there is a trained `scale`.
        scale_init: its initializer, by default ones.
    """

    is_precise = True

    features: int = static(check=checks.size)
    epsilon: Scalar = leaf(default=1e-6, check=checks.non_negative, kw_only=True)
    use_scale: bool = static(default=True, check=checks.flag, kw_only=True)
    scale_init: InitializerLike | None = leaf(default=None, check=as_initializer, kw_only=True)

    def parts(self) -> dict[str, Param]:
        return {"scale": self._vector("scale", self.scale_init)} if self.use_scale else {}

    def _vector(self, role: str, init: InitializerLike | None = None, **settings: Any) -> Param:
        return Param((self.features,), init, role=role, **settings)

    def _input(self, x: PyTree, ctx: Context) -> jax.Array:
        x = with_width(checks.floats(x, "the input"), self.features, "features")
        return x if ctx.dtype is None else _wide(x)


class _Shifted(Norm):
    """A norm that may have a bias.

    Attributes:
        use_bias: whether there is a trained `bias`.
        bias_init: its initializer, by default zeros.
    """

    use_bias: bool = static(default=True, check=checks.flag, kw_only=True)
    bias_init: InitializerLike | None = leaf(default=None, check=as_initializer, kw_only=True)

    def parts(self) -> dict[str, Param]:
        bias = {"bias": self._vector("bias", self.bias_init)} if self.use_bias else {}
        return super().parts() | bias


class LayerNorm(_Shifted):
    """Standardise the last axis, then apply `scale` and `bias` (Ba et al., 2016).

    `epsilon` defaults to Flax's 1e-6, where PyTorch's is 1e-5.

    >>> spec = jx.LayerNorm(2, epsilon=0)
    >>> jx.apply(spec, jx.init(spec, jax.random.key(0)), jnp.array([9999.0, 10001.0])).tolist()
    [-1.0, 1.0]
    """

    def forward(self, params: PyTree, x: PyTree, ctx: Context) -> jax.Array:
        return _layer_norm(params, self._input(x, ctx), self.epsilon)


class RMSNorm(Norm):
    """Divide the last axis by its root mean square, times `scale` (Zhang and Sennrich, 2019)."""

    def forward(self, params: PyTree, x: PyTree, ctx: Context) -> jax.Array:
        return rms_norm(params, self._input(x, ctx), self.epsilon)


class GroupNorm(_Shifted):
    """Normalise each example's groups of features over all their positions (Wu and He, 2018).

    Attributes:
        num_groups: how many groups the features form.
    """

    num_groups: int = static(default=32, check=checks.size)

    def check(self) -> None:
        if self.features % self.num_groups:
            raise ValueError(
                f"num_groups is {self.num_groups}; make it divide features, {self.features}"
            )

    def init_cache(self, batch: int, length: int, dtype: np.dtype) -> Cache:
        raise looks_ahead("it normalises over all steps; use jx.LayerNorm or jx.RMSNorm")

    def forward(self, params: PyTree, x: PyTree, ctx: Context) -> jax.Array:
        x = _batched(self._input(x, ctx), ctx)
        return _group_norm(params, x, ctx.mask, self.epsilon, self.num_groups)


class BatchNorm(_Shifted):
    """Normalise each feature over all other axes (Ioffe and Szegedy, 2015).

    Training uses the batch's statistics, and sets `mean = momentum × mean + (1 - momentum) × the
    batch's`, and `var` likewise. Otherwise it uses those two. As in Flax, `var` follows the biased
    variance; PyTorch's follows the unbiased one, and its `momentum` is 1 - momentum.

    Attributes:
        momentum: the weight of the old statistics in each update.

    >>> spec = jx.BatchNorm(1, momentum=0.5)
    >>> params, state = jx.init(spec, jax.random.key(0)), jx.init_state(spec)
    >>> _, state = jx.apply_with_state(spec, params, state, jnp.array([[0.0], [4.0]]), train=True)
    >>> state["mean"].tolist(), state["var"].tolist()
    ([1.0], [2.5])
    """

    epsilon: Scalar = leaf(default=1e-5, check=checks.non_negative, kw_only=True)
    momentum: Scalar = leaf(default=0.99, check=checks.within(0, 1, "0 to 1"), kw_only=True)

    def parts(self) -> dict[str, Param]:
        mean, var = self._vector("statistic"), self._vector("statistic", default_init=ones)
        return super().parts() | {"mean": mean, "var": var}

    def forward(self, params: PyTree, x: PyTree, ctx: Context) -> jax.Array:
        x = self._input(x, ctx)
        if not ctx.train:
            masks.check_fit(ctx.mask, x)
            return _running_norm(params, x, ctx.mask, self.epsilon)
        y, statistics = _batch_norm(params, _batched(x, ctx), ctx.mask, self.epsilon, self.momentum)
        for name, value in statistics.items():
            ctx.update(name, value)
        return y


def _batched(x: jax.Array, ctx: Context) -> jax.Array:
    if x.ndim < 2:
        raise ValueError(f"the input has shape {x.shape}; pass (batch, ..., features)")
    masks.check_fit(ctx.mask, x)
    return x


@jax.jit
def _layer_norm(params: PyTree, x: jax.Array, epsilon: Scalar) -> jax.Array:
    centred, _, var = _centre(_wide(x), lambda values: values.mean(-1, keepdims=True), None)
    return _finish(params, x, centred, _inverse_std(var, epsilon))


@jax.jit
def rms_norm(params: PyTree, x: jax.Array, epsilon: Scalar) -> jax.Array:
    square = jnp.square(_wide(x)).mean(-1, keepdims=True)
    return _finish(params, x, _wide(x), _inverse_std(square, epsilon))


@functools.partial(jax.jit, static_argnames="groups")
def _group_norm(
    params: PyTree, x: jax.Array, mask: masks.Mask, epsilon: Scalar, groups: int
) -> jax.Array:
    def mean(values: jax.Array) -> jax.Array:
        # Over the positions first, since a group is too narrow for its sum to be vectorised.
        means = masks.mean(values, tuple(range(1, x.ndim - 1)), mask)
        grouped = means.reshape(*means.shape[:-1], groups, x.shape[-1] // groups)
        return jnp.broadcast_to(grouped.mean(-1, keepdims=True), grouped.shape).reshape(means.shape)

    centred, _, var = _centre(_wide(x), mean, mask)
    return masks.blank(_finish(params, x, centred, _inverse_std(var, epsilon)), mask)


@jax.jit
def _batch_norm(
    params: PyTree, x: jax.Array, mask: masks.Mask, epsilon: Scalar, momentum: Scalar
) -> tuple[jax.Array, dict[str, jax.Array]]:
    over_batch = functools.partial(masks.mean, axes=tuple(range(x.ndim - 1)), mask=mask)
    centred, mean, var = _centre(_wide(x), over_batch, mask)
    has_data = x.size > 0 if mask is None else mask.any()

    def moved(old: jax.Array, new: jax.Array) -> jax.Array:
        kept, new = jnp.asarray(momentum, old.dtype), lax.stop_gradient(new.ravel())
        return jnp.where(has_data, kept * old + (1 - kept) * new.astype(old.dtype), old)

    y = masks.blank(_finish(params, x, centred, _inverse_std(var, epsilon)), mask)
    return y, {"mean": moved(params["mean"], mean), "var": moved(params["var"], var)}


@jax.jit
def _running_norm(params: PyTree, x: jax.Array, mask: masks.Mask, epsilon: Scalar) -> jax.Array:
    wide = _wide(x)
    mean, var = (per_feature(params[name].astype(wide.dtype), x) for name in ("mean", "var"))
    return masks.blank(_finish(params, x, wide - mean, _inverse_std(var, epsilon)), mask)


def _wide(x: jax.Array) -> jax.Array:
    return x.astype(working_dtype(x.dtype))


def _centre(
    x: jax.Array, mean_of: Callable[[jax.Array], jax.Array], mask: masks.Mask
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """`x` less its mean, the mean and the variance."""
    mean = mean_of(x)
    centred = masks.blank(x - mean, mask)
    # Not E[x²] - E[x]², which cancels to nothing when the mean is large.
    return centred, mean, mean_of(jnp.square(centred))


def _inverse_std(var: jax.Array, epsilon: Scalar) -> jax.Array:
    return lax.rsqrt(var + jnp.asarray(epsilon, var.dtype))


def _finish(params: PyTree, x: jax.Array, centred: jax.Array, factor: jax.Array) -> jax.Array:
    """`centred × factor × scale + bias`, in the dtype of `x` and the parameters together."""
    trained = {name: params[name] for name in ("scale", "bias") if name in params}
    wide = {name: per_feature(array.astype(factor.dtype), x) for name, array in trained.items()}
    y = centred * (factor * wide.get("scale", 1)) + wide.get("bias", 0)
    return y.astype(jnp.result_type(x, *trained.values()))
