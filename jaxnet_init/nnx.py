"""Specs, alpha dropout and a fast init for `flax.nnx`."""

import functools
from collections.abc import Callable
from typing import Any, cast

import jax
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from jaxnet_init.base import checks
from jaxnet_init.base.errors import listing, located
from jaxnet_init.base.types import PyTree
from jaxnet_init.core.spec import Layer, Sealed, Wrapper, as_module
from jaxnet_init.interop import hosting
from jaxnet_init.interop.fast_init import begin
from jaxnet_init.noise.selu import STANDARD, as_fixed_point
from jaxnet_init.presets.with_init import Rules
from jaxnet_init.random.keys import as_key
from jaxnet_init.schemes.reinit import reinit

__all__ = ["AlphaDropout", "Module", "init"]

type _Keys = nnx.Rngs | nnx.RngStream | jax.Array | None


class Module(nnx.Module):
    """A spec as an NNX module, called as `module(x, mask=None)`.

    The first level of each path is an attribute, and the rest are dicts, of `nnx.Param` and
    `nnx.BatchStat`. Like Flax's own layers it starts in training mode, and follows `.train()`,
    `.eval()` and `nnx.view`.

    Args:
        spec: a layer or a wrapper.
        rngs: gives the parameters, and a `"dropout"` stream of its own if the spec has noise.
        param_dtype: the `dtype` of `jx.init`.
        sharding: `{selector: axis names}`, kept as each variable's `out_sharding`.

    >>> from flax import nnx
    >>> model = jx.nnx.Module(jx.Sequential(jx.Dense(4, 2, name="head")), rngs=nnx.Rngs(0))
    >>> model.head["kernel"].shape, model(jnp.ones((8, 4))).shape
    ((4, 2), (8, 2))
    """

    def __init__(
        self,
        spec: Layer | Wrapper,
        *,
        rngs: nnx.Rngs,
        param_dtype: DTypeLike | None = None,
        sharding: hosting.AxisNames | None = None,
    ) -> None:
        with located("Module"):
            param_names, state_names = hosting.top_names(as_module(spec, "spec"))
            sharding = hosting.as_axis_names(sharding, "sharding")
            if not isinstance(rngs, nnx.Rngs):
                raise TypeError(f"rngs is {checks.brief(rngs)}; pass nnx.Rngs(seed)")
        self._sealed = Sealed(spec)  # NNX allows no array in a static attribute
        self._names = tuple(dict.fromkeys(param_names + state_names))
        self.deterministic = self.use_running_average = False
        self.rngs = nnx.data(None)
        if taken := [name for name in self._names if hasattr(self, name)]:
            raise ValueError(
                f"an NNX module has its own {listing(taken)}; give the layer another name="
            )

        def make(kind: type, key: jax.Array | None) -> PyTree:
            box = functools.partial(_box, kind)
            return hosting.first_values(spec, key, param_dtype, sharding, box)

        params = make(nnx.Param, rngs.params()) if param_names else {}
        for name, variables in _merged(params, make(nnx.BatchStat, None)).items():
            setattr(self, name, nnx.data(variables))
        if hosting.may_draw(spec) and ("dropout" in rngs or "default" in rngs):
            self.rngs = rngs["dropout"].fork()

    @property
    def spec(self) -> Layer | Wrapper:
        return self._sealed.spec

    def set_view(
        self, deterministic: bool | None = None, use_running_average: bool | None = None
    ) -> None:
        """What `nnx.view` calls.

        Args:
          deterministic: whether dropout and other noise are off.
          use_running_average: whether statistics are used as they are, and stay so.
        """
        # `nnx.view_info` reads the arguments above, and only at that indentation.
        if deterministic is not None:
            self.deterministic = deterministic
        if use_running_average is not None:
            self.use_running_average = use_running_average

    def __call__(
        self,
        x: PyTree,
        *,
        train: bool | None = None,
        mask: ArrayLike | None = None,
        rngs: _Keys = None,
        cache: PyTree = None,
        **inputs: PyTree,
    ) -> PyTree:
        """Run the spec.

        Args:
            x: the input.
            train: overrides the module's mode.
            mask: (batch, time), true on real steps.
            rngs: overrides the module's stream of keys.
            cache: from `jx.init_cache`. With it, the call returns `(output, new cache)`.
            inputs: side inputs.
        """
        spec = self.spec
        if train is None:
            train, moving = not self.deterministic, not self.use_running_average
            spec = spec if train == moving else hosting.with_moving_statistics(spec, moving)
        rngs = self.rngs if rngs is None else rngs
        draws = checks.flag(train, "train") and rngs is not None and hosting.may_draw(self.spec)
        key = _next_key(rngs, "dropout") if draws else None
        variables = {name: getattr(self, name) for name in self._names}
        params, state = _unboxed(variables)
        y, new = hosting.run(
            spec, params, state, cache, x, key=key, train=train, mask=mask, **inputs
        )
        _store(variables, state, new)
        return y


