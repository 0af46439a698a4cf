"""How one slice of a parameter is made from a source's tensors."""

import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxnet_init.base.types import Shape
from jaxnet_init.core.node import ParamInLayer
from jaxnet_init.weights.names import ALSO, Prefixes, dotted
from jaxnet_init.weights.steps import Steps

# PyTorch's names for this library's leaves.
LEAVES = {
    **dict.fromkeys(("kernel", "scale", "embedding", "negative_slope"), "weight"),
    **{"mean": "running_mean", "var": "running_var"},
}
# BERT and others that came from TensorFlow store their norms so.
OLD_NAMES = {"weight": "gamma", "bias": "beta"}
_OLD_LEAF = re.compile(r"\b(weight|bias)$")


class Recipe(NamedTuple):
    """The tensors that it needs, with their shapes, and what to do with them in that order.

    Attributes:
        doubt: why it may not be used, although its tensors are there.
    """

    needs: dict[str, Shape]
    steps: Steps = ()
    doubt: str | None = None


def stated_recipes(steps: Steps, site: ParamInLayer, names: Prefixes) -> Iterator[Recipe]:
    """For a layout given as steps. Without `read`, a tensor has the shape that they need."""
    leaf = site.path.rpartition("/")[2]
    shapes = [each.numbers for each in steps if each.name == "read"]
    if not shapes:
        shape = site.param.slice_shape
        for order in (each.numbers for each in reversed(steps) if each.name == "transpose"):
            shape = tuple(shape[axis] for axis in np.argsort(order) if axis < len(shape))
        shapes = [shape]
    for spelling in (leaf, LEAVES.get(leaf, leaf)):
        tensors = (names.own or dotted(names.part, spelling)).split(ALSO)
        old = [_OLD_LEAF.sub(lambda found: OLD_NAMES[found[0]], name) for name in tensors]
        doubt = f"has {len(tensors)} tensors in rename, so its layout needs a read() for each"
        for root, each in itertools.product(("", names.root), (tensors, old)):
            needs = dict(zip((dotted(root, name) for name in each), shapes, strict=False))
            yield Recipe(needs, steps, None if len(shapes) == len(tensors) else doubt)
