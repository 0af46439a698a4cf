"""Measure every layer's output and its gradient in an ordinary backward pass.

Each layer gets a probe: a small array that nothing reads, whose "gradient" is the measurements. So
they leave a scan or a `remat` as any gradient does, and no activation has to be kept for them.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from jaxnet_init.containers.branches import Parallel, Residual
from jaxnet_init.containers.repeat import Repeat
from jaxnet_init.containers.sequential import Sequential
from jaxnet_init.core import masks
from jaxnet_init.core.outline import Node
from jaxnet_init.core.param import Param
from jaxnet_init.core.spec import Layer, Wrapper, innermost
from jaxnet_init.reports import measures

FIELDS = (*measures.OF_OUTPUTS, "grad_mean_abs")


class Place(NamedTuple):
    """A layer that holds no other, and what lies around it, outermost first.

    Attributes:
        branch: the path of the nearest branch around it that is added to another, or None.
    """

    node: Node
    wrappers: tuple[Wrapper, ...]
    repeats: tuple[Node, ...]
    branch: str | None

    @property
    def stack(self) -> tuple[int, ...]:
        return tuple(repeat.spec.n for repeat in self.repeats)


def places(node: Node, around: Place | None = None) -> Iterator[Place]:
    """Every layer that gets a row, in declaration order."""
    here, spec = (around or Place(node, (), (), None))._replace(node=node), node.spec
    if isinstance(spec, Wrapper):
        repeats = (*here.repeats, node) if isinstance(spec, Repeat) else here.repeats
        here = here._replace(wrappers=(*here.wrappers, spec), repeats=repeats)
    elif _is_row(node):
        yield here
        return
    is_sum = isinstance(spec, Parallel) and spec.merge in ("add", "mean")
    for name, child in node.children.items():
        is_branch = is_sum or (isinstance(spec, Residual) and name == "body")
        yield from places(child, here._replace(branch=child.path) if is_branch else here)


def _is_row(node: Node) -> bool:
    if not isinstance(node.spec, Layer) or isinstance(node.spec, Sequential):
        return isinstance(node.spec, Param)
    return not any(isinstance(innermost(child.spec), Layer) for child in node.children.values())


@dataclasses.dataclass(eq=False)
class Log:
    """What is learnt while tracing.

    Attributes:
        shapes: each layer's output shapes, in the order of first calls.
        is_plain: whether every output is one array of floats, of one shape and with no mask.
    """

    shapes: dict[str, list[tuple[int, ...]]] = dataclasses.field(default_factory=dict)
    is_plain: bool = True

    def note(self, path: str, output: Any, mask: masks.Mask) -> None:
        shapes = [jnp.shape(y) for y in jax.tree.leaves(output)]
        is_array = isinstance(output, jax.Array) and is_real(output)
        self.is_plain &= (
            self.shapes.setdefault(path, shapes) == shapes and is_array and mask is None
        )


class Copy(NamedTuple):
    """A probe that takes the arrays themselves, to be measured later."""

    output: Any
    grad: Any
    calls: Any


def is_real(array: Any) -> bool:
    """Whether it holds any values, and those are real floats."""
    return bool(array.size and jnp.issubdtype(array.dtype, jnp.floating))


@functools.partial(jax.tree_util.register_dataclass, data_fields=["arrays"], meta_fields=["log"])
@dataclasses.dataclass(frozen=True)
class Probes:
    """A `Context`'s observer. Without arrays it only keeps the log."""

    arrays: dict[str, Any]
    log: Log

    def inside(self, node: Node) -> Self:
        paths = (place.node.path for place in places(node))
        return type(self)({at: self.arrays[at] for at in paths if at in self.arrays}, self.log)

    def observe(self, node: Node, earlier: Any, output: Any, mask: masks.Mask) -> Any:
        if not _is_row(node):
            # A user's container may stop a gradient, and with it the measurements before it.
            is_ours = node.spec._is_built_in
            return output if is_ours or not self.arrays else _tap(output, None, earlier, None)
        self.log.note(node.path, output, mask)
        if node.path not in self.arrays:
            return output
        may_stop = not (
            node.spec._is_built_in and isinstance(getattr(node.spec, "function", ""), str)
        )
        return _tap(output, self.arrays[node.path], earlier if may_stop else None, mask)


def first_array(tree: Any) -> jax.Array | None:
    """What is measured of an output that has several arrays: the first one of floats."""
    floats = (a for a in jax.tree.leaves(tree) if jnp.issubdtype(jnp.result_type(a), jnp.inexact))
    return next(floats, None)


def fitting(mask: masks.Mask, y: jax.Array) -> masks.Mask:
    """The mask, if it covers leading axes of `y`."""
    return mask if masks.fits(mask, y) else None


@jax.custom_vjp
def _tap(output: Any, probe: Any, earlier: Any, mask: masks.Mask) -> Any:
    """`output`. It takes `earlier` so that the backward pass gets there, whatever lies between."""
    return output


def _tap_forward(output: Any, probe: Any, earlier: Any, mask: masks.Mask) -> tuple[Any, Any]:
    if probe is None or (y := first_array(output)) is None:
        return output, (None, None, earlier)
    if isinstance(probe, Copy):
        return output, (Copy(y.astype(probe.output.dtype), None, None), None, earlier)
    mask = fitting(mask, y)
    return output, (measures.of_output(y, mask).astype(probe.dtype), mask, earlier)


def _tap_backward(kept: Any, cotangent: Any) -> tuple[Any, ...]:
    seen, mask, earlier = kept
    if isinstance(seen, Copy):
        dtype = seen.output.dtype
        seen = Copy(seen.output, cotangent.astype(dtype), jnp.ones((), dtype))
    elif seen is not None:
        size = measures.mean_abs(first_array(cotangent), mask).astype(seen.dtype)
        seen = jnp.concatenate([seen, size[None], jnp.ones(1, seen.dtype)])  # 1 counts the calls
    zeros = jax.tree.map(lambda a: None if first_array(a) is None else jnp.zeros_like(a), earlier)
    return cotangent, seen, zeros, None


_tap.defvjp(_tap_forward, _tap_backward)
