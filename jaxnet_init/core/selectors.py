"""Choosing parameters by path, role and layer."""

from collections.abc import Mapping, Sequence

from jaxnet_init.base import checks
from jaxnet_init.base.errors import suggest
from jaxnet_init.base.values import Value, static
from jaxnet_init.core.globs import Paths
from jaxnet_init.core.node import Node, ParamInLayer
from jaxnet_init.core.param import ROLES, Param

type _Condition[T] = T | tuple[T, ...] | None
# A mapping is invariant in its keys, so each kind of key is listed.
type BySelector[T] = Mapping[str, T] | Mapping[select, T] | Mapping[str | select, T]


def _one_or_more(check: checks.Check) -> checks.Check:
    """A single value stays one, so that the selector prints as it was typed."""
    several = checks.one_or_several(check)
    return lambda value, name: (several if isinstance(value, tuple | list) else check)(value, name)


def _as_layer_class(value: object, name: str) -> type:
    if not (isinstance(value, type) and issubclass(value, Value) and hasattr(value, "parts")):
        raise TypeError(f"{name} is {checks.brief(value)}; pass a layer's class, such as jx.Dense")
    return value


class select(Value):
    """The parameters that meet every condition given. A tuple means any of its items.

    Attributes:
        path: a glob over the whole path, in which `*` crosses `/`. A glob alone is a selector too.
            A name that looks like a glob, such as `h[0]`, selects itself.
        role: `"weight"`, `"bias"`, `"scale"`, `"embedding"` or `"statistic"`.
        layer: the class of the layer that declares the parameter, or a base class of it.

    >>> rules = {jx.select(role="bias", layer=jx.Dense): jx.initializers.ones}
    >>> net = jx.WithInit(jx.Sequential(jx.Dense(2, 2), jx.LayerNorm(2)), rules)
    >>> [param.init for param in jx.describe(net).values()]
    [lecun_normal(), ones, ones, zeros]
    """

    path: _Condition[str] = static(default=None, check=_one_or_more(checks.text))
    role: _Condition[str] = static(default=None, check=_one_or_more(checks.one_of(ROLES)))
    layer: _Condition[type] = static(default=None, check=_one_or_more(_as_layer_class))

    def _named(self, paths: Paths) -> list[str]:
        """The paths that `path` covers, whatever their role and layer."""
        if self.path is None:
            return list(paths)
        return [path for glob in _items(self.path) for path in paths.matching(glob)]

    def _admits(self, site: ParamInLayer) -> bool:
        """Whether a parameter has the role and the layer."""
        return (self.role is None or site.param.role in _items(self.role)) and (
            self.layer is None or isinstance(site.layer, self.layer)
        )


def _items(value: str | tuple[str, ...]) -> tuple[str, ...]:
    return value if isinstance(value, tuple) else (value,)


# A selector, or several of which any may match.
type Where = str | select | Sequence[str | select]


def as_selector(value: object, name: str) -> select:
    """Check a glob or a `select`."""
    if not isinstance(value, str | select):
        raise TypeError(
            f"{name} is {checks.brief(value)}; pass a glob such as '*/kernel', or jx.select(...)"
        )
    return select(value) if isinstance(value, str) else value


as_selectors = checks.one_or_several(as_selector)


def by_selector(check: checks.Check) -> checks.Check:
    """Check `{selector: choice}`, and return it as pairs, whose order `jit` keeps."""
    return checks.pairs(as_selector, check)


def last_matches[Choice](
    rules: Sequence[tuple[select, Choice]], sites: Sequence[ParamInLayer], name: str
) -> dict[str, Choice]:
    """By path, the choice of the last rule that matches. One that matches nothing is an error."""
    by_path, chosen = {site.path: site for site in sites}, {}
    paths = Paths(by_path)
    for selector, choice in rules:
        if not (found := [at for at in selector._named(paths) if selector._admits(by_path[at])]):
            raise ValueError(
                f"{shown(selector)} in {name} matches no parameter; {_repair(selector, paths)}"
            )
        chosen.update(dict.fromkeys(found, choice))
    return chosen


class SelectableTable(dict[str, Param]):
    """The table that a wrapper edits."""

    def __init__(self, node: Node) -> None:
        super().__init__(node.table)
        self.node = node

    def sites(self) -> list[ParamInLayer]:
        """Its rows, with their layers."""
        return list(self.node.sites())

    def select(self, where: Where | None) -> set[str]:
        """The paths that a selector, or any of a tuple of them, matches; all, if it is None."""
        if where is None:
            return set(self)
        rules = [(selector, True) for selector in as_selectors(where, "where")]
        return set(last_matches(rules, self.sites(), "where"))


def is_glob(selector: select) -> bool:
    """Whether its one glob says all."""
    return isinstance(selector.path, str) and selector == select(selector.path)


def shown(selector: select) -> str:
    """A selector as it is typed."""
    return repr(selector.path if is_glob(selector) else selector)


def _repair(selector: select, paths: Paths) -> str:
    glob = selector.path if isinstance(selector.path, str) else ""
    if paths.matching(glob):
        return "its path does, so check its role and layer"
    wider = [f"{glob}/*", f"*/{glob}", f"*/{glob}/*"] if glob else []
    fitting = [each for each in wider if paths.matching(each)]
    return f"did you mean {fitting[0]!r}?" if fitting else suggest(glob, paths)
