"""The public names, their arguments, and what their docstrings say about each argument."""

import annotationlib
import importlib
import inspect
import pkgutil
import re
from collections.abc import Callable
from types import ModuleType
from typing import TypeGuard

import jaxnet_init as jx

type Documented = type | Callable[..., object]

SECTION = re.compile(r"^(?:Args|Attributes):\n((?: +.*\n?|\n(?= ))+)", re.MULTILINE)
_ENTRY = re.compile(r"^ {4}([\w*, ]+?)(?<! ):\s(.*(?:\n+ {5,}.*)*)", re.MULTILINE)


def modules() -> dict[str, ModuleType]:
    """The package, the modules that it exports, and those at its top with an `__all__`."""
    exported = {name: getattr(jx, name) for name in jx.__all__}
    at_the_top = {
        each.name: importlib.import_module(f"{jx.__name__}.{each.name}")
        for each in pkgutil.iter_modules(jx.__path__)
    }
    return {jx.__name__: jx} | {
        f"{jx.__name__}.{name}": module
        for name, module in (at_the_top | exported).items()
        if isinstance(module, ModuleType) and hasattr(module, "__all__")
    }


def objects() -> dict[str, object]:
    """All that those modules export but modules, by the full names that users know."""
    return {
        f"{prefix}.{name}": getattr(module, name)
        for prefix, module in modules().items()
        for name in module.__all__
        if not isinstance(getattr(module, name), ModuleType)
    }


def is_definition(path: str, thing: object) -> TypeGuard[Documented]:
    """Whether it is a class or a function under its own name, and no instance or second name."""
    return (isinstance(thing, type) or inspect.isroutine(thing)) and path.endswith(
        f".{thing.__name__}"
    )


def arguments(thing: Documented) -> list[inspect.Parameter]:
    """What a call takes, without the `parent` and `name` that Flax adds to each Linen module."""
    function = thing.__init__ if isinstance(thing, type) else thing
    if function is object.__init__:
        return []
    signature = inspect.signature(function, annotation_format=annotationlib.Format.STRING)
    added = ("parent", "name") if "parent" in signature.parameters else ()
    return [
        each
        for name, each in signature.parameters.items()
        if name not in ("self", *added) and not name.startswith("_")
    ]


def entries(docstring: str) -> dict[str, str]:
    """The `Args:` and `Attributes:` of one docstring. An entry may name several arguments."""
    return {
        name.strip("* "): " ".join(text.split())
        for section in SECTION.findall(docstring)
        for names, text in _ENTRY.findall(section)
        for name in names.split(",")
    }


def descriptions(thing: Documented) -> dict[str, str]:
    """The entries of a function, or those of a class and its bases, where the nearest wins."""
    owners = reversed(thing.__mro__) if isinstance(thing, type) else [thing]
    return {
        name: text
        for owner in owners
        for name, text in entries(inspect.cleandoc(owner.__doc__ or "")).items()
    }
