import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxnet_init as jx
from jaxnet_init.layers import mixing
from tests.support import assert_close, normals, peer, scrambled

pytestmark = pytest.mark.usefixtures("quick_compiles")


def by_definition(spec, params, x):
    """One sequence with no padding, query by query, in float64."""
    params = jax.tree.map(lambda array: np.asarray(array, float), params)
    q, k, v = (
        np.einsum("tf,fhd->thd", x, params[name]["kernel"]) + params[name]["bias"]
        for name in ("query", "key", "value")
    )
    size, steps = q.shape[-1], np.arange(len(x))
    if spec.rope_theta:
        turns = np.exp(1j * np.outer(steps, spec.rope_theta ** (-np.arange(0, size, 2) / size)))
        pairs = ((a[..., : size // 2] + 1j * a[..., size // 2 :]) * turns[:, None] for a in (q, k))
        q, k = (np.concatenate([a.real, a.imag], -1) for a in pairs)
    mixed = np.zeros_like(q)
    for t, head in np.ndindex(q.shape[:2]):
        sees = (abs(steps - t) < (spec.window or np.inf)) & ((steps <= t) | (not spec.causal))
        shared = head * k.shape[1] // q.shape[1]
        weights = np.exp(k[sees, shared] @ q[t, head] / size**0.5)
        mixed[t, head] = weights @ v[sees, shared] / weights.sum()
    return np.einsum("thd,hdf->tf", mixed, params["out"]["kernel"]) + params["out"]["bias"]


@settings(max_examples=12)
@given(
    causal=st.booleans(),
    window=st.sampled_from([None, 1, 2, 3, 6]),
    shared=st.sampled_from([1, 2, 4]),
    theta=st.sampled_from([None, 50.0]),
    seed=st.integers(0, 9),
)
def test_each_sequence_gets_what_the_definition_gives_it_alone(causal, window, shared, theta, seed):
    spec = jx.MultiHeadAttention(
        6, 4, head_dim=4, num_kv_heads=shared, causal=causal, window=window, rope_theta=theta
    )
    params, x = (
        scrambled(jx.init(spec, jax.random.key(0))),
        np.asarray(normals(3, 11, 6, seed=seed)),
    )
    mask = np.random.default_rng(seed).random((3, 11)) < np.array([[1], [0.8], [0.4]])
    y = np.asarray(jx.apply(spec, params, np.where(mask[..., None], x, np.nan), mask=mask))
    for row, real, result in zip(x, mask, y, strict=True):
        np.testing.assert_allclose(result[real], by_definition(spec, params, row[real]), atol=2e-4)
        assert not result[~real].any()


def as_spec(config, module):
    """The same model as `transformers` has it."""
    norm = functools.partial(jx.RMSNorm, 16, epsilon=config.rms_norm_eps)
    attention = jx.MultiHeadAttention(
        16,
        4,
        causal=True,
        use_bias=False,
        num_kv_heads=2,
        head_dim=getattr(config, "head_dim", None),
        rope_theta=config.rope_parameters["rope_theta"],
        qk_norm=hasattr(module.layers[0].self_attn, "q_norm"),
        window=getattr(config, "sliding_window", None),
        name="self_attn",
    )
    block = jx.Sequential(
        jx.Residual(jx.Sequential(norm(name="input_layernorm"), attention)),
        jx.Residual(
            jx.Sequential(norm(name="post_attention_layernorm"), jx.GatedMLP(16, 24, name="mlp"))
        ),
    )
    return jx.Sequential(
        jx.Embedding(20, 16, name="embed_tokens"),
        jx.Repeat(block, 2, name="layers"),
        norm(name="norm"),
    )


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("Llama", {}),
        ("Mistral", {"sliding_window": 3}),
        ("Qwen3", {"head_dim": 8}),
        ("Phi3", {"pad_token_id": 0, "eos_token_id": 1}),
    ],
)
def test_it_loads_matches_and_exports_a_model_of_transformers(family, options, key):
    torch, transformers = peer("torch"), peer("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "vocab_size": 20}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = getattr(transformers, f"{family}Config")(**sizes, **heads, **options)
    torch.manual_seed(0)
    module = getattr(transformers, f"{family}Model")(config).eval().requires_grad_(False)
    for tensor in module.parameters():
        tensor.normal_(std=0.5)
    rename, tensors = {"*/residual_?": "*", "*/body": "*"}, module.state_dict()
    spec = jx.Pretrained(as_spec(config, module), tensors, layout="torch", rename=rename)
    params, ids = jx.init(spec, key), np.random.default_rng(0).integers(20, size=(2, 9))
    mask = np.arange(9) >= np.array([[0], [3]])

    expected = module(torch.tensor(ids), torch.tensor(mask)).last_hidden_state.numpy()
    actual = np.asarray(jx.apply(spec, params, ids, mask=mask))
    np.testing.assert_allclose(actual[mask], expected[mask], atol=1e-4)
    exported = jx.export(spec, params)
    assert exported.keys() == tensors.keys()
    for name, tensor in tensors.items():
        np.testing.assert_array_equal(exported[name], tensor)


@pytest.mark.parametrize("width", [8, 6])
def test_cross_attention_is_pytorchs(width, key):
    torch = peer("torch")
    torch.manual_seed(0)
    module = torch.nn.MultiheadAttention(8, 2, kdim=width, vdim=width, batch_first=True)
    for tensor in module.requires_grad_(False).parameters():
        tensor.normal_(std=0.5)
    layer = jx.MultiHeadAttention(8, 2, context="memory", context_features=width)
    spec = jx.Pretrained(layer, module.state_dict(), layout="torch")
    x, memory = np.array(normals(2, 3, 8)), np.array(normals(2, 5, width, seed=1))
    real = np.array([[1, 1, 1, 1, 1], [0, 1, 0, 1, 0]], bool)
    expected, _ = module(*map(torch.tensor, (x, memory, memory, ~real)))
    memory[~real] = np.nan
    params = jx.init(spec, key)
    assert_close(jx.apply(spec, params, x, memory=memory, memory_mask=real), expected.numpy())
    assert jx.export(spec, params).keys() == module.state_dict().keys()


def test_a_context_with_no_real_step_adds_nothing(key):
    spec = jx.MultiHeadAttention(4, 2, context="memory")
    params, x = scrambled(jx.init(spec, key)), normals(1, 3, 4)
    y = jx.apply(spec, params, x, memory=x, memory_mask=np.zeros((1, 3), bool))
    assert_close(y, np.broadcast_to(params["out"]["bias"], x.shape))


def test_memory_grows_with_the_length_under_a_window(key):
    spec = jx.MultiHeadAttention(8, 2, causal=True, window=16)
    params = jx.init(spec, key)

    def bytes_at(steps):
        grad = jax.jit(jax.grad(lambda params, x: jx.apply(spec, params, x).sum()))
        x = jax.ShapeDtypeStruct((1, steps, 8), jnp.float32)
        return grad.lower(params, x).compile().memory_analysis().temp_size_in_bytes

    assert bytes_at(8192) < 10 * bytes_at(1024)


@pytest.mark.parametrize("is_masked", [False, True])
@pytest.mark.parametrize("reach", [(False, None), (True, None), (True, 3)])
def test_the_fused_kernel_gets_arguments_that_mean_the_same(reach, is_masked):
    """Without a GPU, XLA's version of the same call stands in."""
    is_real, reach = mixing._has_cudnn(), mixing.Reach(*reach)
    q, k, v = (normals(3, 11, heads, 8, seed=i) for i, heads in enumerate((4, 2, 2)))
    real = np.random.default_rng(0).random((3, 11)) < np.array([[1], [0.6], [0]])
    real = jnp.asarray(real) if is_masked else None

    def results(attend, dtype):
        def loss(*heads):
            y = attend(*(each.astype(dtype) for each in heads), real, reach).astype(jnp.float32)
            y = y if real is None else jnp.where(real[..., None, None], y, 0)
            return jnp.sin(y).sum(), y

        return jax.jit(jax.grad(loss, (0, 1, 2), has_aux=True))(q, k, v)

    explicit = functools.partial(mixing.attend, noise=None, may_fuse=False)
    fused = functools.partial(mixing.fused, implementation="cudnn" if is_real else "xla")
    actual = results(fused, jnp.bfloat16 if is_real else jnp.float32)
    assert_close(actual, results(explicit, jnp.float32), 5e-2 if is_real else 2e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_kv_heads": 3}, "num_kv_heads is 3; make it divide num_heads, 4"),
        ({"head_dim": 3, "rope_theta": 10}, "size 3, but rope_theta turns pairs"),
        ({"context": "memory", "causal": True}, "causal compares places in one sequence"),
        ({"context": "mask"}, "context is 'mask', which apply takes itself"),
        ({"context_features": 4}, "context_features is set without context"),
        ({"window": 0}, "window is 0"),
    ],
)
def test_settings_that_do_not_fit_are_refused(options, message):
    with pytest.raises(ValueError, match=f"MultiHeadAttention 'look': .*{message}"):
        jx.MultiHeadAttention(8, 4, name="look", **options)
