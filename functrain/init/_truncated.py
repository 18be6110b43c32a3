"""Drawing from a normal distribution between two bounds, wherever they lie."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

from functrain._core.types import Scalar


def truncated_normal(
    key: jax.Array,
    shape: tuple[int, ...],
    dtype: np.dtype,
    mean: Scalar,
    std: Scalar,
    a: Scalar,
    b: Scalar,
) -> jax.Array:
    """`N(mean, std**2)` within `[a, b]`, up to rounding.

    JAX's own returns the lower bound once in 2^23 draws, however far out that is, and nothing
    but a bound if both lie in one tail.
    """
    # Taken in Python floats, since float32 may not tell the standardized bounds apart.
    lower, upper, width = (a - mean) / std, (b - mean) / std, (b - a) / std
    with np.errstate(over="ignore"):  # a bound that float32 cannot hold is as good as infinite
        numbers = [jnp.asarray(x, dtype) for x in (mean, std, a, b, lower, upper, width)]
    drawn: jax.Array = _draw(key, shape, *numbers)
    return drawn


@functools.partial(jax.jit, static_argnames="shape")
def _draw(
    key: jax.Array,
    shape: tuple[int, ...],
    mean: jax.Array,
    std: jax.Array,
    a: jax.Array,
    b: jax.Array,
    lower: jax.Array,
    upper: jax.Array,
    width: jax.Array,
) -> jax.Array:
    # In deviations, from the mean to the nearer bound. It is negative if they enclose the mean.
    distance = jnp.maximum(lower, -upper)
    # Far out, or over a narrow stretch, the distribution function takes too few values to invert.
    is_tail = (distance >= 2) | (distance > 10 * width)

    def in_tail() -> jax.Array:
        # Under vmap both branches run, and a width of 0 ends this one's loop at once.
        depth = _depth_in_tail(key, shape, distance, jnp.where(is_tail, width, 0))
        return jnp.where(lower > 0, a + std * depth, b - std * depth)

    def near_mean() -> jax.Array:
        return mean + std * _by_inversion(key, shape, lower, upper)

    drawn: jax.Array = jax.lax.cond(is_tail, in_tail, near_mean)
    return drawn


def _by_inversion(
    key: jax.Array, shape: tuple[int, ...], lower: jax.Array, upper: jax.Array
) -> jax.Array:
    """Standard normal values between `lower` and `upper`, from the inverse error function."""
    least, most = jax.lax.erf(lower / math.sqrt(2)), jax.lax.erf(upper / math.sqrt(2))
    level = jax.random.uniform(key, shape, lower.dtype, least, most)
    below_one = 1 - float(jnp.finfo(lower.dtype).epsneg)  # at 1 and -1 the inverse is infinite
    return math.sqrt(2) * jax.lax.erf_inv(jnp.clip(level, -below_one, below_one))


def _depth_in_tail(
    key: jax.Array, shape: tuple[int, ...], distance: jax.Array, width: jax.Array
) -> jax.Array:
    """How far past `distance` standard normal values lie, given that it is 0 to `width`.

    The density of a depth `t` is `exp(-distance * t) * exp(-t**2 / 2)`. Each value is drawn from
    the first factor, and kept with the probability of the second: at least 84% of them are.
    """
    mass = -jnp.expm1(-distance * width)

    def depth_at(level: jax.Array) -> jax.Array:
        return -jnp.log1p(-level * mass) / distance

    def redraw(state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        key, kept, is_pending = state
        key, depth_key, keep_key = jax.random.split(key, 3)
        level = jax.random.uniform(depth_key, shape, width.dtype)
        chance = jnp.exp(-(depth_at(level) ** 2) / 2)
        is_rejected = jax.random.uniform(keep_key, shape, width.dtype) > chance
        return key, jnp.where(is_pending, level, kept), is_pending & is_rejected

    start: tuple[jax.Array, ...] = (key, jnp.zeros(shape, width.dtype), jnp.ones(shape, bool))
    # The loop only picks levels, so the result can be differentiated.
    _, levels, _ = jax.lax.while_loop(lambda state: state[2].any(), redraw, start)
    return depth_at(levels)
