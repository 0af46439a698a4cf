"""From plain data to a spec. Only registered names are looked up; nothing is imported or run."""

import dataclasses
import itertools
from collections.abc import Collection, Mapping
from typing import Any

from jaxnet_init.base import checks
from jaxnet_init.base.errors import listing, located, suggest
from jaxnet_init.base.values import Value
from jaxnet_init.core.outline import walk
from jaxnet_init.core.paths import DEEPEST_NESTING
from jaxnet_init.core.selectors import select
from jaxnet_init.core.spec import Layer, Spec, Wrapper, as_spec
from jaxnet_init.factory import registry, spelling

# A level of a spec takes two of a config, and its initializers a few more.
_DEEPEST = 2 * DEEPEST_NESTING + 10
_MOST_VALUES = 1_000_000


def from_config(config: Mapping[str, object]) -> Spec:
    """Build what `to_config` wrote, or a config written by hand.

    `user_type`, if present, beats `type`. Fields with defaults and `format_version` may be left
    out. Rules may be a mapping, an initializer just its name, and a number text such as `"1e-5"`.
    An unknown type or field, or a missing one, is an error with its place.

    Args:
        config: a mapping with a `"type"`, as `json.load` or a YAML parser returns it.

    >>> jx.from_config({"type": "Dense", "in_features": 4, "out_features": 2})
    Dense(4, 2)
    """
    if not isinstance(config, Mapping):
        raise TypeError(
            f'config is {checks.brief(config)}; pass a dict with a "type", as json.load returns'
        )
    _check_size(config)
    try:
        built = _read(config, "config", registry.entries())
        if isinstance(built, Layer | Wrapper) or not isinstance(built, Value):
            with located("config", always=True):
                walk(built := as_spec(built, "config"))  # its Params check their sizes
    except OverflowError as error:
        place = ", ".join(getattr(error, "__notes__", ["in config"]))
        raise ValueError(f"a size is too large ({error}) {place}; make it smaller") from error
    return built


def _check_size(config: Any) -> None:
    """Before anything is built. A shared node, as of YAML's anchors, counts each time."""
    level, count = [config], 0
    for _ in range(_DEEPEST + 1):
        inner = (node.values() if isinstance(node, Mapping) else node for node in level)
        items = list(itertools.islice(itertools.chain.from_iterable(inner), _MOST_VALUES + 1))
        if (count := count + len(items)) > _MOST_VALUES:
            raise ValueError(
                f"the config holds more than {_MOST_VALUES:,} values; "
                "put layers that are alike in a Repeat"
            )
        if not (level := [item for item in items if isinstance(item, Mapping | list | tuple)]):
            return
    raise ValueError(f"the config nests more than {DEEPEST_NESTING} specs deep; flatten it")


def _read(data: object, place: str, entries: Mapping[str, Any]) -> Any:
    def read(data: object, step: str) -> object:
        return _read(data, place + step, entries)

    if data is None or isinstance(data, bool | int | float | str):
        return data
    if isinstance(data, list | tuple):
        return tuple([read(item, f"[{index}]") for index, item in enumerate(data)])
    with located(place):
        kind, fields = _split(data, entries)
    if kind in registry.PLAIN_TYPES:
        with located(place):
            _check_fields(kind, fields, *[[registry.PLAIN_TYPES[kind]]] * 2)
            if kind == "class":
                classes = [name for name, entry in entries.items() if isinstance(entry, type)]
                return entries[checks.one_of(classes)(fields["name"], "name")]
            if kind == "float":
                return float(checks.one_of(("inf", "-inf", "nan"))(fields["value"], "value"))
            items = {key: read(item, f".items[{key!r}]") for key, item in _items(kind, fields)}
        return items if kind == "dict" else (list if kind == "list" else tuple)(items.values())
    entry = entries[kind]
    is_class = isinstance(entry, type)
    declared = entry._fields if is_class else ()
    with located(f"{place} ({fields['name']!r})" if isinstance(fields.get("name"), str) else place):
        required = [field.name for field in declared if _is_required(field)]
        _check_fields(kind, fields, [field.name for field in declared], required)
    values = {
        field.name: _read_field(fields[field.name], entry, field, f"{place}.{field.name}", entries)
        for field in declared
        if field.name in fields
    }
    with located(place, always=True):
        return entry._from_fields(values) if is_class else entry


def _read_field(
    data: object,
    owner: type,
    field: dataclasses.Field[object],
    place: str,
    entries: Mapping[str, Any],
) -> object:
    def named(name: str) -> object:
        if name not in entries:
            return name
        return entries[name] if owner is select else _read({"type": name}, place, entries)

    if (
        isinstance(data, Mapping)
        and not {"type", "user_type"} & {*data}
        and spelling.takes_pairs(field)
    ):
        data = {key: _read(item, f"{place}[{key!r}]", entries) for key, item in data.items()}
    else:
        data = _read(data, place, entries)
    return spelling.as_meant(data, field, named)


def _split(data: object, entries: Mapping[str, object]) -> tuple[str, dict[str, object]]:
    """A node's type and its fields."""
    if not isinstance(data, Mapping):
        raise TypeError(f"{checks.brief(data)} is not JSON data; write it with jx.to_config")
    version = data.get("format_version", registry.FORMAT_VERSION)
    if type(version) is not int or not 1 <= version <= registry.FORMAT_VERSION:
        raise ValueError(
            f"format_version is {checks.brief(version)}, but this release reads "
            f"{registry.FORMAT_VERSION}; upgrade jaxnet_init if a later one wrote the config"
        )
    key = "type" if data.get("user_type") is None else "user_type"
    if key not in data:
        raise ValueError(f'there is no "type" among {listing(list(data))}; add one, like "Dense"')
    kind = checks.text(data[key], key)
    if kind not in entries and kind not in registry.PLAIN_TYPES:
        raise ValueError(
            f"{key} is {checks.brief(kind)}, which is neither built in nor added by jx.register; "
            + suggest(kind, entries)
        )
    return kind, {name: item for name, item in data.items() if name not in registry.RESERVED_KEYS}


def _check_fields(
    kind: str, fields: Collection[str], known: Collection[str], required: Collection[str]
) -> None:
    if unknown := [name for name in fields if name not in known]:
        name = unknown[0]
        raise ValueError(f"{kind} has no field {checks.brief(name)}; {suggest(name, known)}")
    if missing := [name for name in required if name not in fields]:
        raise ValueError(f"{kind} lacks {listing(missing)}; add what is missing")


def _items(kind: str, fields: Mapping[str, object]) -> list[tuple[int | str, object]]:
    """A plain collection's items, with their keys or indices."""
    items = fields["items"]
    if isinstance(items, Mapping) and kind == "dict":
        return list(items.items())
    if not isinstance(items, list | tuple):
        raise TypeError(f"items is {checks.brief(items)}; pass a {kind}")
    if kind != "dict":
        return list(enumerate(items))
    keys = [pair[0] for pair in items if isinstance(pair, list | tuple) and len(pair) == 2]
    if len({key for key in keys if isinstance(key, int | str)}) != len(items):
        raise TypeError(f"items is {checks.brief(items)}; pass [key, value] pairs, each key once")
    return list(items)


def _is_required(field: dataclasses.Field[object]) -> bool:
    return field.default is field.default_factory is dataclasses.MISSING
