"""What to change, for each cause of a fault."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

from jaxnet_init.layers.convolution import Conv, ConvTranspose
from jaxnet_init.layers.dense import Dense
from jaxnet_init.layers.dropout import AlphaDropout, Dropout, GaussianDropout, GaussianNoise
from jaxnet_init.layers.normalization import Norm
from jaxnet_init.reports.rows import LayerRow

_PRESETS = {
    "relu": "he()",
    "leaky_relu": "he()",
    "selu": "self_normalizing()",
    "tanh": "critical('tanh')",
    "hard_tanh": "critical('hard_tanh')",
    None: "critical('identity')",
}


class Wording(NamedTuple):
    """How to carry a remedy out."""

    lsuv: str
    preset: str
    residual: str
    sees_all: bool  # whether every operation has a row

    def hedged(self, remedy: str) -> str:
        """For a remedy that blames one layer."""
        unseen = " If that layer is sound, the cause is an operation next to it that has no row."
        return remedy if self.sees_all else remedy + unseen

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


def for_non_finite(row: LayerRow) -> str:
    if issubclass(row.kind, Norm):
        return f"Give {row.label} a positive epsilon, and check that its variance is not negative."
    if row.has_weights:
        return f"{for_layer(row)} Check any ids against the size of their table."
    return f"Replace or remove {row.label}, or keep its input where it has a finite slope."


def for_network(
    rows: Sequence[LayerRow], end: int, kind: str, is_backward: bool, say: Wording
) -> str:
    """For a drift that has reached row `end`, from the input or else from the output."""
    crossed = rows[end:] if is_backward else rows[: end + 1]
    counts = collections.Counter(row.activation for row in crossed if row.activation)
    activation = max(counts, key=counts.__getitem__, default=None)
    has_branches = any(row.branch for row in crossed)
    has_norms = any(issubclass(row.kind, Norm) for row in crossed)
    if has_branches and kind == "exploding":
        return say.use("fixup()")
    if is_backward and has_norms:
        return f"{say.residual[0].upper()}{say.residual[1:]}."
    if activation in ("sigmoid", "hard_sigmoid", "softplus"):
        return f"Replace {activation} by tanh. {say.use(_PRESETS['tanh'])}"
    if activation not in _PRESETS or not (activation or say.sees_all):
        return f"Use {say.lsuv}, or {say.residual}."
    return f"{say.use(_PRESETS[activation])} If it has that already, {say.residual}."
