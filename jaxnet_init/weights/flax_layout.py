"""Flax's names. Its layouts are this library's, except in recurrent cells."""

import re
from collections.abc import Iterator

from jaxnet_init.core.node import ParamInLayer
from jaxnet_init.layers.recurrent import GRU, LSTM, Recurrent
from jaxnet_init.weights.names import Prefixes, dotted
from jaxnet_init.weights.recipe import Recipe
from jaxnet_init.weights.sources import canonical
from jaxnet_init.weights.steps import step


def flax_recipes(site: ParamInLayer, names: Prefixes) -> Iterator[Recipe]:
    """The ways in which Linen's variables or NNX's state may hold one slice of this parameter."""
    leaf = site.path.rpartition("/")[2]
    recipes = [Recipe({names.own or dotted(names.part, leaf): site.param.slice_shape})]
    if site.param.is_adopted:
        recipes.append(Recipe({canonical(site.path): site.param.slice_shape}))
    elif isinstance(site.layer, Recurrent) and names.own is None:
        prefix = names.layer
        if names.direction:
            prefix = re.sub(rf"\b{names.direction}$", r"\g<0>_rnn", prefix)
        cells = list(_cells(site.layer, site, leaf))
        # The first is what an export writes.
        recipes[:0] = [
            _under(at, cell) for at in (dotted(prefix, "cell"), prefix) for cell in cells
        ]
    collection = "batch_stats" if site.param.role == "statistic" else "params"
    for recipe in recipes:
        yield recipe
        yield _under(collection, recipe)


def _under(prefix: str, recipe: Recipe) -> Recipe:
    return recipe._replace(needs={dotted(prefix, k): shape for k, shape in recipe.needs.items()})


def _cells(layer: Recurrent, site: ParamInLayer, leaf: str) -> Iterator[Recipe]:
    """A dense layer for each gate, or as in NNX one for all."""
    shape, is_lstm = site.param.slice_shape, isinstance(layer, LSTM)
    if leaf == "recurrent_bias":
        yield Recipe({"hn.bias": shape})
        # NNX's GRU, known by its fused kernel, has none.
        yield Recipe({"dense_h.kernel": (layer.hidden, 3 * layer.hidden)}, step("zeros", *shape))
        return
    side = "h" if leaf == "recurrent_kernel" or (leaf == "bias" and is_lstm) else "i"
    tensor = "bias" if leaf == "bias" else "kernel"
    gates = "ifgo" if is_lstm else "rzn" if isinstance(layer, GRU) else [""]
    names = [f"{side}{gate}" for gate in gates]
    for spelling in (names, [f"{name}_" if name == "if" else name for name in names]):
        needs = {f"{name}.{tensor}": (*shape[:-1], layer.hidden) for name in spelling}
        yield Recipe(needs, step("join", len(shape) - 1))
    yield Recipe({f"dense_{side}.{tensor}": shape})
