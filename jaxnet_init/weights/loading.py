"""Match a whole spec to a source."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxnet_init.base.checks import is_concrete
from jaxnet_init.base.values import HeldPath
from jaxnet_init.core import ties
from jaxnet_init.core.outline import Node, Site, walk
from jaxnet_init.core.paths import join
from jaxnet_init.initializers.given import Piece
from jaxnet_init.weights.files import tensors_in_file
from jaxnet_init.weights.flax_layout import flax_recipes
from jaxnet_init.weights.matching import Catalogue, Layout, Match
from jaxnet_init.weights.names import Prefixes, Renames, dotted, prefixes_of
from jaxnet_init.weights.pitfalls import FOREIGN_LEAVES, pitfalls
from jaxnet_init.weights.recipe import Recipe
from jaxnet_init.weights.sources import tensors_in
from jaxnet_init.weights.torch_layout import LEAVES, gpt2_recipes, torch_recipes

LAYOUTS: dict[str, Layout] = {"flax": flax_recipes, "torch": torch_recipes, "gpt2": gpt2_recipes}

type Pieces = Callable[[], Iterator[Piece]]


class Loader:
    """For every parameter, where its values are."""

    def __init__(
        self, root: Node, source: Any, sites: Sequence[tuple[Site, str]], renames: Renames
    ) -> None:
        problems: list[str] = []
        is_file = isinstance(source, HeldPath)
        tensors = tensors_in_file(source.path, problems) if is_file else tensors_in(source)
        self.catalogue = Catalogue(tensors, problems)
        self._root, self._renames = root, renames
        from_torch = {_layer_path(site) for site, layout in sites if layout != "flax"}
        self._layouts = LAYOUTS | ({"flax": _flax_among_torch} if from_torch else {})
        self._pieces: dict[str, Pieces] = {}

        stored = [(site, layout) for site, layout in sites if site.param.tie is None]
        twins = self._twins(sites)
        for site, layout in stored:
            self._claim(site, self._find(site, layout), twins.get(site.path, []))
        for site, layout in {_layer_path(site): (site, layout) for site, layout in sites}.values():
            self._refuse_dropped_leaves(site, layout)
            self._refuse_another_layer(site)
        problems += pitfalls(root, from_torch)

    def checked(self) -> dict[str, Pieces]:
        """By path, a function that reads the values; or one error with every problem."""
        if problems := self.catalogue.problems:
            raise ValueError(
                "the source does not fit the spec:"
                + "".join(f"\n  - {problem}" for problem in problems)
                + "\nUse rename= to point a layer at its tensors, or skip= to draw it instead"
            )
        return self._pieces

    def _find(self, site: Site, layout: str) -> Match:
        names = prefixes_of(self._root, site.path, self._renames)
        return self.catalogue.find(site, names, self._layouts[layout])

    def _twins(self, sites: Sequence[tuple[Site, str]]) -> dict[str, list[tuple[Site, Match]]]:
        """By the path of a stored parameter, the uses tied to it that the source also holds."""
        stored = {site.path: site.param for site, _ in sites if site.param.tie is None}
        twins: dict[str, list[tuple[Site, Match]]] = {}
        for site, layout in sites:
            if (tie := site.param.tie) and self.catalogue.has(match := self._find(site, layout)):
                with contextlib.suppress(ValueError):  # it is tied to something that is not loaded
                    path = ties.find_source(site.path, site.param, tie, stored)
                    if stored[path].stacked == site.param.stacked:
                        twins.setdefault(path, []).append((site, match))
        return twins

    def _claim(self, site: Site, match: Match, twins: list[tuple[Site, Match]]) -> None:
        # A file keeps only one of two tied tensors, and it may be either.
        copies = [(site, match), *twins] if self.catalogue.has(match) or not twins else twins
        for copy in copies:
            self.catalogue.claim(*copy)
        self._pieces[site.path] = functools.partial(self._read, copies)

    def _read(self, copies: list[tuple[Site, Match]]) -> Iterator[Piece]:
        def oriented(site: Site, match: Match) -> Iterator[Piece]:
            turn = site.param.tie is not None and site.param.tie.transpose
            pieces = self.catalogue.pieces(match)
            return ((index, a.swapaxes(-1, -2)) for index, a in pieces) if turn else pieces

        for twin in copies[1:]:
            for (_, a), (_, b) in zip(oriented(*copies[0]), oriented(*twin), strict=True):
                if is_concrete(a) and is_concrete(b) and not np.array_equal(a, b):
                    raise ValueError(
                        f"the source has other values for {twin[0].path}, which is tied to it; "
                        "take jx.Tied out of the spec"
                    )
            del a, b
        yield from oriented(*copies[0])

    def _refuse_dropped_leaves(self, site: Site, layout: str) -> None:
        """Note a bias or a scale that the source has and the layer was told to leave out."""
        for option in ("use_bias", "use_scale"):
            if site.layer is None or getattr(site.layer, option, True):
                continue
            stack, fuller = site.param.shape[: site.param.stacked], {option: True}
            for extra in walk(site.layer._unchecked(**fuller)).sites():
                path, param = join(_layer_path(site), extra.path), extra.param
                param = param._unchecked(shape=(*stack, *param.shape), stacked=len(stack))
                match = self._find(extra._replace(path=path, param=param), layout)
                free = [name for name, _ in match.needs() if name not in self.catalogue.used]
                if path not in self._root.table and free and self.catalogue.has(match):
                    self.catalogue.problems.append(
                        f"the source has {free[0]!r}, but the spec no {path}; pass {option}=True"
                    )

    def _refuse_another_layer(self, site: Site) -> None:
        if foreign := FOREIGN_LEAVES.get(type(site.layer)):
            names = prefixes_of(self._root, site.path, self._renames)
            name = dotted(names.at((0,) * site.param.stacked).layer, foreign[0])
            if name in self.catalogue.tensors and name not in self.catalogue.used:
                self.catalogue.problems.append(f"the source has {name!r}, so it is {foreign[1]}")


def _layer_path(site: Site) -> str:
    return site.path.removesuffix(site.name).removesuffix("/")


def _flax_among_torch(site: Site, names: Prefixes) -> Iterator[Recipe]:
    """In a source that is otherwise PyTorch's, a tensor laid out as Flax's has PyTorch's name."""
    yield from flax_recipes(site, names)
    if name := LEAVES.get(site.path.rpartition("/")[2]):
        yield Recipe({dotted(names.part, name): site.param.slice_shape})
