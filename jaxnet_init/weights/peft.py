"""Adapters as PEFT stores them. Each is named and laid out by the tensor of its kernel."""

import collections
import math
from collections.abc import Mapping, Sequence

import numpy as np

from jaxnet_init.base.errors import listing
from jaxnet_init.base.host import all_finite
from jaxnet_init.base.runtime import working_dtype
from jaxnet_init.base.types import PyTree, Shape
from jaxnet_init.weights.adapters import Adapter, Share, shares, sides
from jaxnet_init.weights.peft_config import config_text, mismatches, read_config, scale_of
from jaxnet_init.weights.sources import Tensor, canonical

_PREFIX = "base_model.model."
_LEAVES = {
    "lora_a": "lora_A.weight",
    "lora_b": "lora_B.weight",
    "lora_magnitude": "lora_magnitude_vector",
}

type _Members = Sequence[tuple[Adapter, Share]]


def write(
    adapters: Sequence[Adapter], values: Mapping[str, np.ndarray]
) -> tuple[dict[str, np.ndarray], str]:
    """PEFT's tensors, and the text of its config. Parts that share a module add up their ranks."""
    modules = collections.defaultdict(list)
    for adapter in adapters:
        for share in shares(adapter):
            modules[share.module].append((adapter, share))
    tensors: dict[str, np.ndarray] = {}
    for module, members in modules.items():
        _check_expressible(module, members)
        tensors |= dict(zip(_names(module), _of_module(members, values), strict=False))
    ranks = {module: len(tensors[_names(module)[0]]) for module in modules}
    alphas = {module: own[0][0].lora._scale * ranks[module] for module, own in modules.items()}
    return tensors, config_text(adapters, ranks, alphas)


def _of_module(members: _Members, values: Mapping[str, np.ndarray]) -> list[np.ndarray]:
    """A, B and any magnitudes."""
    first, (outputs, *inputs) = members[0][0], members[0][1].shape
    total, dtype = sum(each.lora.rank for each, _ in members), values[first.paths[0]].dtype
    a, b = np.zeros((total, math.prod(inputs)), dtype), np.zeros((outputs, total), dtype)
    lengths, start = np.zeros(outputs, dtype), 0
    for adapter, share in members:
        own_a, own_b, *magnitude = _views(adapter, share, values)
        own, start = slice(start, start + len(own_b)), start + len(own_b)
        a[own, share.columns] = own_a.T
        b[share.rows, own] = own_b.T[share.units] * (adapter.lora._scale / first.lora._scale)
        lengths[share.rows] = magnitude[0][share.units] if magnitude else 0
    window = [1] * (len(inputs) - 1)
    lengths = lengths.reshape(1, outputs, *window) if window else lengths
    return [a.reshape(total, *inputs), b.reshape(outputs, total, *window), lengths][
        : len(first.paths)
    ]


def _check_expressible(module: str, members: _Members) -> None:
    """PEFT finds singular vectors and lengths for a module as a whole."""
    (adapter, share), covered = members[0], sum(len(share.rows) for _, share in members)
    is_same = len(share.rows) == share.shape[0] == math.prod(sides(adapter.kernel)[1])
    lacks_lengths = adapter.lora.dora and covered < share.shape[0]
    if lacks_lengths or (adapter.lora.init == "pissa" and not is_same):
        raise ValueError(
            f"PEFT has no such adapter for {module!r}, which is fused or split otherwise than "
            f"{adapter.path}; export the merged weights with layout='torch'"
        )


def read(
    adapters: Sequence[Adapter],
    tensors: Sequence[Tensor],
    file: str | None,
    shapes: Mapping[str, Shape],
) -> dict[str, np.ndarray]:
    """The adapters' arrays by path. `file` has the config beside it, or is the folder of both."""
    config, problems = read_config(file), list[str]()
    held = {canonical(tensor.name).replace(".default.", "."): tensor for tensor in tensors}
    values = {at: np.zeros(shapes[at], np.float32) for each in adapters for at in each.paths}
    used: set[str] = set()
    for adapter in adapters:
        problems += mismatches(adapter, config)
        filled: dict[tuple[Shape, int], np.ndarray] = {}
        for share in shares(adapter):
            used.update(names := _names(share.module)[: len(adapter.paths)])
            if missing := [name for name in names if name not in held]:
                problems.append(
                    f"{adapter.path} needs {missing[0]!r}, which is missing; narrow LoRA's where="
                )
            elif fault := _take(
                adapter, share, [np.asarray(held[n].read()) for n in names], config, values, filled
            ):
                problems.append(f"{adapter.path} {fault}")
    if left := [tensor.name for name, tensor in held.items() if name not in used]:
        problems.append(f"nothing takes {listing(left)}; widen LoRA's where=, or set its dora=")
    if problems:
        raise ValueError(
            "the adapter does not fit the spec:"
            + "".join(f"\n  - {p}" for p in dict.fromkeys(problems))
        )
    return values


def _take(
    adapter: Adapter,
    share: Share,
    tensors: Sequence[np.ndarray],
    config: Mapping[str, PyTree],
    values: Mapping[str, np.ndarray],
    filled: dict[tuple[Shape, int], np.ndarray],
) -> str | None:
    """Copy one share into `values`, or say why it does not fit."""
    (outputs, *inputs), rank = share.shape, adapter.lora.rank
    a, b, *lengths = (tensor.astype(working_dtype(tensor.dtype)) for tensor in tensors)
    if (
        a.shape[1:] != tuple(inputs)
        or b.shape[:2] != (outputs, len(a))
        or any(n.size != outputs for n in lengths)
    ):
        return f"is {share.shape} in {share.module!r}, whose factors are {a.shape} and {b.shape}"
    if not all(map(all_finite, tensors)):
        return f"gets NaN or infinity from {share.module!r}; load an earlier checkpoint"
    total, b = len(a), b.reshape(outputs, -1)[share.rows]
    live = np.argsort(~b.any(0), kind="stable")[:rank] if total > rank else np.arange(total)
    if total < rank or np.count_nonzero(b.any(0)) > rank:
        return f"has rank {rank}, but {share.module!r} has {total}; give LoRA that rank"
    a = a.reshape(total, -1)[live][:, share.columns].T
    if not np.array_equal(filled.setdefault((share.at, share.part), a), a):
        return f"is one layer, where {share.module!r} and its neighbours have an adapter each"
    own_a, own_b, *magnitude = _views(adapter, share, values)
    own_a[...] = a
    own_b[:, share.units] = b[:, live].T * (
        scale_of(config, share.module, total, adapter) / adapter.lora._scale
    )
    for own, theirs in zip(magnitude, lengths, strict=True):
        own[share.units] = theirs.ravel()[share.rows]
    return None


def _views(adapter: Adapter, share: Share, values: Mapping[str, np.ndarray]) -> list[np.ndarray]:
    """A of the share's part as (inputs, rank), B as (rank, units), and any magnitudes."""
    rank = adapter.lora.rank
    a, b, *more = (values[path][share.at] for path in adapter.paths)
    a = a.reshape(len(share.columns), -1, rank)[:, share.part]
    return [a, b.reshape(rank, -1), *(each.reshape(-1) for each in more)]


def _names(module: str) -> list[str]:
    return [f"{_PREFIX}{module}.{leaf}".replace("..", ".") for leaf in _LEAVES.values()]
