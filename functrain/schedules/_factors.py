"""torch's schedulers that multiply the rate by a factor."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from functrain._core import checks
from functrain._core.numerics import select
from functrain._core.types import Scalar, Schedule
from functrain.schedules._described import Curve, schedule_factory
from functrain.schedules._steps import (
    LAST_STEP,
    as_float,
    check_length,
    check_rate,
    power,
    until,
)


@schedule_factory
def step_lr(lr: Scalar, step_size: int, gamma: Scalar = 0.1) -> Schedule:
    """`StepLR`: `lr * gamma**(step // step_size)`.

    >>> step_lr(1.0, 2, 0.5)(jnp.arange(5)).tolist()
    [1.0, 1.0, 0.5, 0.5, 0.25]
    """
    size = min(checks.integer("step_size", step_size, at_least=1), LAST_STEP)
    return _geometric(lr, gamma, lambda step: step // size)


@schedule_factory
def multi_step_lr(lr: Scalar, milestones: Iterable[int], gamma: Scalar = 0.1) -> Schedule:
    """`MultiStepLR`: `lr` times `gamma` once for each milestone that `step` has reached.

    >>> multi_step_lr(1.0, [1, 3], 0.5)(jnp.arange(4)).tolist()
    [1.0, 0.5, 0.5, 0.25]
    """
    marks = np.array(sorted(check_milestones(milestones)), np.int32)
    return _geometric(
        lr, gamma, lambda step: jnp.searchsorted(marks, step, "right", method="compare_all")
    )


@schedule_factory
def exponential_lr(lr: Scalar, gamma: Scalar) -> Schedule:
    """`ExponentialLR`: `lr * gamma**step`.

    >>> exponential_lr(1.0, 0.5)(jnp.arange(3)).tolist()
    [1.0, 0.5, 0.25]
    """
    return _geometric(lr, gamma, lambda step: step)


@schedule_factory
def constant_lr(lr: Scalar, factor: Scalar = 1 / 3, total_iters: int = 5) -> Schedule:
    """`ConstantLR`: `lr * factor` before step `total_iters`, then `lr`. As in torch, 0 never comes.

    >>> constant_lr(1.0, 0.5, 2)(jnp.arange(3)).tolist()
    [0.5, 0.5, 1.0]
    """
    factor = checks.number("factor", factor, at_least=0, at_most=1)
    end = checks.integer("total_iters", total_iters) or LAST_STEP
    return scaled(lr, lambda step: jnp.where(until(end, step) > 0, as_float(factor), 1))


@schedule_factory
def linear_lr(
    lr: Scalar, start_factor: Scalar = 1 / 3, end_factor: Scalar = 1.0, total_iters: Scalar = 5
) -> Schedule:
    """`LinearLR`: `lr` times a factor that goes from `start_factor` to `end_factor`, and stays.

    >>> linear_lr(1.0, 0.5, 1.0, 2)(jnp.arange(4)).tolist()
    [0.5, 0.75, 1.0, 1.0]
    """
    start = checks.number("start_factor", start_factor, above=0, at_most=1)
    end = checks.number("end_factor", end_factor, at_least=0, at_most=1)
    total = check_length("total_iters", total_iters)

    def factor(step: jax.Array) -> jax.Array:
        # Each end weighted apart, so that a start of 1e-8 keeps its digits too.
        done, remaining = _progress(total, step)
        return as_float(start * remaining + end * done)

    return scaled(lr, factor)


@schedule_factory
def polynomial_lr(lr: Scalar, total_iters: Scalar = 5, power: Scalar = 1.0) -> Schedule:
    """`PolynomialLR`: `lr * (1 - step / total_iters)**power`, which stays at its last value.

    >>> polynomial_lr(1.0, 2, 2.0)(jnp.arange(4)).tolist()
    [1.0, 0.25, 0.0, 0.0]
    """
    total, power = (
        check_length("total_iters", total_iters),
        checks.number("power", power, at_least=0),
    )
    return scaled(lr, lambda step: _progress(total, step)[1] ** power)


def check_milestones(milestones: Any) -> list[int]:
    if not isinstance(milestones, Iterable):
        raise TypeError(f"milestones must be a list of steps, got {milestones!r}")
    return [min(checks.integer("milestones", mark), LAST_STEP) for mark in milestones]


def _progress(total: Scalar, step: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The shares done and remaining. torch stops at the last whole step within `total`."""
    divisor = select(total > 0, total, 1)
    remaining = jnp.maximum(until(total, step), total % 1) / divisor
    return jnp.minimum(as_float(step), total // 1) / divisor, select(total > 0, remaining, 1.0)


def _geometric(lr: Scalar, gamma: Scalar, exponent: Schedule) -> Curve:
    lr, gamma = check_rate(lr), check_rate(gamma, "gamma")
    return Curve(
        lambda step: lr * power(gamma, exponent(step)),
        growth=lambda since, step: power(gamma, exponent(step) - jnp.maximum(exponent(since), 0)),
    )


def scaled(lr: Scalar, factor: Schedule) -> Curve:
    lr = check_rate(lr)

    def growth(since: jax.Array, step: jax.Array) -> jax.Array:
        before = jnp.where(since < 0, 1, factor(since))
        return jnp.where(before == 0, 1, factor(step) / before)

    return Curve(lambda step: lr * factor(step), growth=growth)
