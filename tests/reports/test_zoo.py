"""Each fault of the zoo is found at its layer and line, and goes when its remedy is followed."""

import linecache
import re

import jax
import pytest

import jaxnet_init as jx
from benchmarks.zoo.cases import FAULTY, SOUND
from benchmarks.zoo.score import judge
from jaxnet_init.graph.forms import arrays_in
from jaxnet_init.graph.traced import with_arrays

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("users_settings", "quick_compiles")]


def with_defaults(case, message):
    """The subject of a user who draws again what the message names."""
    subject = case.subject()
    if preset := re.search(r"rules=(jx\.presets\.\w+\(.*?\))\)", message):
        arguments = subject.model, subject.params, jax.random.key(1), subject.inputs[0]
        return subject._replace(params=jx.reinit(*arguments, rules=eval(preset[1], {"jx": jx})))
    pattern = (
        r"Give ([^\s[]+)\S* its default init|(\S+) .*(?:draw or load them again|Draw each kernel)"
    )
    named = next(filter(None, re.search(pattern, message).groups()))
    defaults = arrays_in(case.twin().subject().params)
    drawn = {path: array for path, array in defaults.items() if path.startswith(named)}
    return subject._replace(params=with_arrays(subject.params, drawn))


@pytest.mark.parametrize("case", FAULTY, ids=lambda case: case.name[:70])
def test_a_fault_is_found_and_placed_and_its_remedy_clears_it(case):
    first, *more = findings = case.subject().diagnose().findings
    assert judge(case, findings) == (True, True), findings
    if first.kind != "unused":
        file, _, line = first.source.rpartition(":")
        assert "zoo" in file
        assert linecache.getline(file, int(line)).strip()
    if case.slip:
        assert case.advice in first.message  # and the twin, which is sound, has followed it
    elif len(case.edits) != 2:
        assert not more
        assert with_defaults(case, first.message).diagnose().findings == []
    else:  # two zeros, of which the second may show only once the first is mended
        left = with_defaults(case, first.message).diagnose().findings
        assert first.path not in [each.path for each in left]


@pytest.mark.parametrize("case", SOUND, ids=lambda case: case.name)
def test_a_sound_model_has_no_finding(case):
    assert case.subject().diagnose().findings == []
