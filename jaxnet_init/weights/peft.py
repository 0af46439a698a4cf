"""Adapters as PEFT stores them. Each is named and laid out by the tensor of its kernel."""

import collections
import math
import re
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from jaxnet_init.base import checks
from jaxnet_init.base.errors import listing, refuse_all
from jaxnet_init.base.host import all_finite
from jaxnet_init.base.runtime import working_dtype
from jaxnet_init.base.types import Shape
from jaxnet_init.weights.adapters import Adapter, Share, matrix_shape, shares
from jaxnet_init.weights.peft_config import Config, config_text
from jaxnet_init.weights.sources import Tensor, canonical

_PREFIX = "base_model.model."
_LEAVES = ("lora_A.weight", "lora_B.weight", "lora_magnitude_vector")
# A live model's `state_dict` has the adapter's own name too, which a saved file leaves out.
_ADAPTER_NAME = re.compile(r"(?<=lora_[AB])\.default|(?<=lora_magnitude_vector)\.default\.weight")

type _Members = Sequence[tuple[Adapter, Share]]


def write(
    adapters: Sequence[Adapter], values: Mapping[str, np.ndarray]
) -> tuple[dict[str, np.ndarray], str]:
    """PEFT's tensors, and the text of its config. Parts that share a module add up their ranks."""
    modules, tensors = _by_module(adapters), dict[str, np.ndarray]()
    for module, members in modules.items():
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
    factors = [a.reshape(total, *inputs), b.reshape(outputs, total, *window)]
    return [*factors, lengths] if first.lora.dora else factors


def _by_module(adapters: Sequence[Adapter]) -> dict[str, _Members]:
    modules = collections.defaultdict(list)
    for adapter in adapters:
        for share in shares(adapter):
            modules[share.module].append((adapter, share))
    for module, members in modules.items():
        _check_expressible(module, members)
    return dict(modules)


def _check_expressible(module: str, members: _Members) -> None:
    """PEFT finds singular vectors and lengths for a module as a whole."""
    adapter, share = members[0]
    is_same = len(share.rows) == share.shape[0] == matrix_shape(adapter.kernel)[1]
    repair = "exchange the merged weights instead, with layout='torch'"
    if adapter.lora.init == "pissa" and len(share.shape) > 2:
        raise ValueError(f"PEFT has no PiSSA for a convolution such as {module!r}; {repair}")
    lacks_lengths = adapter.lora.dora and len(_other_rows(members))
    if lacks_lengths or (adapter.lora.init == "pissa" and not is_same):
        raise ValueError(
            f"PEFT has no such adapter for {module!r}, which is fused or split otherwise than "
            f"{adapter.path}; {repair}"
        )


def _other_rows(members: _Members) -> np.ndarray:
    """The module's outputs that have no adapter here."""
    covered = np.concatenate([share.rows for _, share in members])
    return np.setdiff1d(np.arange(members[0][1].shape[0]), covered)


def read(
    adapters: Sequence[Adapter],
    tensors: Sequence[Tensor],
    file: str | None,
    shapes: Mapping[str, Shape],
) -> dict[str, np.ndarray]:
    """The adapters' arrays by path. `file` has the config beside it, or is the folder of both."""
    config = None if file is None else Config(file)
    problems = [p for each in adapters for p in (config.mismatches(each) if config else ())]
    left = {_ADAPTER_NAME.sub("", canonical(tensor.name)): tensor for tensor in tensors}
    values = {at: np.zeros(shapes[at], np.float32) for each in adapters for at in each.paths}
    filled: dict[tuple[str, Shape, int], np.ndarray] = {}
    for module, members in _by_module(adapters).items():
        first = members[0][0]
        names = _names(module)[: len(first.paths)]
        missing = [name for name in names if name not in left]
        own = [left.pop(name) for name in names if name in left]
        if missing:
            problems.append(
                f"{first.path} needs {missing[0]!r}, which is missing; narrow LoRA's where="
            )
            continue
        factors = [np.asarray(tensor.read()) for tensor in own]
        if fault := _fault(members, factors):
            problems.append(f"{first.path} {fault}")
            continue
        for adapter, share in members:
            scale = config.scale(module, len(factors[0])) if config else adapter.lora._scale
            if fault := _take(adapter, share, factors, scale, values, filled):
                problems.append(f"{adapter.path} {fault}")
    problems += (
        f"{path} gets NaN or infinity; load an earlier checkpoint, or mend the config's lora_alpha"
        for path, array in values.items()
        if not all_finite(array)
    )
    refuse_all("the adapter does not fit the spec", [*problems, *_left_over(left)])
    return values


