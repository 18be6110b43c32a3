"""torch's schedulers that also cycle the momentum."""

import itertools
import math
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp

from functrain._core import checks
from functrain._core.numerics import select
from functrain._core.types import Scalar, Schedule
from functrain.schedules._annealing import annealing
from functrain.schedules._described import Curve, schedule_factory
from functrain.schedules._functions import as_schedule
from functrain.schedules._steps import (
    as_float,
    between,
    check_length,
    check_rate,
    phase,
    power,
    until,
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

    >>> [round(float(one_cycle_lr(1.0, 10)(step)), 6) for step in (0, 1, 2, 9)]
    [0.04, 0.52, 1.0, 4e-06]
    """
    if total_steps is None:
        if epochs is None or steps_per_epoch is None:
            raise ValueError("one_cycle_lr needs total_steps, or both epochs and steps_per_epoch")
        per_epoch = checks.integer("steps_per_epoch", steps_per_epoch, at_least=1)
        total_steps = checks.integer("epochs", epochs, at_least=1) * per_epoch
    total, shape = (
        checks.integer("total_steps", total_steps, at_least=1),
        annealing(anneal_strategy),
    )
    rise = checks.number("pct_start", pct_start, at_least=0, at_most=1) * total - 1
    peak = check_rate(max_lr, "max_lr")
    first = peak / checks.number("div_factor", div_factor, above=0)
    last = first / checks.number("final_div_factor", final_div_factor, above=0)
    low, high = _check_momenta(base_momentum, max_momentum)
    turns = [0, rise, 2 * rise, total - 1] if three_phase else [0, rise, total - 1]

    def through(values: list[Scalar]) -> Schedule:
        def value_at(step: jax.Array) -> jax.Array:
            pieces = []
            for (begin, end), pair in zip(
                itertools.pairwise(turns), itertools.pairwise(values), strict=True
            ):
                remaining = until(end, step) / select(end == begin, math.inf, end - begin)
                pieces.append(between(*pair, shape(remaining)))
            within = [until(end, step) >= 0 for end in (*turns[1:-1], total)]
            return jnp.select(within, pieces, as_float(values[-1]))

        return value_at

    rates = [first, peak, first, last] if three_phase else [first, peak, last]
    momenta = [high, low, high, high][: len(turns)]
    return Curve(through(rates), through(momenta) if cycle_momentum else None)


@schedule_factory
def cyclic_lr(
    base_lr: Scalar,
    max_lr: Scalar,
    step_size_up: Scalar = 2000,
    step_size_down: Scalar | None = None,
    mode: Literal["triangular", "triangular2", "exp_range"] = "triangular",
    gamma: Scalar = 1.0,
    scale_fn: Callable[[Any], Any] | None = None,
    scale_mode: Literal["cycle", "iterations"] = "cycle",
    cycle_momentum: bool = True,
    base_momentum: Scalar = 0.8,
    max_momentum: Scalar = 0.9,
    *,
    total_steps: int | None = None,
) -> Schedule:
    """`CyclicLR`: triangles from `base_lr` up to `max_lr` and back.

    `"triangular2"` halves the height each cycle, and `"exp_range"` multiplies it by `gamma**step`.
    A `scale_fn` of the cycle, from 1, or of the step replaces `mode`; with `total_steps` it may be
    any Python function, as for `lambda_lr`. The momentum is cycled as in `one_cycle_lr`.

    >>> cyclic_lr(0.0, 1.0, 2, mode="triangular2")(jnp.arange(8)).tolist()
    [0.0, 0.5, 1.0, 0.5, 0.0, 0.25, 0.5, 0.25]
    """
    bottom, top = check_rate(base_lr, "base_lr"), check_rate(max_lr, "max_lr")
    up = checks.number("step_size_up", step_size_up, above=0)
    down = up if step_size_down is None else check_length("step_size_down", step_size_down)
    low, high = _check_momenta(base_momentum, max_momentum)
    gamma = check_rate(gamma, "gamma")
    checks.one_of("scale_mode", scale_mode, ("cycle", "iterations"))
    if scale_fn is None:
        checks.one_of("mode", mode, ("triangular", "triangular2", "exp_range"))
    elif scale_mode == "cycle":
        cycles = None if total_steps is None else int(total_steps // (up + down))
        scale_fn = as_schedule("scale_fn", scale_fn, cycles, first=1)
    else:
        scale_fn = as_schedule("scale_fn", scale_fn, total_steps)

    def height(step: jax.Array) -> jax.Array:
        cycle, elapsed, length = phase(step, up + down)
        summit = length * up / (up + down)
        falling = until(length, elapsed) / select(down > 0, length - summit, 1)
        triangle = jnp.where(until(summit, elapsed) >= 0, as_float(elapsed) / summit, falling)
        if scale_fn is not None:
            return triangle * as_float(scale_fn(cycle + 1 if scale_mode == "cycle" else step))
        if mode == "triangular":
            return triangle
        return triangle * (power(0.5, cycle) if mode == "triangular2" else power(gamma, step))

    return Curve(
        lambda step: between(top, bottom, height(step)),
        (lambda step: between(low, high, height(step))) if cycle_momentum else None,
    )


def _check_momenta(base: Scalar, most: Scalar) -> tuple[Scalar, Scalar]:
    low = checks.number("base_momentum", base, at_least=0, below=1)
    return low, checks.number("max_momentum", most, at_least=0, below=1)
