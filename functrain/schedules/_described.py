"""The object that every schedule factory returns."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ParamSpec

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from functrain._core.types import Scalar, Schedule
from functrain.schedules._steps import Factor, as_float, as_step

_Arguments = ParamSpec("_Arguments")


@dataclass(frozen=True)
class ScheduleValues:
    """A schedule's values, for a factory that has more to say about them."""

    value_at: Schedule
    momentum: Schedule | None = None
    """What the optimizer is to use as its momentum, or as its first beta."""
    growth: Callable[[jax.Array, jax.Array], Factor] | None = None
    """`growth(since, step)`: what a chainable schedule multiplies the rate by after one step and
    up to another. Step -1 is before it was made."""

    def __call__(self, step: jax.Array) -> jax.Array:
        return as_float(self.value_at(step))


class Described:
    """A schedule that takes any kind of step, and prints as the call that made it."""

    def __init__(self, curve: ScheduleValues, name: str, arguments: dict[str, Any]) -> None:
        self._curve = curve
        self._name = name
        self._arguments = arguments

    def __call__(self, step: ArrayLike) -> jax.Array:
        step = as_step(step)
        return jnp.broadcast_to(self._curve(step), step.shape)

    @property
    def momentum(self) -> Schedule | None:
        """The momentum that goes with this rate, if it cycles one. Optimizers use it."""
        if self._curve.momentum is None:
            return None
        return Described(ScheduleValues(self._curve.momentum), "momentum_of", {"schedule": self})

    @property
    def initial_lr(self) -> Scalar | None:
        """What torch's scheduler would keep under this name, if the schedule knows it."""
        return base_rate(self)

    @property
    def steps_per_epoch(self) -> float | None:
        """How many updates make one step of torch's scheduler, if this is a `per_epoch`."""
        return self._arguments["steps_per_epoch"] if self._name == "per_epoch" else None

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self._arguments.items())
        return f"{self._name}({arguments})"


def schedule_factory(factory: Callable[_Arguments, Schedule]) -> Callable[_Arguments, Schedule]:
    """Make `factory` return a `Described`, which remembers the arguments of the call."""

    @functools.wraps(factory)
    def build(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> Schedule:
        curve = factory(*args, **kwargs)
        if not isinstance(curve, ScheduleValues):
            curve = ScheduleValues(curve)
        arguments = dict(inspect.signature(factory).bind(*args, **kwargs).arguments)
        further_keywords = arguments.pop("kwargs", {})
        return Described(curve, factory.__name__, arguments | further_keywords)

    return build


def base_rate(schedule: object) -> Scalar | None:
    """What torch calls `initial_lr`, if `schedule` is one of ours."""
    if not isinstance(schedule, Described):
        return None
    arguments = schedule._arguments
    if schedule._name in ("sequential_lr", "chained_scheduler"):
        return base_rate(arguments["schedules"][0])
    if "schedule" in arguments:  # it wraps another, as `switch` does
        return base_rate(arguments["schedule"])
    if schedule._name in ("one_cycle_lr", "cyclic_lr"):
        return schedule(0)
    rate: Scalar | None = arguments.get("lr")
    return rate
