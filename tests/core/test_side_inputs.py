import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxnet_init as jx
from tests.support import assert_close, normals, peer

pytestmark = pytest.mark.usefixtures("quick_compiles")

X, SHIFT = normals(2, 3, 4), normals(2, 4, seed=1)
CROSS = jx.MultiHeadAttention(4, 2, context="memory", name="cross")
DECODER = jx.Sequential(jx.Repeat(jx.Residual(jx.Sequential(CROSS)), 2, name="blocks"))
MEMORY = {"memory": normals(2, 5, 4, seed=2), "memory_mask": np.tri(2, 5, 2, dtype=bool)}


class Shift(jx.Layer):
    def forward(self, params, x, ctx):
        shift = ctx.inputs["shift"]
        return x + (shift if x.ndim == 2 else shift[:, None])


ONCE = X + SHIFT[:, None]
TWICE = ONCE + SHIFT[:, None]


@pytest.mark.parametrize("call", [jx.apply, jax.jit(jx.apply)])
@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        (jx.Sequential(Shift(), jx.Frozen(Shift())), TWICE),
        (jx.Repeat(jx.Repeat(Shift(), 1), 2, remat=True), TWICE),
        (jx.Residual(Shift()), X + ONCE),
        (jx.Parallel(Shift(), Shift(), merge="mean"), ONCE),
        (jx.Bidirectional(Shift(), "mean"), ONCE),
        (jx.TimeDistributed(Shift()), ONCE),
        (jx.LastTimeStep(jx.MaskZero(Shift())), ONCE[:, -1]),
        (jx.ComputeDtype(jx.Scaled(Shift()), "float32"), ONCE),
    ],
)
def test_they_reach_a_layer_through_containers_and_wrappers(spec, expected, call):
    for _ in range(2):  # the second call of a Repeat is not traced again
        assert_close(call(spec, {}, X, shift=np.asarray(SHIFT)), expected)


def test_they_have_gradients():
    grad = jax.grad(lambda shift: jx.apply(jx.Repeat(Shift(), 5), {}, X, shift=shift).sum())(SHIFT)
    assert_close(grad, np.full((2, 4), 15.0))


def test_a_missing_or_misspelt_one_is_an_error(key):
    params, memory = jx.init(DECODER, key), MEMORY["memory"]
    with pytest.raises(TypeError, match=r"^blocks/body/cross: .* 'memory', but got 'memroy'"):
        jx.apply(DECODER, params, X, memroy=memory)
    with pytest.raises(TypeError, match=r"reads the side input 'memory_msk'.*mean 'memory_mask'"):
        jx.apply(DECODER, params, X, memory=memory, memory_msk=MEMORY["memory_mask"])
    with pytest.raises(TypeError, match="did you mean 'train'"):
        jx.apply(DECODER, params, X, memory=memory, trian=True)
    with pytest.raises(ValueError, match=r"^blocks/body/cross: the side input 'memory': .*\(1, 5"):
        jx.apply(DECODER, params, X, memory=memory[:1])


def test_a_container_can_give_its_children_one(key):
    class Translator(jx.Layer):
        def parts(self):
            return {"encoder": jx.Dense(4, 4), "decoder": DECODER}

        def forward(self, params, x, ctx):
            memory = ctx.call("encoder", params, ctx.inputs["source"])
            return ctx.with_inputs(memory=memory).call("decoder", params, x)

    params, source = jx.init(Translator(), key), MEMORY["memory"]
    memory = jx.apply(jx.Dense(4, 4), params["encoder"], source)
    expected = jx.apply(DECODER, params["decoder"], X, memory=memory)
    assert_close(jx.apply(Translator(), params, X, source=source), expected)
    with pytest.raises(TypeError, match="no layer reads the side input 'memory'"):
        jx.apply(Translator(), params, X, source=source, memory=memory)


def test_adopted_models_in_a_container_share_them(key):
    model = jx.adopt(
        lambda p, x, shift: x @ p["w"] + shift[:, None], {"w": jnp.eye(4)}, X, shift=SHIFT
    )
    spec = jx.Sequential(model, Shift())
    assert_close(jx.apply(spec, params := jx.init(spec, key), X, shift=SHIFT), TWICE)
    with pytest.raises(TypeError, match="no layer reads the side input 'scale'"):
        jx.apply(spec, params, X, shift=SHIFT, scale=2.0)


def test_flax_modules_pass_them_on(key):
    linen = jx.linen.Module(DECODER)
    variables = linen.init(key, X, **MEMORY)
    expected = jx.apply(DECODER, variables["params"], X, **MEMORY)
    assert_close(linen.apply(variables, X, **MEMORY), expected)
    module = jx.nnx.Module(DECODER, rngs=nnx.Rngs(0))
    expected = jx.apply(DECODER, nnx.to_pure_dict(nnx.state(module)), X, **MEMORY)
    assert_close(module(X, **MEMORY), expected)


def test_reports_and_pieces_pass_them_on(key):
    spec = jx.LoRA(DECODER, 2)
    params = jx.init(spec, key)
    expected = jx.apply(spec, params, X, **MEMORY)
    seen = jx.outputs(spec, params, X, **MEMORY)["blocks/body/cross"]
    assert_close(X + seen.sum(0), expected)
    assert "(2, 3, 4)" in jx.summary(spec, X.shape, **MEMORY).text()
    report = jx.diagnose(spec, params, X, **MEMORY)
    assert [row["path"] for row in report.to_dict()["layers"]] == ["blocks/body/cross"] * 2
    last, _ = jx.apply_with_cache(spec, params, jx.init_cache(spec, 2, 3), X[:, 2:], **MEMORY)
    assert_close(last, expected[:, 2:])


def test_port_and_compare_hand_them_to_the_module_by_name():
    torch = peer("torch")

    class Decoder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.look = torch.nn.MultiheadAttention(4, 2, batch_first=True)

        def forward(self, x, *, memory):
            return self.look(x, memory, memory)[0]

    torch.manual_seed(0)
    module, memory = Decoder(), MEMORY["memory"]
    ported = jx.port(CROSS, module, X, memory=memory)
    assert (
        jx.compare(ported, jx.init(ported, jax.random.key(0)), module, X, memory=memory).first
        is None
    )
    with pytest.raises(TypeError, match="it takes no mask="):
        jx.port(CROSS, module, X, memory=memory, mask=X[..., 0] > 0)


def test_a_traced_context_mask_of_other_numbers_than_0_and_1_gives_nan(key):
    params, mask = jx.init(CROSS, key), MEMORY["memory_mask"].astype(np.float32)
    run = jax.jit(lambda m: jx.apply(CROSS, params, X, memory=MEMORY["memory"], memory_mask=m))
    assert_close(run(mask), jx.apply(CROSS, params, X, **MEMORY))
    assert np.isnan(run((mask - 1) * 1e9)).all()
