"""Each layer on (batch, time, features), in training. Other libraries meet our jitted call."""

from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import keras
import numpy as np
import torch
from flax import linen as nn
from flax import nnx

import jaxnet_init as jx
from benchmarks.sweep.table import KEY, Row, table

_CASES = [
    ("tiny", (2, 7, 6), "float32"),
    ("odd", (19, 83, 171), "float32"),
    ("large", (23, 157, 417), "float32"),
    ("large", (23, 157, 417), "bfloat16"),
]


class _Twins(NamedTuple):
    """Equinox's takes one example. It and PyTorch's take the features first, if `is_turned`."""

    spec: jx.Layer
    linen: nn.Module
    nnx: Any = None
    equinox: Any = None
    keras: Any = None
    torch: Any = None
    is_turned: bool = False


def _each_step(layer: Any) -> Any:
    return jax.tree_util.Partial(lambda layer, x: jax.vmap(layer)(x), layer)


def _in_time(cell: Any, states: int = 1) -> Any:
    def run(cell: Any, x: jax.Array) -> Any:
        zeros = jnp.zeros(cell.hidden_size, x.dtype)

        def step(state: Any, x: jax.Array) -> Any:
            return (state := cell(x, state)), jax.tree.leaves(state)[0]

        return jax.lax.scan(step, zeros if states == 1 else (zeros,) * states, x)[1]

    return jax.tree_util.Partial(run, cell)


def _stateless(function: Any) -> nn.Module:
    return nn.Sequential([function])


