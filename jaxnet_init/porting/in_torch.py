"""Run a PyTorch module and record what it does. It is left as it was found."""

import collections
import contextlib
import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import jax
import numpy as np
lazy import torch
lazy from torch.utils import _python_dispatch

from jaxnet_init.base import checks
from jaxnet_init.base.errors import listing
from jaxnet_init.base.types import PyTree
from jaxnet_init.porting.distances import EXACT, TEN_BITS, as_floats
from jaxnet_init.porting.events import Event, Recording
from jaxnet_init.porting.examples import Example

type Run = Callable[..., object]

_PRODUCTS = ("addmm", "addmv", "baddbmm", "bmm", "convolution", "mkldnn_rnn_layer", "mm", "mv")


def check_module(module: object, name: str) -> None:
    """Refuse what cannot be run."""
    if not hasattr(module, "named_parameters"):
        raise TypeError(
            f"{name} is {checks.brief(module)}; pass a live torch.nn.Module, "
            "or load its state_dict with jx.Pretrained"
        )
    if absent := [path for path, tensor in module.named_parameters() if tensor.is_meta]:
        raise ValueError(
            f"{name} has no values for {listing(absent, 3)}, which are on PyTorch's meta device; "
            "load it whole, with nothing offloaded"
        )


def tensors_of(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The floats in its `state_dict`. Of tied ones, the first name counts."""
    pairs = module.state_dict(keep_vars=True).items()
    first = {id(t): name for name, t in reversed(pairs)}
    tensors = ((name, t) for name, t in pairs if torch.is_tensor(t) and first[id(t)] == name)
    return {name: tensor for name, tensor in tensors if tensor.is_floating_point()}


@contextlib.contextmanager
def prepared(module: torch.nn.Module, telling: Collection[str] = ()) -> Iterator[None]:
    """In evaluation mode and in float32 or wider, with every operation in sight.

    Each constant tensor among `telling` gets noise, since zeros and ones would fit anywhere.
    """
    modes = [(each, each.training) for each in module.modules()]
    held = [(t, t.data) for t in itertools.chain(module.parameters(), module.buffers())]
    was_fast, noise = torch.backends.mha.get_fastpath_enabled(), torch.Generator().manual_seed(0)
    try:
        module.eval()
        torch.backends.mha.set_fastpath_enabled(False)
        for tensor, data in held:
            if data.is_floating_point() and data.itemsize < 4:
                tensor.data = data.float()
        for tensor in map(tensors_of(module).__getitem__, telling):
            if tensor.numel() and tensor.min() == tensor.max():
                spread = 0.5 / tensor[0].numel() ** 0.5 if tensor.ndim > 1 else 0.25
                drawn = torch.rand(tensor.shape, generator=noise) - 0.5 * (tensor.ndim > 1)
                tensor.data = tensor.data + spread * drawn.to(tensor)
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_fast)
        for tensor, data in held:
            tensor.data = data
        for each, mode in modes:
            each.training = mode


def record(module: torch.nn.Module, example: Example, run: Run | None, may_move: bool) -> Recording:
    """One call of a `prepared` module. If `may_move`, an image's channels may be moved first."""
    like = next(module.parameters(), torch.empty(0))
    tensors, named = jax.tree.map(functools.partial(_as_tensor, like), example)
    if run is not None:
        return _recorded(module, lambda: run(module, *tensors, **named))
    first: PyTree = next((m for m in module.modules() if hasattr(m, "output_padding")), None)

    def moved(x: PyTree) -> PyTree:
        is_image = torch.is_tensor(x) and x.is_floating_point() and x.ndim == first.weight.ndim
        return x.movedim(-1, 1).contiguous() if is_image and x.shape[-1] == first.in_channels else x

    if first is not None and may_move:
        images = jax.tree.map(moved, tensors)
        with contextlib.suppress(RuntimeError, ValueError):
            recording = _recorded(module, lambda: module(*images, **named))
            if _starts_with_a_convolution(recording.events):
                return recording
    try:
        return _recorded(module, lambda: module(*tensors, **named))
    except Exception as error:
        error.add_note(
            "PyTorch raised this; to call it otherwise, pass run=lambda module, *args: ..."
        )
        raise


def _starts_with_a_convolution(events: Sequence[Event]) -> bool:
    """Under a norm, its kernel is no stored tensor, and a product with a vector may come first."""
    layers = (e for e in events if e.name == "convolution" or (e.tensors and e.operands))
    return next((e.name for e in layers if e.name != "mv"), None) == "convolution"


def _as_tensor(like: torch.Tensor, value: object) -> object:
    if not isinstance(value, checks.ARRAY_TYPES):
        return value
    tensor = torch.tensor(as_floats(value), device=like.device)
    if tensor.is_floating_point():
        return tensor.to(like.dtype)
    return tensor if tensor.dtype == torch.bool else tensor.long()


def _recorded(module: torch.nn.Module, call: Callable[[], object]) -> Recording:
    tensors = tensors_of(module)
    recorder = _Recorder(tensors)

    class Mode(_python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(
            self, function: PyTree, _: object, args: PyTree = (), kwargs: PyTree = None
        ) -> object:
            return recorder.run(function, args, kwargs or {})

    with Mode():
        result = call()
    if (output := next(_floats_in(result), None)) is None:
        raise TypeError(f"the module returned {checks.brief(result)}; have run= return a tensor")
    arrays = {name: _in_numpy(tensor) for name, tensor in tensors.items()}
    # On a GPU, PyTorch's convolutions keep 10 bits by default, and its products on request.
    has_convolution = any(event.name == "convolution" for event in recorder.events)
    is_coarse = output.is_cuda and (
        has_convolution or torch.get_float32_matmul_precision() != "highest"
    )
    return Recording(recorder.events, _in_numpy(output), arrays, TEN_BITS if is_coarse else EXACT)


class _Recorder:
    """Knows a tensor by its memory, so that views and changes in place need no care."""

    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self.events: list[Event] = []
        self._makers: dict[int, Event] = {}
        self._held = collections.defaultdict[int, list[tuple[int, str]]](list)
        for name, tensor in tensors.items():
            self._held[_memory(tensor)].append((int(tensor.storage_offset()), name))

    def run(self, function: PyTree, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        name = function.overloadpacket.__name__.strip("_")
        inputs = list(_tensors_in([args, kwargs]))
        weights = {own: each for each in inputs if (own := self._name_of(each))}
        data = [each for each in inputs if not self._name_of(each)]
        parents = [self._makers[at] for each in data if (at := _memory(each)) in self._makers]
        result = function(*args, **kwargs)
        if function.is_view or name == "unsafe_view":
            # A part of an array may be all that a layer of the other model gives.
            for part in _floats_in(result) if data else ():
                value = _in_numpy(part).copy() if part.numel() < data[0].numel() else None
                self.events.append(Event("view", value, parents, [], [], {"shape": part.shape}))
            return result
        named = dict(zip((each.name for each in function._schema.arguments), args, strict=False))
        values = [_in_numpy(each).copy() for each in itertools.islice(_floats_in(result), 1)]
        event = Event(name, next(iter(values), None), parents, list(weights))
        if name in _PRODUCTS or "attention" in name:
            factors = (
                data[-2 + bool(weights) :]
                if name.endswith(("mm", "mv"))
                else data[: 2 - bool(weights)]
            )
            event.operands = [_in_numpy(each).copy() for each in _floats_in(factors)]
        event.settings = _settings(name, named | dict(kwargs), parents)
        event.settings |= _sides(name, inputs, weights)
        self.events.append(event)
        self._makers |= {_memory(each): event for each in _tensors_in(result)}
        return result

    def _name_of(self, tensor: torch.Tensor) -> str | None:
        starts = self._held.get(_memory(tensor), ()) if tensor.numel() else ()
        before = [entry for entry in starts if entry[0] <= tensor.storage_offset()]
        return max(before)[1] if before else None


def _sides(
    name: str, inputs: Sequence[torch.Tensor], weights: Mapping[str, torch.Tensor]
) -> dict[str, object]:
    """Whether a product sums over the last axis of its stored matrix, as a `Linear` does."""
    if name.endswith("mm"):
        factors = list(_floats_in(inputs))[-2:]  # a product by groups takes their offsets too
        for factor, axis in zip(factors, (-1, -2), strict=True):
            if any(factor is each for each in weights.values()) and min(factor.shape[-2:]) > 1:
                return {"inputs last": factor.stride(axis) == 1}
    return {}


def _settings(
    name: str, named: Mapping[str, PyTree], parents: Sequence[Event]
) -> dict[str, object]:
    if name == "gelu":
        return {"GELU": "tanh" if named.get("approximate") == "tanh" else "exact"}
    if "norm" in name and "eps" in named:
        return {"epsilon": named["eps"]} | ({"running": True} if "batch" in name else {})
    if name == "add" and isinstance(named["other"], float):
        return {"added": named["other"]}
    if name in ("rsqrt", "sqrt"):
        added = [each.settings["added"] for each in parents if "added" in each.settings]
        return {"epsilon": added[0]} if added else {}
    if name == "convolution" and named["transposed"]:
        return {"transposed": True}
    if name == "convolution" or ("pool" in name and "kernel_size" in named):
        return {"padding": [(side, side) for side in named.get("padding") or [0]]}
    if "attention" in name:
        mask = named.get("attn_mask", named.get("attn_bias"))
        return {"masks": bool(named.get("is_causal") or (mask is not None and mask.min() < -1e3))}
    return {}


def _tensors_in(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_in(item)


def _floats_in(value: object) -> Iterator[torch.Tensor]:
    return (tensor for tensor in _tensors_in(value) if tensor.is_floating_point())


def _memory(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _in_numpy(tensor: torch.Tensor) -> np.ndarray:
    return as_floats(checks.numbers(tensor, "a tensor"))
