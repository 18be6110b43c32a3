"""Argument checks. Only concrete numbers are checked; traced ones and schedules pass."""

import math
import numbers
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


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
    known = float(value)
    if math.isnan(known) or (finite and math.isinf(known)):
        raise ValueError(f"{name} must be {'finite' if finite else 'a number'}, got {value}")
    limits = {
        f"at least {at_least}": at_least is not None and known >= at_least,
        f"above {above}": above is not None and known > above,
        f"at most {at_most}": at_most is not None and known <= at_most,
        f"below {below}": below is not None and known < below,
    }
    given = {text: holds for text, holds in limits.items() if not text.endswith("None")}
    if not all(given.values()):
        raise ValueError(f"{name} must be {' and '.join(given)}, got {value}")
    return value if isinstance(value, jax.Array) else known


def number_or_schedule(name: str, value: Any, **limits: Any) -> Any:
    return value if callable(value) else number(name, value, **limits)


def integer(name: str, value: Any, *, at_least: int = 0) -> int:
    """Return `value` as a Python int. `1e4` is taken, as people write step counts that way."""
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{name} must be known before tracing, got a traced value")
    if number(name, value, at_least=at_least) % 1:
        raise ValueError(f"{name} must be a whole number, got {value}")
    return int(value)


def one_of(name: str, value: Any, choices: Collection[Any]) -> None:
    if value not in list(choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def function(name: str, value: Any) -> None:
    if not callable(value):
        raise TypeError(f"{name} must be a function, got {value!r}")


def key(value: Any) -> None:
    if not hasattr(value, "dtype"):
        raise TypeError(f"key must be a JAX key such as jax.random.key(0), got {value!r}")


def floating_dtype(name: str, value: Any) -> np.dtype[Any]:
    try:
        dtype = jnp.dtype(value)
    except TypeError:
        dtype = None
    if value is None or dtype is None or not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"{name} must be a floating JAX dtype such as jnp.bfloat16, got {value!r}")
    checked: np.dtype[Any] = dtype
    return checked
