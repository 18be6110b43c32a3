"""Schedules that count something other than updates."""

from fractions import Fraction

import jax
import jax.numpy as jnp

from functrain._core import checks
from functrain._core.types import Schedule
from functrain.schedules._described import ScheduleValues, schedule_factory
from functrain.schedules._steps import LAST_STEP, as_fraction


@schedule_factory
def per_epoch(schedule: Schedule, steps_per_epoch: float) -> Schedule:
    """`schedule(step // steps_per_epoch)`, for a scheduler that PyTorch steps once an epoch.

    The hand-over and `parity` then know that the scheduler's position counts epochs.

    Args:
        schedule: A function of the epoch's number, from 0.
        steps_per_epoch: How many updates make an epoch. It is a fraction for a scheduler that steps
            more often than its optimizer, such as 1 / 4 under accelerate with four processes.

    >>> from functrain.schedules import exponential_lr
    >>> per_epoch(exponential_lr(1.0, 0.5), 2)(jnp.arange(5)).tolist()
    [1.0, 1.0, 0.5, 0.5, 0.25]
    """
    checks.function("schedule", schedule)
    if isinstance(steps_per_epoch, jax.core.Tracer):
        raise TypeError("steps_per_epoch must be known before tracing, got a traced value")
    length = simple_length("steps_per_epoch", steps_per_epoch)

    def epoch_of(step: jax.Array) -> jax.Array:
        return whole_periods(step, length)

    momentum = getattr(schedule, "momentum", None)
    return ScheduleValues(
        lambda step: schedule(epoch_of(step)),
        momentum=None if momentum is None else lambda step: momentum(epoch_of(step)),
    )


def simple_length(argument: str, value: float) -> Fraction:
    length = as_fraction(checks.number(argument, value, above=0))
    if length.numerator * length.denominator > LAST_STEP:
        raise ValueError(f"{argument} must be a whole number or a simple fraction, got {value}")
    return length


def whole_periods(step: jax.Array, length: Fraction) -> jax.Array:
    """`step // length`, exactly. It stops growing just before it would overflow."""
    steps, periods = length.numerator, length.denominator  # so many steps make so many periods
    rounds, rest = jnp.divmod(step, steps)
    rounds = jnp.minimum(rounds, (LAST_STEP - periods + 1) // periods)
    return rounds * periods + rest * periods // steps
