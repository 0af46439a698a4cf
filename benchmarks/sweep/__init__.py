"""Every feature through every interface, beside its equivalents, at untuned sizes."""

import os

os.environ["KERAS_BACKEND"] = "jax"
