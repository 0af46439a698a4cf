"""Where the inputs and the units of an adapted kernel lie in PyTorch's modules."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxnet_init.base.types import PyTree, Shape
from jaxnet_init.core.param import Param
from jaxnet_init.weights.matching import Match
from jaxnet_init.weights.steps import forward


class Adapter(NamedTuple):
    """One kernel of a `LoRA`, and where the kernel itself is in a checkpoint.

    Attributes:
        lora: the wrapper.
    """

    path: str
    kernel: Param
    match: Match
    lora: PyTree

    @property
    def paths(self) -> list[str]:
        return [f"{self.path}_lora_{name}" for name in ("a", "b", "magnitude")][
            : 2 + self.lora.dora
        ]


class Share(NamedTuple):
    """The units of one part of one slice that lie in one of PyTorch's modules.

    Attributes:
        units, rows: their indices here, and in the module.
        columns: for each input here, its index in the module.
        shape: the module's (outputs, inputs, *window).
    """

    module: str
    at: Shape
    part: int
    units: np.ndarray
    rows: np.ndarray
    columns: np.ndarray
    shape: Shape


def sides(kernel: Param) -> tuple[Shape, Shape]:
    """The sizes of a slice's inputs and outputs, each in the order of its axes."""
    window, inputs, outputs = kernel._axis_order()
    shape = kernel.slice_shape
    return tuple(shape[a] for a in sorted(window + inputs)), tuple(
        shape[a] for a in sorted(outputs)
    )


def shares(adapter: Adapter) -> Iterator[Share]:
    """Found by sending each entry's own number through the kernel's steps."""
    kernel, match = adapter.kernel, adapter.match
    window, inputs, outputs = kernel._axis_order()
    refusal = ValueError(
        f"{adapter.path} is no plain linear layer or convolution of PyTorch's, so PEFT has no "
        "adapter like its own; leave it out of LoRA's where=, or save the parameters themselves"
    )
    for at, recipe in match.recipes.items():
        if recipe.doubt:
            raise ValueError(f"{adapter.path} {recipe.doubt}")
        if (
            len(at) < len(match.stack)
            or kernel.groups > 1
            or not all(n.endswith("weight") and "in_proj" not in n for n in recipe.needs)
        ):
            raise refusal
        starts = np.cumsum([0, *map(math.prod, recipe.needs.values())])
        numbered = [
            np.arange(a, b).reshape(s)
            for a, b, s in zip(starts, starts[1:], recipe.needs.values(), strict=False)
        ]
        numbers = np.asarray(forward(recipe.steps, numbered, match.shape))
        numbers = numbers.transpose(*sorted(window + inputs), *sorted(outputs)).reshape(
            math.prod(sides(kernel)[0]), -1
        )
        owners, parts = (
            np.searchsorted(starts, numbers[0], "right") - 1,
            np.arange(numbers.shape[1]) * kernel.blocks // numbers.shape[1],
        )
        for owner, part in sorted({*zip(owners.tolist(), parts.tolist(), strict=True)}):
            (name, shape), units = (
                list(recipe.needs.items())[owner],
                np.flatnonzero((owners == owner) & (parts == part)),
            )
            first, rest = np.divmod(
                numbers[:, units[:1]].ravel() - starts[owner], math.prod(shape[1:])
            )
            across = np.divmod(numbers[0, units] - starts[owner], math.prod(shape[1:]))
            module = name.removesuffix("weight").removesuffix(".")
            if (first == first[0]).all() and len(rest) == math.prod(shape[1:]):
                yield Share(module, at, part, units, across[0], rest, shape)
            elif len(shape) == 2 and (rest == rest[0]).all():  # stored as (in, out)
                yield Share(module, at, part, units, across[1], first, shape[::-1])
            else:
                raise refusal
