"""Argument checks. Only concrete numbers are checked; traced ones and schedules pass."""

import math
import numbers
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from functrain._core.types import DType


def number(
    name: str,
    value: Any,
    *,
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
    below: float | None = None,
    finite: bool = True,
) -> Any:
    """Return `value` as a Python float, or unchanged if it is a JAX array."""
    is_array = isinstance(value, jax.Array | np.ndarray)
    if isinstance(value, bool) or not (is_array or isinstance(value, numbers.Real)):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if np.ndim(value) != 0:
        raise ValueError(f"{name} must be a single number, got shape {np.shape(value)}")
    if isinstance(value, jax.core.Tracer):
        return value

    as_float = float(value)
    if finite and not math.isfinite(as_float):
        raise ValueError(f"{name} must be finite, got {value}")
    if math.isnan(as_float):
        raise ValueError(f"{name} must be a number, got {value}")

    requirements = []
    within_limits = True
    if at_least is not None:
        requirements.append(f"at least {at_least}")
        within_limits = within_limits and as_float >= at_least
    if above is not None:
        requirements.append(f"above {above}")
        within_limits = within_limits and as_float > above
    if at_most is not None:
        requirements.append(f"at most {at_most}")
        within_limits = within_limits and as_float <= at_most
    if below is not None:
        requirements.append(f"below {below}")
        within_limits = within_limits and as_float < below
    if not within_limits:
        raise ValueError(f"{name} must be {' and '.join(requirements)}, got {value}")

    if isinstance(value, jax.Array):
        return value
    return as_float


def number_or_schedule(name: str, value: Any, **limits: Any) -> Any:
    if callable(value):
        return value
    return number(name, value, **limits)


def integer(name: str, value: Any, *, at_least: int = 0) -> int:
    """Return `value` as a Python int. `1e4` is taken, as people write step counts that way."""
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{name} must be known before tracing, got a traced value")
    if number(name, value, at_least=at_least) % 1:
        raise ValueError(f"{name} must be a whole number, got {value}")
    return int(value)


def one_of(name: str, value: object, choices: Collection[object]) -> None:
    if value not in list(choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def function(name: str, value: object) -> None:
    if not callable(value):
        raise TypeError(f"{name} must be a function, got {value!r}")


def key(value: object) -> None:
    if not hasattr(value, "dtype"):
        raise TypeError(f"key must be a JAX key such as jax.random.key(0), got {value!r}")


def floating_dtype(name: str, value: Any) -> DType:
    try:
        dtype = jnp.dtype(value)
    except TypeError:
        dtype = None
    if value is None or dtype is None or not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"{name} must be a floating JAX dtype such as jnp.bfloat16, got {value!r}")
    checked: DType = dtype
    return checked
