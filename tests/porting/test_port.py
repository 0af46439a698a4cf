"""`port` on small random models. Each is checked again with other weights under its names."""

import copy
import functools
import json

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import jaxnet_init as jx
from examples import smollm2
from tests.porting import ported
from tests.porting.ported import adopt_linen, adopt_nnx, assert_same, ids, output_of
from tests.support import normals, peer, run_python

torch, transformers = peer("torch"), peer("transformers")
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("users_settings")]

IDS = ids(2, 7)
SIZES = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4}
LLAMA = SIZES | {"intermediate_size": 48, "num_key_value_heads": 2, "rms_norm_eps": 1e-5}
small_llama = functools.partial(smollm2.Llama, tokens=50, depth=3, sizes=(32, 48, 4, 2), base=1e4)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def causal_lm(kind, **config):
    config = transformers.AutoConfig.for_model(kind, **{"tie_word_embeddings": True} | config)
    return transformers.AutoModelForCausalLM.from_config(config)


def assert_ports(spec, module, *args, call=None, **options):
    """Fresh models have equal biases and norms, so the names must also hold for trained ones."""
    found, trained = jx.port(spec, module, *args, **options), copy.deepcopy(module).eval()
    with torch.no_grad():
        for tensor in trained.state_dict().values():
            if tensor.is_floating_point():
                tensor += 0.1 * torch.rand_like(tensor) - 0.05 * (tensor.ndim > 1)
    plain = json.loads(json.dumps({"rename": found.rename, "layout": found.layout}))
    loaded = jx.Pretrained(spec, trained.state_dict(), ignore=found.ignore, **plain)
    others = [np.flip(arg, 0).copy() for arg in args]
    call = call or options.get("run") or (lambda module, *args: module(*args))
    expected = call(trained, *map(torch.tensor, others))
    assert_same(output_of(loaded, *others), expected if torch.is_tensor(expected) else expected[0])

    state = jx.init_state(loaded)
    tensors = jx.export(loaded, jx.init(loaded, jax.random.key(0)), state=state)
    module.load_state_dict(tensors, strict=not found.ignore)
    if not found.ignore:
        again = call(module.eval(), *map(torch.tensor, others))
        torch.testing.assert_close(again[0], expected[0], rtol=0, atol=1e-5)
    return dict(found.rename), dict(found.layout)


def channels_first(module, x):
    y = module(x.movedim(-1, 1))
    return y.movedim(1, -1)


def test_llama():
    names, _ = assert_ports(adopt_nnx(small_llama, IDS), causal_lm("llama", **LLAMA), IDS)
    assert names["blocks/2/widen/kernel"] == "model.layers.2.mlp.up_proj.weight"


class Neighbours(smollm2.Block):
    """Rotary positions on neighbouring features, as in Meta's own code."""

    def attend(self, x):
        def rotate(y):
            halves = jnp.concatenate([y[..., ::2], y[..., 1::2]], -1)
            return smollm2.rotate(halves, self.base)

        q, k, v = rotate(self.queries(x)), rotate(self.keys(x)), self.values(x)
        return self.mix(jax.nn.dot_product_attention(q, k, v, is_causal=True))


def test_rotary_features_as_pairs():
    spec = adopt_nnx(functools.partial(small_llama, block=Neighbours), IDS)
    assert_ports(spec, causal_lm("llama", **LLAMA), IDS)


def test_projections_that_only_the_module_fuses():
    module = causal_lm("phi3", **LLAMA, pad_token_id=0, eos_token_id=1)
    names, layouts = assert_ports(adopt_nnx(small_llama, IDS), module, IDS)
    assert names["blocks/1/keys/kernel"] == "model.layers.1.self_attn.qkv_proj.weight"
    assert "cut(0,32,48)" in layouts["blocks/1/keys/kernel"]


