"""Parameters that are computed from stored ones before a layer sees them."""

import graphlib
from collections.abc import Callable, Container, Mapping, Sequence

import jax
import jax.numpy as jnp

from jaxnet_init.base import checks
from jaxnet_init.base.errors import listing, located, suggest
from jaxnet_init.base.values import static
from jaxnet_init.core.node import Table
from jaxnet_init.core.param import Derivation, Param, Tie
from jaxnet_init.core.paths import join


def _as_function(value: object, name: str) -> Callable[..., jax.Array]:
    if not callable(value):
        raise TypeError(f"{name} is {checks.brief(value)}; pass a function of arrays")
    return value


class Derived(Derivation):
    """Says that a layer sees `function(*arrays at inputs)` in place of a parameter.

    A wrapper's `edit` adds it to a Param's `derived`. The parameter is still stored if it is among
    its own inputs. The function gets one slice of any stack that lies around the wrapper.

    Attributes:
        function: returns an array of the parameter's shape.
        inputs: paths in the table that the wrapper returns.

    >>> class Positive(jx.Wrapper):
    ...     def edit(self, table):
    ...         kernel = table["kernel"].derive(jx.Derived(jnp.abs, "kernel"))
    ...         return table | {"kernel": kernel}
    >>> params = {"kernel": jnp.array([[-2.0]])}
    >>> jx.apply(Positive(jx.Dense(1, 1, use_bias=False)), params, jnp.ones(1)).tolist()
    [2.0]
    """

    function: Callable[..., jax.Array] = static(check=_as_function)
    inputs: tuple[str, ...] = static(check=checks.one_or_several(checks.text))

    # The parameter's path and its count of stacked axes, in the wrapper's table.
    _anchor: tuple[str, int] | None = static(default=None, kw_only=True)
    # Which built-in wrapper it is from, and whether that one's `forward` can do the work instead.
    _kind: str | None = static(default=None, kw_only=True)
    _may_wait: bool = static(default=False, kw_only=True)

    @property
    def reads_itself(self) -> bool:
        return self._anchor is not None and self._anchor[0] in self.inputs

    def anchored(self, path: str, param: Param) -> Derived:
        return self if self._anchor else self._unchecked(_anchor=(path, param.stacked))


