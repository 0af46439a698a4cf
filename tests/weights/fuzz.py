"""Damage what the readers take, and print each way in which they fail other than by a clear error.

    python -m tests.weights.fuzz FIRST_SEED COUNT [READER ...]

A clear error is a ValueError, a TypeError or an OSError that the library raised itself, with a
repair after a semicolon. The process caps its own memory, and its time for each case.
"""

import copy
import dis
import io
import json
import os
import random
import re
import resource
import signal
import struct
import sys
import tempfile
import traceback
import warnings
import zipfile
from pathlib import Path

import jax
import numpy as np
from safetensors.numpy import save

import jaxnet_init as jx

MORE_BYTES, SECONDS = 2**30, 10
PACKAGE = os.path.dirname(jx.__file__)
GOLDEN = Path(__file__).parent.parent / "golden/format_1.jsonl"
CONFIGS = [json.loads(line)["config"] for line in GOLDEN.read_text().splitlines()]

NET = jx.Sequential(
    jx.Repeat(jx.Dense(4, 4), 2, name="h"), jx.Conv(4, 4, (2,), padding=0, name="conv")
)
LORA = jx.LoRA(NET, 2, where="*/kernel", dora=True)
KEY = jax.random.key(0)
WEIGHTS = jx.export(NET, jx.init(NET, KEY), layout="torch")
ADAPTERS = jx.export(LORA, jx.init(LORA, KEY), layout="peft")
ADAPTERS = {name: tensor + 1 for name, tensor in ADAPTERS.items()}

NUMBERS = [0, 1, -1, 2, 3, 4, 7, 64, 10**6, 10**9, 2**31, 2**63, -(2**63), 10**30, 10**400]
FLOATS = [0.0, 0.5, -1.5, 1e-320, 1e39, 1e299, 1e308, float("inf"), float("nan")]
TEXTS = [
    *("", ".", "..", "*", "/", "a/b", "\0", "\ud800", "²", "٣", "x" * 5000, "9" * 5000),
    *("{}", "{0,1}", "{,}", " + ", "[", "[1 of 0]", "(a+)+$", "\\", "1e5", "nan", "none"),
    *("a." * 3000, "~nobody9", ".*" * 30, "[[a]", "[a--b]", r"\d", "*0"),
    *("F16", "BF16", "F64", "I32", "U8", "BOOL", "C64", "F8_E4M3", "F4", "F6_E2M3", "U64"),
    *("relu", "zeros", "float16", "f4,f4", "(2,", "pissa", "peft", "flax", "h", "kernel", "weight"),
]  # fmt: skip
DEEP = "too deep for a parser"


def nodes(data):
    """Each (container, key) in JSON data."""
    for key in data if isinstance(data, dict) else range(len(data)):
        yield data, key
        if isinstance(data[key], dict | list):
            yield from nodes(data[key])


def junk(rng, donors):
    match rng.randrange(10):
        case 0 | 1 | 2:
            return rng.choice(NUMBERS + FLOATS)
        case 3 | 4:
            return rng.choice(TEXTS)
        case 5:
            return rng.choice([None, True, False, [], {}, DEEP])
        case 6:
            return [junk(rng, donors) for _ in range(rng.randint(1, 3))]
        case 7:
            return {rng.choice(TEXTS): junk(rng, donors)}
    owner, key = rng.choice(list(nodes(rng.choice(donors))))
    return copy.deepcopy(owner[key])


def mutated(rng, data, donors):
    """With a few values replaced, dropped, renamed, repeated or added."""
    root = [copy.deepcopy(data)]
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        owner, key = rng.choice(list(nodes(root)))
        action, other = rng.randrange(8), rng.choice(list(nodes(rng.choice(donors))))
        if owner is root or action > 3:
            owner[key] = junk(rng, donors)
        elif action == 0:
            del owner[key]
        elif isinstance(owner, list):
            owner += copy.deepcopy(owner[key : key + 1]) * rng.choice([1, 2, 70])
        elif action == 1:
            owner[rng.choice([key, ""]) + rng.choice(TEXTS)] = owner.pop(key)
        else:
            owner[str(other[1])] = copy.deepcopy(other[0][other[1]])
    return root[0]


