"""For each parameter of a model, the one that it stands for in a smaller one."""

import collections
import math
import re
import statistics
from collections.abc import Hashable, Sequence

from jaxnet_init.base.errors import listing
from jaxnet_init.core.param import Param
from jaxnet_init.scale.anatomy import Anatomy

_REPAIR = "give MuP a base that differs only in its width or in its count of residual blocks"


def pair(ours: Anatomy, base: Anatomy) -> dict[str, str]:
    """By path, the path in the base. An unrolled model's further blocks stand for the base's."""
    if ours.table.keys() == base.table.keys():
        pairs = {path: path for path in ours.table}
    else:
        pairs = _by_place(ours, base)
    for path, other in pairs.items():
        own, theirs = ours.table[path], base.table[other]
        if _kind(own) != _kind(theirs):
            raise ValueError(
                f"{path!r} is a {own.role} of shape {own.shape}, but the base's is a {theirs.role} "
                f"of shape {theirs.shape}; {_REPAIR}"
            )
        if (
            own.stacked
            and own.role == "weight"
            and own.shape[0] != theirs.shape[0]
            and path in _in_series(ours)
        ):
            raise ValueError(
                f"{path!r} has more layers in series than the base's, and no shortcuts; {_REPAIR}"
            )
    return pairs


def _kind(param: Param) -> Hashable:
    return param.role, len(param.shape), param.stacked


def _in_series(anatomy: Anatomy) -> set[str]:
    """The kernels of stacks that the signal runs through in turn, outside any branch."""
    inside = {path for branch in anatomy.branches for path in branch.members}
    return {path for s in anatomy.wiring.signals if s.loops for path in s.weights} - inside


def _by_place(ours: Anatomy, base: Anatomy) -> dict[str, str]:
    """Flax numbers its layers through the whole model, so a path alone does not tell."""
    own, theirs, alike = _places(ours), _places(base), collections.defaultdict(list)
    for path, place in theirs.items():
        alike[place].append(path)
    if lacking := [path for path in own if own[path] not in alike]:
        raise ValueError(f"the base has nothing in the place of {listing(lacking)}; {_REPAIR}")
    if extra := [paths[0] for place, paths in alike.items() if place not in {*own.values()}]:
        raise ValueError(
            f"the model has nothing in the place of the base's {listing(extra)}; {_REPAIR}"
        )

    def growths(path: str, other: str) -> list[float]:
        sizes = zip(ours.table[path].shape, base.table[other].shape, strict=True)
        return [math.log(max(a, 1) / max(b, 1)) for a, b in sizes]

    sure = (
        g for path in own if len(alike[own[path]]) == 1 for g in growths(path, *alike[own[path]])
    )
    width = statistics.median([growth for growth in sure if growth] or [0])

    def oddness(path: str, other: str) -> tuple[float, bool]:
        """Of blocks of several widths, as in a ResNet, the one that grew as the model did."""
        misfit = sum(min(abs(g - width), abs(g) + 0.01) for g in growths(path, other))
        return round(misfit, 6), path != other

    return {path: min(alike[own[path]], key=lambda other: oddness(path, other)) for path in own}


def _places(anatomy: Anatomy) -> dict[str, Hashable]:
    """What tells a parameter from others, whatever the model's size."""
    where: dict[str, Hashable] = {}
    for branch in anatomy.branches:
        where |= {path: ("branch", _rank(path, branch.members)) for path in branch.members}
    kernels = [path for s in anatomy.wiring.signals for path in s.weights if path not in where]
    where |= {path: ("outside", _rank(path, kernels)) for path in kernels}
    by_layer = {path.rpartition("/")[0]: place for path, place in where.items()}
    return {
        path: (
            _family(path),
            _kind(param),
            where.get(path) or by_layer.get(path.rpartition("/")[0]),
        )
        for path, param in anatomy.table.items()
    }


def _rank(path: str, among: Sequence[str]) -> int:
    """Its place among those whose names differ from its own only in numbers."""
    alike = {other for other in among if _family(other) == _family(path)}
    return sorted(alike, key=lambda at: [int(n) for n in re.findall(r"\d+", at)]).index(path)


def _family(path: str) -> str:
    return re.sub(r"_?\d+", "", path)
