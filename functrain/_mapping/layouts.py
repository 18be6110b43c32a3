"""How a weight's axes lie in PyTorch and here."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from functrain._core.layers import LINEN_CONV_TRANSPOSE
from functrain._core.leaves import is_instance
from functrain._core.types import HostArray, Shape


class Layout(NamedTuple):
    """Two functions on numpy arrays, each the inverse of the other, for use in a `mapping`.

    They are applied to a weight and to its moments, so they should only move elements.

    Attributes:
        from_torch: Turns an array in torch's layout into one in ours.
        to_torch: Turns it back.

    >>> heads = Layout(lambda w: w.T.reshape(64, 4, 16), lambda w: w.reshape(64, 64).T)
    """

    from_torch: Callable[[Any], Any]
    to_torch: Callable[[Any], Any]


def torch_shape(layout: Layout, shape: Shape) -> Shape:
    return tuple(layout.to_torch(np.broadcast_to(np.float32(0), shape)).shape)


def our_shape(layout: Layout, shape: Shape) -> Shape:
    return tuple(layout.from_torch(np.broadcast_to(np.float32(0), shape)).shape)


def _flip_window(weight: HostArray) -> HostArray:
    return np.flip(weight, tuple(range(2, weight.ndim)))


SAME = Layout(lambda w: w, lambda w: w)
NAMED = {
    "same": SAME,
    "linear": Layout(np.transpose, np.transpose),
    "conv": Layout(
        lambda w: np.moveaxis(w, (0, 1), (-1, -2)), lambda w: np.moveaxis(w, (-1, -2), (0, 1))
    ),
    "conv_transpose": Layout(
        lambda w: np.moveaxis(_flip_window(w), (0, 1), (-2, -1)),
        lambda w: _flip_window(np.moveaxis(w, (-2, -1), (0, 1))),
    ),
    "conv1d": SAME,  # GPT-2's Conv1D is a Linear that is stored as flax stores one
}
# These two depend on the leaf's shape, so `with_heads` makes them.
LAYOUT_NAMES = (*NAMED, "split_heads", "merge_heads")


# Layouts that are made for a shape are cached, so that leaves which are alike compare as equal.
@functools.cache
def with_heads(shape: Shape, input_axes: int, *, transposed: bool = True) -> Layout:
    """For a Linear's kernel whose inputs, the first `input_axes`, or outputs are several axes."""
    matrix = math.prod(shape[:input_axes]), math.prod(shape[input_axes:])
    if transposed:
        return Layout(lambda w: w.T.reshape(shape), lambda w: w.reshape(matrix).T)
    return Layout(lambda w: w.reshape(shape), lambda w: w.reshape(matrix))


@functools.cache
def flattened(shape: Shape) -> Layout:
    """For a bias that has more axes than torch's one."""
    return Layout(lambda w: w.reshape(shape), lambda w: w.reshape(-1))


def default_layout(name: str, shape: Shape, module: Any) -> Layout:
    """The layout that the type of the leaf's module calls for, or else the leaf's name."""
    layer, _, field = name.rpartition(".")
    if field == "kernel" and len(shape) > 2:
        if is_instance(module, "flax.nnx", "ConvTranspose"):
            return NAMED["conv" if module.transpose_kernel else "conv_transpose"]
        return NAMED["conv_transpose" if LINEN_CONV_TRANSPOSE.search(layer) else "conv"]
    if field == "kernel" and len(shape) == 2:
        return NAMED["linear"]
    transposed = is_instance(module, "equinox.nn", "ConvTranspose")
    if field == "bias" and (transposed or is_instance(module, "equinox.nn", "Conv")):
        return flattened(shape)
    if field == "weight" and transposed:
        return _equinox_conv_transpose(module.groups)
    return SAME


def output_axis(name: str, shape: Shape, module: Any) -> int:
    """The axis along which torch counts the output features of the leaf's tensor."""
    layer, _, field = name.rpartition(".")
    if len(shape) < 2 or field == "bias":
        return 0
    is_embedding = field == "embedding" or is_instance(module, "equinox.nn", "Embedding")
    is_transposed = (
        is_instance(module, "flax.nnx", "ConvTranspose")
        or is_instance(module, "equinox.nn", "ConvTranspose")
        or LINEN_CONV_TRANSPOSE.search(layer)
    )
    return 1 if is_embedding or is_transposed else 0


@functools.cache
def _equinox_conv_transpose(groups: int) -> Layout:
    def swap_channels(weight: HostArray) -> HostArray:
        first, second, *window = weight.shape
        grouped = _flip_window(weight).reshape(groups, first // groups, second, *window)
        return grouped.swapaxes(1, 2).reshape(groups * second, first // groups, *window)

    return Layout(swap_channels, swap_channels)
