"""A spec whose parameters come from a trained model."""

from collections.abc import Iterator, Mapping
from typing import Any

from jaxnet_init.base import checks
from jaxnet_init.base.errors import listing, suggest
from jaxnet_init.base.values import HeldPath, leaf, static
from jaxnet_init.core.outline import Inits, Node, Site, Table, walk
from jaxnet_init.core.selectors import as_selectors, by_selector, last_matches, path_matches
from jaxnet_init.core.spec import Wrapper
from jaxnet_init.initializers.given import Given, Piece
from jaxnet_init.initializers.target import Target
from jaxnet_init.weights.loading import LAYOUTS, Loader, Pieces
from jaxnet_init.weights.names import Renames
from jaxnet_init.weights.sources import as_source

_layout_name = checks.one_of(LAYOUTS)


def _as_layout(value: Any, name: str) -> Any:
    if isinstance(value, Mapping | tuple | list):
        return by_selector(_layout_name)(value, name)
    return _layout_name(value, name)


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
        source: a mapping of arrays or PyTorch tensors, flat or nested; or the name of a
            `.safetensors` file, a `.safetensors.index.json` or an `.npz` file.
        layout: `"flax"`, `"torch"`, `"gpt2"`, or `{selector: layout}`.
        rename: `{a layer's path or a glob: its prefix in the source}`. The root's path is `""`. In
            a prefix, a leading `*` is the enclosing layer's, and `{}` the index in a `Repeat`.
        skip: selectors for what is drawn instead.

    >>> source = {"fc.weight": np.array([[1.0, 2.0]]), "fc.bias": np.zeros(1)}
    >>> spec = jx.Pretrained(jx.Dense(2, 1), source, layout="torch", rename={"": "fc"})
    >>> jx.init(spec, jax.random.key(0))["kernel"].tolist()
    [[1.0], [2.0]]
    """

    source: Any = leaf(check=as_source)
    layout: Any = static(check=_as_layout, kw_only=True)
    rename: Any = static(default=None, check=checks.pairs(checks.text, checks.text), kw_only=True)
    skip: Any = static(default=(), check=as_selectors, kw_only=True)

    def check(self) -> None:
        root = walk(self.layer)
        self._layouts(root)
        paths = dict.fromkeys(node.path for node in root.descendants())
        for glob, _ in self.rename or ():
            if glob not in paths and not any(path_matches(glob, path) for path in paths):
                raise ValueError(
                    f"{glob!r} in rename is no path in the spec, as its keys must be; "
                    + suggest(glob, paths)
                )

    def unused(self) -> list[str]:
        """List the source's tensors that no parameter or statistic takes."""
        return self._loader(walk(self.layer)).catalogue.unused()

    def _with_inits(self, inner: Node, inits: Inits) -> Table:
        if inits == "loaded":
            from_file, found = isinstance(self.source, HeldPath), self._loader(inner).checked()
            chosen = {path: pretrained(read, from_file) for path, read in found.items()}
        else:
            chosen = {site.path: pretrained() for site, _ in self._layouts(inner)}
        table = inner.table
        return table | {path: table[path]._unchecked(init=init) for path, init in chosen.items()}

    def _loader(self, root: Node) -> Loader:
        return Loader(root, self.source, self._layouts(root), Renames(self.rename or ()))

    def _layouts(self, root: Node) -> list[tuple[Site, str]]:
        """What is loaded, each with its layout."""
        sites = list(root.sites())
        skipped = last_matches([(selector, True) for selector in self.skip], sites, "skip")
        wanted = [site for site in sites if site.path not in skipped]
        if isinstance(self.layout, str):
            return [(site, self.layout) for site in wanted]
        layouts = last_matches(self.layout, sites, "layout")
        if unset := [s.path for s in wanted if s.path not in layouts and s.param.tie is None]:
            raise ValueError(
                f"layout says nothing of {listing(unset)}; start it with a rule for '*'"
            )
        return [(site, layouts[site.path]) for site in wanted if site.path in layouts]

    def _arguments(self, skip: str | None = None) -> list[str]:
        layer, *rest = super()._arguments(skip="source")
        is_file = isinstance(self.source, HeldPath)
        return [layer, repr(self.source) if is_file else f"<{len(self.source)} tensors>", *rest]
