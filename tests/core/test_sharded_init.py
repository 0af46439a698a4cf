import contextlib
import math
import socket
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import NamedSharding, P
from jax.extend.random import threefry_2x32
from jax.sharding import AxisType

import jaxnet_init as jx
from examples.gpt import gpt
from jaxnet_init import initializers
from tests.support import by_path, cpu_mesh, normals, run_python

either_axes = pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
SOURCE = {f"{index}.weight": normals(8, 8, seed=index) for index in range(4)}
SPEC = {
    "dense": jx.Dense(8, 200, bias_init=initializers.uniform()),
    "lstm": jx.LSTM(8, 4),
    "plain": jx.Dense(8, 8, kernel_init=jax.nn.initializers.normal()),
    "given": jx.Dense(8, 8, kernel_init=initializers.supplied(normals(8, 8))),
    "loaded": jx.Pretrained(jx.Repeat(jx.Dense(8, 8, use_bias=False), 4), SOURCE, layout="torch"),
    "slope": jx.PReLU(),
}
SPLITS = {"*kernel": P("a", "b"), "dense/*": P(("b", "a")), "lstm/bias": P("b")}
EXPECTED = {
    "dense/bias": P(("b", "a")),
    "dense/kernel": P(("b", "a")),
    "lstm/bias": P("b"),
    **dict.fromkeys(["given/bias", "plain/bias", "slope/negative_slope"], P()),
}


@either_axes
@pytest.mark.parametrize("is_set", [False, True], ids=["no mesh set", "mesh set"])
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_the_values_are_the_unsharded_ones(key, axis_type, is_set, transform):
    mesh, expected = cpu_mesh(axis_type, 4), by_path(jax.device_get(jx.init(SPEC, key)))
    sharding = SPLITS if is_set else {k: NamedSharding(mesh, p) for k, p in SPLITS.items()}
    with jax.set_mesh(mesh) if is_set else contextlib.nullcontext():
        params = transform(lambda spec, key: jx.init(spec, key, sharding=sharding))(SPEC, key)
    for path, array in by_path(params).items():
        wanted = NamedSharding(mesh, EXPECTED.get(path, P("a", "b")))
        assert array.sharding.is_equivalent_to(wanted, array.ndim), path
        np.testing.assert_allclose(array, expected[path], atol=1e-6, err_msg=path, strict=True)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float64])
@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_one_sharding_for_any_dtype_and_a_committed_key(x64, dtype, impl):
    spec, key = jx.Dense(8, 8), jax.device_put(jax.random.key(1, impl=impl), jax.devices()[-1])
    one_device = jax.sharding.make_single_device_sharding(jax.devices("cpu")[1])
    for sharding in (NamedSharding(cpu_mesh(AxisType.Auto), P("a")), one_device):
        kernel = jx.init(spec, key, dtype=dtype, sharding=sharding)["kernel"]
        assert kernel.sharding.is_equivalent_to(sharding, 2)
        expected = jx.init(spec, key, dtype=dtype)["kernel"]
        np.testing.assert_allclose(np.float64(kernel), np.float64(expected), atol=1e-12)


def test_statistics_and_keys_under_vmap(key):
    sharding = NamedSharding(cpu_mesh(AxisType.Auto), P("a"))
    assert jx.init_state(jx.BatchNorm(4), sharding=sharding)["var"].sharding == sharding
    assert jx.init_state(jx.BatchNorm(4), sharding={"scale": sharding})["var"].sharding.spec == P()
    keys, spec = jax.random.split(key, 3), jx.Param((4, 4))
    mapped = jax.vmap(lambda key: jx.init(spec, key, sharding=sharding))(keys)
    np.testing.assert_allclose(mapped, [jx.init(spec, key) for key in keys], atol=1e-6)


def test_a_supplied_array_is_never_whole_on_a_device(key, monkeypatch):
    moved, device_put = [], jax.device_put

    def record(values, *args, **kwargs):
        moved.extend(np.size(array) for array in jax.tree.leaves(values))
        return device_put(values, *args, **kwargs)

    monkeypatch.setattr(jax, "device_put", record)
    jx.init(SPEC["loaded"], key, sharding=NamedSharding(cpu_mesh(AxisType.Auto, 4), P("a", "b")))
    assert max(moved) == 4 * 8 * 8 // 8


@either_axes
def test_70_billion_parameters_need_no_more_than_their_shards(key, axis_type):
    spec, mesh = gpt(128256, 8192, 8192, 64, 86, 0.0), cpu_mesh(axis_type, 4)
    assert jx.num_params(spec) > 70e9
    splits = {"*/embedding": P(("a", "b")), "*/kernel": P(None, "a", "b")}
    sharding = {selector: NamedSharding(mesh, split) for selector, split in splits.items()}
    init = jax.jit(lambda key: jx.init(spec, key, dtype=jnp.bfloat16, sharding=sharding))
    compiled = init.lower(key).compile()
    memory = compiled.memory_analysis()
    assert memory.output_size_in_bytes == pytest.approx(2 * jx.num_params(spec) / 8, rel=0.01)
    assert memory.temp_size_in_bytes < 2**20  # one shard of the largest array takes 5.8 GB
    assert "all-gather" not in compiled.as_text()


