"""torch's schedulers that follow a cosine to a floor."""

import itertools
from typing import Literal

import jax
import jax.numpy as jnp

from functrain._core import checks
from functrain._core.types import Scalar, Schedule
from functrain.schedules._described import schedule_factory
from functrain.schedules._steps import (
    LAST_STEP,
    as_float,
    between,
    check_rate,
    cosine_fall,
    cosine_wave,
    phase,
    until,
)


@schedule_factory
def cosine_annealing_lr(lr: Scalar, T_max: Scalar, eta_min: Scalar = 0.0) -> Schedule:
    """`CosineAnnealingLR`: `eta_min + (lr - eta_min) * (1 + cos(pi * step / T_max)) / 2`.

    As in torch, it rises again after `T_max`.

    >>> [round(float(cosine_annealing_lr(1.0, 2)(step)), 6) for step in range(5)]
    [1.0, 0.5, 0.0, 0.5, 1.0]
    """
    lr, floor = check_rate(lr), check_rate(eta_min, "eta_min")
    period = 2 * checks.number("T_max", T_max, above=0)
    return lambda step: between(lr, floor, cosine_wave(step, period))


@schedule_factory
def cosine_annealing_warm_restarts(
    lr: Scalar, T_0: int, T_mult: int = 1, eta_min: Scalar = 0.0
) -> Schedule:
    """`CosineAnnealingWarmRestarts`: half a cosine from `lr` towards `eta_min`, again and again.

    The first lasts `T_0` steps, and each one after it `T_mult` times as long as the one before.

    >>> [round(float(cosine_annealing_warm_restarts(1.0, 2)(step)), 6) for step in range(4)]
    [1.0, 0.5, 1.0, 0.5]
    """
    lr, floor = check_rate(lr), check_rate(eta_min, "eta_min")
    lengths = [checks.integer("T_0", T_0, at_least=1)]
    growth = checks.integer("T_mult", T_mult, at_least=1)
    while growth > 1 and sum(lengths) <= LAST_STEP:
        lengths.append(lengths[-1] * growth)
    ends = list(itertools.accumulate(lengths))

    def value_at(step: jax.Array) -> jax.Array:
        if growth == 1:
            remaining = until(lengths[0], phase(step, lengths[0]).elapsed) / lengths[0]
        else:
            shares = [until(end, step) / float(n) for end, n in zip(ends, lengths, strict=True)]
            remaining = jnp.select([share > 0 for share in shares], shares)
        return between(lr, floor, cosine_fall(remaining))

    return value_at


@schedule_factory
def swa_lr(
    lr: Scalar,
    swa_lr: Scalar,
    anneal_epochs: int = 10,
    anneal_strategy: Literal["cos", "linear"] = "cos",
) -> Schedule:
    """`swa_utils.SWALR`: from `lr` to `swa_lr` in `anneal_epochs` steps, where it stays.

    >>> swa_lr(1.0, 0.5, 2, "linear")(jnp.arange(4)).tolist()
    [1.0, 0.75, 0.5, 0.5]
    """
    lr, end = check_rate(lr), check_rate(swa_lr, "swa_lr")
    length, shape = checks.integer("anneal_epochs", anneal_epochs), annealing(anneal_strategy)
    return lambda step: between(
        lr, end, shape(jnp.maximum(until(length, step), 0) / max(length, 1))
    )


def annealing(strategy: str) -> Schedule:
    """From the share of a phase that remains to the share of the way that remains."""
    checks.one_of("anneal_strategy", strategy, ("cos", "linear"))
    return cosine_fall if strategy == "cos" else as_float
