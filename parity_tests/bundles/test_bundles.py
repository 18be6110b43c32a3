"""ELIAS's bundles against torch's optimizers and transformers' schedule."""

import jax
import numpy as np
import pytest

pytest.importorskip("torch")
pytest.importorskip("transformers")

from functrain import bundles, make_trainer, precision
from parity_tests.helpers.harness import gradient_stream, random_weights
from parity_tests.helpers.scanning import assert_same_rates, scanned, series, stacked
from parity_tests.reference import bundles as torch_bundles
from parity_tests.reference import loops

# With 9 labels, axes of 8 to 10 make a leaf `wl`, and 7 or 11 do not.
SHAPES = {
    "tf.LayerNorm.weight": (3,),
    "WL_transform.weight": (2, 3),
    "bottleneck.Bias": (2,),
    "w.weight": (10, 2),
    "clusters": (2, 8),
    "A_nz_vals": (4,),
    "tfidf.weight": (7, 11),
    "final_layer_norm.weight": (3,),
    "gate": (1,),
}
BASE = {"lr": 0.01, "total_steps": 200}
ELIAS = BASE | {"lr_tf": 0.002, "lr_wl": 0.02, "num_labels": 9, "accumulation_steps": 10}
SETTINGS = {"base": BASE, "elias": ELIAS}

CASES = {
    "base-adamw": ("base", {"optim": "adamw"}),
    "base-adam-fractional-length": ("base", {"optim": "adam", "total_steps": 167.5}),
    "base-sgd-devices-no-warmup": ("base", {"optim": "sgd", "num_devices": 4, "warmup": 0}),
    "base-own-rule": (
        "base",
        {"optim": "adamw", "weight_decay": 0.3, "no_decay": lambda name, leaf: leaf.ndim == 2},
    ),
    "elias-adamw-fractional-length": ("elias", {"optim": "adamw", "accumulation_steps": 7}),
    "elias-adam-devices": ("elias", {"optim": "adam", "num_devices": 2, "warmup": 0.25}),
    "elias-sgd-past-the-end": ("elias", {"optim": "sgd", "total_steps": 155, "weight_decay": 0.2}),
}


@pytest.mark.slow_unless("dtype", {"float64"})
@pytest.mark.parametrize(("bundle", "options"), CASES.values(), ids=CASES)
def test_matches_torch(device, dtype, bundle, options):
    settings = SETTINGS[bundle] | options
    weights = random_weights(SHAPES, dtype)
    stream = gradient_stream(SHAPES, dtype, 200, sometimes=["A_nz_vals", "bottleneck.Bias"])
    theirs = loops.bundled(device, weights, stream, getattr(torch_bundles, bundle), **settings)

    def step(carry, row):
        (params, state), (grads, active) = carry, row
        rates = optimizer.next_lr(state)
        params, state = optimizer.step(grads, state, params, active=active)
        return (params, state), {
            "params": params,
            "lr": {"base": rates} if bundle == "base" else rates,
        }

    optimizer, params = getattr(bundles, bundle)(**settings), device.put(weights)
    rows = [
        (
            {name: np.ones_like(weights[name]) if g is None else g for name, g in grads.items()},
            {name: g is not None for name, g in grads.items()},
        )
        for grads in stream
    ]
    ours = scanned(device, step, (params, optimizer.init(params)), stacked(rows))

    device.assert_same_path(ours["params"], theirs["params"], weights, dtype.name)
    assert_same_rates(device, ours["lr"], theirs["lr"])


@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")
def test_a_scale_that_changes_inside_a_window_changes_nothing(device, dtype):
    """The original unscales a window's sum by its last scale. SGD shows any wrong factor."""
    settings = ELIAS | {"optim": "sgd"}
    weights, stream = random_weights(SHAPES, dtype), gradient_stream(SHAPES, dtype, 100)
    overflows = [34, 60]  # inside a window, and on its last call
    for step in overflows:
        stream[step] = jax.tree.map(lambda g: np.full_like(g, np.inf), stream[step])
    theirs = loops.bundled(device, weights, stream, torch_bundles.elias, **settings)

    def step(state, grads):
        state, metrics = trainer.apply_gradients(state, state.loss_scale.scale(grads))
        return state, {"params": state.params, **metrics}

    scale = precision.DynamicScale(4.0, growth_interval=3)
    trainer = make_trainer(None, bundles.elias(**settings), loss_scale=scale)
    ours = scanned(device, step, trainer.init(device.put(weights)), stacked(stream))

    assert len(set(series(ours["loss_scale"])[1:11])) > 1
    assert np.flatnonzero(series(ours["skipped"])).tolist() == overflows
    device.assert_same_path(ours["params"], theirs["params"], weights, dtype.name)


def after_one_step(optimizer, params, grad):
    grads = jax.tree.map(lambda param: np.full_like(param, grad), params)
    return jax.jit(optimizer.step)(grads, optimizer.init(params), params)[0]


@pytest.mark.parametrize("bundle", SETTINGS)
@pytest.mark.parametrize(
    ("options", "decayed"), [({}, 0.999), ({"weight_decay": 0.5}, 0.95), ({"weight_decay": 0}, 1)]
)
def test_weight_decay_is_honoured(bundle, options, decayed):
    settings = SETTINGS[bundle] | {"lr": 0.1, "warmup": 0} | options
    params = {"w": np.ones(2, "f4"), "BIAS": np.ones(2, "f4"), "gate": np.ones(1, "f4")}
    after = after_one_step(getattr(bundles, bundle)("adamw", **settings), params, 0)
    expected = {"w": decayed, "BIAS": 1, "gate": 1 if bundle == "base" else decayed}
    assert {name: float(leaf[0]) for name, leaf in after.items()} == pytest.approx(expected)


def test_a_leaf_in_two_groups_is_an_error():
    with pytest.raises(ValueError, match=r"'tf\.weight' is in both 'tf' and 'wl'"):
        bundles.elias("adamw", **ELIAS).init({"tf": {"weight": np.ones((9, 2), "f4")}})


def test_linen_names_find_their_groups():
    params = {"params": {"tf": {"w": 1.0}, "A_nz_vals": 1.0, "rest": 1.0}}
    after = after_one_step(bundles.elias("sgd", **ELIAS, warmup=0, weight_decay=0), params, 1)
    found = [after["params"]["tf"]["w"], after["params"]["A_nz_vals"], after["params"]["rest"]]
    np.testing.assert_allclose(found, [0.998, 0.98, 0.99], rtol=1e-6)


BAD_FOR_BOTH = [
    ("optim", "lamb"),
    ("lr", -0.1),
    ("total_steps", -5),
    ("warmup", 100),
    ("weight_decay", -0.5),
    ("num_devices", 0),
    ("no_decay", 3),
]
BAD_FOR_ELIAS = [("lr_tf", -1), ("lr_wl", np.nan), ("num_labels", 0), ("accumulation_steps", 2.5)]


@pytest.mark.parametrize(
    ("bundle", "argument", "value"),
    [("base", *bad) for bad in BAD_FOR_BOTH]
    + [("elias", *bad) for bad in BAD_FOR_BOTH + BAD_FOR_ELIAS],
)
def test_a_bad_argument_is_named_with_its_value(bundle, argument, value):
    with pytest.raises((TypeError, ValueError), match=f"^{argument} .*{value}"):
        getattr(bundles, bundle)(**{"optim": "adamw"} | SETTINGS[bundle] | {argument: value})
