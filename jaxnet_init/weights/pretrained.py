"""A spec whose parameters come from a trained model."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxnet_init.base import checks, tables
from jaxnet_init.base.errors import listing, located, suggest
from jaxnet_init.base.host import host_copy
from jaxnet_init.base.runtime import is_eager
from jaxnet_init.base.values import HeldPath, Statics, leaf, static
from jaxnet_init.core.globs import Paths
from jaxnet_init.core.node import Inits, InputChecks, Node, ParamInLayer
from jaxnet_init.core.outline import walk
from jaxnet_init.core.param import Param
from jaxnet_init.core.paths import join
from jaxnet_init.core.selectors import as_selectors, by_selector, is_glob, last_matches, select
from jaxnet_init.core.spec import Wrapper
from jaxnet_init.initializers.given import Given, Piece
from jaxnet_init.initializers.target import Target
from jaxnet_init.layers.pooling import Flatten
from jaxnet_init.weights import peft
from jaxnet_init.weights.adapt import as_change
from jaxnet_init.weights.adapters import Adapter
from jaxnet_init.weights.loading import LAYOUTS, Loader, Pieces, refuse, tensors_of, torch_layers
from jaxnet_init.weights.matching import Catalogue, Match
from jaxnet_init.weights.names import all_levels
from jaxnet_init.weights.pitfalls import Pitfalls
from jaxnet_init.weights.sources import Source, as_source
from jaxnet_init.weights.steps import parse

_as_globs = checks.one_or_several(checks.text)


def _as_one_layout(value: object, name: str) -> str:
    if not (isinstance(value, str) and "(" in value):
        return checks.one_of([*LAYOUTS, *["peft"] * (name == "layout")])(value, name)
    with located(name, always=True):
        parse(value)
    return value


def _as_layout(value: object, name: str) -> str | tuple[tuple[str | select, str], ...]:
    if not isinstance(value, Mapping | tuple | list):
        return _as_one_layout(value, name)
    # A glob stays text, so that what `port` found is plain data.
    rules = by_selector(_as_one_layout)(value, name)
    return tuple((each.path if is_glob(each) else each, layout) for each, layout in rules)


class pretrained(Given):
    """The values that `Pretrained` found. Outside `init` it only marks them."""

    read: Pieces | None = static(default=None)
    from_file: bool = False

    def _owns_pieces(self) -> bool:
        return self.from_file

    def pieces(self, target: Target) -> Iterator[Piece]:
        if self.read is None:
            raise ValueError("this Param only describes a loaded one; pass the Pretrained to init")
        for index, values in self.read():
            is_whole = self.from_file and not index and values.dtype == target.dtype
            is_view = is_whole and isinstance(values, np.ndarray) and not values.flags.writeable
            # JAX would keep such a view of a file as it is, and the file may change later.
            is_kept = is_view and (values.flags.c_contiguous or not is_eager())
            yield index, host_copy(values, values.shape, values.dtype) if is_kept else values


class Pretrained(Wrapper):
    """Take a spec's parameters and statistics from a source, whatever its rules say.

    `init` and `init_state` check the whole source against the spec and list all that is wrong.
    Then they read one tensor at a time. Nothing else opens it.

    Attributes:
        layer: the spec or the adopted model to load into.
        source: a mapping of arrays or PyTorch tensors, flat or nested; or the name of a model's
            folder, a `.safetensors` file, a `.safetensors.index.json` or an `.npz` file.
        layout: `"flax"`, `"torch"`, `"gpt2"`, steps such as `"transpose(1,0)"`, or
            `{selector: layout}`. `"peft"` loads only the adapters of a `LoRA`.
        rename: `{a layer's path or a glob: its prefix in the source}`. The root's path is `""`. In
            a prefix, a leading `*` is the enclosing layer's, and `{}` the index in a `Repeat`.
        skip: selectors for what is drawn instead.
        ignore: globs of the source's tensors that may be left over. Without it, more layers,
            slices or directions than the spec has are an error.
        adapt: `{selector: how}`, for tensors that change on the way in. `how` is one of `jx.adapt`,
            or a function of the source's array.

    >>> source = {"fc.weight": np.array([[1.0, 2.0]]), "fc.bias": np.zeros(1)}
    >>> spec = jx.Pretrained(jx.Dense(2, 1), source, layout="torch", rename={"": "fc"})
    >>> jx.init(spec, jax.random.key(0))["kernel"].tolist()
    [[1.0], [2.0]]
    """

    source: Source = leaf(check=as_source)
    layout: Any = static(check=_as_layout, kw_only=True)
    rename: Any = static(default=None, check=checks.pairs(checks.text, checks.text), kw_only=True)
    skip: Any = static(default=(), check=as_selectors, kw_only=True)
    ignore: tuple[str, ...] = static(default=(), check=_as_globs, kw_only=True)
    adapt: Any = static(default=None, check=by_selector(as_change), kw_only=True)

    def check(self) -> None:
        root = walk(self.layer)
        self._layouts(root)
        last_matches(self.adapt or (), list(root.sites()), "adapt")
        paths = Paths([*(node.path for node in root.descendants()), *all_levels(root.table)])
        for glob, _ in self.rename or ():
            if not paths.matching(glob):
                raise ValueError(
                    f"{glob!r} in rename is no path in the spec, as its keys must be; "
                    + suggest(glob, paths)
                )

    def unused(self) -> list[str]:
        """List the source's tensors that no parameter or statistic takes."""
        if self.layout == "peft":
            self._adapters(walk(self.layer))  # which refuses any
            return []
        return self._loader(walk(self.layer)).catalogue.unused()

    def choose_inits(self, inner: Node, *, load: bool) -> dict[str, pretrained]:
        if not load:
            return {site.path: pretrained() for site, _ in self._layouts(inner)}
        if self.layout == "peft":
            return {
                at: pretrained(functools.partial(iter, [((), a)]))
                for at, a in self._adapters(walk(self.layer)).items()
            }
        from_file, found = isinstance(self.source, HeldPath), self._loader(inner).checked()
        return {path: pretrained(read, from_file) for path, read in found.items()}

    @property
    def supplies_values(self) -> bool:
        return True

    @property
    def _family(self) -> str:
        """The named layout that the source has, on the whole."""
        layouts = {self.layout} if isinstance(self.layout, str) else dict(self.layout).values()
        return "gpt2" if "gpt2" in layouts else "flax" if set(layouts) == {"flax"} else "torch"

    def _adapters(self, root: Node) -> dict[str, np.ndarray]:
        tensors = tensors_of(self.source, problems := list[str]())
        refuse(problems)
        kept = Catalogue(tensors, problems, "")
        kept.ignore(self.ignore)
        refuse(problems)
        tensors = [tensor for name, tensor in kept.tensors.items() if kept.is_left_over(name)]
        wanted = {site.path: site.param.shape for site, _ in self._layouts(root)}
        adapters = [each for each in adapters_in(root, self.rename) if each.paths[0] in wanted]
        file = self.source.path if isinstance(self.source, HeldPath) else None
        return peft.read(adapters, tensors, file, wanted)

    def _loader(self, root: Node, with_skipped: bool = False) -> Loader:
        sites = self._layouts(root)
        if with_skipped:
            loaded = {site.path for site, _ in sites}
            drawn = (
                s
                for s in root.sites()
                if s.path not in loaded and s.param.is_stored and _is_in(self._family, s.param)
            )
            sites += [(site, self._family) for site in drawn]
        changes = last_matches(self.adapt or (), list(root.sites()), "adapt")
        return Loader(root, self.source, sites, self.rename or (), self.ignore, changes)

    @classmethod
    def review(cls, root: Node, inits: Inits) -> InputChecks:
        """A pitfall may lie between two sources, or show only in the shape of an input."""
        nodes = list(root.descendants())
        if inits != "loaded" and not any(isinstance(node.spec, Flatten) for node in nodes):
            return {}
        sources = [node for node in nodes if isinstance(node.spec, Pretrained)]
        layouts = {
            join(node.path, path): layout
            for node in sources
            for path, layout in torch_layers(node.spec._layouts(node.children[""])).items()
        }
        pitfalls = Pitfalls(root, layouts, {node.path for node in sources})
        refuse(pitfalls.problems if inits == "loaded" else ())
        return pitfalls.input_checks

    @functools.cached_property
    def _statics(self) -> Statics:
        """With its pitfalls, or `jit` would reuse the init of a twin that states its settings."""
        root = walk(self.layer)
        return Statics(self, *Pitfalls(root, torch_layers(self._layouts(root)), [""]).problems)

    def _layouts(self, root: Node) -> list[tuple[ParamInLayer, str]]:
        """What is loaded, each with its layout."""
        sites = list(root.sites())
        skipped = last_matches([(selector, True) for selector in self.skip], sites, "skip")
        # What is computed from other parameters has no tensor, but a tied one may.
        wanted = [s for s in sites if s.path not in skipped and (s.param.is_stored or s.param.tie)]
        # PyTorch's checkpoints have no adapters, and PEFT's have nothing else.
        if self._family != "flax":
            wanted = [s for s in wanted if is_adapter(s.param) == (self.layout == "peft")]
        if self.layout == "peft" and not wanted:
            raise ValueError(
                "layout is 'peft', but the spec has no adapters; wrap it in jx.LoRA first"
            )
        if isinstance(self.layout, str):
            layouts = {site.path: self.layout for site in wanted}
        else:
            layouts = last_matches(by_selector(checks.text)(self.layout, "layout"), sites, "layout")
        if unset := [s.path for s in wanted if s.path not in layouts and s.param.tie is None]:
            raise ValueError(
                f"layout says nothing of {listing(unset)}; start it with a rule for '*'"
            )
        return [(site, layouts[site.path]) for site in wanted if site.path in layouts]

    def __str__(self) -> str:
        table = self._as_table()
        return repr(self) if table is None else table.text(fold=False)

    def _repr_html_(self) -> str | None:
        return None if (table := self._as_table()) is None else tables.page(table.html())

    def _as_table(self) -> tables.Table | None:
        """The names and layouts, if they are given parameter by parameter, as `port` gives them."""
        names = dict(self.rename or ())
        if isinstance(self.layout, str) or not all(path in names for path, _ in self.layout):
            return None
        rows = [(path, names[path], layout) for path, layout in self.layout]
        return tables.Table(("parameter", "tensor", "layout"), rows, 3)

    def _arguments(self, skip: str | None = None) -> list[str]:
        layer, *rest = super()._arguments(skip="source")
        source = self.source
        shown = repr(source) if isinstance(source, HeldPath) else f"<{len(source)} tensors>"
        return [layer, shown, *rest]


