"""Exact arithmetic on steps, and the checks that schedules share."""

import math
from fractions import Fraction
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from functrain._core import checks
from functrain._core.numerics import log, widest_float
from functrain._core.types import Scalar

LAST_STEP = int(np.iinfo(np.int32).max)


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
    whole = min(math.floor(end), LAST_STEP)
    return as_float(whole - step) + (end - whole)


def at_least(value: Scalar, floor: float) -> Scalar:
    """`max`, in Python floats where the value is one."""
    return jnp.maximum(value, floor) if isinstance(value, jax.Array) else max(value, floor)


def cosine_fall(remaining: jax.Array) -> jax.Array:
    """`(1 + cos(pi * (1 - remaining))) / 2`, in the form that keeps its digits near the end."""
    return jnp.sin(math.pi / 2 * remaining) ** 2


def between(start: Scalar, end: Scalar, remaining: jax.Array) -> jax.Array:
    """`start` where `remaining` is 1, and `end` where it is 0, with all its digits."""
    return end + (start - end) * remaining


def power(base: Scalar, exponent: jax.Array) -> jax.Array:
    """`base**exponent` for a whole exponent, as a product of one float64 power for each byte.

    In float32 both `base**n` and `exp(n * log(base))` lose digits as `n` grows.
    """
    if isinstance(base, jax.Array) or not jnp.issubdtype(exponent.dtype, jnp.integer):
        return jnp.where(exponent == 0, 1, jnp.exp(as_float(exponent) * as_float(log(base))))
    result = as_float(1)
    for shift in (0, 8, 16, 24):
        with np.errstate(over="ignore"):
            table = (base ** (np.arange(256.0) * 2**shift)).astype(widest_float())
        result *= jnp.asarray(table)[exponent >> shift & 255]
    return result


class Phase(NamedTuple):
    """`cycle` whole periods have passed, and `elapsed / length` of the next."""

    cycle: jax.Array
    elapsed: jax.Array
    length: Scalar


def phase(step: jax.Array, period: Scalar) -> Phase:
    """Reduced in integers wherever the period is a simple fraction."""
    if not isinstance(period, jax.Array):
        ratio = Fraction(period).limit_denominator(1000)
        length, parts = ratio.numerator, ratio.denominator
        if math.isclose(ratio, period, rel_tol=1e-14) and length * parts <= LAST_STEP:
            rounds, rest = jnp.divmod(step, length)
            cycle, elapsed = jnp.divmod(rest * parts, length)
            return Phase(rounds * parts + cycle, elapsed, length)
    cycle, elapsed = jnp.divmod(as_float(step), as_float(period))
    return Phase(cycle, elapsed, period)


def cosine_wave(step: jax.Array, period: Scalar) -> jax.Array:
    """`(1 + cos(2 * pi * step / period)) / 2`."""
    _, elapsed, length = phase(step, period)
    return cosine_fall(until(length / 2, elapsed) / (length / 2))
