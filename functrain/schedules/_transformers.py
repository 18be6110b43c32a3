"""The schedules of `transformers.get_scheduler`, by name."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from functrain._core import checks
from functrain._core.types import Scalar, Schedule
from functrain.schedules._described import schedule_factory
from functrain.schedules._steps import (
    as_float,
    between,
    check_length,
    check_rate,
    cosine_fall,
    cosine_wave,
    phase,
    until,
)
from functrain.schedules._warmup import linear_warmup_decay


@schedule_factory
def from_transformers(
    name: str,
    lr: Scalar,
    num_warmup_steps: float | None = None,
    num_training_steps: float | None = None,
    **kwargs: Any,
) -> Schedule:
    """The schedule that `transformers.get_scheduler` makes for `name`.

    `kwargs` are its `scheduler_specific_kwargs`, such as `num_cycles` or `min_lr`.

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
    takes = inspect.signature(build).parameters
    given = {"num_warmup_steps": num_warmup_steps, "num_training_steps": num_training_steps}
    lengths = {k: check_length(k, v) for k, v in given.items() if k in takes and v is not None}
    try:
        arguments = inspect.signature(build).bind(lr, **lengths, **kwargs)
    except TypeError as error:
        raise TypeError(f"the schedule {name!r}: {error}") from None
    factor = build(*arguments.args, **arguments.kwargs)
    return lambda step: lr * factor(step)


def _after(warmup: float, factor: Schedule, rising: Schedule | None = None) -> Schedule:
    def value_at(step: jax.Array) -> jax.Array:
        early = as_float(step) / max(warmup, 1) if rising is None else rising(as_float(step))
        return jnp.where(until(warmup, step) > 0, early, factor(step))

    return value_at


def _since(start: float, step: jax.Array) -> jax.Array:
    """`step - start`, as integers if it can be."""
    return step - int(start) if start % 1 == 0 else -until(start, step)


def _wave(start: float, length: float, cycles: float, floor: Scalar = 0.0) -> Schedule:
    period = max(length, 1) / checks.number("num_cycles", cycles, above=0)
    return lambda step: between(1.0, floor, cosine_wave(_since(start, step), period))


def _floor(lr: Scalar, min_lr: Scalar | None, min_lr_rate: Scalar | None) -> Scalar:
    if (min_lr is None) == (min_lr_rate is None):
        raise ValueError(f"give one of min_lr and min_lr_rate, got {min_lr} and {min_lr_rate}")
    return (
        check_rate(min_lr_rate, "min_lr_rate")
        if min_lr is None
        else check_rate(min_lr, "min_lr") / lr
    )


def _linear(lr: Scalar, num_warmup_steps: float, num_training_steps: float) -> Schedule:
    return linear_warmup_decay(1.0, num_warmup_steps, num_training_steps)


def _cosine(
    lr: Scalar, num_warmup_steps: float, num_training_steps: float, num_cycles: float = 0.5
) -> Schedule:
    return _cosine_with_min_lr(lr, num_warmup_steps, num_training_steps, num_cycles, None, 0.0)


def _cosine_with_min_lr(
    lr: Scalar,
    num_warmup_steps: float,
    num_training_steps: float,
    num_cycles: float = 0.5,
    min_lr: Scalar | None = None,
    min_lr_rate: Scalar | None = None,
) -> Schedule:
    span, floor = num_training_steps - num_warmup_steps, _floor(lr, min_lr, min_lr_rate)
    return _after(num_warmup_steps, _wave(num_warmup_steps, span, num_cycles, floor))


def _cosine_warmup_with_min_lr(
    lr: Scalar,
    num_warmup_steps: float,
    num_training_steps: float,
    num_cycles: float = 0.5,
    min_lr: Scalar | None = None,
    min_lr_rate: Scalar | None = None,
    warmup_lr_rate: Scalar | None = None,
) -> Schedule:
    def rising(step: jax.Array) -> jax.Array:
        if warmup_lr_rate is None:
            return (step + 1) / max(num_warmup_steps, 1)
        return between(1.0, warmup_lr_rate, step / max(num_warmup_steps - 1, 1))

    span, floor = num_training_steps - num_warmup_steps, _floor(lr, min_lr, min_lr_rate)
    return _after(num_warmup_steps, _wave(num_warmup_steps - 1, span, num_cycles, floor), rising)


