"""The whole model, as a preset sees it."""

import functools
from collections.abc import Iterator, Sequence

from jaxnet_init.core.node import Node, ParamInLayer
from jaxnet_init.core.param import Param
from jaxnet_init.core.selectors import last_matches, select
from jaxnet_init.core.spec_wiring import wiring_of
from jaxnet_init.core.wiring import Wiring
from jaxnet_init.graph.adopt import Adopted
from jaxnet_init.graph.inferred import InferredParam
from jaxnet_init.graph.uses import Uses


def is_kernel(site: ParamInLayer) -> bool:
    """Whether it is a weight for which its layer has no start of its own."""
    return site.param.role == "weight" and site.param.default_init is None


def is_kernels_bias(site: ParamInLayer) -> bool:
    """Whether it is a bias that follows a kernel, and has no start of its own."""
    return site.param.role == "bias" and bool(site.param.fan_in) and site.param.default_init is None


def own_factor(param: Param) -> float:
    """The constant that an adopted model multiplies a kernel or its product by."""
    return param.factor if isinstance(param, InferredParam) else 1.0


class Network:
    """The spec that a `WithInit` wraps. All paths are within it.

    Attributes:
        table: its Params by path.
        sites: the parameters that are drawn, with their layers.
    """

    def __init__(self, node: Node) -> None:
        self._node, self.table = node, node.table
        self.sites = [s for s in node.sites() if s.param.role != "statistic" and s.param.is_stored]

    @functools.cached_property
    def wiring(self) -> Wiring:
        """How its signals run, if the items of a dict or a list of specs are in series."""
        return wiring_of(self._node)

    @functools.cached_property
    def wiring_apart(self) -> Wiring:
        """The same, if those items are side by side."""
        return wiring_of(self._node, are_apart=lambda _: True)

    @property
    def has_clear_ends(self) -> bool:
        """Whether it shows which layers come first and last."""
        in_series, apart = self.wiring.chain(), self.wiring_apart.chain()
        return not self.wiring.unclear and in_series == apart

    def kernels(self, selectors: Sequence[select], name: str) -> list[str]:
        """The paths of the kernels that the argument of this name selects."""
        sites = list(filter(is_kernel, self.sites))
        return list(last_matches([(each, True) for each in selectors], sites, name))

    def adopted(self) -> Iterator[tuple[str, Uses]]:
        """The path of each adopted model in it, and how that model uses its parameters."""
        for node in self._node.descendants():
            if isinstance(node.spec, Adopted):
                path = node.path.removeprefix(self._node.path).removeprefix("/")
                yield path, node.spec.source.reading.uses
