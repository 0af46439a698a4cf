"""Specs whose shapes fit PyTorch's weights, but whose outputs would differ."""

from collections.abc import Collection, Iterator

from jaxnet_init.containers.branches import Parallel, Residual
from jaxnet_init.core.outline import Node
from jaxnet_init.core.paths import join
from jaxnet_init.layers.attention import MultiHeadAttention
from jaxnet_init.layers.convolution import Conv, ConvTranspose
from jaxnet_init.layers.dense import Dense
from jaxnet_init.layers.embedding import Embedding
from jaxnet_init.layers.normalization import GroupNorm, LayerNorm, RMSNorm
from jaxnet_init.layers.pooling import AvgPool, Flatten, GlobalAvgPool, MaxPool
from jaxnet_init.layers.recurrent import Recurrent

_CHANNELS_FIRST = (Conv, ConvTranspose, MaxPool, AvgPool)
_FEATURES_LAST = (Dense, Embedding, MultiHeadAttention, Recurrent)

# A leaf that shows the source's layer to be another, and what that one is.
FOREIGN_LEAVES: dict[type, tuple[str, str]] = {
    MultiHeadAttention: ("bias_k", "attention with add_bias_kv, which needs a layer of your own"),
    RMSNorm: ("bias", "a LayerNorm; use that"),
    LayerNorm: ("running_mean", "a BatchNorm; use that"),
    GroupNorm: ("running_mean", "a BatchNorm; use that"),
}

# In the set that describes a signal: PyTorch would hold it channels first. Any other member is the
# path of a Flatten that left its order unstated.
_IMAGE = None
type Signal = frozenset[str | None]


def pitfalls(root: Node, loaded: Collection[str]) -> list[str]:
    """What to change, given the paths of the layers that take PyTorch's weights."""
    problems: list[str] = []

    def follow(node: Node, path: str, signal: Signal) -> Signal:
        node = node.unwrapped
        spec = node.spec
        if path in loaded or isinstance(spec, MaxPool | AvgPool):
            problems.extend(_uneven_padding(spec, path))
        if path in loaded:
            problems.extend(
                f"{path} follows {flatten}, whose order of features may not be PyTorch's; use "
                "jx.Flatten(channels_first=True), or False if the model moves its channels last"
                for flatten in signal - {_IMAGE}
            )
        if isinstance(spec, Flatten):
            is_scrambled = _IMAGE in signal and spec.channels_first is None
            return signal - {_IMAGE} | ({path} if is_scrambled else set())
        if isinstance(spec, (*_CHANNELS_FIRST, *_FEATURES_LAST, GlobalAvgPool)):
            return frozenset([_IMAGE] if isinstance(spec, _CHANNELS_FIRST) else [])
        children = [(child, join(path, name)) for name, child in node.children.items()]
        if isinstance(spec, Residual | Parallel):
            return frozenset().union(*(follow(*child, signal) for child in children))
        for child in children:
            signal = follow(*child, signal)
        return signal

    if loaded:
        follow(root, "", frozenset())
    return problems


def _uneven_padding(spec: object, path: str) -> Iterator[str]:
    if not isinstance(spec, _CHANNELS_FIRST) or spec.padding != "SAME":
        return
    axes = spec.axes()
    if any(axis.stride > 1 and (axis.span > 1 or axis.transposed) for axis in axes):
        repair = f"state PyTorch's padding, such as padding={axes[0].span // 2} or padding=0"
        if isinstance(spec, ConvTranspose):
            most = axes[0].span - 1
            repair = f"for PyTorch's padding p, pad by ({most} - p, {most} - p + output_padding)"
        yield (
            f"{path or type(spec).__name__} has a stride and padding='SAME', which places its "
            f"windows otherwise than PyTorch; {repair}"
        )
