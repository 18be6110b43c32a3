"""Arithmetic that stays right in float32, on Python numbers and arrays alike."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from functrain._core import elementary
from functrain._core.sharding import in_place_of, typed_like
from functrain._core.types import DType, Flag, PyTree, Scalar

COUNT_LIMIT = 2**31 - 1
"""Counters are int32, and stop here."""


def widest_float() -> DType:
    """float64 under `jax_enable_x64`, otherwise float32."""
    return np.dtype(jax.dtypes.canonicalize_dtype(np.float64))


def dtype_of(value: Any) -> DType:
    return np.dtype(jnp.result_type(value))


def working_dtype(value: Any) -> DType:
    """The dtype that arithmetic on `value` is done in: at least float32."""
    if dtype_of(value) == np.float64:
        return np.dtype(np.float64)
    return np.dtype(np.float32)


def widen(value: Any) -> jax.Array:
    return jnp.asarray(value, working_dtype(value))


def is_zero(value: object) -> bool:
    """Whether `value` is a Python zero. An array never is, so that tracing changes no structure."""
    return isinstance(value, int | float) and value == 0


def log(value: Scalar) -> Scalar:
    """The logarithm, taken in Python floats where the value is one."""
    if isinstance(value, jax.Array):
        return elementary.log(value)
    if value == 0:
        return -math.inf
    return math.log(value)


def one_minus_power(base: Scalar, exponent: jax.Array) -> jax.Array:
    """`1 - base**exponent` for a positive exponent, without the cancellation near base 1."""
    return -elementary.expm1(exponent * log(base))


def lerp(start: jax.Array, end: jax.Array, weight: Scalar) -> jax.Array:
    """`start + weight * (end - start)`, from the nearer end like torch, so exact at both."""
    near_start = weight < 0.5
    return select(near_start, start, end) + select(near_start, weight, weight - 1) * (end - start)


def select(flag: Flag, if_true: Any, if_false: Any) -> jax.Array:
    """`jnp.where` with one flag. A Python bool chooses while tracing, and compiles to nothing."""
    chosen: jax.Array
    if isinstance(flag, bool):
        chosen = if_true if flag else if_false
    else:
        chosen = jnp.where(flag, typed_like(if_true, if_false), if_false)
    return chosen


def replace_if(flag: Flag, new: PyTree, old: PyTree) -> PyTree:
    """`new` if `flag` and otherwise `old`, either way with the shardings of `old`."""
    return jax.tree.map(lambda a, b: in_place_of(select(flag, a, b), b), new, old)


def both(a: Flag, b: Flag) -> Flag:
    """`a and b`, as a Python bool if that is known while tracing."""
    if a is False or b is False:
        return False
    if a is True:
        return b
    if b is True:
        return a
    return a & b


def negate(flag: Flag) -> Flag:
    if isinstance(flag, bool):
        return not flag
    return ~flag


def either(a: Flag, b: Flag) -> Flag:
    """`a or b`, as a Python bool if that is known while tracing."""
    if a is True or b is True:
        return True
    if a is False:
        return b
    if b is False:
        return a
    return a | b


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
    if any(flag is True for flag in flags):
        return True
    traced: list[Flag] = [flag for flag in flags if flag is not False]
    if not traced:
        return False
    return jnp.any(stack_flags(traced))
