import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import AxisType

import jaxnet_init as jx
from tests.specs import SPECS
from tests.support import Centre, assert_close, cpu_mesh, normals, peer, scrambled

pytestmark = pytest.mark.usefixtures("quick_compiles")

X = normals(2, 9, 4)
LOOK = jx.MultiHeadAttention(4, 2, causal=True, num_kv_heads=1, rope_theta=10)
step = jax.jit(jx.apply_with_cache)


class Total(jx.Layer):
    """A user's layer with a cache: the sum of the steps so far."""

    def init_cache(self, batch, length, dtype):
        return {"total": jnp.zeros((batch, 4), dtype)}

    def forward(self, params, x, ctx):
        y = jnp.cumsum(x if ctx.mask is None else jnp.where(ctx.mask[..., None], x, 0), 1)
        if ctx.has_cache:
            y += ctx.cached("total")[:, None]
            ctx.keep("total", y[:, -1])
        return y


LAYERS = {
    "attention": LOOK,
    "window": LOOK.replace(window=2),
    "wide window": LOOK.replace(window=20),
    "positions": jx.PositionEmbedding(9, 4),
    "convolution": jx.Conv(4, 4, (3,), padding="CAUSAL", dilation=2),
    "lstm": jx.LSTM(4, 4),
    "stacks": jx.Repeat(jx.Repeat(jx.Residual(jx.Sequential(jx.GRU(4, 4), LOOK)), 2), 2),
    "lora": jx.LoRA(jx.Repeat(LOOK, 2), 2),
    "own": jx.Parallel(Total(), jx.TimeDistributed(jx.GroupNorm(4, 2)), merge="add"),
}


def in_pieces(spec, params, x, cuts, mask=None, call=step, **options):
    cache, outputs = jx.init_cache(spec, *x.shape[:2]), []
    for piece in itertools.starmap(slice, itertools.pairwise([0, *cuts, x.shape[1]])):
        part = None if mask is None else mask[:, piece]
        y, cache = call(spec, params, cache, x[:, piece], mask=part, **options)
        outputs.append(y)
    return np.concatenate(outputs, 1)


