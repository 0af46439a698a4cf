"""A name that looks like a glob stands for itself, wherever a selector is taken."""

import fnmatch

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxnet_init as jx
from jaxnet_init.core.globs import Paths
from jaxnet_init.initializers import zeros
from tests.support import cpu_mesh, normals

each_name = pytest.mark.parametrize("name", ["h[0]", "h?", "h*"])


def twins(name):
    """As a pattern, the name would match the other layer."""
    return jx.Sequential(jx.Dense(2, 2, name=name), jx.Dense(2, 2, name="h0"))


@each_name
@pytest.mark.parametrize("form", ["{}/kernel", "{}/*"])
def test_rules_and_reinit(key, name, form):
    net, rules = twins(name), {form.format(name): zeros}
    redrawn = jx.reinit(
        lambda p, x: jx.apply(net, p, x), jx.init(net, key), key, normals(1, 2), rules=rules
    )
    for params in (jx.init(jx.WithInit(net, rules), key), redrawn):
        assert not params[name]["kernel"].any()
        assert params["h0"]["kernel"].all()


@each_name
def test_sharding(key, name):
    mesh = cpu_mesh(jax.sharding.AxisType.Auto)
    whole, split = (jax.NamedSharding(mesh, spec) for spec in (jax.P(), jax.P("a")))
    params = jx.init(twins(name), key, sharding={"*": whole, f"{name}/kernel": split})
    assert (params[name]["kernel"].sharding, params["h0"]["kernel"].sharding) == (split, whole)


@each_name
def test_skip_layout_rename_and_ignore(key, name):
    weight = normals(2, 2)
    source = {
        f"{at}.{leaf}": a
        for at in (name, "h0")
        for leaf, a in (("weight", weight), ("bias", np.ones(2)))
    }

    def load(source=source, layout="torch", **options):
        return jx.init(jx.Pretrained(twins(name), source, layout=layout, **options), key)

    params = load(skip=f"{name}/bias")
    assert (params[name]["bias"].sum(), params["h0"]["bias"].sum()) == (0, 2)
    params = load(layout={"*": "torch", f"{name}/kernel": "flax"})
    np.testing.assert_array_equal([params[name]["kernel"], params["h0"]["kernel"].T], [weight] * 2)
    params = load(source | {"new.weight": weight, "new.bias": np.zeros(2)}, rename={name: "new"})
    assert (params[name]["bias"].sum(), params["h0"]["bias"].sum()) == (0, 2)
    with pytest.raises(ValueError, match=r"goes on .*'h1\.weight'"):
        load(source | {"h1.weight": weight, "h[1].weight": weight}, ignore="h[1].*")


@settings(max_examples=300)
@given(
    paths=st.lists(st.from_regex(r"[ab1]{1,3}(/[ab1]{1,3}){0,2}", fullmatch=True), unique=True),
    pieces=st.lists(st.sampled_from(["a", "b", "1", "/", "*", "?", "[ab]", "[!a]"]), max_size=6),
)
def test_the_index_finds_what_fnmatch_finds(paths, pieces):
    glob = "".join(pieces)
    lead = "/" if glob.startswith("*/") else ""
    expected = [path for path in paths if fnmatch.fnmatchcase(lead + path, glob)]
    assert sorted(Paths(paths).matching(glob)) == sorted(expected)


def test_a_rule_for_each_layer_is_tried_on_few_paths():
    paths = Paths(f"net/h{i}/{leaf}" for i in range(2000) for leaf in ("kernel", "bias"))
    for glob in ("net/h1234/*", "*/h1234/kernel"):
        assert len(paths._candidates(glob)) <= 2
