"""Running means that can be carried through a jitted loop."""

from collections.abc import Mapping
from typing import Self

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxnet_init.base import checks
from jaxnet_init.base.checks import Scalar
from jaxnet_init.base.errors import located, suggest
from jaxnet_init.base.tables import printable

type _Total = tuple[jax.Array, jax.Array]  # a mean and its count


@jax.tree_util.register_pytree_node_class
class Metrics:
    """Named, count-weighted running means. It is an immutable pytree, and prints as a log line.

    Args:
        names: the names of the means, which a `scan` needs up front. With none, any name is taken.

    >>> metrics = jx.Metrics("loss", "accuracy").add(loss=4.0, count=1).add(loss=2.0, count=3)
    >>> print(metrics)
    loss 2.5, accuracy: nothing added
    """

    def __init__(self, *names: str) -> None:
        with located("Metrics"):
            self._names = tuple(dict.fromkeys(checks.text(name, "a name") for name in names))
        self._is_open = not names
        self._totals = [(jnp.zeros((), float), jnp.zeros((), float)) for _ in self._names]

    def add(
        self,
        values: Mapping[str, ArrayLike] | None = None,
        /,
        count: Scalar | None = None,
        **named: ArrayLike,
    ) -> Self:
        """Return the metrics with more values, given as a dict or by keyword.

        Args:
            values: `{name: value}`. An array is averaged.
            count: how many examples each value is the mean of. It defaults to the value's size.
            named: more values, by keyword.
        """
        totals = dict(zip(self._names, self._totals, strict=True))
        with located("Metrics"):
            count = checks.optional(checks.non_negative)(count, "count")
            if not isinstance(values, Mapping | None):
                raise TypeError(f"values is {checks.brief(values)}; name it, as in add(loss=...)")
            for name, value in {**(values or {}), **named}.items():
                if not self._is_open and name not in totals:
                    raise ValueError(f"no mean is called {name!r}; {suggest(name, totals)}")
                value = jnp.asarray(checks.numbers(value, name))
                weight = value.size if count is None else count
                before = totals.get(checks.text(name, "a name"), (0, 0))
                totals[name] = _added(*before, value, weight)
        return self.tree_unflatten((tuple(totals), self._is_open), list(totals.values()))

    def compute(self) -> dict[str, jax.Array]:
        """`{name: mean}`. A name with nothing added is left out, or is NaN under `jit`."""
        means = {}
        for name, (mean, count) in zip(self._names, self._totals, strict=True):
            if isinstance(count, jax.core.Tracer) or (count.any() and not count.all()):
                means[name] = jnp.where(count > 0, mean, jnp.nan)
            elif count.all():
                means[name] = mean
        return means

    def reset(self) -> Self:
        """Return the metrics with the same names and nothing added."""
        return jax.tree.map(jnp.zeros_like, self)

    def __repr__(self) -> str:
        leaves = jax.tree.leaves(self)
        if not all(map(checks.is_concrete, leaves)):
            return f"Metrics({', '.join(map(repr, self._names))})"
        means = self.compute()
        shown = {n: f" {m}" if m.ndim else f" {float(m):.4g}" for n, m in means.items()}
        parts = (name + shown.get(name, ": nothing added") for name in self._names)
        return printable(", ".join(parts)) or "nothing added"

    def tree_flatten(self) -> tuple[list[_Total], tuple[tuple[str, ...], bool]]:
        return self._totals, (self._names, self._is_open)

    @classmethod
    def tree_unflatten(cls, statics: tuple[tuple[str, ...], bool], totals: list[_Total]) -> Self:
        metrics = object.__new__(cls)
        (metrics._names, metrics._is_open), metrics._totals = statics, list(totals)
        return metrics


@jax.jit
def _added(mean: Scalar, count: Scalar, value: jax.Array, weight: Scalar) -> _Total:
    """The mean is kept, not the sum, which would outgrow the values that are added to it."""
    mean, count, value, weight = (jnp.astype(a, float) for a in (mean, count, value, weight))
    total, new = count + weight, (value / max(value.size, 1)).sum()
    share = weight / jnp.where(total > 0, total, 1)
    moved = jnp.where(jnp.isfinite(mean), mean + (new - mean) * share, mean + new)
    return jnp.where(weight > 0, moved, mean), total
