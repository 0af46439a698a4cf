"""The named schemes of other frameworks, as their code draws them, for people porting a model."""

import math
from collections.abc import Callable

import jax

from jaxnet_init.base import checks
from jaxnet_init.base.checks import Scalar
from jaxnet_init.base.values import leaf, static
from jaxnet_init.initializers.matrices import identity
from jaxnet_init.initializers.protocol import Initializer, elementwise
from jaxnet_init.initializers.target import Target
from jaxnet_init.initializers.variance import fan
from jaxnet_init.random.distributions import normal, symmetric_uniform, two_sigma_normal
from jaxnet_init.random.draws import Draw

# (distribution, c, n) has the scale √(c / n): a normal's standard deviation before any cut, a
# uniform's limit, or a constant. n is a fan, the mean count of channels, or 1.
type Scheme = tuple[Callable[..., jax.Array] | None, float, str | None]

_DL4J: dict[str, Scheme] = {
    "ZERO": (None, 0, None),
    "ONES": (None, 1, None),
    "NORMAL": (normal, 1, "fan_in"),
    "LECUN_NORMAL": (normal, 1, "fan_in"),
    "XAVIER_FAN_IN": (normal, 1, "fan_in"),
    "XAVIER": (normal, 1, "fan_avg"),
    "XAVIER_LEGACY": (normal, 1 / 2, "channels"),
    "RELU": (normal, 2, "fan_in"),
    "XAVIER_UNIFORM": (symmetric_uniform, 3, "fan_avg"),
    "SIGMOID_UNIFORM": (symmetric_uniform, 48, "fan_avg"),
    "UNIFORM": (symmetric_uniform, 1, "fan_in"),
    "RELU_UNIFORM": (symmetric_uniform, 6, "fan_in"),
    "LECUN_UNIFORM": (symmetric_uniform, 9, "fan_in"),
    "VAR_SCALING_NORMAL_FAN_IN": (two_sigma_normal, 1, "fan_in"),
    "VAR_SCALING_NORMAL_FAN_OUT": (two_sigma_normal, 1, "fan_out"),
    "VAR_SCALING_NORMAL_FAN_AVG": (two_sigma_normal, 1, "fan_avg"),
    "VAR_SCALING_UNIFORM_FAN_IN": (symmetric_uniform, 9, "fan_in"),
    "VAR_SCALING_UNIFORM_FAN_OUT": (symmetric_uniform, 9, "fan_out"),
    "VAR_SCALING_UNIFORM_FAN_AVG": (symmetric_uniform, 9, "fan_avg"),
}
_DL4J_WITH_DATA = {
    "DISTRIBUTION": "a distribution itself, such as normal, uniform, log_normal or binomial",
    "SUPPLIED": "supplied(array)",
}
_SINGA: dict[str, Scheme] = {
    "constant": (None, 1, None),
    "gaussian": (normal, 1, None),
    "uniform": (symmetric_uniform, 1, None),
    "gaussian_sqrt_fan_in": (normal, 1, "fan_in"),
    "uniform_sqrt_fan_in": (symmetric_uniform, 3, "fan_in"),
    "uniform_sqrt_fan_in_out": (symmetric_uniform, 1 / 2, "fan_avg"),
}


def as_dl4j_name(value: object, name: str) -> str:
    """Check the name of a Deeplearning4j scheme."""
    scheme = value.upper() if isinstance(value, str) else value
    if isinstance(scheme, str) and scheme in _DL4J_WITH_DATA:
        raise ValueError(f"{name} is {value!r}, which takes data; use {_DL4J_WITH_DATA[scheme]}")
    return str(checks.one_of([*_DL4J, "IDENTITY"])(scheme, name))


def _singa_name(value: object, name: str) -> str:
    return str(checks.one_of(_SINGA)(value.lower() if isinstance(value, str) else value, name))


class dl4j(Initializer):
    """A member of Deeplearning4j's `WeightInit`, in any letter case.

    These follow that library even where the textbook differs: its `LECUN_UNIFORM` has variance
    3 / fan_in.

    Attributes:
        name: the member's name, such as `"XAVIER"` or `"relu_uniform"`.

    >>> round(float(jx.initializers.dl4j("relu")(jax.random.key(0), (200, 500)).std()), 2)
    0.1
    """

    name: str = static(check=as_dl4j_name)

    def plan(self, target: Target) -> Draw | None:
        return None if self.name == "IDENTITY" else _plan(_DL4J[self.name], target)

    def _fill_slices(self, key: jax.Array, target: Target) -> jax.Array:
        return identity().fill(key, target)


class singa(Initializer):
    """One of Apache SINGA's init methods, times `value`.

    Attributes:
        name: `"constant"`, `"gaussian"`, `"uniform"`, `"gaussian_sqrt_fan_in"`,
            `"uniform_sqrt_fan_in"` or `"uniform_sqrt_fan_in_out"`.
        value: the factor on the values.
    """

    name: str = static(check=_singa_name)
    value: Scalar = leaf(default=1.0, check=checks.finite)

    def plan(self, target: Target) -> Draw:
        return _plan(_SINGA[self.name], target, self.value)


def _plan(scheme: Scheme, target: Target, gain: Scalar = 1.0) -> Draw:
    distribution, numerator, mode = scheme
    scale = gain * math.sqrt(numerator / _count(target, mode))
    mean = (0.0,) if distribution in (normal, two_sigma_normal) else ()
    return elementwise(target, distribution, scale, *mean)


def _count(target: Target, mode: str | None) -> float:
    if mode != "channels":
        return 1 if mode is None else fan(target, mode)
    if len(target.slice_shape) < 2 or not target.size:
        return fan(target, "fan_avg")
    kernel = target.kernel()
    return target.groups * (kernel.inputs + kernel.outputs) / 2
