"""PyTorch's names and layouts, and the variant that GPT-2's checkpoints use."""

import re
from collections.abc import Iterator

from jaxnet_init.base.host import numpy_for
from jaxnet_init.base.runtime import working_dtype
from jaxnet_init.base.types import Array, Shape
from jaxnet_init.core.node import ParamInLayer
from jaxnet_init.layers.activation import PReLU
from jaxnet_init.layers.attention import MultiHeadAttention
from jaxnet_init.layers.convolution import ConvTranspose
from jaxnet_init.layers.normalization import Norm
from jaxnet_init.layers.recurrent import GRU, Recurrent
from jaxnet_init.weights.names import Prefixes, dotted
from jaxnet_init.weights.recipe import Recipe, side_by_side

LEAVES = {
    "kernel": "weight",
    "scale": "weight",
    "embedding": "weight",
    "negative_slope": "weight",
    "mean": "running_mean",
    "var": "running_var",
}
# BERT and others that came from TensorFlow store their norms so.
_OLD_NAMES = {"scale": "gamma", "bias": "beta"}
_PROJECTIONS = ("query", "key", "value")


def torch_recipes(site: ParamInLayer, names: Prefixes) -> Iterator[Recipe]:
    """The ways in which a `state_dict` may hold one slice of this parameter."""
    shape, leaf = site.param.slice_shape, site.path.rpartition("/")[2]
    name = names.own or dotted(names.part, LEAVES.get(leaf, leaf))
    match site.layer:
        case Recurrent() as layer if names.own is None:
            yield from _recurrent(layer, leaf, shape, names)
        case MultiHeadAttention() as layer:
            if names.own is None:
                yield _attention(layer, site, dotted(names.layer, "in_proj_"), "out_proj.", names)
            yield _projection(layer, site, name, transposed=True)
        case ConvTranspose() as layer if leaf == "kernel":
            yield _transposed_convolution(layer, name)
        case PReLU() if not shape:
            yield Recipe({name: (1,)}, lambda array: array.reshape(()))
        case _ if leaf in ("kernel", "recurrent_kernel") and len(shape) > 1:
            order = (*range(2, len(shape)), 1, 0)
            yield Recipe({name: (shape[-1], shape[-2], *shape[:-2])}, lambda a: a.transpose(order))
        case Norm() if names.own is None and leaf in _OLD_NAMES:
            for spelling in (name, dotted(names.part, leaf), dotted(names.part, _OLD_NAMES[leaf])):
                yield Recipe({spelling: shape})
        case _:
            yield Recipe({name: shape})
            yield Recipe({names.own or dotted(names.part, leaf): shape})


def gpt2_recipes(site: ParamInLayer, names: Prefixes) -> Iterator[Recipe]:
    """As PyTorch's, but `c_attn`, `c_proj` and `c_fc` are stored as (in, out)."""
    if isinstance(site.layer, MultiHeadAttention) and names.own is None:
        fused = dotted(names.layer, "c_attn.")
        yield _attention(site.layer, site, fused, "c_proj.", names, transposed=False)
    elif site.name == "kernel" and names.layer.rpartition(".")[2] in ("c_attn", "c_proj", "c_fc"):
        yield Recipe({names.own or dotted(names.layer, "weight"): site.param.slice_shape})
    else:
        yield from torch_recipes(site, names)


def _attention(
    layer: MultiHeadAttention,
    site: ParamInLayer,
    fused: str,
    out: str,
    names: Prefixes,
    transposed: bool = True,
) -> Recipe:
    part, leaf = site.name.split("/")
    suffix = LEAVES.get(leaf, leaf)
    if part == "out":
        return _projection(layer, site, dotted(names.layer, out + suffix), transposed)
    return _projection(layer, site, fused + suffix, transposed, _PROJECTIONS.index(part), 3)


def _projection(
    layer: MultiHeadAttention,
    site: ParamInLayer,
    name: str,
    transposed: bool,
    position: int = 0,
    fused: int = 1,
) -> Recipe:
    """One of `fused` linear layers in a tensor, with its heads made an axis."""
    size = layer.features
    shape = (size, fused * size) if site.param.role == "weight" else (fused * size,)

    def convert(array: Array) -> Array:
        share = (array.T if transposed else array)[..., position * size : (position + 1) * size]
        return share.reshape(site.param.slice_shape)

    return Recipe({name: shape[::-1] if transposed else shape}, convert)


def _transposed_convolution(layer: ConvTranspose, name: str) -> Recipe:
    window, groups = layer.kernel_size, layer.groups
    inputs, outputs = layer.in_features // groups, layer.out_features // groups

    def convert(array: Array) -> Array:
        grouped = array.reshape(groups, inputs, outputs, *window)
        ordered = grouped.transpose(*range(3, grouped.ndim), 1, 0, 2)
        return numpy_for(array).flip(ordered, range(len(window))).reshape(*window, inputs, -1)

    return Recipe({name: (layer.in_features, outputs, *window)}, convert)


def _recurrent(layer: Recurrent, leaf: str, shape: Shape, names: Prefixes) -> Iterator[Recipe]:
    hidden, is_gru = layer.hidden, isinstance(layer, GRU)

    def summed(ih: Array, hh: Array) -> Array:
        ih, hh = (bias.astype(working_dtype(bias.dtype)) for bias in (ih, hh))
        # A GRU's second bias for n is inside the reset gate, and so cannot join the first.
        return side_by_side((ih + hh)[:-hidden], ih[-hidden:]) if is_gru else ih + hh

    for prefix, suffix in _recurrent_names(names):
        ih, hh = (dotted(prefix, f"{{}}_{side}{suffix}") for side in ("ih", "hh"))
        if leaf.endswith("kernel"):
            name = (ih if leaf == "kernel" else hh).replace("{}", "weight")
            yield Recipe({name: shape[::-1]}, lambda array: array.T)
        elif leaf == "bias":
            yield Recipe({name.replace("{}", "bias"): shape for name in (ih, hh)}, summed)
        else:
            yield Recipe({hh.replace("{}", "bias"): (3 * hidden,)}, lambda bias: bias[-hidden:])


def _recurrent_names(names: Prefixes) -> Iterator[tuple[str, str]]:
    """A module's first layer; its layer n, if the prefix ends in n; then a cell."""
    prefix, reverse = names.layer, "_reverse" if names.direction == "backward" else ""
    if names.direction:
        prefix = re.sub(rf"\.?\b{names.direction}$", "", prefix)
    yield prefix, f"_l0{reverse}"
    outer, _, last = prefix.rpartition(".")
    if last.isdigit():
        yield outer, f"_l{last}{reverse}"
    if names.direction:  # each direction may be a module of its own
        yield names.layer, "_l0"
    yield names.layer, ""