@pytest.mark.parametrize("name", LAYERS)
@settings(max_examples=6)
@given(seed=st.integers(0, 99))
def test_pieces_give_what_the_whole_gives_wherever_the_padding_is(name, seed):
    spec, random = LAYERS[name], np.random.default_rng(seed)
    params, mask = scrambled(jx.init(spec, jax.random.key(0))), random.random((2, 9)) < 0.7
    mask[1, : seed % 7] = False
    cuts = np.cumsum(random.permutation([1, 1, 1, 6]))[:-1]
    pieces = in_pieces(spec, params, np.where(mask[..., None], X, np.nan), cuts, mask)
    assert_close(pieces[mask], np.asarray(jx.apply(spec, params, X, mask=mask))[mask], 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("spec", SPECS, ids=range(len(SPECS)))
def test_every_spec_runs_in_pieces_or_is_refused(spec, key):
    x = (abs(X) * 2).astype(int) if isinstance(spec, jx.Embedding) else X
    params, state = jx.init(spec, key), jx.init_state(spec)
    whole, _ = jx.apply_with_state(spec, params, state, x)
    try:
        jx.init_cache(spec, 2, 9)
    except ValueError:
        start, _ = jx.apply_with_state(spec, params, state, x[:, :3])
        assert whole.shape[:2] != (2, 9) or not np.allclose(start, whole[:, :3])
    else:
        pieces = in_pieces(spec, params, x, [3, 6], call=jx.apply_with_cache, state=state)
        assert_close(pieces[:, -whole.shape[1] :], whole)


def test_one_compile_serves_every_step_and_a_scan_agrees(key, compiles):
    spec = jx.Sequential(*(LAYERS[name] for name in ("attention", "window", "convolution", "lstm")))
    params, x = jx.init(spec, key), np.asarray(X)
    whole, cache = jx.apply(spec, params, x), jx.init_cache(spec, 2, 9)
    compiles.clear()
    assert_close(in_pieces(spec, params, x, range(1, 9)), whole)
    assert len(compiles) == 1

    def advance(cache, x):
        return jx.apply_with_cache(spec, params, cache, x[:, None])[::-1]

    _, ys = jax.lax.scan(advance, cache, X.swapaxes(0, 1))
    assert_close(ys[:, :, 0].swapaxes(0, 1), whole)


def test_a_given_state_and_its_gradient_are_pytorchs(key):
    torch = peer("torch")
    torch.manual_seed(0)
    module = torch.nn.LSTM(4, 3, batch_first=True)
    spec = jx.Pretrained(jx.LSTM(4, 3), module.state_dict(), layout="torch")
    start = {"h": normals(2, 3, seed=1), "c": normals(2, 3, seed=2)}
    h, c = (torch.tensor(np.array(start[name]), requires_grad=True) for name in "hc")
    y, (_, end) = module(torch.tensor(np.array(X)), (h[None], c[None]))
    (y.sin().sum() + end.square().sum()).backward()

    def loss(params, cache):
        y, cache = jx.apply_with_cache(spec, params, cache, X)
        return jnp.sin(y).sum() + jnp.square(cache["c"]).sum()

    of_params, of_cache = jax.grad(loss, (0, 1))(jx.init(spec, key), start)
    assert_close(of_cache, {"h": h.grad.numpy(), "c": c.grad.numpy()})
    assert_close(of_params["recurrent_kernel"], module.weight_hh_l0.grad.numpy().T)


@pytest.mark.parametrize("layer", [LOOK, LOOK.replace(window=2), jx.PositionEmbedding(4, 4)])
def test_steps_past_the_length_are_an_error_or_nan(layer, key):
    spec = jx.Sequential(jx.Repeat(layer, 2, name="stack"))
    params, mask = jx.init(spec, key), np.array([[1, 1, 1], [0, 0, 1]], bool)
    _, cache = jx.apply_with_cache(spec, params, jx.init_cache(spec, 2, 4), X[:, :3], mask=mask)
    with pytest.raises(ValueError, match=r"stack: .* reached 6 steps, but there is room for 4"):
        jx.apply_with_cache(spec, params, cache, X[:, :3])
    y, cache = step(spec, params, cache, X[:, :3])
    assert np.isnan(y).any(-1).tolist() == [[False, True, True], [False, False, False]]
    assert np.isnan(step(spec, params, cache, X[:, :3])[0]).all()


def test_a_cache_for_a_narrower_window_runs_out(key):
    spec, cache = LOOK.replace(window=6), jx.init_cache(LOOK.replace(window=3), 2, 9)
    with pytest.raises(ValueError, match="room for 2"):
        jx.apply_with_cache(spec, jx.init(spec, key), cache, X)


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (jx.MultiHeadAttention(4, 2), "causal=True"),
        (jx.Bidirectional(jx.RNN(4, 2)), "backward direction"),
        (jx.Conv(4, 4, (3,)), "padding='CAUSAL'"),
        (jx.Conv(4, 4, (3,), padding="CAUSAL", strides=2), "no stride"),
        (Centre(4), "Centre does not say what it needs of earlier steps"),
        (jx.adopt(lambda w, x: x @ w["w"], {"w": np.eye(4)}, X), "another library's model"),
    ],
)
def test_a_layer_that_may_look_ahead_is_refused_by_path(layer, message):
    with pytest.raises(ValueError, match=f"^block/body: .*{message}"):
        jx.init_cache(jx.Sequential(jx.Residual(layer).replace(name="block")), 2, 9)


@pytest.mark.parametrize(
    ("other", "batch", "message"),
    [
        (jx.GRU(4, 4, name="look"), 2, "lacks 'look/keys'"),
        (LOOK.replace(name="look", window=3), 2, "no place for the cache's 'look/length'"),
        (LOOK.replace(name="look", num_kv_heads=2), 2, r"'look/keys', where .*\(2, 1, length, 2\)"),
        (LOOK.replace(name="look"), 3, "for a batch of 2"),
    ],
)
def test_a_cache_of_another_model_is_refused_by_path(other, batch, message, key):
    spec, cache = (
        jx.Sequential(LOOK.replace(name="look")),
        jx.init_cache(jx.Sequential(other), batch, 9),
    )
    with pytest.raises(ValueError, match=message):
        jx.apply_with_cache(spec, jx.init(spec, key), cache, X)


