"""Schedules made of other schedules."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from functrain._core import checks
from functrain._core.arithmetic import is_zero
from functrain._core.types import Scalar, Schedule
from functrain.schedules._described import Described, ScheduleValues, schedule_factory
from functrain.schedules._factors import check_milestones, constant_lr
from functrain.schedules._steps import (
    LAST_STEP,
    NEVER,
    Factor,
    as_float,
    check_fixed_length,
    whole_periods,
)


@schedule_factory
def sequential_lr(schedules: Sequence[Schedule], milestones: Sequence[int]) -> Schedule:
    """`SequentialLR`: at each milestone the next schedule starts, from its own step 0 and rate.

    Args:
        schedules: The pieces, in the order in which they run. As in torch, `multiplicative_lr` and
            `swa_lr` go on from the piece before, so their `lr` must be its last rate.
        milestones: The step at which each piece after the first starts, in rising order.

    >>> from functrain.schedules import constant_lr, exponential_lr
    >>> pieces = [constant_lr(1.0, 0.25), exponential_lr(1.0, 0.5)]
    >>> sequential_lr(pieces, [2])(jnp.arange(4)).tolist()
    [0.25, 0.25, 1.0, 0.5]
    """
    pieces = _check_schedules(schedules)
    starts = [0]
    for milestone in check_milestones(milestones):
        starts.append(checks.integer("milestones", milestone))
    if len(starts) != len(pieces) or starts != sorted(starts):
        raise ValueError(
            f"milestones must be {len(pieces) - 1} rising steps for {len(pieces)} schedules, "
            f"got {milestones}"
        )

    rates: list[tuple[Schedule, range]] = []
    momenta = []
    for piece, start, end in zip(pieces, starts, [*starts[1:], LAST_STEP + 1], strict=True):
        steps = range(start, min(end, LAST_STEP + 1))
        if start and steps:
            _check_goes_on(piece, _joined(rates), start)
        rates.append((_as_started_late(piece) if start else piece, steps))
        momentum = getattr(piece, "momentum", None)
        if momentum is not None:
            momenta.append((momentum, steps))
    return ScheduleValues(_joined(rates), _joined(momenta) if momenta else None)


def _joined(pieces: list[tuple[Schedule, range]]) -> Schedule:
    """Each schedule over its steps. Its last value holds until another one starts."""

    def value_at(step: jax.Array) -> jax.Array:
        # Before any of them starts, torch has the momentum that the last one set when it was made.
        last_made, _ = pieces[-1]
        value = as_float(last_made(jnp.zeros_like(step)))
        for schedule, steps in pieces:
            if steps:
                own_step = jnp.clip(step, steps[0], steps[-1]) - steps[0]
                value = jnp.where(step >= steps[0], as_float(schedule(own_step)), value)
        return value

    return value_at


def _check_goes_on(piece: Schedule, before: Schedule, milestone: int) -> None:
    if not isinstance(piece, Described) or piece._name not in ("multiplicative_lr", "swa_lr"):
        return
    with jax.ensure_compile_time_eval():
        given, reached = piece._arguments["lr"], before(jnp.asarray(milestone - 1))
    if isinstance(given, jax.core.Tracer) or isinstance(reached, jax.core.Tracer):
        return
    if not math.isclose(given, reached, rel_tol=1e-5):
        raise ValueError(
            f"in torch, {piece._name} goes on from the rate before the milestone {milestone}. So "
            f"give it lr={float(reached):.7g}, not {given}. To jump to that rate all the same, "
            "pass the piece as `lambda step: piece(step)`."
        )


def _as_started_late(piece: Schedule) -> Schedule:
    """What torch makes of a scheduler that starts at a milestone."""
    if not isinstance(piece, Described):
        return piece
    if piece._name == "constant_lr" and piece._arguments.get("total_iters") == 0:
        return constant_lr(piece._arguments["lr"], factor=1.0)  # by itself, it would never end
    if piece._name == "multiplicative_lr":  # which multiplies at its step 0 too
        first_factor = float(piece._arguments["lr_lambda"](0))
        return lambda step: first_factor * piece(step)
    return piece


@schedule_factory
def chained_scheduler(schedules: Sequence[Schedule]) -> Schedule:
    """`ChainedScheduler`: their common `lr` times the factor of each schedule.

    Args:
        schedules: Any of `step_lr`, `multi_step_lr`, `exponential_lr`, `constant_lr`, `linear_lr`,
            `polynomial_lr`, `multiplicative_lr` and other chains, and one `cosine_annealing_lr`
            without a floor. With any other, torch's chain is no product, and it is refused.

    >>> from functrain.schedules import constant_lr, exponential_lr
    >>> chain = chained_scheduler([constant_lr(1.0, 0.25, 2), exponential_lr(1.0, 0.5)])
    >>> chain(jnp.arange(4)).tolist()
    [0.25, 0.125, 0.25, 0.125]
    """
    links = _links(schedules)
    cosine = None
    before_cosine, after_cosine = [], []
    for link in links:
        if cosine is None and _is_plain_cosine(link):
            cosine = link
        elif link._curve.growth is None:
            raise _cannot_chain(link)
        elif cosine is None:
            before_cosine.append(link._curve.growth)
        else:
            after_cosine.append(link._curve.growth)
    lr = _common_rate(links)
    half_period = NEVER
    if cosine is not None:
        half_period = check_fixed_length("T_max in a chain", cosine._arguments["T_max"])

    def value_at(step: jax.Array) -> jax.Array:
        # Where the cosine touches 0 the rate forgets the other factors. torch starts over on the
        # next step, on which the links before the cosine still multiply that 0.
        zero = _last_zero_before(step, half_period)
        restart = jnp.where(zero < 0, -1, zero + 1)
        product = Factor(1.0)
        for growth in before_cosine:
            product = product.times(growth(restart, step))
        for growth in after_cosine:
            product = product.times(growth(zero, step))
        return product.of(lr if cosine is None else cosine(step))

    return value_at


def _last_zero_before(step: jax.Array, half_period: float) -> jax.Array:
    """The last earlier step at which a cosine was 0, or -1 if there is none."""
    if half_period % 1 or half_period >= LAST_STEP:
        return jnp.full_like(step, -1)
    first_zero, period = int(half_period), 2 * int(half_period)
    later_zeros = whole_periods(step - 1 - first_zero, period)
    return jnp.where(step > first_zero, first_zero + later_zeros * min(period, LAST_STEP), -1)


def _links(schedules: Sequence[Schedule]) -> list[Described]:
    """`schedules`, with each inner chain replaced by its own links."""
    links = []
    for schedule in _check_schedules(schedules):
        if not isinstance(schedule, Described):
            raise _cannot_chain(schedule)
        if schedule._name == "chained_scheduler":
            links.extend(_links(schedule._arguments["schedules"]))
        else:
            links.append(schedule)
    return links


def _cannot_chain(schedule: Schedule) -> ValueError:
    return ValueError(
        f"chained_scheduler cannot take {schedule!r}: with it, torch's chain is not a product "
        "of factors. Tabulate the rates with lambda_lr instead."
    )


def _common_rate(links: list[Described]) -> Scalar:
    rates: list[Scalar] = [link._arguments["lr"] for link in links]
    known = {float(rate) for rate in rates if not isinstance(rate, jax.core.Tracer)}
    if len(known) > 1:
        raise ValueError(f"chained schedules must share one lr, got {rates}")
    return as_float(rates[0])


def _is_plain_cosine(link: Described) -> bool:
    return link._name == "cosine_annealing_lr" and is_zero(link._arguments.get("eta_min", 0))


def _check_schedules(schedules: Sequence[Schedule]) -> list[Schedule]:
    if not isinstance(schedules, Sequence) or not schedules:
        raise ValueError(f"schedules must be a list of at least one schedule, got {schedules!r}")
    for index, schedule in enumerate(schedules):
        checks.function(f"schedules[{index}]", schedule)
    return list(schedules)
