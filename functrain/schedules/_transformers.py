"""The schedules of `transformers.get_scheduler`, by name."""

import inspect
import math
import warnings
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from functrain._core import checks
from functrain._core.arithmetic import is_zero
from functrain._core.types import Scalar, Schedule
from functrain.schedules._described import schedule_factory
from functrain.schedules._steps import (
    LAST_STEP,
    Period,
    as_float,
    as_fraction,
    as_period,
    between,
    check_fixed_length,
    check_length,
    check_rate,
    cosine_fall,
    cosine_wave,
    polynomial_fall,
    progress_in_period,
    until,
)
from functrain.schedules._warmup import linear_warmup_decay


@schedule_factory
def from_transformers(
    name: str,
    lr: Scalar,
    num_warmup_steps: float | None = None,
    num_training_steps: float | None = None,
    **kwargs: Scalar | str | None,
) -> Schedule:
    """The schedule that `transformers.get_scheduler` makes for `name`.

    Args:
        name: A name such as `"linear"` or `"cosine"`, or a `transformers.SchedulerType`.
        lr: The rate at the end of the warm-up.
        num_warmup_steps: The length of the warm-up. Every schedule but `"constant"` needs it.
        num_training_steps: The length of the run with its warm-up, for those that end there.
        **kwargs: Its `scheduler_specific_kwargs`, such as `num_cycles` or `min_lr`.

    >>> from_transformers("constant_with_warmup", 1.0, 2)(jnp.arange(4)).tolist()
    [0.0, 0.5, 1.0, 1.0]
    """
    name = getattr(name, "value", name)  # a SchedulerType
    if name in ("reduce_lr_on_plateau", "greedy"):
        raise ValueError(
            f"{name!r} follows a metric, so it is no function of the step. "
            "See schedules.reduce_lr_on_plateau."
        )
    checks.one_of("name", name, _FACTORS)
    build, lr = _FACTORS[name], check_rate(lr)
    if kwargs and name in ("constant", "constant_with_warmup"):
        warnings.warn(f"{name!r} ignores {', '.join(kwargs)}, as in transformers", stacklevel=3)
        kwargs = {}

    signature = inspect.signature(build)
    lengths = {"num_warmup_steps": num_warmup_steps, "num_training_steps": num_training_steps}
    for argument, length in lengths.items():
        if argument in signature.parameters and length is not None:
            kwargs[argument] = check_length(argument, length)
    try:
        signature.bind(lr, **kwargs)
    except TypeError as error:
        raise TypeError(f"the schedule {name!r}: {error}") from None
    factor = build(lr, **kwargs)
    return lambda step: lr * factor(step)


def _with_warmup(warmup: float, factor: Schedule, rising: Schedule | None = None) -> Schedule:
    """`rising` before step `warmup`, by default a line from 0, and `factor` from there on."""

    def value_at(step: jax.Array) -> jax.Array:
        early = as_float(step) / max(warmup, 1) if rising is None else rising(step)
        return jnp.where(until(warmup, step) > 0, early, factor(step))

    return value_at


def _period(length: float, cycles: Scalar) -> Period:
    if isinstance(cycles, jax.core.Tracer):
        return as_float(length / cycles)
    return as_fraction(length) / as_fraction(cycles)


def _wave(start: float, length: float, cycles: Scalar, floor: Scalar) -> Schedule:
    """`cycles` whole cosines between 1 and `floor`, in the `length` steps after `start`."""
    cycles = checks.number("num_cycles", cycles, at_least=0)
    if is_zero(cycles):
        return _one
    period, origin = _period(max(length, 1), cycles), as_period(start)
    return lambda step: between(1.0, floor, cosine_wave(step, period, origin))


def _floor(lr: Scalar, min_lr: Scalar | None, min_lr_rate: Scalar | None) -> Scalar:
    """The lowest rate as a share of `lr`."""
    if min_lr is None and min_lr_rate is not None:
        return check_rate(min_lr_rate, "min_lr_rate")
    if min_lr is not None and min_lr_rate is None:
        checks.number("lr", lr, above=0)
        return check_rate(min_lr, "min_lr") / lr
    raise ValueError(f"give one of min_lr and min_lr_rate, got {min_lr} and {min_lr_rate}")


