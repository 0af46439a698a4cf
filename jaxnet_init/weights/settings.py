"""A layer's settings that PyTorch's checkpoints do not record, where ours would not be theirs."""

from collections.abc import Iterator

import numpy as np

from jaxnet_init.core.spec import Layer
from jaxnet_init.layers.activation import Activation
from jaxnet_init.layers.convolution import Conv, ConvTranspose
from jaxnet_init.layers.normalization import GroupNorm, LayerNorm, Norm, RMSNorm
from jaxnet_init.layers.pooling import AvgPool, MaxPool


def unsettled(layer: Layer) -> Iterator[str]:
    """What has to be written before the layer can stand for one of PyTorch's."""
    match layer:
        case Conv() | ConvTranspose() | MaxPool() | AvgPool() if layer.padding == "SAME":
            yield from _padding(layer)
        case LayerNorm() | GroupNorm() | RMSNorm() if _is_our_default(layer, Norm, "epsilon"):
            theirs = np.finfo(np.float32).eps if isinstance(layer, RMSNorm) else 1e-5
            yield (
                f"leaves epsilon at {Norm.epsilon}, which is not PyTorch's default; "
                f"write epsilon={theirs!s}, or the value in the model's config"
            )
        # A config names the function with no way to say more, and stored ones have to load.
        case Activation(function="gelu") if layer._leaves_out("function"):
            yield (
                "is 'gelu', the tanh form, which is not PyTorch's default; "
                "write 'gelu_exact', or 'gelu_tanh' if the model uses that form"
            )


def _is_our_default(layer: Layer, base: type[Layer], name: str) -> bool:
    """A subclass with a default of its own has stated that."""
    return layer._leaves_out(name) and bool(getattr(type(layer), name) == getattr(base, name))


def _padding(layer: Conv | ConvTranspose | MaxPool | AvgPool) -> Iterator[str]:
    axes = layer.axes()
    # What PyTorch's padding=0 is here. Windows that do not overlap need nothing else.
    if all(axis.span == (axis.stride if axis.transposed else 1) for axis in axes):
        return
    most = [axis.span - 1 for axis in axes]
    if any(axis.stride > 1 and (axis.span > 1 or axis.transposed) for axis in axes):
        repair = f"state PyTorch's padding, such as padding={axes[0].span // 2} or padding=0"
        if isinstance(layer, ConvTranspose):
            sides = f"({most[0]} - p, {most[0]} - p + output_padding)"
            repair = f"for PyTorch's padding p, pad by {sides}"
        yield (
            "has a stride and padding='SAME', which places its windows otherwise than PyTorch; "
            + repair
        )
    elif _is_our_default(layer, Conv, "padding"):
        zero = "0"
        if isinstance(layer, ConvTranspose):
            zero = str(most[0] if len(set(most)) == 1 else tuple(most))
        yield (
            "leaves padding at 'SAME', where PyTorch's default is 0; "
            f"write padding={zero} for that, or padding='SAME' if the model's layer keeps the size"
        )
