"""One run of a model, operation by operation, in a form that JAX's and PyTorch's share."""

import dataclasses
from collections.abc import Container, Iterable, Mapping
from typing import NamedTuple

import numpy as np


@dataclasses.dataclass(eq=False)
class Event:
    """One operation.

    Attributes:
        value: its first output, if that holds floats.
        parents: the operations that made its inputs.
        tensors: the names of the parameters and statistics that it reads.
        operands: the data that it multiplies, by weights or as in attention by other data.
        settings: what it shows of choices that no checkpoint records, such as `"epsilon"`.
    """

    name: str
    value: np.ndarray | None
    parents: list[Event]
    tensors: list[str]
    operands: list[np.ndarray] = dataclasses.field(default_factory=list)
    settings: dict[str, object] = dataclasses.field(default_factory=dict)


class Recording(NamedTuple):
    """The events in order, the first output, and the parameters and statistics by name.

    Attributes:
        tolerance: the relative error that its dtypes and its device's products explain.
    """

    events: list[Event]
    output: np.ndarray
    tensors: Mapping[str, np.ndarray]
    tolerance: float


def leading_to(ends: Iterable[Event], known: Container[Event] = ()) -> list[Event]:
    """These events and their ancestors, nearest first, back to those that are known."""
    found = dict.fromkeys(ends)
    for event in (pending := list(found)):
        new = [
            each for each in dict.fromkeys(event.parents) if each not in found and each not in known
        ]
        found |= dict.fromkeys(new)
        pending += new
    return list(found)
