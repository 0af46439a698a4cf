"""All that is read from one traced call. Each part is worked out when it is first asked for."""

import functools
from collections.abc import Sequence

import jax

from jaxnet_init.core.wiring import Signal, Wiring
from jaxnet_init.graph.inferred import InferredParam
from jaxnet_init.graph.jaxprs import Var
from jaxnet_init.graph.model import Model
from jaxnet_init.graph.signals import signals_of
from jaxnet_init.graph.table import table_of
from jaxnet_init.graph.traced import Signature
from jaxnet_init.graph.uses import Uses


class Reading:
    """A model's graph, the uses of its parameters, their table and its signals."""

    def __init__(self, signature: Signature, arrays: Sequence[jax.Array] = ()) -> None:
        self.model = Model(signature, arrays)
        self.uses = Uses(self.model)

    @functools.cached_property
    def table(self) -> dict[str, InferredParam]:
        return table_of(self.uses)

    @functools.cached_property
    def signals(self) -> dict[Var, Signal]:
        return signals_of(self.uses)

    def wiring(self, outputs: Sequence[Var]) -> Wiring:
        """That of the signals that lead to these outputs."""
        return Wiring([self.signals[var] for var in outputs if var in self.signals])

    @functools.cached_property
    def witnesses(self) -> dict[str, str]:
        """For each kernel where zeros would be on purpose, another kernel to compare it with.

        Such a kernel ends a branch, drives a gate or is the last layer. If the other one is zero
        too, the whole tree only stands in for its shapes.
        """
        wiring = self.wiring(self.model.outputs)
        at_an_end: dict[str, bool] = {}
        for signal in wiring.signals:
            for path in signal.weights:
                at_an_end[path] = at_an_end.get(path, True) and wiring.is_at_an_end(signal)
        kernels = sorted(at_an_end, key=at_an_end.__getitem__)
        others = {path: [each for each in kernels[:2] if each != path] for path in kernels}
        return {path: others[path][0] for path in kernels if at_an_end[path] and others[path]}
