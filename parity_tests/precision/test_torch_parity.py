"""Casts, the flat vector and loss scales against live torch: equal bits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

torch = pytest.importorskip("torch")

from functrain import precision
from parity_tests.helpers.scanning import scanned
from parity_tests.reference.loops import parameters
from parity_tests.reference.masters import FlatMaster, LogScaler

HALVES = ["float16", "bfloat16"]
SHAPES = {"weight": (2, 3), "bias": (3,), "gain": (), "empty": (0, 2)}  # not in sorted order
GRADS = np.random.default_rng(0).normal(size=8).astype(np.float32)


def every_value(name):
    """All values of a 16-bit type but NaNs, whose payload is free, and float32's subnormals."""
    values = np.arange(2**16, dtype=np.uint16).view(jnp.dtype(name))
    with np.errstate(invalid="ignore"):
        size = np.abs(values.astype(np.float32))
        return values[(size == 0) | (size >= np.finfo(np.float32).tiny)]


def model_of(name, seed=0):
    rng = np.random.default_rng(seed)
    return {n: np.asarray(rng.normal(size=s)).astype(jnp.dtype(name)) for n, s in SHAPES.items()}


def assert_same_bits(device, ours, theirs):
    device.assert_same_bits([device.fetch(ours)], [device.fetch_torch(theirs)])


@pytest.mark.parametrize("half", HALVES)
def test_to_master_widens_every_value(device, half):
    values = every_value(half)
    ours = precision.to_master(device.put({"w": values}))
    assert_same_bits(device, ours, {"w": device.tensor(values).float()})


@pytest.mark.parametrize("half", HALVES)
def test_to_model_rounds_at_and_around_every_tie(device, half):
    values = np.unique(every_value(half).astype(np.float64))
    ties = ((values[1:] + values[:-1]) / 2).astype(np.float32)
    edges = np.array([-0.0, 65519.99, 65520, 3.4e38], np.float32)
    master = np.concatenate([ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), edges])
    master = master[(master == 0) | (np.abs(master) >= np.finfo(np.float32).tiny)]
    like = {"w": np.zeros(master.shape, jnp.dtype(half))}
    ours = precision.to_model(device.put({"w": master}), device.put(like))
    assert_same_bits(device, ours, {"w": device.tensor(master).to(getattr(torch, half))})


@pytest.mark.parametrize("name", [*HALVES, "float32"])
def test_flat_master(device, name):
    model, order = model_of(name), list(SHAPES)
    grads = model_of(name, seed=1) | {"bias": None}
    vector = np.random.default_rng(2).normal(size=10).astype(np.float32)

    @jax.jit
    def ours(model, grads, vector):
        return (
            {
                "master": precision.flatten(model, order),
                "grad": precision.flatten(precision.master_grads(grads, model), order),
            },
            precision.unflatten(vector, model, order),
            precision.unflatten(vector, precision.to_master(model), order),
        )

    flat, written, views = ours(*device.put((model, grads, vector)))
    master = FlatMaster(parameters(device, model))
    for leaf, grad in grads.items():
        master.model[leaf].grad = None if grad is None else device.tensor(grad)
    master.take_grads()
    assert_same_bits(device, flat, {"master": master.vector, "grad": master.vector.grad})
    master.vector.data = device.tensor(vector)
    master.write_back()
    assert_same_bits(device, written, master.model)
    assert_same_bits(device, views, master.named(master.vector))


def run_scale(device, scale, finite):
    def step(scale, row):
        finite, grads = row
        seen = {"value": scale.value, "scaled": scale.scale(grads), "back": scale.unscale(grads)}
        return scale.update(finite), {"seen": seen}

    return scanned(device, step, scale, (finite, np.tile(GRADS, (len(finite), 1))))["seen"]


def run_grad_scaler(device, finite, **options):
    scaler, grads = torch.amp.GradScaler(device.torch, **options), device.tensor(GRADS)
    param, witness = torch.zeros_like(grads), torch.zeros_like(grads)
    optimizer = torch.optim.SGD([param, witness])
    found = {True: torch.zeros_like(grads), False: torch.full_like(grads, torch.inf)}
    run = []
    for flag in finite.tolist():
        param.grad, witness.grad, scaled = grads.clone(), found[flag], scaler.scale(grads)
        scaler.unscale_(optimizer)
        seen = device.fetch_torch({"scaled": scaled, "back": param.grad})
        run.append(seen | {"value": np.float32(scaler.get_scale())})
        scaler.update()
    return run


def overflows(steps, rate):
    finite = np.random.default_rng(3).random(steps) >= rate
    finite[:3] = False
    return finite


DYNAMIC = {
    "defaults": ({}, overflows(10_000, 3e-4)),
    "short-interval": ({"growth_interval": 3, "growth_factor": 4.0}, overflows(300, 0.3)),
    "factors-that-float32-lacks": (
        {"init_scale": 1000.0, "growth_factor": 1.1, "backoff_factor": 0.9, "growth_interval": 1},
        overflows(2000, 0.475),
    ),
    "below-one": ({"init_scale": 1.0, "growth_interval": 2}, overflows(30, 0.7)),
}


@pytest.mark.parametrize(("options", "finite"), DYNAMIC.values(), ids=DYNAMIC)
def test_dynamic_scale(device, options, finite):
    theirs = run_grad_scaler(device, finite, **options)
    assert set(np.sign(np.diff([step["value"] for step in theirs]))) >= {-1, 1}
    device.assert_same_bits(run_scale(device, precision.DynamicScale(**options), finite), theirs)


@pytest.mark.parametrize("factor", [2.0, 1.7])
def test_dynamic_scale_never_grows_to_infinity(device, factor):
    options = {"init_scale": 2.0**125, "growth_factor": factor, "growth_interval": 1}
    ours = run_scale(device, precision.DynamicScale(**options), np.ones(8, bool))
    theirs = run_grad_scaler(device, np.ones(8, bool), **options)
    device.assert_same_bits(*([{"value": s["value"]} for s in run] for run in (ours, theirs)))
    assert ours[-1]["value"] == ours[-2]["value"] < np.inf


@pytest.mark.parametrize("value", [128.0, 1000.0])
def test_static_scale_is_a_grad_scaler_that_never_changes(device, value):
    theirs = run_grad_scaler(device, np.ones(20, bool), init_scale=value)
    ours = run_scale(device, precision.StaticScale(value), overflows(20, 0.5))
    device.assert_same_bits(ours, theirs)


@pytest.mark.parametrize(("init", "growth"), [(20.0, 1e-3), (15.3, 0.003), (0.0, 1 / 700)])
def test_log_scale_over_10_000_steps(device, init, growth):
    finite, scaler, grads = overflows(10_000, growth), LogScaler(init, growth), device.tensor(GRADS)
    theirs = []
    for flag in finite:
        seen = device.fetch_torch({"scaled": scaler.scale(grads), "back": scaler.unscale(grads)})
        theirs.append(seen | {"value": np.float32(scaler.scale(1.0))})
        scaler.update(flag)
    device.assert_same_bits(run_scale(device, precision.LogScale(init, growth), finite), theirs)
