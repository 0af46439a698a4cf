"""Questions about a network, and what is built on them, beside the same for its Linen twin."""

from functools import partial

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn
from jax.flatten_util import ravel_pytree

import jaxnet_init as jx
from benchmarks.sweep.table import KEY, Row, table


def _row(depth: int) -> Row:
    spec = jx.Sequential(*[jx.Dense(37, 37)] * depth)
    twin = nn.Sequential([nn.Dense(37) for _ in range(depth)])
    params, x = jx.init(spec, KEY), jnp.ones((1, 37))
    vector, unravel = ravel_pytree(params)

    def shapes() -> dict:
        return jax.eval_shape(twin.init, KEY, x)

    adam = optax.adam(1e-3)
    wrapped = jx.optimizer(spec, adam), optax.masked(adam, jax.tree.map(lambda _: True, params))
    return f"{depth} layers", {
        "describe": (partial(jx.describe, spec), shapes),
        "count": (
            partial(jx.num_params, spec),
            lambda: sum(array.size for array in jax.tree.leaves(shapes())),
        ),
        "summary": (lambda: str(jx.summary(spec, x.shape)), partial(twin.tabulate, KEY, x)),
        "flatten": (partial(jx.flatten, spec, params), lambda: ravel_pytree(params)[0]),
        "unflatten": (partial(jx.unflatten, spec, vector), partial(unravel, vector)),
        "init": (partial(jx.init, spec, KEY), partial(twin.init, KEY, x)),
        "jit init": (partial(jax.jit(jx.init), spec, KEY), partial(jax.jit(twin.init), KEY, x)),
        "update": tuple(partial(jax.jit(tx.update), params, tx.init(params)) for tx in wrapped),
    }


def queries() -> None:
    table("Queries", map(_row, (2, 61)), firsts="layers")
