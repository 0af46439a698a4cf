"""The table of Params for a model that is not a spec."""

import math
from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import Any

from jaxnet_init.base.types import Shape
from jaxnet_init.core.spec import Layer
from jaxnet_init.graph.inferred import InferredParam
from jaxnet_init.graph.products import Use
from jaxnet_init.graph.usage import usage_of
from jaxnet_init.graph.uses import Uses
from jaxnet_init.graph.views import WHOLE, count_of, leaf_axes, real, size_of
from jaxnet_init.initializers import orthogonal
from jaxnet_init.layers.convolution import Conv, ConvTranspose
from jaxnet_init.layers.dense import Dense
from jaxnet_init.layers.embedding import Embedding, PositionEmbedding
from jaxnet_init.layers.recurrent import GRU, LSTM, RNN


def table_of(uses: Uses) -> dict[str, InferredParam]:
    """A Param for each parameter and statistic, from how the function uses it."""
    table = {}
    for path, own in uses.by_path.items():
        aval, role = uses.model.var(path).aval, uses.role(path)
        own = [use for use in own if use.role == role]
        table[path] = InferredParam(
            aval.shape,
            role=role,
            dtype=aval.dtype,
            is_supplied=path in uses.supplied,
            is_by_design=_is_by_design(path, own, uses),
            **_fields(own, aval.shape, uses),
        )
    return table


def _is_by_design(path: str, own: Sequence[Use], uses: Uses) -> bool:
    """Whether the way that it is used shows that no general scheme is meant for it."""
    if not own:
        return not uses.feeds_a_product(path) or uses.is_rate(path)
    if all(use.view.is_frozen for use in own):
        return True
    match own[0]:
        case Use(role="weight") as use:
            return use.cell is use and _axes(use, use.stack_axes) is None
        case Use(role="embedding"):  # one that is only added may be fixed, as sinusoids are
            return not any(use.result or use.op.is_in_layer for use in own)
        case Use(role="bias", layer=Use(role="weight"), cell=None):
            return any(use.sets_a_rate for use in own)
    return True


def _fields(own: Sequence[Use], shape: Shape, uses: Uses) -> dict[str, Any]:
    """What all the uses of one parameter agree on."""
    if not own:
        return {"has_axes": False}
    layers = [use.layer or use for use in own]
    blocks = _agreed(uses.gates(use.path) for use in layers) or 1
    fan_in, fan_out = map(_agreed, zip(*(_fans(use, uses) for use in layers), strict=True))
    stack = _agreed(_stack_axes(use) for use in own) or ()
    axes, is_cell = _agreed(_axes(use, stack) for use in own), own[0].cell is own[0]
    fields = {
        "fan_in": fan_in,
        "fan_out": fan_out,
        "stacked": len(stack),
        "late_axes": tuple(axis - len(shape) for at, axis in enumerate(stack) if axis != at),
        "frozen": all(use.view.is_frozen for use in own),
        "has_axes": axes is not None,
        "as_used": usage_of(own[0], stack, uses),
        "factor": _agreed(use.factor if use.role == "weight" else 1.0 for use in own) or 1.0,
        "like": layer_like(layers[0], uses),
        "upsampling": _agreed(map(_upsampling, own)),
        "is_recurrent": is_cell,
        "default_init": orthogonal() if is_cell and axes else None,
    }
    if axes is not None:
        fields |= dict(zip(("in_axes", "out_axes", "groups"), axes, strict=True), blocks=blocks)
    return fields


def _agreed[Answer](answers: Iterable[Answer]) -> Answer | None:
    first, *rest = answers
    return first if all(answer == first for answer in rest) else None


def _fans(use: Use, uses: Uses) -> tuple[float | None, float | None]:
    view = use.view
    if use.role == "embedding":
        features = float(size_of(use.outputs or real(view.pieces())[-1:]))
        return features, features
    if use.role != "weight" or view.is_masked:
        return None, None
    taps, params = count_of(use.window), use.op.params
    fan_in = count_of(use.inputs) * taps / math.prod(params.get("lhs_dilation", ()))
    outputs = Fraction(math.prod(piece.size * piece.share * piece.fill for piece in use.outputs))
    for low, high in (view.spans.get(axis, WHOLE) for axis in leaf_axes(use.outputs)):
        outputs /= high - low
    outputs /= use.groups * uses.gates(use.path)
    fan_out = float(outputs) * taps / math.prod(params.get("window_strides", ()))
    # The parts of a kernel that is cut along its inputs may be summed, or may be layers apart.
    return None if use.is_cut else fan_in, None if use.is_doubtful else fan_out


def _upsampling(use: Use) -> tuple[Shape, ...] | None:
    """A transposed convolution's strides and padding, for the window as it is stored."""
    params, window = use.op.params, leaf_axes(use.window)
    strides = params.get("lhs_dilation", ())
    if math.prod(strides) == 1 or len(window) != len(strides):
        return None
    if max(*params["rhs_dilation"], *params["window_strides"]) > 1:
        return None
    sizes = (use.op.inputs[1].shape[axis] for axis in params["dimension_numbers"].rhs_spec[2:])
    axes = sorted(zip(window, sizes, strides, params["padding"], strict=True))
    return tuple(
        (stride, size + stride - 2 - before if axis in use.view.flipped else before)
        for axis, size, stride, (before, _) in axes
    )


def _stack_axes(use: Use) -> Shape:
    """A bias is mapped along with its kernel."""
    mapped = set(use.layer.stack if use.layer else ()) & set(use.view.pieces())
    return tuple(sorted({*use.stack_axes, *leaf_axes(mapped)}))


def _axes(use: Use, stack: Shape) -> tuple[Shape, Shape, int] | None:
    """The input and output axes of one slice, and its groups, if no axis is of two kinds."""
    kinds = [*map(leaf_axes, (use.inputs, use.outputs, use.window)), stack]
    if use.result is None or use.role == "scale" or use.is_doubtful:
        return None
    if len(set().union(*kinds)) != sum(map(len, kinds)):
        return None
    inputs, outputs = (tuple(a - sum(s < a for s in stack) for a in axes) for axes in kinds[:2])
    return inputs, outputs, use.groups


def layer_like(use: Use, uses: Uses) -> Layer | None:
    """The built-in layer that uses a parameter in this way."""
    if use.role == "embedding":
        kind = Embedding if use.result else PositionEmbedding
        return kind(size_of(use.inputs), size_of(use.outputs))
    if use.role != "weight":
        return None
    if use.cell is not None:
        feed = next((other for other in uses.cells[use.cell] if other is not use.cell), use.cell)
        cell = {3: GRU, 4: LSTM}.get(uses.gates(use.cell.path), RNN)
        return cell(size_of(feed.inputs), size_of(use.cell.inputs))
    inputs, outputs = size_of(use.inputs) * use.groups, size_of(use.outputs)
    params = use.op.params
    if not 1 <= len(params.get("window_strides", ())) <= 3:
        return Dense(inputs, outputs)
    window = tuple(use.op.inputs[1].shape[i] for i in params["dimension_numbers"].rhs_spec[2:])
    if math.prod(params["lhs_dilation"]) > 1:
        return ConvTranspose(
            inputs, outputs, window, strides=params["lhs_dilation"], groups=use.groups
        )
    return Conv(inputs, outputs, window, strides=params["window_strides"], groups=use.groups)
