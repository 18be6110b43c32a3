"""Norms and order, by torch's rules."""

# mypy: disable-error-code="no-any-return"
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from functrain.models._runtime.elementwise import absolute


def root(x: Array, degree: float = 2) -> Array:
    """Its gradient at 0 is 0."""
    positive = jnp.where(x == 0, 1, x)
    return jnp.where(x == 0, 0, jnp.sqrt(positive) if degree == 2 else positive ** (1 / degree))


def vector_norm(x: Array, ord: float = 2, axis: Any = None, keepdims: bool = False) -> Array:
    if ord == 2:
        return root(jnp.square(x).sum(axis, keepdims=keepdims))
    if ord == 0:
        return (x != 0).sum(axis, x.dtype, keepdims=keepdims)
    if ord == np.inf:
        return absolute(x).max(axis, keepdims=keepdims)
    if ord == -np.inf:
        return absolute(x).min(axis, keepdims=keepdims)
    powers = jnp.where(x == 0, 0 if ord > 0 else np.inf, absolute(jnp.where(x == 0, 1, x)) ** ord)
    return root(powers.sum(axis, keepdims=keepdims), ord)


def cdist(x1: Array, x2: Array, p: float, compute_mode: int | None = None) -> Array:
    differences = x1[..., :, None, :] - x2[..., None, :, :]
    if p != np.inf:
        return vector_norm(differences, p, -1)
    # Each of equal maxima gets the whole gradient.
    sizes = absolute(differences)
    top = jax.lax.stop_gradient(sizes.max(-1, keepdims=True, initial=0))
    return top[..., 0] + jnp.where(sizes == top, sizes - top, 0).sum(-1)


def sort(x: Array, axis: int, descending: bool = False) -> tuple[Array, Array]:
    order = jnp.argsort(x, axis, descending=descending)
    return jnp.take_along_axis(x, order, axis), order


def topk(x: Array, k: int, axis: int = -1, largest: bool = True) -> tuple[Array, Array]:
    if largest:
        order = jnp.moveaxis(jax.lax.top_k(jnp.moveaxis(x, axis, -1), k)[1], -1, axis)
    else:
        order = jax.lax.slice_in_dim(jnp.argsort(x, axis), 0, k, axis=axis)
    return jnp.take_along_axis(x, order, axis), order


def kth_value(x: Array, k: int, axis: int, keepdims: bool = False) -> tuple[Array, Array]:
    values, order = sort(x, axis)
    return (
        jax.lax.index_in_dim(values, k - 1, axis, keepdims),
        jax.lax.index_in_dim(order, k - 1, axis, keepdims),
    )


def median(x: Array) -> Array:
    """The lower of the two middle elements. Equal ones share the gradient."""
    middle = jax.lax.stop_gradient(jnp.sort(x, None)[(x.size - 1) // 2])
    return jnp.where((x == middle) | jnp.isnan(x), x, x.min() - 1).max()


def cummax(x: Array, axis: int) -> tuple[Array, Array]:
    axis %= x.ndim
    is_record = (x == jax.lax.cummax(jax.lax.stop_gradient(x), axis)) | jnp.isnan(x)
    positions = jax.lax.broadcasted_iota(int, x.shape, axis)
    indices = jax.lax.cummax(jnp.where(is_record, positions, 0), axis)
    return jnp.take_along_axis(x, indices, axis), indices


def histc(x: Array, bins: int, min: float, max: float) -> Array:
    low, high = (x.min(), x.max()) if min == max and x.size else (min, max)
    low, high = low - (low == high), high + (low == high)
    chosen = jnp.minimum(((x - low) * bins / (high - low)).astype(int), bins - 1)
    inside = (x >= low) & (x <= high)
    return jnp.zeros(bins, x.dtype).at[chosen].add(inside.astype(x.dtype))
