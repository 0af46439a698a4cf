"""Match a whole spec to a source."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import numpy as np

from jaxnet_init.base.checks import is_concrete
from jaxnet_init.base.errors import listing, refuse_all
from jaxnet_init.base.host import numpy_for
from jaxnet_init.base.values import HeldPath
from jaxnet_init.core.derived import find_source
from jaxnet_init.core.node import Node, ParamInLayer
from jaxnet_init.core.outline import walk
from jaxnet_init.core.paths import join
from jaxnet_init.core.spec import Layer
from jaxnet_init.initializers.given import Piece
from jaxnet_init.layers.attention import MultiHeadAttention
from jaxnet_init.layers.normalization import GroupNorm, LayerNorm, RMSNorm
from jaxnet_init.weights.adapt import Change
from jaxnet_init.weights.flax_layout import flax_recipes
from jaxnet_init.weights.folders import is_saved_by_transformers, tensors_at
from jaxnet_init.weights.leftovers import continuing, covering_globs
from jaxnet_init.weights.matching import Catalogue, Layout, Match
from jaxnet_init.weights.names import Names, Prefixes, dotted, renames_of
from jaxnet_init.weights.parametrized import parametrized
from jaxnet_init.weights.pitfalls import Pitfalls
from jaxnet_init.weights.recipe import LEAVES, Recipe, stated_recipes
from jaxnet_init.weights.sources import Source, Tensor, canonical, tensors_in
from jaxnet_init.weights.steps import parse
from jaxnet_init.weights.torch_layout import gpt2_recipes, torch_recipes

LAYOUTS: dict[str, Layout] = {
    "flax": flax_recipes,
    "torch": functools.partial(parametrized, torch_recipes),
    "gpt2": functools.partial(parametrized, gpt2_recipes),
}

type Pieces = Callable[[], Iterator[Piece]]


# Leaves that show the source's layer to be another, and what that one is.
_FOREIGN_LEAVES: dict[type, tuple[tuple[str, ...], str]] = {
    MultiHeadAttention: (
        ("bias_k",),
        "attention with add_bias_kv, which needs a layer of your own",
    ),
    RMSNorm: (("bias", "beta"), "a LayerNorm; use that"),
    LayerNorm: (("running_mean",), "a BatchNorm; use that"),
    GroupNorm: (("running_mean",), "a BatchNorm; use that"),
}


class Loader:
    """Where the values are for each of `sites`, which come with their layouts.

    Attributes:
        matches: those of the stored parameters, and of the tied ones that the source holds.
    """

    def __init__(
        self,
        root: Node,
        source: Source,
        sites: Sequence[tuple[ParamInLayer, str]],
        rename: Sequence[tuple[str, str]],
        ignore: Sequence[str],
        changes: Mapping[str, Change],
    ) -> None:
        layers = {layer_path(site): (site, layout) for site, layout in sites}.values()
        dropped = [(*each, layout) for site, layout in layers for each in _dropped_leaves(site)]
        paths = [*root.table, *(site.path for site, _, _ in dropped)]
        renames = renames_of(rename, paths)
        self._root, self._names, self._changes = root, Names(root, renames), changes

        problems: list[str] = []
        tensors = tensors_of(source, problems)
        self.catalogue = Catalogue(tensors, problems, canonical(renames.get("", "")))
        self.catalogue.ignore(ignore)
        is_mixed = any(layout in ("torch", "gpt2") for _, layout in sites)
        self._layouts = LAYOUTS | ({"flax": _flax_among_torch} if is_mixed else {})
        self._pieces: dict[str, Pieces] = {}
        self.matches: list[tuple[ParamInLayer, Match]] = []

        twins = self._twins(sites)
        for site, layout in sites:
            if site.param.tie is None:
                self._claim(site, self._find(site, layout), twins.get(site.path, []))
            elif not self.catalogue.tensors:  # an export with no source writes both of a tie
                self.matches.append((site, self._find(site, layout)))
        for each in dropped:
            self._refuse_dropped_leaf(*each)
        for site, _ in layers:
            self._refuse_another_layer(site)
        self._refuse_a_larger_source(sites)
        self._explain_missing_names(source)
        problems += Pitfalls(root, torch_layers(sites), [""]).problems

    def checked(self) -> dict[str, Pieces]:
        """By path, a function that reads the values; or one error with every problem."""
        refuse(self.catalogue.problems)
        return self._pieces

    def _find(self, site: ParamInLayer, layout: str) -> Match:
        recipes = self._layouts.get(layout) or functools.partial(stated_recipes, parse(layout))
        match = self.catalogue.find(site, self._names.of(site.path), recipes)
        return match._replace(change=self._changes.get(site.path))

    def _twins(
        self, sites: Sequence[tuple[ParamInLayer, str]]
    ) -> dict[str, list[tuple[ParamInLayer, Match]]]:
        """By the path of a stored parameter, the uses tied to it that the source also holds."""
        stored = {site.path: site.param for site, _ in sites if site.param.tie is None}
        twins: dict[str, list[tuple[ParamInLayer, Match]]] = {}
        for site, layout in sites:
            if (tie := site.param.tie) and self.catalogue.has(match := self._find(site, layout)):
                with contextlib.suppress(ValueError):  # it is tied to something that is not loaded
                    path = find_source(site.path, site.param, tie, stored)
                    if stored[path].stacked == site.param.stacked:
                        twins.setdefault(path, []).append((site, match))
        return twins

    def _claim(
        self, site: ParamInLayer, match: Match, twins: list[tuple[ParamInLayer, Match]]
    ) -> None:
        # A file keeps only one of two tied tensors, and it may be either.
        copies = [(site, match), *twins] if self.catalogue.has(match) or not twins else twins
        for copy in copies:
            self.catalogue.claim(*copy)
        self.matches += copies
        self._pieces[site.path] = functools.partial(_read, self.catalogue, copies)

    def _refuse_dropped_leaf(self, site: ParamInLayer, option: str, layout: str) -> None:
        match = self._find(site, layout)
        free = [name for name, _ in match.needs() if self.catalogue.is_left_over(name)]
        if site.path not in self._root.table and free and self.catalogue.has(match):
            self.catalogue.problems.append(
                f"the source has {free[0]!r}, but the spec no {site.path}; pass {option}=True"
            )

    def _refuse_another_layer(self, site: ParamInLayer) -> None:
        if foreign := _FOREIGN_LEAVES.get(type(site.layer)):
            names = self._names.of(site.path).at((0,) * site.param.stacked)
            for name in (dotted(names.layer, leaf) for leaf in foreign[0]):
                if self.catalogue.is_left_over(name):
                    self.catalogue.problems.append(
                        f"the source has {name!r}, so it is {foreign[1]}"
                    )

    def _explain_missing_names(self, source: Source) -> None:
        # `port` names each tensor in full, and as the live module does.
        missing = (site for site, match in self.matches if not self.catalogue.has(match))
        is_named = any(self._names.of(site.path).own for site in missing)
        if is_named and isinstance(source, HeldPath) and is_saved_by_transformers(source.path):
            self.catalogue.problems.append(
                "transformers gives some models' tensors other names in files than in modules; for "
                "a module's names, write it with save_pretrained(..., save_original_format=False)"
            )

    def _refuse_a_larger_source(self, sites: Sequence[tuple[ParamInLayer, str]]) -> None:
        catalogue, loaded = self.catalogue, {site.path for site, _ in sites}
        layouts = {layout for _, layout in sites if layout in LAYOUTS}
        skipped = {
            name
            for site in self._root.sites()
            if site.path not in loaded
            for layout in layouts
            for name, _ in self._find(site, layout).needs()
        }
        left = dict.fromkeys(
            n for n in catalogue.tensors if catalogue.is_left_over(n) and n not in skipped
        )
        for site, match in self.matches:
            biases = (name.removesuffix("weight") + "bias" for name, _ in match.needs())
            bias = next(filter(left.__contains__, biases), None)
            if site.param.is_adopted and bias and not catalogue.twin_of(bias):
                catalogue.problems.append(
                    f"the source has {bias!r}, but the model no bias beside {site.path}; "
                    "give the layer one, or pass its name in ignore"
                )
        if names := continuing(left, catalogue.used, catalogue.shape_of, catalogue.root):
            catalogue.problems.append(
                f"the source goes on where the spec ends, with {listing(names)}; add those layers "
                f"to the spec, or pass ignore=[{listing(covering_globs(names, catalogue.used))}] "
                "to leave them out"
            )


def tensors_of(source: Source, problems: list[str]) -> list[Tensor]:
    """Files that cannot be read are added to `problems`."""
    return (
        tensors_at(source.path, problems) if isinstance(source, HeldPath) else [*tensors_in(source)]
    )


def refuse(problems: Collection[str]) -> None:
    """Raise one error with every problem, if there is any."""
    repair = "Use rename= to point a layer at its tensors, or skip= to draw it instead"
    refuse_all("the source does not fit the spec", problems, repair)


def layer_path(site: ParamInLayer) -> str:
    """The path of the layer that declares a parameter."""
    return site.path.removesuffix(site.name).removesuffix("/")


def torch_layers(sites: Sequence[tuple[ParamInLayer, str]]) -> dict[str, str]:
    """By path, the layout of each of this library's layers that takes PyTorch's weights."""
    declared = (
        (site, layout)
        for site, layout in sites
        if not (site.param.is_adopted or site.param._service)
    )
    return {layer_path(site): layout for site, layout in declared if layout in ("torch", "gpt2")}


def _read(catalogue: Catalogue, copies: list[tuple[ParamInLayer, Match]]) -> Iterator[Piece]:
    def oriented(site: ParamInLayer, match: Match) -> Iterator[Piece]:
        turn = site.param.tie is not None and site.param.tie.transpose
        pieces = catalogue.pieces(match)
        return ((index, a.swapaxes(-1, -2)) for index, a in pieces) if turn else pieces

    for twin in copies[1:]:
        for (_, a), (_, b) in zip(oriented(*copies[0]), oriented(*twin), strict=True):
            if is_concrete(a) and is_concrete(b) and not np.array_equal(a, b):
                raise ValueError(
                    f"the source has other values for {twin[0].path}, which is tied to it; "
                    "take jx.Tied out of the spec"
                )
        del a, b
    (site, match), stack = copies[0], copies[0][0].param.stack_axes
    if stack == tuple(range(len(stack))):
        yield from oriented(site, match)
        return
    slices = [values for _, values in oriented(site, match)]
    whole = numpy_for(*slices).stack(slices).reshape(*match.stack, *match.shape)
    yield (), numpy_for(whole).moveaxis(whole, range(len(stack)), stack)


def _dropped_leaves(site: ParamInLayer) -> Iterator[tuple[ParamInLayer, str]]:
    """Each leaf that this parameter's layer would have with an option on, and that option."""
    for option in ("use_bias", "use_scale"):
        if not isinstance(site.layer, Layer) or getattr(site.layer, option, True):
            continue
        stack, fuller = site.param.shape[: site.param.stacked], {option: True}
        for extra in walk(site.layer._unchecked(**fuller)).sites():
            param = extra.param._unchecked(shape=(*stack, *extra.param.shape), stacked=len(stack))
            yield extra._replace(path=join(layer_path(site), extra.path), param=param), option


def _flax_among_torch(site: ParamInLayer, names: Prefixes) -> Iterator[Recipe]:
    """In a source that is otherwise PyTorch's, a tensor laid out as Flax's has PyTorch's name."""
    yield from flax_recipes(site, names)
    if name := LEAVES.get(site.path.rpartition("/")[2]):
        yield Recipe({dotted(names.part, name): site.param.slice_shape})