def _one(step: jax.Array) -> float:
    return 1.0


def _constant(lr: Scalar) -> Schedule:
    return _one


def _constant_with_warmup(lr: Scalar, num_warmup_steps: float) -> Schedule:
    return _with_warmup(num_warmup_steps, _one)


def _linear(lr: Scalar, num_warmup_steps: float, num_training_steps: float) -> Schedule:
    return linear_warmup_decay(1.0, num_warmup_steps, num_training_steps)


def _cosine(
    lr: Scalar, num_warmup_steps: float, num_training_steps: float, num_cycles: float = 0.5
) -> Schedule:
    return _cosine_with_min_lr(lr, num_warmup_steps, num_training_steps, num_cycles, min_lr_rate=0)


def _cosine_with_min_lr(
    lr: Scalar,
    num_warmup_steps: float,
    num_training_steps: float,
    num_cycles: float = 0.5,
    min_lr: Scalar | None = None,
    min_lr_rate: Scalar | None = None,
) -> Schedule:
    span, floor = num_training_steps - num_warmup_steps, _floor(lr, min_lr, min_lr_rate)
    return _with_warmup(num_warmup_steps, _wave(num_warmup_steps, span, num_cycles, floor))


def _cosine_warmup_with_min_lr(
    lr: Scalar,
    num_warmup_steps: float,
    num_training_steps: float,
    num_cycles: float = 0.5,
    min_lr: Scalar | None = None,
    min_lr_rate: Scalar | None = None,
    warmup_lr_rate: Scalar | None = None,
) -> Schedule:
    if warmup_lr_rate is not None:
        check_rate(warmup_lr_rate, "warmup_lr_rate")

    def rising(step: jax.Array) -> jax.Array:
        if warmup_lr_rate is None:
            return (as_float(step) + 1) / max(num_warmup_steps, 1)
        return between(1.0, warmup_lr_rate, as_float(step) / max(num_warmup_steps - 1, 1))

    span, floor = num_training_steps - num_warmup_steps, _floor(lr, min_lr, min_lr_rate)
    falling = _wave(num_warmup_steps - 1, span, num_cycles, floor)
    return _with_warmup(num_warmup_steps, falling, rising)


def _cosine_with_restarts(
    lr: Scalar, num_warmup_steps: float, num_training_steps: float, num_cycles: float = 1
) -> Schedule:
    cycles = float(checks.number("num_cycles", num_cycles, at_least=0))
    span = max(num_training_steps - num_warmup_steps, 1)
    end = max(num_training_steps, num_warmup_steps + 1)
    missed = np.array(_missed_restarts(num_warmup_steps, span, cycles), np.int32)

    def factor(step: jax.Array) -> jax.Array:
        is_zero_step = (until(end, step) <= 0) | jnp.isin(step, missed)
        if cycles == 0:
            return jnp.where(is_zero_step, 0, as_float(1))
        progress = progress_in_period(step, _period(span, cycles), as_period(num_warmup_steps))
        return jnp.where(is_zero_step, 0, cosine_fall(progress.remaining))

    return _with_warmup(num_warmup_steps, factor)


def _missed_restarts(warmup: float, span: float, cycles: float) -> list[int]:
    """transformers finds the cycle in floats, and where that rounds down it restarts late."""
    steps = []
    for cycle in range(1, math.ceil(cycles)):
        step = round(warmup + cycle * span / cycles)
        done = cycles * ((step - warmup) / span) % 1
        if done > 1 - 1e-12 and step <= LAST_STEP:
            steps.append(step)
    return steps


