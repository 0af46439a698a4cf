"""What the notebooks share: scikit-learn's handwritten digits, and a training loop."""

import functools

import jax
import jax.numpy as jnp
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import jaxnet_init as jx

_images, _labels = load_digits(return_X_y=True)
_split = train_test_split(_images, _labels, test_size=0.25, stratify=_labels, random_state=0)
x_train, x_test = (jnp.asarray((x - _split[0].mean()) / _split[0].std()) for x in _split[:2])
y_train, y_test = map(jnp.asarray, _split[2:])

ADAM = optax.adam(3e-3)


def minimise(forward, params, state, key, tx, steps, batch):
    """The trained parameters and each step's loss, for `forward(params, state, x, key)`."""

    def loss(params, state, rows, key):
        logits, state = forward(params, state, x_train[rows], key)
        return optax.softmax_cross_entropy_with_integer_labels(logits, y_train[rows]).mean(), state

    def step(carry, each):
        params, state, moments = carry
        (value, state), grads = jax.value_and_grad(loss, has_aux=True)(params, state, *each)
        updates, moments = tx.update(grads, moments, params)
        return (optax.apply_updates(params, updates), state, moments), value

    row_key, noise_key = jax.random.split(jx.key_for(key, "training"))
    rows = jax.random.randint(row_key, (steps, batch), 0, len(x_train))
    first = params, state, tx.init(params)
    (params, _, _), losses = jax.lax.scan(step, first, (rows, jax.random.split(noise_key, steps)))
    return params, losses


def fit(net, key, *, steps, tx=ADAM, batch=64):
    """`minimise`, for a spec."""
    return _fit(net, jx.init(net, key), key, tx, steps, batch)


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def _fit(net, params, key, tx, steps, batch):
    def forward(params, state, x, key):
        return jx.apply_with_state(net, params, state, x, key=key, train=True)

    return minimise(forward, params, jx.init_state(net), key, jx.optimizer(net, tx), steps, batch)


def accuracy(net, params):
    """On the held-out images."""
    return (jx.apply(net, params, x_test).argmax(axis=1) == y_test).mean()
