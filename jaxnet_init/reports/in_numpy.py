"""The statistics of `measures`, in NumPy, where no shape has to be compiled."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

_IN_CACHE = 2**17
_SAFE_TO_SQUARE = 1e-14, 1e14


def of_outputs(outputs: Any, grads: Any, stacked: int) -> np.ndarray:
    """For each slice, `measures.OF_OUTPUTS` and the gradient's `mean_abs`."""
    shape = outputs.shape[stacked:]
    batch = shape[0] if len(shape) > 1 else 1

    def measure(y: np.ndarray, size: np.ndarray) -> list[np.ndarray]:
        y = y.reshape(len(y), batch, -1)
        moved = y - y[:, :1]
        shifts = np.einsum("sbu->su", moved) / batch
        variances = np.maximum(np.einsum("sbu,sbu->su", moved, moved) / batch - shifts**2, 0)
        means = y[:, 0] + shifts
        std = np.sqrt(variances.mean(1) + means.var(1))
        is_zero = (variances == 0) & (means == 0)
        return [means.mean(1), std, size, np.sqrt(variances).mean(1), is_zero.mean(1)]

    return _by_slice(measure, outputs, grads, stacked)


def of_params(values: Any, grads: Any, stacked: int) -> np.ndarray:
    """For each slice, `measures.OF_PARAMS`."""

    def measure(w: np.ndarray, size: np.ndarray) -> list[np.ndarray]:
        centred = w - w.mean(1, keepdims=True)
        return [size, np.sqrt(np.square(centred, out=centred).mean(1))]

    return _by_slice(measure, values, grads, stacked)


def _by_slice(
    measure: Callable[..., list[Any]], values: Any, grads: Any, stacked: int
) -> np.ndarray:
    count = math.prod(values.shape[:stacked])
    kind = np.promote_types(np.float32, values.dtype if values.dtype.itemsize > 2 else np.float32)
    values, grads = (np.asarray(array, kind).reshape(count, -1) for array in (values, grads))
    step, rows = max(_IN_CACHE // values.shape[1], 1), []
    with np.errstate(all="ignore"):
        for start in range(0, count, step):
            block, size = _with_mean_abs(values[start : start + step])
            rows.append([*measure(block, size), _with_mean_abs(grads[start : start + step])[1]])
    return np.concatenate(rows, axis=1).T


def _with_mean_abs(block: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The block, in float64 if its squares need that, and each row's mean absolute value."""
    size = np.abs(block).sum(1) / block.shape[1]
    if size.max() < _SAFE_TO_SQUARE[1] and not (size[size < _SAFE_TO_SQUARE[0]]).any():
        return block, size
    block = block.astype(float)
    return block, np.abs(block).mean(1)
