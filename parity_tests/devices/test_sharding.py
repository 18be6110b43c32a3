"""Eight CPU devices give one device's results, and every array keeps its sharding."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

from functrain import devices, gradients, make_trainer, optim, precision, tree
from functrain._core.sharding import shard_alike
from parity_tests.helpers.harness import random_weights

START = random_weights({"w": (16, 8), "b": (8,), "odd": (3,)}, np.float32)
BATCHES = [np.random.default_rng(i).normal(size=(32, 16)).astype(np.float32) for i in range(6)]
BATCHES[2][31, 0] = np.inf  # on the last device only


def mesh_of(explicit=False, **axes):
    return devices.make_mesh(axes or None, devices=jax.devices("cpu"), explicit=explicit)


def loss_fn(params, batch):
    if jax.typeof(batch).sharding.mesh.explicit_axes:
        params = jax.sharding.reshard(params, P())
    return jnp.mean(jnp.square(batch @ params["w"] + params["b"] - 1)) * jnp.exp(
        params["odd"].sum()
    )


def trainer_of(loss=loss_fn):
    return make_trainer(
        loss,
        optim.accumulate(optim.adamw(0.01), 2, first=1),
        loss_scale=precision.DynamicScale(),
        max_grad_norm=gradients.PercentileClip(window=8),
        microbatches=2,
        ema_decay=0.9,
    )


def train(step, state, place):
    history = []
    for batch in BATCHES:
        state, metrics = step(state, place(batch))
        history.append((metrics["grad_norm"], metrics["skipped"]))
    return state, history


@functools.cache
def on_one_device():
    trainer = trainer_of()
    state, history = train(jax.jit(trainer.step), trainer.init(START), devices.put)
    assert [bool(skipped) for _, skipped in history] == [False, False, True, False, False, False]
    return state, history


def assert_close(a, b):
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, rtol=2e-5, atol=2e-6), a, b)


def shardings(t):
    return {name: (leaf.sharding, leaf.ndim) for name, leaf in tree.named_leaves(t).items()}


def assert_lies_as_before(t, before):
    for name, (sharding, ndim) in shardings(t).items():
        assert sharding.is_equivalent_to(before[name][0], ndim), name


def told_where(t, explicit):
    """Later versions of JAX must be told to keep mixed shardings along automatic axes."""
    if explicit or shard_alike is not None:
        return None
    return jax.tree.map(lambda leaf: leaf.sharding, t)


LAYOUTS = {
    "data parallel": lambda init, mesh: init(devices.replicate(START, mesh)),
    "fully sharded": lambda init, mesh: init(devices.shard(START, mesh)),
    "weights replicated, the rest split": lambda init, mesh: devices.shard(
        init(START), mesh
    )._replace(params=devices.replicate(START, mesh)),
}


@pytest.mark.parametrize("explicit", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_eight_devices_match_one(layout, explicit):
    mesh, trainer, expected = mesh_of(explicit), trainer_of(), on_one_device()
    state = LAYOUTS[layout](trainer.init, mesh)
    before, where = shardings(state), told_where(state, explicit or "rest" not in layout)
    step = jax.jit(trainer.step, donate_argnums=0, out_shardings=(where, None))
    with jax.set_mesh(mesh if explicit else None):
        result = train(step, state, lambda batch: devices.split_batch(batch, mesh))
    assert_close(result, expected)
    assert_lies_as_before(result[0], before)
    for name, leaf in tree.named_leaves(result[0]._replace(params=None)).items():
        if name.endswith(".w"):
            assert leaf.is_fully_replicated == (layout == "data parallel"), name


@pytest.mark.parametrize("explicit", [False, True])
@pytest.mark.parametrize(
    "opt", [optim.master_weights(optim.adamw()), optim.clipped(optax.adam(0.1), 1.0)]
)
def test_split_moments_beside_replicated_weights(opt, explicit):
    mesh = mesh_of(explicit)
    params, state = devices.replicate(START, mesh), devices.shard(opt.init(START), mesh)
    result = jax.jit(opt.step, out_shardings=told_where((params, state), explicit))(
        params, state, params
    )
    assert_lies_as_before(result, shardings((params, state)))
    assert_close(result, jax.jit(opt.step)(START, opt.init(START), START))


def test_the_trainer_under_shard_map():
    def own_loss(params, batch):
        whole = {
            name: leaf if name == "odd" else jax.lax.all_gather(leaf, "data", tiled=True)
            for name, leaf in params.items()
        }
        return jax.lax.pmean(loss_fn(whole, batch), "data")

    mesh, trainer = mesh_of(), trainer_of(own_loss)
    state = trainer.init(devices.shard(START, mesh))
    specs = jax.tree.map(lambda leaf: leaf.sharding.spec, state)
    step = jax.shard_map(
        trainer.step, mesh=mesh, in_specs=(specs, P("data")), out_specs=(specs, P())
    )
    assert_close(
        train(jax.jit(step), state, lambda x: devices.split_batch(x, mesh)), on_one_device()
    )


@pytest.mark.parametrize("norm_type", [2, 1, np.inf])
@pytest.mark.parametrize("last", [7.0, np.nan])
def test_norms_count_each_element_once_under_shard_map(norm_type, last):
    def measure(grads):
        return *gradients.clip_grad_norm(grads, 1.0, norm_type), gradients.all_finite(grads)

    grads = {**START, "w": START["w"].copy()}
    grads["w"][-1, -1] = last
    specs = {"w": P("a", "b"), "b": P("b"), "odd": P()}
    split = jax.shard_map(
        measure, mesh=mesh_of(a=4, b=2), in_specs=(specs,), out_specs=(specs, P(), P())
    )
    assert_close(jax.jit(split)(grads), jax.jit(measure)(grads))


def test_a_rule_that_needs_a_whole_matrix_refuses_a_piece():
    def step(w):
        return optim.muon().step(w, optim.muon().init(w), w)[0]

    with pytest.raises(ValueError, match="muon needs all of the root leaf"):
        jax.jit(jax.shard_map(step, mesh=mesh_of(), in_specs=P("data"), out_specs=P("data")))(
            START["w"]
        )


def test_shard_takes_the_longest_even_axis_and_leaves_its_source_alone():
    source = {"w": jnp.ones((8, 17, 16)), "ids": jnp.arange(8), "odd": jnp.ones(3), "name": "x"}
    split = devices.shard(source, mesh_of())
    assert [split[key].sharding.spec for key in ("w", "ids", "odd")] == [
        P(None, None, "data"),
        P(),
        P(),
    ]
    split["odd"].delete()
    assert source["odd"].sum() == 3


def test_prefetch_runs_ahead_and_gives_the_good_batches_before_an_error():
    made, seen = [], []

    def batches():
        for index in range(5):
            made.append(index)
            yield np.full(1, index)
        raise OSError("the disk is gone")

    def consume():
        for batch in devices.prefetch(batches()):
            seen.append((int(batch[0]), len(made)))

    with pytest.raises(OSError, match="the disk is gone"):
        consume()
    assert seen == [(0, 3), (1, 4), (2, 5), (3, 5), (4, 5)]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mesh_of(a=3, b=-1), "do not make up the 8 devices"),
        (lambda: devices.shard(START, mesh_of(a=8)), "axis must be one of 'a', got 'data'"),
        (lambda: devices.split_batch({"x": np.ones(12)}, mesh_of()), "'x' has 12 rows"),
        (lambda: devices.prefetch([], size=-1), "size must be at least 0"),
        (lambda: devices.join_cluster("127.0.0.1:1", 2, 2), "process_id must be .* below 2"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
