"""Functions of one element whose value or gradient is not JAX's own, at a kink or beyond it."""

# mypy: disable-error-code="no-any-return"
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike


def absolute(x: Array) -> Array:
    """Its gradient at 0 is 0."""
    return x * jnp.sign(x)


def clamp(x: Array, min: ArrayLike | None = None, max: ArrayLike | None = None) -> Array:
    """At a bound, `x` gets the whole gradient."""
    if min is not None:
        x = jnp.where((x < min) | jnp.isnan(min), min, x)
    if max is not None:
        x = jnp.where((x > max) | jnp.isnan(max), max, x)
    return x


def hardtanh(x: Array, min_val: float, max_val: float) -> Array:
    """At a bound, `x` gets no gradient."""
    return jnp.where(x >= max_val, max_val, jnp.where(x <= min_val, min_val, x)).astype(x.dtype)


def gelu(x: Array, approximate: str = "none") -> Array:
    if approximate == "tanh":
        return jax.nn.gelu(x, approximate=True)
    return 0.5 * x * (1 + jax.lax.erf(x * 0.5**0.5))


def elu(x: Array, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Array:
    negative = jnp.where(x > 0, 0, x)
    return scale * jnp.where(x > 0, x, alpha * jnp.expm1(input_scale * negative))


def softplus(x: Array, beta: float = 1, threshold: float = 20) -> Array:
    return jnp.where(beta * x > threshold, x, jax.nn.softplus(beta * x) / beta)


def xlogy(x: ArrayLike, other: ArrayLike) -> Array:
    """`x * log(other)`, which is 0 where `x` is."""
    undefined = jnp.equal(x, 0) & jnp.less_equal(other, 0)
    return jnp.log(jnp.where(undefined, 1, other)) * x


def xlog1py(x: ArrayLike, other: ArrayLike) -> Array:
    undefined = jnp.equal(x, 0) & jnp.less_equal(other, -1)
    return jnp.log1p(jnp.where(undefined, 0, other)) * x


def power(x: ArrayLike, exponent: Array) -> Array:
    """The gradients of `0 ** 0` are 0."""
    return jnp.where(jnp.equal(x, 0) & (exponent == 0), 1, x) ** exponent


def digamma(x: Array) -> Array:
    """By reflection below 0, where the derivative of JAX's own is off."""
    negative = jnp.where(x < 0, x, -0.5)
    reflected = jax.lax.digamma(1 - negative) - np.pi / jnp.tan(np.pi * (negative % 1))
    return jnp.where(x < 0, reflected, jax.lax.digamma(jnp.where(x < 0, 1, x)))


def atan2(x: Array, other: Array) -> Array:
    """Its gradient at the origin is 0."""
    at_origin = (x == 0) & (other == 0)
    angle = jnp.atan2(x, jnp.where(at_origin, 1, other))
    return jnp.where(at_origin, jax.lax.stop_gradient(jnp.atan2(x, other)), angle)
