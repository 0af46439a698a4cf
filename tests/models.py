"""Small models of every library, adopted. Each takes and gives (batch, time, 4)."""

import functools
from typing import NamedTuple

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
from flax import linen as nn
from flax import nnx

import jaxnet_init as jx
from tests.support import normals

KEY, X = jax.random.key(3), normals(2, 6, 4)


class Model(NamedTuple):
    """`fn` gives `(output, new state)` if the model has statistics that its library returns."""

    fn: object
    own: object

    def adopted(self):
        return jx.adopt(self.fn, self.own, X, key=KEY, train=True, mask=None)

    def __call__(self, own, x=X, train=True):
        output = self.fn(own, x, key=KEY, train=train, mask=None)
        return output[0] if isinstance(output, tuple) else output


def with_users_settings(fn):
    @functools.wraps(fn)
    def call(*args, **kwargs):
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            return fn(*args, **kwargs)

    return call


class InLinen(nn.Module):
    full: bool

    @nn.compact
    def __call__(self, x, train):
        init = nn.initializers.lecun_normal()
        init = nn.with_logical_partitioning(init, (None, "hidden")) if self.full else init
        x = nn.Dense(8, use_bias=False, kernel_init=init)(x)
        if self.full:
            x = x + self.variable("constants", "shift", jnp.linspace, 0, 1, 8).value
            x = nn.BatchNorm(not train, momentum=0.5)(x)
        return nn.Dense(4)(nn.tanh(x))


def linen(full):
    def fn(variables, x, key, train, mask):
        return InLinen(full).apply(variables, x, train, mutable=full and "batch_stats")

    return fn, InLinen(full).init(KEY, X, False)


class InNnx(nnx.Module):
    def __init__(self, full, rngs):
        self.layers = nnx.List(
            [nnx.Linear(4, 8, use_bias=False, rngs=rngs), nnx.Linear(8, 4, rngs=rngs)]
        )
        self.norm = nnx.BatchNorm(8, momentum=0.5, rngs=rngs) if full else nnx.data(None)
        self.shift = nnx.Variable(jnp.linspace(0, 1, 8))

    def __call__(self, x, train):
        x = self.layers[0](x) + self.shift[...]
        x = x if self.norm is None else self.norm(x, use_running_average=not train)
        return self.layers[1](nnx.tanh(x))


def in_nnx(full):
    return lambda model, x, key, train, mask: model(x, train), InNnx(full, nnx.Rngs(0))


class InEquinox(eqx.Module):
    first: eqx.nn.Linear
    norm: eqx.nn.BatchNorm
    last: eqx.nn.Linear

    def __init__(self):
        self.first = eqx.nn.Linear(4, 8, use_bias=False, key=KEY)
        self.norm = eqx.nn.BatchNorm(8, "rows", momentum=0.5, mode="batch")
        self.last = eqx.nn.Linear(8, 4, key=jax.random.key(4))

    def __call__(self, x, state, train):
        x, state = self.norm(self.first(x), state, inference=not train)
        return self.last(jnp.tanh(x)), state


def equinox(full):
    def fn(own, x, key, train, mask):
        if not full:
            return jax.vmap(jax.vmap(own))(x)
        if jax.sharding.get_abstract_mesh().explicit_axes:  # JAX cannot yet map a named axis there
            x = jax.sharding.reshard(x, jax.P())
        each = functools.partial(own[0], state=own[1], train=train)
        y, state = jax.vmap(each, out_axes=(0, None), axis_name="rows")(x.reshape(-1, 4))
        return y.reshape(x.shape), state

    mlp = eqx.nn.MLP(4, 4, 8, 1, jnp.tanh, key=KEY)
    return fn, eqx.nn.make_with_state(InEquinox)() if full else mlp


def haiku(full):
    @hk.transform_with_state
    def net(x, train):
        x = hk.nets.MLP([8], with_bias=False)(x)
        return hk.Linear(4)(jnp.tanh(hk.BatchNorm(True, True, 0.5)(x, train) if full else x))

    def fn(own, x, key, train, mask):
        return net.apply(*own, key, x, train) if full else net.apply(own, {}, key, x, train)[0]

    own = net.init(KEY, X, True)
    return fn, own if full else own[0]


def plain(full):
    def fn(own, x, key, train, mask):
        x = x @ own["layers"][0]
        if not full:
            return jnp.tanh(x) @ own["layers"][1]
        mean = x.mean((0, 1)) if train else own["running"]["mean"]
        moved = {"mean": (own["running"]["mean"] + mean) / 2}
        return jnp.tanh(x - mean) @ own["layers"][1], moved

    own = {"layers": [jnp.array(normals(4, 8) / 2), jnp.array(normals(8, 4, seed=1) / 3)]}
    return fn, own | ({"running": {"mean": jnp.zeros(8)}, "steps": jnp.array(7)} if full else {})


@functools.cache
def model(name):
    fn, own = with_users_settings(LIBRARIES[name.split()[0]])(name.endswith("statistics"))
    return Model(with_users_settings(fn), own)


LIBRARIES = {"Linen": linen, "NNX": in_nnx, "Equinox": equinox, "Haiku": haiku, "JAX": plain}
NAMES = [f"{library}{more}" for library in LIBRARIES for more in ("", " with statistics")]
