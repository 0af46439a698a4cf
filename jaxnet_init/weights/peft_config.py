"""The file beside PEFT's tensors that says how they are used."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from jaxnet_init.base.types import PyTree
from jaxnet_init.weights.adapters import Adapter

CONFIG = "adapter_config.json"
# Settings under which PEFT computes something else, or has changed the base model.
_UNSUPPORTED = (
    "alora_invocation_tokens",
    "layer_replication",
    "lora_bias",
    "target_parameters",
    "use_qalora",
)
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")


def config_text(
    adapters: Sequence[Adapter], ranks: Mapping[str, int], alphas: Mapping[str, float]
) -> str:
    lora = adapters[0].lora
    if len({(each.lora.dora, each.lora.init) for each in adapters}) > 1:
        raise ValueError("the spec's LoRAs differ in dora or init, which PEFT's config states once")
    alpha = lora._scale * lora.rank
    config = {
        "peft_type": "LORA",
        "r": lora.rank,
        "lora_alpha": alpha,
        "use_dora": lora.dora,
        "init_lora_weights": "pissa" if lora.init == "pissa" else True,
        "target_modules": "|".join(map(re.escape, ranks)),
        "rank_pattern": {f"^{re.escape(m)}": n for m, n in ranks.items() if n != lora.rank},
        "alpha_pattern": {f"^{re.escape(m)}": n for m, n in alphas.items() if n != alpha},
    }
    return json.dumps(config, indent=2) + "\n"


def read_config(file: str | None) -> dict[str, PyTree]:
    if file is None:
        return {}
    path = Path(file).expanduser()
    path = (path if path.is_dir() else path.parent) / CONFIG
    if not path.is_file():
        raise FileNotFoundError(
            f"there is no {str(path)!r}, which has the adapter's scale; save it too"
        )
    try:
        config = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{str(path)!r} is not valid JSON ({error}); mend it there") from error
    patterns = config.get("alpha_pattern") or {} if isinstance(config, dict) else None
    numbers: list[PyTree] = (
        [config.get("lora_alpha"), *patterns.values()] if isinstance(patterns, dict) else [None]
    )
    if (
        not all(type(n) in (int, float) and 0 < n < 1e300 for n in numbers)
        or config.get("peft_type") != "LORA"
    ):
        raise ValueError(
            f'{str(path)!r} needs "peft_type": "LORA" and a positive "lora_alpha"; save it again'
        )
    return config


def mismatches(adapter: Adapter, config: Mapping[str, PyTree]) -> Iterator[str]:
    if not config:
        return
    yield from (
        f"the config sets {name}, which jx.LoRA lacks" for name in _UNSUPPORTED if config.get(name)
    )
    start = config.get("init_lora_weights", True)
    if start != "pissa" and start not in _PLAIN_STARTS:
        yield f"init_lora_weights is {start!r}, which changed the base model; convert it in PEFT"
    elif (start == "pissa") != (adapter.lora.init == "pissa"):
        wanted = "pissa" if start == "pissa" else "zero"
        yield f"init_lora_weights is {start!r}; give LoRA init={wanted!r}"


def scale_of(config: Mapping[str, PyTree], module: str, rank: int, adapter: Adapter) -> float:
    """The factor that PEFT puts on the update. A pattern is read as a plain name, not run."""
    if not config:
        return float(adapter.lora._scale)
    alpha = config["lora_alpha"]
    for pattern, own in reversed((config.get("alpha_pattern") or {}).items()):
        if re.search(r"[*+?\[(|{]", pattern):
            raise ValueError(
                f"alpha_pattern has the expression {pattern!r}; list the modules by name"
            )
        name = pattern.replace("\\", "").removesuffix("$")
        alpha = own if name == f"^{module}" or f".{module}".endswith(f".{name}") else alpha
    return float(alpha / (rank**0.5 if config.get("use_rslora") else rank))
