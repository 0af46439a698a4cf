"""PyTorch's names for the parts of a weight under a weight norm or a spectral norm."""

import math
import re
from collections.abc import Callable, Iterable, Iterator

from jaxnet_init.base.types import Shape
from jaxnet_init.core.node import ParamInLayer
from jaxnet_init.weights.names import Prefixes
from jaxnet_init.weights.recipe import Recipe
from jaxnet_init.weights.steps import step

# For each part: its name under `parametrizations`, and its suffix under the older hooks.
_SPELLINGS = {
    "norm's kernel": ("original1", "_v"),
    "norm": ("original0", "_g"),
    "spectral's kernel": ("original", "_orig"),
    "u": ("0._u", "_u"),
    "v": ("0._v", "_v"),
}


def is_part_of_a_kernel(name: str, part: str) -> bool:
    """Whether PyTorch gives such a name to this part of a normalised weight."""
    new, old = _SPELLINGS[part]
    return name.endswith((f"parametrizations.weight.{new}", f"weight{old}"))


def parametrized(
    layout: Callable[[ParamInLayer, Prefixes], Iterable[Recipe]],
    site: ParamInLayer,
    names: Prefixes,
) -> Iterator[Recipe]:
    """A layout's recipes for a plain parameter, and for the parts of a normalised kernel."""
    kinds = [f"{getattr(each, '_kind', None)}'s kernel" for each in site.param.derived]
    service = site.param._service
    part = service.name if service else next(filter(_SPELLINGS.__contains__, kinds), "")
    if part not in _SPELLINGS or names.own is not None:
        yield from layout(site, names)
        return
    for recipe in layout(_as_kernel(site) if service else site, names):
        if part in ("u", "v"):  # which PyTorch keeps flat
            (shape,) = {*recipe.needs.values()}
            is_whole = not any(each.name in ("cut", "join") for each in recipe.steps)
            doubt = (
                recipe.doubt
                if is_whole
                else "is fused otherwise than PyTorch's, so its spectral norm differs"
            )
            needs: dict[str, Shape] = dict.fromkeys(recipe.needs, (math.prod(shape),))
            recipe = Recipe(needs, step("reshape", *shape) + recipe.steps, doubt)
        new, old = _SPELLINGS[part]
        for spelling in (rf"parametrizations.\g<0>.{new}", rf"\g<0>{old}"):
            needs = {
                re.sub(r"[^.]+$", spelling, name): shape for name, shape in recipe.needs.items()
            }
            yield recipe._replace(needs=needs)


def _as_kernel(site: ParamInLayer) -> ParamInLayer:
    """A vector for one side of a kernel, as that kernel with length 1 on the other side."""
    service = site.param._service
    assert service is not None
    kernel, suffix = service.kernel, f"_{service.name}"
    own = [axis for axis in range(len(kernel.shape)) if axis not in kernel.stack_axes]
    outputs = {own[axis] for axis in kernel._axis_order()[2]}
    short = outputs if service.name == "v" else set(own) - outputs
    shape = tuple(1 if axis in short else size for axis, size in enumerate(kernel.shape))
    param = kernel._unchecked(shape=shape, groups=1)
    return ParamInLayer(
        site.path.removesuffix(suffix), param, service.layer, site.name.removesuffix(suffix)
    )
