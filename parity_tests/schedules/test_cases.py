"""Known answers, traced arguments and bad input for the schedules of torch."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from functrain import checkpoint, optim
from functrain import schedules as s

pytestmark = pytest.mark.optimized  # the last digits are their subject

ANSWERS = [
    (s.one_cycle_lr(1.0, 10), [0, 1, 2, 9, 99], [0.04, 0.52, 1, 4e-6, 4e-6]),
    (s.one_cycle_lr(1.0, 3, pct_start=0.2), [0, 1, 2], [0.933013, 0.370593, 4e-6]),
    (s.one_cycle_lr(1.0, 2, pct_start=0.5), [0, 1], [1, 4e-6]),
    (s.cosine_annealing_lr(1.0, 4), [4, 5, 6], [0, 0.1464466, 0.5]),
    (s.sequential_lr([s.constant_lr(1.0, 0.1), s.exponential_lr(1.0, 0.9)], [3]), [4], [0.9]),
    (s.exponential_lr(1.0, 0.9999), [100_000], [0.9999**100_000]),
    (s.linear_lr(1.0, 1e-8, 1.0, 100), [0], [1e-8]),
    (s.lambda_lr(1.0, lambda step: step or 7, total_steps=3), [0, 3, 50], [7, 3, 3]),
]


@pytest.mark.parametrize(("schedule", "steps", "expected"), ANSWERS, ids=lambda x: str(x)[:24])
def test_answer(schedule, steps, expected):
    np.testing.assert_allclose(jax.jit(schedule)(jnp.array(steps)), expected, rtol=2e-6)


def test_plateau_through_a_checkpoint_and_without_a_second_trace(tmp_path):
    traces = []

    @jax.jit
    def step(param, plateau, metric):
        traces.append(1)
        plateau = plateau.update(metric)
        opt = optim.sgd(plateau.lr)
        return opt.step(1.0, opt.init(param), param)[0], plateau

    def fresh():
        return s.reduce_lr_on_plateau(1.0, factor=0.1, patience=1)

    param, plateau, rates = jnp.zeros(()), fresh(), []
    for _ in range(3):
        checkpoint.save(tmp_path / "plateau", plateau)
        param, plateau = step(param, checkpoint.load(tmp_path / "plateau", fresh()), 1.0)
        rates.append(float(plateau.lr))
    assert rates == pytest.approx([1, 1, 0.1])
    assert (float(param), len(traces)) == (pytest.approx(-2.1), 1)


SWEPT = {
    "step_lr": lambda x: s.step_lr(x, 2, x),
    "multi_step_lr": lambda x: s.multi_step_lr(x, [1, 3], x),
    "constant_lr": lambda x: s.constant_lr(x, x, 2),
    "linear_lr": lambda x: s.linear_lr(x, x, 1.0, 8 * x),
    "polynomial_lr": lambda x: s.polynomial_lr(x, 4, x),
    "cosine_annealing_lr": lambda x: s.cosine_annealing_lr(x, 8 * x, x / 8),
    "warm_restarts": lambda x: s.cosine_annealing_warm_restarts(x, 2, 2),
    "swa_lr": lambda x: s.swa_lr(x, x / 2),
    "one_cycle_lr": lambda x: s.one_cycle_lr(x, 6, pct_start=x, base_momentum=x),
    "cyclic_lr": lambda x: s.cyclic_lr(x / 4, x, 4 * x, mode="exp_range", gamma=x),
    "multiplicative_lr": lambda x: s.multiplicative_lr(x, math.sqrt, total_steps=3),
    "sequential_lr": lambda x: s.sequential_lr([s.linear_lr(x), s.exponential_lr(x, x)], [2]),
    "chained_scheduler": lambda x: s.chained_scheduler(
        [s.linear_lr(x), s.cosine_annealing_lr(x, 2)]
    ),
    "from_transformers": lambda x: s.from_transformers("polynomial", x, 2, 5),
}


@pytest.mark.parametrize("name", SWEPT)
def test_a_sweep_under_vmap(name):
    steps = jnp.arange(6)
    swept = jax.jit(jax.vmap(lambda x: SWEPT[name](x)(steps)))(jnp.array([0.25, 0.5]))
    np.testing.assert_allclose(swept[1], jax.jit(SWEPT[name](0.5))(steps), atol=2e-7)


FLOORED = s.cosine_annealing_lr(1.0, 9, 0.1)
BAD = [
    (lambda: s.step_lr(1.0, 0), "step_size must be at least 1, got 0"),
    (lambda: s.exponential_lr(1.0, -0.5), "gamma .* -0.5"),
    (lambda: s.multi_step_lr(1.0, 5), "milestones must be a list"),
    (lambda: s.linear_lr(1.0, 0.0), "start_factor must be above 0"),
    (lambda: s.cosine_annealing_lr(1.0, 0), "T_max must be above 0"),
    (lambda: s.one_cycle_lr(1.0), "needs total_steps"),
    (lambda: s.one_cycle_lr(1.0, 9, anneal_strategy="cosine"), "anneal_strategy must be one of"),
    (
        lambda: optim.adagrad(s.one_cycle_lr(1.0, 9)),
        "adagrad has no momentum .* cycle_momentum=False",
    ),
    (lambda: s.lambda_lr(1.0, lambda step: min(step, 5)), "cannot trace lr_lambda.* total_steps"),
    (
        lambda: s.lambda_lr(1.0, lambda step: math.inf, total_steps=2),
        r"lr_lambda\(0\) must be finite",
    ),
    (lambda: s.sequential_lr([FLOORED] * 3, [5, 2]), "2 rising steps for 3 schedules"),
    (
        lambda: s.chained_scheduler([s.exponential_lr(1.0, 0.9), FLOORED]),
        "take cosine_annealing_lr",
    ),
    (lambda: s.chained_scheduler([s.linear_lr(1.0), s.lambda_lr(1.0, abs)]), "take lambda_lr"),
    (lambda: s.chained_scheduler([s.linear_lr(1.0), s.linear_lr(2.0)]), "share one lr"),
    (lambda: s.reduce_lr_on_plateau(1.0, factor=1.0), "factor .* below 1"),
    (lambda: s.from_transformers("cos", 1.0), "name must be one of 'constant'"),
    (lambda: s.from_transformers("linear", 1.0, 5), "'linear': .*num_training_steps"),
    (lambda: s.from_transformers("cosine", 1.0, 5, 9, min_lr=0.1), "'cosine': .*min_lr"),
    (lambda: s.from_transformers("cosine_with_min_lr", 1.0, 5, 9), "one of min_lr and min_lr_rate"),
]


@pytest.mark.parametrize(("call", "message"), BAD, ids=[message for _, message in BAD])
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
