"""Pools and resizing. Arrays are (batch, channels, *space), as in torch."""

# mypy: disable-error-code="no-any-return"
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from functrain.models._runtime.norms import widened

PerAxis: TypeAlias = int | tuple[int, ...]


def per_axis(value: PerAxis, axes: int) -> tuple[int, ...]:
    return (value,) * axes if isinstance(value, int) else value


def windows(
    x: Array,
    first_axis: int,
    size: Sequence[int],
    stride: Sequence[int],
    dilation: Sequence[int],
) -> list[Array]:
    """For each place in a sliding window, the elements of `x` that it meets."""
    parts = [x]
    for axis, (count, step, gap) in enumerate(zip(size, stride, dilation, strict=True), first_axis):
        starts, length = range(0, count * gap, gap), x.shape[axis] - gap * (count - 1)
        parts = [
            jax.lax.slice_in_dim(part, n, n + length, step, axis) for part in parts for n in starts
        ]
    return parts


def pool_padding(
    x: Array, span: Any, stride: PerAxis, padding: PerAxis, ceil_mode: bool
) -> list[tuple[int, int]]:
    """For each axis of `x`. With `ceil_mode`, a last window may reach past the padding."""
    axes = len(span)
    widths = [(0, 0)] * (x.ndim - axes)
    for length, size, step, pad in zip(
        x.shape[-axes:], span, per_axis(stride, axes), per_axis(padding, axes), strict=True
    ):
        overhang = -(length + 2 * pad - size) % step
        fits = ceil_mode and pad + overhang < size
        widths.append((pad, pad + int(overhang) if fits else pad))
    return widths


def padded_for_max(
    x: Array,
    size: tuple[int, ...],
    stride: PerAxis,
    padding: PerAxis,
    dilation: PerAxis,
    ceil_mode: bool,
) -> Array:
    lowest = -np.inf if jnp.issubdtype(x.dtype, jnp.floating) else jnp.iinfo(x.dtype).min
    span = np.multiply(dilation, np.subtract(size, 1)) + 1
    return jnp.pad(x, pool_padding(x, span, stride, padding, ceil_mode), constant_values=lowest)


def max_pool(
    x: Array,
    size: tuple[int, ...],
    stride: PerAxis,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
) -> Array:
    """The first of equal elements gets the whole gradient."""
    axes, first = len(size), x.ndim - len(size) - 1
    steps, gaps = per_axis(stride, axes), per_axis(dilation, axes)
    x = jnp.moveaxis(padded_for_max(x, size, stride, padding, dilation, ceil_mode), first, -1)
    for n in reversed(range(axes)):  # one axis at a time
        x, *others = windows(x, first + n, size[n : n + 1], steps[n : n + 1], gaps[n : n + 1])
        for other in others:
            x = jnp.where((other > x) | jnp.isnan(other), other, x)
    return jnp.moveaxis(x, -1, first)


def max_pool_indices(
    x: Array,
    size: tuple[int, ...],
    stride: PerAxis,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
) -> Array:
    space = x.shape[-len(size) :]
    places = jnp.broadcast_to(jnp.arange(np.prod(space)).reshape(space), x.shape)
    sliding = (x.ndim - len(size), size, per_axis(stride, len(size)), per_axis(dilation, len(size)))
    values, indices = (
        jnp.stack(
            windows(padded_for_max(each, size, stride, padding, dilation, ceil_mode), *sliding)
        )
        for each in (x, places)
    )
    return jnp.take_along_axis(indices, values.argmax(0, keepdims=True), 0)[0]


def avg_pool(
    x: Array,
    size: tuple[int, ...],
    stride: PerAxis,
    padding: PerAxis = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor: int | None = None,
) -> Array:
    axes, leading = len(size), (1,) * (x.ndim - len(size))
    steps, widths = per_axis(stride, axes), pool_padding(x, size, stride, padding, ceil_mode)
    sums = jax.lax.reduce_window(
        widened(x), 0.0, jax.lax.add, leading + size, leading + steps, widths
    )
    counts = np.ones(())
    for axis in range(-axes, 0):
        pad, starts = widths[axis][0], np.arange(sums.shape[axis]) * steps[axis]
        low, high = (0, 2 * pad) if count_include_pad else (pad, pad)
        inside = np.minimum(starts + size[axis], x.shape[axis] + high) - np.maximum(starts, low)
        counts = np.multiply.outer(counts, inside)
    return (sums / (divisor or counts)).astype(x.dtype)


