"""The file beside PEFT's tensors that says how they are used."""

import contextlib
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from jaxnet_init.base import checks
from jaxnet_init.base.types import PyTree
from jaxnet_init.weights.adapters import Adapter
from jaxnet_init.weights.formats import json_in

CONFIG = "adapter_config.json"
# Settings under which PEFT computes something else, or has changed the base model.
UNSUPPORTED = (
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "lora_bias",
    "target_parameters",
    "use_bdlora",
    "use_qalora",
)
_PLAIN_STARTS = (True, False, "gaussian", "eva", "mica", "nora", "orthogonal")
_MOST_REPEATS = 3


def config_text(
    adapters: Sequence[Adapter], ranks: Mapping[str, int], alphas: Mapping[str, float]
) -> str:
    """For these adapters, with each module's rank and alpha."""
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


class Config:
    """That of a file, or of its folder."""

    def __init__(self, file: str) -> None:
        path = Path(os.path.expanduser(file))
        path = (path if path.is_dir() else path.parent) / CONFIG
        if not path.is_file():
            raise FileNotFoundError(
                f"there is no {str(path)!r}, which has the adapter's scale; save it too"
            )
        settings = json_in(path)
        self._settings: dict[str, PyTree] = settings if isinstance(settings, dict) else {}
        patterns = self._settings.get("alpha_pattern") or {}
        alphas = [*patterns.values()] if isinstance(patterns, dict) else [None]
        if self._settings.get("peft_type") != "LORA" or not all(
            isinstance(alpha, int | float) and 0 < alpha < 1e300
            for alpha in (self._settings.get("lora_alpha"), *alphas)
        ):
            raise ValueError(
                f'{str(path)!r} needs "peft_type": "LORA" and a positive "lora_alpha"; '
                "save it again"
            )
        self._alphas = [(_compiled(pattern), alpha) for pattern, alpha in patterns.items()]

    def mismatches(self, adapter: Adapter) -> Iterator[str]:
        """The settings under which PEFT computes something else than this adapter does."""
        merge = "merge the adapter in PEFT and load that model"
        for name in filter(self._settings.get, UNSUPPORTED):
            yield f"the config sets {name}, which jx.LoRA lacks; {merge}"
        if (dora := bool(self._settings.get("use_dora"))) != adapter.lora.dora:
            yield f"use_dora is {dora}; give LoRA dora={dora}"
        start = self._settings.get("init_lora_weights", True)
        shown = f"init_lora_weights is {checks.brief(start)}"
        if start != "pissa" and start not in _PLAIN_STARTS:
            yield f"{shown}, which changed the base model; {merge}"
        elif (start == "pissa") != (adapter.lora.init == "pissa"):
            yield f"{shown}; give LoRA init={'pissa' if start == 'pissa' else 'zero'!r}"

    def scale(self, module: str, rank: int) -> float:
        """The factor that PEFT puts on a module's update. The first pattern that fits counts."""
        own = (alpha for pattern, alpha in self._alphas if pattern.match(module))
        alpha = next(own, self._settings["lora_alpha"])
        return float(alpha / (rank**0.5 if self._settings.get("use_rslora") else rank))


def _compiled(pattern: str) -> re.Pattern[str]:
    """As PEFT reads it. With groups, or with many repeats, a match could take for ever.

    Python warns of doubled signs, as in `[[`, whose meaning it may change.
    """
    signs = re.sub(r"\\.", "", pattern)
    if (
        not re.search(r"[(){]|([-\[&~|])\1", signs)
        and len(re.findall(r"[*+?]", signs)) <= _MOST_REPEATS
    ):
        with contextlib.suppress(re.PatternError):
            return re.compile(rf"(.*\.)?({pattern})$")
    raise ValueError(
        f"alpha_pattern has the expression {checks.brief(pattern)}; list the modules by name"
    )
