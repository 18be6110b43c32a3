"""torch's schedulers that take a Python function."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from functrain._core import checks
from functrain._core.types import Scalar, Schedule
from functrain.schedules._described import schedule_factory
from functrain.schedules._factors import scaled
from functrain.schedules._steps import (
    as_float,
    check_rate,
)


@schedule_factory
def lambda_lr(
    lr: Scalar, lr_lambda: Callable[[Any], Any], *, total_steps: int | None = None
) -> Schedule:
    """`LambdaLR`: `lr * lr_lambda(step)`.

    With `total_steps`, `lr_lambda` may be any Python function: it is called for steps 0 to
    `total_steps` now, and the last value holds after that. Without, JAX must be able to trace it.

    >>> lambda_lr(1.0, lambda step: 0.5 if step < 2 else 1.0, total_steps=9)(jnp.arange(3)).tolist()
    [0.5, 0.5, 1.0]
    """
    lr, factor = check_rate(lr), as_schedule("lr_lambda", lr_lambda, total_steps)
    return lambda step: lr * factor(step)


@schedule_factory
def multiplicative_lr(
    lr: Scalar, lr_lambda: Callable[[int], float], *, total_steps: int
) -> Schedule:
    """`MultiplicativeLR`: `lr * lr_lambda(1) * ... * lr_lambda(step)`.

    `lr_lambda` is any Python function. It is called up to `total_steps` now, and the last value
    holds after that.

    >>> multiplicative_lr(1.0, lambda step: 0.5, total_steps=9)(jnp.arange(3)).tolist()
    [1.0, 0.5, 0.25]
    """
    return scaled(
        lr, _looked_up(np.cumprod([1.0, *_values("lr_lambda", lr_lambda, 1, total_steps)]))
    )


def as_schedule(name: str, function: Any, total_steps: int | None, first: int = 0) -> Schedule:
    """`function` as a table if there is a number of steps, and otherwise as JAX traces it."""
    if total_steps is not None:
        return _looked_up([0.0] * first + _values(name, function, first, total_steps + first))
    checks.function(name, function)
    try:
        jax.eval_shape(function, jax.ShapeDtypeStruct((), jnp.int32))
    except TypeError as error:  # all of JAX's complaints about tracers are TypeErrors
        raise TypeError(
            f"JAX cannot trace {name}, as with an if statement or the math module. "
            "Give total_steps, and its values are tabulated instead."
        ) from error
    return lambda step: as_float(jnp.vectorize(function)(step))


def _values(name: str, function: Any, first: int, last: int) -> list[float]:
    checks.function(name, function)
    values = [
        float(function(step)) for step in range(first, checks.integer("total_steps", last) + 1)
    ]
    if (bad := np.flatnonzero(~np.isfinite(values))).size:
        raise ValueError(f"{name}({first + bad[0]}) must be finite, got {values[bad[0]]}")
    return values


def _looked_up(values: Any) -> Schedule:
    table = np.asarray(values, np.float64)
    return lambda step: as_float(table)[jnp.clip(step.astype(jnp.int32), 0, len(table) - 1)]
