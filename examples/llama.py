"""SmolLM2, a Llama, as a spec: load its checkpoint and generate text with a cache.

Run it with `python -m examples.llama`. It downloads 270 MB once. It needs `transformers` for the
tokenizer, and PyTorch to check that the two libraries give the same tokens.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxnet_init as jx

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"


def llama(tokens=49152, width=576, hidden=1536, depth=30, heads=9, groups=3, stacked=False):
    norm = functools.partial(jx.RMSNorm, width, epsilon=1e-5)
    attention = jx.MultiHeadAttention(
        width, heads, num_kv_heads=groups, rope_theta=1e5, causal=True, use_bias=False
    )
    mix = jx.Sequential(norm(name="input_layernorm"), attention.replace(name="self_attn"))
    think = jx.Sequential(
        norm(name="post_attention_layernorm"), jx.GatedMLP(width, hidden, name="mlp")
    )
    block = jx.Sequential(jx.Residual(mix), jx.Residual(think))
    # A stack compiles sooner. A list generates faster on a CPU, where a scan copies each slice.
    listed = jx.Sequential(*(block.replace(name=str(i)) for i in range(depth)), name="layers")
    head = jx.Dense(width, tokens, use_bias=False, name="lm_head")
    return jx.Sequential(
        jx.Embedding(tokens, width, name="embed_tokens"),
        jx.Repeat(block, depth, name="layers") if stacked else listed,
        norm(name="norm"),
        jx.Tied(head, "kernel", to="embed_tokens/embedding", transpose=True),
    )


def pretrained(spec, source):
    # A residual and its body are levels of our paths that the checkpoint does not have.
    rename = {"": "model", "*/residual_?": "*", "*/body": "*", "lm_head": "lm_head"}
    return jx.Pretrained(spec, source, layout="torch", rename=rename)


@functools.partial(jax.jit, static_argnames="count")
def generate(spec, params, ids, mask, count):
    """The next `count` tokens, each the likeliest. Shorter prompts are padded on the left."""

    def advance(carry, _):
        token, cache = carry
        logits, cache = jx.apply_with_cache(spec, params, cache, token[:, None])
        token = logits[:, -1].argmax(-1)
        return (token, cache), token

    cache = jx.init_cache(spec, len(ids), ids.shape[1] + count)
    logits, cache = jx.apply_with_cache(spec, params, cache, ids, mask=mask)
    first = logits[:, -1].argmax(-1)
    _, rest = jax.lax.scan(advance, (first, cache), length=count - 1)
    return jnp.concatenate([first[None], rest]).T


def main():
    import torch
    from huggingface_hub import hf_hub_download
    from transformers import AutoModelForCausalLM, AutoTokenizer

    spec = llama()
    file = hf_hub_download(REPOSITORY, "model.safetensors")
    params = jx.init(pretrained(spec, file), jax.random.key(0))
    tokenizer = AutoTokenizer.from_pretrained(REPOSITORY)
    question = [{"role": "user", "content": "Why is the sky blue?"}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, tokenize=False)
    ids = np.array([tokenizer.encode(prompt)])
    ours = generate(spec, params, ids, None, 50)[0].tolist()
    print(tokenizer.decode(ours))

    model = AutoModelForCausalLM.from_pretrained(REPOSITORY, dtype=torch.float32)
    theirs = model.generate(torch.tensor(ids), max_new_tokens=50, do_sample=False)
    same = sum(a == b for a, b in zip(ours, theirs[0, ids.shape[1] :].tolist(), strict=True))
    print(f"{same} of 50 tokens are those of transformers")


if __name__ == "__main__":
    main()
