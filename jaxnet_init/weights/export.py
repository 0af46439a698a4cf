"""From parameters to a checkpoint's tensors: the inverse of loading."""

import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path

import jax
import numpy as np

from jaxnet_init.base import checks, shards
from jaxnet_init.base.errors import listing, located
from jaxnet_init.base.progress import progress
from jaxnet_init.base.types import PyTree, Shape
from jaxnet_init.core.node import ParamInLayer
from jaxnet_init.core.outline import Outline
from jaxnet_init.core.paths import join
from jaxnet_init.core.spec import Spec
from jaxnet_init.core.trees import read, read_state
from jaxnet_init.weights import peft
from jaxnet_init.weights.adapt import Resize
from jaxnet_init.weights.formats import save_tensors
from jaxnet_init.weights.loading import LAYOUTS
from jaxnet_init.weights.matching import Catalogue, Match
from jaxnet_init.weights.peft_config import CONFIG
from jaxnet_init.weights.pretrained import adapters_in, loaders_in
from jaxnet_init.weights.sources import Tensor
from jaxnet_init.weights.steps import backward


class Exported(np.ndarray):
    """A NumPy array that PyTorch also takes for a tensor, so that `load_state_dict` does."""

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., object], _: object, args: PyTree = (), kwargs: PyTree = None
    ) -> object:
        def as_tensor(value: object) -> object:
            if not isinstance(value, cls):
                return value
            torch, bits = sys.modules["torch"], np.asarray(value).view(f"i{value.itemsize}")
            return torch.from_numpy(bits).view(getattr(torch, value.dtype.name))

        args, kwargs = jax.tree.map(as_tensor, (args, kwargs or {}))
        return function(*args, **kwargs)


def export(
    spec: Spec,
    params: PyTree,
    *,
    state: PyTree = None,
    layout: str | None = None,
    file: str | os.PathLike[str] | None = None,
) -> dict[str, np.ndarray]:
    """Return `{name: NumPy array}` for PyTorch's `load_state_dict`, or for another layout.

    Inside a `Pretrained`, the names and layouts are those of its source, and the source's other
    tensors come along, except for the ignored ones. A tensor gets the source's dtype if that loses
    nothing. Elsewhere the names are the paths.

    Args:
        spec: any spec, or an adopted model.
        params: its parameters, or an adopted model's own form.
        state: its running statistics, if it has any and they are not in `params`.
        layout: `"torch"`, `"flax"` or `"gpt2"`. It defaults to that of the spec's `Pretrained`.
            `"peft"` gives only the adapters of a `LoRA`, and writes PEFT's config beside `file`.
        file: a `.safetensors` file to write too, with any folders that lead to it. It is
            written whole or not at all.

    >>> net = jx.Sequential(jx.Dense(4, 2, name="fc"))
    >>> tensors = jx.export(net, jx.init(net, jax.random.key(0)), layout="torch")
    >>> {name: tensor.shape for name, tensor in tensors.items()}
    {'fc.weight': (2, 4), 'fc.bias': (2,)}
    """
    with located("export"):
        layout = checks.optional(checks.one_of([*LAYOUTS, "peft"]))(layout, "layout")
        if file is not None and Path(file).suffix != ".safetensors":
            raise ValueError(f"file is {os.fspath(file)!r}; give a name that ends in .safetensors")
        outline = Outline.of(spec)
        statistics = {} if layout == "peft" else read_state(params, state, outline.statistics)
        if statistics is None:
            raise ValueError(
                f"the spec keeps the statistics {listing(list(outline.statistics))}; pass state="
            )
        stored = read(params, outline.params, "params", outline.spare) | statistics
        if layout == "peft":
            tensors, config = _adapters(outline, stored)
            beside = {CONFIG: config}
        else:
            tensors, beside = _all_tensors(outline, stored, layout), {}
    if file is not None:
        save_tensors(Path(file).expanduser(), tensors, beside)
    return {name: tensor.view(Exported) for name, tensor in tensors.items()}


def _adapters(
    outline: Outline, stored: Mapping[str, jax.Array]
) -> tuple[dict[str, np.ndarray], str]:
    if not (adapters := adapters_in(outline.root)):
        raise ValueError("layout is 'peft', but the spec has no adapters; wrap it in jx.LoRA first")
    return peft.write(
        adapters, shards.fetch({at: stored[at] for each in adapters for at in each.paths})
    )


