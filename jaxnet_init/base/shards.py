"""Shardings: checking them, and putting values where they say."""

import contextlib

import jax
from jax.sharding import NamedSharding, Sharding
lazy from jax.experimental.multihost_utils import process_allgather

from jaxnet_init.base import checks
from jaxnet_init.base.runtime import is_eager
from jaxnet_init.base.types import PyTree


def as_sharding(value: object, name: str) -> Sharding:
    """A sharding, or a `PartitionSpec` on the current mesh."""
    if isinstance(value, Sharding):
        return concrete(value, jax.sharding.get_mesh()) if is_eager() else value
    if not isinstance(value, jax.P):
        raise TypeError(
            f"{name} is {checks.brief(value)}; pass jax.NamedSharding(mesh, jax.P(...))"
        )
    mesh = jax.sharding.get_mesh() if is_eager() else jax.sharding.get_abstract_mesh()
    if mesh.empty:
        raise ValueError(
            f"{name} is {value}, but no mesh is set; pass jax.NamedSharding(mesh, {value})"
        )
    return NamedSharding(mesh, value)


def concrete(sharding: Sharding, mesh: jax.sharding.Mesh) -> Sharding:
    """The sharding on `mesh`, if it names only the shape of such a mesh and no devices."""
    if isinstance(sharding, NamedSharding) and sharding.mesh == mesh.abstract_mesh:
        return sharding.update(mesh=mesh)
    return sharding


def check_divides(sharding: Sharding, shape: tuple[int, ...]) -> None:
    """Refuse a sharding that cannot cut this shape into equal shares."""
    if not isinstance(sharding, NamedSharding):
        return
    with contextlib.suppress(ValueError):
        if len(sharding.spec) <= len(shape):
            sharding.shard_shape(shape)
            return
    raise ValueError(
        f"{sharding.spec} on the mesh {dict(sharding.mesh.shape)} cannot split shape {shape} "
        "evenly; give this array a sharding of its own, such as jax.P() to replicate it"
    )


def mesh_of(sharding: Sharding) -> contextlib.AbstractContextManager[object]:
    """A context in which an eager call runs on the sharding's devices."""
    mesh = getattr(sharding, "mesh", None)
    is_needed = isinstance(mesh, jax.sharding.Mesh) and is_eager()
    return jax.set_mesh(mesh) if is_needed else contextlib.nullcontext()


def place(array: jax.Array, sharding: Sharding) -> jax.Array:
    """`array` with this sharding, eagerly or in a program, on automatic or explicit axes."""
    if is_eager() or not isinstance(sharding, NamedSharding):
        return jax.device_put(array, sharding)
    if sharding.mesh.are_all_axes_explicit:
        return jax.sharding.reshard(array, sharding)
    return jax.jit(lambda array: array, out_shardings=sharding)(array)


def fetch(tree: object) -> PyTree:
    """`jax.device_get`, also of arrays that other processes hold parts of. All have to call it."""

    def whole(array: object) -> object:
        is_here = not isinstance(array, jax.Array) or array.is_fully_addressable
        return array if is_here else process_allgather(array, tiled=True)

    # On CPU, two programs that communicate at the same time can wait for each other forever.
    return jax.device_get(jax.tree.map(whole, jax.block_until_ready(tree)))
