"""One call of a spec or of any function, traced. All that reads a model starts from this."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax

from jaxnet_init.base import checks
from jaxnet_init.base.arrays import Arrays, Skeleton
from jaxnet_init.base.types import PyTree
from jaxnet_init.core import marks, masks
from jaxnet_init.core.context import Arguments
from jaxnet_init.core.forward import forward, statistics_in
from jaxnet_init.core.node import Table
from jaxnet_init.core.outline import Outline
from jaxnet_init.core.spec import Layer, Spec, Wrapper, as_module
from jaxnet_init.core.trees import leaf_paths, read
from jaxnet_init.graph.forms import Form, arrays_in, check_function
from jaxnet_init.graph.jaxprs import trace
from jaxnet_init.graph.programs import Program
from jaxnet_init.random.keys import as_key


@dataclasses.dataclass(frozen=True)
class Signature:
    """A program, and what its inputs and outputs are. Equal ones can share a compiled pass.

    Attributes:
        closed_over: how many of the first inputs the function closed over.
        indices: each parameter's and statistic's path, and its place among the inputs.
        statistics, unmarked: the paths that are known to be state, and those that may be.
        data: the places of the model's inputs.
        mask: that of the mask over their steps, if there is one.
        result: what the function returns, whose arrays are the first outputs.
        outputs: the places of those that are not new state.
        new_state: the path of each statistic that has a new value, and that output's place.
    """

    program: Program
    closed_over: int
    indices: tuple[tuple[str, int], ...]
    statistics: frozenset[str]
    unmarked: frozenset[str]
    data: range
    mask: int | None
    result: Skeleton
    outputs: tuple[int, ...]
    new_state: tuple[tuple[str, int], ...]


class Traced(NamedTuple):
    """A signature, with an array for each input; and the spec's outline or the model's form."""

    signature: Signature
    arrays: list[jax.Array]
    outline: Outline | None = None
    form: Form | None = None

    @property
    def declared(self) -> Table | None:
        """The parameters, if a spec declares them."""
        return None if self.outline is None else self.outline.params


def trace_call(
    spec_or_fn: Spec | Callable[..., PyTree],
    params: PyTree,
    args: Sequence[PyTree],
    options: Mapping[str, PyTree],
) -> Traced:
    """`options` are those of `apply_with_state` for a spec, and all go to a function."""
    if callable(spec_or_fn) and not isinstance(spec_or_fn, Layer | Wrapper | type):
        return trace_function(spec_or_fn, params, args, options)
    return _trace_spec(as_module(spec_or_fn, "spec"), params, args, **options)


def trace_function(
    fn: Callable[..., PyTree], params: PyTree, args: Sequence[PyTree], kwargs: Mapping[str, PyTree]
) -> Traced:
    """Trace `fn(params, *args, **kwargs)`."""
    check_function(fn)
    (form, own), inputs = Form.of(params), Arrays.of((tuple(args), dict(kwargs)))
    seen: list[tuple[Skeleton, list[int], list[str]]] = []

    def flat(arrays: list[jax.Array], inputs: Arrays) -> list[jax.Array]:
        given, (args, kwargs) = dict(zip(own, arrays, strict=True)), inputs.tree()
        if masks.is_over_steps(mask := kwargs.get("mask"), args):
            marks.mark(marks.Mask(), masks.real_steps(mask))
        output = fn(model := form.filled(given), *args, **kwargs)
        result, returned = Arrays.of(output), form.state_in(output)
        state = changed_in(model, given, form, "statistic") | returned
        is_state = {id(array) for array in returned.values()}
        outputs = [i for i, array in enumerate(result.arrays) if id(array) not in is_state]
        seen.append((result.skeleton, outputs, list(state)))
        return [*result.arrays, *state.values()]

    jaxpr = trace(flat, list(own.values()), inputs)
    ((result, outputs, state),), first = seen, len(jaxpr.consts)
    arrays = [*jaxpr.consts, *own.values(), *inputs.arrays]
    kinds = (form := form.with_statistics(state)).kinds
    signature = Signature(
        Program(jaxpr),
        first,
        tuple((path, i) for i, path in enumerate(own, first) if kinds[path] != "other"),
        frozenset(path for path in own if kinds[path] == "statistic"),
        frozenset(path for path in own if kinds[path] == "unmarked"),
        range(first + len(own), first + len(own) + len(inputs.arrays)),
        _place_of(kwargs.get("mask"), args, arrays),
        result,
        tuple(outputs),
        tuple((path, i) for i, path in enumerate(state, len(result.positions))),
    )
    return Traced(signature, arrays, form=form)


def _place_of(mask: PyTree, args: Sequence[PyTree], arrays: list[jax.Array]) -> int | None:
    places = (index for index, array in enumerate(arrays) if array is mask)
    return next(places, None) if masks.is_over_steps(mask, args) else None


def changed_in(
    model: PyTree, given: Mapping[str, jax.Array], form: Form, *kinds: str
) -> dict[str, jax.Array]:
    """The arrays of these kinds that a call has changed in place, as calls do in NNX."""
    paths = [path for path, kind in form.kinds.items() if kind in kinds]
    if not (paths and form.is_mutable):
        return {}
    now = arrays_in(model)
    return {path: now[path] for path in paths if now.get(path, given[path]) is not given[path]}


def _trace_spec(
    spec: Layer | Wrapper,
    params: PyTree,
    args: Sequence[PyTree],
    /,
    state: PyTree = None,
    key: jax.Array | None = None,
    train: bool = False,
    mask: PyTree = None,
    **named: PyTree,
) -> Traced:
    outline, train = Outline.of(spec), checks.flag(train, "train")
    repair = "pass state=jx.init_state(spec), and train=True to see it as it trains"
    statistics = statistics_in(outline, params, state, repair)
    if mask is not None and not outline.models:
        mask = masks.as_mask(mask, args)
    own = read(params, outline.params, "params", outline.spare) | statistics
    inputs, given = Arrays.of((tuple(args), named)), Arrays.of(params if outline.models else None)
    arguments = [*own.values()], inputs, spec, given, None if key is None else as_key(key), mask
    seen = []

    def flat(*arguments: PyTree) -> list[jax.Array]:
        result, state = _forward(*arguments, train=train)
        seen.append(result.skeleton)
        return [*result.arrays, *state]

    jaxpr = trace(flat, *arguments)
    arrays = [*jaxpr.consts, *jax.tree.leaves(arguments)]
    first, count = len(jaxpr.consts), len(seen[0].positions)
    signature = Signature(
        Program(jaxpr),
        first,
        tuple((path, index) for index, path in enumerate(own, first)),
        frozenset(statistics),
        frozenset(),
        range(first + len(own), first + len(own) + len(inputs.arrays)),
        _place_of(mask, args, arrays),
        seen[0],
        tuple(range(count)),
        tuple((path, index) for index, path in enumerate(statistics, count)),
    )
    return Traced(signature, arrays, outline)


# Jitted, so that a spec is traced once for each form of input.
@functools.partial(jax.jit, static_argnames="train")
def _forward(
    arrays: list[jax.Array],
    inputs: Arrays,
    spec: Layer | Wrapper,
    given: Arrays,
    key: jax.Array | None,
    mask: PyTree,
    train: bool,
) -> tuple[Arrays, list[jax.Array]]:
    outline, (args, named) = Outline.of(spec), inputs.tree()
    params = dict(zip(outline.params, arrays, strict=False))
    state = dict(zip(outline.statistics, arrays[len(params) :], strict=True))
    x, *rest = args or [...]
    arguments = Arguments(tuple(rest), named, given.tree())
    output, statistics = forward(outline, params, state, x, arguments, key, train, mask)
    return Arrays.of(output), list(statistics.values())


def with_arrays(tree: PyTree, changed: Mapping[str, jax.Array]) -> PyTree:
    """A tree of any form, with other arrays at these paths."""
    split, paths = Arrays.of(tree), leaf_paths(tree)
    pairs = zip(split.skeleton.positions, split.arrays, strict=True)
    return split.skeleton.filled([changed.get(paths[at], array) for at, array in pairs])
