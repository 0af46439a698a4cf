"""Specs whose shapes fit PyTorch's weights, but whose outputs would differ.

What a layer without weights should do depends on its neighbours, so the signal is followed.
"""

import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Mapping

import jax

from jaxnet_init.containers.branches import Parallel, Residual
from jaxnet_init.core.outline import Node
from jaxnet_init.core.paths import is_collection, join
from jaxnet_init.core.spec import Layer
from jaxnet_init.layers.activation import Activation
from jaxnet_init.layers.attention import MultiHeadAttention
from jaxnet_init.layers.convolution import Conv, ConvTranspose
from jaxnet_init.layers.dense import Dense
from jaxnet_init.layers.embedding import Embedding
from jaxnet_init.layers.normalization import BatchNorm, GroupNorm, Norm
from jaxnet_init.layers.pooling import AvgPool, Flatten, GlobalAvgPool, MaxPool
from jaxnet_init.layers.recurrent import Recurrent
from jaxnet_init.weights.settings import unsettled

_CHANNELS_FIRST = (Conv, ConvTranspose, MaxPool, AvgPool)
_FEATURES_LAST = (Dense, Embedding, MultiHeadAttention, Recurrent, GlobalAvgPool)


@dataclasses.dataclass(frozen=True)
class _Signal:
    """What is known of the values between two layers.

    Attributes:
        image_rank: with this many axes or more, PyTorch would hold them channels first.
        layouts: those of the loaded layers that made them.
        flattens: by path, the `image_rank` at each `Flatten` that left its order unstated.
        doubts: what is a problem if a loaded layer reads them.
    """

    image_rank: float = 4
    layouts: frozenset[str] = frozenset()
    flattens: Mapping[str, float] = frozendict()
    doubts: tuple[str, ...] = ()


class Pitfalls:
    """What to change in a spec.

    Attributes:
        problems: what is wrong whatever the input.
        input_checks: for each `Flatten` whose order matters only for some inputs, a check of one.
    """

    def __init__(self, root: Node, layouts: Mapping[str, str], sources: Collection[str]) -> None:
        """`layouts` has each layer with PyTorch's weights, and `sources` each `Pretrained`."""
        self._layouts, self._sources = layouts, sources
        self.problems: dict[str, None] = {}
        self.input_checks: dict[str, Callable[[jax.Array], None]] = {}
        if layouts:
            self._follow(root, "", _Signal(), is_inside=False)

    def _follow(self, node: Node, path: str, signal: _Signal, is_inside: bool) -> _Signal:
        node, is_inside = node.unwrapped, is_inside or path in self._sources
        if isinstance(node.spec, Layer):
            signal = self._through(node, path, signal, is_inside)
        children = [(child, join(path, name)) for name, child in node.children.items()]
        # Nothing says that the items of a dict or a list feed each other, unless one source does.
        are_apart = is_collection(node.spec) and not is_inside
        if children and (are_apart or isinstance(node.spec, Residual | Parallel)):
            return _merged([self._follow(*child, signal, is_inside) for child in children])
        for child in children:
            signal = self._follow(*child, signal, is_inside)
        return signal

    def _through(self, node: Node, path: str, signal: _Signal, is_inside: bool) -> _Signal:
        layer, layout = node.spec, self._layouts.get(path)
        doubts = [f"{path or type(layer).__name__} {doubt}" for doubt in unsettled(layer)]
        if layout is not None:
            self.problems |= dict.fromkeys([*signal.doubts, *doubts])
            self._note_flattens(path, signal)
            signal = copy.replace(signal, layouts=frozenset([layout]), doubts=())
        elif node.table:
            if isinstance(layer, (*_CHANNELS_FIRST, *_FEATURES_LAST, Norm)):  # drawn afresh
                signal = copy.replace(signal, layouts=frozenset(), doubts=())
        elif isinstance(layer, Activation) and "gpt2" in signal.layouts:
            pass  # GPT-2's GELU is the tanh form
        elif is_inside and signal.layouts:
            self.problems |= dict.fromkeys(doubts)
        elif is_inside or signal.layouts:
            signal = copy.replace(signal, doubts=(*signal.doubts, *doubts))

        if isinstance(layer, Flatten):
            is_open = layer.channels_first is None and signal.image_rank < math.inf
            flattens = {**signal.flattens, path: signal.image_rank} if is_open else signal.flattens
            return copy.replace(signal, image_rank=math.inf, flattens=flattens)
        if isinstance(layer, (*_CHANNELS_FIRST, *_FEATURES_LAST)):
            rank = 0 if isinstance(layer, _CHANNELS_FIRST) else math.inf
            return copy.replace(signal, image_rank=rank, flattens=frozendict())
        if isinstance(layer, BatchNorm | GroupNorm) and signal.image_rank == _Signal().image_rank:
            return copy.replace(signal, image_rank=3)
        return signal

    def _note_flattens(self, path: str, signal: _Signal) -> None:
        for flatten, rank in signal.flattens.items():
            problem = (
                f"{path} follows {flatten}, whose order of features may not be PyTorch's; use "
                "jx.Flatten(channels_first=True), or False if the model flattens the axes in the "
                "order that they have here"
            )
            if rank:
                self.input_checks.setdefault(flatten, functools.partial(_check, rank, problem))
            else:
                self.problems[problem] = None


def _merged(signals: list[_Signal]) -> _Signal:
    return _Signal(
        min(signal.image_rank for signal in signals),
        frozenset(layout for signal in signals for layout in signal.layouts),
        {path: rank for signal in signals for path, rank in signal.flattens.items()},
        tuple(dict.fromkeys(doubt for signal in signals for doubt in signal.doubts)),
    )


def _check(image_rank: float, problem: str, x: jax.Array) -> None:
    shape: tuple[int, ...] = getattr(x, "shape", ())
    if len(shape) >= image_rank and shape[-1] > 1 and math.prod(shape[1:-1]) > 1:
        raise ValueError(f"the input has shape {shape}, with {shape[-1]} channels, and {problem}")
