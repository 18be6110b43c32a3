"""The five training loops of the originals, end to end, at their usual rates."""

import jax
import numpy as np
import pytest

pytest.importorskip("torch")

from functrain import bundles, gradients, make_trainer, optim, precision, schedules, tree
from parity_tests.helpers.harness import gradient_stream, random_weights
from parity_tests.helpers.scanning import assert_same_rates, scanned, series, stacked
from parity_tests.reference import bundles as torch_bundles
from parity_tests.reference import loops

# torch warns when the scheduler follows a skipped first step, which is what these loops do.
pytestmark = pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")

# Not in sorted order, so that a match by position would fail.
MODEL = {"proj.weight": (4, 3), "proj.bias": (4,), "LayerNorm.weight": (3,)}


def small_weights(shapes, dtype):
    """BERT's size, 0.02: a float32 weight of 1 can hardly register a step of 2e-5."""
    return {n: (w / 5).astype(dtype) for n, w in random_weights(shapes, np.float64).items()}


def times(stream, sizes):
    return [
        {name: None if g is None else g * g.dtype.type(size) for name, g in grads.items()}
        for grads, size in zip(stream, sizes, strict=True)
    ]


def plant(stream, leaf, values):
    for step, value in values.items():
        stream[step][leaf].flat[-1] = value


def applying(trainer, outputs=lambda state: {}):
    def step(state, grads):
        state, metrics = trainer.apply_gradients(state, grads)
        return state, {"params": state.params, **metrics, **outputs(state)}

    return step


def assert_same_norms(device, ours, theirs, dtype):
    finite = np.isfinite(series(theirs))
    np.testing.assert_array_equal(np.isfinite(series(ours)), finite)
    ours, theirs = ([run[i] for i in np.flatnonzero(finite)] for run in (ours, theirs))
    device.assert_within(ours, theirs, dtype.name, lambda step, leaf: theirs[step][leaf])


def test_anigen(device, dtype):
    model_dtype = np.float16 if dtype == np.float32 else dtype
    steps, decays = 1150, (0.9999, 0.9)
    weights = small_weights(MODEL, model_dtype)
    # Large at first, to meet the fixed threshold and overflow fp16; then below it.
    sizes = np.where(np.arange(steps) < 30, 1.0, 0.04)
    stream = times(gradient_stream(MODEL, dtype, steps, sometimes=["proj.bias"]), sizes)
    planted = {0: np.inf, 40: np.nan, 41: -np.inf, 1100: np.inf}
    plant(stream, "proj.weight", planted)
    theirs = loops.anigen(
        device, weights, stream, lr=1e-4, warmup_steps=50, log_scale=20.0, ema_decays=decays
    )

    trainer = make_trainer(
        None,
        optim.adamw(schedules.linear_warmup(1e-4, 50), weight_decay=0),
        dtype=model_dtype,
        loss_scale=precision.LogScale(20.0),
        max_grad_norm=gradients.PercentileClip(1.0),
        ema_decay=decays,
    )
    zeros = jax.tree.map(np.zeros_like, weights)
    ours = scanned(
        device,
        applying(trainer, lambda state: {"ema0": state.ema[0], "ema1": state.ema[1]}),
        trainer.init(device.put(weights)),
        stacked([zeros | grads for grads in theirs["grads"]]),
    )

    for quantity in ("skipped", "loss_scale"):
        device.assert_same_bits(ours[quantity], theirs[quantity])
    for quantity in ("params", "ema0", "ema1"):
        device.assert_same_path(
            ours[quantity], theirs[quantity], weights, dtype.name, theirs["params"]
        )
    assert_same_rates(device, ours["lr"], theirs["lr"])
    assert_same_norms(device, ours["grad_norm"], theirs["grad_norm"], dtype)

    skipped, threshold = series(theirs["skipped"]), series(theirs["threshold"])
    assert skipped[list(planted)].all()
    assert (skipped.sum() > len(planted)) == (model_dtype == np.float16), "fp16 overflows by itself"
    clipped = ~skipped & (series(theirs["grad_norm"]) > threshold)
    assert clipped[threshold == 1].any()
    assert clipped[threshold < 1].any()


@pytest.mark.parametrize(
    ("scaled", "steps", "warmup_steps"),
    [(False, 200, 20), (True, 2050, 1237)],
    ids=["plain", "amp"],
)
def test_dpr(device, dtype, scaled, steps, warmup_steps):
    pytest.importorskip("transformers")
    weights, stream = small_weights(MODEL, dtype), gradient_stream(MODEL, dtype, steps)
    planted = {0: np.inf, 7: np.nan, 8: -np.inf, 2030: np.inf} if scaled else {}
    plant(stream, "proj.bias", planted)
    lengths = {"warmup_steps": warmup_steps, "total_steps": steps}
    theirs = loops.dpr(device, weights, stream, lr=2e-5, weight_decay=0.1, scaled=scaled, **lengths)

    optimizer = optim.hf_adamw(
        schedules.linear_warmup_decay(2e-5, **lengths),
        eps=1e-8,
        weight_decay=0.1,
        no_decay=["*bias", "LayerNorm.weight"],
    )
    scale = precision.DynamicScale() if scaled else None
    trainer = make_trainer(None, optimizer, loss_scale=scale, max_grad_norm=2.0)
    state = trainer.init(device.put(weights))
    ours = scanned(device, applying(trainer), state, stacked(theirs["grads"]))

    for quantity in ("skipped", "loss_scale"):
        device.assert_same_bits(ours[quantity], theirs[quantity])
    device.assert_same_path(ours["params"], theirs["params"], weights, dtype.name)
    assert_same_rates(device, ours["lr"], theirs["lr"])
    assert_same_norms(device, ours["grad_norm"], theirs["grad_norm"], dtype)

    assert np.flatnonzero(series(ours["skipped"])).tolist() == list(planted)
    assert (np.diff(series(ours["loss_scale"])) > 0).sum() == scaled
    assert 0.1 < (series(theirs["grad_norm"]) > 2).mean() < 0.9


