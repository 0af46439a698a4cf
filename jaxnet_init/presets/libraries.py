"""The default distributions of other libraries, with their own ways of counting fans."""

import math

import jax
import jax.numpy as jnp

from jaxnet_init import initializers
from jaxnet_init.base.types import Shape
from jaxnet_init.base.values import leaf, static
from jaxnet_init.core.node import ParamInLayer
from jaxnet_init.initializers import constant, normal, uniform, variance_scaling, zeros
from jaxnet_init.initializers.protocol import Compiled, Initializer
from jaxnet_init.initializers.schemes import as_dl4j_name
from jaxnet_init.initializers.target import Target
from jaxnet_init.layers.activation import PReLU
from jaxnet_init.layers.attention import MultiHeadAttention
from jaxnet_init.layers.convolution import Conv, ConvTranspose
from jaxnet_init.layers.recurrent import GRU, LSTM, Recurrent
from jaxnet_init.presets.protocol import Preset
from jaxnet_init.random.draws import Draw

# Uniform on ±1 / √fan.
_BY_FAN_IN = variance_scaling(1 / 3, "fan_in", "uniform")
_BY_FAN_OUT = variance_scaling(1 / 3, "fan_out", "uniform")


class torch(Preset):
    """The defaults of `torch.nn`, from the `reset_parameters` of its layers.

    Kernels and biases are uniform on ±1 / √fan. The fan is the fan-in, but a transposed
    convolution's fan-out and a recurrent layer's `hidden`. Attention's three input projections are
    Glorot-uniform as one matrix, or each alone if `context_features` differs, with zero biases.
    Embeddings are N(1) and PReLU's slope is 0.25.

    >>> spec = jx.WithInit(jx.Dense(4, 1000), jx.presets.torch())
    >>> round(float(jx.init(spec, jax.random.key(0))["bias"].max()), 1)
    0.5
    """

    def choose(self, site: ParamInLayer) -> Initializer | None:
        match site.layer, site.param.role:
            case _, "embedding":
                return normal(1.0)
            case PReLU(), _:
                return constant(0.25)
            case MultiHeadAttention(), "bias":
                return zeros
            case MultiHeadAttention() as layer, "weight" if site.name != "out/kernel":
                is_apart = layer.context_features not in (None, layer.features)
                scale, mode = (1.0, "fan_avg") if is_apart else (0.5, "fan_in")
                return variance_scaling(scale, mode, "uniform")
            case Recurrent() as layer, _ if site.name == "bias":
                return _TwoBiases(singles=layer.hidden * isinstance(layer, GRU))
            case Recurrent() | ConvTranspose(), _:
                return _BY_FAN_OUT
            case _, "weight" | "bias" if site.param.fans()[0] and not site.param.default_init:
                return _BY_FAN_IN
        return site.param.default


class _TwoBiases(Compiled):
    """The sum of the two biases that PyTorch gives a gate. A GRU's last gate keeps them apart."""

    singles: int

    def draw(self, key: jax.Array, target: Target) -> jax.Array:
        first, second = (_BY_FAN_OUT.fill(each, target) for each in jax.random.split(key))
        return first + jnp.where(jnp.arange(target.size) < target.size - self.singles, second, 0)


class keras(Preset):
    """The defaults of Keras 3's layers.

    Kernels are Glorot-uniform by their shape, so groups, strides and gates go uncounted; attention
    has its true fans. A recurrent kernel is orthogonal as a whole, not by gate, and an LSTM's
    forget bias is 1. Embeddings are uniform on ±0.05 and PReLU's slope is 0. A convolution with a
    group for each input is `DepthwiseConv`, whose kernel is (*window, in, multiplier).
    """

    def choose(self, site: ParamInLayer) -> Initializer | None:
        match site.layer, site.param.role:
            case _, "embedding":
                return uniform(0.05, minval=-0.05)
            case PReLU(), _:
                return zeros
            case Recurrent(), _ if site.name == "recurrent_kernel":
                return initializers.orthogonal(column_axis=-1)
            case Conv() as layer, "weight" if _is_depthwise(layer):
                window = math.prod(layer.kernel_size)
                fans = window * layer.in_features, window * layer.out_features // layer.groups
                return _WithFans(initializers.glorot_uniform(), *fans)
            case _, "weight" if not site.param.default_init:
                return initializers.glorot_uniform(*site.param._axis_order()[1:])
        return site.param.default


class flax(Preset):
    """The defaults of `flax.linen`'s layers.

    They are this library's own, except that a transposed convolution's fan-in ignores its stride
    and an LSTM's forget bias is 0.
    """

    def choose(self, site: ParamInLayer) -> Initializer | None:
        match site.layer, site.param.role:
            case ConvTranspose(), "weight":
                return initializers.lecun_normal(*site.param._axis_order()[1:])
            case LSTM(), "bias":
                return zeros
        return site.param.default


class dl4j(Preset):
    """`initializers.dl4j(name)` on every weight and embedding, with Deeplearning4j's own fans.

    Convolutions, transposed ones too, have fan-in in × window and fan-out out × window / stride;
    a depthwise one counts its multiplier as out. An embedding's fan-in is 1. Both kernels of an
    LSTM have fan-in hidden and fan-out in + hidden. The output kernel of attention has the size of
    one head as its fan-out. `XAVIER_LEGACY` goes by the first two axes of that library's layout.

    Attributes:
        name: one of the names of that library's `WeightInit`.
    """

    name: str = static(default="XAVIER", check=as_dl4j_name)

    def choose(self, site: ParamInLayer) -> Initializer | None:
        scheme = initializers.dl4j(self.name)
        if self.name == "XAVIER_LEGACY" and (sizes := _leading_axes_in_dl4j(site)):
            return normal(sum(sizes) ** -0.5)
        match site.layer, site.param.role:
            case _, "embedding":
                return _WithFans(scheme, 1, site.param.shape[-1])
            case Conv() | ConvTranspose() as layer, "weight":
                window, strides = math.prod(layer.kernel_size), layer.total_stride
                outputs = layer.out_features // (layer.groups if _is_depthwise(layer) else 1)
                return _WithFans(scheme, layer.in_features * window, outputs * window / strides)
            case LSTM() as layer, "weight":
                return _WithFans(scheme, layer.hidden, layer.in_features + layer.hidden)
            case MultiHeadAttention() as layer, _ if site.name == "out/kernel":
                return _WithFans(scheme, layer.features, site.param.slice_shape[1])
            case _, "weight":
                return scheme
        return site.param.default


def _is_depthwise(layer: Conv | ConvTranspose) -> bool:
    return layer.groups == layer.in_features > 1


def _leading_axes_in_dl4j(site: ParamInLayer) -> Shape | None:
    """The first two sizes of a kernel as Deeplearning4j stores it, unless they are its channels."""
    match site.layer, site.param.role:
        case LSTM(), "weight":
            return site.param.slice_shape
        case MultiHeadAttention(), "weight" if site.name != "out/kernel":
            return site.param.slice_shape[1:]
        case Conv(kernel_size=(_, _)) as layer, "weight" if _is_depthwise(layer):
            return layer.kernel_size
        case ConvTranspose(kernel_size=(_, _, _)) as layer, "weight":
            return layer.kernel_size[:2]
    return None


class _WithFans(Initializer):
    init: Initializer = leaf()
    fan_in: float
    fan_out: float

    def plan(self, target: Target) -> Draw | None:
        return self.init.plan(target._unchecked(fan_in=self.fan_in, fan_out=self.fan_out))

    def _fill_slices(self, key: jax.Array, target: Target) -> jax.Array:
        return self.init.fill(key, target)