class Fused(nn.Module):
    offset: float = 0.0
    activation: object = nn.silu

    @nn.compact
    def __call__(self, x, _):
        def norm(x, name):
            gain = self.param(name, nn.initializers.ones, x.shape[-1:])
            return nn.RMSNorm(1e-5, use_scale=False)(x) * gain

        qkv = nn.Dense(64, use_bias=False)(norm(x, "first")).reshape(*x.shape[:2], 8, 8)
        q, k, v = jnp.split(qkv, [4, 6], axis=2)
        q, k = (smollm2.rotate(each, 1e4) for each in (q, k))
        mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True)
        x += jnp.einsum(
            "bthd,dhe->bte", mixed, self.param("out", nn.initializers.normal(), (8, 4, 32))
        )
        up, gate = jnp.split(nn.Dense(96, use_bias=False)(norm(x, "second")), 2, -1)
        return x + nn.Dense(32, use_bias=False)(up * self.activation(gate)), None


class Scanned(nn.Module):
    axis: int = 0
    factor: float = 1.0
    activation: object = nn.silu

    @nn.compact
    def __call__(self, ids):
        blocks = nn.scan(Fused, {"params": self.axis}, split_rngs={"params": True}, length=3)
        x, _ = blocks(activation=self.activation)(nn.Embed(50, 32)(ids) * self.factor, None)
        return nn.Dense(50, use_bias=False)(nn.RMSNorm(1e-5)(x))


@pytest.mark.parametrize("axis", [0, 1])
def test_a_scanned_model_that_fuses_them_and_unties_its_head(axis):
    names, _ = assert_ports(adopt_linen(Scanned(axis), IDS), causal_lm("llama", **LLAMA), IDS)
    up, gate = (f"model.layers.{{}}.mlp.{name}_proj.weight" for name in ("up", "gate"))
    assert names["params/ScanFused_0/Dense_1/kernel"] == f"{up} + {gate}"


def test_gains_that_are_stored_minus_one():
    spec = adopt_linen(Scanned(factor=32**0.5, activation=nn.gelu), IDS)
    _, layouts = assert_ports(spec, causal_lm("gemma", **LLAMA, head_dim=8), IDS)
    assert layouts["params/RMSNorm_0/scale"].endswith("plus(1)")


class Decoder(nn.Module):
    """GPT-2, or with no table of positions and two branches side by side, GPT-NeoX."""

    is_neox: bool

    @nn.compact
    def __call__(self, ids):
        tokens, mask = nn.Embed(50, 32), nn.make_causal_mask(ids)
        x = tokens(ids) + (0 if self.is_neox else nn.Embed(16, 32)(jnp.arange(ids.shape[1])))

        def attend(q, k, v, mask):
            q, k = (smollm2.rotate(y, 1e4) if self.is_neox else y for y in (q, k))
            return nn.dot_product_attention(q, k, v, mask=mask)

        def mlp(x):
            hidden = nn.gelu(nn.Dense(128)(nn.LayerNorm(1e-5)(x)), approximate=not self.is_neox)
            return nn.Dense(32)(hidden)

        for _ in range(3):
            first = mlp(x) if self.is_neox else 0
            x += nn.MultiHeadAttention(4, attention_fn=attend)(nn.LayerNorm(1e-5)(x), mask=mask)
            x += first if self.is_neox else mlp(x)
        return tokens.attend(nn.LayerNorm(1e-5)(x))


def test_gpt2():
    module = causal_lm("gpt2", **SIZES, n_positions=16, bos_token_id=0, eos_token_id=0)
    assert_ports(adopt_linen(Decoder(False), IDS), module, IDS)


def test_projections_fused_head_by_head_and_branches_in_another_order():
    module = causal_lm("gpt_neox", **SIZES, intermediate_size=128, rotary_pct=1.0)
    assert_ports(adopt_linen(Decoder(True), IDS), module, IDS)


def test_bert_with_a_mask():
    module = transformers.BertModel(transformers.BertConfig(**SIZES, intermediate_size=128))
    args = IDS, np.tri(2, 7, 4, int)
    spec = adopt_linen(ported.Bert(50, 32, 3, 4), *args)
    with pytest.raises(
        ValueError, match=r"(?s)left over; pass ignore=\['pooler\.\*'\].*Matched 53"
    ):
        jx.port(spec, module, *args)
    assert_ports(spec, module, *args, ignore="pooler.*")


