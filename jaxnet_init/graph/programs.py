"""A jaxpr that equals every other that computes the same.

Keyed by a function, a cache would compile again for each new lambda, and would keep the values that
an old one closed over. So a function is traced on every call, and keyed by what it computes.
"""

import functools
import os
import weakref
from collections.abc import Hashable
from pathlib import Path

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from jaxnet_init.core import marks
from jaxnet_init.graph.jaxprs import OWN_DERIVATIVE, Call, trace

_JAX = f"{Path(jax.__file__).parent}{os.sep}"


class Program:
    """The arrays that the jaxpr closed over become its first inputs."""

    def __init__(self, jaxpr: Jaxpr) -> None:
        self.jaxpr = jaxpr.with_consts([])

    @functools.cached_property
    def _key(self) -> Hashable:
        return _fingerprint(self.jaxpr, with_derivatives=True)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self._key == other._key

    def __hash__(self) -> int:
        return len(self.jaxpr.eqns)


class _Itself:
    """Stands for what has no value to compare, and keeps its `id` from being used again."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Itself) and self.value is other.value

    def __hash__(self) -> int:
        return id(self.value)


# Of the jaxprs of jitted functions, which come again as the same objects.
_KNOWN: weakref.WeakKeyDictionary[Jaxpr, dict[bool, Hashable]] = weakref.WeakKeyDictionary()


def _fingerprint(jaxpr: Jaxpr, with_derivatives: bool) -> Hashable:
    if with_derivatives in (known := _KNOWN.setdefault(jaxpr, {})):
        return known[with_derivatives]
    made = (var for eqn in jaxpr.eqns for var in eqn.outvars)
    numbers = {var: i for i, var in enumerate((*jaxpr.constvars, *jaxpr.invars, *made))}

    def atom(each: Var | Literal) -> Hashable:
        return each.aval, value(each.val) if isinstance(each, Literal) else numbers[each]

    def value(item: object) -> Hashable:
        match item:
            case Jaxpr():
                return _fingerprint(item, with_derivatives)
            case tuple() | list():
                return tuple(map(value, item))
            case jax.Array():
                return _Itself(item)
            case _ if isinstance(item, float | complex) or hasattr(item, "__array__"):
                return (array := np.asarray(item)).shape, array.dtype, array.tobytes()
        return item if isinstance(item, Hashable) else _Itself(item)

    def step(eqn: JaxprEqn) -> Hashable:
        params = [*eqn.params.items()]
        if eqn.primitive.name in OWN_DERIVATIVE:  # whose rules are new objects on every trace
            params = [("", eqn.params["call_jaxpr"]), ("", with_derivatives and _derivative(eqn))]
        return eqn.primitive, value(params), marks.note_on(eqn), *map(atom, eqn.invars)

    def _derivative(eqn: JaxprEqn) -> Hashable:
        if (eqn.params["call_jaxpr"].debug_info.func_filename or "").startswith(_JAX):
            return None  # JAX's own rules close over nothing

        def pulled_back(*args: jax.Array) -> object:
            outputs, pull_back = jax.vjp(Call(eqn, "", [], [], ()).bind, *args)
            return pull_back(outputs)

        try:
            return _fingerprint(trace(pulled_back, *(var.aval for var in eqn.invars)), False)
        except Exception:  # the backward pass raises it again, if it gets here
            return _Itself(eqn)

    ends = map(atom, (*jaxpr.invars, *jaxpr.outvars))
    known[with_derivatives] = (value(jaxpr.consts), *map(step, jaxpr.eqns), *ends)
    return known[with_derivatives]
