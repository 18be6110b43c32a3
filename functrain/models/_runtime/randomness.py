"""Keys and dropout."""

# mypy: disable-error-code="no-any-return"
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


def key_stream(key: Array | None) -> Iterator[Array]:
    """A new key for each draw."""
    if key is None:
        raise ValueError("this model draws random numbers: pass key=jax.random.key(seed)")
    count = 0
    while True:
        yield jax.random.fold_in(key, count)
        count += 1


@jax.jit(static_argnums=(1, 2))
def keep_mask(key: Array, rate: float, shape: tuple[int, ...]) -> Array:
    """True with the chance `1 - rate`, from a keyed hash of each element's position.

    It is several times cheaper than `jax.random.bernoulli`, and XLA fuses it into its reader.
    """
    if np.prod(shape, dtype=float) > 2**32:
        return jax.random.bernoulli(key, 1 - rate, shape)
    seeds = jax.random.key_data(key)
    bits = jax.lax.iota(jnp.uint32, int(np.prod(shape))).reshape(shape)
    for seed in (seeds[0], seeds[1]):
        bits = bits + seed
        bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
        bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
        bits ^= bits >> 16
    return bits < np.uint32(min((1 - rate) * 2**32, 2**32 - 1))


def dropout(x: Array, rate: float, train: bool, keys: Any) -> Array:
    if not train:
        return x
    if rate == 1:
        return x * 0
    keep = keep_mask(next(keys), rate, x.shape)
    return jnp.where(keep, x * (1 / (1 - rate)), 0)
