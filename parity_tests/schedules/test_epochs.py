from fractions import Fraction

import jax
import numpy as np
import pytest

torch = pytest.importorskip("torch")

from functrain import schedules
from parity_tests.helpers.rates import torch_optimizer, torch_rates

LAST_STEP = 2**31 - 1


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_rate_and_momentum_change_once_an_epoch(transform):
    ours = schedules.per_epoch(schedules.one_cycle_lr(0.1, total_steps=10), 7)
    for key, schedule in (("lr", ours), ("momentum", ours.momentum)):
        scheduler = torch.optim.lr_scheduler.OneCycleLR(torch_optimizer(0.1), 0.1, 10)
        expected = np.repeat(torch_rates(scheduler, 10, key), 7)
        found = transform(schedule)(np.arange(70))
        np.testing.assert_allclose(found, expected, atol=1e-6 * expected.max(), rtol=0)


@pytest.mark.parametrize("length", ["1", "391", "1/4", "1/3", "5/2"])
def test_the_epoch_is_exact_up_to_the_last_step(length):
    length, steps = Fraction(length), [*range(12), 390, 391, 2**24 + 1, 2**28 + 3]
    last_digits = schedules.per_epoch(lambda epoch: epoch % 1000, float(length))
    expected = [step // length % 1000 for step in steps]
    assert jax.jit(last_digits)(np.array(steps)).tolist() == expected
    latest = schedules.per_epoch(lambda epoch: epoch, float(length))(LAST_STEP)
    assert float(latest) == pytest.approx(min(LAST_STEP // length, LAST_STEP))


@pytest.mark.parametrize("length", [0, -1, float("nan"), float("inf"), None, "10"])
def test_a_bad_length_is_named(length):
    with pytest.raises((TypeError, ValueError), match="steps_per_epoch"):
        schedules.per_epoch(schedules.exponential_lr(1.0, 0.5), length)


def test_a_traced_length_is_named():
    with pytest.raises(TypeError, match="steps_per_epoch must be known before tracing"):
        jax.jit(lambda length: schedules.per_epoch(abs, length)(0))(10)
