"""Immutable pytrees that compare, hash, pickle and print by value."""

import annotationlib
import dataclasses
import functools
import inspect
import sys
import textwrap
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, ClassVar, Self, dataclass_transform

import jax
import numpy as np

from jaxnet_init.base.checks import ARRAY_TYPES, Check, brief
from jaxnet_init.base.errors import located, suggest

_LINE_WIDTH = 100


def static(
    *, default: object = dataclasses.MISSING, check: Check | None = None, kw_only: bool = False
) -> Any:
    """Declare a field that fixes shapes or branches, as every plain annotated field does.

    Args:
        default: The value when the argument is left out. Without one, the argument is required.
        check: A function `check(value, field_name)` that runs at construction. It raises on a bad
            value, and otherwise returns the value to store.
        kw_only: Whether the argument must be passed by name.
    """
    return dataclasses.field(default=default, kw_only=kw_only, metadata={"check": check})


def leaf(
    *, default: object = dataclasses.MISSING, check: Check | None = None, kw_only: bool = False
) -> Any:
    """Declare a field that JAX may trace: a rate, a scale, an array, an initializer or a spec.

    A jitted function that takes the spec is not compiled again when only such a field's numbers
    change.

    Args:
        default: The value when the argument is left out. Without one, the argument is required.
        check: A function `check(value, field_name)` that runs at construction. It raises on a bad
            value, and otherwise returns the value to store.
        kw_only: Whether the argument must be passed by name.
    """
    metadata = {"check": check, "leaf": True}
    return dataclasses.field(default=default, kw_only=kw_only, metadata=metadata)


@dataclass_transform(frozen_default=True, field_specifiers=(static, leaf))
class Value:
    """Every subclass becomes a frozen dataclass and a pytree."""

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[object]]]
    _fields: ClassVar[tuple[dataclasses.Field[object], ...]]
    _leaf_names: ClassVar[tuple[str, ...]]
    _static_names: ClassVar[tuple[str, ...]]
    _keywords: ClassVar[frozenset[str]]

    # The keyword-only arguments that were passed, or all the fields of a config; None if not known.
    # It has no part in equality.
    _stated: frozenset[str] | None = None
    # The file and the line that constructed it, for reports. Copies do not keep it.
    _line: tuple[str, int] | None = None

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        # A subclass with no new fields keeps its parent's constructor, which may be variadic.
        declared = annotationlib.get_annotations(cls, format=annotationlib.Format.FORWARDREF)
        has_new_fields = bool(declared) or len(cls.__bases__) > 1
        dataclasses.dataclass(cls, init=has_new_fields, frozen=True, eq=False, repr=False)
        # The dataclass's own would pass fields by name, which `Sequential(*layers)` does not take.
        cls.__replace__ = cls.replace  # type: ignore[attr-defined]
        if has_new_fields:
            cls.__init__ = _explaining(cls.__init__)  # type: ignore[method-assign]
        cls._fields = tuple(sorted(dataclasses.fields(cls), key=lambda f: bool(f.kw_only)))
        cls._leaf_names = tuple(f.name for f in cls._fields if "leaf" in f.metadata)
        cls._static_names = tuple(f.name for f in cls._fields if "leaf" not in f.metadata)
        cls._keywords = frozenset(f.name for f in cls._fields if f.kw_only)
        jax.tree_util.register_pytree_with_keys(
            cls, _flatten_with_keys, functools.partial(_unflatten, cls), _flatten
        )

    def __post_init__(self) -> None:
        values = vars(self)
        with located(self._title()):
            for field in self._fields:
                value = getattr(self, field.name)
                if value is not field.default:
                    values[field.name] = _normalised(value, field)
            self.check()

    def check(self) -> None:
        """Raise if the fields do not fit together. Runs at construction, never at unflattening."""

    def replace(self, /, **changes: object) -> Self:
        """Return a copy with some fields changed, checked as at construction."""
        if unknown := changes.keys() - {field.name for field in self._fields}:
            known = ", ".join(field.name for field in self._fields)
            raise TypeError(f"{self._title()} has no field {min(unknown)!r}; its fields: {known}")
        changed = self._unchecked(**changes)
        if self._stated is not None:
            vars(changed)["_stated"] = self._stated | self._keywords.intersection(changes)
        changed.__post_init__()
        return changed

    def _leaves_out(self, name: str) -> bool:
        """Whether this setting is known to have been left unsaid."""
        return self._stated is not None and name not in self._stated

    @functools.cached_property
    def _statics(self) -> Statics:
        """Kept, since every jitted call that takes this value asks for them."""
        return Statics(self)

    @classmethod
    def _from_fields(cls, fields: Mapping[str, object]) -> Self:
        """Construct by field names, whatever form the constructor takes."""
        value = object.__new__(cls)
        for field in cls._fields:
            factory = field.default_factory
            default = field.default if factory is dataclasses.MISSING else factory()
            vars(value)[field.name] = fields.get(field.name, default)
        vars(value)["_stated"] = frozenset(fields)
        value.__post_init__()
        return value

    def _unchecked(self, **changes: object) -> Self:
        changed = object.__new__(type(self))
        vars(changed).update(self.__getstate__(), **changes)
        return changed

    def _title(self) -> str:
        """What errors call this value while it has no path."""
        return type(self).__name__

    def _arguments(self, skip: str | None = None) -> list[str]:
        """The arguments as people type them: required ones, then a leading leaf, by position."""
        arguments, by_position = [], True
        for field in self._fields:
            value = getattr(self, field.name)
            is_required = field.default is dataclasses.MISSING
            if field.name != skip and (
                is_required or _fingerprint(value) != _fingerprint(field.default)
            ):
                bare = (
                    by_position and not field.kw_only and (is_required or "leaf" in field.metadata)
                )
                arguments.append(show(value) if bare else f"{field.name}={show(value)}")
            by_position = by_position and is_required
        return arguments

    def __repr__(self) -> str:
        arguments = self._arguments()
        line = f"{type(self).__name__}({', '.join(arguments)})"
        if len(line) <= _LINE_WIDTH:
            return line
        lines = textwrap.indent("".join(f"{argument},\n" for argument in arguments), "    ")
        return f"{type(self).__name__}(\n{lines})"

    def __getstate__(self) -> dict[str, object]:
        """Without what is only cached."""
        state = {field.name: getattr(self, field.name) for field in self._fields}
        state["_stated"] = self._stated
        return state

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and _fingerprint(self) == _fingerprint(other)

    def __hash__(self) -> int:
        return hash(_fingerprint(self))


