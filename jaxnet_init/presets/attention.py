"""Start attention as it looks after training."""

import collections
import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from jaxnet_init.base import checks
from jaxnet_init.base.checks import Scalar
from jaxnet_init.base.errors import listing, suggest
from jaxnet_init.base.runtime import own_transfers
from jaxnet_init.base.types import Shape
from jaxnet_init.base.values import Value, leaf, static
from jaxnet_init.core.node import ParamInLayer, Table
from jaxnet_init.initializers import lecun_normal
from jaxnet_init.initializers.protocol import Initializer, require_floats
from jaxnet_init.initializers.target import Target
from jaxnet_init.layers.attention import MultiHeadAttention
from jaxnet_init.presets.heads import HOW_TO_STATE, Heads, in_function, in_order, sides
from jaxnet_init.presets.network import Network
from jaxnet_init.presets.protocol import Chooser, Preset
from jaxnet_init.random.keys import key_for

_IN_A_SPEC = ("query/kernel", "key/kernel", "value/kernel", "out/kernel")
_QUERY, _KEY, _VALUE, _OUT = range(4)


def _as_four_names(value: object, name: str) -> tuple[str, ...]:
    if not isinstance(value, tuple | list) or len(value) != 4:
        raise ValueError(f"{name} is {checks.brief(value)}; {HOW_TO_STATE}")
    return tuple(checks.text(item, f"an item of {name}") for item in value)


class mimetic(Preset):
    """Start attention so that each step attends to steps like itself, and subtracts what it finds.

    From Trockman and Kolter (2023), "Mimetic Initialization of Self-Attention Layers". With Z drawn
    from N(0, 1 / features), each head's query × keyᵀ is the nearest matrix of its rank to
    `qk_noise` Z + `qk_identity` I, and value × out over all heads is the nearest to
    `vo_noise` Z - `vo_identity` I. Queries that share their keys are fitted together.

    All other parameters are left to other rules. So is attention whose keys have another number of
    features than its queries, since no identity maps one to the other.

    Attributes:
        qk_noise: the paper's α₁.
        qk_identity: its β₁.
        vo_noise: its α₂.
        vo_identity: its β₂.
        kernels: for attention that cannot be found, how the paths of its query, key, value and
            output kernels end. Name a fused kernel once for each part that it holds, in that order.
        head_dim: the size of one head in those kernels.

    >>> spec = jx.WithInit(jx.MultiHeadAttention(64, 4), jx.presets.mimetic())
    >>> params = jx.init(spec, jax.random.key(0))
    >>> product = jnp.einsum("ihk,hko->io", params["value"]["kernel"], params["out"]["kernel"])
    >>> round(float(product.diagonal().mean()), 1)
    -0.4
    """

    qk_noise: Scalar = leaf(default=0.7, check=checks.positive, kw_only=True)
    qk_identity: Scalar = leaf(default=0.7, check=checks.finite, kw_only=True)
    vo_noise: Scalar = leaf(default=0.4, check=checks.positive, kw_only=True)
    vo_identity: Scalar = leaf(default=0.4, check=checks.finite, kw_only=True)
    kernels: tuple[str, ...] | None = static(default=None, check=_as_four_names, kw_only=True)
    head_dim: int | None = static(default=None, check=checks.size, kw_only=True)

    def check(self) -> None:
        if (self.kernels is None) != (self.head_dim is None):
            raise ValueError(f"only one of kernels and head_dim is given; {HOW_TO_STATE}")

    def chooser_for(self, network: Network) -> Chooser:
        found = _found_in(network) if self.kernels is None else self._stated_in(network.table)
        parts: dict[str, dict[_Part, None]] = collections.defaultdict(dict)
        for heads in found:
            if _is_square(heads, network.table):
                for path, part in zip(heads.paths, _parts_of(heads), strict=True):
                    parts[path][part] = None
        if not parts:
            kernels = [site.path for site in network.sites if site.param.role == "weight"]
            raise ValueError(
                f"mimetic finds no self-attention among {listing(kernels)}; adopt the model's "
                f"function, or {HOW_TO_STATE}"
            )

        def choose(site: ParamInLayer) -> Initializer | None:
            if site.path not in parts:
                return None
            units = [unit for part in parts[site.path] for unit in part.units]
            is_on_both_sides = len({part.side == _OUT for part in parts[site.path]}) > 1
            if is_on_both_sides or len(set(units)) < len(units):
                raise ValueError(
                    "the same units serve attention in two ways, so mimetic cannot fit both; "
                    "give queries, keys and values units of their own, or use another start"
                )
            return _Factors(self, site.path, sides(site.param), tuple(parts[site.path]))

        return choose

    def _stated_in(self, table: Table) -> Iterator[Heads]:
        assert self.kernels is not None
        assert self.head_dim is not None
        query = self.kernels[0]
        if not (layers := [p.removesuffix(query) for p in table if f"/{p}".endswith(f"/{query}")]):
            raise ValueError(f"no path ends in {query!r} of kernels; {suggest(query, table)}")
        for layer in layers:
            paths = [layer + name for name in self.kernels]
            if lacking := [path for path in paths if path not in table]:
                raise ValueError(
                    f"kernels names {lacking[0]!r}, which is no parameter; "
                    f"{suggest(lacking[0], table)}"
                )
            yield in_order(paths, self.head_dim, table)


def _found_in(network: Network) -> Iterator[Heads]:
    for site in network.sites:
        if isinstance(site.layer, MultiHeadAttention) and site.name == _IN_A_SPEC[0]:
            paths = [site.path.removesuffix(site.name) + name for name in _IN_A_SPEC]
            yield in_order(paths, site.param.shape[-1], network.table)
    for prefix, uses in network.adopted():
        yield from in_function(uses, prefix, network.table)


