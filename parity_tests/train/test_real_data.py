"""A model trained on real data, each side taking its own gradients."""

import jax
import numpy as np
import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("sklearn")

from sklearn.datasets import load_digits

from functrain import make_trainer, optim, schedules
from functrain._core import elementary
from parity_tests.helpers.harness import random_weights
from parity_tests.helpers.scanning import scanned, series
from parity_tests.reference import schedulers

pytestmark = [pytest.mark.slow, pytest.mark.optimized]

STEPS, BATCH = 100, 128
SHAPES = {"0.weight": (32, 64), "0.bias": (32,), "2.weight": (10, 32), "2.bias": (10,)}
OPTIMIZERS = {
    "AdamW": (3e-3, {"weight_decay": 0.1}),
    "SGD": (0.05, {"momentum": 0.9, "nesterov": True, "weight_decay": 1e-3}),
}


def loss_fn(params, batch):
    """GELU and cross entropy by hand, since a TPU's default `erfc` and `log` are too coarse."""
    images, labels = batch
    x = images @ params["0.weight"].T + params["0.bias"]
    hidden = x * (1 + jax.lax.erf(x * 0.5**0.5)) / 2
    logits = hidden @ params["2.weight"].T + params["2.bias"]
    shifted = logits - jax.lax.stop_gradient(logits.max(1, keepdims=True))
    log_totals = elementary.log(elementary.exp(shifted).sum(1))
    return (log_totals - shifted[np.arange(BATCH), labels]).mean()


def torch_losses(device, weights, batches, name):
    nn, (lr, options) = torch.nn, OPTIMIZERS[name]
    model = nn.Sequential(nn.Linear(64, 32), nn.GELU(), nn.Linear(32, 10)).to(device.torch)
    model.load_state_dict({name: device.tensor(value) for name, value in weights.items()})
    optimizer = getattr(torch.optim, name)(model.parameters(), lr=lr, **options)
    scheduler = schedulers.warmup_cosine(optimizer, 10, STEPS, 0.1)
    losses = []
    for images, labels in zip(*map(device.tensor, batches), strict=True):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        scheduler.step()
        losses.append(device.fetch_torch({"loss": loss}))
    return losses


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_losses_agree_on_digits(device, name):
    images, labels = load_digits(return_X_y=True)
    rows = np.random.default_rng(0).integers(len(labels), size=(STEPS, BATCH))
    batches = (images[rows] / 16).astype(np.float32), labels[rows]
    weights = random_weights(SHAPES, np.float32)
    theirs = torch_losses(device, weights, batches, name)

    lr, options = OPTIMIZERS[name]
    rate = schedules.warmup_cosine(lr, 10, STEPS, 0.1)
    trainer = make_trainer(
        loss_fn, getattr(optim, name.lower())(rate, **options), max_grad_norm=0.5
    )
    ours = scanned(device, trainer.step, trainer.init(device.put(weights)), batches)

    device.assert_within(ours["loss"], theirs, "loss", lambda step, leaf: theirs[step][leaf])
    assert series(theirs)[-1] < series(theirs)[0] / 2, "the model learns"
    assert 0 < (series(ours["grad_norm"]) > 0.5).mean() < 1, "some steps are clipped"
