"""An initializer of each kind. The named ones differ from these only by a scale."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import keras
import numpy as np
import torch
from flax import linen as nn
from flax import nnx

import jaxnet_init as jx
from benchmarks.sweep.table import CASES, KEY, KEYS, MATRICES, PHILOX, Row, table


def _sparse(key, shape, dtype):
    values, order = (jax.random.normal(each, shape, dtype) for each in jax.random.split(key))
    return jnp.where(order.argsort(0) < math.ceil(0.5 * shape[0]), 0, 0.01 * values)


def _kinds(shape: tuple[int, ...]) -> dict[str, tuple]:
    """Ours, JAX's own or the same by hand, Keras's and PyTorch's."""
    ours, by_keras, by_torch = jx.initializers, keras.initializers, torch.nn.init
    values = np.ones(shape, np.float32)

    def named(name: str, *args: float) -> tuple:
        return getattr(ours, name)(*args), getattr(nn.initializers, name)(*args)

    return {
        "lecun_normal": (*named("lecun_normal"), by_keras.LecunNormal(0), by_torch.trunc_normal_),
        "he_uniform": (*named("he_uniform"), by_keras.HeUniform(0), by_torch.kaiming_uniform_),
        "normal": (*named("normal"), by_keras.RandomNormal(seed=0), by_torch.normal_),
        "truncated_normal": (
            *named("truncated_normal", 1.0, None, -1.0, 3.0),
            None,
            partial(by_torch.trunc_normal_, a=-1, b=3),
        ),
        "uniform": (*named("uniform"), by_keras.RandomUniform(seed=0), by_torch.uniform_),
        "zeros": (*named("zeros_init"), by_keras.Zeros(), by_torch.zeros_),
        "constant": (*named("constant", 0.1), by_keras.Constant(0.1), by_torch.ones_),
        "orthogonal": (*named("orthogonal"), by_keras.Orthogonal(seed=0), by_torch.orthogonal_),
        "delta_orthogonal": (*named("delta_orthogonal"), None, None),
        "identity": (
            ours.identity(partial=True),
            lambda key, shape, dtype: jnp.eye(*shape, dtype=dtype),
            by_keras.Identity(),
            by_torch.eye_,
        ),
        "log_normal": (
            ours.log_normal(),
            lambda key, shape, dtype: jax.random.lognormal(key, 1.0, shape, dtype),
            None,
            torch.Tensor.log_normal_,
        ),
        "binomial": (
            ours.binomial(7, 0.3),
            lambda key, shape, dtype: jax.random.bernoulli(key, 0.3, (7, *shape)).sum(0, dtype),
            None,
            None,
        ),
        "sparse": (ours.sparse(0.5), _sparse, None, partial(by_torch.sparse_, sparsity=0.5)),
        "supplied": (
            ours.supplied(values),
            lambda key, shape, dtype: jnp.array(values, dtype),
            None,
            None,
        ),
    }


def _row(name: str, size: str, dtype: str) -> Row:
    inputs, outputs = MATRICES[size]
    window = (3,) if name == "delta_orthogonal" else ()
    shape = (*window, inputs, outputs)
    *pair, by_keras, by_torch = _kinds(shape)[name]
    draws = [partial(init, shape=shape, dtype=dtype) for init in pair]
    ours, x = partial(draws[0], KEY), jnp.ones((*window, inputs), dtype)
    options = {"use_bias": False, "param_dtype": dtype}
    linen = partial(nn.Conv, outputs, window) if window else partial(nn.Dense, outputs)
    module = partial(nnx.Conv, kernel_size=window) if window else nnx.Linear
    module = partial(module, inputs, outputs, rngs=nnx.Rngs(0), **options)
    cells = {
        "eager": (ours, partial(draws[1], KEY)),
        "jit": tuple(partial(jax.jit(draw), KEY) for draw in draws),
        "vmap": tuple(partial(jax.vmap(draw), KEYS) for draw in draws),
        "linen": tuple(partial(linen(kernel_init=init, **options).init, KEY, x) for init in pair),
        "nnx": tuple(partial(module, kernel_init=init) for init in pair),
        "Philox": (ours, partial(draws[1], PHILOX)),
    }
    if by_keras:
        cells["Keras"] = ours, partial(by_keras, shape, dtype)
    if by_torch:
        cells["PyTorch"] = ours, lambda: by_torch(torch.empty(shape, dtype=getattr(torch, dtype)))
    return f"{name}, {size} {dtype}", cells


def initializers() -> None:
    # At the large size, a factorisation or the peer's sort takes seconds.
    small_only = ("orthogonal", "delta_orthogonal", "sparse", "binomial")
    names = _kinds((1, 1))
    cases = (
        (n, *case) for n in names for case in CASES if n not in small_only or "large" not in case
    )
    table("Initializers", (_row(*case) for case in cases))
