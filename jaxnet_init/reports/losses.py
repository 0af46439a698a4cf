"""A user's loss as an argument of a cached program.

Keyed by the function, a cache would compile again for each new lambda, and would keep the targets
that an old one closed over. So the loss is traced on every call, and keyed by what it computes.
"""

from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Literal, jaxpr_as_fun

from jaxnet_init.base import checks
from jaxnet_init.reports.probes import first_array


def traced(loss: Callable[[Any], jax.Array], output: Any) -> jax.tree_util.Partial:
    """The loss as a pytree, whose leaves are the arrays that it closes over."""
    jaxpr, value = jax.make_jaxpr(lambda output: loss(output), return_shape=True)(output)
    if getattr(value, "shape", None) != () or first_array(value) is None:
        shown = (
            f"{value.dtype}{list(value.shape)}" if hasattr(value, "shape") else checks.brief(value)
        )
        raise TypeError(f"loss returned {shown}; return one float, as with .mean()")
    return jax.tree_util.Partial(_evaluate, _Computation(jaxpr.jaxpr), list(jaxpr.consts))


@jax.tree_util.register_static
class _Computation:
    def __init__(self, jaxpr: Any) -> None:
        self.jaxpr = jaxpr
        made = (var for eqn in jaxpr.eqns for var in eqn.outvars)
        names = {var: i for i, var in enumerate((*jaxpr.constvars, *jaxpr.invars, *made))}

        def name(atom: Any) -> Hashable:
            is_literal = isinstance(atom, Literal)
            return atom.aval, np.asarray(atom.val).tobytes() if is_literal else names[atom]

        steps = ((eqn.primitive, *eqn.params.items(), *map(name, eqn.invars)) for eqn in jaxpr.eqns)
        self._key = (len(jaxpr.constvars), *steps, *map(name, jaxpr.outvars))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Computation) and self._key == other._key

    def __hash__(self) -> int:
        return len(self._key)


def _evaluate(computation: _Computation, consts: list[Any], output: Any) -> jax.Array:
    return jaxpr_as_fun(ClosedJaxpr(computation.jaxpr, consts))(*jax.tree.leaves(output))[0]