@either_axes
@pytest.mark.parametrize(
    ("shape", "split"), [((8, 3001, 700_002), P("a", None, "b")), ((2**33 + 64,), P(("a", "b")))]
)
def test_counters_past_32_bits(key, axis_type, shape, split):
    mesh, spec = cpu_mesh(axis_type, 4), jx.Param(shape, initializers.uniform(1.0))
    sharding = NamedSharding(mesh, split)
    corner = (slice(-1, None),) * (len(shape) - 1) + (slice(-4, None),)

    @jax.jit
    def last_of_each_share(key):  # the compiler computes only what is read
        take = jax.shard_map(
            lambda share: share[corner], mesh=mesh, in_specs=split, out_specs=split
        )
        return take(jx.init(spec, key, sharding=sharding))

    drawn, regions = last_of_each_share(key), sharding.devices_indices_map(shape)
    words = jax.random.key_data(jx.key_for(key, ""))
    for share in drawn.addressable_shards:
        ends = [range(n)[cut][-1] for n, cut in zip(shape, regions[share.device], strict=True)]
        counters = np.ravel_multi_index(ends, shape) + np.arange(-3, 1)
        a, b = np.asarray(threefry_2x32(words, np.uint32(np.divmod(counters, 2**32))))
        np.testing.assert_array_equal(share.data.ravel(), np.float32(((a ^ b) >> 9) / 2**23))
    assert math.prod(shape) > 2**33


PROCESS = """
import sys
import jax, numpy as np
jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(sys.argv[1], 2, int(sys.argv[2]), coordinator_bind_address=sys.argv[1])
import jaxnet_init as jx

given = jx.initializers.supplied(np.arange(64.0).reshape(8, 8))
spec, key = [jx.LSTM(8, 4), jx.Dense(8, 8, kernel_init=given)], jax.random.key(0)
whole = jax.tree.leaves(jx.init(spec, key))
for kind in (jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit):
    sharding = jax.NamedSharding(jax.make_mesh((4,), ("a",), (kind,)), jax.P("a"))
    for array, expected in zip(jax.tree.leaves(jx.init(spec, key, sharding=sharding)), whole):
        for share in array.addressable_shards:
            np.testing.assert_allclose(share.data, np.asarray(expected)[share.index], atol=1e-6)

net = jx.Repeat(jx.Sequential(jx.Dense(8, 8), jx.Activation("tanh")), 4)
x = np.random.default_rng(0).standard_normal((8, 3, 8), np.float32)
mask = (x[..., 0] > -1).astype(np.int32)
alone = jx.apply(net, jx.init(net, key), x, mask=mask), jx.diagnose(net, jx.init(net, key), x)
mesh = jax.make_mesh((4,), ("a",), (jax.sharding.AxisType.Auto,))
split = jax.NamedSharding(mesh, jax.P("a"))
params, (xs, masks) = jx.init(net, key, sharding=split), jax.device_put((x, mask), split)
jax.block_until_ready((params, xs, masks))  # programs that communicate run one at a time
for each in jax.jit(jx.apply)(net, params, xs, mask=masks).addressable_shards:
    np.testing.assert_allclose(each.data, np.asarray(alone[0])[each.index], atol=1e-5)
assert jax.block_until_ready(jx.apply(jx.Sequential(), {}, xs, mask=masks)).shape == x.shape
for report in (
    jx.diagnose(net, params, xs),
    jax.jit(jx.layer_stats)(net, params, xs).report(),
    jx.diagnose(lambda params, x: jx.apply(net, params, x), params, xs),
):
    for table, name in (("layers", "std"), ("params", "grad_mean_abs")):
        ours, expected = ([row[name] for row in r.to_dict()[table]] for r in (report, alone[1]))
        np.testing.assert_allclose(ours, expected, rtol=1e-3)
rescaled = jax.block_until_ready(jx.lsuv(net, params, xs))
calibrated = jax.block_until_ready(jax.jit(jx.apply)(net, rescaled, xs))
expected = jx.apply(net, jx.lsuv(net, jx.init(net, key), x), x)
np.testing.assert_allclose(calibrated.std(), expected.std(), 1e-3)
print([share.index[0].start for share in array.addressable_shards])
"""


@pytest.mark.slow
def test_two_processes():
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    with ThreadPoolExecutor() as pool:
        runs = pool.map(lambda i: run_python("-c", PROCESS, address, i, JAX_PLATFORMS="cpu"), "01")
    assert [printed.splitlines()[-1] for printed in runs] == ["[0, 2]", "[4, 6]"]


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda on: on(P("a", "b")), ValueError, r"^0/bias: .*cannot split shape \(6,\)"),
        (lambda on: on(P(("a", "b"))), ValueError, r"^0/bias: .*'a': 2.*a sharding of its own"),
        (lambda on: {"*/kernal": on(P())}, ValueError, "in sharding matches no .*'0/kernel'"),
        (lambda on: P("a"), ValueError, "no mesh is set"),
        (lambda on: {"*": "a"}, TypeError, r"sharding\['\*'\] is 'a'; pass jax\.NamedSharding"),
    ],
)
def test_bad_shardings(key, make, error, message):
    sharding = make(lambda split: NamedSharding(cpu_mesh(AxisType.Auto), split))
    with pytest.raises(error, match=message):
        jx.init([jx.Dense(4, 6)], key, sharding=sharding)
