"""flax's BatchNorm layers, with the running variance that torch keeps."""

import functools
import math
import sys
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

_Layer = TypeVar("_Layer")


def with_unbiased_variance(layer_class: type[_Layer]) -> type[_Layer]:
    """A subclass of linen's or nnx's `BatchNorm` whose running statistics can equal torch's.

    Both frameworks normalise a batch by its biased variance. But torch's running variance takes in
    the unbiased one, which is `n / (n - 1)` times as large for `n` values in a channel.

    The subclass has the same name, arguments and variables. Its `momentum` is still flax's, which
    is 1 minus torch's: for torch's default of 0.1, pass `momentum=0.9`.

    Args:
        layer_class: `flax.linen.BatchNorm` or `flax.nnx.BatchNorm`.

    >>> from flax import nnx
    >>> layer = with_unbiased_variance(nnx.BatchNorm)(1, momentum=0.9, rngs=nnx.Rngs(0))
    >>> _ = layer(jnp.array([[0.0], [2.0]]))
    >>> print(f"{layer.var[0]:.4f}")  # 0.9 * 1 + 0.1 * 2
    1.1000
    """
    base: Any = layer_class
    if base is getattr(sys.modules.get("flax.linen"), "BatchNorm", object()):
        return cast(type[_Layer], _linen_subclass(base))
    if base is getattr(sys.modules.get("flax.nnx"), "BatchNorm", object()):
        return cast(type[_Layer], _nnx_subclass(base))
    raise TypeError(
        f"layer_class must be flax.linen.BatchNorm or flax.nnx.BatchNorm, got {layer_class!r}"
    )


@functools.cache
def _linen_subclass(base: Any) -> Any:
    class BatchNorm(base):  # type: ignore[misc]
        def __call__(
            self, x: Array, use_running_average: bool | None = None, *, mask: Array | None = None
        ) -> Array:
            before = self.get_variable("batch_stats", "var")
            y: Array = super().__call__(x, use_running_average, mask=mask)
            if _is_training(self, use_running_average) and not self.is_initializing():
                after = self.get_variable("batch_stats", "var")
                before = 1.0 if before is None else before  # the layer has only now made it
                self.put_variable("batch_stats", "var", _unbiased(self, before, after, x, mask))
            return y

    return BatchNorm


@functools.cache
def _nnx_subclass(base: Any) -> Any:
    class BatchNorm(base):  # type: ignore[misc]
        def __call__(
            self, x: Array, use_running_average: bool | None = None, *, mask: Array | None = None
        ) -> Array:
            before = self.var[...]
            y: Array = super().__call__(x, use_running_average, mask=mask)
            if _is_training(self, use_running_average):
                self.var[...] = _unbiased(self, before, self.var[...], x, mask)
            return y

    return BatchNorm


def _is_training(layer: Any, use_running_average: bool | None) -> bool:
    if use_running_average is None:
        return not layer.use_running_average
    return not use_running_average


def _unbiased(
    layer: Any, before: Array | float, after: Array, x: Array, mask: Array | None
) -> Array:
    """`after` as it would be, had the layer taken in the batch's unbiased variance."""
    features = np.atleast_1d(layer.axis) % x.ndim
    reduced = tuple(axis for axis in range(x.ndim) if axis not in features)
    count: Array | int = math.prod(x.shape[axis] for axis in reduced)
    if mask is not None:
        count = jnp.broadcast_to(mask, x.shape).sum(reduced, dtype=int)
    if layer.axis_name is not None:
        count = jax.lax.psum(count, layer.axis_name, axis_index_groups=layer.axis_index_groups)
    taken_in = after - layer.momentum * before
    corrected: Array = after + taken_in / jnp.maximum(count - 1, 1)
    return jax.lax.stop_gradient(corrected.astype(after.dtype))
