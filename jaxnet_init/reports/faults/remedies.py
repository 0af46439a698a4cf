"""What to change, for each cause of a fault."""

import collections
import math
import statistics
from typing import NamedTuple

from jaxnet_init.layers.convolution import Conv, ConvTranspose
from jaxnet_init.layers.dense import Dense
from jaxnet_init.layers.dropout import AlphaDropout, Dropout, GaussianDropout, GaussianNoise
from jaxnet_init.layers.normalization import Norm
from jaxnet_init.reports.faults.evidence import Evidence
from jaxnet_init.reports.rows import LayerRow

# For an activation: the preset, the gain of its kernels, and whether it draws biases.
_PRESETS = {
    "relu": ("he()", 2**0.5, False),
    "leaky_relu": ("he()", 2**0.5, False),
    "selu": ("self_normalizing()", 1.0, False),
    "tanh": ("critical('tanh')", 1.0, True),
    "hard_tanh": ("critical('hard_tanh')", 1.0, True),
    None: ("critical('identity')", 1.0, False),
}
ASK_DIAGNOSE = "jx.diagnose names the operation, if a run of one at a time has the fault too."


class Wording(NamedTuple):
    """How to carry a remedy out."""

    lsuv: str
    preset: str
    residual: str
    sees_all: bool  # whether every operation has a row

    def use(self, preset: str) -> str:
        return f"Use {self.preset.format(preset)} in place of other initializers."


FOR_SPECS = Wording(
    "jx.lsuv(net, params, x)",
    "jx.WithInit(net, jx.presets.{})",
    "wrap the blocks in jx.Residual",
    True,
)
FOR_FUNCTIONS = Wording(
    "jx.lsuv(fn, params, x)",
    "jx.reinit(fn, params, key, x, rules=jx.presets.{})",
    "add residual connections",
    False,
)


def for_input() -> str:
    return "Standardise the input, to mean 0 and variance 1."


def for_layer(row: LayerRow, lsuv: str | None = None) -> str:
    """Pass `lsuv` if rescaling could help."""
    if issubclass(row.kind, AlphaDropout | Dropout | GaussianDropout | GaussianNoise):
        return f"Lower the noise of {row.label}."
    if not row.params:
        return f"Replace or remove {row.label}."
    if not row.is_trained:
        return f"Check the frozen values of {row.label}, or give it its default initializers."
    is_scalable = lsuv is not None and issubclass(row.kind, Dense | Conv | ConvTranspose)
    return f"Give {row.label} its default initializers{f', or use {lsuv}' * is_scalable}."


def for_param(label: str) -> str:
    return f"Give {label or 'it'} its default initializer."


def for_usual_layer(row: LayerRow, before: LayerRow | None) -> str:
    """For a layer that a new draw would not mend."""
    start = before.label if before else "the input"
    return (
        f"The parameters of {row.label} have the usual sizes, "
        f"so change what is computed between {start} and its output."
    )


def for_network(evidence: Evidence, end: int, kind: str, is_backward: bool, say: Wording) -> str:
    """For a drift that has reached row `end`, from the input or else from the output."""
    crossed = evidence.rows.layers[end:] if is_backward else evidence.rows.layers[: end + 1]
    counts = collections.Counter(row.activation for row in crossed if row.activation)
    activation = max(counts, key=counts.__getitem__, default=None)
    has_branches = any(row.branch for row in crossed)
    has_norms = any(issubclass(row.kind, Norm) for row in crossed)
    own = [(evidence.facts(at).role, evidence.gains[at]) for row in crossed for at in row.params]
    gains = [gain for role, gain in own if role == "weight" and not math.isnan(gain)]
    if has_branches and kind == "exploding" and all(gains):  # Fixup leaves kernels of zeros
        return say.use("fixup()")
    if has_branches:
        reshape = "look for a factor on the residual stream" if has_norms else "add norms"
    else:
        reshape = say.residual
    if activation in ("sigmoid", "hard_sigmoid", "softplus"):
        return f"Replace {activation} by tanh. {say.use(_PRESETS['tanh'][0])}"
    if not (is_backward and has_norms):
        if activation not in _PRESETS or not (activation or say.sees_all):
            return f"Use {say.lsuv}, or {reshape}."
        preset, gain, draws_biases = _PRESETS[activation]
        has_biases = any(gain for role, gain in own if role == "bias")
        if (
            not gains
            or statistics.mean(abs(each / gain - 1) for each in gains) > 0.1
            or has_biases != draws_biases
        ):
            return say.use(preset)
    return f"{reshape[0].upper()}{reshape[1:]}."
