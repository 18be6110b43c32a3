"""Schedules made of other schedules."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from functrain._core import checks
from functrain._core.numerics import is_zero
from functrain._core.types import Schedule
from functrain.schedules._described import Curve, Described, base_rate, schedule_factory
from functrain.schedules._factors import check_milestones
from functrain.schedules._steps import (
    LAST_STEP,
    as_float,
)


@schedule_factory
def sequential_lr(schedules: Sequence[Schedule], milestones: Sequence[int]) -> Schedule:
    """`SequentialLR`: at each milestone the next schedule starts, from its own step 0 and rate.

    >>> from functrain.schedules import constant_lr, exponential_lr
    >>> pieces = [constant_lr(1.0, 0.25), exponential_lr(1.0, 0.5)]
    >>> sequential_lr(pieces, [2])(jnp.arange(4)).tolist()
    [0.25, 0.25, 1.0, 0.5]
    """
    pieces, starts = _check_schedules(schedules), [0, *check_milestones(milestones)]
    if len(starts) != len(pieces) or starts != sorted(starts):
        raise ValueError(
            f"milestones must be {len(pieces) - 1} rising steps for {len(pieces)} schedules, "
            f"got {milestones}"
        )

    def joined(curves: dict[int, Schedule]) -> Schedule:
        """Each piece holds its last value until the next of `curves` starts."""

        def value_at(step: jax.Array) -> jax.Array:
            value = as_float(curves[max(curves)](jnp.zeros_like(step)))
            for index, curve in curves.items():
                last = [*starts, LAST_STEP][index + 1] - 1
                own_step = jnp.maximum(jnp.minimum(step, last) - starts[index], 0)
                value = jnp.where(step >= starts[index], as_float(curve(own_step)), value)
            return value

        return value_at

    momenta = {i: m for i, piece in enumerate(pieces) if (m := getattr(piece, "momentum", None))}
    return Curve(joined(dict(enumerate(pieces))), joined(momenta) if momenta else None)


@schedule_factory
def chained_scheduler(schedules: Sequence[Schedule]) -> Schedule:
    """`ChainedScheduler`: their common `lr` times the factor of each schedule.

    It takes `step_lr`, `multi_step_lr`, `exponential_lr`, `constant_lr`, `linear_lr`,
    `polynomial_lr`, `multiplicative_lr`, and one `cosine_annealing_lr` without a floor. With any
    other, torch's chain is no product, and it is refused.

    >>> from functrain.schedules import constant_lr, exponential_lr
    >>> chain = chained_scheduler([constant_lr(1.0, 0.25, 2), exponential_lr(1.0, 0.5)])
    >>> chain(jnp.arange(4)).tolist()
    [0.25, 0.125, 0.25, 0.125]
    """
    links: list[Any] = _check_schedules(schedules)
    cosine = next(filter(_is_plain_cosine, links), None)
    at = links.index(cosine) if cosine else len(links)
    for index, link in enumerate(links):
        if index != at and not (isinstance(link, Described) and link._curve.growth):
            raise ValueError(
                f"chained_scheduler cannot take {link!r}: with it, torch's chain is not a product "
                "of factors. Tabulate the rates with lambda_lr instead."
            )
    rates = [base_rate(link) for link in links]
    if len({float(rate) for rate in rates if not isinstance(rate, jax.core.Tracer)}) > 1:
        raise ValueError(f"chained schedules must share one lr, got {rates}")

    def value_at(step: jax.Array) -> jax.Array:
        value, since = as_float(rates[0]), [jnp.full_like(step, -1)] * 2
        if cosine:
            # Where the cosine touches 0 the rate forgets the other factors, and torch starts over.
            half = checks.integer("T_max in a chain", cosine._arguments["T_max"], at_least=1)
            zero = step - 1 - (step - 1 - half) % (2 * half)
            value, since = cosine(step), [jnp.where(zero < 0, -1, zero + late) for late in (1, 0)]
        for index, link in enumerate(links):
            if index != at:
                value *= link._curve.growth(since[index > at], step)
        return value

    return value_at


def _is_plain_cosine(link: Any) -> bool:
    is_cosine = isinstance(link, Described) and link._name == "cosine_annealing_lr"
    return is_cosine and is_zero(link._arguments.get("eta_min", 0))


def _check_schedules(schedules: Sequence[Schedule]) -> list[Schedule]:
    if not isinstance(schedules, Sequence) or not schedules:
        raise ValueError(f"schedules must be a list of at least one schedule, got {schedules!r}")
    for index, schedule in enumerate(schedules):
        checks.function(f"schedules[{index}]", schedule)
    return list(schedules)
