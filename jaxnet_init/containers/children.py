"""Layers given by position, and the names that they get."""

from jaxnet_init.base import checks
from jaxnet_init.core.paths import name_siblings
from jaxnet_init.core.spec import Spec, as_module, innermost, name_of


def as_layers(value: object, name: str) -> tuple[Spec, ...]:
    """Check a sequence of layers."""
    if not isinstance(value, tuple | list):
        raise TypeError(f"{name} is {checks.brief(value)}; pass a list of layers")
    return tuple(as_module(layer, f"layer {index}") for index, layer in enumerate(value))


def by_name(layers: tuple[Spec, ...]) -> dict[str, Spec]:
    """Each layer under its own name, or else under its type and a count."""
    names = name_siblings((name_of(layer), type(innermost(layer))) for layer in layers)
    return dict(zip(names, layers, strict=True))
