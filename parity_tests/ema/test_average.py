"""Averages: against live torch where it is installed, then known cases and purity."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from functrain import ema, make_trainer, optim, tree
from parity_tests.helpers.harness import random_weights
from parity_tests.helpers.scanning import scanned, stacked


@pytest.fixture
def torch_average(device):
    pytest.importorskip("torch")
    from parity_tests.reference.average import Average

    def run(start, path, *options):
        average, steps = Average(jax.tree.map(device.tensor, start), *options), []
        for values in path:
            average.update(jax.tree.map(device.tensor, values))
            steps.append(device.fetch_torch(average.tensors))
        return steps

    return run


def our_average(device, start, path, decay):
    def step(average, values):
        average = ema.update(average, values, decay)
        return average, {"average": average}

    return scanned(device, step, ema.init(device.put(start)), stacked(path))["average"]


def walk(dtype, steps=200):
    rng, path = np.random.default_rng(0), [random_weights({"w": (4, 3), "gain": ()}, dtype)]
    for _ in range(steps):
        path.append(
            {n: (w + rng.normal(1e-3, 1e-3, w.shape)).astype(dtype) for n, w in path[-1].items()}
        )
    path = [values | {"count": np.int32(step)} for step, values in enumerate(path)]
    return path[0], path[1:]


@pytest.mark.parametrize(
    ("decay", "two_products"), [(0.9998, False), (0.9998, True), (0.9, True), (0.3, False)]
)
def test_matches_torch(torch_average, device, dtype, decay, two_products):
    start, path = walk(dtype)
    theirs = torch_average(start, path, decay, two_products)
    device.assert_same_path(
        our_average(device, start, path, decay), theirs, start, dtype.name, path
    )


@pytest.mark.parametrize("decay", [0.0, 1.0])
def test_the_ends_are_exact(torch_average, device, decay):
    start, path = walk(np.float32, steps=3)
    ours = our_average(device, start, path, decay)
    device.assert_same_bits(ours, torch_average(start, path, decay))


@pytest.mark.parametrize("decay", [0.75, 0.25])
def test_an_infinite_buffer_stays_infinite_as_in_the_detector(torch_average, device, decay):
    start = {"mask": np.float32([0, -np.inf]), "minimum": np.float32(np.inf)}
    path = [start | {"minimum": np.float32(2)}] * 2
    ours = our_average(device, start, path, decay)
    device.assert_same_bits(ours, torch_average(start, path, decay, True))


def test_moves_in_bf16():
    def update(_, average):
        return ema.update(average, jnp.bfloat16(2), 0.999)

    average = jax.lax.fori_loop(0, 1000, update, ema.init(jnp.bfloat16(1)))
    assert average.dtype == np.float32
    assert float(average) == pytest.approx(1.632305, abs=2e-6)


def test_other_leaves_are_copied():
    def values(n):
        return {"count": jnp.int32(n), "flag": jnp.bool(n), "key": jax.random.key(n), "none": None}

    assert ema.update(ema.init(values(0)), values(5)) == values(5)


def test_a_tied_weight_is_blended_once():
    def loss_fn(params, batch):
        params = tree.tie(params, {"head": "embed"})
        return params["embed"] + 2 * params["head"]

    trainer = make_trainer(loss_fn, optim.sgd(0.1), ema_decay=0.5)
    state, _ = jax.jit(trainer.step)(trainer.init({"embed": 1.0}), None)
    assert jax.tree.map(float, state.ema) == pytest.approx({"embed": 0.85})


def test_moves_once_a_step_whatever_the_microbatches():
    trainer = make_trainer(lambda p, x: p * x.mean(), optim.sgd(0.1), microbatches=4, ema_decay=0.5)
    state, _ = jax.lax.scan(trainer.step, trainer.init(1.0), np.ones((2, 4), np.float32))
    assert float(state.ema) == pytest.approx(0.875)  # 1, towards 0.9, towards 0.8


def test_an_average_can_be_donated_beside_its_source():
    params, traces = {"w": jnp.ones(2), "count": jnp.int32(1), "gain": 1.0}, []

    def update(average, params):
        traces.append(params)
        return ema.update(average, params)

    jitted = jax.jit(update, donate_argnums=0)
    average = jitted(ema.update(jitted(ema.init(params), params), params), params)
    assert len(traces) == 1
    np.testing.assert_equal(jax.device_get(average), jax.device_get(params))


def test_the_decay_may_be_traced_and_mapped():
    update = jax.vmap(ema.update, (None, None, 0))
    assert update(ema.init(1.0), 3.0, jnp.array([0, 0.25, 0.75, 1])).tolist() == [3, 2.5, 1.5, 1]


def test_a_float64_decay_does_not_widen_the_average():
    with jax.enable_x64(True):
        average = ema.update(ema.init(jnp.float32(1)), jnp.float64(3), jnp.float64(0.75))
        assert (average.dtype, float(average)) == (np.float32, 1.5)


def test_flax_boxes_keep_their_place():
    nnx = pytest.importorskip("flax.nnx")
    one, three = (nnx.State({"mean": nnx.BatchStat(jnp.bfloat16(value))}) for value in (1, 3))
    average = ema.update(ema.init(one), three, 0.75)
    assert jax.tree.structure(average) == jax.tree.structure(one)
    assert tree.named_leaves(average) == {"mean": 1.5}


W = {"w": np.ones(2, np.float32)}
BAD = {
    "decay-above-1": (W, W, 1.5, "decay .*1.5"),
    "decay-below-0": (W, W, -0.1, "decay .*-0.1"),
    "shape": (W, {"w": np.ones(3)}, 0.9, r"'w': expected shape \(2,\), found shape \(3,\)"),
    "extra-leaf": (W, W | {"v": 1.0}, 0.9, "'v': expected no such leaf"),
    "none": (W, {"w": None}, 0.9, "'w': .* found None"),
    "complex": (W, {"w": np.ones(2, np.complex64)}, 0.9, "'w' is complex"),
    "half-average": ({"w": np.ones(2, np.float16)}, W, 0.9, "'w': expected float32, found float16"),
}


@pytest.mark.parametrize(("average", "values", "decay", "message"), BAD.values(), ids=BAD)
def test_bad_input_is_named(average, values, decay, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ema.update(average, values, decay)


def test_update_bn_refuses_equinox_s_bias_correction():
    eqx = pytest.importorskip("equinox")

    def updated(mode):
        norm, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(2, "batch", mode=mode)
        apply = jax.vmap(norm, (0, None), (0, None), axis_name="batch")
        return ema.update_bn(lambda state, x: apply(x, state)[1], state, [jnp.eye(2)])

    with pytest.raises(ValueError, match='mode="batch"'):
        updated("batch")
    assert jax.tree.leaves(updated("ema"))[1].tolist() == [0.5, 0.5]
