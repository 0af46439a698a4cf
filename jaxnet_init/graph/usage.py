"""What a parameter's use says about its layout in another library's checkpoint."""

import math

from jaxnet_init.base.types import Shape
from jaxnet_init.core.param import Usage
from jaxnet_init.graph.jaxprs import Op
from jaxnet_init.graph.moves import IDENTITIES, made_from
from jaxnet_init.graph.products import Use
from jaxnet_init.graph.uses import Uses
from jaxnet_init.graph.views import leaf_axes

_KEEP_THE_ORDER = (*IDENTITIES, "div", "max", "mul", "select_n")


def usage_of(use: Use, stack: Shape, uses: Uses) -> Usage:
    """`stack` is the parameter's stacked axes."""
    seen = leaf_axes((use.ends[0].view if use.ends else use.view).pieces()) + _contracted(use)
    axes = [axis for axis in range(len(uses.model.var(use.path).shape)) if axis not in stack]
    # An axis that is gone, such as that of fused projections, was the slowest.
    order = sorted(axes, key=lambda axis: seen.index(axis) if axis in seen else -1)
    return Usage(
        order=tuple(map(axes.index, order)),
        is_flipped=bool(use.view.flipped),
        channels=_flattened_channels(use, uses),
    )


def is_channels_last(op: Op) -> bool:
    """Whether it is a convolution of data with its channels last."""
    is_convolution = op.name == "conv_general_dilated"
    return is_convolution and op.params["dimension_numbers"].out_spec[1] > 1


def _contracted(use: Use) -> Shape:
    if use.op.name != "dot_general":
        return leaf_axes(use.inputs)
    contracted, position = use.op.params["dimension_numbers"][0], use.stop.position
    pairs = sorted(zip(contracted[1 - position], contracted[position], strict=True))
    return leaf_axes(use.view.pieces(axis for _, axis in pairs))


def _flattened_channels(use: Use, uses: Uses) -> int | None:
    if use.op.name != "dot_general" or use.role != "weight":
        return None
    for var in made_from(use.op.inputs[1 - use.stop.position], _KEEP_THE_ORDER):
        if var.source and var.source.name == "reshape" and len(var.shape) == 2:
            image = var.source.inputs[0].shape
            if len(image) > 2 and image[0] == var.shape[0] and 1 < image[-1] < math.prod(image[1:]):
                made = (op.outputs[0].shape[-1] for op in uses.by_op if is_channels_last(op))
                return image[-1] if image[-1] in made else None
    return None
