"""Sources of tensors, listed by name and shape without reading their values."""

import functools
import operator
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxnet_init.base import checks
from jaxnet_init.base.errors import suggest
from jaxnet_init.base.types import Array
from jaxnet_init.base.values import HeldFunction, HeldPath
from jaxnet_init.core.globs import Paths
from jaxnet_init.core.paths import check_nesting

# A file's or a folder's name, or arrays by name. A function stands for an item that is read later.
type _Held = Array | HeldFunction
type Source = HeldPath | Mapping[str, _Held]


class Tensor(NamedTuple):
    """One tensor of a source. Only a lazy mapping leaves `shape` and `dtype` unknown."""

    name: str
    read: Callable[[], Array]
    shape: tuple[int, ...] | None = None
    dtype: np.dtype | None = None


def canonical(name: str) -> str:
    """A tensor's name for comparing, since `.` and `/` mean the same."""
    return name.replace("/", ".")


def covered_by(globs: Iterable[str], names: Collection[str], problems: list[str]) -> set[str]:
    """The names that the globs of `ignore` match. A glob that matches none is a problem."""
    by_path = {name.replace(".", "/"): name for name in names}
    paths, covered = Paths(by_path), set[str]()
    for glob in globs:
        if not (found := paths.matching(glob.replace(".", "/"))):
            repair = suggest(canonical(glob), names)
            problems.append(f"{glob!r} in ignore matches no tensor; {repair}")
        covered.update(by_path[path] for path in found)
    return covered


def as_source(value: object, name: str) -> Source:
    """A file's name, or a flat dict whose arrays are leaves."""
    if isinstance(value, HeldPath):
        return value
    if isinstance(value, str | os.PathLike):
        return HeldPath(os.fspath(value))
    if not isinstance(value, Mapping):
        repair = (
            "its state_dict()" if hasattr(value, "state_dict") else "a mapping or a file's name"
        )
        raise TypeError(f"{name} is {checks.brief(value)}; pass {repair}")
    flat: dict[str, _Held] = {}
    for key, item in _flatten(value, "", 0):
        if flat.setdefault(key, item) is not item:
            raise ValueError(f"{name} has two tensors called {key!r}; drop one")
    return flat


def _flatten(mapping: Mapping[Any, Any], prefix: str, depth: int) -> Iterator[tuple[str, _Held]]:
    check_nesting(depth)
    for key in mapping:
        name = f"{prefix}{key}"
        later = HeldFunction(functools.partial(operator.getitem, mapping, key))
        if not isinstance(mapping, dict) and set(str(key)) & set("./"):
            # Reading may be costly, and such a key is a whole name.
            yield name, later
        elif isinstance(item := mapping[key], Mapping):
            yield from _flatten(item, f"{name}/", depth + 1)
        elif isinstance(item, HeldFunction):
            yield name, item
        else:
            try:
                yield name, _as_array(item, name)
            except TypeError, ValueError:
                yield name, later  # a checkpoint's notes are no fault unless something needs them


def _as_array(value: object, name: str) -> Array:
    boxed = [] if isinstance(value, list | tuple) else jax.tree.leaves(value)  # as Flax does
    return checks.numbers(boxed[0] if len(boxed) == 1 else value, repr(name))


def tensors_in(mapping: Mapping[str, _Held]) -> Iterator[Tensor]:
    """The tensors of a dict from `as_source`."""

    def read(name: str) -> Array:
        item = mapping[name]
        return _as_array(item.function(), name) if isinstance(item, HeldFunction) else item

    for name, item in mapping.items():
        known = () if isinstance(item, HeldFunction) else (item.shape, item.dtype)
        yield Tensor(name, functools.partial(read, name), *known)
