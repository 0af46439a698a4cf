"""The training loop and the text that the larger examples share."""

import itertools
import re
from pydoc_data.topics import topics

import jax
import optax

import jaxnet_init as jx


def fit(net, loss, batches, *, steps, learning_rate, seed=0):
    """Minimise `loss(output, targets)` over `(x, targets)` batches. Returns params and state."""
    init_key, train_key = jax.random.split(jax.random.key(seed))
    params, state = jx.init(net, init_key), jx.init_state(net)
    schedule = optax.warmup_cosine_decay_schedule(0, learning_rate, steps // 10, steps)
    tx = jx.optimizer(net, optax.adamw(schedule, weight_decay=0.05, mask=jx.decay_mask(net)))
    print(f"{jx.num_params(net):,} parameters")

    def objective(params, state, key, x, targets):
        output, state = jx.apply_with_state(net, params, state, x, key=key, train=True)
        return loss(output, targets), state

    @jax.jit
    def step(params, state, moments, key, batch):
        differentiate = jax.value_and_grad(objective, has_aux=True)
        (value, state), grads = differentiate(params, state, key, *batch)
        updates, moments = tx.update(grads, moments, params)
        return optax.apply_updates(params, updates), state, moments, value

    moments = tx.init(params)
    for number, batch in enumerate(itertools.islice(batches, steps), start=1):
        key = jax.random.fold_in(train_key, number)
        params, state, moments, value = step(params, state, moments, key, batch)
        if number % (steps // 5) == 0:
            print(f"step {number:>4}/{steps}  loss {value:.3f}", flush=True)
    return params, state


def cross_entropy(logits, labels):
    """The mean over all labels but those of -1."""
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels.clip(0))
    return losses.mean(where=labels >= 0)


def sentences():
    """Sentences of the language reference that ships with Python: for training, and held out."""
    text = " ".join(" ".join(topics.values()).split())
    found = list(dict.fromkeys(re.findall(r"[A-Z][A-Za-z ,]{19,200}\.", text)))
    return [s for index, s in enumerate(found) if index % 10], found[::10]
