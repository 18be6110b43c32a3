"""The ways in which a JAX array can hold the elements of a torch tensor."""

import itertools
import math
import operator
from dataclasses import dataclass

import numpy as np

from functrain._core.types import HostArray, Shape


@dataclass(frozen=True)
class Layout:
    """JAX's array, reshaped to `shape` and transposed by `order`, is in torch's order."""

    shape: Shape
    order: tuple[int, ...]

    @classmethod
    def flat(cls, size: int) -> "Layout":
        return cls((size,), (0,))

    @property
    def transposes(self) -> bool:
        return self.order != tuple(range(len(self.order)))

    def to_torch(self, array: HostArray, shape: Shape) -> HostArray:
        return array.reshape(self.shape).transpose(self.order).reshape(shape)

    def to_jax(self, array: HostArray, shape: Shape) -> HostArray:
        transposed = array.reshape([self.shape[axis] for axis in self.order])
        return transposed.transpose(inverse(self.order)).reshape(shape)


def inverse(order: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(int(axis) for axis in np.argsort(order))


def squeezed(shape: Shape) -> Shape:
    return tuple(length for length in shape if length != 1) or (1,)


def evident_layouts(torch_shape: Shape, jax_shape: Shape) -> list[Layout]:
    """The layouts that the two shapes announce. Any other is a mix-up in an input or an output."""
    theirs, ours = squeezed(torch_shape), squeezed(jax_shape)
    if math.prod(theirs) != math.prod(ours):
        return []
    layouts = []
    if _only_merges_axes(theirs, ours) or _only_merges_axes(ours, theirs):
        layouts.append(Layout.flat(math.prod(ours)))
    elif sorted(theirs) == sorted(ours):
        layouts.append(Layout(ours, _order_by_lengths(theirs, ours)))

    rank = len(jax_shape)
    is_image = rank >= 4 or (rank == 3 and torch_shape != jax_shape)
    if is_image:
        channels_first = (0, rank - 1, *range(1, rank - 1))
        if tuple(jax_shape[axis] for axis in channels_first) == torch_shape:
            layouts.append(Layout(jax_shape, channels_first))
    return layouts


def _only_merges_axes(coarse: Shape, fine: Shape) -> bool:
    cuts = set(itertools.accumulate(fine, operator.mul))
    return cuts.issuperset(itertools.accumulate(coarse, operator.mul))


def _order_by_lengths(theirs: Shape, ours: Shape) -> tuple[int, ...]:
    """Axes of equal length keep their order."""
    order: list[int] = []
    for length in theirs:
        order.append(next(a for a, own in enumerate(ours) if own == length and a not in order))
    return tuple(order)
