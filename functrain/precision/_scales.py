"""Loss scales, as pytrees."""

import abc
import functools
import math
from fractions import Fraction
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from functrain._core import checks, elementary
from functrain._core.arithmetic import COUNT_LIMIT, increment, select, widest_float
from functrain._core.leaves import flatten
from functrain._core.norms import scaled
from functrain._core.placement import counter
from functrain._core.records import Record
from functrain._core.stored_types import stored_as
from functrain._core.types import Flag, PyTree, Scalar

_FLOAT32 = np.finfo(np.float32)
# XLA flushes subnormal numbers to zero. A scale that reached 0 would stay there, so overflows
# stop lowering it here, where float32 gradients down to 1e-8 still come through.
_LOWEST_EXPONENT = -100
# Above 2**126, the inverse of a scale is subnormal. It is then applied as two factors.
_HUGE_SCALE = 2.0**120
_SECOND_FACTOR = 2.0**-16


class LossScale(Record, abc.ABC):
    """What every loss scale offers. `value` is the current scale, in float32.

    For a scale of your own, set `value` in a subclass and write `update`. The subclass is a pytree
    without more ado: its numbers and arrays are leaves, and its other attributes are fixed.

    >>> class OnlyFalls(LossScale):
    ...     def __init__(self, value):
    ...         self.value = jnp.float32(value)
    ...
    ...     def update(self, finite):
    ...         return self.replace(value=jnp.where(finite, self.value, self.value / 2))
    >>> float(jax.jit(OnlyFalls.update)(OnlyFalls(8.0), False).value)
    4.0
    """

    value: jax.Array

    def scale(self, loss: PyTree) -> PyTree:
        """`loss * value`, in at least float32.

        Args:
            loss: The loss, or a tree of them.
        """
        leaves = flatten(loss).floating()
        return leaves.merge(scaled(dict(leaves), jnp.asarray(self.value, jnp.float32)))

    def unscale(self, grads: PyTree) -> PyTree:
        """`grads * (1 / value)`, in at least float32.

        Args:
            grads: The gradients of the scaled loss.
        """
        is_huge = jnp.asarray(self.value, jnp.float32) > _HUGE_SCALE
        second = jnp.where(is_huge, np.float32(_SECOND_FACTOR), np.float32(1))
        # The barrier keeps XLA from folding two constant factors into one.
        first, second = jax.lax.optimization_barrier((self._inverse(second), second))
        leaves = flatten(grads).floating()
        return leaves.merge(scaled(dict(leaves), first, second))

    @abc.abstractmethod
    def update(self, finite: Flag) -> Self:
        """The scale for the next step.

        Args:
            finite: Whether this step's gradients were all finite.
        """

    def _inverse(self, factor: jax.Array) -> jax.Array:
        """`1 / (value * factor)`, for a `factor` that is a power of two."""
        inverse: jax.Array = elementary.reciprocal(jnp.asarray(self.value, jnp.float32) * factor)
        return inverse


@stored_as("StaticScale")
class StaticScale(LossScale):
    """A loss scale that never changes.

    Args:
        value: What the loss is multiplied by.

    >>> float(StaticScale(128.0).update(False).scale(2.0))
    256.0
    """

    _arrays = ("value",)

    def __init__(self, value: Scalar) -> None:
        self.value = _check_scale("value", value)

    def update(self, finite: Flag) -> Self:
        return self


@stored_as("DynamicScale")
class DynamicScale(LossScale):
    """torch's `amp.GradScaler`, except that overflows never take the scale below `2**-100`.

    Args:
        init_scale: The first scale.
        growth_factor: Multiplies the scale after `growth_interval` finite steps in a row, unless
            that would make it infinite.
        backoff_factor: Multiplies the scale after an overflow.
        growth_interval: How many finite steps in a row make the scale grow.

    >>> float(DynamicScale(8.0).update(False).value)
    4.0
    """

    _arrays = ("value", "growth_tracker")
    _settings = ("growth_factor", "backoff_factor", "growth_interval")

    def __init__(
        self,
        init_scale: Scalar = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
    ) -> None:
        self.value = _check_scale("init_scale", init_scale)
        self.growth_factor = float(checks.number("growth_factor", growth_factor, above=1))
        self.backoff_factor = float(
            checks.number("backoff_factor", backoff_factor, above=0, below=1)
        )
        self.growth_interval = checks.integer("growth_interval", growth_interval, at_least=1)
        self.growth_tracker = counter()

    def update(self, finite: Flag) -> Self:
        finite = jnp.asarray(finite, bool)
        streak = select(finite, increment(self.growth_tracker), 0)
        due = streak >= min(self.growth_interval, COUNT_LIMIT)
        grown = rounded_product(self.value, self.growth_factor)
        shrunk = rounded_product(self.value, self.backoff_factor)
        if_finite = select(due & jnp.isfinite(grown), grown, self.value)
        value = select(finite, if_finite, jnp.maximum(shrunk, 2.0**_LOWEST_EXPONENT))
        return self.replace(value=value, growth_tracker=select(due, 0, streak))