def is_adapter(param: Param) -> bool:
    """Whether a `LoRA` added it."""
    return param._service is not None and param._service.name.startswith("lora")


def loaders_in(
    root: Node, layout: str | None, rename: Sequence[tuple[str, str]] | None = None
) -> Iterator[tuple[Node, Loader]]:
    """Each `Pretrained` whose names hold in this layout, outer ones first, then the rest.

    `rename` is for the rest. What a wrapper adds around a source is merged into that one's tensors.
    """
    sources = [node for node in root.descendants() if isinstance(node.spec, Pretrained)]
    sources = [n for n in sources if layout in (None, n.spec._family) and n.spec.layout != "peft"]
    for node in sources:
        yield node, node.spec._loader(walk(node.spec.layer), with_skipped=True)
    covered = {join(node.path, path) for node in sources for path in node.table}
    rest = [
        s
        for s in root.sites()
        if _kernel_path(s) not in covered and (s.param.is_stored or s.param.tie)
    ]
    families = {layout} if layout else {node.spec._family for node in sources}
    if rest and len(families) != 1:
        raise ValueError(
            f"no Pretrained gives a layout for {listing([site.path for site in rest])}; "
            "pass layout='torch', 'flax' or 'gpt2'"
        )
    if rest:
        sites = [(site, min(families)) for site in rest if _is_in(min(families), site.param)]
        yield root, Loader(root, {}, sites, rename or (), (), {})


def adapters_in(root: Node, rename: Sequence[tuple[str, str]] | None = None) -> list[Adapter]:
    """The kernels of every `LoRA`, each with the tensors that it has in PyTorch."""
    families = {n.spec._family for n in root.descendants() if isinstance(n.spec, Pretrained)}
    matches: dict[str, Match] = {}
    for node, loader in loaders_in(root, "gpt2" if "gpt2" in families else "torch", rename):
        matches = {join(node.path, site.path): match for site, match in loader.matches} | matches
    return [
        Adapter(path, root.table[path], matches[path], node.spec)
        for node in root.descendants()
        for site in (node.sites() if node.wrappers else ())
        if site.path.endswith("_lora_a")
        and is_adapter(site.param)
        and site.path not in node.children[""].table
        for path in [join(node.path, _kernel_path(site))]
    ]


def _kernel_path(site: ParamInLayer) -> str:
    service = site.param._service
    return site.path.removesuffix(f"_{service.name}") if service else site.path


def _is_in(family: str, param: Param) -> bool:
    """Whether a checkpoint of this layout holds it."""
    return family == "flax" or not is_adapter(param)
