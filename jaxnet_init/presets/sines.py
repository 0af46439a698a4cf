"""The start of a network of sines."""

import math
from collections.abc import Iterator

import jax
import numpy as np

from jaxnet_init.base import checks
from jaxnet_init.base.checks import Scalar
from jaxnet_init.base.errors import listing
from jaxnet_init.base.values import leaf, static
from jaxnet_init.core.node import Node, ParamInLayer
from jaxnet_init.core.paths import join
from jaxnet_init.core.selectors import Where, as_selectors
from jaxnet_init.core.wiring import Signal, Wiring
from jaxnet_init.graph.constants import factor_at
from jaxnet_init.graph.jaxprs import Op, every_op
from jaxnet_init.graph.model import Origin
from jaxnet_init.graph.moves import MOVES
from jaxnet_init.graph.softmaxes import factors_back
from jaxnet_init.graph.uses import Uses
from jaxnet_init.graph.views import Stop, View, others
from jaxnet_init.initializers import uniform
from jaxnet_init.initializers.protocol import Initializer
from jaxnet_init.initializers.variance import fan
from jaxnet_init.layers.activation import Activate, Activation, activate
from jaxnet_init.presets.network import Network, is_kernel, is_kernels_bias, own_factor
from jaxnet_init.presets.protocol import Chooser, Preset


class siren(Preset):
    """Start layers that compute sin(ω (W x + b)) so that each gives the same distribution.

    From Sitzmann et al. (2020), "Implicit Neural Representations with Periodic Activation
    Functions". The first kernel is uniform on ±1 / fan_in, and later ones on ±√(6 / fan_in) / ω.
    As in the authors' code, biases are uniform on ±1 / √fan_in, and a last layer without a sine is
    drawn like the one before it. The factor ω belongs to the model, and this preset adds none.

    Attributes:
        omega: the factor inside the sines after the first. None reads it for each layer, from an
            adopted model's function or from the `Activation` that follows the layer.
        first: a selector for the kernels that take the coordinates, or several, or `()` if there
            are none. None finds them from how the model is wired.

    >>> sine = jx.Activation(lambda x: jnp.sin(30 * x))
    >>> net = jx.Sequential(jx.Dense(2, 128), sine, jx.Dense(128, 128), sine, jx.Dense(128, 3))
    >>> table = jx.describe(jx.WithInit(net, jx.presets.siren()))
    >>> [round(table[path].init.scale, 5) for path in jx.weight_keys(net)]
    [0.5, 0.00722, 0.00722]
    """

    omega: Scalar | None = leaf(default=None, check=checks.positive)
    first: Where | None = static(default=None, check=as_selectors, kw_only=True)

    def chooser_for(self, network: Network) -> Chooser:
        firsts = self._firsts(network)
        omegas = _omegas(network) if self.omega is None else {}

        def choose(site: ParamInLayer) -> Initializer:
            param = site.param
            if is_kernels_bias(site):
                return _within(fan(param, "fan_in") ** -0.5)
            if not is_kernel(site):
                return param.default
            # These bounds are for the kernel itself, so a factor that would be divided out is kept.
            factor, fan_in = own_factor(param), fan(param, "fan_in")
            if site.path in firsts:
                return _within(factor / fan_in)
            if (omega := omegas.get(site.path, self.omega)) is None:
                raise ValueError(
                    "siren finds no sine of a constant times this layer's output; "
                    "state the constant, as in siren(omega=30)"
                )
            return _within(factor * math.sqrt(6 / fan_in) / omega)

        return choose

    def _firsts(self, network: Network) -> list[str]:
        if self.first is not None:
            return network.kernels(as_selectors(self.first, "first"), "first")
        starts = [s for s in network.wiring.signals if s.weights and not _follows_weights(s)]
        paths = [path for signal in starts for path in signal.weights]
        if not network.has_clear_ends or any(signal.loops for signal in starts):
            raise ValueError(
                f"siren cannot tell whether only {listing(paths)} takes the coordinates; "
                "say what does, as in siren(first='input/*'), with () if nothing here does"
            )
        return paths


def _follows_weights(signal: Signal) -> bool:
    return any(each.has_weights for each in signal.inputs)


def _within(bound: Scalar) -> Initializer:
    return uniform(bound, minval=-bound)


def _omegas(network: Network) -> dict[str, float]:
    """By a kernel's path, the constant factor on its product inside the sine that follows."""
    found = dict(_in_activations(network.wiring))
    for prefix, uses in network.adopted():
        found |= {join(prefix, path): omega for path, omega in _in_function(uses)}
    in_order = [found[p] for s in network.wiring.signals for p in s.weights if p in found]
    return dict.fromkeys(network.wiring.chain().last, in_order[-1]) | found if in_order else found


def _in_activations(wiring: Wiring) -> Iterator[tuple[str, float]]:
    for signal in wiring.signals:
        match signal.source:
            case (str(), Node(spec=Activation(function=function))) if omega := _omega_of(function):
                before = signal.inputs[0]
                while _only_hands_on(before):
                    before = before.inputs[0]
                yield from ((path, omega) for path in before.weights)


def _only_hands_on(signal: Signal) -> bool:
    """Whether it only marks where a container starts or ends."""
    match signal.source:
        case None | (str(), Node(is_leaf=False)):
            return len(signal.inputs) == 1 and not signal.weights
    return False


def _omega_of(function: Activate) -> float | None:
    """ω, if the function is sin(ω x)."""
    x = np.float32([1e-4, -0.03, 0.2, 0.6, 1.1, -2.7])
    with jax.core.eval_context():
        y = np.asarray(activate(function, jax.device_put(x)))
    if y.shape != x.shape or not 0 < abs(y[0]) < 1:
        return None
    omega = float(f"{math.asin(y[0]) / x[0]:.6g}")
    return abs(omega) if np.allclose(y, np.sin(omega * x), atol=1e-2) else None


def _in_function(uses: Uses) -> Iterator[tuple[str, float]]:
    for sine in (op for op in every_op(uses.model.graph) if op.name == "sin"):
        terms = factors_back(sine.inputs[0], lambda op: op.name == "add" or _only_scales(op))
        for var, outside in terms.items():
            for use in uses.by_op.get(var.source, ()) if var.source else ():
                if use.role == "weight" and use.view.factor:
                    # Python reads `30 * x @ w` as a factor on the input.
                    before = factors_back(others(use.stop)[0], _only_scales)
                    inside = [f for v, f in before.items() if uses.model.origin(v) == Origin.DATA]
                    yield use.path, outside * use.view.factor * math.prod(inside[-1:])


def _only_scales(op: Op) -> bool:
    """Whether it moves values, or multiplies them by a known number."""
    return op.name in MOVES or any(factor_at(Stop(op, at, View(()))) for at in (0, 1))