def scratched(rng, content):
    """Cut short, or with a few bytes changed."""
    if rng.random() < 0.2:
        return content[: rng.randrange(len(content))]
    content = bytearray(content)
    for _ in range(rng.choice([1, 2, 8])):
        content[rng.randrange(len(content))] = rng.choice([0, 1, 255, 57, rng.randrange(256)])
    return bytes(content)


def damaged_json(rng, data, donors=()):
    if rng.random() < 0.1:
        return scratched(rng, json.dumps(data).encode())
    text = json.dumps(mutated(rng, data, [data, *donors]))
    return text.replace(json.dumps(DEEP), "[" * 300_000 + "]" * 300_000).encode()


def other_tensors(rng, tensors):
    """Sound arrays, of which one has another name, shape, dtype or value."""
    tensors, name = dict(tensors), rng.choice(list(tensors))
    array = np.array(tensors.pop(name))
    match rng.randrange(5):
        case 0:
            shape = [rng.choice([0, 1, 2, 4, 4]) for _ in range(rng.randrange(5))]
            tensors[name] = np.ones(shape, array.dtype)
        case 1:
            tensors[name] = array.astype(rng.choice(["f2", "f8", "i1", "i4", "u8", "?", "c8"]))
        case 2:
            tensors[name] = np.full(array.shape, rng.choice(FLOATS))
        case 3:
            other = name.replace(rng.choice(["0", "1", "."]), ascii(rng.choice(TEXTS))[1:-1])
            tensors |= {other: array} | ({name: array} if rng.random() < 0.5 else {})
    return tensors


def damaged_safetensors(rng, tensors):
    content = save(tensors, {"format": "pt"})
    match rng.randrange(4):
        case 0:
            return scratched(rng, content)
        case 1:
            end = 8 + struct.unpack("<Q", content[:8])[0]
            header = damaged_json(rng, json.loads(content[8:end]))
            return struct.pack("<Q", len(header)) + header + content[end:]
    return save(other_tensors(rng, tensors))


def load(spec, source, layout, **options):
    params = jx.init(spec := jx.Pretrained(spec, source, layout=layout, **options), KEY)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(params))
    spec.unused()
    if layout != "peft":
        jx.export(spec, params)


def config(rng, folder):
    spec = jx.from_config(mutated(rng, rng.choice(CONFIGS), CONFIGS))
    assert repr(jx.from_config(jx.to_config(spec))) == repr(spec)  # NaN is unequal to itself


def names_and_steps(rng, folder):
    """As a config or a stored result of `port` has them."""

    def step():
        name, count = rng.choice(
            [("read", 2), ("reshape", 2), ("transpose", 2), ("flip", 1), ("cut", 3), ("join", 1),
             ("add", 1), ("plus", 1), ("zeros", 1), ("read", 1), ("transpose", 3), ("reshape", 3)]
        )  # fmt: skip
        numbers = rng.choices([0, 0, 1, 1, 2, 4, 4, 16, -1, 10**11], k=count)
        return f"{name}({','.join(map(str, numbers))})"

    steps = ".".join(step() for _ in range(rng.randint(1, 3)))
    parts = rng.choices(
        ["h.{}.weight", "h.0.weight", "h.{}.bias", "h.{1,0}.weight"] * 9 + TEXTS, k=2
    )
    name = rng.choice([parts[0], " + ".join(parts), "".join(parts)])
    layout = {"*": "torch", "h/kernel": rng.choice([steps, f"read(4,4).{steps}", "torch", "flax"])}
    load(NET, WEIGHTS, layout, rename={rng.choice(["h/kernel"] * 5 + ["h", ""]): name})


def safetensors(rng, folder):
    (folder / "model.safetensors").write_bytes(damaged_safetensors(rng, WEIGHTS))
    load(NET, folder, "torch")


def npz(rng, folder):
    kind, buffer = rng.randrange(3), io.BytesIO()
    tensors = other_tensors(rng, WEIGHTS) if kind == 0 else WEIGHTS
    with zipfile.ZipFile(buffer, "w", rng.choice([0, 8, 12, 14])) as archive:
        for name, tensor in tensors.items():
            np.save(entry := io.BytesIO(), np.asarray(tensor))
            is_hit = kind == 1 and rng.random() < 0.3
            content = scratched(rng, entry.getvalue()) if is_hit else entry.getvalue()
            archive.writestr(f"{name}.npy", content)
    content = buffer.getvalue()
    (folder / "model.npz").write_bytes(scratched(rng, content) if kind == 2 else content)
    load(NET, folder, "torch")


