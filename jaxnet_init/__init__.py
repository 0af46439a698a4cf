"""Start neural networks in JAX: specs to parameters, with JAX's own numbers, sooner."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from jaxnet_init import constraints, initializers, presets
from jaxnet_init.base.values import leaf, static
from jaxnet_init.containers.bidirectional import Bidirectional
from jaxnet_init.containers.branches import Parallel, Residual
from jaxnet_init.containers.repeat import Repeat
from jaxnet_init.containers.sequential import Sequential
from jaxnet_init.core.caches import apply_with_cache, init_cache
from jaxnet_init.core.context import Context
from jaxnet_init.core.derived import Derived
from jaxnet_init.core.flat import flatten, unflatten
from jaxnet_init.core.forward import apply, apply_with_state
from jaxnet_init.core.initialize import init, init_state
from jaxnet_init.core.merge import merge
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
from jaxnet_init.core.selectors import select
from jaxnet_init.core.spec import Layer, Wrapper, unwrap
from jaxnet_init.derived.lora import LoRA
from jaxnet_init.derived.norms import SpectralNorm, WeightNorm
from jaxnet_init.factory.read import from_config
from jaxnet_init.factory.registry import register
from jaxnet_init.factory.write import to_config
from jaxnet_init.graph.adopt import adopt, infer
from jaxnet_init.initializers.protocol import Initializer
from jaxnet_init.interop.fast_init import fast_init
from jaxnet_init.layers.activation import Activation, PReLU
from jaxnet_init.layers.attention import MultiHeadAttention
from jaxnet_init.layers.convolution import Conv, ConvTranspose
from jaxnet_init.layers.dense import Dense
from jaxnet_init.layers.dropout import AlphaDropout, Dropout, GaussianDropout, GaussianNoise
from jaxnet_init.layers.embedding import Embedding, PositionEmbedding
from jaxnet_init.layers.gated import GatedMLP
from jaxnet_init.layers.normalization import BatchNorm, GroupNorm, LayerNorm, RMSNorm
from jaxnet_init.layers.pooling import AvgPool, Flatten, GlobalAvgPool, MaxPool
from jaxnet_init.layers.recurrent import GRU, LSTM, RNN
from jaxnet_init.noise.alpha import alpha_dropout, alpha_dropout_affine
from jaxnet_init.noise.plain import dropout, gaussian_dropout, gaussian_noise
from jaxnet_init.porting.compare import compare
from jaxnet_init.porting.port import port
from jaxnet_init.presets.moments import gain
from jaxnet_init.presets.with_init import WithInit
from jaxnet_init.random.keys import key_for
from jaxnet_init.reports.diagnose import diagnose
from jaxnet_init.reports.history import History
from jaxnet_init.reports.metrics import Metrics
from jaxnet_init.reports.outputs import outputs
from jaxnet_init.reports.plots import plot_reports
from jaxnet_init.reports.stats import grad_with_stats, layer_stats
from jaxnet_init.reports.summary import summary
from jaxnet_init.scale.coord_check import coord_check
from jaxnet_init.scale.muon import muon_axes
from jaxnet_init.scale.mup import MuP
from jaxnet_init.schemes.lsuv import lsuv
from jaxnet_init.schemes.reinit import reinit
from jaxnet_init.training.optimizer import decay_mask, optimizer
from jaxnet_init.weights import adapt
from jaxnet_init.weights.export import export
from jaxnet_init.weights.pretrained import Pretrained
from jaxnet_init.wrappers.compute_dtype import ComputeDtype
from jaxnet_init.wrappers.frozen import Frozen
from jaxnet_init.wrappers.noise import DropConnect, WeightNoise
from jaxnet_init.wrappers.sequences import LastTimeStep, MaskZero, TimeDistributed
from jaxnet_init.wrappers.tied import Tied
from jaxnet_init.wrappers.updates import Constrained, Scaled

if TYPE_CHECKING:
    from jaxnet_init import linen as linen
    from jaxnet_init import nnx as nnx

__version__ = "0.1.0"


def __getattr__(name: str) -> ModuleType:
    """Import `jx.linen` and `jx.nnx` at first use. Under `lazy`, `help(jx)` would need Flax."""
    if name in ("linen", "nnx"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "Activation",
    "AlphaDropout",
    "AvgPool",
    "BatchNorm",
    "Bidirectional",
    "ComputeDtype",
    "Constrained",
    "Context",
    "Conv",
    "ConvTranspose",
    "Dense",
    "Derived",
    "DropConnect",
    "Dropout",
    "Embedding",
    "Flatten",
    "Frozen",
    "GatedMLP",
    "GaussianDropout",
    "GaussianNoise",
    "GlobalAvgPool",
    "GroupNorm",
    "History",
    "Initializer",
    "LastTimeStep",
    "Layer",
    "LayerNorm",
    "LoRA",
    "MaskZero",
    "MaxPool",
    "Metrics",
    "MuP",
    "MultiHeadAttention",
    "PReLU",
    "Parallel",
    "Param",
    "PositionEmbedding",
    "Pretrained",
    "RMSNorm",
    "Repeat",
    "Residual",
    "Scaled",
    "Sequential",
    "SpectralNorm",
    "Tied",
    "TimeDistributed",
    "WeightNoise",
    "WeightNorm",
    "WithInit",
    "Wrapper",
    "adapt",
    "adopt",
    "alpha_dropout",
    "alpha_dropout_affine",
    "apply",
    "apply_with_cache",
    "apply_with_state",
    "bias_keys",
    "compare",
    "constraints",
    "coord_check",
    "decay_mask",
    "describe",
    "diagnose",
    "dropout",
    "export",
    "fast_init",
    "flatten",
    "from_config",
    "gain",
    "gaussian_dropout",
    "gaussian_noise",
    "grad_with_stats",
    "infer",
    "init",
    "init_cache",
    "init_state",
    "initializers",
    "is_bias",
    "is_weight",
    "key_for",
    "layer_stats",
    "leaf",
    "lsuv",
    "merge",
    "muon_axes",
    "num_params",
    "optimizer",
    "outputs",
    "param_keys",
    "plot_reports",
    "port",
    "presets",
    "register",
    "reinit",
    "select",
    "static",
    "summary",
    "to_config",
    "unflatten",
    "unwrap",
    "weight_keys",
]
