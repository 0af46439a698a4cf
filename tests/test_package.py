import ast
import graphlib

import pytest

from tests.support import ROOT, run_python

# Each folder may import from its own rank and below.
RANKS = {
    "base": 0,
    "random": 1,
    "initializers": 2,
    "noise": 2,
    "constraints": 2,
    "core": 3,
    "layers": 4,
    "containers": 4,
    "wrappers": 4,
    "factory": 5,
    "weights": 5,
    "graph": 6,
    "presets": 7,
    "training": 7,
    "schemes": 7,
    "reports": 7,
    "interop": 7,
    "porting": 7,
    "derived": 7,
    "scale": 8,
}
SOURCES = sorted((ROOT / "jaxnet_init").glob("*/*.py"))


def imports(source):
    for node in ast.walk(ast.parse(source.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


@pytest.mark.parametrize("folder", sorted({source.parent.name for source in SOURCES}))
def test_imports_point_one_way_and_are_public(folder):
    for source in (source for source in SOURCES if source.parent.name == folder):
        for name in imports(source):
            # PyTorch documents its dispatch modes under a private name.
            assert name[0] == "torch" or not any(part.startswith("_") for part in name), source
            assert name[0] != "jaxnet_init" or RANKS[name[1]] <= RANKS[folder], source


def test_no_modules_import_each_other_in_a_circle():
    def anywhere(source):
        nodes = ast.walk(ast.parse(source.read_text(encoding="utf-8")))
        return [node for node in nodes if isinstance(node, ast.ImportFrom)]

    graph = {
        f"jaxnet_init.{source.parent.name}.{source.stem}": {
            name
            for n in anywhere(source)
            for name in (n.module, *(f"{n.module}.{a.name}" for a in n.names))
        }
        for source in SOURCES
    }
    assert set(graph) <= set(graphlib.TopologicalSorter(graph).static_order())


def test_importing_is_light_and_touches_nothing():
    code = """
import sys, jax
before = dict(jax.config.values)
import jaxnet_init as jx
jx.describe(jx.Sequential(jx.Dense(2, 2), jx.AlphaDropout(0.1)))
heavy = {"flax", "optax", "chex", "matplotlib", "torch"}
print(heavy & set(sys.modules), before == jax.config.values)
"""
    # Starting any backend would fail under this setting.
    assert run_python("-c", code, JAX_PLATFORMS="no_such_platform").strip() == "set() True"
