"""Values as people write them in JSON or YAML, where a field would refuse them as they are.

YAML reads `1e-5` as text, JSON reads `1e3` as a float, and an initializer is often just named.
"""

import annotationlib
import dataclasses
import re
from collections.abc import Callable, Mapping

_WORDS = {"true": True, "false": False, "none": None, "null": None}
_INTEGER = re.compile(r"[-+]?\d{1,100}")
_FLOAT = re.compile(r"[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|inf|nan)", re.IGNORECASE)


def takes_pairs(field: dataclasses.Field[object]) -> bool:
    """Whether a field takes a plain mapping, as rules and `rename` do."""
    try:
        return bool(field.metadata["check"]({}, field.name) == ())
    except KeyError, TypeError, ValueError:
        return False


def as_meant(
    value: object, field: dataclasses.Field[object], named: Callable[[str], object]
) -> object:
    """The value itself if the field takes its type, and else what it spells.

    `named` gives what a name stands for, or the name itself if it is not known.
    """
    if check := field.metadata.get("check"):
        if not _may_be_misspelt(value):
            return value
        try:
            check(value, field.name)
        except TypeError:
            return _respelt(value, named)
        except ValueError:
            pass  # the constructor raises it again
        return value
    # A user's field has only its annotation to go by.
    kinds = set(re.findall(r"\w+", annotationlib.type_repr(field.type)))
    if "str" in kinds or not kinds & {"bool", "int", "float"}:
        return value
    return _respelt(value, str, keeps_floats="float" in kinds or "int" not in kinds)


def _may_be_misspelt(value: object) -> bool:
    if isinstance(value, Mapping):
        return any(map(_may_be_misspelt, value.values()))
    if isinstance(value, tuple):
        return any(map(_may_be_misspelt, value))
    return isinstance(value, str | float)


def _respelt(value: object, named: Callable[[str], object], keeps_floats: bool = False) -> object:
    match value:
        case tuple():
            return tuple(_respelt(item, named, keeps_floats) for item in value)
        case Mapping():
            return {key: _respelt(item, named, keeps_floats) for key, item in value.items()}
        case float() if value.is_integer() and not keeps_floats:
            return int(value)
        case str() if _INTEGER.fullmatch(value):
            return int(value)
        case str() if _FLOAT.fullmatch(value):
            return _respelt(float(value), named, keeps_floats)
        case str():
            return _WORDS[value.lower()] if value.lower() in _WORDS else named(value)
    return value
