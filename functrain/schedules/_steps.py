"""What all schedules share: exact arithmetic on steps, and a readable `repr`."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, ParamSpec

import jax
import jax.numpy as jnp
import numpy as np

from functrain._core import checks
from functrain._core.numerics import widest_float
from functrain._core.types import Scalar, Schedule

_Arguments = ParamSpec("_Arguments")


class _Described:
    """A schedule that prints as the call that made it."""

    def __init__(self, value_at: Schedule, name: str, arguments: dict[str, Any]) -> None:
        self._value_at, self._name, self._arguments = value_at, name, arguments

    def __call__(self, step: Any) -> jax.Array:
        step = jnp.asarray(step)
        if jnp.issubdtype(step.dtype, jnp.integer) and step.dtype != np.int64:
            step = step.astype(jnp.int32)  # differences of unsigned steps would wrap around
        return jnp.broadcast_to(as_float(self._value_at(step)), step.shape)

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self._arguments.items())
        return f"{self._name}({arguments})"


def schedule_factory(factory: Callable[_Arguments, Schedule]) -> Callable[_Arguments, Schedule]:
    """Make the factory's schedules take any kind of step and return the widest float."""

    @functools.wraps(factory)
    def build(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> Schedule:
        value_at = factory(*args, **kwargs)
        arguments = inspect.signature(factory).bind(*args, **kwargs).arguments
        return _Described(value_at, factory.__name__, arguments)

    return build


def base_rate(schedule: Any) -> float | None:
    """What torch calls `initial_lr`: the `lr` argument of one of our schedules."""
    arguments = schedule._arguments if isinstance(schedule, _Described) else {}
    if "schedule" in arguments:
        return base_rate(arguments["schedule"])
    return float(arguments["lr"]) if "lr" in arguments else None


def check_rate(value: Any, name: str = "lr") -> Scalar:
    rate: Scalar = checks.number(name, value, at_least=0)
    return rate


def check_length(name: str, value: Any) -> Scalar:
    length: Scalar = checks.number(name, value, at_least=0)
    return length


def as_float(value: Any) -> jax.Array:
    return jnp.asarray(value, widest_float())


def until(end: Scalar, step: jax.Array) -> jax.Array:
    """`end - step`. Whole parts are subtracted as integers: float32 holds none above 2^24."""
    if isinstance(end, jax.Array):
        return as_float(end - step) if end.dtype == step.dtype else as_float(end) - as_float(step)
    whole = min(math.floor(end), np.iinfo(np.int32).max)
    return as_float(whole - step) + (end - whole)


def at_least(value: Scalar, floor: float) -> Scalar:
    """`max`, in Python floats where the value is one."""
    return jnp.maximum(value, floor) if isinstance(value, jax.Array) else max(value, floor)


def cosine_fall(remaining: jax.Array) -> jax.Array:
    """`(1 + cos(pi * (1 - remaining))) / 2`, in the form that keeps its digits near the end."""
    return jnp.sin(math.pi / 2 * remaining) ** 2
