"""Which files hold a model's weights, by its folder or its index."""

import collections
import os
import re
from pathlib import Path

from jaxnet_init.base import checks
from jaxnet_init.base.errors import listing
from jaxnet_init.weights.formats import PICKLES, json_in, tensors_in_file
from jaxnet_init.weights.sources import Tensor

_CONFIG = "config.json"
_SHARD = re.compile(r"-\d+-of-(\d+)(?=\.safetensors$)")

# The first that any file fits decides: the names that `transformers` tries, in its order; any
# others without a variant such as `.fp16`; the rest; and last what is refused with its cause.
_PREFERENCE = (
    r"model\.safetensors",
    r"model\.safetensors\.index\.json",
    r"[^.]+\.safetensors\.index\.json",
    r"[^.]+\.safetensors",
    r".+\.safetensors\.index(\..+)?\.json",
    r".+\.safetensors",
    r".+\.npz",
    r"pytorch_model.*\.bin",
)


def tensors_at(name: str, problems: list[str]) -> list[Tensor]:
    """List a file's or a folder's tensors. Shards that cannot be read are added to `problems`."""
    path = Path(os.path.expanduser(name))
    return [
        tensor
        for file in (_weight_files(path) if path.is_dir() else [path])
        for tensor in (
            _in_shards(file, problems) if file.suffix.lower() == ".json" else tensors_in_file(file)
        )
    ]


def is_saved_by_transformers(name: str) -> bool:
    """Whether the config in this folder, or beside this file, says so."""
    path = Path(os.path.expanduser(name))
    return _config_has(path if path.is_dir() else path.parent, "transformers_version")


def _config_has(folder: Path, key: str) -> bool:
    """Without parsing it, since a damaged config need not keep the weights from loading."""
    return (folder / _CONFIG).is_file() and f'"{key}"'.encode() in (folder / _CONFIG).read_bytes()


def _in_shards(index: Path, problems: list[str]) -> list[Tensor]:
    content = json_in(index)
    files = content.get("weight_map") if isinstance(content, dict) else None
    if not (isinstance(files, dict) and all(isinstance(file, str) for file in files.values())):
        raise ValueError(
            f'{str(index)!r} has no "weight_map" of names to files; '
            "pass the file that ends in .safetensors.index.json"
        )
    shards, tensors = collections.defaultdict(list), list[Tensor]()
    for name, file in files.items():
        shards[file].append(name)
    for file, names in shards.items():
        try:
            held = {tensor.name: tensor for tensor in tensors_in_file(_named_by(index, file))}
        except (ValueError, OSError) as error:
            problems.append(str(error))
            continue
        tensors += [held[name] for name in names if name in held]
        if absent := [name for name in names if name not in held]:
            problems.append(f"{file!r} lacks {listing(absent)}; use the shards of this index")
    return tensors


def _named_by(file: Path, name: object) -> Path:
    """A downloaded file may not point outside its folder."""
    if not isinstance(name, str) or Path(name).anchor or ".." in Path(name).parts:
        raise ValueError(
            f"{str(file)!r} names {checks.brief(name)}; keep the weights in its own folder"
        )
    return file.parent / name


def _weight_files(folder: Path) -> list[Path]:
    """One file, or all the shards of a model that has no index."""
    # `transformers` takes the file that this key names before any other.
    if _config_has(folder, "transformers_weights"):
        match json_in(config := folder / _CONFIG):
            case {"transformers_weights": name} if name is not None:
                return [_named_by(config, name)]
    # A Mac leaves a hidden twin beside each file that it copies.
    entries = sorted(entry for entry in folder.iterdir() if not entry.name.startswith("."))
    names = [entry.name for entry in entries if not entry.is_dir()]
    fitting = ([name for name in names if re.fullmatch(kind, name)] for kind in _PREFERENCE)
    found = next(filter(None, fitting), [name for name in names if name.endswith(PICKLES)][:1])
    if not found:
        held = listing([entry.name for entry in entries]) or "nothing"
        raise FileNotFoundError(
            f"{str(folder)!r} has no .safetensors or .npz file, but holds {held}; "
            "name the folder that has the weights, or convert them to .safetensors"
        )
    if found[0].endswith(PICKLES):
        return [folder / found[0]]
    if len({_SHARD.sub(r"-of-\1", name) for name in found}) > 1:
        raise ValueError(f"{str(folder)!r} holds {listing(found)}; name the file to load")
    if (shard := _SHARD.search(found[0])) and int(shard[1]) != len(found):
        raise FileNotFoundError(
            f"{str(folder)!r} holds {len(found)} of {int(shard[1])} shards; download the rest"
        )
    return [folder / name for name in found]