def _cosine_with_restarts(
    lr: Scalar, num_warmup_steps: float, num_training_steps: float, num_cycles: float = 1
) -> Schedule:
    span = max(num_training_steps - num_warmup_steps, 1)
    period = span / checks.number("num_cycles", num_cycles, above=0)
    # transformers finds the cycle in floats, and where that rounds down it restarts a step late.
    restarts = (round(cycle * period) for cycle in range(1, math.ceil(num_cycles)))
    late = [at for at in restarts if num_cycles * (at / span) % 1 > 1 - 1e-12]

    def factor(step: jax.Array) -> jax.Array:
        since = _since(num_warmup_steps, step)
        _, elapsed, length = phase(since, period)
        at_rest = (until(span, since) <= 0) | jnp.isin(since, np.array(late, since.dtype))
        return jnp.where(at_rest, 0, cosine_fall(until(length, elapsed) / length))

    return _after(num_warmup_steps, factor)


def _polynomial(
    lr: Scalar,
    num_warmup_steps: float,
    num_training_steps: float,
    lr_end: float = 1e-7,
    power: float = 1.0,
) -> Schedule:
    checks.number("lr", lr, above=checks.number("lr_end", lr_end, at_least=0))
    span = num_training_steps - num_warmup_steps or 1

    def factor(step: jax.Array) -> jax.Array:
        left = until(num_training_steps, step)
        return between(1.0, lr_end / lr, jnp.where(left < 0, 0, (left / span) ** power))

    return _after(num_warmup_steps, factor)


def _inverse_sqrt(lr: Scalar, num_warmup_steps: float, timescale: float | None = None) -> Schedule:
    scale = (num_warmup_steps or 10_000) if timescale is None else timescale
    checks.number("timescale", scale, above=0)
    return _after(
        num_warmup_steps, lambda step: jnp.sqrt(scale / (scale - until(num_warmup_steps, step)))
    )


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
    if num_stable_steps is not None:
        start = num_warmup_steps + num_stable_steps
    elif num_training_steps is not None:
        start = num_training_steps - num_decay_steps
    else:
        raise ValueError("warmup_stable_decay needs num_training_steps or num_stable_steps")
    length = max(checks.number("num_decay_steps", num_decay_steps, at_least=0), 1)

    def shaped(kind: str, share: jax.Array, rest: jax.Array) -> jax.Array:
        # share / (1 + sqrt(rest)) is 1 - sqrt(rest), without the cancellation.
        shapes = {
            "linear": share,
            "cosine": cosine_fall(share),
            "1-sqrt": share / (1 + jnp.sqrt(rest)),
        }
        return between(1.0, min_lr_ratio, shapes[kind])

    def rising(step: jax.Array) -> jax.Array:
        warmup = max(num_warmup_steps, 1)
        return shaped(warmup_type, step / warmup, (warmup - step) / warmup)

    def factor(step: jax.Array) -> jax.Array:
        if decay_type == "cosine":
            falling = _wave(start, length, num_cycles, min_lr_ratio)(step)
        else:
            falling = shaped(
                decay_type, until(start + length, step) / length, -until(start, step) / length
            )
        ahead = [until(start, step) > 0, until(start + num_decay_steps, step) > 0]
        return jnp.select(ahead, [as_float(1), falling], as_float(min_lr_ratio))

    return _after(num_warmup_steps, factor, rising)


_FACTORS: dict[str, Callable[..., Schedule]] = {
    "constant": lambda lr: lambda step: 1.0,
    "constant_with_warmup": lambda lr, num_warmup_steps: _after(num_warmup_steps, lambda step: 1.0),
    "cosine": _cosine,
    "cosine_warmup_with_min_lr": _cosine_warmup_with_min_lr,
    "cosine_with_min_lr": _cosine_with_min_lr,
    "cosine_with_restarts": _cosine_with_restarts,
    "inverse_sqrt": _inverse_sqrt,
    "linear": _linear,
    "polynomial": _polynomial,
    "warmup_stable_decay": _warmup_stable_decay,
}
