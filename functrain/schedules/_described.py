"""The object that every schedule factory returns."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ParamSpec

import jax
import jax.numpy as jnp
import numpy as np

from functrain._core.types import Schedule
from functrain.schedules._steps import as_float

_Arguments = ParamSpec("_Arguments")


@dataclass(frozen=True)
class Curve:
    """A schedule's values, for a factory that has more to say about them."""

    value_at: Schedule
    momentum: Schedule | None = None
    """What the optimizer is to use as its momentum, or as its first beta."""
    growth: Callable[[jax.Array, jax.Array], jax.Array] | None = None
    """`growth(since, step)`: what a chainable schedule multiplies the rate by after one step and
    up to another. Step -1 is before it was made."""

    def __call__(self, step: jax.Array) -> Any:
        return self.value_at(step)


class Described:
    """A schedule that takes any kind of step, and prints as the call that made it."""

    def __init__(self, curve: Curve, name: str, arguments: dict[str, Any]) -> None:
        self._curve, self._name, self._arguments = curve, name, arguments

    def __call__(self, step: Any) -> jax.Array:
        step = jnp.asarray(step)
        if jnp.issubdtype(step.dtype, jnp.integer) and step.dtype != np.int64:
            step = step.astype(jnp.int32)  # differences of unsigned steps would wrap around
        return jnp.broadcast_to(as_float(self._curve(step)), step.shape)

    @property
    def momentum(self) -> Schedule | None:
        """The momentum that goes with this rate, if it cycles one. Optimizers use it."""
        if self._curve.momentum is None:
            return None
        return Described(Curve(self._curve.momentum), "momentum_of", {"schedule": self})

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self._arguments.items())
        return f"{self._name}({arguments})"


def schedule_factory(factory: Callable[_Arguments, Schedule]) -> Callable[_Arguments, Schedule]:
    @functools.wraps(factory)
    def build(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> Schedule:
        made = factory(*args, **kwargs)
        bound = inspect.signature(factory).bind(*args, **kwargs).arguments
        arguments = {**bound, **bound.get("kwargs", {})}
        arguments.pop("kwargs", None)
        return Described(
            made if isinstance(made, Curve) else Curve(made), factory.__name__, arguments
        )

    return build


def base_rate(schedule: Any) -> Any:
    """What torch calls `initial_lr`, if `schedule` is one of ours."""
    arguments = schedule._arguments if isinstance(schedule, Described) else {}
    if "schedules" in arguments:
        return base_rate(arguments["schedules"][0])
    if "schedule" in arguments:
        return base_rate(arguments["schedule"])
    if "max_lr" in arguments:
        return schedule(0)
    return arguments.get("lr")