def shard(folder):
    files = {name: f"model-0000{1 + ('h' in name[0])}-of-00002.safetensors" for name in WEIGHTS}
    for file in set(files.values()):
        (folder / file).write_bytes(save({n: WEIGHTS[n] for n in files if files[n] == file}))
    return {"metadata": {"total_size": 1}, "weight_map": files}


def index(rng, folder):
    name = "model.safetensors.index.json"
    (folder / name).write_bytes(damaged_json(rng, shard(folder), [[name]]))
    load(NET, folder, "torch")


def model_folder(rng, folder):
    (folder / "model.safetensors.index.json").write_text(json.dumps(shard(folder)))
    names = sorted(os.listdir(folder)) * 2 + [
        *("model.safetensors", "a.safetensors", "model.fp16.safetensors", "x.npz", "config.json"),
        *("pytorch_model.bin", "model-1-of-0.safetensors", "model-00003-of-00002.safetensors"),
    ]
    for path in (folder / name for name in dict.fromkeys(rng.sample(names, rng.randint(1, 4)))):
        path.unlink(missing_ok=True)
        match rng.randrange(8):
            case 0:
                path.mkdir()
            case 1:
                path.symlink_to(rng.choice(names))
            case 2:
                os.mkfifo(path)
            case 3:
                path.write_bytes(rng.choice([b"", rng.randbytes(99), save(WEIGHTS), save({})]))
            case 4:
                path.write_bytes(damaged_json(rng, {"transformers_weights": rng.choice(names)}))
    load(NET, folder, "torch")


def adapter(rng, folder):
    settings = {
        "peft_type": "LORA", "r": 2, "lora_alpha": 4, "use_dora": True, "use_rslora": False,
        "init_lora_weights": True, "alpha_pattern": {"h.0": 3}, "rank_pattern": {"conv": 2},
    }  # fmt: skip
    is_config_hit = rng.random() < 0.5
    text = damaged_json(rng, settings) if is_config_hit else json.dumps(settings).encode()
    content = save(ADAPTERS) if is_config_hit else damaged_safetensors(rng, ADAPTERS)
    (folder / "adapter_config.json").write_bytes(text)
    (folder / "adapter_model.safetensors").write_bytes(content)
    load(LORA, folder, "peft")


READERS = {
    reader.__name__: reader
    for reader in (config, names_and_steps, safetensors, npz, index, model_folder, adapter)
}


class Hang(BaseException):
    pass


def is_clear(error):
    last = error.__traceback__
    while last.tb_next:
        last = last.tb_next
    code = last.tb_frame.f_code
    is_meant = code.co_code[last.tb_lasti] == dis.opmap["RAISE_VARARGS"]
    is_ours = is_meant and code.co_filename.startswith(PACKAGE)
    has_repair = re.search(r"; \w|\nUse ", str(error))
    is_readable = has_repair and len(str(error)) < 100_000
    return isinstance(error, ValueError | TypeError | OSError) and is_ours and is_readable


def outcome(reader, seed):
    """Whether it loaded or was refused, or else the kind of fault and its message."""
    with tempfile.TemporaryDirectory() as folder:
        signal.alarm(SECONDS)
        try:
            reader(random.Random(seed), Path(folder))
        except BaseException as error:
            if is_clear(error):
                return "refused", ""
            frames = traceback.extract_tb(error.__traceback__)
            at = next((f for f in frames[::-1] if f.filename.startswith(PACKAGE)), frames[-1])
            place = f"{os.path.relpath(at.filename, PACKAGE)}:{at.lineno}"
            return f"{type(error).__name__} at {place}", ascii(str(error))[:200]
        finally:
            signal.alarm(0)
    return "loaded", ""


def main(first, count, *names):
    def hang(*_):
        raise Hang

    signal.signal(signal.SIGALRM, hang)
    warnings.simplefilter("error")
    held = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (held + MORE_BYTES,) * 2)
    for name in names or READERS:
        found = {}
        for seed in range(int(first), int(first) + int(count)):
            kind, message = outcome(READERS[name], seed)
            found.setdefault(kind, {"count": 0, "seed": seed, "message": message})["count"] += 1
        print(json.dumps({"reader": name, "outcomes": found}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
