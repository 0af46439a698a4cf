"""Change how a whole model starts."""

import functools
from collections.abc import Sequence
from typing import Any

from jaxnet_init.base import checks
from jaxnet_init.base.errors import located
from jaxnet_init.base.values import leaf
from jaxnet_init.core.outline import Inits, Node, Site, Table, walk
from jaxnet_init.core.selectors import by_selector, last_matches, shown
from jaxnet_init.core.spec import Wrapper
from jaxnet_init.initializers.protocol import Initializer, as_initializer
from jaxnet_init.presets.depth import Network, branches, chain
from jaxnet_init.presets.protocol import Preset


def _as_choice(value: Any, name: str) -> Any:
    checks.not_uncalled(value, name, Preset)
    return value if isinstance(value, Preset) else as_initializer(value, name)


def as_rules(value: Any, name: str) -> Any:
    """Check a preset, or `{selector: initializer or preset}`."""
    if isinstance(value, Preset | type):
        return _as_choice(value, name)
    if callable(value):
        raise TypeError(
            f"{name} is {checks.brief(value)}; say where it applies, as in {{'*/kernel': ...}}"
        )
    return by_selector(_as_choice)(value, name)


class WithInit(Wrapper):
    """Choose initializers for a spec, by `{selector: initializer or preset}` or by one preset.

    The nearest setting wins: a layer's own argument, then inner rules, then outer ones. Within one
    mapping the last match wins. Paths are those within the wrapped spec, and statistics are left
    alone. A rule that matches no parameter is an error.

    >>> net = jx.Sequential(jx.Dense(4, 4), jx.Dense(4, 2, name="head"))
    >>> rules = {"*/kernel": jx.initializers.he_normal(), "head/*": jx.initializers.zeros}
    >>> [param.init for param in jx.describe(jx.WithInit(net, rules)).values()]
    [he_normal(), zeros, zeros, zeros]
    """

    rules: Any = leaf(check=as_rules)

    def check(self) -> None:
        if not isinstance(self.rules, Preset):
            last_matches(self.rules, _drawn_sites(walk(self.layer)), "rules")

    def _with_inits(self, inner: Node, inits: Inits) -> Table:
        network = Network(functools.partial(chain, inner), functools.partial(branches, inner))
        chosen = choose_inits(self.rules, _drawn_sites(inner), network)
        return inner.table | {at: inner.table[at]._unchecked(init=i) for at, i in chosen.items()}

    def _arguments(self, skip: str | None = None) -> list[str]:
        if isinstance(self.rules, Preset):
            return super()._arguments()
        rules = ", ".join(f"{shown(selector)}: {choice!r}" for selector, choice in self.rules)
        return [repr(self.layer), f"{{{rules}}}"]


def _drawn_sites(node: Node) -> list[Site]:
    return [s for s in node.sites() if s.param.role != "statistic" and s.param.tie is None]


def choose_inits(rules: Any, sites: Sequence[Site], network: Network) -> dict[str, Initializer]:
    """By path, what checked rules choose for the parameters that have no initializer yet."""
    if isinstance(rules, Preset):
        choices = {site.path: rules for site in sites}
    else:
        choices = last_matches(rules, sites, "rules")
    # Equal presets share one reading of the network, since each layer may have a rule.
    chooser = functools.cache(lambda preset: preset._chooser(network))
    chosen = {}
    for site in sites:
        if site.param.init is None and site.path in choices:
            if isinstance(init := choices[site.path], Preset):
                choose = chooser(init)
                with located(site.path or "Param"):
                    init = checks.optional(as_initializer)(choose(site), "the preset's choice")
            chosen[site.path] = init
    return {path: init for path, init in chosen.items() if init is not None}
