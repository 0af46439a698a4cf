"""Weight files. Only headers are read up front, and nothing is ever unpickled."""

import contextlib
import functools
import json
import math
import re
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
lazy import safetensors

from jaxnet_init.base.errors import listing
from jaxnet_init.base.host import host_buffer
from jaxnet_init.weights.folders import PICKLES, weight_files
from jaxnet_init.weights.sources import Tensor

# A pickle's protocol, which a safetensors header does not follow, or the archive of `torch.save`.
_PICKLED = re.compile(rb"\x80[\x02-\x05](?!.{6}\{)|PK.*data\.pkl", re.DOTALL)
_DAMAGE = (ValueError, EOFError, zipfile.BadZipFile, zlib.error)

# A mapped file's pages count as the process's own until it is closed.
_MOST_MAPPED_BYTES = 2**25
_CHUNK = 2**17


def tensors_in_file(name: str, problems: list[str]) -> list[Tensor]:
    """List a file's or a folder's tensors. Shards that cannot be read are added to `problems`."""
    path = Path(name).expanduser()
    return [
        tensor
        for file in (weight_files(path) if path.is_dir() else [path])
        for tensor in (
            _index(file, problems) if file.suffix.lower() == ".json" else _one_file(file)
        )
    ]


def _one_file(path: Path) -> list[Tensor]:
    suffix = path.suffix.lower()
    if suffix in PICKLES:
        raise _pickle_error(path)
    _require(path)
    if suffix not in (".safetensors", ".npz"):
        raise ValueError(
            f"{str(path)!r} is of no known kind; "
            "name a model's folder, or a .safetensors, .safetensors.index.json or .npz file"
        )
    return _npz(path) if suffix == ".npz" else _Safetensors(path).tensors()


def _pickle_error(path: Path) -> ValueError:
    return ValueError(
        f"{str(path)!r} is a pickle, which can run code when read; convert it to .safetensors, "
        "or pass torch.load(file, weights_only=True)"
    )


def _require(path: Path) -> None:
    if not path.is_file():
        raise FileNotFoundError(f"there is no file {str(path)!r}; check the name, or download it")
    if _start_of(path).startswith(b"version https://git-lfs"):
        raise ValueError(
            f"{str(path)!r} is a Git LFS pointer, not the file that it stands for; "
            "run `git lfs pull` in its folder, or download the file itself"
        )


def _start_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(256)


@contextlib.contextmanager
def _reading(path: Path, kinds: tuple[type[Exception], ...] = _DAMAGE) -> Iterator[None]:
    try:
        yield
    except kinds as error:
        if _PICKLED.match(_start_of(path)):
            raise _pickle_error(path) from error
        raise ValueError(
            f"{str(path)!r} is truncated, damaged or not a {path.suffix} file at all ({error}); "
            "download or save it again"
        ) from error


def _index(path: Path, problems: list[str]) -> list[Tensor]:
    _require(path)
    try:
        index = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{str(path)!r} is not valid JSON ({error}); mend it there") from error
    shards = index.get("weight_map") if isinstance(index, dict) else None
    if not (isinstance(shards, dict) and all(isinstance(name, str) for name in shards.values())):
        raise ValueError(
            f'{str(path)!r} has no "weight_map" of names to files; '
            "pass the file that ends in .safetensors.index.json"
        )
    tensors: list[Tensor] = []
    for shard in dict.fromkeys(shards.values()):
        try:
            if Path(shard).name != shard:
                raise ValueError(f"the index names {shard!r}; keep its shards in its own folder")
            listed = [t for t in _one_file(path.parent / shard) if shards.get(t.name) == shard]
        except (ValueError, OSError) as error:
            problems.append(str(error))
            continue
        tensors += listed
        names = {tensor.name for tensor in listed}
        if absent := [name for name in shards if shards[name] == shard and name not in names]:
            problems.append(f"{shard!r} lacks {listing(absent)}; use the shards of this index")
    return tensors


class _Safetensors:
    def __init__(self, path: Path) -> None:
        self.reading = functools.partial(_reading, path, (safetensors.SafetensorError,))
        self.open = functools.cache(lambda: safetensors.safe_open(path, "numpy"))
        self.mapped_bytes = 0

    def tensors(self) -> list[Tensor]:
        with self.reading():
            file: safetensors.safe_open = self.open()
        headers = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
        tensors = {
            name: Tensor(name, functools.partial(self.read, name), *_shape_and_dtype(header))
            for name, header in headers.items()
        }
        # Of tensors that shared memory, `save_model` stores one and lists the others here.
        shared = {a: b for a, b in (file.metadata() or {}).items() if b in tensors}
        self.open.cache_clear()
        twins = [tensors[b]._replace(name=a) for a, b in shared.items() if a not in tensors]
        return [*tensors.values(), *twins]

    def read(self, name: str) -> np.ndarray:
        with self.reading():
            array = _read_in_chunks(self.open(), name)
        self.mapped_bytes += array.nbytes
        if self.mapped_bytes > _MOST_MAPPED_BYTES:
            self.mapped_bytes = 0
            self.open.cache_clear()
        return array


def _read_in_chunks(file: safetensors.safe_open, name: str) -> np.ndarray:
    """Into a buffer that JAX can adopt. Chunks stay in cache, so the second copy is nearly free."""
    stored = file.get_slice(name)
    shape = stored.get_shape()
    if math.prod(shape) <= _CHUNK:
        return file.get_tensor(name)
    buffer = host_buffer(shape, stored[:1].dtype)
    rows = max(1, _CHUNK // math.prod(shape[1:]))
    for start in range(0, len(buffer), rows):
        buffer[start : start + rows] = stored[start : min(start + rows, len(buffer))]
    return buffer


def _shape_and_dtype(header: Any) -> tuple[tuple[int, ...], str]:
    return tuple(header.get_shape()), header.get_dtype()


def _npz(path: Path) -> list[Tensor]:
    def read(entry: str) -> np.ndarray:
        with _reading(path), archive.open(entry) as file:
            return np.lib.format.read_array(file, allow_pickle=False)

    def tensor(entry: str) -> Tensor:
        with archive.open(entry) as file:
            version = np.lib.format.read_magic(file)
            parsers = (np.lib.format.read_array_header_1_0, np.lib.format.read_array_header_2_0)
            shape, _, dtype = parsers[version != (1, 0)](file)
        return Tensor(entry.removesuffix(".npy"), functools.partial(read, entry), shape, dtype)

    with _reading(path):
        archive = zipfile.ZipFile(path)  # open for as long as its tensors are held
        return [tensor(entry) for entry in archive.namelist()]