def test_statistics_may_be_read_but_not_moved(key):
    spec = jx.Sequential(jx.BatchNorm(4))
    arguments = spec, jx.init(spec, key), jx.init_cache(spec, 2, 9), X
    with pytest.raises(ValueError, match="pass state="):
        jx.apply_with_cache(*arguments)
    with pytest.raises(ValueError, match="would move 'batch_norm_0/mean'"):
        jx.apply_with_cache(*arguments, state=jx.init_state(spec), train=True)


def test_a_layer_that_runs_twice_is_refused(key):
    class Twice(jx.Wrapper):
        def init_cache(self, batch, length, dtype):
            return {}

        def forward(self, params, x, ctx):
            return super().forward(params, super().forward(params, x, ctx), ctx)

    spec = Twice(jx.RNN(4, 4))
    with pytest.raises(ValueError, match="runs twice"):
        jx.apply_with_cache(spec, jx.init(spec, key), jx.init_cache(spec, 2, 9), X)


def test_flax_modules_take_a_cache(key):
    cache, linen = jx.init_cache(LOOK, 2, 9), jx.linen.Module(LOOK)
    for module in (linen.bind(linen.init(key, X)), jx.nnx.Module(LOOK, rngs=nnx.Rngs(0))):
        _, later = module(X[:, :5], cache=cache)
        assert_close(module(X[:, 5:], cache=later)[0], module(X)[:, 5:])


@pytest.mark.slow
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_batch_runs_in_pieces(axis_type, key):
    layers = [LAYERS[name] for name in ("positions", "window", "convolution", "attention", "lstm")]
    spec = jx.Repeat(jx.Sequential(*layers), 2)
    params, mask = jx.init(spec, key), np.asarray(X[..., 0] > -1)
    whole = jx.apply(spec, params, X, mask=mask)
    with jax.set_mesh(cpu_mesh(axis_type)):
        params, (x, real) = jax.device_put(params, jax.P()), jax.device_put((X, mask), jax.P("a"))
        pieces = in_pieces(spec, params, x, [3, 6], real)
    assert_close(pieces, whole)


def test_a_step_of_cross_attention_does_not_project_its_context(key):
    spec = jx.MultiHeadAttention(
        4, 4, num_kv_heads=2, head_dim=32, context="memory", context_features=64
    )
    params = jax.tree.map(lambda array: array / 4, scrambled(jx.init(spec, key)))
    inputs = {"memory": normals(2, 200, 64), "memory_mask": np.arange(200) < np.array([[50], [0]])}
    pieces = in_pieces(spec, params, X, [1, 2], **inputs)
    assert_close(pieces, jx.apply(spec, params, X, **inputs))

    def work(call, *cache):
        return (
            call.lower(spec, params, *cache, X[:, :1], **inputs).compile().cost_analysis()["flops"]
        )

    assert work(step, {}) < work(jax.jit(jx.apply)) / 5


def test_one_row_through_adapters_and_a_tied_head(key):
    head = jx.Tied(jx.Dense(4, 7), "kernel", to="embedding_0/embedding", transpose=True)
    spec = jx.Sequential(
        jx.Embedding(7, 4), jx.LoRA(jx.Sequential(LOOK, jx.GatedMLP(4, 6)), 2), head
    )
    params, ids = scrambled(jx.init(spec, key)), np.array([[3, 1, 4]])
    assert_close(in_pieces(spec, params, ids, [1, 2]), jx.apply(spec, params, ids))


def test_the_mask_of_the_whole_sequence_is_refused_for_a_piece(key):
    spec, whole = jx.GRU(4, 4), np.ones((2, 5), bool)
    params, cache = jx.init(spec, key), jx.init_cache(spec, 2, 5)
    with pytest.raises(ValueError, match=r"^apply_with_cache: .*\(2, 5\).*piece's .*\(2, 1\)"):
        jx.apply_with_cache(spec, params, cache, normals(2, 1, 4), mask=whole)