class Derivations:
    """How to compute each derived parameter of a whole spec's table."""

    def __init__(self, table: Table) -> None:
        self._table, self._steps = table, {}
        for path, param in table.items():
            if param.derived:
                with located(path or "Param"):
                    self._steps[path] = [(s, self._inputs(path, s)) for s in _in_turn(param)]
        needs = {
            path: {each for _, inputs in steps for each in inputs if each != path}
            for path, steps in self._steps.items()
        }
        read_by_others = {each for inputs in needs.values() for each in inputs}
        self._may_wait = {
            path: [each for step, inputs in steps if _waits(step) for each in inputs[1:]]
            for path, steps in self._steps.items()
        }
        self._waiting = {
            path
            for path, steps in self._steps.items()
            if len(steps) == 1 and self._may_wait[path] and path not in read_by_others
        }
        try:
            self._order = list(graphlib.TopologicalSorter(needs).static_order())
        except graphlib.CycleError as error:
            circle = listing(error.args[1][1:])
            raise ValueError(f"{circle} are derived from each other; store one of them") from None

    def to_run(self, stored: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
        """Without the work that a wrapper's `forward` does better, unless something else needs it.

        Where that work is done here, its other inputs are left out, which tells the wrapper so.
        """
        arrays = self(stored, self._waiting)
        spent = {
            each for at in self._may_wait.keys() - self._waiting for each in self._may_wait[at]
        }
        return {path: array for path, array in arrays.items() if path not in spent}

    def __call__(
        self, stored: Mapping[str, jax.Array], left: Container[str] = ()
    ) -> dict[str, jax.Array]:
        """The arrays that layers see, but for those `left` out. Frozen ones pass no gradient."""

        def guarded(path: str, array: jax.Array) -> jax.Array:
            return jax.lax.stop_gradient(array) if self._table[path].frozen else array

        arrays = {path: guarded(path, array) for path, array in stored.items()}
        for path in self._order:
            for step, inputs in self._steps.get(path, ()) if path not in left else ():
                with located(path or "Param"):
                    array = self._compute(step, path, inputs, [arrays[each] for each in inputs])
                arrays[path] = array if step.reads_itself else guarded(path, array)
        return arrays

    def _inputs(self, path: str, step: Derivation) -> list[str]:
        if isinstance(step, Tie):
            return [find_source(path, self._table[path], step, self._table)]
        if not (isinstance(step, Derived) and step._anchor):
            raise ValueError("it is derived, but by no wrapper; derive it in a jx.Wrapper's edit")
        scope = path.removesuffix(step._anchor[0]).removesuffix("/")
        inputs = [join(scope, each) for each in step.inputs]
        if missing := [each for each in inputs if each not in self._table]:
            repair = suggest(missing[0], self._table)
            raise ValueError(f"it is derived from {missing[0]!r}, which is no parameter; {repair}")
        return inputs

    def _compute(
        self, step: Derivation, path: str, inputs: Sequence[str], arrays: Sequence[jax.Array]
    ) -> jax.Array:
        param = self._table[path]
        if isinstance(step, Tie):  # every slice of a stack gets the same array
            array = jnp.swapaxes(arrays[0], -1, -2) if step.transpose else arrays[0]
            repeated = range(self._table[inputs[0]].stacked, param.stacked)
            return jnp.broadcast_to(jnp.expand_dims(array, repeated), param.shape)
        assert isinstance(step, Derived)
        assert step._anchor
        function = step.function
        for _ in range(param.stacked - step._anchor[1]):
            function = jax.vmap(function)
        if getattr(array := function(*arrays), "shape", None) != param.shape:
            raise ValueError(
                f"{step!r} gave {checks.brief(array)}; make it give shape {param.shape}"
            )
        return array


def _waits(step: Derivation) -> bool:
    return isinstance(step, Derived) and step._may_wait


def _in_turn(param: Param) -> list[Derivation]:
    """What makes the array, if it is not stored; then what changes it, outer wrappers first."""
    makers = [step for step in param.derived if not step.reads_itself]
    return makers[-1:] + [step for step in param.derived[::-1] if step.reads_itself]


def find_source(path: str, param: Param, tie: Tie, table: Mapping[str, Param]) -> str:
    """The path of what the Param at `path` is tied to.

    A path that the root lacks is sought from the nearest container outward, so a network with a
    tie inside still works as part of a larger one.
    """
    params = {at: p for at, p in table.items() if p.tie is None and p.role != "statistic"}
    names = path.split("/")
    scopes = ["", *("/".join(names[:depth]) for depth in range(len(names) - 1, 0, -1))]
    found = next((full for scope in scopes if (full := join(scope, tie.to)) in params), None)
    if found is None:
        raise ValueError(
            f"it is tied to {tie.to!r}, where no parameter is stored; {suggest(tie.to, params)}"
        )
    source = params[found]
    if not _fits(source, param, tie.transpose):
        repair = "tie it to a parameter of that shape"
        if _fits(source, param, not tie.transpose):
            repair = f"pass transpose={not tie.transpose}"
        raise ValueError(
            f"it needs shape {param.shape}, but {found!r} has {source.shape}"
            f"{' before it is transposed' if tie.transpose else ''}; {repair}"
        )
    return found


def _fits(source: Param, param: Param, transpose: bool) -> bool:
    shape = source.slice_shape
    if transpose and len(shape) < 2:
        return False
    shape = (*shape[:-2], shape[-1], shape[-2]) if transpose else shape
    stack, wanted = source.shape[: source.stacked], param.shape[: param.stacked]
    return shape == param.slice_shape and stack == wanted[: len(stack)]
