"""Recurrent layers, on (batch, time, features). They start from zeros or from a cache."""

import functools
from collections.abc import Callable
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import sigmoid

from jaxnet_init.base import checks
from jaxnet_init.base.checks import Scalar
from jaxnet_init.base.runtime import working_dtype
from jaxnet_init.base.types import PyTree
from jaxnet_init.base.values import leaf, static
from jaxnet_init.core import masks
from jaxnet_init.core.context import Context
from jaxnet_init.core.param import Param
from jaxnet_init.core.spec import Cache
from jaxnet_init.core.wiring import Signal, Through
from jaxnet_init.initializers import orthogonal, per_gate
from jaxnet_init.initializers.protocol import InitializerLike, as_initializer
from jaxnet_init.layers.activation import Activate, activate, as_activation
from jaxnet_init.layers.affine import Affine, add_bias, affine
from jaxnet_init.layers.features import as_sequence, promoted
from jaxnet_init.layers.unroll import Cell, State, unroll

type Act = Callable[[jax.Array], jax.Array]


class Recurrent(Affine):
    """What the cells share. Each says how many gates and states it has, and writes `_step`.

    Attributes:
        in_features: the width of the input.
        hidden: the width of the state and of the output.
        activation: a function or its name, as for `Activation`.
        recurrent_kernel_init: the initializer of `recurrent_kernel`, by default `orthogonal()`.
    """

    _gates: ClassVar[int]
    _states: ClassVar[tuple[str, ...]] = ("h",)

    in_features: int = static(check=checks.size)
    hidden: int = static(check=checks.size)
    activation: Activate = static(default="tanh", check=as_activation, kw_only=True)
    recurrent_kernel_init: InitializerLike | None = leaf(
        default=None, check=as_initializer, kw_only=True
    )

    def parts(self) -> dict[str, Param]:
        width = self._gates * self.hidden
        parts = self._kernel_and_bias((self.in_features, width), blocks=self._gates)
        recurrent = Param(
            (self.hidden, width),
            self.recurrent_kernel_init,
            blocks=self._gates,
            default_init=orthogonal(),
        )
        return {"kernel": parts.pop("kernel"), "recurrent_kernel": recurrent, **parts}

    def wire(self, x: Signal, through: Through) -> Signal:
        return Signal("loop", [through("kernel", x), through("recurrent_kernel", x)])

    def init_cache(self, batch: int, length: int, dtype: np.dtype) -> Cache:
        return {
            name: jnp.zeros((batch, self.hidden), working_dtype(dtype)) for name in self._states
        }

    def forward(self, params: PyTree, x: PyTree, ctx: Context) -> jax.Array:
        x = as_sequence(x, self.in_features, "in_features", ctx.mask)
        start = tuple(map(ctx.cached, self._states)) if ctx.has_cache else ()
        outputs, end = _run(params, x, ctx.mask, start, type(self), self.activation)
        for name, array in zip(self._states, end, strict=False):
            ctx.keep(name, array)
        return outputs

    @staticmethod
    def _step(act: Act, state: State, gates: jax.Array, aside: PyTree) -> State:
        """The next state. `gates` includes `h @ recurrent_kernel`."""
        raise NotImplementedError

    @staticmethod
    def _feed(params: PyTree, x: jax.Array) -> tuple[jax.Array, jax.Array | None]:
        """Split `x @ kernel + bias` into what adds to the gates and what is kept aside."""
        return affine(x, params["kernel"], params.get("bias")), None


class RNN(Recurrent):
    """`h = activation(x @ kernel + h @ recurrent_kernel + bias)`.

    `recurrent_kernel` defaults to `orthogonal()`. A masked step keeps the state and gives zeros.

    >>> jx.param_keys(jx.RNN(4, 8, activation="relu"))
    ['kernel', 'recurrent_kernel', 'bias']
    """

    _gates = 1

    @staticmethod
    def _step(act: Act, state: State, gates: jax.Array, aside: PyTree) -> State:
        return (act(gates),)


