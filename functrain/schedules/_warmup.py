"""Warm-up schedules that scripts write by hand."""

import jax
import jax.numpy as jnp

from functrain._core import checks
from functrain._core.arithmetic import select
from functrain._core.types import Scalar, Schedule
from functrain.schedules._described import ScheduleValues, schedule_factory
from functrain.schedules._steps import (
    as_float,
    at_least,
    check_length,
    check_rate,
    cosine_fall,
    until,
)


@schedule_factory
def linear_warmup(lr: Scalar, warmup_steps: Scalar) -> Schedule:
    """`lr * (step + 1) / warmup_steps` during the warm-up, then `lr`.

    Args:
        lr: The rate after the warm-up.
        warmup_steps: The length of the warm-up, which may be fractional or 0.

    >>> linear_warmup(1.0, 4)(jnp.arange(5)).tolist()
    [0.25, 0.5, 0.75, 1.0, 1.0]
    """
    lr, warmup = check_rate(lr), check_length("warmup_steps", warmup_steps)
    return lambda step: lr * _after_warmup(warmup, step, 1.0)


@schedule_factory
def linear_warmup_decay(lr: Scalar, warmup_steps: Scalar, total_steps: Scalar) -> Schedule:
    """`lr * step / W` during the warm-up `W`, then `lr * (T - step) / (T - W)` down to 0 at `T`.

    This is transformers' `get_linear_schedule_with_warmup`. Both divisors are at least 1.

    Args:
        lr: The rate at the end of the warm-up.
        warmup_steps: `W`, which may be fractional or 0.
        total_steps: `T`, the step at which the rate reaches 0. It includes the warm-up.

    >>> linear_warmup_decay(1.0, 2, 6)(jnp.arange(7)).tolist()
    [0.0, 0.5, 1.0, 0.75, 0.5, 0.25, 0.0]
    """
    lr, warmup = check_rate(lr), check_length("warmup_steps", warmup_steps)
    total = check_length("total_steps", total_steps)

    def value_at(step: jax.Array) -> jax.Array:
        rising = as_float(step) / at_least(warmup, 1)
        falling = jnp.maximum(until(total, step), 0) / at_least(total - warmup, 1)
        return lr * jnp.where(until(warmup, step) > 0, rising, falling)

    return value_at


@schedule_factory
def warmup_cosine(
    lr: Scalar, warmup_steps: Scalar, total_steps: Scalar, min_ratio: Scalar = 0.0
) -> Schedule:
    """`linear_warmup`, then half a cosine from `lr` down to `lr * min_ratio`, where it stays.

    After the warm-up `W` the factor is
    `min_ratio + (1 - min_ratio) * (1 + cos(pi * (step - W) / max(T - W, 1))) / 2`.

    Args:
        lr: The rate at the end of the warm-up.
        warmup_steps: `W`, which may be fractional or 0.
        total_steps: `T`, the step at which the cosine ends. It includes the warm-up.
        min_ratio: The last rate as a share of `lr`.

    >>> [round(float(warmup_cosine(1.0, 2, 6)(step)), 3) for step in range(7)]
    [0.5, 1.0, 1.0, 0.854, 0.5, 0.146, 0.0]
    """
    lr, warmup = check_rate(lr), check_length("warmup_steps", warmup_steps)
    total = check_length("total_steps", total_steps)
    span = at_least(total - warmup, 1)
    floor = checks.number("min_ratio", min_ratio, at_least=0, at_most=1)

    def value_at(step: jax.Array) -> jax.Array:
        remaining = jnp.clip(until(warmup + span, step) / span, 0, 1)
        return lr * _after_warmup(warmup, step, floor + (1 - floor) * cosine_fall(remaining))

    return value_at


@schedule_factory
def switch(schedule: Schedule, mult: Scalar, switch_step: Scalar) -> Schedule:
    """`schedule` times `mult` before `switch_step`, and unchanged from there on.

    Args:
        schedule: Any schedule. Its momentum, if it cycles one, is kept.
        mult: What the early rates are multiplied by.
        switch_step: The first step that is not multiplied.

    >>> switch(lambda step: 1.0, 0.25, 2)(jnp.arange(4)).tolist()
    [0.25, 0.25, 1.0, 1.0]
    """
    checks.function("schedule", schedule)
    mult, end = check_rate(mult, "mult"), check_length("switch_step", switch_step)
    return ScheduleValues(
        lambda step: as_float(schedule(step)) * jnp.where(until(end, step) > 0, mult, 1.0),
        momentum=getattr(schedule, "momentum", None),
    )


def _after_warmup(warmup: Scalar, step: jax.Array, factor: Scalar) -> jax.Array:
    rising = (as_float(step) + 1) / select(warmup > 0, warmup, 1)
    return jnp.where(until(warmup, step) > 0, rising, factor)
