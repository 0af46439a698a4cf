"""A random spec and the same model as a function agree on tables, outputs and reports.

For a longer campaign, give a range of seeds, as in `TWINS=0:500 pytest tests/test_twins.py`.
"""

import functools
import os
import random
import warnings
from typing import NamedTuple

import chex
import jax
import numpy as np
import pytest

import jaxnet_init as jx
from tests.support import by_path, normals
from tests.twins import Twins

pytestmark = pytest.mark.usefixtures("quick_compiles", "users_settings")


def seeds(count):
    return pytest.mark.parametrize(
        "seed", range(*map(int, os.environ.get("TWINS", f"0:{count}").split(":")))
    )


class Case(NamedTuple):
    """`arrays` has the parameters and the statistics, by path."""

    spec: jx.Layer
    fn: object
    x: np.ndarray
    arrays: dict
    is_ambiguous: bool

    def nested(self, paths=None):
        tree = {}
        for path in self.arrays if paths is None else paths:
            *parents, leaf = path.split("/")
            functools.reduce(lambda at, k: at.setdefault(k, {}), parents, tree)[leaf] = self.arrays[
                path
            ]
        return tree

    @property
    def params(self):
        return self.nested(jx.describe(self.spec))

    @property
    def state(self):
        return self.nested(self.arrays.keys() - jx.describe(self.spec).keys())

    def adopted(self):
        return jx.adopt(self.fn, self.nested(), self.x)

    def both(self, call, **options):
        """What a report gives for the spec, and for the function."""
        of_spec = call(self.spec, self.params, self.x, state=self.state, **options)
        return of_spec, call(self.fn, self.nested(), self.x, **options)


def case_of(seed):
    twins = Twins(seed)
    (spec, fn), x = twins.model(int(os.environ.get("DEPTH", 2)))
    print(*twins.spellings)  # shown if the test fails
    arrays = {}
    for number, (path, param) in enumerate(jx.describe(spec).items()):
        spread = param.fan_in**-0.5 if param.role == "weight" else 0.3
        arrays[path] = normals(*param.shape, seed=number) * spread + (param.role == "scale")
    for path, first in by_path(jax.eval_shape(lambda: jx.init_state(spec))).items():
        arrays[path] = np.exp(normals(*first.shape, seed=len(arrays)) / 4) - path.endswith("mean")
    return Case(spec, fn, x, arrays, twins.is_ambiguous)


def assert_alike(actual, expected, what=""):
    np.testing.assert_allclose(
        actual, expected, rtol=2e-3, atol=2e-4 * np.abs(expected).max() + 1e-5, err_msg=str(what)
    )


def _facts(param):
    facts = param.shape, param.role, param.stack_axes
    if param.role == "weight":
        return *facts, param.fans(), [*map(sorted, param._axis_order())], param.groups, param.blocks
    return *facts, param.fans() if param.role == "embedding" else None


@seeds(40)
def test_the_tables_agree(seed):
    case = case_of(seed)
    declared, read = (
        {path: _facts(param) for path, param in jx.describe(each).items()}
        for each in (case.spec, case.adopted())
    )
    assert read == declared


def _drawn_by(preset, spec):
    try:
        table = jx.describe(jx.WithInit(spec, preset))
    except ValueError as error:
        return str(error).partition("finds no")[2].split()[0]  # a branch, or a last layer
    return {path: repr(param.init) for path, param in table.items() if param.role == "weight"}


@seeds(20)
def test_presets_find_the_same_branches(seed):
    case = case_of(seed)
    adopted = case.adopted()
    for preset in (
        jx.presets.he(),
        *[jx.presets.gpt2(), jx.presets.fixup()] * (not case.is_ambiguous),
    ):
        assert _drawn_by(preset, adopted) == _drawn_by(preset, case.spec)


@seeds(6)
@pytest.mark.parametrize("layout", ["flax", "torch", "gpt2"])
def test_loading_undoes_an_export(seed, layout, key):
    case = case_of(seed)
    for spec in case.spec, case.adopted():
        tensors = jx.export(spec, case.params, state=case.state, layout=layout)
        loaded = jx.Pretrained(spec, tensors, layout=layout)
        params, state = jx.init(loaded, key), jx.init_state(loaded)
        chex.assert_trees_all_equal(by_path(params) | by_path(state), case.arrays)
        chex.assert_trees_all_equal(jx.export(loaded, params, state=state), tensors)


def _layer_of(path):
    """A spec's attention is one layer, where a function's is four."""
    layer, _, last = path.rpartition("/")
    return layer if last in ("query", "key", "value", "out", "embedding") else path


def _in_spec(path):
    """The spec's row for a function's, if it has one. An activation is the next of its chain."""
    layer, _, last = path.rpartition("/")
    if last in ("query", "key", "value"):
        return None
    if last in ("relu", "tanh", "silu", "elu", "leaky_relu"):
        return layer[:-1] + chr(ord(layer[-1]) + 1)
    return _layer_of(path)


@seeds(4)
def test_the_outputs_and_the_numbers_agree(seed):
    case = case_of(seed)
    declared, read = (report.to_dict() for report in case.both(jx.diagnose))
    layers = {path.rpartition("/")[0] for path in case.arrays if not path.endswith("embedding")}
    assert {_in_spec(row["path"]) for row in read["layers"]} >= set(map(_layer_of, layers))
    # A function's row for a table of positions is the lookup, and a spec's is the sum.
    read["layers"] = [
        r for r in read["layers"] if r["path"] == "a" or f"{r['path']}/embedding" not in case.arrays
    ]
    for table in "layers", "params", "attention", *["streams"] * (not case.is_ambiguous):
        name = {"layers": _in_spec, "params": str}.get(table, _layer_of)
        ours = {
            (_layer_of(r["path"]) if table != "params" else r["path"], *r["slice"]): r
            for r in declared[table]
        }
        theirs = {(name(r["path"]), *r["slice"]): r for r in read[table] if name(r["path"])}
        assert not theirs.keys() - ours.keys()
        assert table == "layers" or not ours.keys() - theirs.keys()
        for at, row in theirs.items():
            for column in row.keys() - {"path", "slice", "id"}:
                assert_alike(row[column], ours[at][column], (table, at, column))
    assert _told(read) == _told(declared)


def _told(report):
    return sorted(
        (f["kind"], _in_spec(f["path"]) or _layer_of(f["path"]), f["slice"])
        for f in report["findings"]
    )


@seeds(4)
def test_a_planted_fault_gets_the_same_findings(seed):
    case, chance = case_of(seed), random.Random(seed)
    for _ in range(3 * (not case.is_ambiguous)):
        path = chance.choice(
            [
                path
                for path in case.arrays
                if path.endswith(("kernel", "scale")) and _in_spec(path.rpartition("/")[0])
            ]
        )
        factor = chance.choice([1e5, 1e-6, 0, np.nan])
        print(path, factor)
        harmed = case._replace(arrays=case.arrays | {path: case.arrays[path] * factor})
        declared, read = (report.to_dict() for report in harmed.both(jx.diagnose, causal=True))
        assert _told(read) == _told(declared)


@seeds(2)
def test_lsuv_agrees(seed):
    case = case_of(seed)
    with warnings.catch_warnings(action="ignore"):
        declared, read = map(by_path, case.both(jx.lsuv, where=("*kernel", "a/embedding")))
    for path, array in declared.items():
        assert_alike(read[path], array, path)