def test_elias(device, dtype):
    pytest.importorskip("transformers")
    shapes = {
        "tf.dense.weight": (4, 3),
        "tf.LayerNorm.weight": (3,),
        "w.weight": (12, 3),
        "w.bias": (12,),
        "A_nz_vals": (5,),
        "gate": (1,),
    }
    settings = {
        "optim": "adamw",
        "lr": 0.01,
        "lr_tf": 1e-4,
        "lr_wl": 0.01,
        "num_labels": 11,
        "accumulation_steps": 10,
        "total_steps": 205,
    }
    weights, stream = small_weights(shapes, dtype), gradient_stream(shapes, dtype, 205)
    theirs = loops.bundled(device, weights, stream, torch_bundles.elias, **settings)

    trainer = make_trainer(None, bundles.elias(**settings))
    ours = scanned(device, applying(trainer), trainer.init(device.put(weights)), stacked(stream))

    device.assert_same_path(ours["params"], theirs["params"], weights, dtype.name)
    assert_same_rates(device, ours["lr"], theirs["lr"])


def test_transformer_cvae(device, dtype):
    pytest.importorskip("transformers")
    shapes = {"wte.weight": (5, 3), "h.0.weight": (3, 3), "latent.weight": (2, 3)}
    ties = {"lm_head.weight": "wte.weight", "encoder.wte.weight": "wte.weight"}
    pretrained, until = ["wte.weight", "h.0.weight"], 60
    weights = small_weights(shapes, dtype)
    stream = gradient_stream(shapes | dict.fromkeys(ties, (5, 3)), dtype, 200)
    stream = times(stream, np.resize([0.5, 1, 4], 200))
    theirs = loops.transformer_cvae(
        device,
        weights,
        stream,
        ties=ties,
        pretrained=pretrained,
        until=until,
        lr=5e-5,
        schedule=(20, 220, 4.0, until),
    )

    def loss_fn(params, grads):
        return sum((param * grads[name]).sum() for name, param in tree.tie(params, ties).items())

    def step(state, grads):
        state, metrics = trainer.step(state, grads)
        return state, {"params": state.params, **metrics}

    rate = schedules.switch(schedules.linear_warmup_decay(5e-5, 20, 220), 4.0, until)
    optimizer = optim.freeze(optim.hf_adamw(rate), pretrained, until)
    trainer = make_trainer(loss_fn, optimizer, max_grad_norm=5.0)
    ours = scanned(device, step, trainer.init(device.put(weights)), stacked(stream))

    device.assert_same_path(ours["params"], theirs["params"], weights, dtype.name)
    assert_same_rates(device, ours["lr"], theirs["lr"])
    assert_same_norms(device, ours["grad_norm"], theirs["grad_norm"], dtype)
    for name in pretrained:
        still = [np.array_equal(params[name], weights[name]) for params in ours["params"]]
        assert still.index(False) == until
    for phase in np.split(series(theirs["grad_norm"]) > 5, [until]):
        assert 0 < phase.mean() < 1, "some steps are clipped, frozen or not"


def test_detector(device, dtype):
    weights, stream = random_weights(MODEL, dtype), gradient_stream(MODEL, dtype, 200)
    activations = np.random.default_rng(2).normal(1, 2, (200, 8, 3)).astype(dtype)
    theirs = loops.detector(
        device, weights, stream, activations, lr=1e-3, schedule=(20, 180, 0.05), ema_decay=0.9998
    )

    def step(state, row):
        grads, buffers = row
        state, metrics = trainer.apply_gradients(state, grads, buffers=buffers)
        averages = {"ema": state.ema, "ema_buffers": state.ema_buffers}
        return state, {"params": state.params, "lr": metrics["lr"], **averages}

    buffers = {
        "running_mean": np.zeros(3, dtype),
        "running_var": np.ones(3, dtype),
        "num_batches_tracked": np.int32(0),
    }
    optimizer = optim.adamw(schedules.warmup_cosine(1e-3, 20, 180, 0.05))
    trainer = make_trainer(None, optimizer, ema_decay=0.9998, has_buffers=True)
    state = trainer.init(device.put(weights), buffers=device.put(buffers))
    ours = scanned(device, step, state, (stacked(stream), stacked(theirs["buffers"])))

    for quantity, start, followed in (
        ("params", weights, "params"),
        ("ema", weights, "params"),
        ("ema_buffers", buffers, "buffers"),
    ):
        device.assert_same_path(
            ours[quantity], theirs[quantity], start, dtype.name, theirs[followed]
        )
    assert_same_rates(device, ours["lr"], theirs["lr"])
    # A slow average moves so little that the bound above could miss a wrong decay.
    for name, start in weights.items():
        moved = [run["ema"][-1][name] - start for run in (ours, theirs)]
        np.testing.assert_allclose(*moved, atol=1e-3 * np.abs(moved[1]).max())
    assert [step["num_batches_tracked"] for step in ours["ema_buffers"]] == list(range(1, 201))
