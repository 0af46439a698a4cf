"""The names that configs may use. Nothing else can be loaded."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

from jaxnet_init.base import checks
from jaxnet_init.base.values import Value

FORMAT_VERSION = 1

# Keys that the format itself uses, and its own types with the one field of each.
RESERVED_KEYS = ("type", "user_type", "format_version")
PLAIN_TYPES = {
    "dict": "items",
    "list": "items",
    "tuple": "items",
    "float": "value",
    "class": "name",
}

_ABSTRACT = ("Layer", "Wrapper", "Initializer", "Constraint", "presets.Preset", "Derived")

_registered: dict[str, Any] = {}
# A class that was redefined keeps its name here, so that older instances can still be written.
_registered_names: dict[object, str] = {}


def register[Entry: Callable[..., object]](name: str) -> Callable[[Entry], Entry]:
    """Return a decorator that lets `to_config` and `from_config` use a class or a function.

    The class is a layer, a wrapper, an initializer or a constraint. The function stands where a
    spec takes one, as in `Activation`. Defining either again, as notebooks do, replaces it.

    Args:
        name: what configs call it under `"type"`. It may not be a built-in name.

    >>> @jx.register("Double")
    ... class Double(jx.Layer):
    ...     def forward(self, params, x, ctx):
    ...         return 2 * x
    >>> jx.from_config({"type": "Double"})
    Double()
    """
    if not isinstance(name, str) or not name:
        raise TypeError(f'name is {checks.brief(name)}; write @jx.register("a name")')

    def add(entry: Entry) -> Entry:
        if not (issubclass(entry, Value) if isinstance(entry, type) else callable(entry)):
            raise TypeError(
                f"{checks.brief(entry)} cannot be registered; subclass jx.Layer, jx.Wrapper or "
                "jx.Initializer, or pass a function"
            )
        if reserved := [f.name for f in getattr(entry, "_fields", ()) if f.name in RESERVED_KEYS]:
            raise ValueError(f"{name} has the field {reserved[0]!r}, which configs use; rename it")
        if name in _built_in() or name in PLAIN_TYPES:
            raise ValueError(f"the name {name!r} is built in; register under another")
        if (holder := _origin(_registered.get(name, entry))) != _origin(entry):
            raise ValueError(f"the name {name!r} is taken by {holder}; register under another")
        _registered[name], _registered_names[entry] = entry, name
        return entry

    return add


def entries() -> dict[str, Any]:
    """Every class, function and constant initializer, by name."""
    return _built_in() | _registered


def names() -> dict[object, str]:
    """The name that each entry is written under: of two built-in ones, the first."""
    return {entry: name for name, entry in reversed(_built_in().items())} | _registered_names


@functools.cache
def _built_in() -> dict[str, Any]:
    """Whatever the package exports, so that there is no second list to keep."""
    package = importlib.import_module("jaxnet_init")
    modules = {package: "", package.initializers: "", package.constraints: ""}
    modules |= {package.presets: "presets.", package.adapt: "adapt."}
    exports = {
        prefix + name: getattr(module, name)
        for module, prefix in modules.items()
        for name in module.__all__
    }
    return {
        name: entry
        for name, entry in exports.items()
        if name not in _ABSTRACT
        and (issubclass(entry, Value) if isinstance(entry, type) else isinstance(entry, Value))
    }


def _origin(entry: object) -> str:
    source = entry if hasattr(entry, "__qualname__") else type(entry)
    return f"{source.__module__}.{source.__qualname__}"
