"""A checked call, and its forward and backward pass with probes."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxnet_init.base import checks
from jaxnet_init.base.errors import listing, located
from jaxnet_init.core import masks
from jaxnet_init.core.forward import forward
from jaxnet_init.core.outline import Outline
from jaxnet_init.core.spec import Spec, as_module
from jaxnet_init.initializers import normal
from jaxnet_init.random.keys import as_key
from jaxnet_init.reports import losses
from jaxnet_init.reports.probes import Log, Probes, first_array, places
from jaxnet_init.reports.rows import Rows, rows_of

type Loss = Callable[[Any], jax.Array]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class Survey:
    """What a forward pass shows without running.

    Attributes:
        stacks: for each layer that runs, the lengths of the repeats around it.
    """

    train: bool
    log: Log
    rows: Rows
    stacks: dict[str, tuple[int, ...]]


class Call(NamedTuple):
    """The arguments of `diagnose`, as one pytree."""

    spec: Spec
    params: Any
    x: Any
    state: Any
    key: Any
    mask: masks.Mask
    loss: Loss | None
    survey: Survey


def check_batch_and_loss(x: Any, loss: Any) -> None:
    checks.not_empty(x)
    if not (loss is None or callable(loss)):
        raise TypeError(f"loss is {checks.brief(loss)}; pass a function of the output")


def prepare(
    spec: Spec, params: Any, x: Any, state: Any, key: Any, train: bool, mask: Any, loss: Any
) -> Call:
    """Check the arguments, and trace the forward pass and the loss."""
    with located("diagnose"):
        spec, train = as_module(spec, "spec"), checks.flag(train, "train")
        check_batch_and_loss(x, loss)
        key = None if key is None else as_key(key)
        mask = None if mask is None else masks.as_mask(mask, x)
    given = spec, params, x, state, key, mask
    output, survey = _surveyed.eval_shape(*given, train)
    return Call(*given, None if loss is None else losses.traced(loss, output), survey)


@functools.partial(jax.jit, static_argnames="train")
def _surveyed(spec: Spec, params: Any, x: Any, state: Any, key: Any, mask: Any, train: bool) -> Any:
    outline, log = Outline.of(spec), Log()
    if outline.statistics and state is None:
        raise ValueError(
            f"the spec keeps the statistics {listing(list(outline.statistics))}; "
            "pass state=jx.init_state(spec), and train=True to see it as it trains"
        )
    output, _ = forward(outline, params, state or {}, x, key, train, mask, Probes({}, log))
    if first_array(output) is None:
        raise TypeError("the output has no floats, and so no gradient; leave out the last layer")
    stacks = {place.node.path: place.stack for place in places(outline.root)}
    ran = {path: stacks[path] for path in log.shapes}
    return output, Survey(train, log, rows_of(outline, log), ran)


def both_passes(call: Call, probes: dict[str, Any]) -> tuple[Any, Any, Any, dict[str, Any]]:
    """The loss, the gradients, the new state, and what the probes took."""
    outline, rest = Outline.of(call.spec), (call.x, call.key, call.survey.train, call.mask)

    def run(params: Any, probes: dict[str, Any]) -> tuple[Any, Any]:
        return forward(outline, params, call.state or {}, *rest, Probes(probes, Log()))

    output, pull_back, statistics = jax.vjp(run, call.params, probes, has_aux=True)
    if call.loss is None:
        value, cotangent = None, jax.tree.map(random_like, output)
    else:
        value, cotangent = jax.value_and_grad(call.loss, allow_int=True)(output)
    grads, probes = pull_back(cotangent)
    return value, grads, outline.nest(statistics), probes


def random_like(y: jax.Array) -> Any:
    """What is pulled back when there is no loss."""
    if first_array(y) is None:
        return np.zeros(y.shape, jax.dtypes.float0)
    return jnp.zeros_like(y) + normal(1.0)(jax.random.key(0), y.shape, y.dtype)
