"""Layers run one after another."""

import functools
from typing import Any

from jaxnet_init.base.values import leaf
from jaxnet_init.core.context import Context
from jaxnet_init.core.paths import name_siblings
from jaxnet_init.core.spec import Layer, Spec, as_module, innermost


def _as_layers(value: Any, name: str) -> tuple[Spec, ...]:
    return tuple(as_module(layer, f"layer {index}") for index, layer in enumerate(value))


class Sequential(Layer):
    """Feed each layer's output to the next.

    An unnamed layer is called by its type and a count of the unnamed siblings of that type, so
    adding a dropout renames nothing.

    >>> jx.weight_keys(jx.Sequential(jx.Dense(4, 4), jx.Activation("selu"), jx.Dense(4, 2)))
    ['dense_0/kernel', 'dense_1/kernel']
    """

    layers: tuple[Spec, ...] = leaf(check=_as_layers)

    def __init__(self, *layers: Spec, name: str | None = None) -> None:
        vars(self).update(layers=layers, name=name)
        self.__post_init__()

    def check(self) -> None:
        self.parts()

    def parts(self) -> dict[str, Spec]:
        return dict(zip(self._names, self.layers, strict=True))

    def forward(self, params: Any, x: Any, ctx: Context) -> Any:
        for name in self._names:
            x = ctx.call(name, params, x)
        return x

    @functools.cached_property
    def _names(self) -> list[str]:
        return name_siblings((layer.name, type(innermost(layer))) for layer in self.layers)

    def _arguments(self, skip: str | None = None) -> list[str]:
        return [*map(repr, self.layers), *super()._arguments(skip="layers")]