@stored_as("LogScale")
class LogScale(LossScale):
    """The scale `2**log_scale`: a finite step adds `growth`, and an overflow takes off 1.

    Both kinds of step are counted in integers, so the scale does not drift. Overflows never take
    it below `2**-100`.

    Args:
        init: The first `log_scale`.
        growth: What a finite step adds to it.

    >>> float(LogScale(init=10.0, growth=0.5).update(True).update(True).value)
    2048.0
    """

    _arrays = ("good_steps", "bad_steps")
    _settings = ("init", "growth")

    def __init__(self, init: float = 20.0, growth: float = 1e-3) -> None:
        self.init = float(checks.number("init", init, above=-126, below=128))
        self.growth = float(checks.number("growth", growth, at_least=0))
        self.good_steps, self.bad_steps = counter(), counter()

    @property
    def value(self) -> jax.Array:  # type: ignore[override]
        return _assembled(*self._power(1)).astype(jnp.float32)

    def update(self, finite: Flag) -> Self:
        finite = jnp.asarray(finite, bool)
        _, exponent = self._power(1)
        fall = jnp.minimum(1, exponent - _LOWEST_EXPONENT)
        return self.replace(
            good_steps=increment(self.good_steps, finite),
            bad_steps=self.bad_steps + select(finite, 0, fall),
        )

    def _inverse(self, factor: jax.Array) -> jax.Array:
        digits, exponent = self._power(-1)
        _, factor_exponent = jnp.frexp(factor)  # one more than its logarithm
        return _assembled(digits, exponent - (factor_exponent - 1))

    def _power(self, sign: int) -> tuple[jax.Array, jax.Array]:
        """`2**(sign * log_scale)` as digits and an exponent, rounded as from float64.

        Only float32 may be at hand. With `growth = a / b`, the digits repeat every `b` good
        steps, so they come from a table.
        """
        ratio = Fraction(self.growth).limit_denominator(2**15)
        table, exponents = _powers_of_two(sign * self.init, sign * self.growth, ratio.denominator)
        periods, index = jnp.divmod(self.good_steps, ratio.denominator)
        whole_steps = periods * ratio.numerator - self.bad_steps
        exponent = jnp.asarray(exponents)[index] + sign * whole_steps
        digits = jnp.asarray(table, widest_float())[index]
        leftover = (self.growth - float(ratio)) * ratio.denominator
        if leftover:
            drift = sign * leftover * periods.astype(digits.dtype)
            whole = jnp.floor(drift)
            exponent += whole.astype(jnp.int32)
            digits *= elementary.exp2(drift - whole)
        return digits, exponent


def _assembled(digits: jax.Array, exponent: jax.Array) -> jax.Array:
    """`digits * 2**exponent`. The power is made from its bits: a computed one need not be exact."""
    bits = jnp.clip(exponent + 127, 0, 255) << 23
    return digits * jax.lax.bitcast_convert_type(bits, jnp.float32).astype(digits.dtype)


@functools.lru_cache(maxsize=16)
def _powers_of_two(
    start: float, stride: float, length: int
) -> tuple[NDArray[np.float64], NDArray[np.int32]]:
    logs = start + stride * np.arange(length)
    return np.exp2(logs % 1), np.floor(logs).astype(np.int32)


def _check_scale(name: str, value: Scalar) -> jax.Array:
    least, most = float(_FLOAT32.smallest_normal), float(_FLOAT32.max)
    return jnp.array(checks.number(name, value, at_least=least, at_most=most), jnp.float32)


def rounded_product(value: jax.Array, factor: float) -> jax.Array:
    """`float32(float64(value) * factor)`, bit for bit, for a positive `value` and `factor`.

    This is how GradScaler changes its scale. With a factor such as 1.1, a product in float32 is
    off in the last bit within a few steps, so the significands are multiplied in integers.
    """
    fraction, exponent = math.frexp(factor)
    if fraction == 0.5:
        return value * factor
    bits = jax.lax.bitcast_convert_type(value, jnp.uint32)
    power_of_two = jax.lax.bitcast_convert_type(bits & 0x7F800000, jnp.float32)
    significand, multiplier = bits & 0x7FFFFF | 0x800000, int(fraction * 2**53)

    # Long multiplication, 7 bits at a time so as to fit 32: `high << 49 | middle << 28 | low`.
    low = middle = carry = jnp.zeros_like(bits)
    for shift in range(0, 49, 7):
        carry += significand * (multiplier >> shift & 127)
        if shift < 28:
            low |= (carry & 127) << shift
        else:
            middle |= (carry & 127) << (shift - 28)
        carry >>= 7
    high = carry + significand * (multiplier >> 49)

    # Round to float64's 53 bits, ties to even.
    dropped = 23 + (high >> 27)
    low = (low + (1 << (dropped - 1)) - 1 + (low >> dropped & 1)) >> dropped << dropped
    middle += low >> 28
    high += middle >> 21
    # The cast rounds to float32's 24 bits; it only needs to know whether anything is left below.
    inexact = (low % 2**28 | middle % 2**21) != 0
    rounded = (high | inexact.astype(jnp.uint32)).astype(jnp.float32)
    product: jax.Array = rounded * 2.0 ** (exponent - 27) * power_of_two
    return product
