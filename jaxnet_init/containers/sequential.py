"""Layers run one after another."""

import functools

from jaxnet_init.base.types import PyTree
from jaxnet_init.base.values import leaf
from jaxnet_init.containers.children import as_layers, by_name
from jaxnet_init.core.context import Context
from jaxnet_init.core.spec import Layer, Spec
from jaxnet_init.core.wiring import Signal, Through


class Sequential(Layer):
    """Feed each layer's output to the next.

    An unnamed layer is called by its type and a count of the unnamed siblings of that type, so
    adding a dropout renames nothing.

    Attributes:
        layers: the layers in order, each as an argument of its own.

    >>> jx.weight_keys(jx.Sequential(jx.Dense(4, 4), jx.Activation("selu"), jx.Dense(4, 2)))
    ['dense_0/kernel', 'dense_1/kernel']
    """

    is_container = True

    layers: tuple[Spec, ...] = leaf(check=as_layers)

    def __init__(self, *layers: Spec, name: str | None = None) -> None:
        vars(self).update(layers=layers, name=name)
        self.__post_init__()

    def check(self) -> None:
        self.parts()

    def parts(self) -> dict[str, Spec]:
        return dict(self._children)

    def wire(self, x: Signal, through: Through) -> Signal:
        return functools.reduce(lambda x, name: through(name, x), self._children, x)

    def forward(self, params: PyTree, x: PyTree, ctx: Context) -> PyTree:
        for name in self._children:
            x = ctx.replace(mask=ctx.output_mask).call(name, params, x)
            if ctx.effects.ended_time and ctx.has_cache:
                ctx = ctx.without_cache()
        return x

    @functools.cached_property
    def _children(self) -> dict[str, Spec]:
        return by_name(self.layers)

    def _arguments(self, skip: str | None = None) -> list[str]:
        return [*map(repr, self.layers), *super()._arguments(skip="layers")]
