"""A backward pass from one example and two of its steps, to see which others it reaches."""

import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from jaxnet_init.base.types import Shape
from jaxnet_init.graph.constants import is_root
from jaxnet_init.graph.jaxprs import Op, Var
from jaxnet_init.graph.layers import Tap
from jaxnet_init.graph.model import Origin
from jaxnet_init.graph.moves import MOVES, makers
from jaxnet_init.graph.softmaxes import ADJUSTMENTS
from jaxnet_init.reports.survey import Survey


class Focus:
    """Examples lie along the first axis of the first input, and steps along its second.

    Attributes:
        entry: the first input if it holds floats, and else the layer that looks it up.
        grid: the counts of examples and, if the entry has an axis for them, of steps.
        outputs: the places of the outputs that have those examples.
        batch_sums: the sums of batch norms, whose gradient is held back.
    """

    def __init__(self, survey: Survey) -> None:
        first = next(iter(survey.model.data), Var(None))
        taps = (tap for layer in survey.layers for tap in layer.taps if not tap.loops)
        self.tap = (
            None if first.is_inexact else next((t for t in taps if _looks_up(t, first)), None)
        )
        self.entry = self.tap.var if self.tap else first
        self.batch_sums = list(dict.fromkeys(_batch_sums(survey, first.shape[:1])))
        is_usable = self.entry.is_inexact and not any(op.closed_by for op in self.batch_sums)
        places = first.shape if self.tap else first.shape[:-1]
        self.grid: Shape = places[:2] if is_usable and all(self.entry.shape) else ()
        outputs = ((index, survey.model.graph.outputs[index]) for index in survey.counted)
        self.outputs = [index for index, var in outputs if self._has_examples(var, survey)]

    def _has_examples(self, output: Var, survey: Survey) -> bool:
        """Whether they lie along its first axis, and along no other."""
        count, stacks = self.grid[:1], {param.stack[:1] for param in survey.params.values()}
        # An ensemble may have as many members as there are examples.
        is_of_members = count in stacks and survey.model.batch_axes.get(output, 0) > 0
        # A square may be of all pairs of examples, as contrastive logits are.
        return output.shape[:1] == count != () and output.shape != count * 2 and not is_of_members

    def has_steps(self, shape: Shape) -> bool:
        """Whether an output of this shape has the steps too."""
        return len(self.grid) == 2 and shape[:2] == self.grid

    @functools.cached_property
    def chosen(self) -> np.ndarray:
        """The middle example, at its first step and its middle one."""
        chosen = np.zeros((*self.grid, 1)[:2], bool)
        chosen[len(chosen) // 2, [0, chosen.shape[1] // 2 * (chosen.shape[1] > 2)]] = True
        return chosen

    def cotangent(self, y: jax.Array, is_focused: jax.Array) -> jax.Array:
        """What is pulled back from one of the `outputs`. It is zeros unless `is_focused`."""
        chosen = self.chosen if self.has_steps(y.shape) else self.chosen.any(1)
        rest = y.shape[chosen.ndim :]
        mask = jnp.expand_dims(jnp.where(is_focused, chosen, False), range(chosen.ndim, y.ndim))
        noise = np.random.default_rng(0).standard_normal((1,) * (y.ndim - 1) + (rest[-1:] or (1,)))
        return jnp.where(mask, jnp.asarray(noise, y.dtype), jnp.zeros_like(y))

    def reached(self, grad: jax.Array) -> jax.Array:
        """From the entry's gradient, whether each example and step has any."""
        if self.tap:
            grad = grad.transpose(*_places(self.tap), *self.tap.features[: grad.ndim])
        return (jnp.abs(grad) > 0).reshape(*self.grid, -1).any(-1)


focus_of = functools.lru_cache(maxsize=16)(Focus)


def _looks_up(tap: Tap, ids: Var) -> bool:
    """Whether it has a vector for each id. Under `vmap`, it may have more axes of length 1."""
    sizes = [size for axis in _places(tap) if (size := tap.var.shape[axis]) != 1]
    return sizes == [size for size in ids.shape if size != 1] and tap.var.is_inexact


def _places(tap: Tap) -> list[int]:
    """The axes that hold no features, with the batch first."""
    others = (axis for axis in range(len(tap.var.shape)) if axis not in tap.features)
    return sorted(others, key=lambda axis: axis != tap.batch_axis)


def _batch_sums(survey: Survey, batch: Shape) -> Iterator[Op]:
    """The sums over the batch that give each feature a variance, its mean, or a running average."""

    def per_feature(var: Var) -> bool:
        return sum(size > 1 for size in var.shape) == 1

    roots = [op.inputs[0] for op in survey.live if is_root(op)]
    for statistic in filter(per_feature, (*roots, *survey.model.graph.outputs)):
        if survey.model.origin(statistic) != Origin.DATA:
            continue
        sums = list(_sums_behind(statistic))
        squared = (op for total in sums for op in makers(total.inputs[0], _SQUARES))
        shifts = (op.inputs[1] for op in squared if op.name == "sub")
        for op in (*sums, *(mean for shift in shifts for mean in _sums_behind(shift))):
            summed = [op.inputs[0].shape[axis : axis + 1] for axis in op.params["axes"]]
            if (0 in op.params["axes"] or batch in summed) and per_feature(op.outputs[0]):
                yield op


_SUMS = ("psum", "reduce_sum")
_SQUARES = (*MOVES, *_SUMS, "abs", "div", "integer_pow", "mul", "select_n", "square")


def _sums_behind(statistic: Var) -> Iterator[Op]:
    through = (*ADJUSTMENTS, "concatenate", "integer_pow", "slice", "split", "square", "stack")
    return (op for op in makers(statistic, through) if op.name in _SUMS)