def _polynomial(
    lr: Scalar,
    num_warmup_steps: float,
    num_training_steps: float,
    lr_end: float = 1e-7,
    power: float = 1.0,
) -> Schedule:
    checks.number("lr", lr, above=checks.number("lr_end", lr_end, at_least=0))
    degree = checks.number("power", power)
    span = num_training_steps - num_warmup_steps

    def factor(step: jax.Array) -> jax.Array:
        steps_left = until(num_training_steps, step)
        if span == 0:  # transformers divides by zero
            return jnp.full_like(steps_left, lr_end / lr)
        falling = polynomial_fall(-until(num_warmup_steps, step) / span, steps_left / span, degree)
        return between(1.0, lr_end / lr, jnp.where(steps_left < 0, 0, falling))

    return _with_warmup(num_warmup_steps, factor)


def _inverse_sqrt(lr: Scalar, num_warmup_steps: float, timescale: float | None = None) -> Schedule:
    if timescale is None:
        timescale = num_warmup_steps or 10_000
    scale = checks.number("timescale", timescale, above=0)

    def factor(step: jax.Array) -> jax.Array:
        since_warmup = -until(num_warmup_steps, step)
        return jnp.sqrt(scale / (scale + since_warmup))

    return _with_warmup(num_warmup_steps, factor)


def _warmup_stable_decay(
    lr: Scalar,
    num_warmup_steps: float,
    num_decay_steps: float,
    num_training_steps: float | None = None,
    num_stable_steps: float | None = None,
    warmup_type: str = "linear",
    decay_type: str = "cosine",
    min_lr_ratio: Scalar = 0.0,
    num_cycles: float = 0.5,
) -> Schedule:
    for argument, kind in (("warmup_type", warmup_type), ("decay_type", decay_type)):
        checks.one_of(argument, kind, ("linear", "cosine", "1-sqrt"))
    floor = check_rate(min_lr_ratio, "min_lr_ratio")
    decay_steps = check_fixed_length("num_decay_steps", num_decay_steps)
    if num_stable_steps is None:
        if num_training_steps is None:
            raise ValueError("warmup_stable_decay needs num_training_steps or num_stable_steps")
        num_stable_steps = num_training_steps - num_warmup_steps - decay_steps
    start = num_warmup_steps + checks.number("num_stable_steps", num_stable_steps)
    warmup_length, decay_length = max(num_warmup_steps, 1), max(decay_steps, 1)
    cosine = _wave(start, decay_length, num_cycles, floor)

    def rising(step: jax.Array) -> jax.Array:
        done = as_float(step) / warmup_length
        remaining = until(warmup_length, step) / warmup_length
        return between(1.0, floor, _ramp(warmup_type, done, remaining))

    def falling(step: jax.Array) -> jax.Array:
        if decay_type == "cosine":
            return as_float(cosine(step))
        done = -until(start, step) / decay_length
        remaining = until(start + decay_length, step) / decay_length
        return between(1.0, floor, _ramp(decay_type, remaining, done))

    def factor(step: jax.Array) -> jax.Array:
        decayed = jnp.where(until(start + decay_steps, step) > 0, falling(step), floor)
        return jnp.where(until(start, step) > 0, 1, decayed)

    return _with_warmup(num_warmup_steps, factor, rising)


def _ramp(kind: str, share: jax.Array, rest: jax.Array) -> jax.Array:
    """From 0 to 1 as `share` goes from 0 to 1. `rest` is `1 - share`, with all its digits."""
    if kind == "linear":
        return share
    if kind == "cosine":
        return cosine_fall(share)
    return share / (1 + jnp.sqrt(rest))  # 1 - sqrt(rest), without the cancellation


_FACTORS: dict[str, Callable[..., Schedule]] = {
    "constant": _constant,
    "constant_with_warmup": _constant_with_warmup,
    "cosine": _cosine,
    "cosine_warmup_with_min_lr": _cosine_warmup_with_min_lr,
    "cosine_with_min_lr": _cosine_with_min_lr,
    "cosine_with_restarts": _cosine_with_restarts,
    "inverse_sqrt": _inverse_sqrt,
    "linear": _linear,
    "polynomial": _polynomial,
    "warmup_stable_decay": _warmup_stable_decay,
}
