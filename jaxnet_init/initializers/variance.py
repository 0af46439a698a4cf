"""Distributions scaled by a layer's fans: one rule, and its rows by name."""

import math
from typing import Any, ClassVar

import jax
from jax.typing import DTypeLike

from jaxnet_init.base import checks
from jaxnet_init.base.checks import Scalar
from jaxnet_init.base.host import numpy_for
from jaxnet_init.base.runtime import working_dtype
from jaxnet_init.base.types import Shape
from jaxnet_init.base.values import leaf, static
from jaxnet_init.initializers.protocol import Initializer, elementwise, is_complex, require_floats
from jaxnet_init.initializers.target import Target
from jaxnet_init.random import distributions
from jaxnet_init.random.draws import Draw

type Axes = int | Shape | None

MODES = ("fan_in", "fan_out", "fan_avg", "fan_geo_avg")
_DISTRIBUTIONS = ("truncated_normal", "normal", "uniform")

# The standard deviation of a standard normal cut at ±2.
_TWO_SIGMA_STD = math.sqrt(1 - 4 * math.exp(-2) / math.sqrt(2 * math.pi) / math.erf(math.sqrt(2)))


def _axes(value: object, name: str) -> Axes:
    axes = checks.integers(value, name)
    return axes[0] if len(axes) == 1 else axes


def fan(target: Target, mode: str) -> float:
    """The count of connections that `mode` divides a variance by."""
    if not target.size:
        return 1.0
    fan_in, fan_out = target.fans()
    used = {"fan_in": [fan_in], "fan_out": [fan_out]}.get(mode, [fan_in, fan_out])
    known = [fan for fan in used if fan]
    if len(known) < len(used):
        raise ValueError(target._lacks(mode))
    return math.sqrt(math.prod(known)) if mode == "fan_geo_avg" else sum(known) / len(known)


class _FanScaled(Initializer):
    """The rule itself. Subclasses provide its settings, as fields or as constants."""

    def _settings(self) -> tuple[Scalar, str, str]:
        raise NotImplementedError

    def _variance(self, target: Target) -> Scalar:
        scale, mode, _ = self._settings()
        axes = [getattr(self, name) for name in ("in_axis", "out_axis", "batch_axis")]
        if any(given is not None for given in axes) and target.size:
            target = _with_fans_from_axes(target, *axes)
        return scale / fan(target, mode)

    def plan(self, target: Target) -> Draw | None:
        if is_complex(target):
            return None
        require_floats(target)
        # JAX rounds the variance before it takes the root, and so must this to give its numbers.
        variance, dtype = self._variance(target), working_dtype(target.dtype)
        xp = numpy_for(variance)
        variance = xp.asarray(variance, dtype)
        match self._settings()[2]:
            case "uniform":
                return elementwise(target, distributions.symmetric_uniform, xp.sqrt(3 * variance))
            case "normal":
                return elementwise(target, distributions.normal, xp.sqrt(variance), 0.0)
        stddev = xp.sqrt(variance) / _TWO_SIGMA_STD
        return elementwise(target, distributions.two_sigma_normal, stddev, 0.0)

    def draw(self, key: jax.Array, target: Target) -> jax.Array:
        # With every axis a batch axis, JAX's fans are 1 and its scale is the variance.
        distribution: Any = self._settings()[2]
        by_jax = jax.nn.initializers.variance_scaling(
            self._variance(target), "fan_in", distribution, (), (), range(len(target.shape))
        )
        return by_jax(key, target.shape, target.dtype)


def _with_fans_from_axes(target: Target, in_axis: Axes, out_axis: Axes, batch_axis: Axes) -> Target:
    """JAX's reading of a shape, in which the axes may overlap."""
    shape = target.slice_shape

    def size(axes: Axes, default: Shape, name: str) -> int:
        named = default if axes is None else checks.integers(axes, name)
        return math.prod(shape[axis] for axis in checks.axes_of(shape, named, name))

    inputs, outputs = size(in_axis, (-2,), "in_axis"), size(out_axis, (-1,), "out_axis")
    window = math.prod(shape) / inputs / outputs / size(batch_axis, (), "batch_axis")
    return target._unchecked(fan_in=inputs * window, fan_out=outputs * window)


