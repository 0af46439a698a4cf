"""What to change, for each cause of a fault."""

import collections
from collections.abc import Sequence

from jaxnet_init.layers.convolution import Conv, ConvTranspose
from jaxnet_init.layers.dense import Dense
from jaxnet_init.layers.dropout import AlphaDropout, Dropout, GaussianDropout, GaussianNoise
from jaxnet_init.layers.normalization import BatchNorm, GroupNorm, LayerNorm, RMSNorm
from jaxnet_init.reports.rows import LayerRow

_LSUV = "jx.lsuv(net, params, x)"
_NORMS = (BatchNorm, GroupNorm, LayerNorm, RMSNorm)
_PRESETS = {
    "relu": "he()",
    "leaky_relu": "he()",
    "selu": "self_normalizing()",
    "tanh": "critical('tanh')",
    "hard_tanh": "critical('hard_tanh')",
    None: "critical('identity')",
}


def for_input() -> str:
    return "Standardise the input, to mean 0 and variance 1."


def for_layer(row: LayerRow, *, can_rescale: bool) -> str:
    if issubclass(row.kind, AlphaDropout | Dropout | GaussianDropout | GaussianNoise):
        return f"Lower the noise of {row.label}."
    if not row.params:
        return f"Replace or remove {row.label}."
    if not row.is_trained:
        return f"Check the frozen values of {row.label}, or give it its default initializers."
    is_scalable = can_rescale and issubclass(row.kind, Dense | Conv | ConvTranspose)
    return f"Give {row.label} its default initializers{f', or use {_LSUV}' * is_scalable}."


def for_non_finite(row: LayerRow) -> str:
    if issubclass(row.kind, _NORMS):
        return f"Give {row.label} a positive epsilon, and check that its variance is not negative."
    if row.has_weights:
        return f"{for_layer(row, can_rescale=False)} Check any ids against the size of their table."
    return f"Replace or remove {row.label}, or keep its input where it has a finite slope."


def for_network(rows: Sequence[LayerRow], end: int, kind: str, is_backward: bool) -> str:
    """For a drift that has reached row `end`, from the input or else from the output."""
    crossed = rows[end:] if is_backward else rows[: end + 1]
    counts = collections.Counter(row.activation for row in crossed if row.activation)
    activation = max(counts, key=counts.__getitem__, default=None)
    has_branches = any(row.branch for row in crossed)
    has_norms = any(issubclass(row.kind, _NORMS) for row in crossed)
    if has_branches and kind == "exploding":
        return _use("fixup()")
    if is_backward and has_norms:
        return "Wrap the blocks in jx.Residual."
    if activation in ("sigmoid", "hard_sigmoid", "softplus"):
        return f"Replace {activation} by tanh. {_use(_PRESETS['tanh'])}"
    if activation not in _PRESETS:
        return f"Use {_LSUV}, or wrap the blocks in jx.Residual."
    return f"{_use(_PRESETS[activation])} If it has that already, wrap the blocks in jx.Residual."


def _use(preset: str) -> str:
    return f"Use jx.WithInit(net, jx.presets.{preset}) in place of other initializers."
