"""Change how a whole model starts."""

import functools
from typing import Any

from jaxnet_init.base import checks
from jaxnet_init.base.errors import located
from jaxnet_init.base.values import leaf
from jaxnet_init.core.node import Node, ParamInLayer
from jaxnet_init.core.outline import walk
from jaxnet_init.core.selectors import BySelector, by_selector, last_matches, shown
from jaxnet_init.core.spec import Wrapper
from jaxnet_init.initializers.given import Given
from jaxnet_init.initializers.protocol import Initializer, InitializerLike, as_initializer
from jaxnet_init.presets.network import Network
from jaxnet_init.presets.protocol import Chooser, Preset

type Rules = Preset | BySelector[InitializerLike | Preset]


def _as_choice(value: object, name: str) -> Preset | Initializer:
    checks.not_uncalled(value, name, Preset)
    return value if isinstance(value, Preset) else as_initializer(value, name)


def as_rules(value: object, name: str) -> object:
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

    Attributes:
        layer: the spec whose parameters the rules apply to.
        rules: one preset, or a mapping from selectors to initializers and presets.

    >>> net = jx.Sequential(jx.Dense(4, 4), jx.Dense(4, 2, name="head"))
    >>> rules = {"*/kernel": jx.initializers.he_normal(), "head/*": jx.initializers.zeros}
    >>> [param.init for param in jx.describe(jx.WithInit(net, rules)).values()]
    [he_normal(), zeros, zeros, zeros]
    """

    rules: Any = leaf(check=as_rules)

    def check(self) -> None:
        if not isinstance(self.rules, Preset):
            last_matches(self.rules, Network(walk(self.layer)).sites, "rules")

    def choose_inits(self, inner: Node, *, load: bool) -> dict[str, Initializer]:
        network = Network(inner)
        sites = network.sites
        if isinstance(self.rules, Preset):
            choices = {site.path: self.rules for site in sites}
        else:
            choices = last_matches(self.rules, sites, "rules")
        # Each layer may have a rule, so equal presets share one reading of the network.
        chooser = functools.cache(lambda preset: preset.chooser_for(network))
        chosen: dict[str, Initializer] = {}
        for site in sites:
            init: Initializer | Preset | None = (
                choices.get(site.path) if site.param.init is None else None
            )
            if isinstance(init, Preset):
                choose = functools.partial(_checked_choice, chooser(init), site)
                with located(site.path or "Param"):
                    init = site.param._from_preset(choose)
            if init is not None:
                chosen[site.path] = init
        return chosen

    @property
    def supplies_values(self) -> bool:
        pairs = () if isinstance(self.rules, Preset) else self.rules
        return any(isinstance(choice, Given) for _, choice in pairs)

    def _arguments(self, skip: str | None = None) -> list[str]:
        if isinstance(self.rules, Preset):
            return super()._arguments()
        rules = ", ".join(f"{shown(selector)}: {choice!r}" for selector, choice in self.rules)
        return [repr(self.layer), f"{{{rules}}}"]


def _checked_choice(choose: Chooser, site: ParamInLayer) -> Initializer | None:
    return checks.optional(as_initializer)(choose(site), "the preset's choice")
