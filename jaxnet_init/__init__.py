"""Start neural networks in JAX: specs to parameters, with JAX's own numbers, sooner."""

from jaxnet_init import initializers
from jaxnet_init.base.values import leaf, static
from jaxnet_init.core.context import Context
from jaxnet_init.core.flat import flatten, unflatten
from jaxnet_init.core.forward import apply, apply_with_state
from jaxnet_init.core.initialize import init, init_state
from jaxnet_init.core.param import Param
from jaxnet_init.core.queries import (
    bias_keys,
    describe,
    is_bias,
    is_weight,
    num_params,
    param_keys,
    weight_keys,
)
from jaxnet_init.core.spec import Layer, Wrapper, unwrap
from jaxnet_init.dropout.alpha import alpha_dropout, alpha_dropout_affine
from jaxnet_init.initializers.protocol import Initializer
from jaxnet_init.layers.activation import Activation
from jaxnet_init.layers.dense import Dense
from jaxnet_init.layers.dropout import AlphaDropout
from jaxnet_init.layers.sequential import Sequential
from jaxnet_init.random.keys import key_for
from jaxnet_init.wrappers.frozen import Frozen

__version__ = "0.1.0"

__all__ = [
    "Activation",
    "AlphaDropout",
    "Context",
    "Dense",
    "Frozen",
    "Initializer",
    "Layer",
    "Param",
    "Sequential",
    "Wrapper",
    "alpha_dropout",
    "alpha_dropout_affine",
    "apply",
    "apply_with_state",
    "bias_keys",
    "describe",
    "flatten",
    "init",
    "init_state",
    "initializers",
    "is_bias",
    "is_weight",
    "key_for",
    "leaf",
    "num_params",
    "param_keys",
    "static",
    "unflatten",
    "unwrap",
    "weight_keys",
]
