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


def seeds(count, *more):
    """The first few, and some more that have shown a fault."""
    bounds = os.environ.get("TWINS")
    chosen = range(*map(int, bounds.split(":"))) if bounds else [*range(count), *more]
    return pytest.mark.parametrize("seed", chosen)


class Case(NamedTuple):
    """`arrays` has the parameters and the statistics, by path."""

    spec: jx.Layer
    fn: object
    x: np.ndarray
    arrays: dict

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

    def is_shared(self, path):
        """A function's row for a table of positions is the lookup, where a spec's is the sum."""
        return _in_spec(path) and (path == "a" or f"{path}/embedding" not in self.arrays)

    def adopted(self):
        return jx.adopt(self.fn, self.nested(), self.x)

    def both(self, call, **options):
        """What a report gives for the spec, and for the function."""
        of_spec = call(self.spec, self.params, self.x, state=self.state, **options)
        return of_spec, call(self.fn, self.nested(), self.x, **options)


def case_of(seed, *, may_be_ambiguous=True):
    twins = Twins(seed, may_be_ambiguous=may_be_ambiguous)
    (spec, fn), x = twins.model(depth=2)
    print(*twins.spellings)  # shown if the test fails
    arrays = {}
    for number, (path, param) in enumerate(jx.describe(spec).items()):
        spread = param.fan_in**-0.5 if param.role == "weight" else 0.3
        arrays[path] = normals(*param.shape, seed=number) * spread + (param.role == "scale")
    for path, first in by_path(jax.eval_shape(lambda: jx.init_state(spec))).items():
        arrays[path] = np.exp(normals(*first.shape, seed=len(arrays)) / 4) - path.endswith("mean")
    return Case(spec, fn, x, arrays)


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
    case = case_of(seed, may_be_ambiguous=False)
    adopted = case.adopted()
    for preset in jx.presets.he(), jx.presets.gpt2(), jx.presets.fixup():
        assert _drawn_by(preset, adopted) == _drawn_by(preset, case.spec)


@seeds(4)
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


@seeds(2)
def test_the_outputs_agree(seed):
    case = case_of(seed)
    declared, read = case.both(jx.outputs)
    assert_alike(declared["d"], jax.jit(case.fn)(case.nested(), case.x))
    # An output has its axes in the order that the function gives them, so values are sorted.
    for path in filter(case.is_shared, read):
        ours, theirs = (np.sort(y, None) for y in (declared[_in_spec(path)], read[path]))
        assert_alike(theirs, ours, path)


def _by_row(rows, name):
    return {
        (name(row["path"]), *row["slice"]): {
            at: row[at] for at in row.keys() - {"path", "slice", "id"}
        }
        for row in rows
    }


def _told(report):
    places = ((f.kind, _in_spec(f.path) or _layer_of(f.path), f.slice) for f in report.findings)
    return sorted(places)


@seeds(0, 101, 122, 130)
def test_the_reports_agree(seed):
    case = case_of(seed, may_be_ambiguous=False)
    declared, read = (report.to_dict() for report in case.both(jx.diagnose, causal=True))
    read["layers"] = [row for row in read["layers"] if case.is_shared(row["path"])]
    with_rows = {path.rpartition("/")[0] for path in case.arrays if not path.endswith("embedding")}
    assert {_in_spec(row["path"]) for row in read["layers"]} >= set(map(_layer_of, with_rows))
    for table, name in {
        "layers": _in_spec,
        "params": str,
        "attention": _layer_of,
        "streams": _layer_of,
    }.items():
        ours, theirs = _by_row(declared[table], str), _by_row(read[table], name)
        assert not theirs.keys() - ours.keys()
        assert table == "layers" or not ours.keys() - theirs.keys()
        for at, row in theirs.items():
            for column, number in row.items():
                assert_alike(number, ours[at][column], (table, at, column))

    # Then with a fault planted. The programs are compiled by now.
    chance = random.Random(seed)
    factors = [path for path in case.arrays if path.endswith(("kernel", "scale"))]
    factors = [path for path in factors if _in_spec(path.rpartition("/")[0])]
    for factor in 1, 1e5, 1e-6, 0, np.nan:
        print(path := chance.choice(factors), factor)
        harmed = case._replace(arrays=case.arrays | {path: case.arrays[path] * factor})
        of_spec, of_function = map(_told, harmed.both(jx.diagnose, causal=True))
        assert of_function == of_spec


@seeds(1)
def test_lsuv_agrees(seed):
    case = case_of(seed)
    with warnings.catch_warnings(action="ignore"):
        declared, read = map(by_path, case.both(jx.lsuv, where=("*kernel", "a/*")))
    for path, array in declared.items():
        assert_alike(read[path], array, path)
