"""Arithmetic that stays right in float32, on Python numbers and arrays alike."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from functrain._base.types import Flag, PyTree, Scalar
from functrain._xla.sharding import in_place_of, typed_like

COUNT_LIMIT = 2**31 - 1
"""Counters are int32, and stop here."""


def widest_float() -> np.dtype[Any]:
    """float64 under `jax_enable_x64`, otherwise float32."""
    return np.dtype(jax.dtypes.canonicalize_dtype(np.float64))


def dtype_of(value: Any) -> np.dtype[Any]:
    return np.dtype(jnp.result_type(value))


def working_dtype(value: Any) -> np.dtype[Any]:
    """The dtype that arithmetic on `value` is done in: at least float32."""
    return np.dtype(np.float64 if dtype_of(value) == np.float64 else np.float32)


def widen(value: Any) -> jax.Array:
    return jnp.asarray(value, working_dtype(value))


def is_zero(value: Any) -> bool:
    """Whether `value` is a Python zero. An array never is, so that tracing changes no structure."""
    return isinstance(value, int | float) and value == 0


def log(value: Scalar) -> Scalar:
    """The logarithm, taken in Python floats where the value is one."""
    if isinstance(value, jax.Array):
        return jnp.log(value)
    return math.log(value) if value else -math.inf


def one_minus_power(base: Scalar, exponent: jax.Array) -> jax.Array:
    """`1 - base**exponent` for a positive exponent, without the cancellation near base 1."""
    return -jnp.expm1(exponent * log(base))


def lerp(start: jax.Array, end: jax.Array, weight: Scalar) -> jax.Array:
    """`start + weight * (end - start)`, from the nearer end like torch, so exact at both."""
    near_start = weight < 0.5
    return select(near_start, start, end) + select(near_start, weight, weight - 1) * (end - start)


def select(flag: Flag, if_true: Any, if_false: Any) -> jax.Array:
    chosen: jax.Array = (
        (if_true if flag else if_false)
        if isinstance(flag, bool)
        else jnp.where(flag, typed_like(if_true, if_false), if_false)
    )
    return chosen


def replace_if(flag: Flag, new: PyTree, old: PyTree) -> PyTree:
    """`new` if `flag` and otherwise `old`, either way with the shardings of `old`."""
    return jax.tree.map(lambda a, b: in_place_of(select(flag, a, b), b), new, old)


def both(a: Flag, b: Flag) -> Flag:
    if isinstance(a, bool):
        return b if a else False
    return both(b, a) if isinstance(b, bool) else a & b


def negate(flag: Flag) -> Flag:
    return not flag if isinstance(flag, bool) else ~flag


def either(a: Flag, b: Flag) -> Flag:
    if isinstance(a, bool):
        return True if a else b
    return either(b, a) if isinstance(b, bool) else a | b


def stack_flags(flags: list[Flag]) -> jax.Array:
    if all(isinstance(flag, bool) for flag in flags):
        return jnp.asarray(np.array(flags, bool))
    if all(flag is flags[0] for flag in flags):
        return jnp.broadcast_to(flags[0], (len(flags),))
    return jnp.stack([jnp.asarray(flag) for flag in flags])


def increment(counter: jax.Array, flag: Flag = True) -> jax.Array:
    """`counter + flag`, which stops at the limit: a count that wrapped would be negative."""
    return counter + jnp.asarray(both(flag, counter < COUNT_LIMIT), counter.dtype)


def any_of(flags: list[Flag]) -> Flag:
    traced = [flag for flag in flags if not isinstance(flag, bool)]
    if any(flag is True for flag in flags):
        return True
    return jnp.any(stack_flags(list(traced))) if traced else False
