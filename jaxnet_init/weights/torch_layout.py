"""PyTorch's names and layouts, and the variant that GPT-2's checkpoints use."""

import itertools
import re
from collections.abc import Iterator

from jaxnet_init.base.types import Shape
from jaxnet_init.core.node import ParamInLayer
from jaxnet_init.core.param import Param
from jaxnet_init.layers.activation import PReLU
from jaxnet_init.layers.attention import MultiHeadAttention
from jaxnet_init.layers.convolution import ConvTranspose
from jaxnet_init.layers.recurrent import GRU, Recurrent
from jaxnet_init.weights.axes import Form, form_of, inputs_swapped, sides, transposed_convolution
from jaxnet_init.weights.names import ALSO, Prefixes, dotted
from jaxnet_init.weights.recipe import LEAVES, OLD_NAMES, Recipe
from jaxnet_init.weights.steps import spell, step, without_idle

_ADOPTED_LEAVES = LEAVES | {
    **dict.fromkeys(("weight", "w", "embeddings"), "weight"),
    **dict.fromkeys(("bias", "b", "offset"), "bias"),
}
_PROJECTIONS = ("query", "key", "value")
# The parts of attention, as `transformers` names them in one model or another.
_APART = {
    **{name: (f"{name[0]}_proj",) for name in _PROJECTIONS},
    **{"out": ("o_proj", "out_proj"), "query_norm": ("q_norm",), "key_norm": ("k_norm",)},
}
_GATED = ("gate", "up", "down")
_SHARE = re.compile(r"(.*)\[(\d{1,9}) of (\d{1,9})\]")


def torch_recipes(site: ParamInLayer, names: Prefixes) -> Iterator[Recipe]:
    """The ways in which a `state_dict` may hold one slice of this parameter."""
    shape, leaf = site.param.slice_shape, _leaf(site)
    if site.param.is_adopted:
        yield from _adopted(site, names)
        yield from _attention(site, names, "in_proj_", "out_proj")
        return
    tensor = LEAVES.get(leaf, leaf)
    match site.layer:
        case Recurrent() as layer if names.own is None:
            yield from _recurrent(layer, leaf, shape, names)
        case MultiHeadAttention():
            yield from _own_attention(site, names)
            yield _named(names, tensor, _by_axes(site))
        case PReLU() if not shape:
            yield _named(names, tensor, Form((1,), ()))
        case _ if leaf in ("kernel", "recurrent_kernel") and len(shape) > 1:
            yield _named(names, tensor, _by_axes(site))
            yield from _gated(names, tensor, _by_axes(site))
        case _:
            for spelling in (tensor, leaf, OLD_NAMES.get(tensor, leaf)):
                yield _named(names, spelling, Form(shape, ()))
            yield from _gated(names, tensor, Form(shape, ()))


def gpt2_recipes(site: ParamInLayer, names: Prefixes) -> Iterator[Recipe]:
    """As PyTorch's, but `c_attn`, `c_proj` and `c_fc` are stored as (in, out)."""
    recipes = [*_attention(site, names, "c_attn.", "c_proj")]
    if not (recipes and isinstance(site.layer, MultiHeadAttention)):
        recipes += torch_recipes(site, names)
    for recipe in recipes:
        name, shape = next(iter(recipe.needs.items()))
        if len(shape) == 2 and re.search(r"(^|\.)c_(attn|proj|fc)\.weight$", name):
            needs = {name: shape[::-1] for name, shape in recipe.needs.items()}
            recipe = recipe._replace(needs=needs, steps=step("transpose", 1, 0) + recipe.steps)
        yield recipe


def _leaf(site: ParamInLayer) -> str:
    return site.path.rpartition("/")[2]


def _by_axes(site: ParamInLayer) -> Form:
    param = site.param
    if (groups := sides(param)) is None:
        return Form(param.slice_shape, ())
    form = form_of(param.slice_shape, groups)
    if isinstance(site.layer, ConvTranspose) and len(groups) > 2:
        return transposed_convolution(form, param.groups, param.usage.is_flipped)
    return form


