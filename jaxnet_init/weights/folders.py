"""Which files of a model's folder hold its weights."""

import re
from pathlib import Path

from jaxnet_init.base.errors import listing

PICKLES = (".bin", ".ckpt", ".pickle", ".pkl", ".pt", ".pth")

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


def weight_files(folder: Path) -> list[Path]:
    """One file, or all the shards of a model that has no index."""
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
