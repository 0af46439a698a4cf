"""What users store must open in every later release. Never regenerate the file: add lines to it.

Each line has a config; its parameters in flat order, with their paths, shapes and first values
under key 0; and the paths of its statistics.
"""

import json
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxnet_init as jx
from tests.specs import SPECS
from tests.support import by_path

LINES = Path(__file__).with_name("format_1.jsonl").read_text(encoding="utf-8").splitlines()
STORED = [json.loads(line) for line in LINES]


def holds(new, old):
    """Whether `new` has all that `old` has. A later release may add fields."""
    if isinstance(old, dict):
        return all(holds(new[name], value) for name, value in old.items())
    if isinstance(old, list):
        return all(holds(*pair) for pair in zip(new, old, strict=True))
    return new == old


@pytest.mark.parametrize("stored", STORED, ids=lambda stored: stored["config"]["type"])
def test_configs_paths_flat_order_and_values(stored):
    spec = jx.from_config(stored["config"])
    assert holds(jx.to_config(spec), stored["config"])
    assert sorted(by_path(jx.init_state(spec))) == stored["state"]
    params = jx.init(spec, jax.random.key(0))
    shapes = {path: list(array.shape) for path, array in by_path(params).items()}
    assert shapes == {path: shape for path, shape, _ in stored["params"]}
    rest = np.asarray(jx.flatten(spec, params))
    for _, shape, values in stored["params"]:
        np.testing.assert_allclose(rest[: len(values)], values, atol=1e-5)
        rest = rest[np.prod(shape, dtype=int) :]


def test_every_spec_is_stored():
    assert set(SPECS) <= {jx.from_config(stored["config"]) for stored in STORED}
