"""Which lines of code are the user's own."""

import functools
import os
import sys
import sysconfig

_LIBRARIES = ("jaxnet_init", "jax", "flax", "equinox", "haiku", "optax", "chex", "jaxtyping")
_STANDARD = sysconfig.get_path("stdlib") + os.sep


@functools.cache
def is_users(file: str) -> bool:
    """Whether it is neither Python's nor that of a library that models are written with."""
    folders = (
        path for name in _LIBRARIES for path in getattr(sys.modules.get(name), "__path__", ())
    )
    is_standard = file.startswith((_STANDARD, "<frozen")) and "-packages" not in file
    return not (is_standard or file.startswith(tuple(folder + os.sep for folder in folders)))
