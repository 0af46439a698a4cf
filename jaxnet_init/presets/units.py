"""Follow the units of a kernel through a function, by moving their numbers as it moves values."""

from collections.abc import Mapping

import numpy as np

from jaxnet_init.graph import numpy_ops
from jaxnet_init.graph.jaxprs import Op, Var

NO_UNIT = -1

# Each output element comes from the input elements at its own position.
IN_PLACE = (
    *("add", "complex", "convert_element_type", "copy", "div", "imag", "mul", "name", "neg"),
    *("real", "reshard", "select_n", "sharding_constraint", "stop_gradient", "sub"),
)
# Each is one input element, from any position.
REARRANGING = (
    *("broadcast_in_dim", "concatenate", "reshape", "rev", "slice", "split", "squeeze", "stack"),
    *("pad", "tile", "transpose", "unstack"),
)


def units_at(var: Var, known: Mapping[Var, np.ndarray]) -> list[np.ndarray]:
    """For each element, the number of the unit that it comes from.

    There are several arrays where elements mix units, as rotary positions do, and none where no
    unit can be followed.
    """
    found = {each: [units] for each, units in known.items()}

    def at(var: Var) -> list[np.ndarray]:
        if var not in found:
            op = var.source
            if op is not None and op.name in IN_PLACE:
                arrays = [np.broadcast_to(a, var.shape) for each in op.inputs for a in at(each)]
            elif op is not None and op.name in REARRANGING:
                arrays = _rearranged(op, op.outputs.index(var), [at(each) for each in op.inputs])
            else:
                arrays = []
            found[var] = [
                array
                for index, array in enumerate(arrays)
                if not any(np.array_equal(array, earlier) for earlier in arrays[:index])
            ]
        return found[var]

    return at(var)


def _rearranged(op: Op, output: int, inputs: list[list[np.ndarray]]) -> list[np.ndarray]:
    arrays = []
    for index in range(max(map(len, inputs))):
        args = [
            own[index % len(own)] if own else np.broadcast_to(np.int32(NO_UNIT), var.shape)
            for own, var in zip(inputs, op.inputs, strict=True)
        ]
        if op.name == "rev":
            arrays.append(np.flip(args[0], op.params["dimensions"]))
        elif op.name == "tile":
            arrays.append(np.tile(args[0], op.params["reps"]))
        elif op.name == "pad":
            margins = np.array(op.params["padding_config"])
            if margins.min() >= 0 and not margins[:, 2].any():
                arrays.append(np.pad(args[0], margins[:, :2], constant_values=NO_UNIT))
        elif results := numpy_ops.evaluate(op, args):
            arrays.append(results[output])
    return arrays


def through_product(op: Op, position: int, units: np.ndarray) -> np.ndarray:
    """The units of a product's output, from those of one operand. A convolution's is its kernel."""
    shape = op.outputs[0].shape
    if op.name == "conv_general_dilated":
        _, (_, *rest), (_, features, *_) = op.params["dimension_numbers"]
        kept, at = units.max(tuple(rest)), [features]
    else:
        contracted, batch = (sides[position] for sides in op.params["dimension_numbers"])
        free = [axis for axis in range(units.ndim) if axis not in (*contracted, *batch)]
        kept = units.transpose(*contracted, *batch, *free).max(tuple(range(len(contracted))))
        start = len(shape) - len(free) if position else len(batch)
        at = [*range(len(batch)), *range(start, start + len(free))]
    return np.broadcast_to(
        np.expand_dims(kept, [a for a in range(len(shape)) if a not in at]), shape
    )


def summed_over(op: Op, position: int, units: list[np.ndarray]) -> np.ndarray:
    """An operand's units as (batch, free, contracted), with the several of one element in turn."""
    if op.name == "conv_general_dilated":
        contracted, batch = op.params["dimension_numbers"][position][1:2], ()
    else:
        contracted, batch = (sides[position] for sides in op.params["dimension_numbers"])
    free = [axis for axis in range(units[0].ndim) if axis not in (*contracted, *batch)]
    array = np.stack(units, -1).transpose(*batch, *free, *contracted, -1)
    sizes = (np.prod([units[0].shape[axis] for axis in axes], dtype=int) for axes in (batch, free))
    return array.reshape(*sizes, -1)
