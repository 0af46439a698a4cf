"""From a spec to plain data."""

import math
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from jaxnet_init.base import checks
from jaxnet_init.base.values import HeldFunction, HeldPath, Value, show
from jaxnet_init.core.foreign import Foreign
from jaxnet_init.core.paths import join
from jaxnet_init.core.spec import Layer, Spec, Wrapper, as_spec
from jaxnet_init.factory import registry


def to_config(spec: Spec) -> dict[str, Any]:
    """Write a spec, an initializer or a constraint as data that `json.dumps` accepts.

    Every field that is not None is written, so a config does not depend on defaults. What cannot
    be written, such as an array or an unregistered function, is an error with its path.

    Args:
        spec: what to write.

    >>> jx.to_config(jx.Activation("relu"))
    {'format_version': 1, 'type': 'Activation', 'function': 'relu'}
    """
    spec = spec if isinstance(spec, Value) else as_spec(spec, "spec")
    data = _Writer().write(spec, "")
    data = {"type": "tuple", "items": data} if isinstance(data, list) else data
    return {"format_version": registry.FORMAT_VERSION, **data}


class _Writer:
    def __init__(self) -> None:
        self.names = registry.names()

    def write(self, value: Any, path: str) -> Any:
        value = value.function if isinstance(value, HeldFunction) else value
        value = value.path if isinstance(value, HeldPath) else value
        value = value.item() if checks.is_concrete(value) and not value.ndim else value
        if type(value) is float and not math.isfinite(value):
            return {"type": "float", "value": str(value)}
        if value is None or type(value) in (bool, int, float, str):
            return value
        if type(value) in (tuple, list):
            items = [self.write(item, join(path, str(index))) for index, item in enumerate(value)]
            return items if type(value) is tuple else {"type": "list", "items": items}
        if isinstance(value, Mapping) and all(type(key) in (str, int) for key in value):
            pairs = [[key, self.write(item, join(path, str(key)))] for key, item in value.items()]
            # JSON would turn integer keys into strings.
            has_text_keys = all(isinstance(key, str) for key in value)
            return {"type": "dict", "items": dict(map(tuple, pairs)) if has_text_keys else pairs}
        if isinstance(value, Value) and type(value) in self.names:
            return self._write_fields(value, path)
        if isinstance(value, type) and value in self.names:
            return {"type": "class", "name": self.names[value]}
        is_named = callable(value) and not isinstance(value, type) and isinstance(value, Hashable)
        if is_named and value in self.names:
            return {"type": self.names[value]}
        raise ValueError(f"{path or 'the spec'}: {_refusal(value)}")

    def _write_fields(self, value: Value, path: str) -> dict[str, object]:
        config: dict[str, object] = {"type": self.names[type(value)]}
        for field in value._fields:
            item = getattr(value, field.name)
            if isinstance(item, np.dtype) and field.metadata.get("check") is checks.dtype:
                config[field.name] = item.name
            elif item is not None or field.default is not None:
                config[field.name] = self._write_field(value, field.name, item, path)
        return config

    def _write_field(self, owner: Value, name: str, item: object, path: str) -> object:
        """Write a field under the path that parameters inside it have."""
        if isinstance(owner, Wrapper) and name == "layer":
            return self.write(item, path)
        if isinstance(owner, Layer) and type(item) is tuple:
            parts = {id(part): name for name, part in reversed(list(owner.parts().items()))}
            return [self.write(each, join(path, parts.get(id(each), name))) for each in item]
        is_inside_a_field = not isinstance(owner, Layer | Wrapper) and path
        return self.write(item, path if is_inside_a_field else join(path, name))


def _refusal(value: object) -> str:
    if isinstance(value, Foreign):
        return "an adopted model has no config; store its parameters, and adopt it again"
    if isinstance(value, checks.ARRAY_TYPES):
        return (
            f"a config cannot hold the array {checks.brief(value)}, as in supplied(array); "
            "leave it out of the spec, and store it with the parameters"
        )
    if isinstance(value, Value) or (isinstance(value, type) and issubclass(value, Value)):
        kind = (value if isinstance(value, type) else type(value)).__name__
        return f'the class {kind} is not registered; decorate it with @jx.register("{kind}")'
    if callable(value) and not isinstance(value, type):
        return (
            f"a config cannot hold the function {show(value)}; use a built-in activation's name or "
            'one of jx.initializers, or decorate it with @jx.register("a name")'
        )
    return f"a config cannot hold {checks.brief(value)}; use numbers, strings, tuples and specs"
