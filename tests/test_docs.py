"""Every example in the README, the docs, the docstrings and `examples/` runs.

The manual also has to be whole: every page can be reached, and every argument is described.
"""

import doctest
import importlib
import pkgutil
import re
import tomllib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnet_init as jx
from docs import public
from tests.support import ROOT, accuracy_in, peer, run_python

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
DEFINITIONS = {
    path: thing for path, thing in public.objects().items() if public.is_definition(path, thing)
}

pytestmark = pytest.mark.usefixtures("users_settings")


@pytest.mark.parametrize("page", PAGES)
def test_page(page):
    assert "assert " in "".join(PAGES[page]), "a page's examples should check what they claim"
    names = {"__name__": "__main__"}
    for code in PAGES[page]:
        if "import torch" in code:
            peer("torch")
        exec(compile(code, page, "exec"), names)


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


@pytest.mark.parametrize("path", DEFINITIONS)
def test_a_public_docstring_gives_every_argument(path):
    thing = DEFINITIONS[path]
    described = public.descriptions(thing)
    assert thing.__doc__
    assert [each.name for each in public.arguments(thing) if not described.get(each.name)] == []


def test_arguments_and_their_descriptions_are_inherited():
    class Base(jx.Layer):
        """A base.

        Attributes:
            rows, columns: The sizes,
                not: an entry.
        """

        rows: int
        columns: int

    class Child(Base):
        """A child.

        Attributes:
            columns: Its own.

        forgotten: This is prose.
        """

        forgotten: int

    described = public.descriptions(Child)
    taken = [each.name for each in public.arguments(Child)]
    assert taken == ["rows", "columns", "forgotten", "name"]
    assert (described["rows"], described["columns"]) == ("The sizes, not: an entry.", "Its own.")
    assert "forgotten" not in described


def test_the_reference_has_every_public_module():
    page = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    assert set(re.findall(r"^::: (.*)", page, re.MULTILINE)) == set(public.modules())


def test_the_navigation_and_the_readme_list_every_page():
    pages = {page.name for page in ROOT.glob("docs/*.md")}
    sections = tomllib.loads((ROOT / "zensical.toml").read_text(encoding="utf-8"))["project"]["nav"]
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    assert {page for section in sections for each in section.values() for page in each} == pages
    assert set(re.findall(r"\(docs/([\w-]+\.md)", readme)) == pages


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
