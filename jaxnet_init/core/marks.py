"""What a spec leaves in a jaxpr, so that its layers are known in any function that calls it.

A mark is a `stop_gradient` whose result nothing takes, in a scope whose name carries a note. Every
transformation knows that operation, and JAX drops it before compiling.
"""

import contextlib
from collections.abc import Hashable
from typing import NamedTuple, Self

import jax
from jax.extend.core import JaxprEqn

from jaxnet_init.base.types import PyTree


class Inside(NamedTuple):
    """On the scope of a layer that holds no other: its operations make up one row of a report."""


class Output(NamedTuple):
    """On each array of such a layer's output.

    Attributes:
        kind: the layer's class.
        activation: the name of its function, `"custom"` for a user's own, or None.
        leaves: the paths of its parameters, within the layer.
        is_masked: whether the last `Mask` before it is that of the output.
    """

    path: str
    kind: type
    activation: str | None
    leaves: tuple[str, ...]
    is_masked: bool


class Mask(NamedTuple):
    """On a mask, which holds for the operations after it until an `Output` or an `Unmasked`."""

    name: str = "mask"


class Unmasked(NamedTuple):
    """On any array, where a mask ends."""

    name: str = "unmasked"


class Supplied(NamedTuple):
    """On a parameter whose values come from the user or from a file."""

    name: str = "supplied"


class _Name(str):
    note: Hashable

    def carrying(self, note: Hashable) -> Self:
        self.note = note
        return self


def scope(name: str, note: Inside | None) -> contextlib.AbstractContextManager[object]:
    """`jax.named_scope`, which profiles and errors show."""
    return jax.named_scope(_Name(name).carrying(note))


def mark(note: Output | Mask | Unmasked | Supplied, arrays: PyTree) -> None:
    """Put a note on each array."""
    with jax.named_scope(_Name("mark").carrying(note)):
        for array in jax.tree.leaves(arrays):
            if isinstance(array, jax.Array):
                jax.lax.stop_gradient(array)


def note_on(eqn: JaxprEqn) -> Hashable:
    """The note, if the equation is a mark, and else None."""
    notes = _notes(eqn) if eqn.primitive.name == "stop_gradient" else []
    return notes[-1] if notes and not isinstance(notes[-1], Inside) else None


def is_in_layer(eqn: JaxprEqn) -> bool:
    """Whether a spec's layer emitted the equation."""
    return any(isinstance(note, Inside) for note in _notes(eqn))


def _notes(eqn: JaxprEqn) -> list[Hashable]:
    return [e.name.note for e in eqn.source_info.name_stack.stack if isinstance(e.name, _Name)]
