"""Powers that keep their digits, and their range, over two billion steps."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from functrain._core import elementary
from functrain._core.types import Scalar
from functrain.schedules._steps import as_float, step_bytes

_OUT_OF_RANGE = 4096  # 2 to this power is infinite, and to its negative 0, in every float type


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
