"""The four schedules of the originals, against our rewrites of them on live LambdaLRs."""

import numpy as np
import pytest

pytest.importorskip("torch")

from functrain import schedules
from parity_tests.helpers.rates import assert_same_rates, our_rates, torch_optimizer, torch_rates
from parity_tests.reference import schedulers

LR = 3e-4


def linear(optimizer, warmup, total):
    transformers = pytest.importorskip("transformers")
    return transformers.get_linear_schedule_with_warmup(optimizer, warmup, total)


def switched(lr, warmup, total, mult, step):
    return schedules.switch(schedules.linear_warmup_decay(lr, warmup, total), mult, step)


PAIRS = {
    "linear_warmup": (schedules.linear_warmup, schedulers.linear_warmup),
    "linear_warmup_decay": (schedules.linear_warmup_decay, linear),
    "warmup_cosine": (schedules.warmup_cosine, schedulers.warmup_cosine),
    "switch": (switched, schedulers.switched_linear),
}
LENGTHS = [(0, 300), (1, 300), (37, 300), (12.5, 250.25), (300, 300), (310, 300), (0.5, 1), (0, 0)]
SHORT = [
    *[("linear_warmup", (warmup,)) for warmup in (0, 0.5, 1, 37, 12.5)],
    *[("linear_warmup_decay", lengths) for lengths in LENGTHS],
    *[("warmup_cosine", lengths) for lengths in LENGTHS],
    ("warmup_cosine", (37, 300, 0.05)),
    ("switch", (37, 300, 0.1, 100)),
    ("switch", (37, 300, 2.0, 20.5)),
]
WARMUP, TOTAL = 2**24 + 1001, 2**30 + 7
LONG = [
    ("linear_warmup", (WARMUP,)),
    ("linear_warmup_decay", (WARMUP, TOTAL)),
    ("linear_warmup_decay", (WARMUP, TOTAL + 0.5)),
    ("linear_warmup_decay", (WARMUP, WARMUP + 3)),
    ("linear_warmup_decay", (10, 1e12)),
    ("warmup_cosine", (WARMUP, TOTAL, 0.1)),
    ("warmup_cosine", (WARMUP, WARMUP + 3)),
    ("switch", (10, TOTAL, 0.1, WARMUP)),
]


@pytest.mark.parametrize(("name", "arguments"), SHORT, ids=str)
def test_every_step_and_past_the_end(device, name, arguments):
    ours, theirs = PAIRS[name]
    expected = torch_rates(theirs(torch_optimizer(LR), *arguments), 400)
    assert_same_rates(device, our_rates(device, ours(LR, *arguments), range(400)), expected, LR)


def rates_at(scheduler, steps):
    rates = []
    for step in steps:
        scheduler.last_epoch = int(step) - 1
        scheduler.optimizer.step()
        scheduler.step()
        rates.append(scheduler.get_last_lr()[0])
    return np.array(rates)


@pytest.mark.parametrize(("name", "arguments"), LONG, ids=str)
def test_steps_that_float32_cannot_hold(device, name, arguments):
    ours, theirs = PAIRS[name]
    steps = np.add.outer([2**24, WARMUP, 2**29, TOTAL, 2**31 - 7], np.arange(-5, 6)).ravel()
    expected = rates_at(theirs(torch_optimizer(LR), *arguments), steps)
    assert_same_rates(device, our_rates(device, ours(LR, *arguments), steps), expected, LR)


@pytest.mark.parametrize(
    ("name", "total"), [("linear_warmup_decay", 10**8 + 1), ("warmup_cosine", 10**5 + 1)]
)
def test_last_steps_are_right_to_their_own_size(device, name, total):
    ours, theirs = PAIRS[name]
    steps = np.arange(total - 20, total)
    expected = rates_at(theirs(torch_optimizer(LR), 100, total), steps)
    np.testing.assert_allclose(our_rates(device, ours(LR, 100, total), steps), expected, rtol=1e-5)
