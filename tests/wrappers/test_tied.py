import jax
import numpy as np
import pytest

import jaxnet_init as jx
from tests.support import assert_close, by_path, normals, with_gradients

IDS = np.array([[1, 4, 4]])
TOKENS = jx.Embedding(5, 3, name="tokens")
HEAD = jx.Tied(jx.Dense(3, 5, use_bias=False), "kernel", to="tokens/embedding", transpose=True)
SQUARE = jx.Dense(4, 4, use_bias=False)


def test_one_leaf_with_the_gradients_summed(key):
    net = jx.Sequential(TOKENS, HEAD)
    params = jx.init(net, key)
    assert list(by_path(params)) == jx.param_keys(net) == ["tokens/embedding"]
    assert jx.num_params(net) == jx.flatten(net, params).size == 15

    def by_hand(params):
        table = params["tokens"]["embedding"]
        return table[IDS] @ table.T

    ours = with_gradients(lambda params: jx.apply(net, params, IDS), params)
    assert_close(ours, with_gradients(by_hand, params))


def test_freezing_the_source_stops_both_uses_and_freezing_a_use_stops_that_one(key):
    def gradient(*layers):
        net = jx.Sequential(*layers)
        grads = jax.grad(lambda params: jx.apply(net, params, IDS).sum())(jx.init(net, key))
        return grads["tokens"]["embedding"].any(axis=1).tolist()

    assert gradient(TOKENS, HEAD) == [True] * 5
    assert gradient(jx.Frozen(TOKENS), HEAD) == [False] * 5
    assert gradient(TOKENS, jx.Frozen(HEAD)) == [False, True, False, False, True]


def test_a_tied_network_works_inside_another(key):
    net = jx.Sequential(TOKENS, HEAD)
    params = jx.init({"models": [net, net]}, key)["models"]
    both = jx.Parallel(net.replace(name="a"), net.replace(name="b"), merge="add")
    expected = sum(jx.apply(net, own, IDS) for own in params)
    assert_close(jx.apply(both, dict(zip("ab", params, strict=True)), IDS), expected)


def test_ties_into_and_within_a_stack(key):
    x, tied = normals(2, 4), jx.Tied(SQUARE, "kernel", to="dense_0/kernel")
    shared = jx.Sequential(SQUARE, jx.Repeat(tied, 2))
    params = jx.init(shared, key)
    w = params["dense_0"]["kernel"]
    assert_close(jx.apply(shared, params, x), x @ w @ w @ w)
    pairs = jx.Sequential(jx.Repeat(jx.Sequential(SQUARE, tied.replace(transpose=True)), 2))
    params = jx.init(pairs, key)
    v, w = params["sequential_0"]["dense_0"]["kernel"]
    assert_close(jx.apply(pairs, params, x), x @ v @ v.T @ w @ w.T)


def test_wrappers_around_a_tie_see_the_parameter(key):
    net = jx.Sequential(TOKENS, jx.DropConnect(HEAD, 1.0))
    assert not jx.apply(net, jx.init(net, key), IDS, key=key, train=True).any()


@pytest.mark.parametrize(
    ("head", "message"),
    [
        (HEAD.replace(to="token/embedding"), "^dense_0/kernel: .*did you mean 'tokens/embedding'"),
        (HEAD.replace(to="dense_0/kernel"), "where no parameter is stored"),
        (HEAD.replace(transpose=False), r"\(3, 5\).* has \(5, 3\); pass transpose=True"),
        (HEAD.replace(layer=jx.Dense(3, 1)), r"needs shape \(3, 1\)"),
    ],
)
def test_a_tie_that_does_not_fit(head, message):
    with pytest.raises(ValueError, match=message):
        jx.describe(jx.Sequential(TOKENS, head))


def test_an_unknown_param_fails_at_construction():
    with pytest.raises(ValueError, match=r"^Tied: param is 'kernal'.*did you mean 'kernel'"):
        HEAD.replace(param="kernal")
