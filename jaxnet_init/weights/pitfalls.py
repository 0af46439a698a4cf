"""Specs whose shapes fit PyTorch's weights, but whose outputs would differ.

What a layer without weights should do depends on its neighbours, so the signal is followed.
"""

import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Mapping

import jax

from jaxnet_init.core.node import Node
from jaxnet_init.core.spec_wiring import wiring_of
from jaxnet_init.core.wiring import Signal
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
class _Facts:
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
            self._follow(root)

    def _follow(self, root: Node) -> None:
        def is_inside(path: str) -> bool:
            return any(f"{path}/".startswith(f"{at}/".lstrip("/")) for at in self._sources)

        known: dict[Signal, _Facts] = {}
        # Nothing says that the items of a dict or a list feed each other, unless one source does.
        for signal in wiring_of(root, lambda path: not is_inside(path)).signals:
            facts = _merged([known[each] for each in signal.inputs] or [_Facts()])
            match signal.source:
                case (str(path), Node() as node):
                    facts = self._through(node, path, facts, is_inside(path))
            known[signal] = facts

    def _through(self, node: Node, path: str, facts: _Facts, is_inside: bool) -> _Facts:
        layer, layout = node.spec, self._layouts.get(path)
        doubts = [f"{path or type(layer).__name__} {doubt}" for doubt in unsettled(layer)]
        if layout is not None:
            self.problems |= dict.fromkeys([*facts.doubts, *doubts])
            self._note_flattens(path, facts)
            facts = copy.replace(facts, layouts=frozenset([layout]), doubts=())
        elif node.table:
            if isinstance(layer, (*_CHANNELS_FIRST, *_FEATURES_LAST, Norm)):  # drawn afresh
                facts = copy.replace(facts, layouts=frozenset(), doubts=())
        elif isinstance(layer, Activation) and "gpt2" in facts.layouts:
            pass  # GPT-2's GELU is the tanh form
        elif is_inside and facts.layouts:
            self.problems |= dict.fromkeys(doubts)
        elif is_inside or facts.layouts:
            facts = copy.replace(facts, doubts=(*facts.doubts, *doubts))

        if isinstance(layer, Flatten):
            is_open = layer.channels_first is None and facts.image_rank < math.inf
            flattens = {**facts.flattens, path: facts.image_rank} if is_open else facts.flattens
            return copy.replace(facts, image_rank=math.inf, flattens=flattens)
        if isinstance(layer, (*_CHANNELS_FIRST, *_FEATURES_LAST)):
            rank = 0 if isinstance(layer, _CHANNELS_FIRST) else math.inf
            return copy.replace(facts, image_rank=rank, flattens=frozendict())
        if isinstance(layer, BatchNorm | GroupNorm) and facts.image_rank == _Facts().image_rank:
            return copy.replace(facts, image_rank=3)
        return facts

    def _note_flattens(self, path: str, facts: _Facts) -> None:
        for flatten, rank in facts.flattens.items():
            problem = (
                f"{path} follows {flatten}, whose order of features may not be PyTorch's; use "
                "jx.Flatten(channels_first=True), or False if the model flattens the axes in the "
                "order that they have here"
            )
            if rank:
                self.input_checks.setdefault(flatten, functools.partial(_check, rank, problem))
            else:
                self.problems[problem] = None


def _merged(several: list[_Facts]) -> _Facts:
    return _Facts(
        min(facts.image_rank for facts in several),
        frozenset(layout for facts in several for layout in facts.layouts),
        {path: rank for facts in several for path, rank in facts.flattens.items()},
        tuple(dict.fromkeys(doubt for facts in several for doubt in facts.doubts)),
    )


def _check(image_rank: float, problem: str, x: jax.Array) -> None:
    shape: tuple[int, ...] = getattr(x, "shape", ())
    if len(shape) >= image_rank and shape[-1] > 1 and math.prod(shape[1:-1]) > 1:
        raise ValueError(f"the input has shape {shape}, with {shape[-1]} channels, and {problem}")
