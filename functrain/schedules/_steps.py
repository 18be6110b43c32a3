"""Arithmetic on steps, cycles and powers that keeps its digits over two billion steps.

The checks that schedules share are here too.
"""

import functools
import math
from fractions import Fraction
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from functrain._core import checks, elementary
from functrain._core.arithmetic import COUNT_LIMIT, widest_float
from functrain._core.types import Scalar

LAST_STEP = COUNT_LIMIT
NEVER = 1e30
"""Stands for an infinite length. No run can tell it from one, and float32 can divide by it."""

Period: TypeAlias = Fraction | jax.Array
"""A number of steps: exact, unless it is traced."""

_TICKS = 2**32  # in one period, so that uint32 wraps around where the cycle does
_ROUNDING = 2.0**-53  # the most by which `offset_in_period` misses an exact 0

_OUT_OF_RANGE = 4096  # 2 to this power is infinite, and to its negative 0, in every float type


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


class Shares(NamedTuple):
    """The shares of a stretch of steps that lie behind and ahead, each right to its own size."""

    done: jax.Array
    remaining: jax.Array


def progress_in_period(step: jax.Array, period: Period, origin: Period = Fraction(0)) -> Shares:
    offset = offset_in_period(step, period, origin)
    is_early = offset >= 0
    return Shares(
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


class Factor(NamedTuple):
    """`mantissa * 2**exponent`. A huge factor times a tiny one is right, where floats give NaN."""

    mantissa: Scalar
    exponent: Scalar = 0.0

    def times(self, other: "Factor") -> "Factor":
        return Factor(self.mantissa * other.mantissa, self.exponent + other.exponent)

    def of(self, rate: Scalar) -> jax.Array:
        """`rate` times this factor, as an ordinary number."""
        exponent = jnp.clip(self.exponent, -_OUT_OF_RANGE, _OUT_OF_RANGE).astype(jnp.int32)
        value: jax.Array = elementary.ldexp(as_float(rate * self.mantissa), exponent)
        return value


def power(base: Scalar, count: jax.Array) -> Factor:
    """`base**count`, as a product of one float64 power for each byte of a whole `count`.

    In float32 both `base**n` and `exp(n * log(base))` lose digits as `n` grows.
    """
    if isinstance(base, jax.Array) or not jnp.issubdtype(count.dtype, jnp.integer):
        exponent = as_float(count) * _log2(base)
        whole = jnp.round(exponent)
        return Factor(elementary.exp2(exponent - whole), whole)
    result = Factor(1.0)
    for place, byte in step_bytes(count).items():
        exponents = np.arange(256.0) * place * float(_log2(base))
        wholes = np.round(exponents)
        mantissas = 2 ** (exponents - wholes)
        result = result.times(Factor(as_float(mantissas)[byte], as_float(wholes)[byte]))
    return result


def _log2(base: Scalar) -> Scalar:
    """Finite for a base of 0 too, so that its power 0 is 1."""
    of_zero = -(2.0**64)
    if isinstance(base, jax.Array):
        return jnp.maximum(elementary.log(as_float(base)) / math.log(2), of_zero)
    return math.log2(base) if base else of_zero


def polynomial_fall(done: jax.Array, remaining: jax.Array, degree: Scalar) -> jax.Array:
    """`remaining**degree`. Early on it uses `done`, as a high degree magnifies rounding near 1."""
    if isinstance(degree, float) and degree > 0:
        degree = max(degree, 1e-30)  # in float32 it must not become 0, since 0**0 is 1
    early = elementary.exp(degree * elementary.log1p(-jnp.minimum(done, 0.125)))
    return jnp.where(done < 0.125, early, elementary.power(remaining, degree))
