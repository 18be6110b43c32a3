"""All leaves as one vector. They are never joined, so each keeps its sharding."""

import math

import jax
import jax.numpy as jnp

from functrain._core import cpu
from functrain._core.norms import global_norm
from functrain._core.types import Arrays, Scalar


def dot(a: Arrays, b: Arrays) -> jax.Array:
    # Not a matrix product, which an accelerator would round to half precision.
    sums = cpu.sums(lambda product: product, {name: a[name] * b[name] for name in a})
    return jnp.sum(jnp.stack(list(sums.values())))


def times(vector: Arrays, factor: Scalar) -> Arrays:
    return {name: leaf * jnp.asarray(factor, leaf.dtype) for name, leaf in vector.items()}


def plus(start: Arrays, factor: Scalar, direction: Arrays) -> Arrays:
    """`start + factor * direction`."""
    change = times(direction, factor)
    return {name: leaf + change[name] for name, leaf in start.items()}


def largest(vector: Arrays) -> jax.Array:
    """The largest size of an element."""
    return global_norm(vector, math.inf)
