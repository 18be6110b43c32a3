"""The two products that a transformer is made of."""

# mypy: disable-error-code="no-any-return"
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from functrain.models._runtime.randomness import dropout


def linear(x: Array, weight: Array, bias: Array | None = None) -> Array:
    """`weight` has torch's layout, (outputs, inputs)."""
    y = x @ weight.T
    return y if bias is None else y + bias


def safe_softmax(x: Array, dim: int) -> Array:
    """It gives 0 where all of `x` is `-inf`."""
    top = jax.lax.stop_gradient(x.max(dim, keepdims=True, initial=-np.inf))
    weights = jnp.exp(x - jnp.where(top == -np.inf, 0, top))
    return weights * (1 / jnp.where(top == -np.inf, 1, weights.sum(dim, keepdims=True)))


def attention(
    query: Array,
    key: Array,
    value: Array,
    mask: Array | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    rate: float = 0.0,
    keys: Any = None,
) -> Array:
    """Arrays are (..., heads, length, features). A query that may see no key gives 0."""
    if query.ndim > 2 and query.shape[-3] > key.shape[-3]:
        key = jnp.repeat(key, query.shape[-3] // key.shape[-3], -3)
    if query.ndim > 2 and query.shape[-3] > value.shape[-3]:
        value = jnp.repeat(value, query.shape[-3] // value.shape[-3], -3)
    scores = (query @ key.mT).astype(jnp.promote_types(query.dtype, jnp.float32))
    scores *= query.shape[-1] ** -0.5 if scale is None else scale
    if is_causal:
        scores = jnp.where(jnp.tri(query.shape[-2], key.shape[-2], dtype=bool), scores, -np.inf)
    if mask is not None:
        scores = jnp.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
    return dropout(safe_softmax(scores, -1), rate, rate > 0, keys).astype(value.dtype) @ value