def _named(names: Prefixes, leaf: str, form: Form) -> Recipe:
    """From one tensor, from a share of one, or from several that are joined along their outputs."""
    prefix, leaf = (names.part, leaf) if names.own is None else (names.own, "")
    if (share := _SHARE.fullmatch(prefix)) and form.shape:
        return _share(dotted(share[1], leaf), int(share[2]), int(share[3]), form)
    if len(parts := prefix.split(ALSO)) == 1 or not form.shape:
        return Recipe({dotted(prefix, leaf): form.shape}, form.steps)
    shape = (form.shape[0] // len(parts), *form.shape[1:])
    return Recipe({dotted(part, leaf): shape for part in parts}, step("join", 0) + form.steps)


def _share(name: str, position: int, count: int, form: Form) -> Recipe:
    size, *rest = form.shape
    steps = step("cut", 0, position * size, (position + 1) * size) + form.steps
    doubt = f"takes share {position} of {count}; count the shares from 0"
    return Recipe({name: (count * size, *rest)}, steps, None if position < count else doubt)


def _attention(site: ParamInLayer, names: Prefixes, fused: str, out: str) -> Iterator[Recipe]:
    """For the four projections of this library's attention and Flax's, as one module holds them."""
    prefix, _, part = names.part.rpartition(".")
    if isinstance(site.layer, MultiHeadAttention):
        prefix, part = names.layer, site.name.partition("/")[0]
    elif not site.param.is_adopted:
        return
    leaf = LEAVES.get(_leaf(site), _leaf(site))
    if names.own is None and part == "out":
        yield Recipe({dotted(prefix, out, leaf): _by_axes(site).shape}, _by_axes(site).steps)
    elif names.own is None and part in _PROJECTIONS:
        yield _share(dotted(prefix, fused + leaf), _PROJECTIONS.index(part), 3, _by_axes(site))


def _own_attention(site: ParamInLayer, names: Prefixes) -> Iterator[Recipe]:
    """An export writes the first: that of `torch.nn`, unless only `transformers` has the layer."""
    layer, (part, _, leaf), form = site.layer, site.name.partition("/"), _by_axes(site)
    assert isinstance(layer, MultiHeadAttention)
    if names.own is not None or part not in _APART:
        return
    tensor, (shared, size) = LEAVES.get(leaf, leaf), layer._shared_heads
    apart = [
        Recipe({dotted(names.layer, name, tensor): form.shape}, form.steps) for name in _APART[part]
    ]
    if part in _PROJECTIONS and form.shape:
        edges = list(
            itertools.accumulate((0, layer.num_heads * size, shared * size, shared * size))
        )
        start, end = edges[_PROJECTIONS.index(part) :][:2]
        needs = {dotted(names.layer, "qkv_proj", tensor): (edges[-1], *form.shape[1:])}
        apart.append(Recipe(needs, step("cut", 0, start, end) + form.steps))
    in_torch = list(_attention(site, names, "in_proj_", "out_proj"))
    if (
        part in _PROJECTIONS
        and leaf == "kernel"
        and layer.context_features not in (None, layer.features)
    ):
        in_torch = [Recipe({dotted(names.layer, f"{part[0]}_proj_weight"): form.shape}, form.steps)]
    is_classic = shared * size == layer.num_heads * size == layer.features
    is_classic &= layer.rope_theta is None and not layer.qk_norm
    yield from in_torch + apart if is_classic else apart + in_torch


def _gated(names: Prefixes, leaf: str, form: Form) -> Iterator[Recipe]:
    """The layers of a `GatedMLP`, as `transformers` has them: apart, or the first two as one."""
    prefix, _, part = names.part.rpartition(".")
    if names.own is None and part in _GATED and form.shape:
        yield Recipe({dotted(prefix, f"{part}_proj", leaf): form.shape}, form.steps)
        if part != "down":
            yield _share(dotted(prefix, "gate_up_proj", leaf), _GATED.index(part), 2, form)


def _adopted(site: ParamInLayer, names: Prefixes) -> Iterator[Recipe]:
    """By its axes if it is a module's `weight` or `bias`, and else as it is."""
    shape, leaf, form = site.param.slice_shape, _leaf(site), _by_axes(site)
    tensor, doubt = _ADOPTED_LEAVES.get(leaf), _doubt(site.param, form)
    # Flax calls the layers of a list `layers_0`, and PyTorch `layers.0`.
    for part in dict.fromkeys([names.part, re.sub(r"_(\d+)(?=\.|$)", r".\1", names.part)]):
        at = names._replace(part=part)
        if tensor or (names.own or "").endswith(("weight", "bias")):
            for spelling in (tensor or leaf, OLD_NAMES.get(tensor or leaf, leaf), leaf):
                yield _named(at, spelling, form)._replace(doubt=doubt)
            continue
        yield _named(at, leaf, Form(shape, ()))
        yield _named(at, leaf, Form(tuple(size for size in shape if size > 1), ()))
        yield _named(at, dotted(leaf, "weight"), form)._replace(doubt=doubt)


def _doubt(param: Param, form: Form) -> str | None:
    """Why the axes of an adopted parameter do not settle its layout."""
    if param.role == "weight" and len(param.slice_shape) > 1 and sides(param) is None:
        return (
            "is used in a way that does not show its inputs and outputs; "
            "give its layout as steps, such as 'transpose(1,0)' or 'same()'"
        )
    if not (channels := param.usage.channels):
        return None
    forms = inputs_swapped(form, channels), form
    first, last = (
        spell(step("read", *form.shape) + without_idle(f.steps, [f.shape])) for f in forms
    )
    return (
        "reads a flattened image with its channels last, where PyTorch has them first; "
        f"give it the layout {first!r}, or {last!r} if the source flattens as the model does"
    )


def _recurrent(layer: Recurrent, leaf: str, shape: Shape, names: Prefixes) -> Iterator[Recipe]:
    hidden, is_gru = layer.hidden, isinstance(layer, GRU)

    for prefix, suffix in _recurrent_names(names):
        ih, hh = (dotted(prefix, f"{{}}_{side}{suffix}") for side in ("ih", "hh"))
        if leaf.endswith("kernel"):
            name = (ih if leaf == "kernel" else hh).replace("{}", "weight")
            yield Recipe({name: shape[::-1]}, step("transpose", 1, 0))
        elif leaf == "bias":
            # A GRU's second bias for n is inside the reset gate, and so cannot join the first.
            needs = {name.replace("{}", "bias"): shape for name in (ih, hh)}
            yield Recipe(needs, step("add", shape[0] - hidden * is_gru))
        else:
            last = step("cut", 0, 2 * hidden, 3 * hidden)
            yield Recipe({hh.replace("{}", "bias"): (3 * hidden,)}, last)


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
