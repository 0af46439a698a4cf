"""Helpers, and specs written the way a user would write them."""

import importlib
import os
import re
import subprocess
import sys
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnet_init as jx

ROOT = Path(__file__).parent.parent

cpu_only = pytest.mark.skipif("__import__('jax').default_backend() != 'cpu'", reason="CPU route")


def peer(name):
    """A library to compare with. Without it the test is skipped, or in CI fails."""
    is_required = os.environ.get("REQUIRE_PEERS")
    return importlib.import_module(name) if is_required else pytest.importorskip(name)


def run_python(*arguments, **environment):
    """Run a fresh interpreter and return what it prints."""
    environment = {**os.environ, "PYTHONPATH": str(ROOT), **environment}
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=ROOT,
        env=environment,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def accuracy_in(printed):
    return float(re.search(r"held-out accuracy: ([\d.]+)%", printed)[1])


def by_path(tree):
    """Leaves by path, according to JAX."""
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in leaves}


def normals(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def scrambled(tree):
    """Other values of the same shapes, so that no zero bias or unit scale hides a mistake."""
    leaves, structure = jax.tree.flatten(tree)
    return structure.unflatten(
        jnp.asarray(normals(*leaf.shape, seed=seed) / 2) for seed, leaf in enumerate(leaves, 1)
    )


def run(spec, params, x, **options):
    """The output of any spec, from its first state."""
    return jx.apply_with_state(spec, params, jx.init_state(spec), x, **options)[0]


def with_gradients(function, *arguments):
    """The output, and its gradients under a fixed cotangent."""

    def both(*arguments):
        output, pull_back = jax.vjp(function, *arguments)
        return output, pull_back(normals(*output.shape, seed=99))

    return jax.jit(both)(*arguments)


def assert_close(actual, expected, tolerance=2e-5):
    chex.assert_trees_all_equal_shapes(actual, expected)
    chex.assert_tree_all_finite(actual)
    chex.assert_trees_all_close(actual, expected, atol=tolerance, rtol=tolerance)


def assert_like_flax(spec, module, x, tolerance=2e-5, **options):
    """Equal outputs and gradients on the same weights."""
    params = scrambled(jx.init(spec, jax.random.key(0)))
    ours = with_gradients(lambda params, x: jx.apply(spec, params, x), params, x)
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        flaxs = with_gradients(lambda p, x: module.apply({"params": p}, x, **options), params, x)
    assert_close(ours, flaxs, tolerance)


def assert_like_torch(spec, function, x):
    """The same, for a `function(params, x)` on tensors."""
    torch = peer("torch")
    arguments = scrambled(jx.init(spec, jax.random.key(0))), x
    tensors = jax.tree.map(lambda a: torch.tensor(np.array(a), requires_grad=True), arguments)
    output = function(*tensors)
    output.backward(torch.tensor(normals(*output.shape, seed=99)))
    expected = output.detach().numpy(), jax.tree.map(lambda tensor: tensor.grad.numpy(), tensors)
    assert_close(with_gradients(lambda params, x: jx.apply(spec, params, x), *arguments), expected)


def cpu_mesh(axis_type, rows=2):
    devices = np.reshape(jax.devices("cpu")[: 2 * rows], (rows, 2))
    return jax.sharding.Mesh(devices, ("a", "b"), axis_types=(axis_type,) * 2)


class Centre(jx.Layer):
    """Subtracts a running mean over the real steps."""

    features: int
    momentum: float = jx.leaf(default=0.5)

    def parts(self):
        return {
            "scale": jx.Param((self.features,), role="scale"),
            "mean": jx.Param((self.features,), role="statistic"),
        }

    def forward(self, params, x, ctx):
        mean = x.mean(0, where=None if ctx.mask is None else ctx.mask[:, None])
        ctx.update("mean", self.momentum * params["mean"] + (1 - self.momentum) * mean)
        return (x - params["mean"][None]) * params["scale"][None]


class Jitter(jx.Wrapper):
    """Adds noise of its own to a layer's output."""

    def forward(self, params, x, ctx):
        y = super().forward(params, x, ctx)
        return y + jax.random.normal(ctx.key(), y.shape) if ctx.train else y


class Stack(jx.Wrapper):
    """Stacks a layer's parameters and scans over them."""

    n: int

    def edit(self, table):
        return {
            path: param.replace(shape=(self.n, *param.shape), stacked=param.stacked + 1)
            for path, param in table.items()
        }

    def forward(self, params, x, ctx):
        def step(x, each):
            key, params = each
            return (ctx.with_key(key) if ctx.train else ctx).call_wrapped(params, x), None

        keys = jax.random.split(ctx.key(), self.n) if ctx.train else jnp.arange(self.n)
        return jax.lax.scan(step, x, (keys, params))[0]
