"""Check an installed copy, in an environment that has only the core's dependencies."""

import importlib.util
import sys
from pathlib import Path

import jax

import jaxnet_init as jx

package = Path(jx.__file__).parent
assert package.is_relative_to(sys.prefix), package
assert (package / "py.typed").exists()
assert not any(map(importlib.util.find_spec, ("flax", "optax", "matplotlib", "torch")))

net, key = jx.Sequential(jx.Dense(4, 2), jx.AlphaDropout(0.1)), jax.random.key(0)
output = jx.apply(net, jx.init(net, key), jax.numpy.ones((3, 4)), key=key, train=True)
assert output.shape == (3, 2)
print(f"jaxnet_init {jx.__version__} works with jax {jax.__version__}")
