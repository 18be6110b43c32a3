"""Indexing and padding, by torch's rules."""

# mypy: disable-error-code="no-any-return"
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


def embedding(ids: Array, weight: Array, padding_idx: int | None = None) -> Array:
    """An id that is out of range gives NaN. The row for padding gets no gradient."""
    rows = weight.at[ids].get(mode="fill", wrap_negative_indices=False)
    if padding_idx is None:
        return rows
    return jnp.where((ids == padding_idx)[..., None], jax.lax.stop_gradient(rows), rows)


def gather(x: Array, dim: int, index: Array) -> Array:
    """Along the other axes, `index` may be shorter than `x`."""
    if index.size == 0:
        return jnp.zeros(index.shape, x.dtype)
    x, wide = jnp.atleast_1d(x, index)
    window = [slice(size) for size in wide.shape]
    window[dim] = slice(None)
    return jnp.take_along_axis(x[tuple(window)], wide, dim).reshape(index.shape)


def scatter(x: Array, dim: int, index: Array, src: Any, reduce: str | None = None) -> Array:
    if index.size == 0:
        return x
    target, index = jnp.atleast_1d(x, index)
    if jnp.ndim(src):
        src = src[tuple(slice(size) for size in index.shape)]
    positions = list(jnp.indices(index.shape, sparse=True))
    positions[dim] = index
    at = target.at[tuple(positions)]
    updates: Any = {None: at.set, "sum": at.add, "prod": at.mul, "amax": at.max, "amin": at.min}
    return updates[reduce](jnp.asarray(src, x.dtype)).reshape(x.shape)


def scatter_reduce(
    x: Array, dim: int, index: Array, src: Array, reduce: str, include_self: bool
) -> Array:
    counts = scatter(jnp.zeros(x.shape, int), dim, index, 1, "sum")
    if not include_self:
        limits: Any = jnp.finfo if jnp.issubdtype(x.dtype, jnp.floating) else jnp.iinfo
        neutral = {"prod": 1, "amax": limits(x.dtype).min, "amin": limits(x.dtype).max}
        x = jnp.where(counts > 0, neutral.get(reduce, 0), x)
    if reduce != "mean":
        return scatter(x, dim, index, src, reduce)
    total, counts = scatter(x, dim, index, src, "sum"), jnp.maximum(counts + include_self, 1)
    return total / counts if jnp.issubdtype(x.dtype, jnp.floating) else total // counts


def masked_scatter(x: Array, mask: Array, source: Array) -> Array:
    x, mask = jnp.broadcast_arrays(x, mask)
    if source.size == 0:
        return x
    positions = jnp.maximum(jnp.cumsum(mask) - 1, 0).reshape(mask.shape)
    return jnp.where(mask, jnp.take(source, positions), x)


def searchsorted(sorted_sequence: Array, x: Any, right: bool = False) -> Array:
    if sorted_sequence.ndim > 1:
        return jax.vmap(lambda row, values: searchsorted(row, values, right))(sorted_sequence, x)
    return jnp.searchsorted(sorted_sequence, x, "right" if right else "left")


def padded(x: Array, pad: tuple[int, ...], mode: str = "constant", value: float = 0) -> Array:
    """`pad` has two widths for each axis, from the last one back. A negative width crops."""
    widths = list(zip(pad[::2], pad[1::2], strict=True))[::-1]
    widths = [(0, 0)] * (x.ndim - len(widths)) + widths
    if mode == "constant":
        return jax.lax.pad(x, jnp.asarray(value, x.dtype), [(*pair, 0) for pair in widths])
    if mode == "circular":  # it alone crops first
        x = jax.lax.pad(x, jnp.zeros((), x.dtype), [(min(a, 0), min(b, 0), 0) for a, b in widths])
        return jnp.pad(x, np.maximum(widths, 0), "wrap")
    x = jnp.pad(x, np.maximum(widths, 0), "edge" if mode == "replicate" else mode)
    return jax.lax.pad(x, jnp.zeros((), x.dtype), [(min(a, 0), min(b, 0), 0) for a, b in widths])


def unfold(x: Array, dimension: int, size: int, step: int) -> Array:
    """Windows along an axis. Their elements are a new last axis."""
    if x.ndim == 0:
        return x[None][:size]
    axis = dimension % x.ndim
    starts = np.arange(0, x.shape[axis] - size + 1, step)
    return jnp.moveaxis(jnp.take(x, starts[:, None] + np.arange(size), axis), axis + 1, -1)


def write_through(x: Array, view: Callable[[Array], Array], new: Array) -> Array:
    """`x` with `new` in place of the elements that `view` shows."""
    positions = view(jnp.arange(x.size).reshape(x.shape))
    return x.ravel().at[positions].set(new).reshape(x.shape)


def as_strided(x: Array, size: tuple[int, ...], stride: tuple[int, ...], offset: int = 0) -> Array:
    steps = [
        index * step for index, step in zip(np.indices(size, sparse=True), stride, strict=True)
    ]
    positions = sum(steps, np.full(size, offset))
    if positions.max(initial=-1) >= x.size:
        raise ValueError(f"as_strided reaches past the {x.size} elements of its array")
    return x.ravel()[positions]


def embedding_bag(
    weight: Array,
    ids: Array,
    offsets: Array,
    mode: str,
    shares: Array | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Array:
    """The "sum", "mean" or "max" of the rows for each run of `ids` that starts at an offset."""
    count = len(offsets) - include_last_offset
    bags = jnp.searchsorted(offsets, jnp.arange(len(ids)), "right") - 1
    if padding_idx is not None:
        bags = jnp.where(ids == padding_idx % len(weight), count, bags)  # it is in no bag
    rows = embedding(ids, weight) * (1 if shares is None else shares[:, None])
    sizes = jax.ops.segment_sum(jnp.ones(len(ids), rows.dtype), bags, count)[:, None]
    if mode != "max":
        return jax.ops.segment_sum(rows, bags, count) / (
            jnp.maximum(sizes, 1) if mode == "mean" else 1
        )
    # The first of equal rows gets the whole gradient.
    is_top = rows == jax.ops.segment_max(jax.lax.stop_gradient(rows), bags, count)[bags]
    first = jax.ops.segment_min(
        jnp.where(is_top, jnp.arange(len(ids))[:, None], len(ids)), bags, count
    )
    return jnp.where(sizes > 0, jnp.take_along_axis(rows, first, 0, mode="clip"), 0)
