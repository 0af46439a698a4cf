"""The formats of single files. Only headers are read up front, and nothing is ever unpickled."""

import contextlib
import functools
import json
import math
import mmap
import os
import re
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import jax.numpy as jnp
import numpy as np
lazy import safetensors
lazy from safetensors.numpy import save_file

from jaxnet_init.base.types import PyTree
from jaxnet_init.weights.sources import Tensor

PICKLES = (".bin", ".ckpt", ".pickle", ".pkl", ".pt", ".pth")

# A pickle's protocol, which a safetensors header does not follow, or the archive of `torch.save`.
_PICKLED = re.compile(rb"\x80[\x02-\x05](?!.{6}\{)|PK.*data\.pkl", re.DOTALL)
_DTYPES = {
    **{"BOOL": "bool", "BF16": "bfloat16", "C64": "complex64"},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{
        f"{kind[0].upper()}{bits}": f"{kind}{bits}"
        for kind in ("int", "uint")
        for bits in (8, 16, 32, 64)
    },
    **{"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu"},
    **{"F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2FNUZ": "float8_e5m2fnuz"},
    **{"F4": "float4_e2m1fn", "F6_E2M3": "float6_e2m3fn", "F6_E3M2": "float6_e3m2fn"},
}


def tensors_in_file(path: Path) -> list[Tensor]:
    """Those of a `.safetensors` file are read as views of it, which cannot be written."""
    suffix = path.suffix.lower()
    if suffix in PICKLES:
        raise _pickle_error(path)
    _require(path)
    if suffix not in (".safetensors", ".npz"):
        raise ValueError(
            f"{str(path)!r} is of no known kind; "
            "name a model's folder, or a .safetensors, .safetensors.index.json or .npz file"
        )
    with _reading(path):
        return _npz(path) if suffix == ".npz" else _safetensors(path)


def save_tensors(path: Path, tensors: dict[str, np.ndarray], beside: Mapping[str, str]) -> None:
    """Also write these texts by name, in the same folder. None is replaced until all are whole."""
    paths = [path, *map(path.with_name, beside)]
    unfinished = [each.with_name(f".{each.name}.{os.getpid()}") for each in paths]
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        for each, text in zip(unfinished, ["", *beside.values()], strict=True):
            each.write_text(text, encoding="utf-8")
        mode = unfinished[0].stat().st_mode  # the library's own file is for its owner alone
        save_file(tensors, unfinished[0], {"format": "pt"})  # as `transformers` marks its own
        for each in unfinished:
            each.chmod(mode)
            with each.open("rb+") as written:
                os.fsync(written.fileno())
        for each, final in zip(unfinished, paths, strict=True):
            each.replace(final)
    except safetensors.SafetensorError as error:
        raise OSError(f"{str(path)!r} was not written ({error}); check the disk") from error
    finally:
        for each in unfinished:
            each.unlink(missing_ok=True)


def json_in(path: Path) -> PyTree:
    """The data of a JSON file."""
    _require(path)
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{str(path)!r} is not valid JSON ({error}); mend it there") from error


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
def _reading(path: Path, *innocent: type[Exception]) -> Iterator[None]:
    """Blame the file for any other error, since archives and their codecs raise a dozen kinds."""
    try:
        yield
    except innocent:
        raise
    except Exception as error:
        if _PICKLED.match(_start_of(path)):
            raise _pickle_error(path) from error
        raise ValueError(
            f"{str(path)!r} is truncated, damaged or not a {path.suffix} file at all "
            f"({error!s:.300}); download or save it again"
        ) from error


def _safetensors(path: Path) -> list[Tensor]:
    """The library checks that the tensors fill the file to its end, so their sizes place them.

    It would copy each to read it, and a view lets the copy into the parameter be the only one.
    """
    version, tensors = _version_of(path), dict[str, Tensor]()

    def read(start: int, end: int, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        if _version_of(path) != version:
            raise ValueError(f"{str(path)!r} changed while it was read; load it again")
        with _reading(path, OSError):
            return _mapped(path, start, end).view(dtype).reshape(shape)

    with safetensors.safe_open(path, "numpy") as file:
        end, metadata = version[0], file.metadata() or {}
        for name in reversed(file.offset_keys()):
            header = file.get_slice(name)
            shape, dtype = tuple(header.get_shape()), jnp.dtype(_DTYPES[header.get_dtype()])
            start = end - math.prod(shape) * _bits(header.get_dtype()) // 8
            reader = functools.partial(read, start, end, shape, dtype)
            tensors[name], end = Tensor(name, reader, shape, dtype), start
    # Of tensors that shared memory, `save_model` stores one and lists the others here.
    shared = {a: b for a, b in metadata.items() if b in tensors and a not in tensors}
    twins = [tensors[b]._replace(name=a) for a, b in shared.items()]
    return [*map(tensors.__getitem__, sorted(tensors)), *twins]


def _mapped(path: Path, start: int, end: int) -> np.ndarray:
    """These bytes. Their pages are given back with the array, and no file stays open for it."""
    first = (start - 1) // mmap.ALLOCATIONGRANULARITY * mmap.ALLOCATIONGRANULARITY
    with path.open("rb") as file:
        pages = mmap.mmap(
            file.fileno(), end - first, access=mmap.ACCESS_READ, offset=first, trackfd=False
        )
    return np.frombuffer(pages, np.uint8)[start - first :]


def _version_of(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _bits(dtype: str) -> int:
    return 8 if dtype == "BOOL" else int(re.findall(r"\d+", dtype)[0])


def _npz(path: Path) -> list[Tensor]:
    def read(entry: zipfile.ZipInfo) -> np.ndarray:
        with _reading(path, MemoryError), archive.open(entry) as file:
            return np.lib.format.read_array(file, allow_pickle=False)

    def tensor(entry: zipfile.ZipInfo) -> Tensor:
        with archive.open(entry) as file:
            version = np.lib.format.read_magic(file)
            parsers = (np.lib.format.read_array_header_1_0, np.lib.format.read_array_header_2_0)
            shape, _, dtype = parsers[version != (1, 0)](file)
        if not (dtype.hasobject or 0 <= math.prod(shape) * dtype.itemsize <= entry.file_size):
            raise ValueError(f"{entry.filename!r} is too short for the shape {shape}")
        name = entry.filename.removesuffix(".npy")
        return Tensor(name, functools.partial(read, entry), shape, dtype)

    archive = zipfile.ZipFile(path)  # open for as long as its tensors are held
    return [tensor(entry) for entry in archive.infolist()]
