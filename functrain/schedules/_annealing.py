"""torch's schedulers that follow a cosine to a floor."""

from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from functrain._core import checks
from functrain._core.types import Scalar, Schedule
from functrain.schedules._described import schedule_factory
from functrain.schedules._steps import (
    LAST_STEP,
    NEVER,
    Shares,
    as_float,
    as_period,
    between,
    check_length,
    check_rate,
    cosine_fall,
    cosine_wave,
    count_reached,
    until,
)


@schedule_factory
def cosine_annealing_lr(lr: Scalar, T_max: Scalar, eta_min: Scalar = 0.0) -> Schedule:
    """`CosineAnnealingLR`: `eta_min + (lr - eta_min) * (1 + cos(pi * step / T_max)) / 2`.

    Args:
        lr: The rate at step 0.
        T_max: The step at which the rate reaches `eta_min`. As in torch, it then rises again.
        eta_min: The rate at the bottom of the cosine.

    >>> [round(float(cosine_annealing_lr(1.0, 2)(step)), 6) for step in range(5)]
    [1.0, 0.5, 0.0, 0.5, 1.0]
    """
    lr, floor = check_rate(lr), check_rate(eta_min, "eta_min")
    checks.number("T_max", T_max, above=0, finite=False)
    period = 2 * as_period(check_length("T_max", T_max))
    return lambda step: between(lr, floor, cosine_wave(step, period))


@schedule_factory
def cosine_annealing_warm_restarts(
    lr: Scalar, T_0: int, T_mult: int = 1, eta_min: Scalar = 0.0
) -> Schedule:
    """`CosineAnnealingWarmRestarts`: half a cosine from `lr` towards `eta_min`, again and again.

    Args:
        lr: The rate at the start of each cycle.
        T_0: The steps in the first cycle.
        T_mult: How many times as long each cycle is as the one before.
        eta_min: The rate that each cycle falls towards.

    >>> [round(float(cosine_annealing_warm_restarts(1.0, 2)(step)), 6) for step in range(4)]
    [1.0, 0.5, 1.0, 0.5]
    """
    lr, floor = check_rate(lr), check_rate(eta_min, "eta_min")
    first_length = checks.integer("T_0", T_0, at_least=1)
    growth = checks.integer("T_mult", T_mult, at_least=1)

    def value_at(step: jax.Array) -> jax.Array:
        if growth == 1 and first_length <= LAST_STEP:
            remaining = until(first_length, step % first_length) / first_length
        else:
            remaining = _remaining_in_growing_cycles(step, first_length, growth)
        return between(lr, floor, cosine_fall(remaining))

    return value_at


def _remaining_in_growing_cycles(step: jax.Array, first_length: int, growth: int) -> jax.Array:
    """The share of its cycle that lies ahead of `step`."""
    lengths, ends = [first_length], [first_length]
    while ends[-1] <= LAST_STEP:
        lengths.append(lengths[-1] * growth)
        ends.append(ends[-1] + lengths[-1])
    cycle = count_reached(ends, step)

    # The last cycle ends past what int32 holds, so its end is split in two.
    ends_in_range = jnp.asarray(np.array([*ends[:-1], LAST_STEP], np.int32))
    excess = min(ends[-1] - LAST_STEP, NEVER)
    steps_left = as_float(ends_in_range[cycle] - step)
    steps_left += jnp.where(cycle == len(ends) - 1, float(excess), 0)
    return steps_left / as_float(np.minimum(np.array(lengths, np.float64), NEVER))[cycle]


@schedule_factory
def swa_lr(
    lr: Scalar,
    swa_lr: Scalar,
    anneal_epochs: int = 10,
    anneal_strategy: Literal["cos", "linear"] = "cos",
) -> Schedule:
    """`swa_utils.SWALR`: from `lr` to `swa_lr` in `anneal_epochs` steps, where it stays.

    Args:
        lr: The rate at step 0.
        swa_lr: The rate from step `anneal_epochs` on.
        anneal_epochs: The steps that the change takes.
        anneal_strategy: Whether the rate follows half a cosine or a line.

    >>> swa_lr(1.0, 0.5, 2, "linear")(jnp.arange(4)).tolist()
    [1.0, 0.75, 0.5, 0.5]
    """
    lr, end = check_rate(lr), check_rate(swa_lr, "swa_lr")
    length = min(float(checks.integer("anneal_epochs", anneal_epochs)), NEVER)
    check_strategy(anneal_strategy)

    def value_at(step: jax.Array) -> jax.Array:
        steps_left = until(length, step)
        progress = Shares(as_float(step) / max(length, 1), steps_left / max(length, 1))
        return jnp.where(steps_left > 0, anneal(lr, end, progress, anneal_strategy), end)

    return value_at


def check_strategy(strategy: str) -> None:
    checks.one_of("anneal_strategy", strategy, ("cos", "linear"))


def anneal(start: Scalar, end: Scalar, progress: Shares, strategy: str) -> jax.Array:
    """From `start` to `end`. Each is weighted apart, so that the smaller keeps its digits."""
    if strategy == "cos":
        return start * cosine_fall(progress.remaining) + end * cosine_fall(progress.done)
    return start * progress.remaining + end * progress.done
