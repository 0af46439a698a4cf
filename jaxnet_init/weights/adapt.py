"""Ways to change a tensor on its way into a parameter of another shape."""

import math
from collections.abc import Callable

import numpy as np

from jaxnet_init.base import checks
from jaxnet_init.base.runtime import working_dtype
from jaxnet_init.base.types import Shape
from jaxnet_init.base.values import Value, static

__all__ = ["channels", "grid", "rows"]

# New rows differ from the mean by this much of the old ones' spread, as in `transformers`.
_NEAR = 1e-9**0.5


class Resize(Value):
    """A change of shape. It sees the source's tensor, before the layout's steps."""

    def __call__(self, tensor: np.ndarray, shape: Shape) -> np.ndarray:
        """The tensor, with this shape."""
        if tensor.shape == shape:
            return tensor
        if tensor.ndim != len(shape):
            raise self._refusal(tensor, shape)
        return self._resized(np.asarray(tensor, working_dtype(tensor.dtype)), shape)

    def _resized(self, tensor: np.ndarray, shape: Shape) -> np.ndarray:
        raise NotImplementedError

    def _changed(self, tensor: np.ndarray, shape: Shape, most: int = 1) -> list[int]:
        axes = [axis for axis, size in enumerate(shape) if tensor.shape[axis] != size]
        if len(axes) > most:
            raise self._refusal(tensor, shape)
        return axes

    def _refusal(self, tensor: np.ndarray, shape: Shape) -> ValueError:
        return ValueError(
            f"{self!r} cannot turn shape {tensor.shape} into {shape}; "
            "give the model the source's other sizes, or adapt it with a function"
        )


class rows(Resize):
    """More or fewer tokens or classes. Old rows are kept, and new ones lie close to their mean.

    >>> source = {"weight": np.array([[1.0], [3.0]])}
    >>> adapt = {"embedding": jx.adapt.rows()}
    >>> wider = jx.Pretrained(jx.Embedding(3, 1), source, layout="torch", adapt=adapt)
    >>> jx.init(wider, jax.random.key(0))["embedding"].round(2).tolist()
    [[1.0], [3.0], [2.0]]
    """

    def _resized(self, tensor: np.ndarray, shape: Shape) -> np.ndarray:
        (axis,) = self._changed(tensor, shape)
        old = np.moveaxis(tensor, axis, 0)
        added = (max(shape[axis] - len(old), 0), *old.shape[1:])
        noise = np.random.default_rng(0).standard_normal(added, np.float32)
        new = old.mean(0, np.float64) + _NEAR * old.std(0) * noise
        return np.moveaxis(np.concatenate([old[: shape[axis]], new], dtype=old.dtype), 0, axis)


class channels(Resize):
    """Another number of input channels, so that a grey image gives what it did before.

    As in timm, one channel gets the sum of the old ones. More get them in turn, times old / new.
    """

    def _resized(self, tensor: np.ndarray, shape: Shape) -> np.ndarray:
        (axis,) = self._changed(tensor, shape)
        old, new = tensor.shape[axis], shape[axis]
        if new == 1:
            return tensor.sum(axis, keepdims=True)
        return tensor.take(np.arange(new) % old, axis) * (old / new)


class grid(Resize):
    """Positions for another image size, by bicubic interpolation.

    The tensor has a row for each position of a square, or an axis for each side of the image.

    Attributes:
        prefix: how many rows come before the positions and stay, such as a class token's.
        size: the new (height, width), if that is no square.
        antialias: false interpolates as `transformers` does, and true as timm does.
    """

    prefix: int = static(default=0, check=checks.count)
    size: Shape | None = static(default=None, check=checks.shape, kw_only=True)
    antialias: bool = static(default=False, check=checks.flag, kw_only=True)

    def _resized(self, tensor: np.ndarray, shape: Shape) -> np.ndarray:
        axes = self._changed(tensor, shape, most=2)
        if sum(size > 1 for size in tensor.shape) > 2 and not self.prefix:
            return self._interpolated(tensor, {axis: shape[axis] for axis in axes})
        (axis,) = self._changed(tensor, shape)
        kept, old = np.split(np.moveaxis(tensor, axis, 0), [self.prefix])
        count, side = shape[axis] - self.prefix, math.isqrt(len(old))
        size = self.size or (math.isqrt(max(count, 0)),) * 2
        if side**2 != len(old) or len(size) != 2 or math.prod(size) != count:
            raise ValueError(
                f"after a prefix of {self.prefix}, {len(old)} positions are to become {count}; "
                "set prefix= so that the first is a square, and size= if the second is none"
            )
        image = self._interpolated(old.reshape(side, side, -1), dict(enumerate(size)))
        return np.moveaxis(np.concatenate([kept, image.reshape(count, *old.shape[1:])]), 0, axis)

    def _interpolated(self, tensor: np.ndarray, sizes: dict[int, int]) -> np.ndarray:
        for axis, size in sizes.items():
            weights = self._weights(tensor.shape[axis], size).astype(tensor.dtype)
            tensor = np.moveaxis(np.tensordot(weights, tensor, (1, axis)), 0, axis)
        return tensor

    def _weights(self, old: int, new: int) -> np.ndarray:
        """Each new position as a mix of the old ones."""
        centres = (np.arange(new)[:, None] + 0.5) * (old / new) - 0.5
        if self.antialias:
            weights = _cubic((centres - np.arange(old)) / max(old / new, 1), -0.5)
            return weights / weights.sum(1, keepdims=True)
        taps = np.arange(-2, old + 2)  # those past an edge repeat it
        return _cubic(centres - taps, -0.75) @ np.eye(old)[taps.clip(0, old - 1)]


def _cubic(distance: np.ndarray, a: float) -> np.ndarray:
    """Keys's kernel (1981)."""
    x = np.abs(distance)
    near, far = ((a + 2) * x - (a + 3)) * x**2 + 1, a * (((x - 5) * x + 8) * x - 4)
    return np.select([x <= 1, x < 2], [near, far])


type Change = Resize | Callable[[np.ndarray], np.ndarray]


def as_change(value: object, name: str) -> Change:
    """Check one entry of `adapt`."""
    checks.not_uncalled(value, name, Resize, arguments="")
    if not callable(value):
        raise TypeError(f"{name} is {checks.brief(value)}; pass jx.adapt.rows(), or a function")
    return value
