"""What all initializers share: dtypes, bounds, layouts and shardings."""

from collections.abc import Callable, Sequence
from typing import Literal, Protocol, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from functrain._core import checks
from functrain._core.types import Scalar

Layout: TypeAlias = Literal["conv", "conv_transpose", "same"]
Shape: TypeAlias = tuple[int, ...]
Draw: TypeAlias = Callable[[jax.Array, Shape, np.dtype], jax.Array]
"""`draw(key, shape, dtype)`. The result may be wider than `dtype`."""

# Where each layout has the axes that torch puts first and second.
_CHANNELS = {"conv": (-1, -2), "conv_transpose": (-2, -1), "same": (0, 1)}


class Initializer(Protocol):
    def __call__(
        self,
        key: jax.Array,
        shape: Sequence[int],
        dtype: DTypeLike | None = None,
        out_sharding: NamedSharding | PartitionSpec | None = None,
    ) -> jax.Array: ...


def initializer(draw: Draw) -> Initializer:
    """`draw` with the signature that flax calls."""

    def initialize(
        key: jax.Array,
        shape: Sequence[int],
        dtype: DTypeLike | None = None,
        out_sharding: NamedSharding | PartitionSpec | None = None,
    ) -> jax.Array:
        wanted = jnp.dtype(jnp.float32 if dtype is None else dtype)
        drawn = draw(key, tuple(shape), wanted).astype(wanted)
        if out_sharding is not None:
            drawn = jax.sharding.reshard(drawn, out_sharding)
        return drawn

    return initialize


def in_torch_layout(draw: Draw, layout: Layout, least: int = 2, most: int = 5) -> Initializer:
    """An initializer for `layout` with `least` to `most` axes. `draw` sees torch's shape."""
    checks.one_of("layout", layout, _CHANNELS)

    def moved(key: jax.Array, shape: Shape, dtype: np.dtype) -> jax.Array:
        if not least <= len(shape) <= most:
            raise ValueError(f"this initializer needs {least} to {most} axes, got shape {shape}")
        torch_shape = np.moveaxis(np.broadcast_to(0, shape), _CHANNELS[layout], (0, 1)).shape
        weight = draw(key, torch_shape, dtype)
        if layout == "conv_transpose":
            weight = jnp.flip(weight, tuple(range(2, weight.ndim)))
        return jnp.moveaxis(weight, (0, 1), _CHANNELS[layout])

    return initializer(moved)


def drawing_dtype(dtype: np.dtype) -> np.dtype:
    """At least float32: half precision has too few values to draw from."""
    return np.dtype(np.float64 if dtype == np.float64 else np.float32)


def kept_within(values: jax.Array, low: Scalar, high: Scalar, dtype: np.dtype) -> jax.Array:
    """`values`, clipped so that rounding them to `dtype` cannot carry one past a bound."""
    is_traced = isinstance(low, jax.core.Tracer) or isinstance(high, jax.core.Tracer)
    if not is_traced and jnp.issubdtype(dtype, jnp.floating):
        stored = np.dtype(jax.dtypes.canonicalize_dtype(dtype))
        least, most = -_round_down(-float(low), stored), _round_down(float(high), stored)
        if least <= most:  # otherwise no value of the dtype lies between the bounds
            low, high = least, most
    return jnp.clip(values, low, high)


def _round_down(bound: float, dtype: np.dtype) -> float:
    """The largest finite value of `dtype` that is at most `bound`."""
    largest = float(jnp.finfo(dtype).max)
    nearest = np.array(np.clip(bound, -largest, largest), dtype)
    if float(nearest) > bound:
        nearest = np.nextafter(nearest, np.array(-largest, dtype))
    return float(nearest)
