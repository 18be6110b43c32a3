"""A float32 times a Python float, with float64's rounding although float64 may not be at hand."""

import math

import jax
import jax.numpy as jnp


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
