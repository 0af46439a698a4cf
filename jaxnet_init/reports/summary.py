"""What a spec holds, layer by layer. Nothing is allocated."""

import dataclasses
import re
from collections.abc import Iterator, Sequence

import jax
import numpy as np
from jax.typing import DTypeLike

from jaxnet_init.base import checks, tables
from jaxnet_init.base.errors import located
from jaxnet_init.base.types import PyTree, Shape
from jaxnet_init.containers.repeat import Repeat
from jaxnet_init.core.foreign import Foreign
from jaxnet_init.core.node import Node, Table
from jaxnet_init.core.outline import Outline
from jaxnet_init.core.param import WEIGHT_ROLES, Param
from jaxnet_init.core.queries import resolve
from jaxnet_init.core.spec import Spec, Wrapper, as_module
from jaxnet_init.graph.layers import find_layers
from jaxnet_init.graph.reading import Reading
from jaxnet_init.graph.traced import trace_call
from jaxnet_init.layers.activation import Activation
from jaxnet_init.layers.embedding import Embedding

_HEADERS = ("layer / parameter", "type / initializer", "shape", "fan_in", "fan_out", "count")
_FACTORS = ("spread ×", "rate ×")
_LONGEST_INIT = 48


@dataclasses.dataclass(frozen=True, repr=False)
class Summary:
    """A table of layers and parameters, with the counts of elements and the bytes of them all."""

    _table: tables.Table
    _wrappers: str
    trainable: int
    frozen: int
    statistics: int
    bytes: int

    def text(self, *, fold: bool = True) -> str:
        """The table and the totals."""
        return f"{self._table.text(fold=fold)}\n\n{self._totals()}"

    def __repr__(self) -> str:
        return self.text()

    def _repr_html_(self) -> str:
        return tables.page(self._table.html(), tables.paragraph(self._totals()))

    def _totals(self) -> str:
        power = min(max(len(str(self.bytes)) - 1, 0) // 3, 4)
        size = f" ({self.bytes / 1000**power:.1f} {' kMGT'[power]}B)" if power else ""
        state = f", and {self.statistics:,} statistics" if self.statistics else ""
        return (
            f"{self.trainable + self.frozen:,} parameters: {self.trainable:,} trainable, "
            f"{self.frozen:,} frozen{state}. {self.bytes:,} bytes{size}."
            + (f" All of it is in {self._wrappers}." if self._wrappers else "")
        )


def summary(
    spec: Spec, input_shape: PyTree = None, *, dtype: DTypeLike | None = None, **inputs: PyTree
) -> Summary:
    """List a spec's layers, wrappers, shapes, initializers, fans, counts and bytes.

    Args:
        spec: any spec.
        input_shape: with the batch axis, or any pytree of `jax.ShapeDtypeStruct`s. It adds
            output shapes.
        dtype: as for `init`.
        inputs: the side inputs that the spec reads, as arrays or `jax.ShapeDtypeStruct`s.

    >>> report = jx.summary(jx.Sequential(jx.Frozen(jx.Dense(4, 8)), jx.Dense(8, 2)), (32, 4))
    >>> report.trainable, report.frozen, report.bytes
    (18, 40, 232)
    """
    outline = Outline(spec, "named")
    table, found = resolve(outline.root.table, dtype), list(_listed(outline.root, ()))
    outputs = (
        {} if input_shape is None else _output_shapes(outline, table, found, input_shape, inputs)
    )
    outer = found[0][1][: outline.root.wrappers] if found else ()
    types = {node.path: _type(node.spec, wrappers[len(outer) :]) for node, wrappers in found}
    owned: dict[str, list[str]] = {path: [] for path in types}
    for path, param, like, _ in outline.root.sites():
        owner = path.rpartition("/")[0] if param.is_adopted else path
        if param.is_adopted and like is not None:
            types.setdefault(owner, type(like).__name__)
        while owner and owner not in owned and not param.is_adopted:
            owner = owner.rpartition("/")[0]
        owned.setdefault(owner, []).append(path)
    rows = []
    for layer, paths in owned.items():
        if layer not in table:  # a bare Param is its own row
            shapes = ", ".join(map(str, outputs.get(layer, ())))
            rows.append([layer, types.get(layer, ""), shapes, "", "", ""])
        for path in paths:
            name = path if path == layer else f"  {path.removeprefix(layer).lstrip('/')}"
            rows.append([name, *_cells(table[path])])
    has_factors = any(param._factors for param in table.values())
    headers = _HEADERS + _FACTORS * has_factors
    rows = [(row + [""] * len(_FACTORS))[: len(headers)] for row in rows]
    params = [table[path] for path in outline.params]
    statistics = [table[path] for path in outline.statistics]
    return Summary(
        tables.Table(headers, rows, 3),
        _around(outer),
        trainable=sum(param.size for param in params if not param.frozen),
        frozen=sum(param.size for param in params if param.frozen),
        statistics=sum(param.size for param in statistics),
        bytes=sum(param.size * param.dtype.itemsize for param in params + statistics),
    )


type _Listed = tuple[Node, tuple[Wrapper, ...]]


def _listed(node: Node, wrappers: tuple[Wrapper, ...]) -> Iterator[_Listed]:
    """Each layer that holds no other, and each bare Param, with its wrappers, outermost first."""
    if node.is_leaf or isinstance(node.spec, Param | Foreign):
        yield node, wrappers
        return
    for child in node.children.values():
        yield from _listed(child, (*wrappers, node.spec) if node.wrappers else wrappers)


def _output_shapes(
    outline: Outline, table: Table, found: list[_Listed], given: PyTree, inputs: dict[str, PyTree]
) -> dict[str, tuple[Shape, ...]]:
    with located("summary"):
        spec = as_module(outline.root.spec, "spec")
        if not any(getattr(leaf, "ndim", 0) for leaf in jax.tree.leaves(given)):
            takes_ids = any(isinstance(node.spec, Embedding) for node, _ in found[:1])
            shape = checks.shape(given, "input_shape")
            given = jax.ShapeDtypeStruct(shape, np.int32 if takes_ids else np.float32)
    params, state = (
        {at: jax.ShapeDtypeStruct(table[at].shape, table[at].dtype) for at in paths}
        for paths in (outline.params, outline.statistics)
    )
    abstract = {path: each for path, each in outline.others.items() if each is not None}
    params = outline.nest(params | abstract)
    with jax.numpy_dtype_promotion("standard"):  # only shapes matter
        signature = trace_call(spec, params, [given], {"state": state, **inputs}).signature
    return {layer.path: layer.shapes for layer in find_layers(Reading(signature).uses)}


def _type(spec: Spec, wrappers: Sequence[Wrapper]) -> str:
    name = repr(spec.replace(name=None)) if isinstance(spec, Activation) else type(spec).__name__
    return " in ".join(filter(None, [name, _around(wrappers)]))


def _around(wrappers: Sequence[Wrapper]) -> str:
    names = (f"Repeat×{w.n}" if isinstance(w, Repeat) else type(w).__name__ for w in wrappers[::-1])
    return ", ".join(names)


def _cells(param: Param) -> list[str]:
    if not param.is_stored:
        return [
            f"  tied to {param.tie.to}" if param.tie else "  derived",
            str(param.shape),
            "",
            "",
            "0",
        ]
    init = re.sub(r"\d+\.\d{5,}(e-\d+)?", lambda n: f"{float(n[0]):.4g}", repr(param.init))
    fans = param.fans() if param.role in WEIGHT_ROLES else (None, None)
    shown = ("" if fan is None else f"{fan:,.2f}".rstrip("0").rstrip(".") for fan in fans)
    init = " ".join(init.split())
    init = init if len(init) <= _LONGEST_INIT else f"{init[: _LONGEST_INIT - 3]}..."
    factors = (param._factors.spread, param._factors.rate) if param._factors else ()
    counts = f"{param.size:,}", *(f"{factor:.3g}" for factor in factors)
    return [f"  {init}", str(param.shape), *shown, *counts]
