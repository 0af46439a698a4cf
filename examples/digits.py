"""Train a 16-layer self-normalising network on scikit-learn's handwritten digits."""

import jax
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import jaxnet_init as jx

DEPTH, WIDTH, DROPOUT = 16, 128, 0.02
EPOCHS, BATCH = 60, 64


def network() -> jx.Sequential:
    hidden = []
    for inputs in [64] + [WIDTH] * (DEPTH - 2):
        hidden += [jx.Dense(inputs, WIDTH), jx.Activation("selu"), jx.AlphaDropout(DROPOUT)]
    return jx.Sequential(*hidden, jx.Dense(WIDTH, 10, name="head"))


def digits() -> list[jax.Array]:
    """Training and held-out images and labels, at the mean 0 and variance 1 that SELU keeps."""
    images, labels = load_digits(return_X_y=True)
    x_train, x_test, y_train, y_test = train_test_split(
        images, labels, test_size=0.25, stratify=labels, random_state=0
    )
    x_train, x_test = ((x - x_train.mean()) / x_train.std() for x in (x_train, x_test))
    return jax.device_put([x_train, y_train, x_test, y_test])


def main(seed: int = 0) -> None:
    x_train, y_train, x_test, y_test = digits()
    init_key, train_key = jax.random.split(jax.random.key(seed))
    net = network()
    params = jx.init(net, init_key)
    print(f"{DEPTH} layers, {jx.num_params(net):,} parameters, {len(x_train):,} training images")

    steps = len(x_train) // BATCH
    optimizer = optax.adam(optax.cosine_decay_schedule(1e-3, EPOCHS * steps))

    def loss(params, rows, key):
        logits = jx.apply(net, params, x_train[rows], key=key, train=True)
        return optax.softmax_cross_entropy_with_integer_labels(logits, y_train[rows]).mean()

    def step(carry, batch):
        params, moments = carry
        value, grads = jax.value_and_grad(loss)(params, *batch)
        updates, moments = optimizer.update(grads, moments)
        return (optax.apply_updates(params, updates), moments), value

    @jax.jit
    def epoch(carry, key):
        order_key, dropout_key = jax.random.split(key)
        rows = jax.random.permutation(order_key, len(x_train))[: steps * BATCH]
        batches = rows.reshape(steps, BATCH), jax.random.split(dropout_key, steps)
        return jax.lax.scan(step, carry, batches)

    moments = optimizer.init(params)
    for number, key in enumerate(jax.random.split(train_key, EPOCHS), start=1):
        (params, moments), losses = epoch((params, moments), key)
        if number == 1 or number % 5 == 0:
            print(f"epoch {number:>2}/{EPOCHS}  loss {losses.mean():.4f}", flush=True)

    correct = jx.apply(net, params, x_test).argmax(axis=-1) == y_test
    print(f"held-out accuracy: {correct.mean():.1%} of {len(y_test)} images")


if __name__ == "__main__":
    main()
