"""Loss scales, as pytrees."""

import abc
import functools
from fractions import Fraction
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from functrain._core import checks
from functrain._core.leaves import flatten
from functrain._core.norms import scaled
from functrain._core.numerics import increment, select, widest_float
from functrain._core.placement import counter
from functrain._core.records import Record
from functrain._core.stored_types import stored_as
from functrain._core.types import Flag, PyTree, Scalar
from functrain.precision._product import rounded_product

_FLOAT32_MAX = float(np.finfo(np.float32).max)


class LossScale(Record, abc.ABC):
    """What every loss scale offers. `value` is the current scale, in float32."""

    value: jax.Array

    def scale(self, loss: PyTree) -> PyTree:
        """`loss * value`, in at least float32."""
        return _times(loss, self.value)

    def unscale(self, grads: PyTree) -> PyTree:
        """`grads * (1 / value)`, in at least float32."""
        return _times(grads, self._inverse())

    @abc.abstractmethod
    def update(self, finite: Flag) -> Self:
        """The scale for the next step, given whether this step's gradients were all finite."""

    def _inverse(self) -> jax.Array:
        return 1 / self.value


@stored_as("StaticScale")
class StaticScale(LossScale):
    """A loss scale that never changes.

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
    """torch's `amp.GradScaler`.

    An overflow multiplies the scale by `backoff_factor`. After `growth_interval` finite steps in a
    row it is multiplied by `growth_factor`, unless that would make it infinite.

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
        streak = select(finite, self.growth_tracker + 1, 0)
        due = streak >= self.growth_interval
        grown = rounded_product(self.value, self.growth_factor)
        shrunk = rounded_product(self.value, self.backoff_factor)
        value = select(finite, select(due & jnp.isfinite(grown), grown, self.value), shrunk)
        return self._with(value=value, growth_tracker=select(due, 0, streak))


@stored_as("LogScale")
class LogScale(LossScale):
    """AniGen's scale `2**log_scale`: a finite step adds `growth`, and an overflow takes off 1.

    Both kinds of step are counted in integers, so the scale does not drift.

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
        return self._power(1).astype(jnp.float32)

    def update(self, finite: Flag) -> Self:
        finite = jnp.asarray(finite, bool)
        return self._with(
            good_steps=increment(self.good_steps, finite),
            bad_steps=increment(self.bad_steps, ~finite),
        )

    def _inverse(self) -> jax.Array:
        return self._power(-1)

    def _power(self, sign: int) -> jax.Array:
        """`2**(sign * log_scale)`, rounded as from float64 although only float32 may be at hand.

        With `growth = a / b`, the digits repeat every `b` good steps, so they come from a table.
        """
        ratio = Fraction(self.growth).limit_denominator(2**15)
        digits, exponents = _powers_of_two(sign * self.init, sign * self.growth, ratio.denominator)
        periods, index = jnp.divmod(self.good_steps, ratio.denominator)
        exponent = jnp.asarray(exponents)[index] + sign * (
            periods * ratio.numerator - self.bad_steps
        )
        value = jnp.asarray(digits, widest_float())[index]
        if leftover := (self.growth - float(ratio)) * ratio.denominator:
            drift = sign * leftover * periods.astype(value.dtype)
            exponent += jnp.floor(drift).astype(jnp.int32)
            value *= jnp.exp2(drift % 1)
        # Made from its bits: a computed power of two need not be exact.
        bits = jnp.clip(exponent + 127, 0, 255) << 23
        return value * jax.lax.bitcast_convert_type(bits, jnp.float32).astype(value.dtype)


@functools.lru_cache(maxsize=16)
def _powers_of_two(start: float, stride: float, length: int) -> tuple[Any, Any]:
    logs = start + stride * np.arange(length)
    return np.exp2(logs % 1), np.floor(logs).astype(np.int32)


def _check_scale(name: str, value: Scalar) -> jax.Array:
    return jnp.array(checks.number(name, value, above=0, at_most=_FLOAT32_MAX), jnp.float32)


def _times(tree: PyTree, factor: jax.Array) -> PyTree:
    leaves = flatten(tree).floating()
    return leaves.merge(scaled(dict(leaves), factor))
