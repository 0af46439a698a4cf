"""Weight norm and spectral norm, against PyTorch's under both of its sets of names."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn

import jaxnet_init as jx
from tests.support import by_path, normals, peer

torch = peer("torch")
pytestmark = [
    pytest.mark.usefixtures("users_settings"),
    pytest.mark.filterwarnings("ignore:.*weight_norm` is deprecated:FutureWarning"),
]
utils, X = torch.nn.utils, normals(2, 7, 4)


def in_linen(model):
    return jx.adopt(model.apply, model.init(jax.random.key(0), X), X)


LAYERS = {
    "dense": lambda: (jx.Dense(4, 6), torch.nn.Linear(4, 6)),
    "conv": lambda: (jx.Conv(4, 6, (3,), padding=0, groups=2), torch.nn.Conv1d(4, 6, 3, groups=2)),
    "transposed": lambda: (
        jx.ConvTranspose(4, 6, (3,), padding=2),
        torch.nn.ConvTranspose1d(4, 6, 3),
    ),
    "Linen's conv": lambda: (in_linen(nn.Conv(6, (3,), padding=0)), torch.nn.Conv1d(4, 6, 3)),
}


def theirs(module):
    x = torch.tensor(X)
    return module(x) if isinstance(module, torch.nn.Linear) else module(x.mT).mT


def assert_same_step(spec, module, params, state):
    """The outputs, the gradients and the new state of one training call."""

    def loss(params):
        y, new = jx.apply_with_state(spec, params, state, X, **{"train": True} if state else {})
        return jnp.sin(y).sum(), new

    (value, new), grads = jax.jit(jax.value_and_grad(loss, has_aux=True))(params)
    module.zero_grad()
    (expected := theirs(module.train()).sin().sum()).backward()
    np.testing.assert_allclose(value, expected.detach(), rtol=1e-4)
    wanted = dict(module.named_buffers()) | {name: p.grad for name, p in module.named_parameters()}
    for name, tensor in jx.export(spec, grads, state=new).items():
        np.testing.assert_allclose(tensor, wanted[name], atol=1e-4, err_msg=name, strict=True)
    return new


@pytest.mark.parametrize("wrap", [utils.weight_norm, utils.parametrizations.weight_norm])
@pytest.mark.parametrize("name", LAYERS)
def test_weight_norm(key, name, wrap):
    layer, module = LAYERS[name]()
    module = wrap(module, dim=int(name == "transposed"))
    for tensor in module.parameters():
        tensor.data *= 1 + torch.rand_like(tensor)
    spec = jx.Pretrained(jx.WeightNorm(layer), module.state_dict(), layout="torch")
    assert_same_step(spec, module, jx.init(spec, key), {})


@pytest.mark.parametrize("name", LAYERS)
def test_spectral_norm(key, name):
    layer, module = LAYERS[name]()
    module = utils.parametrizations.spectral_norm(module, n_power_iterations=2)
    module.parametrizations.weight.original.data.normal_()
    spec = jx.Pretrained(jx.SpectralNorm(layer, steps=2), module.state_dict(), layout="torch")
    params, state = jx.init(spec, key), jx.init_state(spec)
    for _ in range(2):
        state = assert_same_step(spec, module, params, state)


@pytest.mark.parametrize("wrap", [utils.spectral_norm, utils.parametrizations.spectral_norm])
@pytest.mark.parametrize("name", LAYERS)
def test_a_spectral_norms_checkpoint_in_inference(key, name, wrap):
    layer, module = LAYERS[name]()
    theirs(module := wrap(module))
    spec = jx.Pretrained(jx.SpectralNorm(layer), module.state_dict(), layout="torch")
    y, state = jx.apply_with_state(spec, jx.init(spec, key), jx.init_state(spec), X)
    np.testing.assert_allclose(y, theirs(module.eval()).detach(), atol=1e-5)
    jax.tree.map(np.testing.assert_array_equal, state, jx.init_state(spec))


def test_a_length_for_each_input_is_refused(key):
    layer, module = (
        jx.ConvTranspose(4, 4, (3,), padding=2),
        utils.weight_norm(torch.nn.ConvTranspose1d(4, 4, 3)),
    )
    with pytest.raises(
        ValueError, match=r"kernel_norm needs 'weight_g' as \(1, 4, 1\), but it is \(4, 1, 1\)"
    ):
        jx.init(jx.Pretrained(jx.WeightNorm(layer), module.state_dict(), layout="torch"), key)


@pytest.mark.parametrize(
    "base",
    [jx.MultiHeadAttention(4, 2), jx.LSTM(4, 4), jx.Dense(4, 4, kernel_init=jx.initializers.zeros)],
)
def test_weight_norm_starts_with_the_same_outputs_in_and_around_a_stack(key, base):
    expected = jx.apply(jx.Repeat(base, 2), jx.init(jx.Repeat(base, 2), key), X)
    for spec in (jx.WeightNorm(jx.Repeat(base, 2)), jx.Repeat(jx.WeightNorm(base), 2)):
        np.testing.assert_allclose(jx.apply(spec, jx.init(spec, key), X), expected, atol=1e-5)


@pytest.mark.parametrize("is_outside", [True, False])
def test_each_slice_of_a_stack_gets_its_own_singular_value(key, is_outside):
    layer = jx.Dense(4, 4, kernel_init=jx.initializers.normal(3.0))
    spec = (
        jx.SpectralNorm(jx.Repeat(layer, 3)) if is_outside else jx.Repeat(jx.SpectralNorm(layer), 3)
    )
    params, state = jx.init(spec, key), jx.init_state(spec)
    step = jax.jit(functools.partial(jx.apply_with_state, train=True))
    for _ in range(30):
        state = step(spec, params, state, X)[1]
    assert set(by_path(state)) == {"kernel_u", "kernel_v"}
    np.testing.assert_allclose(
        np.linalg.svdvals(jx.merge(spec, params, state)["kernel"])[:, 0], 1, atol=1e-3
    )


def test_a_norm_around_a_source_is_merged_into_its_tensors(key):
    source = {"weight": normals(6, 4), "bias": normals(6)}
    spec = jx.WeightNorm(jx.Pretrained(jx.Dense(4, 6), source, layout="torch"))
    params = jx.init(spec, key)
    tensors = jx.export(spec, {**params, "kernel_norm": 2 * params["kernel_norm"]})
    assert list(tensors) == ["weight", "bias"]
    np.testing.assert_allclose(tensors["weight"], 2 * source["weight"], rtol=1e-5)
