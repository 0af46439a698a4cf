"""Every name of `jax.nn.initializers`, with its arguments and its numbers, and more."""

from jaxnet_init.initializers.constants import (
    constant,
    ones,
    ones_init,
    per_gate,
    prior,
    zeros,
    zeros_init,
)
from jaxnet_init.initializers.distributions import (
    binomial,
    log_normal,
    normal,
    truncated_normal,
    uniform,
)
from jaxnet_init.initializers.given import supplied
from jaxnet_init.initializers.matrices import delta_orthogonal, identity, orthogonal, sparse
from jaxnet_init.initializers.protocol import Initializer
from jaxnet_init.initializers.schemes import dl4j, singa
from jaxnet_init.initializers.upsampling import bilinear, icnr
from jaxnet_init.initializers.variance import (
    glorot_normal,
    glorot_uniform,
    he_normal,
    he_uniform,
    kaiming_normal,
    kaiming_uniform,
    lecun_normal,
    lecun_uniform,
    variance_scaling,
    xavier_normal,
    xavier_uniform,
)

__all__ = [
    "Initializer",
    "bilinear",
    "binomial",
    "constant",
    "delta_orthogonal",
    "dl4j",
    "glorot_normal",
    "glorot_uniform",
    "he_normal",
    "he_uniform",
    "icnr",
    "identity",
    "kaiming_normal",
    "kaiming_uniform",
    "lecun_normal",
    "lecun_uniform",
    "log_normal",
    "normal",
    "ones",
    "ones_init",
    "orthogonal",
    "per_gate",
    "prior",
    "singa",
    "sparse",
    "supplied",
    "truncated_normal",
    "uniform",
    "variance_scaling",
    "xavier_normal",
    "xavier_uniform",
    "zeros",
    "zeros_init",
]
