"""torch's schedulers that also cycle the momentum."""

from fractions import Fraction
from typing import Literal

import jax
import jax.numpy as jnp

from functrain._core import checks
from functrain._core.arithmetic import select
from functrain._core.types import Scalar, Schedule
from functrain.schedules._annealing import anneal, check_strategy
from functrain.schedules._described import ScheduleValues, schedule_factory
from functrain.schedules._functions import as_schedule
from functrain.schedules._steps import (
    LAST_STEP,
    Period,
    Shares,
    as_float,
    as_period,
    between,
    check_length,
    check_rate,
    power,
    progress_in_period,
    until,
    whole_periods,
)


@schedule_factory
def one_cycle_lr(
    max_lr: Scalar,
    total_steps: int | None = None,
    epochs: int | None = None,
    steps_per_epoch: int | None = None,
    pct_start: float = 0.3,
    anneal_strategy: Literal["cos", "linear"] = "cos",
    cycle_momentum: bool = True,
    base_momentum: Scalar = 0.85,
    max_momentum: Scalar = 0.95,
    div_factor: Scalar = 25.0,
    final_div_factor: Scalar = 1e4,
    three_phase: bool = False,
) -> Schedule:
    """`OneCycleLR`: up from `max_lr / div_factor`, then down to that over `final_div_factor`.

    The momentum goes the other way. As in torch, an optimizer given this schedule takes it in place
    of its own momentum or first beta, unless `cycle_momentum` is false. After `total_steps`, where
    torch raises, the last values hold.

    Args:
        max_lr: The rate at the peak.
        total_steps: The length of the cycle.
        epochs: With `steps_per_epoch`, another way to give `total_steps`.
        steps_per_epoch: The updates in one epoch.
        pct_start: The share of the cycle in which the rate rises.
        anneal_strategy: Whether each phase follows half a cosine or a line.
        cycle_momentum: Whether the schedule sets the optimizer's momentum too.
        base_momentum: The momentum at the peak.
        max_momentum: The momentum at the start and at the end.
        div_factor: `max_lr` over the first rate.
        final_div_factor: The first rate over the last.
        three_phase: Whether the rate falls back to the first as fast as it rose, and only then
            goes on to the last.

    >>> [round(float(one_cycle_lr(1.0, 10)(step)), 6) for step in (0, 1, 2, 9)]
    [0.04, 0.52, 1.0, 4e-06]
    """
    if total_steps is None:
        if epochs is None or steps_per_epoch is None:
            raise ValueError("one_cycle_lr needs total_steps, or both epochs and steps_per_epoch")
        per_epoch = checks.integer("steps_per_epoch", steps_per_epoch, at_least=1)
        total_steps = checks.integer("epochs", epochs, at_least=1) * per_epoch
    total = float(checks.integer("total_steps", total_steps, at_least=1))
    check_strategy(anneal_strategy)
    peak_step = checks.number("pct_start", pct_start, at_least=0, at_most=1) * total - 1
    peak = check_rate(max_lr, "max_lr")
    first = peak / checks.number("div_factor", div_factor, above=0, finite=False)
    last = first / checks.number("final_div_factor", final_div_factor, above=0, finite=False)
    low, high = _check_momenta(base_momentum, max_momentum)

    if three_phase:
        steps = [0.0, peak_step, 2 * peak_step, total - 1]
        rates, momenta = [first, peak, first, last], [high, low, high, high]
    else:
        steps = [0.0, peak_step, total - 1]
        rates, momenta = [first, peak, last], [high, low, high]
    rate = _through(steps, rates, anneal_strategy)
    momentum = _through(steps, momenta, anneal_strategy)
    return ScheduleValues(rate, momentum if cycle_momentum else None)


def _through(steps: list[Scalar], values: list[Scalar], strategy: str) -> Schedule:
    """The phases of one cycle, which anneal from each of `values` at its step to the next."""
    # torch lets the last phase run one step past its end.
    last_steps = [*steps[1:-1], steps[-1] + 1]

    def value_at(step: jax.Array) -> jax.Array:
        value = as_float(values[-1])
        for phase in reversed(range(len(last_steps))):
            progress = _progress_between(steps[phase], steps[phase + 1], step)
            annealed = anneal(values[phase], values[phase + 1], progress, strategy)
            value = jnp.where(until(last_steps[phase], step) >= 0, annealed, value)
        return value

    return value_at


def _progress_between(begin: Scalar, end: Scalar, step: jax.Array) -> Shares:
    """A phase of no length, for which torch divides by zero, is over at once."""
    is_empty = end == begin
    length = select(is_empty, 1.0, end - begin)
    done = jnp.where(is_empty, 1, -until(begin, step) / length)
    remaining = jnp.where(is_empty, 0, until(end, step) / length)
    return Shares(done, remaining)


