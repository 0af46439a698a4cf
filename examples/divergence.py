"""Train a small transformer at two rates, and find where the faster run began to diverge."""

import jax
import numpy as np
import optax

import jaxnet_init as jx
from examples.gpt import gpt
from examples.training import cross_entropy


def history(rate, steps=150):
    """Of a model that learns to repeat the token before the last."""
    net, tx = gpt(32, 16, 32, 2, 2, 0.0), optax.adam(rate)
    batches = np.random.default_rng(0).integers(32, size=(steps, 16, 16))

    def step(carry, ids):
        params, moments = carry
        labels = jax.numpy.roll(ids, 1, axis=1)
        _, grads, _, stats = jx.grad_with_stats(
            net, params, ids, loss=lambda y: cross_entropy(y, labels)
        )
        updates, moments = tx.update(grads, moments)
        return (optax.apply_updates(params, updates), moments), stats.with_updates(updates)

    params = jx.init(net, jax.random.key(0))
    return jx.History(jax.lax.scan(step, (params, tx.init(params)), batches)[1])


if __name__ == "__main__":
    for rate in (3e-3, 1e-1):
        run = history(rate)
        print(f"Rate {rate}: the last loss is {run.stats.loss[-1]:.2f}. {run}")
    run.plot().savefig("divergence.png")
