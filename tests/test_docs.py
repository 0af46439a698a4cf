"""Every example in the README, the docs, the docstrings and `examples/` runs."""

import doctest
import importlib
import pkgutil
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnet_init as jx
from docs import build_api
from tests.support import ROOT, accuracy_in, run_python

PAGES = {
    page.name: blocks
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (blocks := re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL))
}
DOCSTRINGS = [
    example
    for module in pkgutil.walk_packages(jx.__path__, "jaxnet_init.")
    for example in doctest.DocTestFinder().find(
        importlib.import_module(module.name), globs={"jax": jax, "jnp": jnp, "np": np, "jx": jx}
    )
    if example.examples
]


pytestmark = pytest.mark.usefixtures("users_settings")


@pytest.mark.parametrize("page", PAGES)
def test_page(page):
    code = "\n".join(PAGES[page])
    assert "assert " in code, "a page's examples should check what they claim"
    exec(compile(code, page, "exec"), {"__name__": "__main__"})


@pytest.mark.parametrize("docstring", DOCSTRINGS, ids=lambda docstring: docstring.name)
def test_docstring(docstring):
    assert doctest.DocTestRunner().run(docstring).failed == 0


@pytest.mark.parametrize(("example", "least"), [("resnet", 95), ("gpt", 45), ("tagger", 95)])
@pytest.mark.slow
def test_an_example_learns(example, least):
    assert accuracy_in(run_python("-m", f"examples.{example}")) >= least


def test_the_demo_learns():
    printed = run_python("examples/digits.py")
    assert printed.startswith("16 layers")
    assert accuracy_in(printed) >= 95


def test_the_api_reference_is_up_to_date():
    assert build_api.PAGE.read_text(encoding="utf-8") == build_api.page(), "run docs/build_api.py"


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for file, anchor in re.findall(
            r"\]\(([^)#\s]*)#?([^)\s]*)\)", page.read_text(encoding="utf-8")
        ):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
                slugs = [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]
                assert anchor in slugs, (page.name, anchor)
