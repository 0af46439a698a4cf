"""Keys that come from names, so that a draw never depends on its neighbours."""

import dataclasses
import hashlib
from collections.abc import Sequence
from typing import Any, Self

import jax
import numpy as np
from jax.extend.random import threefry_2x32

from jaxnet_init.base.checks import brief
from jaxnet_init.base.destinations import Destination, home_of, host_device
from jaxnet_init.base.runtime import is_eager, own_transfers
from jaxnet_init.base.types import Array
from jaxnet_init.random.threefry import threefry

_THREEFRY = "threefry2x32"


def is_typed(key: jax.Array) -> bool:
    """Whether `key` is a key array, as opposed to legacy `uint32` words."""
    return isinstance(key, jax.Array) and issubclass(key.dtype.type, jax.dtypes.prng_key)


def as_key(key: jax.Array) -> jax.Array:
    """One typed key, from a typed or a legacy key."""
    if not is_typed(key):
        words = jax.random.key_dtype().itemsize // 4  # of the default generator
        if getattr(key, "dtype", None) != np.uint32 or key.shape[-1:] != (words,):
            seed = key if isinstance(key, int | np.integer) else "seed"
            raise TypeError(f"key is {brief(key)}, not a PRNG key; pass jax.random.key({seed})")
        key = jax.random.wrap_key_data(key)
    if key.shape:
        raise ValueError(
            f"key is an array of keys with shape {key.shape}; "
            "pass one, or map over them with jax.vmap"
        )
    return key


def is_counter_based(impl: object) -> bool:
    """Whether element i of a draw is Threefry of the counter i, as every fast route assumes."""
    return impl == _THREEFRY and bool(jax.threefry_partitionable.value)


@dataclasses.dataclass(frozen=True)
class Keys:
    """A batch of keys as rows of words: in NumPy when the host can draw with them, else in JAX.

    Attributes:
        home: for keys on the host, where what they draw belongs.
    """

    words: Array
    impl: Any
    home: Destination = None

    @classmethod
    def of(cls, key: jax.Array) -> Self:
        """The batch that holds only `key`."""
        key = as_key(key)
        words, impl = jax.random.key_data(key), jax.random.key_impl(key)
        if impl == _THREEFRY and is_eager() and host_device() is not None:
            with own_transfers():
                return cls(np.asarray(words)[None], impl, home_of(words))
        return cls(words[None], impl)

    @classmethod
    def for_paths(cls, key: jax.Array, paths: Sequence[str]) -> Self:
        """`key_for` of every path, in one pass."""
        root = cls.of(key)
        joined = b"".join(hashlib.sha256(path.encode()).digest()[:8] for path in paths)
        digests = np.frombuffer(joined, ">u4").astype(np.uint32).reshape(-1, 2)
        if root.on_host:
            words: Array = np.stack(threefry(*root.words.T, *digests.T), axis=1)
        elif root.impl == _THREEFRY:
            # XLA would copy an unrolled hash into every draw that uses one of these keys.
            words = threefry_2x32(root.words[0], digests.T).T
        else:
            words = jax.random.key_data(jax.vmap(_fold_twice, (None, 0))(root[0], digests))
        return dataclasses.replace(root, words=words)

    @property
    def on_host(self) -> bool:
        """Whether the words are in NumPy."""
        return isinstance(self.words, np.ndarray)

    def anywhere(self) -> Self:
        """The same keys, tied to no device."""
        words = np.asarray(self.words) if is_eager() else self.words
        return dataclasses.replace(self, words=words, home=None)

    def take(self, rows: Sequence[int]) -> Self:
        """The batch of these rows."""
        return dataclasses.replace(self, words=self.words[np.asarray(rows, np.int32)])

    def __getitem__(self, row: int) -> jax.Array:
        words = jax.device_put(self.words[row], self.home) if self.on_host else self.words[row]
        return jax.random.wrap_key_data(words, impl=self.impl)


def _fold_twice(key: jax.Array, digest: Array) -> jax.Array:
    return jax.random.fold_in(jax.random.fold_in(key, digest[0]), digest[1])


def key_for(key: jax.Array, path: str) -> jax.Array:
    """Return the key that `init` uses for the parameter at `path`.

    The first 64 bits of the path's SHA-256 digest are folded into `key`, so the result is the same
    in every process and whatever else the network holds. A legacy key gives a legacy key.

    Args:
        key: The root key, as it is passed to `init`.
        path: A parameter's path, such as `"head/kernel"`.

    >>> key = jax.random.key(0)
    >>> kernel = jx.init({"head": jx.Dense(4, 2)}, key)["head"]["kernel"]
    >>> alone = jx.initializers.lecun_normal()(jx.key_for(key, "head/kernel"), (4, 2))
    >>> bool((kernel == alone).all())
    True
    """
    if not isinstance(path, str):
        raise TypeError(f"path is {brief(path)}; pass a string such as 'dense_0/kernel'")
    folded = Keys.for_paths(key, [path])[0]
    return folded if is_typed(key) else jax.random.key_data(folded)