def show(value: object) -> str:
    """Print a field's value: arrays by type and shape, functions and dtypes by name."""
    if isinstance(value, ARRAY_TYPES):
        return brief(value)
    if isinstance(value, np.dtype):
        return repr(value.name)
    return getattr(value, "__name__", None) or repr(value)


def _explaining(construct: Callable[..., None]) -> Callable[..., None]:
    """Python's own error for a wrong argument would name a base class, and no repair."""

    @functools.wraps(construct)
    def init(self: Value, *args: object, **kwargs: object) -> None:
        caller = sys._getframe(1)
        vars(self)["_line"] = caller.f_code.co_filename, caller.f_lineno
        vars(self)["_stated"] = self._keywords.intersection(kwargs)
        try:
            construct(self, *args, **kwargs)
        except TypeError:
            _check_arguments(type(self), construct, args, kwargs)
            raise

    return init


def _check_arguments(
    kind: type, construct: Callable[..., None], args: tuple[object, ...], kwargs: dict[str, object]
) -> None:
    signature = inspect.signature(construct, annotation_format=annotationlib.Format.FORWARDREF)
    try:
        signature.bind(None, *args, **kwargs)
    except TypeError as error:
        names = list(signature.parameters)[1:]
        unknown = [name for name in kwargs if name not in names]
        repair = suggest(unknown[0], names) if unknown else f"it takes {', '.join(names)}"
        raise TypeError(f"{kind.__name__}: {error}; {repair}") from None


def _normalised(value: object, field: dataclasses.Field[object]) -> object:
    if check := field.metadata.get("check"):
        return check(value, field.name)
    if isinstance(value, np.generic):
        return value.item()
    if "leaf" in field.metadata:
        return value
    if isinstance(value, list) or type(value) is tuple:
        return tuple(_normalised(item, field) for item in value)
    if isinstance(value, (*ARRAY_TYPES, dict, set)):
        raise TypeError(
            f"{field.name} is {brief(value)}, which a static field cannot hold; "
            f"pass a number or a tuple, or declare the field as `{field.name}: ... = jx.leaf()`"
        )
    return value


def _fingerprint(value: object) -> Hashable:
    """What equality looks at. It includes types, since `1 == 1.0 == True`."""
    if isinstance(value, Value):
        return (type(value), *[_fingerprint(getattr(value, f.name)) for f in value._fields])
    if isinstance(value, tuple | list):
        return (type(value), *[_fingerprint(item) for item in value])
    if isinstance(value, Mapping):
        return frozenset([(key, _fingerprint(item)) for key, item in value.items()])
    if isinstance(value, jax.Array) or not isinstance(value, Hashable):
        return id(value)
    return (type(value), value)


class Statics:
    """A value's static fields in a treedef. Its class is compared too, or `jit` mixes up twins."""

    def __init__(self, value: Value, *more: Hashable) -> None:
        self.values = tuple(getattr(value, name) for name in value._static_names)
        self.stated = value._stated
        self.fingerprint = (type(value), _fingerprint(self.values), more)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Statics) and self.fingerprint == other.fingerprint

    def __hash__(self) -> int:
        return hash(self.fingerprint)

    def __repr__(self) -> str:
        return repr(self.values)


def _flatten(value: Value) -> tuple[list[object], Statics]:
    return [getattr(value, name) for name in value._leaf_names], value._statics


def _flatten_with_keys(value: Value) -> tuple[list[tuple[Hashable, object]], Statics]:
    leaves, statics = _flatten(value)
    return list(zip(map(jax.tree_util.GetAttrKey, value._leaf_names), leaves, strict=True)), statics


def _unflatten(cls: type[Value], statics: Statics, leaves: Iterable[object]) -> Value:
    # No constructor runs: leaves may be tracers, axes, shardings or None.
    value = object.__new__(cls)
    names = (*cls._static_names, *cls._leaf_names)
    fields = zip(names, (*statics.values, *leaves), strict=True)
    vars(value).update(fields, _statics=statics, _stated=statics.stated)
    return value


class HeldFunction(Value):
    """A plain function, kept static in a field where JAX would take it for a leaf."""

    function: Callable[..., Any]

    def __repr__(self) -> str:
        return show(self.function)


class HeldPath(Value):
    """A file's name, kept static likewise."""

    path: str

    def __repr__(self) -> str:
        return repr(self.path)