def weighted_along(x: Array, axis: int, positions: Any, weights: Any) -> Array:
    """Element `i` along `axis` is the sum of `x[positions[i, j]] * weights[i, j]`."""
    taken = jnp.take(x, np.clip(positions, 0, x.shape[axis] - 1), axis)
    weights = weights.reshape(weights.shape + (1,) * (x.ndim - axis - 1))
    return (taken * weights).sum(axis + 1).astype(x.dtype)


def adaptive_avg_pool(x: Array, size: tuple[int, ...]) -> Array:
    for axis, new in enumerate(size, x.ndim - len(size)):
        edges = np.arange(new + 1) * x.shape[axis]
        starts, ends = edges[:-1, None] // new, -(-edges[1:, None] // new)
        positions = starts + np.arange((ends - starts).max())
        x = weighted_along(x, axis, positions, (positions < ends) / (ends - starts))
    return x


def adaptive_max_pool(x: Array, size: tuple[int, ...]) -> tuple[Array, Array]:
    """The values, and their places in each image."""
    leading, space = x.shape[: -len(size)], x.shape[-len(size) :]
    places = np.zeros((1, 1), int)  # for each window, those that it covers
    for old, new in zip(space, size, strict=True):
        edges = np.arange(new + 1) * old
        starts, ends = edges[:-1, None] // new, -(-edges[1:, None] // new)
        along = np.minimum(starts + np.arange((ends - starts).max()), ends - 1)
        places = (old * places[:, None, :, None] + along[:, None]).reshape(len(places) * new, -1)
    flat = x.reshape(*leading, int(np.prod(space)))
    best = jnp.asarray(places)[np.arange(len(places)), flat[..., places].argmax(-1)]
    return jnp.take_along_axis(flat, best, -1).reshape(leading + size), best.reshape(leading + size)


def max_unpool(x: Array, indices: Array, size: tuple[int, ...]) -> Array:
    """Elements that go to the same place each get its gradient."""
    leading = x.shape[: -len(size)]
    rows = x.reshape(int(np.prod(leading)), -1)
    places, fixed = (
        (jnp.arange(len(rows))[:, None], indices.reshape(rows.shape)),
        jax.lax.stop_gradient(rows),
    )
    empty = jnp.zeros((len(rows), int(np.prod(size))), x.dtype)
    return empty.at[places].set(fixed).at[places].add(rows - fixed).reshape(leading + size)


def resampling_weight(distance: Any, mode: str) -> Any:
    t = abs(distance)
    if mode.startswith("linear"):
        return np.maximum(1 - t, 0)
    a = -0.5 if mode.endswith("antialias") else -0.75
    near, far = ((a + 2) * t - a - 3) * t * t + 1, a * (((t - 5) * t + 8) * t - 4)
    return np.where(t < 1, near, np.where(t < 2, far, 0))


def interpolate(
    x: Array,
    size: tuple[int, ...],
    mode: str,
    scales: tuple[float, ...] | None = None,
    align_corners: bool = False,
) -> Array:
    """torch's resizing, which `jax.image.resize` does not match."""
    for axis, new in enumerate(size, 2):
        old, places = x.shape[axis], np.arange(new)
        step = old / new if scales is None else 1 / scales[axis - 2]
        if mode.startswith("nearest"):
            if mode == "nearest" and new in (old, 2 * old):
                x = jnp.repeat(x, new // old, axis)
                continue
            middles = (places + 0.5 * (mode == "nearest-exact")).astype(np.float32)
            x = jnp.take(x, np.minimum((middles * np.float32(step)).astype(int), old - 1), axis)
            continue
        if align_corners:
            step = (old - 1) / max(new - 1, 1) * (new > 1)
        antialias = mode.endswith("antialias")
        if mode == "linear" and new == old:
            continue
        centers = places * step if align_corners and not antialias else (places + 0.5) * step - 0.5
        width = max(step, 1) if antialias else 1
        reach = int(np.ceil(width * (1 if mode.startswith("linear") else 2)))
        positions = np.floor(centers).astype(int)[:, None] + np.arange(1 - reach, reach + 1)
        weights = resampling_weight((positions - centers[:, None]) / width, mode)
        if antialias:
            weights *= (positions >= 0) & (positions < old)
            weights /= weights.sum(1, keepdims=True)
        x = weighted_along(x, axis, positions, weights)
    return x
