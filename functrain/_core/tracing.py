"""Tracing a function of one leaf once for each shape, not once for each leaf."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax

_Result = TypeVar("_Result")


def once_per_shape(function: Callable[..., _Result]) -> Callable[..., _Result]:
    """`function`, jitted for calls that are being traced anyway.

    An eager call goes straight through: a new closure would be compiled anew on every step.
    """
    jitted = jax.jit(function)

    def call(*arguments: Any) -> _Result:
        traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(arguments))
        result: _Result = (jitted if traced else function)(*arguments)
        return result

    return call
