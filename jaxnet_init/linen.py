"""Specs, alpha dropout and a fast init for `flax.linen`."""

from collections.abc import Callable, Mapping
from typing import Any, cast

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax.core import unfreeze
from jax.typing import ArrayLike, DTypeLike

from jaxnet_init.base import checks, shards
from jaxnet_init.base.arrays import Arrays
from jaxnet_init.base.errors import located
from jaxnet_init.base.types import PyTree
from jaxnet_init.core.outline import Outline
from jaxnet_init.core.spec import Layer, Wrapper, as_module
from jaxnet_init.interop import hosting
from jaxnet_init.interop.fast_init import begin
from jaxnet_init.noise.selu import STANDARD
from jaxnet_init.presets.with_init import Rules
from jaxnet_init.random.keys import as_key
from jaxnet_init.schemes.reinit import reinit

__all__ = ["AlphaDropout", "Module", "init"]


class Module(nn.Module):
    """A spec as a Linen module, called as `module(x, train=False, mask=None)`.

    Other keywords are side inputs. With `cache=`, the call returns `(output, new cache)`.
    Parameters lie in `"params"` and statistics in `"batch_stats"`, under the spec's own paths.
    Noise comes from the `"dropout"` stream.

    Attributes:
        spec: a layer or a wrapper.
        param_dtype: the `dtype` of `jx.init`.
        sharding: `{selector: axis names}`. What it matches is boxed in `nn.Partitioned`.

    >>> model = jx.linen.Module(jx.Sequential(jx.Dense(4, 2), jx.BatchNorm(2)))
    >>> variables = model.init(jax.random.key(0), jnp.ones((8, 4)))
    >>> {name: list(collection) for name, collection in variables.items()}
    {'params': ['batch_norm_0', 'dense_0'], 'batch_stats': ['batch_norm_0']}
    """

    spec: Layer | Wrapper
    param_dtype: DTypeLike | None = None
    sharding: hosting.AxisNames | None = None

    def __post_init__(self) -> None:
        with located("Module"):
            as_module(self.spec, "spec")
            # As pairs, since Flax would sort a dict, and the last match wins.
            object.__setattr__(self, "sharding", hosting.as_axis_names(self.sharding, "sharding"))
        super().__post_init__()

    @nn.compact
    def __call__(
        self,
        x: PyTree,
        train: bool = False,
        *,
        mask: ArrayLike | None = None,
        cache: PyTree = None,
        **inputs: PyTree,
    ) -> PyTree:
        train = checks.flag(train, "train")
        param_names, state_names = hosting.top_names(self.spec)
        params = nn.meta.unbox(self._collection("params", param_names)) if param_names else {}
        boxed = self._collection("batch_stats", state_names) if state_names else {}
        state = boxed and nn.meta.unbox(boxed)
        draws = train and hosting.may_draw(self.spec)
        # Flax falls back on the "params" stream, which is all that `init` is often given.
        has_key = draws and (self.has_rng("dropout") or self.has_rng("params"))
        key = self.make_rng("dropout") if has_key else None
        y, new = hosting.run(
            self.spec, params, state, cache, x, key=key, train=train, mask=mask, **inputs
        )
        if state_names == ["batch_stats"] and Outline.of(self.spec).models:
            new, state, boxed = (tree["batch_stats"] for tree in (new, state, boxed))
        for name in () if self.is_initializing() else new:
            # What did not move, as when frozen, needs no mutable collection.
            moved = jax.tree.map(lambda a, b: a is not b, new[name], state[name])
            if any(jax.tree.leaves(moved)):
                self.put_variable(
                    "batch_stats", name, nn.meta.replace_boxed(boxed[name], new[name])
                )
        return y

    @nn.nowrap
    def _collection(self, collection: str, names: list[str]) -> dict[str, PyTree]:
        """This module's variables. `self.param` would trace the whole init in every call."""
        # An adopted Linen model's paths already start with their collection.
        if is_own := names == [collection] and bool((outline := Outline.of(self.spec)).models):
            paths = (*outline.params, *outline.statistics)
            names = [at.split("/")[1] for at in paths if at.startswith(f"{collection}/")]
        is_new = not any(self.has_variable(collection, name) for name in names)
        if is_new and self.is_mutable_collection(collection):
            key = self.make_rng("params") if collection == "params" else None
            tree = hosting.first_values(self.spec, key, self.param_dtype, self.sharding, _box)
            for name, value in (tree[collection] if is_own else tree).items():
                self.put_variable(collection, name, value)
        found = (name for name in names if self.has_variable(collection, name))
        held = {name: unfreeze(self.get_variable(collection, name)) for name in found}
        return {collection: held} if is_own else held