def _box(kind: type, array: jax.Array, names: hosting.Names | None) -> nnx.Variable[jax.Array]:
    return kind(array) if names is None else kind(array, out_sharding=names)


def _merged(first: PyTree, second: PyTree) -> dict[str, PyTree]:
    both = {name: _merged(first[name], second[name]) for name in first.keys() & second.keys()}
    return {**first, **second, **both}


def _unboxed(variables: dict[str, PyTree]) -> tuple[dict[str, PyTree], dict[str, PyTree]]:
    """The arrays of the parameters, and those of the statistics."""
    params, state = {}, {}
    for name, node in variables.items():
        if isinstance(node, dict):
            params[name], state[name] = _unboxed(node)
        else:
            value = node.get_value() if isinstance(node, nnx.Variable) else node
            (state if isinstance(node, nnx.BatchStat) else params)[name] = value
    return params, state


def _store(variables: dict[str, PyTree], old: dict[str, PyTree], new: dict[str, PyTree]) -> None:
    for name, value in new.items():
        if isinstance(value, dict):
            _store(variables[name], old[name], value)
        elif value is not old[name]:  # or a model in inference could not be closed over by `jit`
            variables[name][...] = value


def _next_key(rngs: PyTree, stream: str) -> jax.Array:
    rngs = rngs[stream] if isinstance(rngs, nnx.Rngs) else rngs
    return rngs() if isinstance(rngs, nnx.RngStream) else as_key(rngs)


class AlphaDropout(nnx.Dropout):
    """`jx.alpha_dropout`, with the arguments of `nnx.Dropout`, and a `fixed_point`.

    Attributes:
        rate: the probability that a unit is dropped.
        fixed_point: the mean and the variance that are kept.
        options: the other arguments of `nnx.Dropout`, such as `rngs`.

    >>> from flax import nnx
    >>> jx.nnx.AlphaDropout(1.0, rngs=nnx.Rngs(0))(jnp.ones(3)).tolist()
    [0.0, 0.0, 0.0]
    """

    def __init__(
        self, rate: float, *, fixed_point: tuple[float, float] = STANDARD, **options: Any
    ) -> None:
        with located("AlphaDropout"):
            super().__init__(checks.probability(rate, "rate"), **options)
            self.fixed_point = as_fixed_point(fixed_point, "fixed_point")

    def __call__(
        self,
        inputs: jax.Array,
        *,
        deterministic: bool | None = None,
        rngs: _Keys = None,
    ) -> jax.Array:
        is_off = self.deterministic if deterministic is None else deterministic
        if is_off is None:
            raise ValueError(
                "AlphaDropout: deterministic is None; pass True or False, or use nnx.view"
            )

        def next_key() -> jax.Array:
            if (source := self.rngs if rngs is None else rngs) is None:
                raise ValueError("AlphaDropout: rngs is None; pass rngs= when you make or call it")
            return _next_key(source, self.rng_collection)

        return inputs if is_off else hosting.drop(self, inputs, next_key)


def init[Model](
    make_model: Callable[[nnx.Rngs], Model],
    key: jax.Array,
    *args: PyTree,
    rules: Rules | None = None,
) -> Model:
    """Return `make_model(nnx.Rngs(key))` through `jx.fast_init`, and then apply `rules`.

    Each variable goes where its sharding metadata says.

    Args:
        make_model: a function that builds the model from an `nnx.Rngs`.
        key: a PRNG key.
        args: example inputs for `model(*args)`, which only `rules` need.
        rules: those of `jx.reinit`.

    >>> from flax import nnx
    >>> make = lambda rngs: nnx.Linear(3, 2, rngs=rngs)
    >>> rules = {"bias": jx.initializers.ones}
    >>> jx.nnx.init(make, jax.random.key(0), jnp.ones(3), rules=rules).bias[...].tolist()
    [1.0, 1.0]
    """
    if isinstance(make_model, nnx.Module) or not callable(make_model):
        raise TypeError(
            f"make_model is a {type(make_model).__name__}; "
            "pass a function, such as lambda rngs: Model(..., rngs=rngs)"
        )
    with located("init"):
        as_key(key)
    if rules is not None and not args:
        raise TypeError("rules need example inputs to read fans from; pass them after the key")

    def make(key: jax.Array) -> tuple[nnx.GraphDef[Model], *tuple[nnx.State, ...]]:
        return nnx.split(make_model(nnx.Rngs(key)), nnx.Param, ...)

    def with_rules(parts: PyTree) -> PyTree:
        graph, params, rest = parts

        def forward(params: PyTree, *args: PyTree) -> PyTree:
            model: Any = nnx.merge(graph, params, rest, copy=True)
            return model(*args)

        return graph, reinit(forward, params, key, *args, rules=cast("Rules", rules)), rest

    # Variables that are mutable under a trace cannot leave one.
    with nnx.var_defaults(hijax=False, ref=False):
        parts = begin(make, key).finish(None if rules is None else with_rules)
        model: Model = nnx.merge(*parts)
    defaults = nnx.var_defaults()
    return nnx.with_vars(model, **defaults) if any(defaults.values()) else model
