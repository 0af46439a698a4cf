"""Write `api.md` from the docstrings: `python docs/build_api.py`."""

import dataclasses
import inspect
import re
from pathlib import Path
from types import ModuleType

import jaxnet_init as jx
from jaxnet_init.base.values import show

PAGE = Path(__file__).with_name("api.md")
MODULES = {
    "jx": jx,
    "jx.initializers": jx.initializers,
    "jx.presets": jx.presets,
    "jx.constraints": jx.constraints,
    "jx.adapt": jx.adapt,
    "jx.linen": jx.linen,
    "jx.nnx": jx.nnx,
}


def signature(thing: object) -> str:
    """Names and defaults. Flax adds a `parent` to each Linen module."""
    function = thing.__init__ if isinstance(thing, type) else thing
    shown, is_keyword = [], False
    for name, each in inspect.signature(function).parameters.items():
        if name in ("self", "parent") or name.startswith("_"):
            continue
        if each.kind == each.KEYWORD_ONLY and not is_keyword:
            shown.append("*")
        is_keyword |= each.kind in (each.KEYWORD_ONLY, each.VAR_POSITIONAL)
        stars = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "")
        default = "..." if each.default is dataclasses.MISSING else show(each.default)
        shown.append(stars + name + ("" if each.default is each.empty else f"={default}"))
    return f"({', '.join(shown)})"


def markdown(docstring: str) -> str:
    """The text without its examples, and with its sections as lists."""
    text = docstring.partition(">>>")[0].strip()
    text = re.sub(r"\n {8}", " ", text)
    text = re.sub(r"^ {4}([\w, ]+): ", r"- `\1`: ", text, flags=re.MULTILINE)
    text = re.sub(r"^(Args|Attributes):\n", "", text, flags=re.MULTILINE)
    return re.sub(r"^Returns:\n +", "Returns: ", text, flags=re.MULTILINE)


def page() -> str:
    parts = ["# API reference", "Built from the docstrings by `python docs/build_api.py`."]
    for prefix, module in MODULES.items():
        parts.append(f"## `{prefix}`")
        for name in sorted(module.__all__, key=str.lower):
            thing = getattr(module, name)
            if isinstance(thing, ModuleType):
                continue
            if isinstance(thing, jx.Initializer):
                parts += [f"### `{name}`", "An initializer itself, used without a call."]
            elif thing.__name__ != name:
                parts += [f"### `{name}`", f"Another name for `{thing.__name__}`."]
            else:
                parts += [f"### `{name}`", f"    {prefix}.{name}{signature(thing)}"]
                parts.append(markdown(inspect.getdoc(thing)))
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
