"""Schemes from the literature. All leave norms, PReLU and recurrent kernels at their defaults."""

import math
from collections.abc import Callable

from jaxnet_init.base import checks
from jaxnet_init.base.checks import Scalar
from jaxnet_init.base.errors import listing
from jaxnet_init.base.values import leaf, static
from jaxnet_init.core.node import ParamInLayer
from jaxnet_init.core.wiring import Branch, Wiring
from jaxnet_init.initializers import delta_orthogonal, normal, orthogonal, variance_scaling, zeros
from jaxnet_init.initializers.protocol import Initializer
from jaxnet_init.initializers.variance import MODES, fan
from jaxnet_init.layers.activation import Activate, as_activation
from jaxnet_init.layers.embedding import PositionEmbedding
from jaxnet_init.presets.moments import edge_of_chaos
from jaxnet_init.presets.network import is_kernel, is_kernels_bias
from jaxnet_init.presets.protocol import Chooser, Preset


def _branches(wiring: Wiring) -> list[Branch]:
    if wiring.unclear:
        raise ValueError(
            f"this preset scales residual branches, but cannot tell whether there are any in "
            f"{listing(wiring.unclear)}; give its class a wire method, or build it of jx.Residual"
        )
    return wiring.branches()


class self_normalizing(Preset):
    """Normal kernels of variance 1 / fan_in, and zero biases, which give SELU its fixed point.

    From Klambauer et al. (2017), "Self-Normalizing Neural Networks". Embeddings are N(1), the
    input that the fixed point expects.
    """

    def choose(self, site: ParamInLayer) -> Initializer:
        if site.param.role == "embedding":
            return normal(1.0)
        return variance_scaling(1, "fan_in", "normal") if is_kernel(site) else site.param.default


class he(Preset):
    """Normal kernels of variance 2 / fan, not truncated, and zero biases, for ReLU.

    From He et al. (2015), "Delving Deep into Rectifiers".

    Attributes:
        mode: the fan to divide by: `"fan_in"`, `"fan_out"`, `"fan_avg"` or `"fan_geo_avg"`.
    """

    mode: str = static(default="fan_in", check=checks.one_of(MODES))

    def choose(self, site: ParamInLayer) -> Initializer:
        return variance_scaling(2, self.mode, "normal") if is_kernel(site) else site.param.default


class gpt2(Preset):
    """N(stddev) kernels and embeddings, but N(stddev / √N) at the end of N residual branches.

    From Radford et al. (2019), "Language Models are Unsupervised Multitask Learners". A block has
    two branches, and each slice of a `Repeat` counts. Positions get half of `stddev`, as in the
    released code; the `transformers` library gives them all of it.

    Attributes:
        stddev: the standard deviation of the embeddings and of the kernels that end no branch.
    """

    stddev: Scalar = leaf(default=0.02, check=checks.non_negative)

    def chooser(self, wiring: Callable[[], Wiring]) -> Chooser:
        found = _branches(wiring())
        count = sum(branch.copies for branch in found)
        lasts = {path for branch in found for path in branch.chain.last}

        def choose(site: ParamInLayer) -> Initializer:
            if not (is_kernel(site) or site.param.role == "embedding"):
                return site.param.default
            if isinstance(site.layer, PositionEmbedding):
                return normal(self.stddev / 2)
            return normal(self.stddev / math.sqrt(count if site.path in lasts else 1))

        return choose


class fixup(Preset):
    """Start a residual network without normalisation as the identity.

    From Zhang et al. (2019), "Fixup Initialization". The last layer of each of the L branches is
    zero, and so is a final layer after them. The others are `he`, times L^(-1 / (2m - 2)) inside a
    branch of m layers. The paper's extra scalar biases and multipliers are layers, not added here.
    """

    def chooser(self, wiring: Callable[[], Wiring]) -> Chooser:
        if not (found := _branches(wiring())):
            raise ValueError(
                "fixup finds no branch with weights; build blocks as x + f(x), with jx.Residual"
            )
        if endless := [branch.members for branch in found if not branch.chain.last]:
            inside = listing(endless[0]) or "other branches"
            raise ValueError(
                f"fixup finds no last layer to zero in the branch of {inside}; "
                "end it with Dense or Conv"
            )
        count = sum(branch.copies for branch in found)
        zeroed = {path for branch in found for path in branch.chain.last}
        depths = {path: branch.chain.depth for branch in found for path in branch.members}
        zeroed.update(wiring().chain().last)

        def choose(site: ParamInLayer) -> Initializer:
            if not is_kernel(site):
                return site.param.default
            if site.path in zeroed:
                return zeros
            depth = depths.get(site.path, 1)
            shrink = count ** (-1 / (depth - 1)) if depth > 1 else 1
            return variance_scaling(2 * shrink, "fan_in", "normal")

        return choose


class critical(Preset):
    """Orthogonal kernels and normal biases at the edge of chaos, for very deep plain networks.

    From Xiao et al. (2018), "Dynamical Isometry and a Mean Field Theory of CNNs". As in their
    code, the variance before each activation settles at q = 1 / depth. The kernels' gain is
    1 / √E[f′²] and the biases' variance is q - gain² E[f²], both under N(0, q). A convolution is
    delta-orthogonal unless it narrows.

    Attributes:
        activation: the network's activation f, as a name or an elementwise function.
        depth: the number of layers. It defaults to the count of weight layers in series.

    >>> spec = jx.WithInit(jx.Dense(8, 8), jx.presets.critical("tanh", depth=1000))
    >>> round(jx.describe(spec)["kernel"].init.scale, 4)
    1.001
    """

    activation: Activate = static(check=as_activation)
    depth: int | None = static(default=None, check=checks.size)

    def chooser(self, wiring: Callable[[], Wiring]) -> Chooser:
        gain, bias = edge_of_chaos(self.activation, 1 / (self.depth or wiring().chain().depth or 1))

        def choose(site: ParamInLayer) -> Initializer:
            param = site.param
            if is_kernels_bias(site) and bias:
                return normal(bias)
            if not is_kernel(site):
                return param.default
            window, inputs, _, outputs = param.kernel()
            rows, fan_in = math.prod(window) * inputs, fan(param, "fan_in")
            # Orthogonal entries have variance 1 / the longer side, where 1 / fan_in is wanted.
            if window and inputs <= outputs and fan_in == rows:
                return delta_orthogonal(gain * math.sqrt(outputs / inputs))
            return orthogonal(gain * math.sqrt(max(rows, outputs) / fan_in))

        return choose
