"""Where the first axis of a model's first input lies in each later array.

`vmap` puts its own axis wherever it suits JAX, so in an ensemble that of the members may lead.
"""

import math

from jaxnet_init.graph.jaxprs import Graph, Op, Var


def batch_axes(graph: Graph, first: Var) -> dict[Var, int]:
    """The axis, for each variable that still has it."""
    axes = {first: 0} if first.shape else {}

    def hand_on(old: Var, new: Var) -> None:
        """Into a loop or out of it, where a leading axis of steps may come or go."""
        if old in axes and (axis := axes[old] + len(new.shape) - len(old.shape)) >= 0:
            axes[new] = axis

    def follow(graph: Graph) -> None:
        for op in graph.ops:
            for body in op.bodies:
                for inner, outer in zip(body.inputs[::-1], op.inputs[::-1], strict=False):
                    hand_on(outer, inner)
                follow(body)
                for inner, outer in zip(body.outputs, op.outputs, strict=True):
                    hand_on(inner, outer)
            position = next((at for at, var in enumerate(op.inputs) if var in axes), None)
            if position is not None and op.outputs and not op.bodies:
                axis = _after(op, position, axes[op.inputs[position]])
                for var in op.outputs:
                    if (
                        axis is not None
                        and var.shape[axis:]
                        and var.shape[axis] % first.shape[0] == 0
                    ):
                        axes[var] = axis

    if math.prod(first.shape):
        follow(graph)
    return axes


def _after(op: Op, position: int, axis: int) -> int | None:
    """Where an axis of one input lies in the outputs."""
    old, new, params = op.inputs[position].shape, op.outputs[0].shape, op.params
    match op.name:
        case "broadcast_in_dim":
            return int(params["broadcast_dimensions"][axis])
        case "reshape":
            alike = (at for at in range(len(new)) if math.prod(new[:at]) == math.prod(old[:axis]))
            return max(alike, default=None)
        case "gather" if position:
            rows = [
                at for at in range(len(new)) if at not in params["dimension_numbers"].offset_dims
            ]
            return rows[axis] if axis < len(rows) else None
        case "conv_general_dilated":
            numbers = params["dimension_numbers"]
            return numbers.out_spec[0] if (position, axis) == (0, numbers.lhs_spec[0]) else None
        case "dot_general":
            summed, shared = (sides[position] for sides in params["dimension_numbers"])
            free = [at for at in range(len(old)) if at not in (*summed, *shared)]
            others = [None] * (len(new) - len(shared) - len(free)) * position
            order = [*shared, *others, *free]
        case "transpose":
            order = list(params["permutation"])
        case _ if len(new) < len(old):
            gone = params.get("axes") or params.get("dimensions") or range(len(old))
            order = [at for at in range(len(old)) if at not in gone]
        case _:
            return axis if len(new) == len(old) else None
    return order.index(axis) if axis in order else None
