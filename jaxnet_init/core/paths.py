"""Names, the paths that join them, and the plain collections that they lead through."""

import collections
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jaxnet_init.base import checks

DEEPEST_NESTING = 100
_COLLECTIONS = (dict, list, tuple, Mapping)  # the quick tests first


def as_name(value: object, name: str) -> str:
    """Check one level of a path."""
    if not (text := checks.text(value, name)) or "/" in text:
        raise ValueError(
            f"{name} is {value!r}; use a non-empty name without '/', which joins paths"
        )
    return str(value)


def join(outer: str, inner: str) -> str:
    """Join two paths, either of which may be the empty path of a root."""
    return f"{outer}/{inner}" if outer and inner else outer or inner


def name_siblings(layers: Iterable[tuple[str | None, type]]) -> list[str]:
    """Name each (own name, type): unnamed layers go by type and a count, as in `layer_norm_0`."""
    counts: collections.Counter[str] = collections.Counter()
    positions: dict[str, int] = {}
    for position, (name, kind) in enumerate(layers):
        if name is None:
            stem = re.sub(
                r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z0-9])(?=[A-Z][a-z])", "_", kind.__name__
            ).lower()
            name = f"{stem}_{counts[stem]}"
            counts[stem] += 1
        if name in positions:
            raise ValueError(
                f"layers {positions[name]} and {position} have the duplicate name {name!r}; "
                "give one of them another name="
            )
        positions[name] = position
    return list(positions)


def check_nesting(depth: int) -> None:
    """Refuse a deep nest before Python's recursion limit does."""
    if depth > DEEPEST_NESTING:
        raise ValueError(
            f"the nesting is more than {DEEPEST_NESTING} deep; "
            "put layers side by side in one jx.Sequential"
        )


def is_collection(value: object) -> bool:
    """Whether `value` is a dict, list or tuple."""
    return isinstance(value, _COLLECTIONS)


def items_of(collection: Any) -> dict[str, Any]:
    """A collection's items by name. Keys are sorted because `jit` sorts them."""
    if not isinstance(collection, Mapping):
        return {str(index): item for index, item in enumerate(collection)}
    if all(isinstance(key, int) for key in collection):
        return {str(key): collection[key] for key in sorted(collection)}
    names = [as_name(key, "a dict key") for key in collection]
    return {name: collection[name] for name in sorted(names)}


def rebuild(collection: object, items: Sequence[object]) -> Any:
    """A collection like this one, with new items in the order of `items_of`."""
    if isinstance(collection, Mapping):
        return dict(zip(sorted(collection), items, strict=True))
    if hasattr(collection, "_fields"):
        return type(collection)(*items)
    return tuple(items) if isinstance(collection, tuple) else list(items)
