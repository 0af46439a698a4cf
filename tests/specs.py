"""One list of all specs, each taking inputs of width 4. Tests cross it with every transform."""

import jaxnet_init as jx
from jaxnet_init import initializers

SPECS = [
    jx.Dense(4, 3),
    jx.Dense(4, 4, use_bias=False, kernel_init=initializers.orthogonal(2.0), name="turn"),
    jx.Dense(4, 4, kernel_init=initializers.identity(), bias_init=initializers.normal(0.5)),
    jx.Activation("selu"),
    jx.AlphaDropout(0.3),
    jx.AlphaDropout(0.3, broadcast_dims=(0,), fixed_point=(-0.1, 2.0)),
    jx.Frozen(jx.Dense(4, 3)),
    jx.Sequential(),
    jx.Sequential(
        jx.Frozen(jx.Sequential(jx.Dense(4, 5), jx.AlphaDropout(0.5), name="stem")),
        jx.Dense(5, 5, kernel_init=initializers.dl4j("xavier")),
        jx.Activation("tanh"),
        jx.AlphaDropout(0.2),
        jx.Dense(5, 2, kernel_init=initializers.sparse(0.4, 1.0), name="head"),
    ),
]
