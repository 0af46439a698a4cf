"""Classifiers of 8 × 8 digits in NNX, Haiku and Equinox. `slip` names a mistake in the code."""

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
from flax import nnx

he = nnx.initializers.he_normal()


def slipped(slip, x):
    """Mistakes that may follow any layer. The features are last, and the batch is first."""
    match slip:
        case "a mean over the batch":
            return x - x.mean(0)
        case "a softmax over the batch":
            return len(x) * jax.nn.softmax(x, axis=0)
        case "a logarithm":
            return jnp.log(x)
        case "a root of zero":
            return x + jnp.sqrt(jnp.square(x - x[..., :1]))
        case "an exponential":
            return (powers := jnp.exp(60 * x)) / (1 + powers)
        case "a variance in float16":
            x = (300 * x).astype(jnp.float16)
            return (x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-3)).astype(jnp.float32)
    return x


class ConvNet(nnx.Module):
    def __init__(self, style, slip, rngs):
        self.style, self.slip = style, slip
        init = nnx.initializers.normal(0.01) if "small kernels" in style else he
        self.stem = nnx.Conv(1, 16, (3, 3), kernel_init=he, rngs=rngs)
        depth = 12 if "deep" in style else 4
        self.convs = nnx.List(
            nnx.Conv(16, 16, (3, 3), kernel_init=init, rngs=rngs) for _ in range(depth)
        )
        last = nnx.initializers.zeros if "zero gains" in style else nnx.initializers.ones
        gains = [nnx.initializers.ones, last] * (depth // 2) * ("batch norm" in style)
        options = {"use_running_average": "running" in style, "rngs": rngs}
        self.norms = nnx.List(nnx.BatchNorm(16, scale_init=gain, **options) for gain in gains)
        self.head = nnx.Linear(64, 10, rngs=rngs)
        if "detection" in style:
            self.tower = nnx.List(
                nnx.Conv(size, 64, (3, 3), kernel_init=nnx.initializers.normal(0.01), rngs=rngs)
                for size in (16, 64, 64, 64)
            )
            prior = nnx.initializers.constant(-4.6)
            self.head = nnx.Linear(
                256, 10, kernel_init=nnx.initializers.normal(0.01), bias_init=prior, rngs=rngs
            )

    def __call__(self, x):
        x = shortcut = nnx.relu(self.stem(x.reshape(-1, 8, 8, 1)))
        for index, conv in enumerate(self.convs):
            x = self.convs[0](x) if (index, self.slip) == (2, "a wrong index") else conv(x)
            x = self.norms[index](x) if self.norms else x
            x = slipped(self.slip, x) if index == 1 else x
            if "residual" in self.style and index % 2:
                x = shortcut = shortcut + x
            else:
                x = nnx.relu(x)
        for conv in getattr(self, "tower", ()):
            x = nnx.relu(conv(x))
        return self.head(nnx.avg_pool(x, (4, 4), (4, 4)).reshape(len(x), -1))


def recurrent(style, slip, x):
    """It reads a row at each step, and gives logits at each."""
    padding = "SAME" if slip == "centred padding" else [(2, 0)]
    x = jnp.tanh(hk.Conv1D(32, 3, padding=padding, name="front")(x))
    x = slipped(slip, hk.Linear(32, name="middle")(x))
    core = {"LSTM": hk.LSTM, "ReLU": hk.VanillaRNN}.get(style, hk.GRU)(32, name="core")
    by_step = x.reshape(8, -1, 32) if slip == "a reshape for a transpose" else x.swapaxes(0, 1)
    y = hk.dynamic_unroll(
        core, by_step, core.initial_state(len(x)), reverse=slip == "a reversed loop"
    )[0]
    y = y.swapaxes(0, 1)
    y = y + y.mean(1, keepdims=True) if slip == "a mean over the steps" else y
    return hk.Linear(10, name="head")(y)


class MLP(eqx.Module):
    layers: list
    beside: eqx.nn.Linear | None
    head: eqx.nn.Linear
    style: str = eqx.field(static=True)
    slip: str = eqx.field(static=True)

    def __init__(self, style, slip, key):
        def dense(size, key):
            layer = eqx.nn.Linear(64, size, key=key)
            gain = 2.0 if style.split()[0] in ("relu", "gelu") and size == 64 else 1.0
            values = jax.random.normal(key, (size, 64)) * (gain / 64) ** 0.5, jnp.zeros(size)
            return (
                layer
                if "torch" in style
                else eqx.tree_at(lambda d: (d.weight, d.bias), layer, values)
            )

        *keys, beside, head = jax.random.split(key, 22 if "deep" in style else 6)
        self.layers, self.style, self.slip = [dense(64, key) for key in keys], style, slip
        self.beside = dense(64, beside) if "two towers" in style else None
        self.head = dense(1 if slip == "a softmax over one class" else 10, head)

    def __call__(self, x):
        activation = getattr(jax.nn, self.style.split()[0])
        for index, layer in enumerate(self.layers):
            y = jax.vmap(layer)(x)
            y = activation(slipped(self.slip, y) if index == 1 else y)
            x = (y + activation(jax.vmap(self.beside)(x))) / 2 if self.beside and index == 1 else y
        logits = jax.vmap(self.head)(x)
        if self.slip == "a softmax over one class":
            return jnp.pad(jax.nn.softmax(logits), ((0, 0), (0, 9)))
        return logits
