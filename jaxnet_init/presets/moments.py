"""What an activation does to normal inputs, by quadrature."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxnet_init.layers.activation import Activate, activate, as_activation


def gain(activation: Activate) -> float:
    """Return 1 / √E[f(z)²] for standard normal z, and any elementwise function or its name.

    Weights with standard deviation gain / √fan_in then keep the variance before each activation at
    1. It is √2 for ReLU and 1 for SELU. PyTorch's `calculate_gain` is a table, which differs for
    tanh (5/3), sigmoid (1) and SELU (3/4).

    Args:
        activation: the function f, or a name that `Activation` takes.

    >>> round(jx.gain("relu"), 6), round(jx.gain(jnp.tanh), 4)
    (1.414214, 1.5925)
    """
    function = functools.partial(activate, as_activation(activation, "activation"))
    return 1 / math.sqrt(_mean_square(function, 1.0)[0])


def edge_of_chaos(activation: Activate, variance: float) -> tuple[float, float]:
    """The weight gain and the bias's standard deviation that make `variance` a critical point.

    There, gain² E[f′²] = 1 and gain² E[f²] + bias² = variance (Schoenholz et al., 2017).
    """
    function = functools.partial(activate, activation)
    both = jax.jit(lambda z: jax.jvp(function, (z,), (jnp.ones_like(z),)))
    values, rounding = _mean_square(lambda z: both(z)[0], variance)
    slopes, _ = _mean_square(lambda z: both(z)[1], variance)
    if (left := 1 - values / slopes / variance) < -rounding:
        raise ValueError(
            f"this activation has no critical point at variance {variance:.3g}; "
            "use one that is 0 at 0, such as tanh, or subtract its value there"
        )
    return 1 / math.sqrt(slopes), math.sqrt(left * variance) if left > rounding else 0.0


def _mean_square(function: Callable[..., jax.Array], variance: float) -> tuple[float, float]:
    """E[function(z)²] for z from N(0, variance), and a bound on its relative rounding error."""
    points, weights = _rule()
    # In float64, since a deep network's critical bias is a small difference.
    z = points * math.sqrt(variance)
    with jax.core.eval_context(), jax.enable_x64(True):
        inputs = jax.device_put((z, np.append(20.0, z[1:])))
        try:
            values, shifted = (np.asarray(function(each)) for each in inputs)
        except jax.errors.UnexpectedTracerError as error:
            raise TypeError(
                "the activation depends on a traced value; give it Python numbers, outside jit"
            ) from error
    if values.shape != points.shape or not np.array_equal(values[1:], shifted[1:], equal_nan=True):
        raise ValueError("the activation mixes its inputs; pass an elementwise function")
    if not 0 < (mean := float(weights @ np.square(values, dtype=float))) < math.inf:
        raise ValueError(f"the activation's mean square is {mean}; pass one where it is positive")
    return mean, 100 * float(jnp.finfo(np.result_type(values, np.float32)).eps)


@functools.cache
def _rule() -> tuple[np.ndarray, np.ndarray]:
    """Gauss-Legendre on narrow panels over ±12, since one wide rule converges slowly on a kink."""
    nodes, weights = np.polynomial.legendre.leggauss(4)
    half = 1 / 128
    points = (np.arange(-12 + half, 12, 2 * half)[:, None] + half * nodes).ravel()
    density = np.exp(-(points**2) / 2) / math.sqrt(2 * math.pi)
    return points, half * np.resize(weights, points.size) * density
