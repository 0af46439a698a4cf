"""Where `jax.jit` would leave each output of a function, as far as its graph says."""

from collections.abc import Sequence

import jax
from jax.extend.core import JaxprEqn
from jax.sharding import NamedSharding, Sharding

from jaxnet_init.base import shards
from jaxnet_init.base.destinations import Destination
from jaxnet_init.graph.jaxprs import Graph, Op, Var, every_op
from jaxnet_init.interop.chains import ELEMENTWISE

_PLACING = ("in_shardings", "out_shardings", "devices", "mesh")


class Placement:
    """What the operations that lead to some outputs say about devices.

    Attributes:
        is_opaque: whether they do more than constrain or reshard, so that only `jit` can run them.
    """

    def __init__(self, ops: Sequence[Op]) -> None:
        calls = {call for op in every_op(Graph([], list(ops), [])) for call in (*op.calls, op)}
        self.is_opaque = any(_places(call.eqn) for call in calls)
        # None if it comes from a constrained array in a way that leaves the choice to the compiler.
        self._constraints: dict[Var, NamedSharding | None] = {}
        for op in ops:
            taken = {self._constraints[var] for var in op.inputs if var in self._constraints}
            inner = (each for body in op.bodies for each in every_op(body))
            if op.name == "sharding_constraint":
                self._constraints[op.outputs[0]] = _constraint(op, taken)
            elif taken or any(each.name == "sharding_constraint" for each in inner):
                shapes = {var.shape for var in (*op.inputs, *op.outputs) if var.shape}
                is_kept = op.name in ELEMENTWISE and len(taken) == len(shapes) == 1
                self._constraints |= dict.fromkeys(op.outputs, taken.pop() if is_kept else None)
        meshes = (getattr(call.params.get("sharding"), "mesh", None) for call in calls)
        resharded = (call.params.get("concrete_mesh") for call in calls)
        self._meshes = {m for m in (*meshes, *resharded) if isinstance(m, jax.sharding.Mesh)}

    def destinations(
        self, outputs: Sequence[Var], given: Sequence[Destination], home: Destination
    ) -> list[Destination] | None:
        """Where each output goes unless that is `given`, or None if only the compiler can tell."""
        homes = {unsplit(each) for each in (home, *given) if each is not None}
        homes |= {NamedSharding(mesh, jax.P()) for mesh in self._meshes if not mesh.empty}
        if len(homes) > 1:
            return None
        home, found = next(iter(homes), None), list[Destination]()
        for var, stated in zip(outputs, given, strict=True):
            if stated is None and var in self._constraints:
                stated = self._constraints[var]
                if stated is None or any(var.aval.sharding.spec):
                    return None
            found.append(_on_mesh_of(home, stated) if stated else by_type(var, home))
        meshes = (getattr(each, "mesh", None) for each in found)
        return None if any(isinstance(m, jax.sharding.AbstractMesh) for m in meshes) else found


def by_type(var: Var, home: Destination) -> Destination:
    """Where a variable's type puts it, which it says of explicit mesh axes only."""
    sharding = var.aval.sharding
    if not any(sharding.spec):
        return home
    return home.update(spec=sharding.spec) if isinstance(home, NamedSharding) else sharding


def _on_mesh_of(home: Destination, sharding: Sharding) -> Sharding:
    """`sharding` with the devices of `home`, if it names none."""
    mesh = getattr(home, "mesh", None)
    return shards.concrete(sharding, mesh) if isinstance(mesh, jax.sharding.Mesh) else sharding


def unsplit(sharding: Sharding) -> Sharding:
    """The same devices, each with the whole array."""
    return (
        NamedSharding(sharding.mesh, jax.P()) if isinstance(sharding, NamedSharding) else sharding
    )


def _constraint(op: Op, earlier: set[NamedSharding | None]) -> NamedSharding | None:
    """An open axis, such as that of a `vmap`, stays whole if nothing else splits it."""
    sharding = op.params["sharding"]
    if not isinstance(sharding, NamedSharding) or op.params["layout"] is not None:
        return None
    spec = [None if names is jax.P.UNCONSTRAINED else names for names in sharding.spec]
    closed = sharding.update(spec=jax.P(*spec))
    return closed if closed == sharding or earlier <= {closed} else None


def _places(eqn: JaxprEqn) -> bool:
    for name in _PLACING:
        given = eqn.params.get(name)
        for each in given if isinstance(given, tuple) else (given,):
            is_place = isinstance(each, Sharding | jax.Device) or name == "mesh"
            if each and is_place and not getattr(getattr(each, "mesh", each), "empty", False):
                return True
    return False
