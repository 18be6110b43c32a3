"""Exact arithmetic on steps, and the checks that schedules share."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from functrain._core import checks
from functrain._core.arithmetic import COUNT_LIMIT, widest_float
from functrain._core.types import Scalar

LAST_STEP = COUNT_LIMIT
NEVER = 1e30
"""Stands for an infinite length. No run can tell it from one, and float32 can divide by it."""


def as_step(step: ArrayLike) -> jax.Array:
    """`step` as int32, or as floats if it may have a fraction."""
    is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(step))
    is_int32 = isinstance(step, jax.Array) and step.dtype == jnp.int32
    if not (is_traced or is_int32):
        step = _checked_step(np.asarray(step))
    step = jnp.asarray(step)
    if jnp.issubdtype(step.dtype, jnp.floating):
        return jnp.minimum(as_float(step), LAST_STEP)
    if step.dtype in (jnp.uint32, jnp.int64, jnp.uint64):
        # Traced code cannot raise. It stops counting, as the optimizers do, and does not wrap.
        step = jnp.minimum(step, LAST_STEP)
    return step.astype(jnp.int32)


def _checked_step(step: np.ndarray) -> np.ndarray:
    """Runs on the host, since JAX would wrap a large integer and round a large float."""
    exact = step.astype(np.float64)
    outside = ~(np.abs(exact) <= LAST_STEP)
    if outside.any():
        raise ValueError(
            f"a schedule counts up to step 2**31 - 1 = {LAST_STEP}, got step {step[outside][0]}"
        )
    if (exact % 1).any():
        return exact
    return exact.astype(np.int32)


def check_rate(value: Scalar, name: str = "lr") -> Scalar:
    rate: Scalar = checks.number(name, value, at_least=0)
    return rate


def check_length(name: str, value: Scalar) -> Scalar:
    """A number of steps, which may be fractional or infinite."""
    length: Scalar = checks.number(name, value, at_least=0, finite=False)
    if isinstance(length, jax.core.Tracer):
        return length
    return min(float(length), NEVER)


def check_fixed_length(name: str, value: Scalar) -> float:
    """A length that decides the form of a schedule, so that it cannot be traced."""
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{name} must be known before tracing, got a traced value")
    return float(check_length(name, value))


def as_float(value: ArrayLike) -> jax.Array:
    return jnp.asarray(value, widest_float())


def until(end: Scalar, step: jax.Array) -> jax.Array:
    """`end - step`. Whole parts are subtracted as integers: float32 holds none above 2^24."""
    if isinstance(end, jax.Array):
        if jnp.issubdtype(end.dtype, jnp.signedinteger):
            return as_float(end - step)
        return as_float(end) - as_float(step)
    whole = min(max(round(end), 0), LAST_STEP)
    return as_float(whole - step) + float(end - whole)


def whole_periods(step: jax.Array, period: int) -> jax.Array:
    """`step // period`, also for a period that int32 cannot hold."""
    if period > LAST_STEP:
        return jnp.zeros_like(step)
    return step // period


def count_reached(milestones: list[int], step: jax.Array) -> jax.Array:
    """How many of `milestones` are at or before `step`."""
    reachable = sorted(milestone for milestone in milestones if milestone <= LAST_STEP)
    return jnp.searchsorted(np.array(reachable, np.int32), step, "right", method="compare_all")


def step_bytes(step: jax.Array) -> dict[int, jax.Array]:
    """The four bytes of an int32 by their place value, to index tables made on the host."""
    return {2**shift: (step >> shift) & 255 for shift in (0, 8, 16, 24)}


def at_least(value: Scalar, floor: float) -> Scalar:
    """`max`, in Python floats where the value is one."""
    if isinstance(value, jax.Array):
        return jnp.maximum(value, floor)
    return max(value, floor)


def cosine_fall(remaining: jax.Array) -> jax.Array:
    """`(1 + cos(pi * (1 - remaining))) / 2`, in the form that keeps its digits near the end."""
    return jnp.sin(math.pi / 2 * remaining) ** 2


def between(start: Scalar, end: Scalar, remaining: jax.Array) -> jax.Array:
    """`start` where `remaining` is 1, and `end` where it is 0, with all its digits."""
    return end + (start - end) * remaining
