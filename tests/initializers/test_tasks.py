"""A prior's bias and the upsampling kernels, against what each promises of a layer's output."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import jaxnet_init as jx
from jaxnet_init.initializers import bilinear, icnr, prior
from tests.support import assert_close, normals, peer

pytestmark = pytest.mark.usefixtures("users_settings", "quick_compiles")
KEY, IMAGE = jax.random.key(0), normals(1, 6, 6, 4)


def output(spec, init, x=IMAGE):
    rules = {jx.select(role="weight"): init}
    spec = jx.WithInit(jx.WithInit(spec, rules), {"*": jx.initializers.zeros})
    return np.asarray(jx.apply(spec, jx.init(spec, KEY), x))


def in_linen(module):
    return jx.adopt(module.apply, jax.eval_shape(module.init, KEY, IMAGE), IMAGE)


def in_nnx(make):
    return jx.adopt(
        lambda model, x: model(x), nnx.eval_shape(lambda: make(rngs=nnx.Rngs(0))), IMAGE
    )


def in_equinox(make):
    def forward(model, x):
        return jax.vmap(model)(x.transpose(0, 3, 1, 2)).transpose(0, 2, 3, 1)

    return jx.adopt(forward, eqx.filter_eval_shape(lambda: make(key=KEY)), IMAGE)


def stored_width_first():
    """The kernel is (out, width, height, in), and is flipped on one axis."""

    def forward(kernel, x):
        kernel, numbers = jnp.flip(kernel["w"], 1), ("NHWC", "OWHI", "NHWC")
        return jax.lax.conv_general_dilated(
            x, kernel, (1, 1), [(2, 2), (4, 3)], (2, 3), None, numbers
        )

    return jx.adopt(forward, {"w": np.ones((4, 4, 6, 4), np.float32)}, IMAGE)


# Each enlarges by (2, 2) or (2, 3).
TRANSPOSED = {
    "a spec": lambda: jx.ConvTranspose(4, 4, (4, 5), strides=(2, 3)),
    "groups": lambda: jx.ConvTranspose(4, 4, (4, 4), strides=2, groups=2),
    "depthwise": lambda: jx.ConvTranspose(4, 4, (7, 6), strides=(2, 3), groups=4),
    "Linen": lambda: in_linen(nn.ConvTranspose(4, (5, 4), (2, 2))),
    "flipped": lambda: in_linen(nn.ConvTranspose(4, (5, 6), (2, 3), transpose_kernel=True)),
    "NNX": lambda: in_nnx(functools.partial(nnx.ConvTranspose, 4, 4, (4, 4), (2, 2))),
    "Equinox": lambda: in_equinox(
        functools.partial(eqx.nn.ConvTranspose2d, 4, 4, 4, 2, padding=1, groups=2)
    ),
    "width first": stored_width_first,
}


def assert_nearest_neighbour(y):
    small = y[:, :: y.shape[1] // 6, :: y.shape[2] // 6]
    assert small.shape[1:3] == (6, 6)
    assert 0.4 < small.std() < 1.6
    assert_close(y, jax.image.resize(small, y.shape, "nearest"))


@pytest.mark.parametrize("name", TRANSPOSED)
def test_bilinear_is_resize_away_from_the_edges(name):
    y = output(TRANSPOSED[name](), bilinear())
    assert_close(y[:, 2:-2, 2:-2], jax.image.resize(IMAGE, y.shape, "linear")[:, 2:-2, 2:-2])


@pytest.mark.parametrize("name", TRANSPOSED)
def test_icnr_makes_a_transposed_convolution_nearest_neighbour(name):
    assert_nearest_neighbour(output(TRANSPOSED[name](), icnr()))


@pytest.mark.parametrize("padding", ["SAME", "VALID", ((1, 2), (1, 2))])
@pytest.mark.parametrize("init", [icnr(), bilinear(), jx.initializers.lecun_normal()], ids=repr)
def test_a_constant_image_has_a_checkerboard_only_from_a_plain_start(init, padding):
    spec = jx.ConvTranspose(4, 4, (3, 3), strides=2, padding=padding)
    y = output(spec, init, np.ones_like(IMAGE))[:, 2:-2, 2:-2]
    assert (np.ptp(y, (1, 2)).max() < 1e-6) == isinstance(init, icnr | bilinear)
    assert abs(y).max() > 0.1


SHUFFLED = {
    "a spec": lambda: jx.Conv(4, 16, (3, 3)),
    "groups": lambda: jx.Conv(4, 16, (3, 3), groups=2),
    "a dense layer": lambda: jx.Dense(4, 16),
    "Equinox": lambda: in_equinox(functools.partial(eqx.nn.Conv2d, 4, 16, 3, padding=1)),
}


@pytest.mark.parametrize("name", SHUFFLED)
def test_icnr_before_pytorchs_pixel_shuffle(name):
    torch = peer("torch")
    y = torch.tensor(output(SHUFFLED[name](), icnr((2, 2), "pixel_shuffle")))
    assert_nearest_neighbour(
        torch.pixel_shuffle(y.permute(0, 3, 1, 2), 2).permute(0, 2, 3, 1).numpy()
    )


def test_icnr_before_depth_to_space():
    y = output(in_linen(nn.Conv(18, (3, 3))), icnr(3, "depth_to_space"))
    assert_nearest_neighbour(y.reshape(1, 6, 6, 3, 3, 2).swapaxes(2, 3).reshape(1, 18, 18, 2))


def test_as_a_flax_modules_own_initializers():
    def run(init):
        module = nn.ConvTranspose(4, (4, 4), (2, 2), kernel_init=init)
        return np.asarray(module.init_with_output(KEY, IMAGE)[0])

    assert_nearest_neighbour(run(icnr(2, "transposed")))
    assert_close(run(bilinear(2)), output(jx.ConvTranspose(4, 4, (4, 4), strides=2), bilinear()))


def test_each_slice_of_a_stack_is_drawn_apart_with_the_smaller_kernels_fans():
    init = icnr(init=jx.initializers.he_normal())
    spec = jx.Repeat(jx.ConvTranspose(64, 64, (6,), strides=2, kernel_init=init), 2)
    kernel = jx.init(spec, KEY, dtype=jnp.bfloat16)["kernel"].astype(float)
    assert (kernel[:, ::2] == kernel[:, 1::2]).all()
    assert (kernel[0] != kernel[1]).mean() > 0.9
    assert kernel.std() == pytest.approx((2 / (3 * 64)) ** 0.5, rel=0.02)


@pytest.mark.parametrize("p", [0.01, 1e-9, (0.5, 0.01, 0.9), np.array([0.2, 0.3, 0.4])], ids=str)
def test_a_prior_gives_its_probability(p):
    adopted = in_equinox(functools.partial(eqx.nn.Conv2d, 4, 3, 1))
    for layer in jx.Conv(4, 3, (1, 1)), adopted:
        spec = jx.WithInit(layer, {"*": jx.presets.he(), "bias": prior(p)})
        chances = jax.nn.sigmoid(jx.apply(spec, jx.init(spec, KEY), 0 * IMAGE))
        np.testing.assert_allclose(chances[0, 0, 0], p, rtol=1e-5)


def test_a_traced_prior_and_a_stack():
    def biases(p):
        return jx.init(jx.Repeat(jx.Dense(2, 2, bias_init=prior((p, 0.5))), 3), KEY)["bias"]

    assert_close(jax.jit(biases)(0.01), np.tile([-4.59512, 0], (3, 1)))


@pytest.mark.parametrize(
    "init",
    [prior(0.01), prior((0.1, 0.2)), bilinear(), icnr((2, 3), "pixel_shuffle", init=prior(0.1))],
    ids=repr,
)
def test_configs(init):
    assert jx.from_config(jx.to_config(init)) == init


@pytest.mark.parametrize(
    ("layer", "init", "message"),
    [
        (jx.Conv(4, 16, (3, 3)), icnr(2), "cannot tell how .* 'pixel_shuffle'"),
        (jx.Conv(4, 6, (3, 3)), icnr(2, "pixel_shuffle"), "a multiple of 4 outputs"),
        (jx.Conv(4, 16, (3, 3), groups=2), icnr(2, "depth_to_space"), "with 2 groups"),
        (jx.Dense(4, 16), icnr(2, "pixel_shuffle"), r"as in \(2, 2\)"),
        (jx.Dense(4, 4), bilinear(2), "has no window"),
        (jx.Conv(4, 4, (4, 4)), bilinear(), "not known to be that of a transposed"),
        (jx.ConvTranspose(4, 4, (4,), strides=2, dilation=2), bilinear(), "no dilation"),
        (jx.ConvTranspose(4, 4, (4,), strides=2), bilinear(3), r"the strides are \(2,\)"),
        (jx.ConvTranspose(4, 2, (4,), strides=2), bilinear(), "maps 4 channels to 2"),
        (jx.ConvTranspose(4, 4, (2,), strides=2), bilinear(), r"make it \(4,\)"),
        (jx.ConvTranspose(4, 4, (2,), strides=3), icnr(), "leaves gaps"),
        (jx.Dense(4, 4), prior((0.1, 0.2)), "has 2 probabilities"),
    ],
)
def test_a_layer_that_does_not_fit_is_named(layer, init, message):
    with pytest.raises(ValueError, match=f"up/kernel: .*{message}"):
        jx.init({"up": layer.replace(kernel_init=init)}, KEY)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: prior(0), "infinite bias"),
        (lambda: prior((0.5, 2)), "an item of p is 2"),
        (lambda: icnr(layout="pixel_shuffle"), "scale is None"),
        (lambda: icnr(2, "shuffle"), "did you mean 'pixel_shuffle'"),
        (lambda: bilinear(0), "scale is 0"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(ValueError, match=message):
        make()