class variance_scaling(_FanScaled):
    """Draw with variance `scale / fan`.

    Inside a spec the fans are the layer's own. Called directly, or when any axis is given, they
    come from the shape as in JAX: inputs on axis -2, outputs on -1, and the rest a window.

    Attributes:
        scale: the variance times the fan.
        mode: `"fan_in"`, `"fan_out"`, their mean `"fan_avg"`, or geometric mean `"fan_geo_avg"`.
        distribution: `"truncated_normal"` (cut at ±2, with the variance restored), `"normal"`
            or `"uniform"`.
        in_axis: the input axis or axes.
        out_axis: the output axis or axes.
        batch_axis: axes that count toward neither fan.
        dtype: the dtype when the caller names none.

    >>> init = jx.initializers.variance_scaling(4.0, "fan_in", "normal")
    >>> round(float(init(jax.random.key(0), (400, 500)).std()), 3)
    0.1
    """

    scale: Scalar = leaf(check=checks.or_array(checks.non_negative))
    mode: str = static(check=checks.one_of(MODES))
    distribution: str = static(check=checks.one_of(_DISTRIBUTIONS))
    in_axis: Axes = static(default=None, check=_axes)
    out_axis: Axes = static(default=None, check=_axes)
    batch_axis: Axes = static(default=None, check=_axes)
    dtype: DTypeLike | None = static(default=None, check=checks.dtype)

    def _settings(self) -> tuple[Scalar, str, str]:
        return self.scale, self.mode, self.distribution


class _Row(_FanScaled):
    """`variance_scaling` with its first three arguments fixed."""

    row: ClassVar[tuple[float, str, str]]

    in_axis: Axes = static(default=None, check=_axes)
    out_axis: Axes = static(default=None, check=_axes)
    batch_axis: Axes = static(default=None, check=_axes)
    dtype: DTypeLike | None = static(default=None, check=checks.dtype)

    def _settings(self) -> tuple[Scalar, str, str]:
        return self.row


class lecun_normal(_Row):
    """Truncated normal with variance 1 / fan_in (LeCun et al., 1998). The default for kernels.

    Attributes:
        in_axis: the input axis or axes. If no axis is given, a layer supplies its own fans.
        out_axis: the output axis or axes.
        batch_axis: the axes that count toward neither fan.
        dtype: the dtype when the caller names none.
    """

    row = (1.0, "fan_in", "truncated_normal")


class lecun_uniform(_Row):
    """Uniform with variance 1 / fan_in (LeCun et al., 1998).

    Attributes:
        in_axis: the input axis or axes. If no axis is given, a layer supplies its own fans.
        out_axis: the output axis or axes.
        batch_axis: the axes that count toward neither fan.
        dtype: the dtype when the caller names none.
    """

    row = (1.0, "fan_in", "uniform")


class glorot_normal(_Row):
    """Truncated normal with variance 2 / (fan_in + fan_out) (Glorot and Bengio, 2010).

    PyTorch's `xavier_normal_` has the same variance but is not truncated.

    Attributes:
        in_axis: the input axis or axes. If no axis is given, a layer supplies its own fans.
        out_axis: the output axis or axes.
        batch_axis: the axes that count toward neither fan.
        dtype: the dtype when the caller names none.
    """

    row = (1.0, "fan_avg", "truncated_normal")


class glorot_uniform(_Row):
    """Uniform with variance 2 / (fan_in + fan_out) (Glorot and Bengio, 2010).

    Attributes:
        in_axis: the input axis or axes. If no axis is given, a layer supplies its own fans.
        out_axis: the output axis or axes.
        batch_axis: the axes that count toward neither fan.
        dtype: the dtype when the caller names none.
    """

    row = (1.0, "fan_avg", "uniform")


class he_normal(_Row):
    """Truncated normal with variance 2 / fan_in (He et al., 2015).

    PyTorch's `kaiming_normal_` has the same variance but is not truncated.

    Attributes:
        in_axis: the input axis or axes. If no axis is given, a layer supplies its own fans.
        out_axis: the output axis or axes.
        batch_axis: the axes that count toward neither fan.
        dtype: the dtype when the caller names none.
    """

    row = (2.0, "fan_in", "truncated_normal")


class he_uniform(_Row):
    """Uniform with variance 2 / fan_in (He et al., 2015).

    Attributes:
        in_axis: the input axis or axes. If no axis is given, a layer supplies its own fans.
        out_axis: the output axis or axes.
        batch_axis: the axes that count toward neither fan.
        dtype: the dtype when the caller names none.
    """

    row = (2.0, "fan_in", "uniform")


xavier_normal, xavier_uniform = glorot_normal, glorot_uniform
kaiming_normal, kaiming_uniform = he_normal, he_uniform
