"""How a weight's axes lie in PyTorch and here."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from functrain._base.types import HostArray
from functrain._frameworks.layers import LINEN_CONV_TRANSPOSE
from functrain._trees.leaves import is_instance


class Layout(NamedTuple):
    """Two functions on numpy arrays, each the inverse of the other, for use in a `mapping`.

    They are applied to a weight and to its moments, so they should only move elements.

    >>> heads = Layout(lambda w: w.T.reshape(64, 4, 16), lambda w: w.reshape(64, 64).T)
    """

    from_torch: Callable[[Any], Any]
    to_torch: Callable[[Any], Any]


def torch_shape(layout: Layout, shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(layout.to_torch(np.broadcast_to(np.float32(0), shape)).shape)


def our_shape(layout: Layout, shape: tuple[int, ...]) -> tuple[int, ...]:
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


def default_layout(name: str, shape: tuple[int, ...], module: Any) -> Layout:
    """The layout that the type of the leaf's module calls for, or else the leaf's name."""
    layer, _, field = name.rpartition(".")
    if is_instance(module, "flax.nnx", "LinearGeneral") and field in ("kernel", "bias"):
        outputs = math.prod(module.out_features)
        if field == "bias":
            return _reshaped(shape)
        return Layout(lambda w: w.T.reshape(shape), lambda w: w.reshape(-1, outputs).T)
    if field == "kernel" and len(shape) > 2:
        if is_instance(module, "flax.nnx", "ConvTranspose"):
            return NAMED["conv" if module.transpose_kernel else "conv_transpose"]
        return NAMED["conv_transpose" if LINEN_CONV_TRANSPOSE.search(layer) else "conv"]
    if field == "kernel" and len(shape) == 2:
        return NAMED["linear"]
    transposed = is_instance(module, "equinox.nn", "ConvTranspose")
    if field == "bias" and (transposed or is_instance(module, "equinox.nn", "Conv")):
        return _reshaped(shape)
    if field == "weight" and transposed:
        return _equinox_conv_transpose(module.groups)
    return SAME


def _reshaped(shape: tuple[int, ...]) -> Layout:
    return Layout(lambda w: w.reshape(shape), lambda w: w.reshape(-1))


def _equinox_conv_transpose(groups: int) -> Layout:
    def swap_channels(weight: HostArray) -> HostArray:
        first, second, *window = weight.shape
        grouped = _flip_window(weight).reshape(groups, first // groups, second, *window)
        return grouped.swapaxes(1, 2).reshape(groups * second, first // groups, *window)

    return Layout(swap_channels, swap_channels)