def test_vit_in_equinox(key, tmp_path):
    config = transformers.ViTConfig(**SIZES, intermediate_size=128, image_size=12, patch_size=4)
    images = normals(2, 3, 12, 12)
    spec = ported.adopt_vit(images, width=32, depth=3, heads=4, side=3, patch=4, classes=2)
    module = transformers.ViTForImageClassification(config)
    names, layouts = assert_ports(spec, module, images)
    from_folder = jx.Pretrained(spec, tmp_path, rename=names, layout=layouts)
    module.save_pretrained(tmp_path)  # under the names that ViT once had
    with pytest.raises(ValueError, match="save_original_format=False"):
        jx.init(from_folder, key)
    module.save_pretrained(tmp_path, save_original_format=False)
    assert_same(output_of(from_folder, images), module.eval()(torch.tensor(images)).logits)


def test_whisper():
    sides = {"layers": 2, "attention_heads": 4, "ffn_dim": 128}
    config = transformers.WhisperConfig(
        vocab_size=50, d_model=32, max_source_positions=10, max_target_positions=8, pad_token_id=0,
        bos_token_id=0, eos_token_id=0, decoder_start_token_id=0,
        **{f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in sides.items()},
    )  # fmt: skip
    args = normals(2, 20, 80), IDS
    spec = adopt_nnx(lambda rngs: ported.Whisper(rngs, 50, 32, 2, 4, 10, 8), *args)
    module = transformers.WhisperForConditionalGeneration(config)
    assert_ports(spec, module, *args, run=ported.call_whisper)


class T5Encoder(nn.Module):
    @nn.compact
    def __call__(self, ids):
        x, steps = nn.Embed(50, 32)(ids), np.arange(ids.shape[1])
        ahead = steps - steps[:, None]
        bias = nn.Embed(32, 4)(abs(ahead) + 16 * (ahead > 0)).transpose(2, 0, 1)[None]
        for _ in range(3):
            h = nn.RMSNorm()(x)
            v, q, k = (nn.DenseGeneral((4, 8), use_bias=False)(h) for _ in range(3))
            mixed = jax.nn.dot_product_attention(q, k, v, bias, scale=1.0)
            x += nn.DenseGeneral(32, (-2, -1), use_bias=False)(mixed)
            hidden = nn.relu(nn.Dense(48, use_bias=False)(nn.RMSNorm()(x)))
            x += nn.Dense(32, use_bias=False)(hidden)
        return nn.RMSNorm()(x)


def test_t5_with_its_table_of_attention_biases():
    config = transformers.T5Config(
        vocab_size=50, d_model=32, d_kv=8, d_ff=48, num_layers=3, num_heads=4
    )
    assert_ports(adopt_linen(T5Encoder(), IDS), transformers.T5EncoderModel(config), IDS)


class Routed(smollm2.Block):
    def __init__(self, width, hidden, heads, groups, base, rngs):
        super().__init__(width, hidden, heads, groups, base, rngs)
        shapes = (4, width, hidden), (4, width, hidden), (4, hidden, width)
        self.widen, self.gate, self.narrow = (nnx.Param(jnp.zeros(shape)) for shape in shapes)
        self.router = nnx.Linear(width, 4, use_bias=False, rngs=rngs)

    def __call__(self, x):
        x = x + self.attend(self.before_attention(x))
        h = self.before_mlp(x)
        logits = self.router(h)
        weights = nnx.softmax(logits, where=logits >= jax.lax.top_k(logits, 2)[0][..., 1:])
        up, gate = (jnp.einsum("bti,eio->bteo", h, each[...]) for each in (self.widen, self.gate))
        each = jnp.einsum("btei,eio->bteo", up * nnx.silu(gate), self.narrow[...])
        return x + jnp.einsum("bte,bteo->bto", weights, each)


def test_mixtral_with_its_experts_fused_in_one_tensor():
    module = causal_lm("mixtral", **LLAMA, num_local_experts=4, rope_theta=1e4)
    assert_ports(adopt_nnx(functools.partial(small_llama, block=Routed), IDS), module, IDS)


