"""What a preset is."""

from collections.abc import Callable

from jaxnet_init.base.values import Value
from jaxnet_init.core.node import ParamInLayer
from jaxnet_init.core.wiring import Wiring
from jaxnet_init.initializers.protocol import Initializer
from jaxnet_init.presets.network import Network

type Chooser = Callable[[ParamInLayer], Initializer | None]


class Preset(Value):
    """Subclass this for a scheme of your own, and write `choose`.

    >>> class small_biases(jx.presets.Preset):
    ...     def choose(self, site):
    ...         return jx.initializers.constant(0.5) if site.param.role == "bias" else None
    >>> jx.init(jx.WithInit(jx.Dense(1, 1), small_biases()), jax.random.key(0))["bias"].tolist()
    [0.5]
    """

    def choose(self, site: ParamInLayer) -> Initializer | None:
        """The initializer for one parameter, or None to leave it to outer rules and defaults.

        Args:
            site: has the parameter's `path`, its `param`, the `layer` that declares it, and its
                `name` in that layer.
        """
        raise NotImplementedError(f"{type(self).__name__} must define choose(self, site)")

    def chooser(self, wiring: Callable[[], Wiring]) -> Chooser:
        """`choose`, for a preset that has to see the whole network first.

        Args:
            wiring: returns an object with the network's residual `branches()`, and the `chain()`
                of its weight layers in series.
        """
        return self.choose

    def chooser_for(self, network: Network) -> Chooser:
        """`choose`, for a preset that has to see the other parameters too.

        Args:
            network: has the `table` of all Params, their `sites`, and the network's `wiring`.
        """
        return self.chooser(lambda: network.wiring)

    def __repr__(self) -> str:
        is_built_in = type(self).__module__.startswith(f"{__package__}.")
        return "presets." * is_built_in + super().__repr__()
