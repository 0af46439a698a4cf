"""How one slice of a parameter is made from a source's tensors."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxnet_init.base.types import Shape
from jaxnet_init.core.node import ParamInLayer
from jaxnet_init.weights.names import ALSO, Prefixes, dotted
from jaxnet_init.weights.steps import Steps

# BERT and others that came from TensorFlow store their norms so.
OLD_NAMES = {"weight": "gamma", "bias": "beta"}


class Recipe(NamedTuple):
    """The tensors that it needs, with their shapes, and what to do with them in that order.

    Attributes:
        doubt: why it may not be used, although its tensors are there.
    """

    needs: dict[str, Shape]
    steps: Steps = ()
    doubt: str | None = None


def stated_recipes(steps: Steps, site: ParamInLayer, names: Prefixes) -> Iterator[Recipe]:
    """For a layout that is given as steps. Without `read`, a tensor has the shape that they need."""
    tensors = (names.own or dotted(names.part, site.path.rpartition("/")[2])).split(ALSO)
    shapes = [each.numbers for each in steps if each.name == "read"]
    if not shapes:
        shape = site.param.slice_shape
        for order in (each.numbers for each in reversed(steps) if each.name == "transpose"):
            shape = tuple(shape[axis] for axis in np.argsort(order) if axis < len(shape))
        shapes = [shape]
    doubt = f"has {len(tensors)} tensors in rename, so its layout needs a read() for each"
    old = [
        f"{stem}.{OLD_NAMES.get(leaf, leaf)}"
        for stem, _, leaf in (t.rpartition(".") for t in tensors)
    ]
    for spelling in (tensors, old):
        for root in ("", names.root):
            needs = dict(zip((dotted(root, name) for name in spelling), shapes, strict=False))
            yield Recipe(needs, steps, None if len(shapes) == len(tensors) else doubt)