class ConvNeXt(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.LayerNorm()(nn.Conv(8, (4, 4), 4)(x))
        for index, width in enumerate([8, 8, 16]):
            x = x if width == x.shape[-1] else nn.Conv(width, (2, 2), 2)(nn.LayerNorm()(x))
            h = nn.LayerNorm()(nn.Conv(width, (7, 7), feature_group_count=width)(x))
            h = nn.Dense(width)(ported.exact_gelu(nn.Dense(4 * width)(h)))
            x += h * self.param(f"layer_scale_{index}", nn.initializers.zeros, (width,))
        return nn.Dense(3)(nn.LayerNorm()(x.mean((1, 2))))


def test_convnext_with_its_tiny_layer_scales():
    config = transformers.ConvNextConfig(
        num_stages=2, hidden_sizes=[8, 16], depths=[2, 1], num_labels=3, layer_norm_eps=1e-6
    )
    module, images = transformers.ConvNextForImageClassification(config), normals(2, 16, 16, 3)
    assert_ports(
        adopt_linen(ConvNeXt(), images),
        module,
        images,
        call=lambda module, x: module(x.movedim(-1, 1)),
    )


class Experts(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.router = torch.nn.Linear(8, 4)
        self.router.bias.data[1] = -50
        self.experts = torch.nn.ModuleList(
            torch.nn.ModuleDict(
                {name: torch.nn.Linear(8, 8, bias=False) for name in ("w3", "w1", "w2")}
            )
            for _ in range(4)
        )

    def forward(self, x):
        chosen, y = self.router(x).argmax(-1), torch.zeros_like(x)
        for index in chosen.unique().tolist():
            expert, own = self.experts[index], x[chosen == index]
            y[chosen == index] = expert.w2(expert.w1(own).relu() * expert.w3(own))
        return y


@pytest.mark.parametrize("is_stacked", [True, False])
def test_an_idle_expert_follows_its_siblings(is_stacked):
    def expert(p, x):
        return (x @ p["a"] * jax.nn.relu(x @ p["b"])) @ p["c"]

    def forward(params, x):
        chosen = jax.nn.one_hot((x @ params["gate"] + params["shift"]).argmax(-1), 4)
        each = params["experts"]
        ys = (
            jax.vmap(expert, (0, None))(each, x)
            if is_stacked
            else jnp.stack([expert(p, x) for p in each])
        )
        return jnp.einsum("be,ebd->bd", chosen, ys)

    one = {name: jnp.zeros((4,) * is_stacked + (8, 8)) for name in "abc"}
    params = {
        "gate": jnp.zeros((8, 4)),
        "shift": jnp.zeros(4),
        "experts": one if is_stacked else [one] * 4,
    }
    names, _ = assert_ports(jx.adopt(forward, params, normals(40, 8)), Experts(), normals(40, 8))
    idle = "experts/b" if is_stacked else "experts/1/b"
    assert names[idle] == ("experts.{}.w1.weight" if is_stacked else "experts.1.w1.weight")


class Towers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.critic, self.actor = (
            torch.nn.Sequential(
                *(each for _ in range(3) for each in (torch.nn.Linear(6, 6), torch.nn.Tanh()))
            )
            for _ in range(2)
        )

    def forward(self, x):
        return torch.cat([self.critic(x), self.actor(x)], -1)


@pytest.mark.parametrize("order", [1, -1])
def test_towers_that_differ_only_where_they_meet(order):
    class Ours(nn.Module):
        @nn.compact
        def __call__(self, x):
            towers = [
                nn.Sequential([each for _ in range(3) for each in (nn.Dense(6), nn.tanh)])
                for _ in range(2)
            ]
            return jnp.concatenate([tower(x) for tower in towers][::order], -1)

    names, _ = assert_ports(adopt_linen(Ours(), normals(4, 6)), Towers(), normals(4, 6))
    assert names["params/Dense_0/kernel"] == ("critic.0.weight" if order == 1 else "actor.0.weight")


def lenet(classes=5):
    conv, layers = torch.nn.Conv2d, torch.nn
    return layers.Sequential(
        *(conv(3, 4, 3, 2, 1), layers.BatchNorm2d(4), layers.ReLU(), conv(4, 6, 3, groups=2)),
        *(layers.Dropout(), layers.Flatten(), layers.Linear(36, 7), layers.Tanh()),
        layers.Linear(7, classes),
    )


def our_lenet(classes=5, padding=1):
    return jx.Sequential(
        jx.Conv(3, 4, (3, 3), strides=2, padding=padding), jx.BatchNorm(4), jx.Activation("relu"),
        jx.Conv(4, 6, (3, 3), padding=0, groups=2), jx.Flatten(), jx.Dense(36, 7),
        jx.Activation("tanh"), jx.Dense(7, classes, name="head"),
    )  # fmt: skip


IMAGES = normals(2, 8, 10, 3)


def test_a_spec_with_statistics_and_another_flattening_order():
    assert_ports(our_lenet(), lenet(), IMAGES, call=lambda module, x: module(x.movedim(-1, 1)))


@pytest.mark.parametrize("in_flax", [False, True])
def test_transposed_convolutions(in_flax):
    module = torch.nn.Sequential(torch.nn.ConvTranspose2d(3, 3, 4, 2, 1), torch.nn.PReLU())
    spec = jx.Sequential(jx.ConvTranspose(3, 3, (4, 4), strides=2, padding=2), jx.PReLU())
    if in_flax:
        conv = nn.ConvTranspose(3, (4, 4), (2, 2), 2, transpose_kernel=True)
        spec = adopt_linen(nn.Sequential([conv, nn.PReLU()]), IMAGES)
    assert_ports(spec, module, IMAGES, call=channels_first)


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
@pytest.mark.parametrize("in_flax", [False, True])
def test_recurrent_layers(kind, in_flax):
    x, module = normals(2, 5, 6), getattr(torch.nn, kind)(6, 6, 2, batch_first=True)
    spec = jx.Repeat(getattr(jx, kind)(6, 6), 2)
    if in_flax:
        cell = nn.OptimizedLSTMCell if kind == "LSTM" else nn.GRUCell
        spec = adopt_linen(nn.Sequential([nn.RNN(cell(6)) for _ in range(2)]), x)
    assert_ports(spec, module, x)


def encoder_layer():
    return torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, norm_first=True)


def our_encoder_layer():
    norm, mlp = (
        jx.LayerNorm(8, epsilon=1e-5),
        (jx.Dense(8, 16), jx.Activation("relu"), jx.Dense(16, 8)),
    )
    branches = jx.Sequential(norm, jx.MultiHeadAttention(8, 2)), jx.Sequential(norm, *mlp)
    return jx.Sequential(*map(jx.Residual, branches))


def test_pytorchs_own_attention_in_a_repeat():
    module = torch.nn.Sequential(
        *(m for _ in range(3) for m in (encoder_layer(), torch.nn.Identity()))
    )
    names, _ = assert_ports(jx.Repeat(our_encoder_layer(), 3), module, normals(2, 5, 8))
    assert "{0,2,4}.linear1.weight" in names.values()


def test_haiku_with_an_example_of_ones(key):
    model, x = (
        hk.without_apply_rng(hk.transform(lambda x: hk.nets.MLP([4, 4, 4])(x))),
        np.ones((2, 4), np.float32),
    )
    layers = [each for _ in range(3) for each in (torch.nn.Linear(4, 4), torch.nn.ReLU())]
    assert_ports(jx.adopt(model.apply, model.init(key, x), x), torch.nn.Sequential(*layers[:-1]), x)


@pytest.mark.parametrize(
    ("norm", "wrapper"), [("weight_norm", jx.WeightNorm), ("spectral_norm", jx.SpectralNorm)]
)
def test_a_normalised_kernel_takes_the_wrapper_that_the_error_names(key, norm, wrapper):
    module = lenet()
    for layer in (module[0], module[6]):
        getattr(torch.nn.utils.parametrizations, norm)(layer)
        next(layer.parametrizations.parameters()).data *= 1.5
    with pytest.raises(ValueError, match=f"put jx.{wrapper.__name__} around the spec"):
        jx.port(our_lenet(), module, IMAGES)
    spec = jx.port(wrapper(our_lenet(), where=("conv_0/*", "dense_0/*")), module, IMAGES)
    assert_same(output_of(spec, -IMAGES), module.eval()(torch.tensor(-IMAGES).movedim(-1, 1)))


def test_adapters_and_modules_without_values_are_explained():
    with pytest.raises(ValueError, match="port the plain spec"):
        jx.port(jx.LoRA(jx.Dense(3, 2), 1), torch.nn.Linear(3, 2), normals(4, 3))
    with pytest.raises(ValueError, match=r"no values for 'weight'.*meta device"):
        jx.port(jx.Dense(3, 2), torch.nn.Linear(3, 2, device="meta"), normals(4, 3))


def test_the_module_is_left_as_it_was():
    module = lenet().bfloat16()
    module[1].eval()
    before, random = copy.deepcopy(module), torch.get_rng_state()
    for spec in (our_lenet(), our_lenet(padding="SAME")):
        try:
            jx.port(spec, module, IMAGES)
        except ValueError:
            assert spec != our_lenet()
        torch.testing.assert_close(module.state_dict(), before.state_dict(), rtol=0, atol=0)
        assert [m.training for m in module.modules()] == [m.training for m in before.modules()]
    assert torch.equal(random, torch.get_rng_state())


def test_a_new_head_is_skipped_and_what_feeds_it_is_checked(key):
    module = lenet()
    spec = jx.port(our_lenet(classes=9), module, IMAGES, skip="head/*")
    np.testing.assert_array_equal(jx.init(spec, key)["dense_0"]["bias"], module[6].bias.detach())
    with pytest.raises(ValueError, match="do not agree"):
        jx.port(our_lenet(9, "SAME"), module, IMAGES, skip="head/*")


def test_another_architecture_lists_what_was_matched_and_what_was_not():
    message = r"(?s)Matched 10.*conv_0/kernel = 0\.weight.*for: 'head/kernel'.*took: '8\.weight'"
    with pytest.raises(ValueError, match=message):
        jx.port(our_lenet(classes=9), lenet(), IMAGES)


def test_a_setting_that_differs_is_placed():
    with pytest.raises(
        ValueError, match=r"(?s)first to differ is conv_0.*padding\s+is\s+\[\(0,\s+1\)\]"
    ):
        jx.port(our_lenet(padding="SAME"), lenet(), IMAGES)


def test_one_step_cannot_tell_queries_from_keys():
    with pytest.raises(ValueError, match=r"does not show which tensors .*query/kernel.*longer"):
        jx.port(our_encoder_layer(), encoder_layer(), normals(3, 1, 8))


def test_agreement_on_the_example_alone_is_not_enough():
    x, module = abs(normals(4, 3)), torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Linear(3, 2))
    with pytest.raises(ValueError, match="do not agree"):
        jx.port(jx.Dense(3, 2), module, x)