def _box(array: jax.Array, names: hosting.Names | None) -> jax.Array | nn.Partitioned[jax.Array]:
    return array if names is None else nn.Partitioned(array, cast(tuple[str | None, ...], names))


class AlphaDropout(nn.Dropout):
    """`jx.alpha_dropout`, with the arguments of `nn.Dropout`, and a `fixed_point`.

    Attributes:
        rate: the probability that a unit is dropped.
        broadcast_dims: the axes along which one draw is shared.
        deterministic: whether it is off. None leaves that to the call.
        rng_collection: the stream that gives its keys.
        fixed_point: the mean and the variance that are kept.

    >>> layer = jx.linen.AlphaDropout(1.0, deterministic=False)
    >>> layer.apply({}, jnp.ones(3), rngs={"dropout": jax.random.key(0)}).tolist()
    [0.0, 0.0, 0.0]
    """

    fixed_point: tuple[float, float] = STANDARD

    def __post_init__(self) -> None:
        with located("AlphaDropout"):
            checks.probability(self.rate, "rate")
        super().__post_init__()

    @nn.compact
    def __call__(
        self, inputs: jax.Array, deterministic: bool | None = None, rng: jax.Array | None = None
    ) -> jax.Array:
        def next_key() -> jax.Array:
            return self.make_rng(self.rng_collection) if rng is None else rng

        is_off = nn.merge_param("deterministic", self.deterministic, deterministic)
        return inputs if is_off else hosting.drop(self, inputs, next_key)


def init(
    model: nn.Module, rngs: PyTree, *args: object, rules: Rules | None = None, **kwargs: object
) -> PyTree:
    """Return `model.init(rngs, *args, **kwargs)` through `jx.fast_init`, and then apply `rules`.

    On a mesh, a variable in an `nn.Partitioned` box goes where its names say.

    Args:
        model: a Linen module.
        rngs: a key, or a key for each stream.
        args, kwargs: the model's inputs. What is no array, such as `train=False`, stays static, and
            a `jax.ShapeDtypeStruct` stands for zeros.
        rules: those of `jx.reinit`, over the paths within `"params"`.

    >>> from flax import linen as nn
    >>> rules = {"bias": jx.initializers.ones}
    >>> jx.linen.init(nn.Dense(2), jax.random.key(0), jnp.ones(3), rules=rules)["params"]["bias"]
    Array([1., 1.], dtype=float32)
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is {checks.brief(model)}; pass an instance of a Linen module")
    streams = dict(rngs) if isinstance(rngs, Mapping) else {"params": rngs}
    for name, key in streams.items():
        with located(f"the stream {name!r}"):
            as_key(key)
    inputs = Arrays.of((args, kwargs))
    real = [None if isinstance(array, jax.ShapeDtypeStruct) else array for array in inputs.arrays]

    def call(method: Callable[..., PyTree], first: PyTree, real: PyTree, **options: Any) -> PyTree:
        pairs = zip(real, inputs.arrays, strict=True)
        args, kwargs = inputs.skeleton.filled(
            [jnp.zeros_like(like) if a is None else a for a, like in pairs]
        )
        return method(first, *args, **kwargs | options)

    def placed(streams: PyTree, real: PyTree) -> PyTree:
        return jax.tree.map(_as_its_box_says, call(model.init, streams, real), is_leaf=_is_box)

    def forward(params: PyTree, real: PyTree) -> PyTree:
        # Without the other collections, the call is that of `init`: a cache takes no step.
        return call(model.apply, {"params": params}, real, rngs=streams, mutable=True)[0]

    def with_rules(variables: PyTree) -> PyTree:
        key = streams.get("params", next(iter(streams.values())))
        params = reinit(forward, variables.get("params"), key, real, rules=cast("Rules", rules))
        return type(variables)({**variables, "params": params})

    return begin(placed, streams, real).finish(None if rules is None else with_rules)


def _is_box(node: object) -> bool:
    return isinstance(node, nn.Partitioned)


def _as_its_box_says(node: PyTree) -> PyTree:
    """`model.init` applies a box's constraint to what the layer reads, not to what it returns."""
    if not _is_box(node):
        return node
    mesh = jax.sharding.get_abstract_mesh() if node.mesh is None else node.mesh
    if not mesh.explicit_axes:
        return node.replace_boxed(node.unbox())
    spec = node.get_partition_spec()
    if isinstance(node, nn.LogicallyPartitioned):
        spec = nn.logical_to_mesh_axes(spec, node.rules)
    return node.replace_boxed(shards.place(node.value, jax.NamedSharding(mesh, spec)))
