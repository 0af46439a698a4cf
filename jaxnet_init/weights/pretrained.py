"""A spec whose parameters come from a trained model."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

from jaxnet_init.base import checks, tables
from jaxnet_init.base.errors import listing, located, suggest
from jaxnet_init.base.values import HeldPath, Statics, leaf, static
from jaxnet_init.core.globs import Paths
from jaxnet_init.core.node import Inits, InputChecks, Node, ParamInLayer
from jaxnet_init.core.outline import walk
from jaxnet_init.core.paths import join
from jaxnet_init.core.selectors import as_selectors, by_selector, is_glob, last_matches, select
from jaxnet_init.core.spec import Wrapper
from jaxnet_init.initializers.given import Given, Piece
from jaxnet_init.initializers.target import Target
from jaxnet_init.layers.pooling import Flatten
from jaxnet_init.weights.adapt import as_change
from jaxnet_init.weights.loading import LAYOUTS, Loader, Pieces, refuse, torch_layers
from jaxnet_init.weights.names import all_levels
from jaxnet_init.weights.pitfalls import Pitfalls
from jaxnet_init.weights.sources import Source, as_source
from jaxnet_init.weights.steps import parse

_as_globs = checks.one_or_several(checks.text)


def _as_one_layout(value: object, name: str) -> str:
    if not (isinstance(value, str) and "(" in value):
        return checks.one_of(LAYOUTS)(value, name)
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
        return self.read()


class Pretrained(Wrapper):
    """Take a spec's parameters and statistics from a source, whatever its rules say.

    `init` and `init_state` check the whole source against the spec and list all that is wrong.
    Then they read one tensor at a time. Nothing else opens it.

    Attributes:
        source: a mapping of arrays or PyTorch tensors, flat or nested; or the name of a model's
            folder, a `.safetensors` file, a `.safetensors.index.json` or an `.npz` file.
        layout: `"flax"`, `"torch"`, `"gpt2"`, steps such as `"transpose(1,0)"`, or
            `{selector: layout}`.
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
        return self._loader(walk(self.layer)).catalogue.unused()

    def choose_inits(self, inner: Node, *, load: bool) -> dict[str, pretrained]:
        if not load:
            return {site.path: pretrained() for site, _ in self._layouts(inner)}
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

    def _loader(self, root: Node, with_skipped: bool = False) -> Loader:
        sites = self._layouts(root)
        if with_skipped:
            loaded = {site.path for site, _ in sites}
            drawn = (s for s in root.sites() if s.path not in loaded and s.param.is_stored)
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
