"""The dropout functions, and alpha dropout as a Flax module."""

from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import keras
import torch
from flax import linen as nn
from flax import nnx

import jaxnet_init as jx
from benchmarks.dropout import usual_alpha_dropout
from benchmarks.sweep.table import CASES, KEY, KEYS, MATRICES, PHILOX, Row, table


def dropouts() -> None:
    def normals(key: jax.Array, x: jax.Array) -> jax.Array:
        return jax.random.normal(key, x.shape, x.dtype)

    equinox, by_torch, layers = eqx.nn.Dropout(0.1), torch.nn.functional, keras.layers
    usual = {
        "alpha_dropout": (partial(usual_alpha_dropout, rate=0.1), layers.AlphaDropout),
        "dropout": (lambda key, x: equinox(x, key=key), layers.Dropout),
        "gaussian_dropout": (lambda key, x: x * (1 + normals(key, x) / 3), layers.GaussianDropout),
        "gaussian_noise": (lambda key, x: x + 0.1 * normals(key, x), layers.GaussianNoise),
    }

    def row(name: str, size: str, dtype: str) -> Row:
        x, layer = jnp.ones(MATRICES[size], dtype), usual[name][1](0.1, dtype=dtype)
        pair = (lambda key, x: getattr(jx, name)(key, x, 0.1)), usual[name][0]
        ours, jitted = partial(pair[0], KEY, x), jax.jit(pair[1])
        gradients = (jax.grad(lambda x, key, f=f: f(key, x).var()) for f in pair)
        cells = {
            "eager": (ours, partial(jitted, KEY, x)),
            "jit": tuple(partial(jax.jit(lambda *args, f=f: f(*args)), KEY, x) for f in pair),
            "vmap": tuple(partial(jax.vmap(f, (0, None)), KEYS, x) for f in pair),
            "grad": tuple(partial(jax.jit(gradient), x, KEY) for gradient in gradients),
            "Philox": (ours, partial(jitted, PHILOX, x)),
            "Keras": (ours, partial(layer, x, training=True)),
        }
        if hasattr(by_torch, name):
            tensor = torch.ones(x.shape, dtype=getattr(torch, dtype))
            cells["PyTorch"] = ours, partial(getattr(by_torch, name), tensor, 0.1, True)
        if name == "alpha_dropout":
            linen = (k(0.1, deterministic=False) for k in (jx.linen.AlphaDropout, nn.Dropout))
            cells["linen"] = tuple(partial(each.apply, {}, x, rngs=KEY) for each in linen)
            both = (kind(0.1, rngs=nnx.Rngs(0)) for kind in (jx.nnx.AlphaDropout, nnx.Dropout))
            cells["nnx"] = tuple(partial(each, x) for each in both)
        return f"{name}, {size} {dtype}", cells

    table("Dropout", (row(name, *case) for name in usual for case in CASES))
