"""Evidence that a fault hurts, from training or from a wrong result. None of it uses a report."""

import functools

import jax
import numpy as np
import optax

from benchmarks.zoo.subjects import cross_entropy, recurrent
from jaxnet_init.graph.forms import arrays_in
from jaxnet_init.graph.traced import with_arrays


@functools.cache
def _trainer(case):
    subject = case.subject()
    tx = optax.sgd(0.1 if case.family is recurrent else 0.02, 0.9)
    tx = optax.adam(1e-3) if subject.inputs.dtype == np.int32 else tx

    def step(carry, batch):
        def loss(arrays):
            return cross_entropy(
                subject.call(with_arrays(subject.params, arrays), batch[0]), batch[1]
            )

        value, grads = jax.value_and_grad(loss)(carry[0])
        updates, moments = tx.update(grads, carry[1])
        return (optax.apply_updates(carry[0], updates), moments), value

    return tx, jax.jit(step)


@functools.cache
def _sound_loss(twin):
    return trained(twin)[2].mean()


def trained(case):
    """The parameters before and after 120 steps, and each step's loss."""
    subject, (tx, step) = case.subject(), _trainer(case._replace(edits=frozendict()))
    start, losses = arrays_in(subject.params), []
    carry = start, tx.init(start)
    for batch in zip(subject.inputs, subject.labels, strict=True):
        carry, loss = step(carry, batch)
        losses.append(loss)
    return start, jax.device_get(carry[0]), np.asarray(losses)


def slower(case):
    """Its mean loss over the run is a tenth above that of its sound twin, or is not finite."""
    ratio = trained(case)[2].mean() / _sound_loss(case.twin())
    return not ratio < 1.1, f"{ratio:.3g} times the loss"


def nan(case):
    return not np.isfinite(trained(case)[2]).all(), "a loss of NaN"


def stuck(case):
    """A kernel at the place all but stands still for the whole run."""
    start, end, _ = trained(case)
    own = [path for path in start if path.startswith(case.place) and start[path].ndim > 1]
    least = min(abs(end[path] - start[path]).mean() for path in own)
    return least < 1e-5, f"a kernel moved by {least:.1g}"


def idle(case):
    """In the first step, the experts of that block do not all get a gradient."""
    subject = case.subject()
    grads = jax.jit(jax.grad(lambda p, x, y: cross_entropy(subject.call(p, x), y)))(
        subject.params, subject.inputs[0], subject.labels[0]
    )
    count = sum(not each.any() for each in grads["block_1"]["feed"]["up"])
    return count > 0, f"{count} of 4 experts get no gradient"


def alike(case):
    """The steps have different labels, but nearly the same logits."""
    subject = case.subject()
    logits = jax.jit(subject.call)(subject.params, subject.inputs[0])
    share = logits.std(1).mean() / logits.std()
    return share < 0.05, f"the steps' logits differ by {share:.1%}"


def twins(case):
    end = trained(case)[1]
    return np.allclose(end["beside/weight"], end["layers/1/weight"]), "still equal after training"


def _changes(case, changed, watched):
    subject = case.subject()
    x, other = subject.inputs[0], subject.inputs[0].copy()
    other[changed] = subject.inputs[1][changed]
    call = jax.jit(lambda params, x: subject.call(params, x))
    gap = abs(call(subject.params, x) - call(subject.params, other))[watched].max()
    return gap > 1e-3, f"outputs that should not change do, by {gap:.2g}"


def batch(case):
    """Other examples change the first one's output. Batch norms, which do too, are left out."""
    return _changes(case._replace(style=case.style.replace("batch norm", "")), np.s_[1:], 0)


def future(case):
    """The second half of the steps changes the output of the first."""
    half = case.subject().inputs.shape[2] // 2
    return _changes(case, np.s_[:, half:], np.s_[:, :half])