def test_it_prints_as_a_table_in_which_names_stay_text():
    spec = jx.port(jx.Sequential(jx.Dense(3, 2, name="<b>")), torch.nn.Linear(3, 2), normals(4, 3))
    assert str(spec).splitlines()[2].split() == ["<b>/kernel", "weight", "transpose(1,0)"]
    assert "&lt;b&gt;/kernel" in spec._repr_html_()


@pytest.mark.parametrize(
    ("module", "args", "message"),
    [
        ({}, [normals(2, 3)], "pass a live torch.nn.Module"),
        (torch.nn.Linear(3, 2), [], "pass real example inputs"),
        (torch.nn.Linear(3, 2), [jax.ShapeDtypeStruct((2, 3), np.float32)], "real example inputs"),
    ],
)
def test_bad_arguments(module, args, message):
    with pytest.raises(TypeError, match=f"^port: .*{message}"):
        jx.port(jx.Dense(3, 2), module, *args)


def test_all_else_needs_no_pytorch():
    code = """
import sys, jax, numpy as np
sys.modules["torch"] = None
import jaxnet_init as jx
net = jx.Pretrained(jx.Dense(3, 2), {"w": np.ones((2, 3)), "b": np.ones(2)},
    rename={"kernel": "w", "bias": "b"}, layout={"kernel": "transpose(1,0)", "bias": "same()"})
params = jx.init(net, jax.random.key(0))
print(sorted(jx.export(net, params)), jx.compare(net, params, (net, params), np.ones((1, 3))).first)
"""
    assert run_python("-c", code).strip() == "['b', 'w'] None"