def _is_square(heads: Heads, table: Table) -> bool:
    """Whether it reads and writes one number of features."""
    params = [table[path] for path in heads.paths]
    stacks = {tuple(param.shape[axis] for axis in param.stack_axes) for param in params}
    if len(stacks) > 1 or any(p.groups > 1 or np.prod(p.kernel().window) > 1 for p in params):
        raise ValueError(
            f"mimetic needs plain matrices that are stacked alike, but {listing(heads.paths)} "
            f"have the shapes {listing([param.shape for param in params])}; use another start"
        )
    return len({*(sides(param)[0] for param in params[:_OUT]), sides(params[_OUT])[1]}) == 1


class _Part(Value):
    """What one projection takes of a kernel.

    Attributes:
        side: which of the four projections it is.
        name: what the two projections of a product both draw their key from.
        sizes: the count of matrices, of left factors that share each right one, and their rank.
    """

    side: int
    name: str
    sizes: Shape
    units: Shape


def _parts_of(heads: Heads) -> Iterator[_Part]:
    for side, units in enumerate(heads.units):
        sizes = heads.queries.shape if side < _VALUE else (1, 1, heads.values.size)
        first = _QUERY if side < _VALUE else _VALUE
        name = f"{heads.paths[first]}:{heads.units[first].min()}"
        yield _Part(side, name, sizes, tuple(units.ravel().tolist()))


class _Factors(Initializer):
    """Fills a kernel with its factors of the products. Units outside attention get the default."""

    preset: mimetic = leaf()
    path: str
    sides: Shape
    parts: tuple[_Part, ...]

    def key_path(self, path: str) -> str:
        return path.removesuffix(self.path) + "mimetic"

    def draw(self, key: jax.Array, target: Target) -> jax.Array:
        require_floats(target)
        if sides(target) != self.sides:
            raise ValueError(
                "mimetic was applied to a model of another size; "
                "under MuP, wrap the model and its base each in their own WithInit"
            )
        with own_transfers():
            factors = [self._factor(part, key, target.dtype) for part in self.parts]
            units = np.concatenate([part.units for part in self.parts])
            axis = 0 if self.parts[0].side == _OUT else 1
            if (others := np.setdiff1d(range(self.sides[axis]), units)).size:
                whole = Target(self.sides, dtype=target.dtype)
                factors.append(
                    lecun_normal().fill(key_for(key, self.path), whole).take(others, axis)
                )
            return _assembled(factors, np.argsort([*units, *others]), axis, target._bare())

    def _factor(self, part: _Part, key: jax.Array, dtype: np.dtype) -> jax.Array:
        preset, features = self.preset, self.sides[part.side == _OUT]
        noise, identity = (
            (preset.qk_noise, preset.qk_identity)
            if part.side < _VALUE
            else (preset.vo_noise, -preset.vo_identity)
        )
        left, right = _factors(
            key_for(key, part.name), noise, identity, features, part.sizes, dtype
        )
        if part.side != _OUT:
            return right if part.side == _KEY else left
        copies = len(part.units) // part.sizes[-1]  # the heads that share a value add up
        return jnp.tile(right.T / copies, (copies, 1))

    def __repr__(self) -> str:
        return repr(self.preset)


@functools.partial(jax.jit, static_argnames="axis")
def _assembled(factors: list[jax.Array], order: jax.Array, axis: int, target: Target) -> jax.Array:
    return target.from_kernel(jnp.concatenate(factors, axis).take(order, axis))


@functools.partial(jax.jit, static_argnames=("features", "sizes", "dtype"))
def _factors(
    key: jax.Array, noise: Scalar, identity: Scalar, features: int, sizes: Shape, dtype: np.dtype
) -> tuple[jax.Array, jax.Array]:
    """The left and the right factors, each as (features, units)."""
    count, sharing, rank = sizes
    noise, identity = jnp.asarray(noise, dtype), jnp.asarray(identity, dtype)

    def factor(key: jax.Array) -> tuple[jax.Array, jax.Array]:
        noise_key, spread_key = jax.random.split(key)
        z = jax.random.normal(noise_key, (sharing, features, features), dtype) * features**-0.5
        wanted = noise * z + identity * jnp.eye(features, dtype=dtype)[None]
        # The singular vectors by way of an eigenproblem, which is quicker than an SVD.
        squares, vectors = jnp.linalg.eigh(jnp.einsum("sij,sik->jk", wanted, wanted) / sharing)
        squares, vectors = squares[-rank:], vectors[:, -rank:]
        # The two factors are computed apart, so nothing may be left to the solver's choice of sign.
        vectors *= jnp.where(vectors.sum(0, keepdims=True) < 0, -1, 1).astype(dtype)
        roots = jnp.maximum(squares, squares[-1] * jnp.finfo(dtype).eps)[None] ** 0.25
        left, right = jnp.einsum("sij,jr->isr", wanted, vectors / roots), vectors * roots
        if rank > features:  # units that were zero in both factors would never learn
            spread = jax.random.orthogonal(spread_key, features, dtype=dtype, m=rank)
            left, right = jnp.dot(left, spread), right @ spread
        return left, right

    with jax.default_matmul_precision("highest"):
        left, right = jax.lax.map(factor, jax.random.split(key, count))
    return left.swapaxes(0, 1).reshape(features, -1), right.swapaxes(0, 1).reshape(features, -1)
