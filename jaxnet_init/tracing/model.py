"""A function of parameters and inputs, traced, with the origin of every variable."""

import enum
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxnet_init.base import checks
from jaxnet_init.core.trees import leaf_paths
from jaxnet_init.tracing.graph import Graph, Op, Var, Walker, trace

PRODUCTS = ("dot_general", "conv_general_dilated")


class Origin(enum.IntEnum):
    """The most that a variable depends on."""

    CONSTANT = 0
    PARAMETERS = 1
    DATA = 2


class Arrays:
    """The arrays in a pytree, apart from leaves such as flags and functions, which stay static."""

    def __init__(self, tree: Any) -> None:
        self.leaves, self.structure = jax.tree.flatten(tree)
        kinds = (*checks.ARRAY_TYPES, jax.ShapeDtypeStruct)
        self.positions = [i for i, leaf in enumerate(self.leaves) if isinstance(leaf, kinds)]
        self.arrays = [self.leaves[position] for position in self.positions]

    def rebuild(self, arrays: Sequence[Any]) -> Any:
        """The tree with other arrays."""
        new = dict(zip(self.positions, arrays, strict=True))
        leaves = [new.get(position, old) for position, old in enumerate(self.leaves)]
        return jax.tree.unflatten(self.structure, leaves)


def check_function(fn: Any) -> None:
    """Refuse what is not a forward pass."""
    if hasattr(fn, "init") and hasattr(fn, "apply"):
        raise TypeError(f"fn is the model {type(fn).__name__} itself; pass model.apply")
    if isinstance(fn, getattr(sys.modules.get("flax.nnx"), "Module", ())):
        raise TypeError(
            f"fn is the model {type(fn).__name__} itself; "
            "pass lambda model, x: model(x), and the model as its parameters"
        )
    if not callable(fn):
        raise TypeError(f"fn is {checks.brief(fn)}; pass a function of (params, *inputs)")


class Model:
    """`fn(params, *args)` as a graph.

    Attributes:
        indices: for the path of each array of floats in `params`, its place among the arrays.
    """

    def __init__(
        self, fn: Callable[..., Any], params: Any, args: Sequence[Any], walker: Walker | None = None
    ) -> None:
        check_function(fn)
        self.params, self.args = Arrays(params), Arrays(args)
        paths = leaf_paths(params)
        self.indices: dict[str, int] = {}
        for index, position in enumerate(self.params.positions):
            is_float = jnp.issubdtype(self.params.arrays[index].dtype, jnp.inexact)
            if is_float and self.indices.setdefault(paths[position], index) != index:
                raise ValueError(f"two leaves have the path {paths[position]!r}; rename one")
        if not self.indices:
            raise ValueError(
                f"params is {checks.brief(params)}, with no array of floats; "
                "pass the parameters second, and the inputs after them"
            )

        def flat(params: list[Any], args: list[Any]) -> list[Any]:
            return Arrays(fn(self.params.rebuild(params), *self.args.rebuild(args))).arrays

        jaxpr = trace(flat, self.params.arrays, self.args.arrays).jaxpr
        self.graph = (walker or Walker()).graph(jaxpr)
        self._origins = {self.var(path): Origin.PARAMETERS for path in self.indices}
        for var in self.graph.inputs[len(self.params.arrays) :]:
            if not var.is_key:
                self._origins[var] = Origin.DATA
        self._spread(self.graph)

    def var(self, path: str) -> Var:
        """The parameter at this path."""
        return self.graph.inputs[self.indices[path]]

    def origin(self, *variables: Var) -> Origin:
        origins = (self._origins.get(var, Origin.CONSTANT) for var in variables)
        return max(origins, default=Origin.CONSTANT)

    def with_params(self, changed: dict[str, Any]) -> Any:
        """The tree of parameters, with other arrays at these paths."""
        new = {self.indices[path]: array for path, array in changed.items()}
        return self.params.rebuild([new.get(i, old) for i, old in enumerate(self.params.arrays)])

    def _spread(self, graph: Graph) -> None:
        for op in graph.ops:
            if op.bodies:
                self._spread_inside(op)
                continue
            origins = [self.origin(var) for var in op.inputs]
            # A layer's output is a signal, even if its input is a constant such as a first state.
            is_layer = op.name in (*PRODUCTS, "gather") and origins.count(Origin.PARAMETERS) == 1
            origin = Origin.DATA if is_layer else self.origin(*op.inputs)
            self._origins.update(dict.fromkeys(op.outputs, origin))

    def _spread_inside(self, op: Op) -> None:
        for body in op.bodies:
            for inner, outer in zip(body.inputs[::-1], op.inputs[::-1], strict=False):
                self._origins[inner] = self.origin(outer)
            # A carry takes on the origin of what the step before gave it.
            while True:
                self._spread(body)
                fed = zip(op.carries(), body.outputs, strict=False)
                risen = {c: self.origin(y) for c, y in fed if self.origin(y) > self.origin(c)}
                if not risen:
                    break
                self._origins.update(risen)
        for index, var in enumerate(op.outputs):
            self._origins[var] = self.origin(*(body.outputs[index] for body in op.bodies))
