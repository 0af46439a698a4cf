"""Where the inputs and the units of an adapted kernel lie in PyTorch's modules."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxnet_init.base.types import PyTree, Shape
from jaxnet_init.core.param import Param
from jaxnet_init.weights.matching import Match
from jaxnet_init.weights.recipe import Recipe
from jaxnet_init.weights.steps import forward

# What a `LoRA` adds to the name of a kernel.
LORA_LEAVES = ("lora_a", "lora_b", "lora_magnitude")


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
        """Those of A, of B and of any magnitudes."""
        return [f"{self.path}_{leaf}" for leaf in LORA_LEAVES[: 2 + self.lora.dora]]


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


def matrix_shape(kernel: Param) -> tuple[int, int]:
    """How many inputs and outputs a slice has."""
    outputs = math.prod(kernel.slice_shape[axis] for axis in kernel._axis_order()[2])
    return math.prod(kernel.slice_shape) // outputs, outputs


def shares(adapter: Adapter) -> Iterator[Share]:
    """Found by sending each entry's own number through the kernel's steps."""
    for at, recipe in adapter.match.recipes.items():
        if recipe.doubt:
            raise ValueError(f"{adapter.path} {recipe.doubt}")
        is_plain = all(name.endswith("weight") and "in_proj" not in name for name in recipe.needs)
        if len(at) < len(adapter.match.stack) or adapter.kernel.groups > 1 or not is_plain:
            raise _refusal(adapter)
        yield from _shares_of_slice(adapter, at, recipe)


def _shares_of_slice(adapter: Adapter, at: Shape, recipe: Recipe) -> Iterator[Share]:
    starts = np.cumsum([0, *map(math.prod, recipe.needs.values())])
    numbers = _numbered(adapter.kernel, recipe, starts)
    owners = np.searchsorted(starts, numbers[0], "right") - 1
    parts = np.arange(len(owners)) * adapter.kernel.blocks // len(owners)
    for owner, part in sorted({*zip(owners.tolist(), parts.tolist(), strict=True)}):
        name, shape = list(recipe.needs.items())[owner]
        module, width = name.removesuffix("weight").removesuffix("."), math.prod(shape[1:])
        units = np.flatnonzero((owners == owner) & (parts == part))
        # Where one unit's inputs lie in the tensor, and where each unit's first input does.
        input_rows, input_columns = np.divmod(numbers[:, units[0]] - starts[owner], width)
        unit_rows, unit_columns = np.divmod(numbers[0, units] - starts[owner], width)
        if (input_rows == input_rows[0]).all() and len(input_columns) == width:
            yield Share(module, at, part, units, unit_rows, input_columns, shape)
        elif len(shape) == 2 and (input_columns == input_columns[0]).all():  # stored as (in, out)
            yield Share(module, at, part, units, unit_columns, input_rows, shape[::-1])
        else:
            raise _refusal(adapter)


def _numbered(kernel: Param, recipe: Recipe, starts: np.ndarray) -> np.ndarray:
    """A slice as (inputs, outputs), from tensors whose entries count on from these starts."""
    pairs = zip(itertools.pairwise(starts), recipe.needs.values(), strict=True)
    tensors = [np.arange(*span).reshape(shape) for span, shape in pairs]
    window, inputs, outputs = kernel._axis_order()
    numbers = np.asarray(forward(recipe.steps, tensors, kernel.slice_shape))
    ordered = numbers.transpose(*sorted(window + inputs), *sorted(outputs))
    return ordered.reshape(matrix_shape(kernel))


def _refusal(adapter: Adapter) -> ValueError:
    return ValueError(
        f"{adapter.path} is no plain linear layer or convolution of PyTorch's, so PEFT has no "
        "adapter like its own; leave it out of LoRA's where=, or save the parameters themselves"
    )
