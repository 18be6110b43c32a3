"""The arithmetic between some of our leaves and the tensors of torch's that they hold."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from functrain._core.types import Shape
from functrain._mapping.layouts import NAMED, Layout, torch_shape


@dataclass(frozen=True)
class Packing:
    """Each leaf is a stack of layers. In one layer, the leaves take torch's layout, are joined
    along `axis`, and are cut into `parts` tensors. Usually there is one of each, and no stack.

    It holds no names, so leaves that are packed alike can share one traced function.
    """

    stack: Shape
    shapes: tuple[Shape, ...]
    """For each leaf, the shape of one layer."""
    layouts: tuple[Layout, ...]
    axis: int = 0
    """The axis of torch's tensors that counts their output features."""
    parts: int = 1
    sizes: tuple[int, ...] | None = None
    """The length along `axis` of each of several parts, if it is known."""

    @property
    def is_one_to_one(self) -> bool:
        return not self.stack and self.parts == 1 and len(self.shapes) == 1

    @property
    def only_moves_axes(self) -> bool:
        return self.is_one_to_one and self.layouts[0] in (
            NAMED["same"],
            NAMED["linear"],
            NAMED["conv"],
        )

    @property
    def lacks_sizes(self) -> bool:
        return self.parts > 1 and self.sizes is None

    def piece_shapes(self) -> list[Shape]:
        """For each leaf, the shape of one layer in torch's layout."""
        return list(map(torch_shape, self.layouts, self.shapes))

    def joined_shape(self) -> Shape:
        pieces = self.piece_shapes()
        if len(pieces) == 1:
            return pieces[0]
        return with_length(pieces[0], self.axis, sum(piece[self.axis] for piece in pieces))

    def part_shapes(self) -> list[Shape]:
        joined = self.joined_shape()
        if self.parts == 1:
            return [joined]
        return [with_length(joined, self.axis, size) for size in self._known_sizes()]

    def layer_to_torch(self, arrays: Sequence[Any]) -> list[Any]:
        """One layer of each leaf, as that layer's tensors. It takes numpy's arrays or JAX's."""
        pieces = [layout.to_torch(a) for layout, a in zip(self.layouts, arrays, strict=True)]
        joined = concatenated(pieces, self.axis)
        return [joined] if self.parts == 1 else cut(joined, self._known_sizes(), self.axis)

    def layer_from_torch(self, tensors: Sequence[Any]) -> list[Any]:
        pieces = [concatenated(tensors, self.axis)]
        if len(self.shapes) > 1:
            pieces = cut(pieces[0], [shape[self.axis] for shape in self.piece_shapes()], self.axis)
        return [layout.from_torch(p) for layout, p in zip(self.layouts, pieces, strict=True)]

    def layers(self, array: Any) -> list[Any]:
        if not self.stack:
            return [array]
        return [array[(*index, ...)] for index in np.ndindex(self.stack)]

    def stacked(self, layers: Sequence[Any]) -> Any:
        if not self.stack:
            return layers[0]
        return np.stack(layers).reshape(*self.stack, *np.shape(layers[0]))

    def by_layer(self, tensors: Sequence[Any]) -> list[Sequence[Any]]:
        starts = range(0, math.prod(self.stack) * self.parts, self.parts)
        return [tensors[start : start + self.parts] for start in starts]

    def to_torch(self, arrays: Sequence[Any]) -> list[Any]:
        """The leaves as torch's tensors: the parts of layer 0, then those of layer 1, and so on."""
        tensors = []
        for layer in zip(*map(self.layers, arrays), strict=True):
            tensors += self.layer_to_torch(layer)
        return tensors

    def from_torch(self, tensors: Sequence[Any]) -> list[Any]:
        layers = map(self.layer_from_torch, self.by_layer(tensors))
        return [self.stacked(of_one_leaf) for of_one_leaf in zip(*layers, strict=True)]

    def _known_sizes(self) -> tuple[int, ...]:
        if self.sizes is None:
            raise ValueError("the sizes of the joined parts are not known")
        return self.sizes


def with_length(shape: Shape, axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])


def concatenated(arrays: Sequence[Any], axis: int) -> Any:
    if len(arrays) == 1:
        return arrays[0]
    if isinstance(arrays[0], jax.Array):
        return jnp.concatenate(arrays, axis)
    return np.concatenate(arrays, axis)


def cut(array: Any, sizes: Sequence[int], axis: int) -> list[Any]:
    split = jnp.split if isinstance(array, jax.Array) else np.split
    return list(split(array, list(itertools.accumulate(sizes[:-1])), axis))
