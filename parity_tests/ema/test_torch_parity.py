"""Decays that depend on the step, and BatchNorm statistics, against their PyTorch originals."""

from copy import deepcopy

import jax
import jax.numpy as jnp
import numpy as np
import pytest

torch = pytest.importorskip("torch")

from torch.optim import swa_utils

from functrain import ema, interop, make_trainer, optim

STEPS = 200


def walk(dtype):
    steps = np.random.default_rng(0).normal(0.01, 0.02, (STEPS + 1, 1, 4))
    return [{"weight": weight} for weight in np.cumsum(steps, axis=0).astype(dtype)]


def compare(device, dtype, decay, build, bound=None):
    """`build(model)` returns the averaged module, and `update(step)`."""
    start, *weights = walk(dtype)
    model = torch.nn.Linear(4, 1, bias=False)
    model.weight.data = device.tensor(start["weight"])
    (averaged, update), average = build(model), ema.init(device.put(start))
    blend, ours, theirs = jax.jit(lambda a, t, step: ema.update(a, t, decay, step=step)), [], []
    for step, current in enumerate(weights):
        model.weight.data.copy_(device.tensor(current["weight"]))
        update(step)
        average = blend(average, device.put(current), step)
        ours.append(device.fetch(average))
        theirs.append(device.fetch_torch(averaged.state_dict()))
    device.assert_same_path(ours, theirs, start, bound or dtype.name)


@pytest.mark.parametrize(("start", "every"), [(0, 1), (7, 5)])
def test_equal_weights(device, dtype, start, every):
    def build(model):
        # On CUDA, torch's default rounds the weight 1 / n to float32. On a CPU it is this function.
        avg_fn = swa_utils.get_swa_avg_fn() if dtype == np.float64 else None
        averaged = swa_utils.AveragedModel(model, avg_fn=avg_fn)

        def update(step):
            if step < start:
                averaged.module.load_state_dict(model.state_dict())
            elif (step - start) % every == 0:
                averaged.update_parameters(model)

        return averaged.module, update

    compare(device, dtype, ema.equal_weights(start=start, every=every), build)


def test_torch_s_ema_keeps_its_digits_at_a_slow_decay(device, dtype):
    def build(model):
        averaged = swa_utils.AveragedModel(
            model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.9999)
        )
        return averaged.module, lambda step: averaged.update_parameters(model)

    compare(device, dtype, ema.decay_schedule(0.9999), build)


@pytest.mark.parametrize(("start", "every", "power"), [(100, 10, 2 / 3), (3, 1, 0.75), (7, 4, 1.0)])
def test_ema_pytorch(device, start, every, power):
    library = pytest.importorskip("ema_pytorch")

    def build(model):
        options = {"inv_gamma": 2.0, "power": power, "min_value": 0.3}
        averaged = library.EMA(
            model, beta=0.95, update_after_step=start, update_every=every, **options
        )
        return averaged.ema_model, lambda step: averaged.update()

    decay = ema.decay_schedule(
        0.95, warmup="power", start=start, every=every, inv_gamma=2.0, power=power, min_decay=0.3
    )
    compare(device, np.dtype("float32"), decay, build)


WARMUP = {"inv_gamma": 2.0, "power": 0.75, "min_decay": 0.5}


@pytest.mark.parametrize(("use_warmup", "start"), [(False, 0), (True, 3)])
def test_timm_s_average(device, use_warmup, start):
    library = pytest.importorskip("timm.utils")

    def build(model):
        options = {"warmup_gamma": 2.0, "warmup_power": 0.75, "min_decay": 0.5}
        averaged = library.ModelEmaV3(
            model, 0.95, update_after_step=start, use_warmup=use_warmup, **options
        )
        # timm's train.py counts its updates from 1.
        return averaged.module, lambda step: averaged.update(model, step=step + 1)

    warmup = "power" if use_warmup else None
    decay = ema.decay_schedule(0.95, warmup=warmup, start=start, **WARMUP)
    compare(device, np.dtype("float32"), decay, build)


@pytest.mark.parametrize(("warmup", "start"), [("ratio", 2), ("power", 0)])
def test_diffusers_average(device, warmup, start):
    library = pytest.importorskip("diffusers.training_utils")

    def build(model):
        options = {"update_after_step": start, "use_ema_warmup": warmup == "power", **WARMUP}
        averaged, copy = library.EMAModel(model.parameters(), 0.95, **options), deepcopy(model)

        def update(step):
            averaged.step(model.parameters())
            averaged.copy_to(copy.parameters())

        return copy, update

    decay = ema.decay_schedule(0.95, warmup=warmup, start=start, **WARMUP)
    compare(device, np.dtype("float32"), decay, build)


def test_the_trainer_counts_the_steps():
    trainer = make_trainer(lambda w, _: -w, optim.sgd(1.0), ema_decay=ema.equal_weights(start=1))
    state, _ = jax.lax.scan(trainer.step, trainer.init(jnp.zeros(())), length=4)
    assert state.ema == pytest.approx(3)  # the mean of 2, 3 and 4
    with pytest.raises(ValueError, match="update needs step"):
        ema.update(state.ema, state.params, ema.equal_weights())


@pytest.mark.parametrize("momentum", [0.0, 0.9, 0.999])
def test_update_bn(device, momentum):
    nnx = pytest.importorskip("flax.nnx")
    rng = np.random.default_rng(0)
    batches = [rng.normal(index, 1 + index, (16, 3)).astype(np.float32) for index in range(5)]
    theirs = torch.nn.BatchNorm1d(3).to(device.torch)
    swa_utils.update_bn(map(device.tensor, batches), theirs)
    graph, params, stats = nnx.split(
        nnx.BatchNorm(3, momentum=momentum, rngs=nnx.Rngs(0)), nnx.Param, ...
    )

    @jax.jit
    def forward(buffers, batch):
        model = nnx.merge(graph, params, buffers["stats"], copy=True)
        model(batch + buffers["offset"])
        return {**buffers, "stats": nnx.state(model, nnx.BatchStat)}

    buffers = ema.update_bn(
        forward, {"stats": stats, "offset": jnp.ones(3)}, (x - 1 for x in batches)
    )
    device.fetch(buffers)
    ours = interop.export_weights(buffers["stats"])
    np.testing.assert_allclose(ours["running_mean"], theirs.running_mean.cpu(), rtol=2e-6)
    # flax keeps the biased variance, and torch the unbiased one.
    np.testing.assert_allclose(ours["running_var"] * 16 / 15, theirs.running_var.cpu(), rtol=2e-6)
    assert buffers["offset"].tolist() == [1, 1, 1]
    with pytest.raises(ValueError, match="batches is empty"):
        ema.update_bn(forward, buffers, [])
