"""torch's schedulers that multiply the rate by a factor."""

import warnings
from collections.abc import Iterable

import jax
import jax.numpy as jnp

from functrain._core import checks
from functrain._core.arithmetic import select
from functrain._core.types import Scalar, Schedule
from functrain.schedules._described import ScheduleValues, schedule_factory
from functrain.schedules._steps import (
    NEVER,
    Factor,
    Shares,
    as_float,
    check_fixed_length,
    check_length,
    check_rate,
    count_reached,
    polynomial_fall,
    power,
    until,
    whole_periods,
)


@schedule_factory
def step_lr(lr: Scalar, step_size: float, gamma: Scalar = 0.1) -> Schedule:
    """`StepLR`: `lr * gamma**(step // step_size)`.

    Args:
        lr: The rate at step 0.
        step_size: The steps between decays. As in torch, a fractional size decays only at its
            whole multiples: 2.5 acts as 5.
        gamma: What each decay multiplies the rate by.

    >>> step_lr(1.0, 2, 0.5)(jnp.arange(5)).tolist()
    [1.0, 1.0, 0.5, 0.5, 0.25]
    """
    size = check_fixed_length("step_size", step_size)
    if size == 0:
        raise ValueError(f"step_size must be at least 1, got {step_size}")
    period, parts = size.as_integer_ratio()
    if parts > 1:
        _warn_of_fraction("step_size", size, f"the rate decays only every {period} steps")
    return _geometric(lr, gamma, lambda step: whole_periods(step, period))


@schedule_factory
def multi_step_lr(lr: Scalar, milestones: Iterable[float], gamma: Scalar = 0.1) -> Schedule:
    """`MultiStepLR`: `lr` times `gamma` once for each milestone that `step` has reached.

    Args:
        lr: The rate before the first milestone.
        milestones: The steps at which the rate decays, in any order. One that is listed twice
            counts twice. As in torch, a fractional one is never reached.
        gamma: What each decay multiplies the rate by.

    >>> multi_step_lr(1.0, [1, 3], 0.5)(jnp.arange(4)).tolist()
    [1.0, 0.5, 0.5, 0.25]
    """
    whole_milestones = []
    for milestone in check_milestones(milestones):
        if milestone % 1:
            _warn_of_fraction("the milestone", milestone, "the rate does not decay there")
        else:
            whole_milestones.append(int(milestone))
    return _geometric(lr, gamma, lambda step: count_reached(whole_milestones, step))


@schedule_factory
def exponential_lr(lr: Scalar, gamma: Scalar) -> Schedule:
    """`ExponentialLR`: `lr * gamma**step`.

    Args:
        lr: The rate at step 0.
        gamma: What each step multiplies the rate by.

    >>> exponential_lr(1.0, 0.5)(jnp.arange(3)).tolist()
    [1.0, 0.5, 0.25]
    """
    return _geometric(lr, gamma, lambda step: step)


@schedule_factory
def constant_lr(lr: Scalar, factor: Scalar = 1 / 3, total_iters: float = 5) -> Schedule:
    """`ConstantLR`: `lr * factor` before step `total_iters`, then `lr`.

    Args:
        lr: The rate from step `total_iters` on.
        factor: The share of `lr` to use until then, from 0 to 1.
        total_iters: The first step at the full rate. As in torch, 0 or a fraction never comes.

    >>> constant_lr(1.0, 0.5, 2)(jnp.arange(3)).tolist()
    [0.5, 0.5, 1.0]
    """
    factor = checks.number("factor", factor, at_least=0, at_most=1)
    end = check_fixed_length("total_iters", total_iters)
    if end % 1:
        _warn_of_fraction("total_iters", end, "the factor applies for ever")
    if end % 1 or end == 0:
        end = NEVER
    return scaled(lr, lambda step: jnp.where(until(end, step) > 0, as_float(factor), 1))


@schedule_factory
def linear_lr(
    lr: Scalar, start_factor: Scalar = 1 / 3, end_factor: Scalar = 1.0, total_iters: Scalar = 5
) -> Schedule:
    """`LinearLR`: `lr` times a factor that goes from `start_factor` to `end_factor`, and stays.

    Args:
        lr: The rate that the factor multiplies.
        start_factor: The factor at step 0, above 0 and at most 1.
        end_factor: The factor from step `total_iters` on, from 0 to 1.
        total_iters: The length of the line, in steps.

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

    Args:
        lr: The rate at step 0.
        total_iters: The length of the decay, in steps.
        power: The degree of the polynomial.

    >>> polynomial_lr(1.0, 2, 2.0)(jnp.arange(4)).tolist()
    [1.0, 0.25, 0.0, 0.0]
    """
    total = check_length("total_iters", total_iters)
    power = checks.number("power", power, at_least=0)

    def factor(step: jax.Array) -> jax.Array:
        done, remaining = _progress(total, step)
        return polynomial_fall(done, remaining, power)

    return scaled(lr, factor)


def check_milestones(milestones: Iterable[float]) -> list[float]:
    if not isinstance(milestones, Iterable):
        raise TypeError(f"milestones must be a list of steps, got {milestones!r}")
    return [check_fixed_length("milestones", milestone) for milestone in milestones]


def scaled(lr: Scalar, factor: Schedule) -> ScheduleValues:
    """`lr * factor(step)`, as a schedule that can be chained."""
    lr = check_rate(lr)

    def growth(since: jax.Array, step: jax.Array) -> Factor:
        before = jnp.where(since < 0, 1, factor(since))
        return Factor(jnp.where(before == 0, 1, factor(step) / before))

    return ScheduleValues(lambda step: lr * factor(step), growth=growth)


def _geometric(lr: Scalar, gamma: Scalar, decays: Schedule) -> ScheduleValues:
    """`lr * gamma**decays(step)`, as a schedule that can be chained."""
    lr, gamma = check_rate(lr), check_rate(gamma, "gamma")

    def growth(since: jax.Array, step: jax.Array) -> Factor:
        return power(gamma, decays(step) - jnp.maximum(decays(since), 0))

    return ScheduleValues(lambda step: power(gamma, decays(step)).of(lr), growth=growth)


def _progress(total: Scalar, step: jax.Array) -> Shares:
    """torch stops at the last whole step within `total`, and never starts if that is 0."""
    divisor = select(total > 0, total, 1)
    done = jnp.minimum(as_float(step), total // 1) / divisor
    remaining = jnp.maximum(until(total, step), total % 1) / divisor
    return Shares(done, select(total > 0, remaining, 1.0))


def _warn_of_fraction(name: str, value: float, effect: str) -> None:
    warnings.warn(
        f"{name} {value} is not a whole number, so {effect}, as in torch. Round it if that is "
        "not what you mean.",
        stacklevel=4,  # past the factory and its decorator
    )
