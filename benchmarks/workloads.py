"""Networks to initialise, mostly as lists of kernel shapes, and how each library draws them."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

Shapes = list[tuple[int, ...]]


def _resnet50() -> Shapes:
    shapes: Shapes = [(7, 7, 3, 64)]
    channels = 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        shapes.append((1, 1, channels, 4 * width))
        for _ in range(blocks):
            shapes += [(1, 1, channels, width), (3, 3, width, width), (1, 1, width, 4 * width)]
            channels = 4 * width
    return [*shapes, (2048, 1000)]


NETWORKS: dict[str, Shapes] = {
    "widening MLP": list(itertools.pairwise(range(128, 900, 32))),
    "ResNet-50 kernels": _resnet50(),
    "GPT-2 kernels": [
        (50257, 768),
        (1024, 768),
        *[(768, 2304), (768, 768), (768, 3072), (3072, 768)] * 12,
    ],
    "wide MLP": [(2000, 2000)] * 12,
    "deep narrow MLP": [(48, 48)] * 200,
}

# Each library is imported only when asked for, so that a fresh process loads just one.


def ours(shapes: Shapes, *, jit: bool = False, init: Any = None) -> Callable[[], Any]:
    import jax

    import jaxnet_init as jx

    key, run = jax.random.key(0), jax.jit(jx.init) if jit else jx.init
    return lambda: run([jx.Param(shape, init) for shape in shapes], key)


def jitted_jax(shapes: Shapes, *, impl: str | None = None, init: Any = None) -> Callable[[], Any]:
    import jax

    key, init = jax.random.key(0, impl=impl), init or jax.nn.initializers.lecun_normal()
    run = jax.jit(
        lambda key: list(
            map(init, jax.random.split(key, len(shapes)), map(tuple, shapes), strict=True)
        )
    )
    return lambda: run(key)


def flax_nnx(shapes: Shapes) -> Callable[[], Any]:
    from flax import nnx

    rngs = nnx.Rngs(0)

    def layer(shape: tuple[int, ...]) -> nnx.Module:
        if len(shape) == 2:
            return nnx.Linear(*shape, use_bias=False, rngs=rngs)
        return nnx.Conv(*shape[-2:], shape[:-2], use_bias=False, rngs=rngs)

    return lambda: [layer(shape).kernel[...] for shape in shapes]


def pytorch(shapes: Shapes) -> Callable[[], Any]:
    import torch

    return lambda: [torch.empty(shape).normal_(0, 0.02) for shape in shapes]


def our_resnet(rules: str | None = None) -> Callable[[], Any]:
    import jax

    import jaxnet_init as jx
    from examples.resnet import resnet

    key, init = jax.random.key(0), jx.initializers
    three = {"*/kernel": init.he_normal(), jx.select(role="bias"): init.zeros, "head/*": init.zeros}

    def start() -> Any:
        net = resnet()
        if rules:
            net = jx.WithInit(net, getattr(jx.presets, rules, lambda: three)())
        return jax.tree.leaves((jx.init(net, key), jx.init_state(net)))

    return start


def deep_stack(preset: bool) -> Callable[[], Any]:
    import jax

    import jaxnet_init as jx

    key, init = jax.random.key(0), jx.initializers
    by_hand = {"kernel_init": init.orthogonal(1.001), "bias_init": init.normal(3.6e-5)}
    net = jx.Repeat(jx.Dense(64, 64, **{} if preset else by_hand), 1000)
    net = jx.WithInit(net, jx.presets.critical("tanh")) if preset else net
    return lambda: jax.tree.leaves(jx.init(net, key))


def nnx_resnet() -> Callable[[], Any]:
    import jax
    from flax import nnx

    *kernels, head = NETWORKS["ResNet-50 kernels"]
    rngs = nnx.Rngs(0)

    def layers() -> list[nnx.Module]:
        convs = [nnx.Conv(*s[2:], s[:2], use_bias=False, rngs=rngs) for s in kernels]
        norms = [nnx.BatchNorm(shape[-1], rngs=rngs) for shape in kernels]
        return [*convs, *norms, nnx.Linear(*head, rngs=rngs)]

    return lambda: jax.tree.leaves(layers())


def linen_resnet(jit: bool) -> Callable[[], Any]:
    import jax

    from benchmarks.flax_twins import ResNet

    key, x = jax.random.key(0), jax.numpy.ones((1, 64, 64, 3))
    if jit:
        return lambda: jax.tree.leaves(jax.jit(ResNet().init)(key, x))
    return lambda: jax.tree.leaves(ResNet().lazy_init(key, jax.ShapeDtypeStruct(x.shape, x.dtype)))


def our_distilgpt2() -> Callable[[], Any]:
    import jax
    import safetensors  # noqa: F401

    import jaxnet_init as jx
    from examples.distilgpt2 import distilgpt2

    key, net = jax.random.key(0), distilgpt2()
    return lambda: jax.tree.leaves(jx.init(net, key))


def read_file(path: str) -> Callable[[], Any]:
    from safetensors.numpy import load_file

    return lambda: list(load_file(path).values())


def unmodified(name: str, how: str) -> Callable[[], Any]:
    """The init function of a model that knows nothing of this library."""
    import equinox as eqx
    import haiku as hk
    import jax
    import numpy as np
    from flax import linen as nn
    from flax import nnx

    import jaxnet_init as jx
    from benchmarks import flax_twins as twins

    key, image = jax.random.key(0), np.ones((1, 32, 32, 3), np.float32)
    ids, widths = np.ones((1, 16), np.int32), list(itertools.pairwise(range(32, 232, 8)))
    init, *args = {
        "conv net": lambda: (twins.ConvNet().init, image),
        "conv net in bfloat16": lambda: (twins.ConvNet(jax.numpy.bfloat16).init, image),
        "conv net in NNX": lambda: [
            lambda key: [nnx.Conv(*w, (3, 3), rngs=r) for r in [nnx.Rngs(key)] for w in widths]
        ],
        "ResNet-50": lambda: (twins.ResNet().init, image),
        "transformer": lambda: (twins.GPT(1000, 64, 128, 4, 12, 0.1, False).init, ids),
        "transformer, scanned": lambda: (twins.GPT(1000, 64, 128, 4, 12, 0.1).init, ids),
        "GPT-2, scanned": lambda: (twins.GPT(50257, 1024, 768, 12, 12, 0.1).init, ids),
        "BiLSTM, with orthogonal kernels": lambda: (twins.Tagger(999, 32, 64, 5, 0.1).init, ids),
        "Equinox MLP": lambda: [
            lambda key: eqx.filter(eqx.nn.MLP(9, 3, 70, 6, key=key), eqx.is_array)
        ],
        "Haiku MLP": lambda: (hk.transform(lambda x: hk.nets.MLP([70, 50, 3])(x)).init, image),
        "one dense layer": lambda: (nn.Dense(3).init, image),
        "output wanted too": lambda: (twins.ResNet((1, 1), 8).init_with_output, image),
        "nothing recognised": lambda: (
            lambda _, key, x: twins.ResNet((1,), 8).init(key, x),
            jax.random.key(0, impl="rbg"),
            image,
        ),
    }[name]()
    run = {"ours": functools.partial(jx.fast_init, init), "jit": jax.jit(init), "eager": init}[how]
    return lambda: jax.tree.leaves(run(key, *args))


def classifier(name: str) -> tuple[Any, ...]:
    """A network, its parameters and state, a batch, and the loss of its output."""
    import jax
    import numpy as np

    import jaxnet_init as jx
    from examples.gpt import gpt
    from examples.resnet import resnet
    from examples.training import cross_entropy

    def mlp(depth: int, width: int) -> Any:
        return jx.Sequential(*[jx.Dense(width, width), jx.Activation("selu")] * depth)

    random, tanh = np.random.default_rng(0), jx.Sequential(jx.Dense(64, 64), jx.Activation("tanh"))
    net, shape = {
        "MLP, 16 layers of 128": lambda: (mlp(16, 128), (128, 128)),
        "MLP, 8 layers of 1,024": lambda: (mlp(8, 1024), (250, 1024)),
        "ResNet-50": lambda: (resnet(), (8, 64, 64, 3)),
        "GPT": lambda: (gpt(2000, 128, 192, 6, 6, 0.1), (8, 128)),
        "1,000 tanh": lambda: (jx.Repeat(tanh, 1000), (128, 64)),
    }[name]()
    labels = jax.device_put(random.integers(10, size=shape if name == "GPT" else shape[0]))
    x = labels if name == "GPT" else jax.device_put(random.standard_normal(shape, np.float32))
    loss = functools.partial(cross_entropy, labels=labels)
    return net, jx.init(net, jax.random.key(0)), jx.init_state(net), x, loss


def looked_at(name: str, look: bool, as_function: bool = False) -> Callable[[], Any]:
    """`diagnose`, or a jitted step of plain gradient descent."""
    import jax

    import jaxnet_init as jx

    net, params, state, x, loss = classifier(name)
    key = jax.random.key(1)

    def objective(params: Any, state: Any, x: Any, key: Any) -> Any:
        output, state = jx.apply_with_state(net, params, state, x, key=key, train=True)
        return loss(output), state

    @jax.jit
    def step(params: Any, *rest: Any) -> Any:
        grads, state = jax.grad(objective, has_aux=True)(params, *rest)
        return jax.tree.map(lambda p, g: p - 0.1 * g, params, grads), state

    def forward(params: Any, x: Any) -> Any:
        return jx.apply_with_state(net, params, state, x, key=key, train=True)[0]

    def diagnose() -> list[Any]:
        if as_function:
            jx.diagnose(forward, params, x, loss=loss)
        else:
            jx.diagnose(net, params, x, state=state, key=key, train=True, loss=loss)
        return []

    return diagnose if look else lambda: jax.tree.leaves(step(params, state, x, key))


def large_summary() -> Callable[[], Any]:
    import jax

    import jaxnet_init as jx
    from examples.gpt import gpt

    jax.devices()

    def show() -> list[Any]:
        str(jx.summary(gpt(50257, 1024, 1600, 25, 48, 0.1), (8, 1024)))
        return []

    return show


def flat_stack(layers: int, width: int) -> Callable[[], Any]:
    """Building a flat spec, describing it and drawing it, once the one program is compiled."""
    import jax

    import jaxnet_init as jx

    key = jax.random.key(0)
    jx.init(jx.Dense(512, 512), key)

    def start() -> Any:
        net = jx.Sequential(*(jx.Dense(width, width) for _ in range(layers)))
        jx.describe(net)
        return jax.tree.leaves(jx.init(net, key))

    return start
