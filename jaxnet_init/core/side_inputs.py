"""Inputs that go to any layer that asks for them by name."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np

from jaxnet_init.base.errors import listing, suggest
from jaxnet_init.base.types import PyTree
from jaxnet_init.core.precision import cast

# What `apply` and its kin take themselves.
OPTIONS = ("key", "train", "mask")

# What only one of them takes, which any other would read as a side input.
_TAKEN_BY = {"state": "jx.apply_with_state", "cache": "jx.apply_with_cache"}


class SideInputs(Mapping[str, PyTree]):
    """`ctx.inputs`. It notes the names that layers ask for, so that a misspelt one is found.

    Attributes:
        given: by name, as they were given. Reading these counts as no use.
        asked: the names asked for anywhere in this call, whether or not they were given.
    """

    def __init__(
        self,
        given: Mapping[str, PyTree],
        asked: set[str] | None = None,
        inner: frozenset[str] = frozenset(),
        dtype: np.dtype | None = None,
    ) -> None:
        self.given, self.asked = given, set() if asked is None else asked
        self._inner, self._dtype = inner, dtype

    def __contains__(self, name: object) -> bool:
        if name not in self._inner:
            self.asked.add(str(name))
        return name in self.given

    def __getitem__(self, name: str) -> PyTree:
        if name not in self:
            others = f", but got {listing(list(self.given))}" if self.given else ""
            raise TypeError(f"this layer reads the side input {name!r}{others}; pass {name}=")
        return self.given[name] if self._dtype is None else cast(self.given[name], self._dtype)

    def get(self, name: str, /, default: PyTree = None) -> PyTree:
        return self[name] if name in self else default

    def __iter__(self) -> Iterator[str]:
        return iter(self.given)

    def __len__(self) -> int:
        return len(self.given)

    def adding(self, more: Mapping[str, PyTree]) -> SideInputs:
        """With inputs from a container. They hide any of the caller's that have their names."""
        inner = self._inner.union(more)
        return SideInputs({**self.given, **more}, self.asked, inner, self._dtype)

    def mapped(self, change: Callable[[PyTree], PyTree]) -> SideInputs:
        """With each input changed."""
        given = {name: change(value) for name, value in self.given.items()}
        return SideInputs(given, self.asked, self._inner, self._dtype)

    def read_as(self, dtype: np.dtype) -> SideInputs:
        """With floats cast to this dtype as they are read, in place of any earlier one."""
        return SideInputs(self.given, self.asked, self._inner, dtype)

    def check_all_read(self) -> None:
        """Refuse the inputs that no layer has asked for."""
        if unread := [name for name in self.given if name not in self.asked]:
            repair = suggest(unread[0], [*sorted(self.asked - self.given.keys()), *OPTIONS])
            if (name := unread[0]) in _TAKEN_BY:
                repair = f"call {_TAKEN_BY[name]}(spec, params, {name}, x)"
            raise TypeError(f"no layer reads the side input {listing(unread)}; {repair}")
