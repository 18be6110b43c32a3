"""Where a step lies in a repeating cycle, however long the cycle and however late the step."""

import functools
import math
from fractions import Fraction
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from functrain._core.types import Scalar
from functrain.schedules._steps import as_float, step_bytes, until

Period: TypeAlias = Fraction | jax.Array
"""A number of steps: exact, unless it is traced."""

_TICKS = 2**32  # in one period, so that uint32 wraps around where the cycle does
_ROUNDING = 2.0**-53  # the most by which `offset_in_period` misses an exact 0


def as_period(length: Scalar) -> Period:
    if isinstance(length, jax.core.Tracer):
        return as_float(length)
    return as_fraction(length)


def as_fraction(length: Scalar) -> Fraction:
    """`length` as the fraction that the user meant: 2.2 is 11/5, which no float is."""
    exact = Fraction(float(length))
    simple = exact.limit_denominator(1000)
    return simple if math.isclose(simple, exact, rel_tol=1e-15) else exact


def offset_in_period(step: jax.Array, period: Period, origin: Period = Fraction(0)) -> jax.Array:
    """How far `step` is past the nearest `origin + k * period`, in periods: from -0.5 to 0.5.

    A small offset is right to its own size. Each byte of the step adds a share of a period, which
    is looked up as whole ticks, whose sum is exact, and a remainder of less than one tick.
    """
    is_whole = jnp.issubdtype(step.dtype, jnp.integer)
    if not (is_whole and isinstance(period, Fraction) and isinstance(origin, Fraction)):
        periods = -until(_as_scalar(origin), step) / _as_scalar(period)
        return periods - jnp.round(periods)

    first_ticks, first_remainder = _in_ticks(-origin / period)
    ticks, remainder = jnp.asarray(np.uint32(first_ticks)), as_float(first_remainder)
    for place, byte in step_bytes(step).items():
        tick_table, remainder_table = _multiples(place / period)
        ticks += jnp.asarray(tick_table)[byte]
        remainder += as_float(remainder_table)[byte]
    signed_ticks = jax.lax.bitcast_convert_type(ticks, jnp.int32)
    offset = (as_float(signed_ticks) + remainder) / float(_TICKS)
    return jnp.where(jnp.abs(offset) < _ROUNDING, 0, offset)


class Progress(NamedTuple):
    """The shares of a stretch of steps that lie behind and ahead, each right to its own size."""

    done: jax.Array
    remaining: jax.Array


def progress_in_period(step: jax.Array, period: Period, origin: Period = Fraction(0)) -> Progress:
    offset = offset_in_period(step, period, origin)
    is_early = offset >= 0
    return Progress(
        done=jnp.where(is_early, offset, 1 + offset),
        remaining=jnp.where(is_early, 1 - offset, -offset),
    )


def cosine_wave(step: jax.Array, period: Period, origin: Period = Fraction(0)) -> jax.Array:
    """`(1 + cos(2 * pi * (step - origin) / period)) / 2`, measured from the nearest zero."""
    zero: Period
    if isinstance(period, Fraction) and isinstance(origin, Fraction):
        zero = origin + period / 2
    else:
        zero = as_float(_as_scalar(origin) + _as_scalar(period) / 2)
    return jnp.sin(math.pi * offset_in_period(step, period, zero)) ** 2


def _as_scalar(length: Period) -> Scalar:
    return float(length) if isinstance(length, Fraction) else length


def _in_ticks(periods: Fraction, multiple: int = 1) -> tuple[int, float]:
    """`multiple * periods` as the nearest tick within a period, and the ticks left over."""
    numerator, denominator = multiple * periods.numerator * _TICKS, periods.denominator
    nearest = (2 * numerator + denominator) // (2 * denominator)
    return nearest % _TICKS, (numerator - nearest * denominator) / denominator


@functools.lru_cache(maxsize=256)
def _multiples(periods: Fraction) -> tuple[np.ndarray, np.ndarray]:
    """`_in_ticks` for each value of a byte."""
    ticks, remainders = zip(*(_in_ticks(periods, byte) for byte in range(256)), strict=True)
    return np.array(ticks, np.uint32), np.array(remainders)
