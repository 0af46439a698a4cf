"""Damaged configs, weight files, indexes, folders and adapters load, or get a clear error."""

import json
import sys

import pytest

from tests.support import run_python


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory is Linux's")
def test_each_damaged_input_loads_or_is_refused():
    reports = map(json.loads, run_python("-m", "tests.weights.fuzz", "0", "120").splitlines())
    outcomes = {report["reader"]: report["outcomes"] for report in reports}
    assert len(outcomes) == 7
    for reader, found in outcomes.items():
        assert set(found) == {"loaded", "refused"}, (reader, found)