def _left_over(tensors: Mapping[str, Tensor]) -> Iterator[str]:
    factors = {t.name: None for name, t in tensors.items() if name.endswith(_LEAVES)}
    if factors:
        yield f"nothing takes {listing([*factors])}; widen LoRA's where=, or set its dora="
    if others := [tensor.name for tensor in tensors.values() if tensor.name not in factors]:
        yield (
            f"it also holds {listing(others)}, as for modules_to_save, a bias or an embedding; "
            "merge it in PEFT and load that model, or load those apart and pass them in ignore"
        )


def _fault(members: _Members, factors: Sequence[np.ndarray]) -> str | None:
    """Why a module's tensors are not those of these adapters."""
    (a, b, *lengths), (adapter, share) = factors, members[0]
    (outputs, *inputs), module = share.shape, repr(share.module)
    if odd := [f.dtype for f in factors if not checks.is_float(f.dtype) or f.itemsize < 2]:
        return f"gets {odd[0]} from {module}; save the adapter as floats of 16 bits or more"
    if (
        a.shape[1:] != tuple(inputs)
        or b.shape != (outputs, len(a), *[1] * (len(inputs) - 1))
        or any(each.size != outputs for each in lengths)
    ):
        shapes = " and ".join(str(each.shape) for each in factors)
        return f"is {share.shape} in {module}, whose adapter has {shapes}; load its own base model"
    if len(a) < adapter.lora.rank or (len(a) > adapter.lora.rank and adapter.lora.init == "pissa"):
        return _other_rank(adapter, share, len(a))
    if b[_other_rows(members)].any():
        return f"is only a part of {module}, whose other parts are adapted too; widen LoRA's where="
    return None


def _other_rank(adapter: Adapter, share: Share, rank: int) -> str:
    return f"has rank {adapter.lora.rank}, but {share.module!r} has {rank}; give LoRA that rank"


@np.errstate(all="ignore")  # what is not finite is refused afterwards
def _take(
    adapter: Adapter,
    share: Share,
    factors: Sequence[np.ndarray],
    scale: float,
    values: Mapping[str, np.ndarray],
    filled: dict[tuple[str, Shape, int], np.ndarray],
) -> str | None:
    """Copy one share into `values`, or say why it does not fit. `filled` has each part's A."""
    a, b, *lengths = (each.astype(working_dtype(each.dtype)) for each in factors)
    rank, b = adapter.lora.rank, b.reshape(len(b), -1)[share.rows]
    if len(a) < rank or np.count_nonzero(b.any(0)) > rank:
        return _other_rank(adapter, share, len(a))
    live = np.argsort(~b.any(0), kind="stable")[:rank] if len(a) > rank else np.arange(rank)
    a = a.reshape(len(a), -1)[live][:, share.columns].T
    if not np.array_equal(filled.setdefault((adapter.path, share.at, share.part), a), a, True):
        return (
            f"is one layer, where {share.module!r} and its neighbours have an adapter each; "
            "split the layer, or merge the adapter in PEFT and load that model"
        )
    own_a, own_b, *magnitude = _views(adapter, share, values)
    own_a[...] = a
    own_b[:, share.units] = b[:, live].T * (scale / adapter.lora._scale)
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
    return [f"{_PREFIX}{module}.{leaf}".replace("..", ".") for leaf in _LEAVES]
