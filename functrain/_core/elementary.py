"""Exponentials, logarithms and powers that keep their digits on a TPU too.

By default a TPU takes these from a fast unit that is off by up to 4,000 ULP in float32
(https://docs.jax.dev/en/latest/accuracy.html). Its square roots and sines are good as they are.
"""

import math

import jax
import jax.numpy as jnp
from jax import lax

from functrain._core.types import Scalar

_HIGHEST = lax.AccuracyMode.HIGHEST


def exp(x: Scalar) -> jax.Array:
    return lax.exp(x, accuracy=_HIGHEST)


def expm1(x: Scalar) -> jax.Array:
    return lax.expm1(x, accuracy=_HIGHEST)


def log(x: Scalar) -> jax.Array:
    return lax.log(x, accuracy=_HIGHEST)


def log1p(x: Scalar) -> jax.Array:
    return lax.log1p(x, accuracy=_HIGHEST)


def exp2(x: Scalar) -> jax.Array:
    """`2**x` for an `x` near 0. Further out, the rounding of the product shows."""
    return exp(x * math.log(2))


@jax.jit
def ldexp(x: jax.Array, exponent: jax.Array) -> jax.Array:
    """`x * 2**exponent`. The power is made from its bits, where JAX's own computes it."""
    info = jnp.finfo(x.dtype)
    fraction, own_exponent = jnp.frexp(x)
    biased = jnp.clip(own_exponent + exponent + info.maxexp - 2, 0, 2 * info.maxexp - 1)
    bits = biased.astype(f"int{info.bits}") << info.nmant
    product = 2 * fraction * lax.bitcast_convert_type(bits, x.dtype)
    return jnp.where(jnp.isfinite(x) & (x != 0), product, x)


def sigmoid(x: jax.Array) -> jax.Array:
    return 1 / (1 + exp(-x))


def power(base: jax.Array, exponent: Scalar) -> jax.Array:
    """`base**exponent`. JAX's own has no way to ask for accuracy."""
    if isinstance(exponent, int | float) and exponent in (0, 1, 2):
        return base ** int(exponent)
    result: jax.Array = _power(base, exponent)
    return result


@jax.jit
def _power(base: jax.Array, exponent: Scalar) -> jax.Array:
    plain = base**exponent

    def by_logarithm() -> jax.Array:
        is_ordinary = (base > 0) & jnp.isfinite(base) & jnp.isfinite(exponent)
        logarithm = log(jnp.where(is_ordinary, base, 1).astype(plain.dtype))
        return jnp.where(is_ordinary, exp(exponent * logarithm), plain)

    result: jax.Array = lax.platform_dependent(tpu=by_logarithm, default=lambda: plain)
    return result


@jax.jit
def reciprocal(x: jax.Array) -> jax.Array:
    """`1 / x` in float32, rounded correctly. On a GPU or a TPU, a division need not be."""
    result: jax.Array = lax.platform_dependent(x, cpu=lambda x: 1 / x, default=_by_long_division)
    return result


def _by_long_division(x: jax.Array) -> jax.Array:
    bits = lax.bitcast_convert_type(x, jnp.uint32)
    significand = bits & 0x7FFFFF | 0x800000
    # 2**47 // significand, eight bits at a time so as to fit 32.
    quotient, remainder = jnp.zeros_like(bits), jnp.full_like(bits, 2**23)
    for _ in range(3):
        digit, remainder = jnp.divmod(remainder << 8, significand)
        quotient = (quotient << 8) + digit
    quotient += 2 * remainder > significand
    # The quotient's leading bit adds one to the exponent.
    result_bits = ((252 - (bits >> 23)) << 23) + quotient
    is_ordinary = (x >= 2.0**-126) & (x < 2.0**126)
    return jnp.where(is_ordinary, lax.bitcast_convert_type(result_bits, jnp.float32), 1 / x)