def _all_tensors(
    outline: Outline, stored: Mapping[str, jax.Array], layout: str | None
) -> dict[str, np.ndarray]:
    seen, tensors, done = outline.derive(stored), dict[str, np.ndarray](), set[str]()
    for node, loader in loaders_in(outline.root, layout):
        writer, written = _Writer(loader.catalogue), {site.path for site, _ in loader.matches}
        for site, match in progress(loader.matches, "export"):
            if (path := join(node.path, site.path)) not in done:
                # What the `Pretrained` sees, with the work of the wrappers around it done.
                kinds = {getattr(each, "_kind", None) for each in site.param.derived}
                is_merged = "lora" in kinds and f"{site.path}_lora_a" not in written
                is_inner = kinds and site.param.is_stored and not is_merged
                writer.write(site, match, (stored if is_inner else seen)[path])
        done |= {join(node.path, path) for path in node.table}
        own = writer.finished()
        if twice := [name for name in own if name in tensors]:
            raise ValueError(f"two parts of the spec give {listing(twice)}; export each by itself")
        tensors |= own
    return tensors


class _Writer:
    """The tensors of one source, which several parameters may each fill a part of."""

    def __init__(self, catalogue: Catalogue) -> None:
        self._catalogue = catalogue
        self._tensors: dict[str, np.ndarray] = {}

    def write(self, site: ParamInLayer, match: Match, array: jax.Array) -> None:
        stack = site.param.stack_axes
        values = np.moveaxis(shards.fetch(array), stack, range(len(stack)))
        if not isinstance(match.change, Resize | None):
            raise ValueError(
                f"{site.path} is adapted by a function, which cannot be undone; undo it yourself "
                "and export without it, or write it as a layout, such as 'plus(1)'"
            )
        for index, recipe in match.recipes.items():
            if recipe.doubt:
                raise ValueError(f"{site.path} {recipe.doubt}")
            if any(each.name == "zeros" for each in recipe.steps):
                if values[index].any():
                    raise ValueError(f"{site.path} is not 0, and the source has no tensor for it")
                continue
            rest, is_part = match.stack[len(index) :], any(s.name == "cut" for s in recipe.steps)
            buffers = [
                self._buffer(name, (*rest, *shape), values.dtype, is_part)
                for name, shape in recipe.needs.items()
            ]
            for inner in np.ndindex(rest):
                parts = [buffer[(*inner, ...)] for buffer in buffers]
                backward(recipe.steps, values[(*index, *inner, ...)], parts)

    def finished(self) -> dict[str, np.ndarray]:
        """All of them as the source had them, with those that no parameter took."""
        sources = self._catalogue.tensors
        own = {name: self._as_stored(name, self._tensors.pop(name)) for name in [*self._tensors]}
        for name in filter(self._catalogue.is_left_over, sources):
            if not _is_a_note(sources[name]):
                twin = own.get(self._catalogue.twin_of(name) or name)
                own[name] = np.array(sources[name].read(), order="C") if twin is None else twin
        return {sources[name].name if name in sources else name: own[name] for name in own}

    def _buffer(self, name: str, shape: Shape, dtype: np.dtype, is_part: bool) -> np.ndarray:
        if name not in self._tensors:
            self._tensors[name] = np.zeros(shape, dtype)
            source = self._catalogue.tensors.get(name)
            if is_part and source and (old := source.read()).size == self._tensors[name].size:
                self._tensors[name][...] = np.reshape(old, shape)  # no parameter may hold the rest
        if self._tensors[name].shape != shape:
            raise ValueError(f"two parameters of different shapes give {name!r}; rename one")
        return self._tensors[name]

    def _as_stored(self, name: str, tensor: np.ndarray) -> np.ndarray:
        source = self._catalogue.tensors.get(name)
        if source is None or source.shape is None:
            return tensor
        tensor = tensor.reshape((1,) * (len(source.shape) - tensor.ndim) + tensor.shape)
        with np.errstate(all="ignore"):
            cast = tensor.astype(source.dtype, copy=False)
        return cast if cast is tensor or (cast.astype(tensor.dtype) == tensor).all() else tensor


def _is_a_note(tensor: Tensor) -> bool:
    """Whether it is one of the things besides tensors that a checkpoint may hold."""
    if tensor.dtype is not None:
        return not checks.is_numeric(tensor.dtype)
    try:
        tensor.read()
    except TypeError, ValueError:
        return True
    return False
