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
    may_flatten = x.ndim > 2 and x.size and not any(jax.typeof(x).sharding.spec[1:])
    if jax.default_backend() == "cpu" and may_flatten and weight.ndim == 2:
        # For a matrix, XLA takes the weight's gradient without a slow transposition.
        y = (x.reshape(-1, x.shape[-1]) @ weight.T).reshape(*x.shape[:-1], -1)
    else:
        y = x @ weight.T
    return y if bias is None else y + bias


def softmax(x: Array, dim: int) -> Array:
    """As in torch, the gradient comes from the result alone, and is 0 where that is saturated."""
    function = jax.custom_jvp(lambda x: jax.nn.softmax(x, dim))
    function.defjvps(lambda dx, y, x: y * (dx - (y * dx).sum(dim, keepdims=True)))
    return function(x)


def safe_softmax(x: Array, dim: int) -> Array:
    """It gives 0 where all of `x` is `-inf`."""
    top = jax.lax.stop_gradient(x.max(dim, keepdims=True, initial=-np.inf))
    weights = jnp.exp(x - jnp.where(top == -np.inf, 0, top))
    return weights * (1 / jnp.where(top == -np.inf, 1, weights.sum(dim, keepdims=True)))


def fused_attention(
    query: Array, key: Array, value: Array, mask: Array | None, is_causal: bool, scale: float | None
) -> Array:
    if mask is not None and is_causal:
        mask &= jnp.tri(query.shape[2], key.shape[2], dtype=bool)
    arrays = [array.swapaxes(1, 2).astype(value.dtype) for array in (query, key, value)]
    y = jax.nn.dot_product_attention(
        arrays[0], arrays[1], arrays[2], mask=mask, scale=scale, is_causal=is_causal
    ).swapaxes(1, 2)
    return y if mask is None else jnp.where(mask.any(-1, keepdims=True), y, 0)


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
    is_plain = not rate and query.ndim == 4 and key.shape == value.shape
    is_plain = is_plain and len(query) == len(key) and query.shape[1] >= key.shape[1]
    if jax.default_backend() == "gpu" and is_plain and (mask is None or mask.dtype == bool):
        return fused_attention(query, key, value, mask, is_causal, scale)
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
