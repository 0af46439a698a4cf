"""Another library's model as a spec."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping

import jax
from jax.sharding import NamedSharding, Sharding

from jaxnet_init.base import shards
from jaxnet_init.base.errors import listing, located
from jaxnet_init.base.runtime import is_eager
from jaxnet_init.base.types import PyTree
from jaxnet_init.base.values import leaf, show
from jaxnet_init.core import marks
from jaxnet_init.core.context import Context
from jaxnet_init.core.foreign import Foreign
from jaxnet_init.core.node import Table
from jaxnet_init.core.param import Param
from jaxnet_init.core.paths import join
from jaxnet_init.core.precision import cast
from jaxnet_init.core.queries import resolve
from jaxnet_init.core.side_inputs import OPTIONS
from jaxnet_init.core.trees import subtree
from jaxnet_init.core.wiring import Signal
from jaxnet_init.graph import forms
from jaxnet_init.graph.forms import Form
from jaxnet_init.graph.inferred import NO_VALUES
from jaxnet_init.graph.reading import Reading
from jaxnet_init.graph.signals import signals_of
from jaxnet_init.graph.traced import changed_in, trace_function


def adopt(fn: Callable[..., PyTree], params: PyTree, /, *args: PyTree, **kwargs: PyTree) -> Adopted:
    """Return a spec for `fn(params, *args, **kwargs)`, so that every feature takes that model.

    The function is traced once, to read each parameter's role, fans and axes. Nothing is computed,
    so any array may be a `jax.ShapeDtypeStruct`.

    Args:
        fn: the forward pass, in Linen, NNX, Equinox, Haiku or plain JAX. It may return
            `(output, new state)`, as `model.apply(..., mutable="batch_stats")` does.
        params: the model in its own form. What its library calls a parameter is one, running
            statistics are state, and all else passes through.
        args, kwargs: example inputs. `jx.apply` hands `key`, `train` and `mask` to `fn` only if
            they are among these.

    >>> params = {"w": jnp.ones((3, 2)), "b": jnp.zeros(2)}
    >>> spec = jx.adopt(lambda p, x: x @ p["w"] + p["b"], params, jnp.ones(3))
    >>> jx.weight_keys(spec), jx.apply(spec, params, jnp.ones(3)).tolist()
    (['w'], [3.0, 3.0])
    """
    with located("adopt"):
        signature, arrays, _, form = trace_function(fn, params, args, kwargs)
    assert form is not None
    own, reading = forms.arrays_in(params), Reading(signature, arrays)
    inputs = reading.model.graph.inputs[signature.closed_over :]
    users = reading.uses.follower.users
    source = _Source(
        fn,
        form,
        reading,
        len(args),
        frozenset(kwargs),
        {path: sharding for path, array in own.items() if (sharding := _placement(array))},
        {path: a for path, a in own.items() if isinstance(a, jax.ShapeDtypeStruct)},
        {path for path, var in zip(own, inputs, strict=False) if users[var]},
    )
    return Adopted(source, tuple(None if path in source.abstract else a for path, a in own.items()))


def infer(fn: Callable[..., PyTree], params: PyTree, *args: PyTree) -> dict[str, Param]:
    """Return `{path: Param}` for `fn(params, *args)`, from how it uses each parameter.

    This is `describe` of the adopted model, with its running statistics too. Fans count the
    connections that a unit really has. One that the function does not settle is None.

    Args:
        fn: the forward pass. It is traced, and not run.
        params: the model in its own form.
        args: example inputs.

    >>> params = {"w": jax.ShapeDtypeStruct((8, 32, 256), jnp.float32)}
    >>> heads = lambda params, x: jnp.einsum("bd,hkd->bhk", x, params["w"])
    >>> w = jx.infer(heads, params, jnp.ones((1, 256)))["w"]
    >>> w.role, w.fan_in, w.fan_out, w.in_axes
    ('weight', 256.0, 256.0, (2,))
    """
    with located("infer", instead_of=("adopt",)):
        return resolve(adopt(fn, params, *args).table(), None)


@dataclasses.dataclass(frozen=True, eq=False)
class _Source:
    """All of an adopted model but its values.

    Attributes:
        positional, keywords: how `fn` was called.
        abstract: by path, the arrays that have no values.
        used: the paths of the arrays that `fn` reads.
    """

    fn: Callable[..., PyTree]
    form: Form
    reading: Reading
    positional: int
    keywords: frozenset[str]
    shardings: Mapping[str, Sharding]
    abstract: Mapping[str, PyTree]
    used: Collection[str]


class Adopted(Foreign):
    """What `adopt` returns. Its leaves are the model's own arrays."""

    source: _Source
    arrays: tuple[jax.Array | None, ...] = leaf()

    @property
    def may_draw(self) -> bool:
        return self.takes("key")

    def takes(self, name: str) -> bool:
        return name in self.source.keywords

    def table(self) -> Table:
        reading, own = self.source.reading, self._own

        def witness(path: str) -> jax.Array | None:
            return own[other] if (other := reading.witnesses.get(path)) else None

        table: Table = {}
        for path, param in reading.table.items():
            values = NO_VALUES._unchecked(values=own[path])
            table[path] = param._unchecked(
                init=values if param.is_supplied else None,
                own=values,
                sharding=self.source.shardings.get(path),
                witness=functools.partial(witness, path),
            )
        return table

    def others(self) -> dict[str, jax.ShapeDtypeStruct | None]:
        source, table = self.source, self.source.reading.table
        return {at: source.abstract.get(at) for at in source.form.leaf_paths if at not in table}

    def signals(self, x: Signal, path: str) -> list[Signal]:
        signals = signals_of(self.source.reading.uses, x, path)
        return [signals[var] for var in self.source.reading.model.outputs if var in signals] or [x]

    def own_form(self, arrays: Mapping[str, jax.Array], given: PyTree) -> PyTree:
        placed = {
            path: shards.place(array, sharding)
            for path, array in arrays.items()
            if (sharding := self.source.shardings.get(path))
            and array.shape == self.source.reading.table[path].shape
        }
        return self._model({**arrays, **placed}, given)[0]

    def forward(self, params: PyTree, x: PyTree, ctx: Context) -> PyTree:
        form, given = self.source.form, subtree(ctx.arguments.params, ctx.path)
        seen = forms.arrays_in(params)
        model, arrays = self._model({path: seen[path] for path in ctx.node.table}, given)
        model = forms.in_inference(model) if ctx.is_frozen else model
        more = ctx.arguments.inputs
        args = (x, *(more if ctx.dtype is None else cast(more, ctx.dtype)))
        args = args if self.source.positional > 1 else args[: self.source.positional]
        is_marked = ctx.mask is not None and not is_eager()
        if is_marked:
            marks.mark(marks.Mask(), ctx.mask)
        output = self.source.fn(model, *args, **self._options(ctx, args))
        if is_marked:
            marks.mark(marks.Unmasked(), ctx.mask)
        changed = changed_in(model, arrays, form, "statistic", "other")
        returned = form.state_in(output)
        self._pass_on(changed | returned, ctx, given)
        leaves = len(jax.tree.leaves(output[1])) if returned else None
        is_only_state = len(returned.keys() & ctx.node.table.keys()) == leaves
        return output[0] if is_only_state else output

    def _pass_on(self, new: Mapping[str, jax.Array], ctx: Context, given: PyTree) -> None:
        """New statistics go to the state. A model in its own form takes all that has no state."""
        table, form = ctx.node.table, self.source.form
        new = {path: array for path, array in new.items() if join(ctx.path, path) not in ctx.frozen}
        for path in filter(table.__contains__, new):
            ctx.replace(train=True).update(path, new[path])  # the model goes by its own mode
        if new and form.is_mutable and form.fits(given):
            apart = table if ctx.arguments.has_state else ()
            forms.write_back(given, {path: new[path] for path in new if path not in apart})

    @property
    def _own(self) -> dict[str, jax.Array | None]:
        return dict(zip(self.source.form.kinds, self.arrays, strict=True))

    def _model(
        self, arrays: Mapping[str, jax.Array], given: PyTree
    ) -> tuple[PyTree, dict[str, jax.Array]]:
        """The model, and all its arrays. The others come from `given`, or else from the spec."""
        source, form = self.source, self.source.form
        own = {path: array for path, array in self._own.items() if array is not None}
        has_more = len(form.leaf_paths) > len(arrays) or not isinstance(given, dict)
        every = own | (forms.arrays_in(given) if has_more else {}) | {**arrays}
        if lacking := [p for p in source.abstract if p not in every and p in source.used]:
            raise ValueError(
                f"the model is abstract, so it has no values for {listing(lacking)}, which are no "
                "parameters; adopt one that has, or pass the parameters in the model's own form"
            )
        every = {**source.abstract, **every}
        return form.filled(every, given if form.fits(given) else None), every

    def _options(self, ctx: Context, args: tuple[PyTree, ...]) -> dict[str, PyTree]:
        # In a container, each model takes what it was adopted with.
        named = {name: ctx.inputs[name] for name in ctx.inputs if self.takes(name) or not ctx.path}
        if not ctx.path and ctx.arguments.inputs and len(args) <= len(ctx.arguments.inputs):
            raise TypeError(
                f"got {len(ctx.arguments.inputs) + 1} inputs, but the model was adopted with "
                f"{len(args)}; adopt it with an example of each"
            )
        if ctx.mask is not None and not self.takes("mask"):
            raise TypeError(
                "there is a mask, but the model was adopted without one; pass mask= to jx.adopt too"
            )
        key = ctx.key() if ctx.has_key and ctx.path else ctx._keys and ctx._keys[0]
        options = dict(zip(OPTIONS, (key, ctx.train, ctx.mask), strict=True))
        return {name: value for name, value in options.items() if self.takes(name)} | named

    def _title(self) -> str:
        return "the adopted model"

    def __repr__(self) -> str:
        return f"adopt({show(self.source.fn)}, <{len(self.arrays)} arrays>)"


def _placement(array: jax.Array) -> Sharding | None:
    """Where an array was put, if it was put anywhere."""
    if isinstance(array, jax.core.Tracer):
        sharding = jax.typeof(array).sharding
        return sharding if any(sharding.spec) else None
    sharding = getattr(array, "sharding", None) if getattr(array, "committed", True) else None
    if isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, jax.sharding.AbstractMesh):
        return shards.as_sharding(sharding.spec, "the sharding") if any(sharding.spec) else None
    return sharding
