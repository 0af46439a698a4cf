"""A user's wrapper can do all that a built-in one does."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnet_init as jx
from tests.support import assert_close, by_path, normals, scrambled

X, DENSE = normals(5, 4), jx.Dense(4, 4, use_bias=False)


def by_unit(kernel, length):
    return kernel * (length / jnp.linalg.norm(kernel, axis=0))[None]


class Normed(jx.Wrapper):
    where: str = "*/kernel"

    def edit(self, table):
        for path in sorted(table.select(self.where)):
            table[f"{path}_length"] = jx.Param(table[path].shape[-1:], role="scale")
            table[path] = table[path].derive(jx.Derived(by_unit, (path, f"{path}_length")))
        return table


class Changed(jx.Wrapper):
    function: object
    inputs: tuple = ("kernel",)
    path: str = "kernel"

    def edit(self, table):
        return table | {self.path: table[self.path].derive(jx.Derived(self.function, self.inputs))}


def test_a_derived_kernel_in_a_stack_in_a_container(key):
    spec = jx.Sequential(jx.Repeat(Normed(jx.Sequential(DENSE)), 3, name="stack"))
    params = scrambled(jx.init(spec, key))
    kernels = jax.vmap(by_unit)(*params["stack"]["dense_0"].values())
    assert_close(jx.apply(spec, params, X), X @ kernels[0] @ kernels[1] @ kernels[2])
    assert_close(jx.merge(spec, params), {"stack": {"dense_0": {"kernel": kernels}}})
    grads = jax.grad(lambda params: jx.apply(spec, params, X).sum())(params)
    assert all(grad.all() for grad in jax.tree.leaves(grads))


def test_outer_wrappers_derive_first_and_a_tie_sees_the_result(key):
    body = Changed(Changed(DENSE, jnp.square), lambda kernel: kernel + 1)
    spec = jx.Tied(jx.Residual(body, DENSE), "shortcut/kernel", to="body/kernel")
    params = jx.init(spec, key)
    assert_close(jx.apply(spec, params, X), 2 * X @ (params["body"]["kernel"] + 1) ** 2)


def test_what_is_not_among_its_own_inputs_is_not_stored(key):
    spec = Changed(jx.Residual(DENSE, DENSE), jnp.negative, ("body/kernel",), "shortcut/kernel")
    assert jx.param_keys(spec) == ["body/kernel"]
    assert not jx.apply(spec, jx.init(spec, key), X).any()


def test_in_an_adopted_model(key):
    spec = Normed(jx.adopt(lambda p, x: x @ p[0], (normals(4, 3),), X), "0")
    (kernel,) = jx.merge(spec, params := jx.init(spec, key))
    np.testing.assert_allclose(np.linalg.norm(kernel, axis=0), 1, 1e-5)
    assert_close(jx.apply(spec, params, X), X @ kernel)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (Changed(DENSE, jnp.sum), r"gave float32\[\]; make it give shape \(4, 4\)"),
        (Changed(DENSE, jnp.abs, ("kernal",)), "'kernal', which is no parameter; did you mean"),
        (
            Changed(Changed(jx.Dense(4, 4), jnp.diag, ("bias",)), jnp.diag, path="bias"),
            "are derived from each other",
        ),
    ],
)
def test_bad_derivations(key, spec, message):
    with pytest.raises(ValueError, match=message):
        jx.apply(spec, jx.init(spec, key), X)


def test_a_users_stack_is_like_repeat(key):
    class Stack(jx.Wrapper):
        is_container = True

        def edit(self, table):
            return {
                at: p.replace(shape=(3, *p.shape), stacked=p.stacked + 1) for at, p in table.items()
            }

        def wire(self, x, through):
            return x.repeated(3, through)

        def forward(self, params, x, ctx):
            def step(x, params):
                inner = ctx.apart()
                return inner.call_wrapped(params, x), inner.effects.statistics

            y, statistics = jax.lax.scan(step, x, params)
            ctx.effects.statistics.update(statistics)
            return y

    def facts(stack):
        spec = jx.WithInit(stack, jx.presets.gpt2(1.0))
        params, state = jx.init(spec, key), jx.init_state(spec)
        stats = jx.layer_stats(spec, params, X, state=state, train=True)
        return jx.apply_with_state(spec, params, state, X, train=True), stats.layers

    block = jx.Residual(jx.Sequential(DENSE, jx.BatchNorm(4)))
    assert_close(facts(Stack(block)), facts(jx.Repeat(block, 3)), 1e-4)
    assert isinstance(jx.unwrap(Stack(block)), Stack)


def test_a_users_wrapper_chooses_initializers(key):
    class Ones(jx.Wrapper):
        def choose_inits(self, inner, *, load):
            chosen = (site for site in inner.sites() if isinstance(site.layer, jx.Dense))
            return {site.path: jx.initializers.ones for site in chosen}

    assert (jx.init(Ones(DENSE), key)["kernel"] == 1).all()


def test_where_is_the_same_as_wrapping_that_part(key):
    stem = jx.Sequential(DENSE, jx.BatchNorm(4), jx.Dropout(0.5), name="stem")
    head = jx.Sequential(jx.Dropout(0.5), jx.BatchNorm(4), DENSE, name="head")

    def facts(spec):
        def loss(params):
            y, state = jx.apply_with_state(
                spec, params, jx.init_state(spec), X, key=key, train=True
            )
            return jnp.sin(y).sum(), state

        return by_path(jax.grad(loss, has_aux=True)(jx.init(spec, key)))

    for wrap in (
        jx.Frozen,
        lambda s, **o: jx.Scaled(s, lr=0.1, **o),
        lambda s, **o: jx.Constrained(s, jnp.abs, **o),
    ):
        whole, part = (
            wrap(jx.Sequential(stem, head), where="stem/*"),
            jx.Sequential(wrap(stem), head),
        )
        assert jx.describe(whole) == jx.describe(part)
        assert_close(facts(whole), facts(part))
    frozen = jx.Frozen(
        jx.Repeat(jx.Sequential(stem, head), 2), where=("stem/*", jx.select(role="bias"))
    )
    assert jx.from_config(jx.to_config(frozen)) == frozen
    moved = facts(frozen)
    assert (moved["1/stem/batch_norm_0/mean"].any(), moved["1/head/batch_norm_0/mean"].any()) == (
        False,
        True,
    )
