"""Keys and dropout."""

# mypy: disable-error-code="no-any-return"
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array


def key_stream(key: Array | None) -> Iterator[Array]:
    """A new key for each draw."""
    if key is None:
        raise ValueError("this model draws random numbers: pass key=jax.random.key(seed)")
    count = 0
    while True:
        yield jax.random.fold_in(key, count)
        count += 1


def dropout(x: Array, rate: float, train: bool, keys: Any) -> Array:
    if not train:
        return x
    if rate == 1:
        return x * 0
    keep = jax.random.bernoulli(next(keys), 1 - rate, x.shape)
    return jnp.where(keep, x * (1 / (1 - rate)), 0)
