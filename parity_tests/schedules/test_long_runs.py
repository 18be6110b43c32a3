"""Schedules and decays at the end of an int32 counter, past it, and called many times."""

import math
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from functrain import ema, init
from functrain import schedules as s

pytestmark = pytest.mark.optimized  # they run for longer than they compile

LAST = 2**31 - 1
FAR = 3 * 10**9
HALVES = [s.constant_lr(1.0, 0.5, LAST), s.constant_lr(1.0, 0.25)]


def cosine(done):
    return (1 + math.cos(math.pi * done)) / 2


AT_THE_LAST_STEP = [
    (s.step_lr(1.0, FAR), 1),
    (s.step_lr(1.0, LAST), 0.1),
    (s.multi_step_lr(1.0, [5, LAST, LAST + 1, FAR]), 0.01),
    (s.exponential_lr(1.0, 1 - 1e-9), (1 - 1e-9) ** LAST),
    (s.exponential_lr(1.0, 0.5), 0),
    (s.exponential_lr(0.0, 2.0), 0),
    (s.constant_lr(1.0, 0.5, 0), 0.5),
    (s.linear_lr(1.0, 1.0, 0.0, FAR), 1 - LAST / FAR),
    (s.polynomial_lr(1.0, LAST + 2, 2), (2 / (LAST + 2)) ** 2),
    (s.multiplicative_lr(1.0, lambda step: 0.5, total_steps=2), 0.25),
    (s.cosine_annealing_lr(1.0, LAST + 1), math.sin(math.pi / 2**32) ** 2),
    (s.cosine_annealing_lr(1.0, math.pi), cosine(LAST / Fraction(math.pi) % 2)),
    (s.cosine_annealing_warm_restarts(1.0, 1, 2), 1),
    (s.cosine_annealing_warm_restarts(1.0, FAR), cosine(LAST / FAR)),
    (s.swa_lr(1.0, 0.0, FAR), cosine(LAST / FAR)),
    (s.one_cycle_lr(1.0, 10, pct_start=0.0, three_phase=True), 4e-6),
    (s.cyclic_lr(0.0, 1.0, 2, scale_fn=lambda cycle: 1 / cycle), 0.5 / 2**29),
    (s.sequential_lr(HALVES, [FAR]), 1),
    (s.sequential_lr(HALVES, [LAST]), 0.25),
    (s.chained_scheduler([HALVES[1], s.cosine_annealing_lr(1.0, FAR)]), cosine(LAST / FAR)),
    (s.linear_warmup(1.0, FAR), 2**31 / FAR),
    (s.linear_warmup_decay(1.0, 0, FAR), 1 - LAST / FAR),
    (s.switch(s.warmup_cosine(1.0, 0, FAR), 0.5, FAR), 0.5 * cosine(LAST / FAR)),
    (s.from_transformers("cosine_warmup_with_min_lr", 1.0, 0, FAR, min_lr=0), cosine(2**31 / FAR)),
    (s.from_transformers("cosine_with_restarts", 1.0, FAR, 2 * FAR), LAST / FAR),
    (s.from_transformers("warmup_stable_decay", 1.0, 0, 5, num_decay_steps=99), 0),
    (ema.decay_schedule(0.9, warmup="power"), 0.9),
    (ema.decay_schedule(0.9, start=FAR), 0),
    (ema.decay_schedule(0.9, every=FAR), 1),
    (ema.equal_weights(every=FAR), 1),
]


def test_every_schedule_is_right_at_the_last_step_under_jit():
    found = jax.jit(lambda step: [schedule(step) for schedule, _ in AT_THE_LAST_STEP])(LAST)
    for value, (schedule, expected) in zip(found, AT_THE_LAST_STEP, strict=True):
        assert float(value) == pytest.approx(expected, rel=2e-6, abs=0), schedule


def test_the_last_of_equal_weights_is_positive():
    assert ema.update(ema.init(0.0), 2.0**31, ema.equal_weights(), step=LAST) == 1


KINDS = [int, float, np.int64, np.uint32, np.float32, jnp.uint32, lambda step: np.array([0, step])]


@pytest.mark.parametrize("schedule", [s.linear_warmup(1.0, 9), ema.decay_schedule(0.9)])
@pytest.mark.parametrize("kind", KINDS)
def test_a_step_past_the_limit_is_refused(schedule, kind):
    with pytest.raises(ValueError, match=r"up to step .* 2147483647"):
        schedule(kind(FAR))


@pytest.mark.parametrize("schedule", [s.linear_warmup(1.0, 9), ema.decay_schedule(0.9)])
@pytest.mark.parametrize("kind", [np.uint32, np.float32])
def test_a_traced_step_past_the_limit_counts_as_the_last(schedule, kind):
    assert jax.jit(schedule)(kind(FAR)) == schedule(LAST)


def test_a_whole_float_step_keeps_its_digits():
    assert s.multi_step_lr(1.0, [2**24 + 1], 0.5)(2.0**24 + 1) == 0.5


@pytest.mark.parametrize(("first", "growth"), [(1, 2), (10, 3), (1000, 3)])
def test_warm_restarts_whose_last_cycle_ends_past_int32(first, growth):
    assert s.cosine_annealing_warm_restarts(1.0, first, growth)(first + growth * first) == 1


@pytest.mark.parametrize(
    "build",
    [
        lambda: s.step_lr(1.0, 2.5),
        lambda: s.multi_step_lr(1.0, [67.5]),
        lambda: s.constant_lr(1.0, 0.5, 2.5),
    ],
)
def test_a_fraction_that_torch_never_reaches_gets_a_warning(build):
    with pytest.warns(UserWarning, match="is not a whole number") as caught:
        build()
    assert caught[0].filename == __file__


def test_calls_without_jit_compile_only_once():
    compiled = []

    def count(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            compiled.append(event)

    def use_everything(step):
        for schedule, _ in AT_THE_LAST_STEP:
            schedule(step)
        s.lambda_lr(1.0, lambda step: 1 / (1 + step))(step)
        s.reduce_lr_on_plateau(0.1 * step).update(step)
        ema.update(ema.init(jnp.ones(3)), jnp.ones(3), ema.decay_schedule(0.9), step=step)
        init.trunc_normal(std=0.1 * step)(jax.random.key(step), (3,))

    jax.monitoring.register_event_duration_secs_listener(count)
    try:
        use_everything(1)
        assert compiled
        compiled.clear()
        use_everything(2)
        use_everything(LAST)
    finally:
        jax.monitoring.unregister_event_duration_listener(count)
    assert not compiled
