"""The table of Params for a model that is not a spec."""

import math
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax

from jaxnet_init.base.errors import located
from jaxnet_init.base.values import static
from jaxnet_init.core.outline import Site
from jaxnet_init.core.param import WEIGHT_ROLES, Param
from jaxnet_init.core.spec import Layer
from jaxnet_init.core.trees import leaf_paths
from jaxnet_init.initializers import orthogonal
from jaxnet_init.initializers.protocol import Initializer
from jaxnet_init.initializers.target import Shape
from jaxnet_init.layers.convolution import Conv, ConvTranspose
from jaxnet_init.layers.dense import Dense
from jaxnet_init.layers.embedding import Embedding, PositionEmbedding
from jaxnet_init.layers.recurrent import GRU, LSTM, RNN
from jaxnet_init.tracing.model import Model
from jaxnet_init.tracing.uses import Use, Uses
from jaxnet_init.tracing.views import WHOLE, leaf_axes, real, size_of

_HOW_TO_STATE = (
    "state its axes in a rule, as in he_normal(in_axis=0, out_axis=1) or "
    "orthogonal(column_axis=1), or its scale, as in normal(0.02)"
)


class unchanged(Initializer):
    """Stands for supplied values, and for what a model has set for reasons of its own."""


class InferredParam(Param):
    """A Param read from a function. What could not be read is None, and is never guessed.

    Attributes:
        stack_axes: the axes that index independent slices, wherever they lie.
        has_axes: whether `in_axes` and `out_axes` are known.
    """

    stack_axes: Shape = static(default=(), kw_only=True)
    has_axes: bool = static(default=True, kw_only=True)

    @property
    def slice_shape(self) -> Shape:
        stack = self.stack_axes if self.stacked else ()
        return tuple(size for axis, size in enumerate(self.shape) if axis not in stack)

    def fans(self) -> tuple[float | None, float | None]:
        return self.fan_in, self.fan_out

    def _lacks(self, mode: str) -> str:
        return f"the way that the function uses it does not give a {mode}; {_HOW_TO_STATE}"

    def _axis_order(self) -> tuple[Shape, Shape, Shape]:
        if not self.has_axes:
            raise ValueError(self._lacks("side of inputs and a side of outputs"))
        return super()._axis_order()


def infer(fn: Callable[..., Any], params: Any, *args: Any) -> dict[str, Param]:
    """Return `{path: Param}` for `fn(params, *args)`, from how it uses each array of floats.

    Nothing is computed, so any array may be a `jax.ShapeDtypeStruct`. Fans count the connections
    that a unit really has. One that the function does not settle is None.

    >>> params = {"w": jax.ShapeDtypeStruct((8, 32, 256), jnp.float32)}
    >>> heads = lambda params, x: jnp.einsum("bd,hkd->bhk", x, params["w"])
    >>> w = jx.infer(heads, params, jnp.ones((1, 256)))["w"]
    >>> w.role, w.fan_in, w.fan_out, w.in_axes
    ('weight', 256.0, 256.0, (2,))
    """
    with located("infer"):
        model = Model(fn, params, args)
    return {site.path: site.param for site in sites(model, Uses(model), params)}


def sites(model: Model, uses: Uses, params: Any) -> list[Site]:
    """Each parameter, with the built-in layer that does what its own does, if there is one."""
    state, found = _state_paths(params), []
    for path, own in uses.by_path.items():
        aval, role = model.var(path).aval, "statistic" if path in state else uses.role(path)
        init = unchanged() if any(use.view.is_supplied for use in own) else None
        own = [use for use in own if use.role == role]
        param = InferredParam(
            aval.shape, init, role=role, dtype=aval.dtype, **_fields(own, role, uses)
        )
        name = "recurrent_kernel" if any(use.cell is use for use in own) else ""
        layer = layer_like(own[0].layer or own[0], uses) if own else None
        found.append(Site(path, param, layer, name))
    return found


def _state_paths(params: Any) -> set[str]:
    """What Flax marks as running state, which in training looks like a bias."""
    nnx = sys.modules.get("flax.nnx")
    kinds = (nnx.BatchStat, nnx.Cache, nnx.Intermediate) if nnx else ()
    marks = jax.tree.map(
        lambda node: jax.tree.map(lambda _: isinstance(node, kinds), node),
        params,
        is_leaf=lambda node: isinstance(node, kinds),
    )
    pairs = zip(leaf_paths(params), jax.tree.leaves(marks), strict=True)
    return {path for path, is_state in pairs if is_state or path.startswith("batch_stats/")}


def _fields(own: Sequence[Use], role: str, uses: Uses) -> dict[str, Any]:
    """What all the uses of one parameter agree on."""
    if not own:
        return {"has_axes": False, "default_init": None if role == "weight" else unchanged()}
    layers = [use.layer or use for use in own]
    blocks = _agreed(_blocks(uses.by_path[use.path]) for use in layers) or 1
    fan_in, fan_out = map(_agreed, zip(*(_fans(use, uses) for use in layers), strict=True))
    stack = _agreed(_stack_axes(use) for use in own) or ()
    axes = _agreed(_axes(use, stack) for use in own)
    fields = {"fan_in": fan_in, "fan_out": fan_out, "stack_axes": stack, "stacked": len(stack)}
    fields |= {"frozen": all(use.view.is_frozen for use in own), "has_axes": axes is not None}
    if axes is not None:
        fields |= dict(zip(("in_axes", "out_axes", "groups"), axes, strict=True), blocks=blocks)
    if own[0].cell is own[0]:
        fields["default_init"] = orthogonal() if axes else unchanged()
    elif role not in WEIGHT_ROLES and (own[0].cell or layers[0].role != "weight"):
        fields["default_init"] = unchanged()
    return fields


def _agreed[Answer](answers: Iterable[Answer]) -> Answer | None:
    first, *rest = answers
    return first if all(answer == first for answer in rest) else None


def _blocks(own: Sequence[Use]) -> int:
    """The count of equal gates that the outputs are cut into. A GRU cuts two from the third."""
    spans = {span for use in own if use.role == "weight" for span in use.spans}
    widths = [high - low for low, high in spans]
    if sum(widths) != 1 or min(widths).numerator != 1:
        return 1
    count = min(widths).denominator
    return count if count in (len(widths), 3) else 1


def _fans(use: Use, uses: Uses) -> tuple[float | None, float | None]:
    view = use.view
    if use.role == "embedding":
        features = float(size_of(use.outputs or real(view.pieces())[-1:]))
        return features, features
    if use.role != "weight" or view.is_masked:
        return None, None
    taps, params = size_of(use.window), use.op.params
    fan_in = size_of(use.inputs) * taps / math.prod(params.get("lhs_dilation", ()))
    outputs: Any = math.prod(piece.size * piece.share for piece in use.outputs)
    for low, high in (view.spans.get(axis, WHOLE) for axis in leaf_axes(use.outputs)):
        outputs /= high - low
    outputs /= use.groups * _blocks(uses.by_path[use.path])
    fan_out = float(outputs) * taps / math.prod(params.get("window_strides", ()))
    # The parts of a kernel that is cut along its inputs may be summed, or may be layers apart.
    return None if use.is_cut else fan_in, None if use.is_doubtful else fan_out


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
        feeds = (other for other in uses if other.role == "weight" and other.cell is use.cell)
        feed = next((other for other in feeds if other is not use.cell), use.cell)
        cell = {3: GRU, 4: LSTM}.get(_blocks(uses.by_path[use.cell.path]), RNN)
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