class LSTM(Recurrent):
    """A long short-term memory, with the leaves of `RNN` and the gates i, f, g, o side by side.

    `c = σ(f) c + σ(i) activation(g)`, and `h = σ(o) activation(c)`. Each gate is initialised as a
    layer of its own.

    Attributes:
        forget_bias: where the bias of f starts, in place of a `bias_init`. Left out, it is 1 unless
            a rule says otherwise.

    >>> jx.init(jx.LSTM(4, 1), jax.random.key(0))["bias"].tolist()
    [0.0, 1.0, 0.0, 0.0]
    """

    _gates, _states = 4, ("h", "c")

    forget_bias: Scalar | None = leaf(default=None, check=checks.finite, kw_only=True)

    def check(self) -> None:
        is_set = isinstance(self.forget_bias, float) and self.forget_bias != 0
        if is_set and (self.bias_init is not None or not self.use_bias):
            raise ValueError(
                f"forget_bias is {self.forget_bias}, but only the default bias holds it; "
                "leave out either it, or bias_init and use_bias"
            )

    def _bias_of(self, kernel: Param) -> Param:
        bias = super()._bias_of(kernel)
        if self.forget_bias is None or self.bias_init is not None:
            return bias.replace(default_init=per_gate((0, 1, 0, 0)))
        return bias.replace(init=per_gate((0, self.forget_bias, 0, 0)))

    @staticmethod
    def _step(act: Act, state: State, gates: jax.Array, aside: PyTree) -> State:
        i, f, g, o = jnp.split(gates, 4, axis=-1)
        cell = sigmoid(f) * state[1] + sigmoid(i) * act(g)
        return sigmoid(o) * act(cell), cell


class GRU(Recurrent):
    """A gated recurrent unit in PyTorch's form, with the gates r, z, n side by side.

    `n = activation(x Wn + bn + r (h Un + recurrent_bias))`, and `h = (1 - z) n + z h`.

    Attributes:
        recurrent_bias_init: the initializer of `recurrent_bias`, by default zeros.

    >>> jx.param_keys(jx.GRU(4, 8))
    ['kernel', 'recurrent_kernel', 'bias', 'recurrent_bias']
    """

    _gates = 3

    recurrent_bias_init: InitializerLike | None = leaf(
        default=None, check=as_initializer, kw_only=True
    )

    def parts(self) -> dict[str, Param]:
        parts, size = super().parts(), self.hidden
        if self.use_bias:
            parts["recurrent_bias"] = Param(
                (size,), self.recurrent_bias_init, role="bias", fan_in=size, fan_out=size
            )
        return parts

    @staticmethod
    def _step(act: Act, state: State, gates: jax.Array, aside: PyTree) -> State:
        reset, update, recurrent = jnp.split(gates, 3, axis=-1)
        new = act(aside + sigmoid(reset) * recurrent)
        return (new + sigmoid(update) * (state[0] - new),)

    @staticmethod
    def _feed(params: PyTree, x: jax.Array) -> tuple[jax.Array, jax.Array | None]:
        inputs, _ = Recurrent._feed(params, x)
        # The input's share of n stays outside the reset gate, and the recurrent bias goes inside.
        gates, aside = jnp.split(inputs, [2 * inputs.shape[-1] // 3], axis=-1)
        inside = add_bias(jnp.zeros_like(aside), params.get("recurrent_bias"))
        return jnp.concatenate([gates, inside], axis=-1), aside


@functools.partial(jax.jit, static_argnames=("kind", "activation"))
def _run(
    params: PyTree,
    x: jax.Array,
    mask: masks.Mask,
    start: State,
    kind: type[Recurrent],
    activation: Activate,
) -> tuple[jax.Array, State]:
    params, x = promoted(params, masks.blank(x, mask))
    step = functools.partial(kind._step, functools.partial(activate, activation))
    real = mask.T if mask is not None and masks.has_steps(mask) else None
    cell = Cell(kind._feed, step, len(kind._states))
    outputs, end = unroll(cell, params, x.swapaxes(0, 1), real, start)
    return masks.blank(outputs.swapaxes(0, 1), mask), end
