import numpy as np
import pytest

timm_schedulers = pytest.importorskip("timm.scheduler")

from functrain import schedules
from parity_tests.helpers.rates import assert_same_rates, our_rates, torch_optimizer

pytestmark = [pytest.mark.slow, pytest.mark.optimized]

LR, STEPS = 0.1, 200
CLASSES = {
    "cosine": "CosineLRScheduler",
    "multistep": "MultiStepLRScheduler",
    "poly": "PolyLRScheduler",
    "step": "StepLRScheduler",
    "tanh": "TanhLRScheduler",
}
WARMUP = {"warmup_t": 5, "warmup_lr_init": 0.001}
CYCLES = [
    {},
    {**WARMUP, "lr_min": 0.01, "cycle_limit": 3, "cycle_decay": 0.5},
    {**WARMUP, "warmup_prefix": True, "cycle_limit": 3, "cycle_mul": 2.0},
    {"cycle_limit": 9, "cycle_mul": 1.3, "cycle_decay": 0.9},
]
CASES = [
    *((name, {"t_initial": 20, **one}) for name in ("cosine", "poly", "tanh") for one in CYCLES),
    ("cosine", {"t_initial": 150, "k_decay": 1.5, "t_in_epochs": False}),
    ("cosine", {"t_initial": 110, "cycle_mul": 0.5, "cycle_limit": 3}),
    ("cosine", {"t_initial": 4, "cycle_mul": 3, "cycle_limit": 9}),
    ("poly", {"t_initial": 150, "power": 2.0, "k_decay": 0.5}),
    ("tanh", {"t_initial": 150, "lb": -4.0, "ub": 2.0}),
    ("step", {"decay_t": 30, "decay_rate": 0.5}),
    ("step", {"decay_t": 2.4, "decay_rate": 0.97, **WARMUP}),  # EfficientNet's recipe
    ("step", {"decay_t": 2.2, "decay_rate": 0.97}),  # this float is rounded up, and 2.4 down
    ("step", {"decay_t": 7, "decay_rate": 0.9, **WARMUP, "warmup_prefix": False}),
    ("multistep", {"decay_t": [30, 60, 60, 90.5], "decay_rate": 0.5, **WARMUP}),
    ("multistep", {"decay_t": [0, 3, 60], "decay_rate": 0.5, **WARMUP, "warmup_prefix": False}),
]


@pytest.mark.parametrize(("name", "options"), CASES)
def test_matches_timm(device, name, options):
    optimizer = torch_optimizer(LR)
    scheduler, expected = getattr(timm_schedulers, CLASSES[name])(optimizer, **options), []
    for t in range(STEPS):
        scheduler.step(t)
        scheduler.step_update(t)
        expected.append(optimizer.param_groups[0]["lr"])
    found = our_rates(device, schedules.from_timm(name, LR, **options), np.arange(STEPS))
    assert_same_rates(device, found, expected, LR)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("plateau", {}, "name must be one of"),
        ("cosine", {}, "t_initial"),
        ("cosine", {"t_initial": 9, "min_lr": 0.0}, "'cosine'.*min_lr"),
        ("cosine", {"t_initial": 9, "noise_range_t": 3}, "noise_range_t"),
        ("multistep", {"decay_t": [9, 3]}, "rising order"),
    ],
)
def test_what_cannot_be_followed_is_named(name, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        schedules.from_timm(name, LR, **options)