class _Positions(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        return x + self.param("table", nn.initializers.normal(), (200, x.shape[-1]))[: x.shape[1]]


class _SelfAttention(torch.nn.MultiheadAttention):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(x, x, x, need_weights=False)[0]


def _layers(n: int) -> dict[str, Any]:
    r, k, by_keras, by_torch = {"rngs": nnx.Rngs(0)}, {"key": KEY}, keras.layers, torch.nn
    steps = {"return_sequences": True}
    return {
        "Dense": lambda: _Twins(
            jx.Dense(n, n),
            nn.Dense(n),
            nnx.Linear(n, n, **r),
            _each_step(eqx.nn.Linear(n, n, **k)),
            by_keras.Dense(n),
            by_torch.Linear(n, n),
        ),
        "Conv": lambda: _Twins(
            jx.Conv(n, n, (5,)),
            nn.Conv(n, (5,)),
            nnx.Conv(n, n, (5,), **r),
            eqx.nn.Conv1d(n, n, 5, padding=2, **k),
            by_keras.Conv1D(n, 5, padding="same"),
            by_torch.Conv1d(n, n, 5, padding=2),
            True,
        ),
        "depthwise Conv": lambda: _Twins(
            jx.Conv(n, n, (5,), groups=n),
            nn.Conv(n, (5,), feature_group_count=n),
            nnx.Conv(n, n, (5,), feature_group_count=n, **r),
            eqx.nn.Conv1d(n, n, 5, padding=2, groups=n, **k),
            by_keras.DepthwiseConv1D(5, padding="same"),
            by_torch.Conv1d(n, n, 5, padding=2, groups=n),
            True,
        ),
        "ConvTranspose": lambda: _Twins(
            jx.ConvTranspose(n, n, (4,), strides=2),
            nn.ConvTranspose(n, (4,), (2,)),
            nnx.ConvTranspose(n, n, (4,), (2,), **r),
            eqx.nn.ConvTranspose1d(n, n, 4, 2, 1, **k),
            by_keras.Conv1DTranspose(n, 4, 2, "same"),
            by_torch.ConvTranspose1d(n, n, 4, 2, 1),
            True,
        ),
        "Embedding": lambda: _Twins(
            jx.Embedding(999, n),
            nn.Embed(999, n),
            nnx.Embed(999, n, **r),
            _each_step(eqx.nn.Embedding(999, n, **k)),
            by_keras.Embedding(999, n),
            by_torch.Embedding(999, n),
        ),
        "PositionEmbedding": lambda: _Twins(jx.PositionEmbedding(200, n), _Positions()),
        "attention": lambda: _Twins(
            jx.MultiHeadAttention(n, 3),
            nn.MultiHeadAttention(3),
            nnx.MultiHeadAttention(3, n, decode=False, **r),
            jax.tree_util.Partial(lambda f, x: f(x, x, x), eqx.nn.MultiheadAttention(3, n, **k)),
            torch=_SelfAttention(n, 3, batch_first=True),
        ),
        "PReLU": lambda: _Twins(
            jx.PReLU(),
            nn.PReLU(),
            nnx.PReLU(),
            eqx.nn.PReLU(jnp.float32(0.01)),
            by_keras.PReLU(shared_axes=(1, 2)),
            by_torch.PReLU(),
        ),
        "LayerNorm": lambda: _Twins(
            jx.LayerNorm(n),
            nn.LayerNorm(),
            nnx.LayerNorm(n, **r),
            _each_step(eqx.nn.LayerNorm(n)),
            by_keras.LayerNormalization(),
            by_torch.LayerNorm(n),
        ),
        "RMSNorm": lambda: _Twins(
            jx.RMSNorm(n),
            nn.RMSNorm(),
            nnx.RMSNorm(n, **r),
            _each_step(eqx.nn.RMSNorm(n, use_bias=False)),
            by_keras.RMSNormalization(),
            by_torch.RMSNorm(n),
        ),
        "GroupNorm": lambda: _Twins(
            jx.GroupNorm(n, 3),
            nn.GroupNorm(3),
            nnx.GroupNorm(n, 3, **r),
            eqx.nn.GroupNorm(3, n),
            by_keras.GroupNormalization(3),
            by_torch.GroupNorm(3, n),
            True,
        ),
        "BatchNorm": lambda: _Twins(
            jx.BatchNorm(n),
            nn.BatchNorm(False),
            nnx.BatchNorm(n, **r),
            None,
            by_keras.BatchNormalization(),
            by_torch.BatchNorm1d(n),
            True,
        ),
        "RNN": lambda: _Twins(
            jx.RNN(n, n),
            nn.RNN(nn.SimpleCell(n)),
            nnx.RNN(nnx.SimpleCell(n, n, **r)),
            None,
            by_keras.SimpleRNN(n, **steps),
            by_torch.RNN(n, n, batch_first=True),
        ),
        "LSTM": lambda: _Twins(
            jx.LSTM(n, n),
            nn.RNN(nn.OptimizedLSTMCell(n)),
            nnx.RNN(nnx.OptimizedLSTMCell(n, n, **r)),
            _in_time(eqx.nn.LSTMCell(n, n, **k), 2),
            by_keras.LSTM(n, **steps),
            by_torch.LSTM(n, n, batch_first=True),
        ),
        "GRU": lambda: _Twins(
            jx.GRU(n, n),
            nn.RNN(nn.GRUCell(n)),
            nnx.RNN(nnx.GRUCell(n, n, **r)),
            _in_time(eqx.nn.GRUCell(n, n, **k)),
            by_keras.GRU(n, **steps),
            by_torch.GRU(n, n, batch_first=True),
        ),
        "MaxPool": lambda: _Twins(
            jx.MaxPool((2,)),
            _stateless(lambda x: nn.max_pool(x, (2,), (2,))),
            None,
            eqx.nn.MaxPool1d(2, 2),
            by_keras.MaxPooling1D(2),
            by_torch.MaxPool1d(2),
            True,
        ),
        "AvgPool": lambda: _Twins(
            jx.AvgPool((2,)),
            _stateless(lambda x: nn.avg_pool(x, (2,), (2,))),
            None,
            eqx.nn.AvgPool1d(2, 2),
            by_keras.AveragePooling1D(2),
            by_torch.AvgPool1d(2),
            True,
        ),
        "GlobalAvgPool": lambda: _Twins(jx.GlobalAvgPool(), _stateless(lambda x: x.mean(1))),
        "Flatten": lambda: _Twins(jx.Flatten(), _stateless(lambda x: x.reshape(len(x), -1))),
        "Activation": lambda: _Twins(jx.Activation("selu"), _stateless(nn.selu)),
    }


def _row(name: str, size: str, shape: tuple[int, ...], dtype: str) -> Row:
    twins = _layers(shape[-1])[name]()
    spec, values = twins.spec, np.random.default_rng(0).standard_normal(shape, np.float32)
    values = (abs(values[..., 0]) * 99).astype(np.int32) if name == "Embedding" else values
    x = jnp.asarray(values, None if name == "Embedding" else dtype)
    state, variables = jx.init_state(spec), jx.linen.init(twins.linen, KEY, x)

    def ours(params: Any, x: Any) -> Any:
        return jx.apply_with_state(spec, params, state, x, train=True)[0]

    def flax(params: Any, x: Any) -> Any:
        return twins.linen.apply({**variables, "params": params}, x, mutable="batch_stats")[0]

    def gradient(forward: Any) -> Any:
        wanted = 0 if name == "Embedding" else (0, 1)
        return jax.jit(jax.grad(lambda *args: jnp.square(forward(*args)).sum(), wanted))

    own, theirs = jax.tree.map(
        lambda array: array.astype(dtype), (jx.init(spec, KEY), variables.get("params", {}))
    )
    sides, both = ((ours, own), (flax, theirs)), jnp.stack([x, x])
    ways = {"eager": lambda forward: forward, "jit": jax.jit, "grad": gradient}
    cells = {w: tuple(partial(way(f), p, x) for f, p in sides) for w, way in ways.items()}
    cells["vmap"] = tuple(partial(jax.jit(jax.vmap(f, (None, 0))), p, both) for f, p in sides)
    if dtype == "float32":
        hosted = partial(
            jx.linen.Module(spec).apply, {"params": own, "batch_stats": state}, x, True
        )
        cells["linen"] = partial(hosted, mutable="batch_stats"), cells["eager"][1]
        if twins.nnx:
            module = jx.nnx.Module(spec, rngs=nnx.Rngs(0))
            cells["nnx"] = partial(module, x), partial(twins.nnx, x)
        cells |= {peer: (cells["jit"][0], call) for peer, call in _peers(twins, values).items()}
    return f"{name}, {size} {dtype}", cells


def _peers(twins: _Twins, values: np.ndarray) -> dict[str, Any]:
    turned, calls = values.swapaxes(1, 2).copy() if twins.is_turned else values, {}
    if twins.equinox:
        arrays, rest = eqx.partition(twins.equinox, eqx.is_array)
        forward = jax.jit(lambda arrays, x: jax.vmap(eqx.combine(arrays, rest))(x))
        calls["Equinox"] = partial(forward, arrays, jnp.asarray(turned))
    if layer := twins.keras:
        layer.build(values.shape)
        held = layer.trainable_variables, layer.non_trainable_variables
        forward = jax.jit(lambda *args: layer.stateless_call(*args, training=True)[0])
        calls["Keras"] = partial(
            forward, *([v.value for v in each] for each in held), jnp.array(values)
        )
    if twins.torch:
        calls["PyTorch"] = partial(torch.no_grad()(twins.torch.__call__), torch.tensor(turned))
    return calls


def layers() -> None:
    table("Layers", (_row(name, *case) for name in _layers(3) for case in _CASES))