@schedule_factory
def cyclic_lr(
    base_lr: Scalar,
    max_lr: Scalar,
    step_size_up: Scalar = 2000,
    step_size_down: Scalar | None = None,
    mode: Literal["triangular", "triangular2", "exp_range"] = "triangular",
    gamma: Scalar = 1.0,
    scale_fn: Schedule | None = None,
    scale_mode: Literal["cycle", "iterations"] = "cycle",
    cycle_momentum: bool = True,
    base_momentum: Scalar = 0.8,
    max_momentum: Scalar = 0.9,
    *,
    total_steps: int | None = None,
) -> Schedule:
    """`CyclicLR`: triangles from `base_lr` up to `max_lr` and back.

    The momentum is cycled as in `one_cycle_lr`.

    Args:
        base_lr: The rate at the start and at the end of each cycle.
        max_lr: The rate at the top of a triangle of full height.
        step_size_up: The steps in which the rate rises.
        step_size_down: The steps in which it falls. By default, as many.
        mode: `"triangular"` keeps the height, `"triangular2"` halves it each cycle, and
            `"exp_range"` multiplies it by `gamma**step`.
        gamma: The decay of `"exp_range"`.
        scale_fn: A function that gives the share of the full height, in place of `mode`.
        scale_mode: Whether `scale_fn` takes the number of the cycle, from 1, or the step.
        cycle_momentum: Whether the schedule sets the optimizer's momentum too.
        base_momentum: The momentum at the top of a triangle of full height.
        max_momentum: The momentum at the start and at the end of each cycle.
        total_steps: With it, `scale_fn` may be any Python function, as for `lambda_lr`.

    >>> cyclic_lr(0.0, 1.0, 2, mode="triangular2")(jnp.arange(8)).tolist()
    [0.0, 0.5, 1.0, 0.5, 0.0, 0.25, 0.5, 0.25]
    """
    bottom, top = check_rate(base_lr, "base_lr"), check_rate(max_lr, "max_lr")
    checks.number("step_size_up", step_size_up, above=0)
    up = check_length("step_size_up", step_size_up)
    down = up if step_size_down is None else check_length("step_size_down", step_size_down)
    low, high = _check_momenta(base_momentum, max_momentum)
    gamma = check_rate(gamma, "gamma")
    checks.one_of("scale_mode", scale_mode, ("cycle", "iterations"))
    if scale_fn is None:
        checks.one_of("mode", mode, ("triangular", "triangular2", "exp_range"))
    elif scale_mode == "cycle":
        cycles = None if total_steps is None else int(total_steps / (up + down))
        scale_fn = as_schedule("scale_fn", scale_fn, cycles, first=1)
    else:
        scale_fn = as_schedule("scale_fn", scale_fn, total_steps)

    period = as_period(up + down)

    def height(step: jax.Array) -> jax.Array:
        done, remaining = progress_in_period(step, period)
        rising = done * ((up + down) / up)
        falling = remaining * ((up + down) / select(down > 0, down, 1))
        triangle = select(down > 0, jnp.minimum(rising, falling), rising)
        if scale_fn is not None and scale_mode == "iterations":
            return triangle * as_float(scale_fn(step))
        if scale_fn is not None:
            return triangle * as_float(scale_fn(_cycles_before(step, period, done) + 1))
        if mode == "triangular2":
            return power(0.5, _cycles_before(step, period, done)).of(triangle)
        if mode == "exp_range":
            return power(gamma, step).of(triangle)
        return triangle

    def rate(step: jax.Array) -> jax.Array:
        return between(top, bottom, height(step))

    def momentum(step: jax.Array) -> jax.Array:
        return between(low, high, height(step))

    return ScheduleValues(rate, momentum if cycle_momentum else None)


def _cycles_before(step: jax.Array, period: Period, done: jax.Array) -> jax.Array:
    """The whole cycles before `step`, given the share of its own cycle that is `done`."""
    if isinstance(period, Fraction) and period.denominator == 1:
        cycles = whole_periods(step, period.numerator)
    else:
        length = float(period) if isinstance(period, Fraction) else period
        cycles = jnp.round(as_float(step) / length - done)
    return jnp.minimum(cycles.astype(jnp.int32), LAST_STEP - 1)  # leaves room to count from 1


def _check_momenta(base_momentum: Scalar, max_momentum: Scalar) -> tuple[Scalar, Scalar]:
    return check_rate(base_momentum, "base_momentum"), check_rate(max_momentum, "max_momentum")
