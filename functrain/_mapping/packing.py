"""The arithmetic between some of our leaves and the tensors of torch's that they hold.

A conversion can be deferred until its result is used, and is then made for one array alone.

Some slots, such as Adafactor's row and column averages, are not shaped like their tensors. If a
layer is one leaf and one tensor, such a slot takes the leaf's layout where it can. Otherwise it
keeps torch's: the slots of several parts are joined if they have a row for each output, and else
stacked, and each leaf has a copy.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import DTypeLike

from functrain._core.transfer import release
from functrain._core.types import HostArray, Shape
from functrain._io.streaming import Deferred, to_host
from functrain._mapping.layouts import NAMED, SAME, Layout, our_shape, torch_shape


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


def slot_from_torch(packing: Packing, slots: Sequence[Any]) -> Any:
    """The slots of one layer's tensors, as one array."""
    if packing.parts == 1:
        return _slot_layout(packing, np.ndim(slots[0])).from_torch(slots[0])
    if all(map(functools.partial(_has_rows, packing), slots, packing.sizes or ())):
        return concatenated(slots, packing.axis)
    return jnp.stack(slots) if isinstance(slots[0], jax.Array) else np.stack(slots)


def slot_to_torch(packing: Packing, slot: Any) -> list[Any]:
    """The inverse of `slot_from_torch`."""
    if packing.parts == 1:
        return [_slot_layout(packing, np.ndim(slot)).to_torch(slot)]
    sizes = packing.sizes or ()
    if _has_rows(packing, slot, sum(sizes)):
        return cut(slot, sizes, packing.axis)
    return list(slot)


def _has_rows(packing: Packing, slot: Any, outputs: int) -> bool:
    rank = len(packing.joined_shape())
    # An average over one of the last axes may have dropped that axis, and still has the first.
    lacks_an_axis = packing.axis == 0 and np.ndim(slot) == rank - 1 > 0
    return (np.ndim(slot) == rank or lacks_an_axis) and slot.shape[packing.axis] == outputs


def slots_follow_leaf(packing: Packing) -> bool:
    """Whether a slot with as many axes as the one leaf takes that leaf's layout."""
    return len(packing.shapes) == 1 and _serves_averages(packing.layouts[0], packing.shapes[0])


def _slot_layout(packing: Packing, rank: int) -> Layout:
    if rank == len(packing.shapes[0]) and slots_follow_leaf(packing):
        return packing.layouts[0]
    return SAME


@functools.lru_cache(maxsize=1024)
def _serves_averages(layout: Layout, shape: Shape) -> bool:
    """Whether the layout also serves the averages over the rows or the columns."""
    theirs = torch_shape(layout, shape)
    for axis in range(len(theirs))[-2:]:
        reduced = with_length(theirs, axis, 1)
        try:
            ours = our_shape(layout, reduced)
        except (ValueError, IndexError):  # it reshapes or indexes by the weight's own sizes
            return False
        if sorted(ours) != sorted(reduced):
            return False
    return len(theirs) == len(shape)


def deferred_leaf(
    packing: Packing, tensors: Sequence[HostArray | Deferred], number: int, dtype: DTypeLike
) -> Deferred:
    """`packing.from_torch(tensors)[number]`, in `dtype`."""
    shape = (*packing.stack, *packing.shapes[number])
    return Deferred(shape, dtype, functools.partial(_leaf, packing, tensors, number, dtype))


def deferred_tensors(packing: Packing, leaves: Sequence[Any]) -> list[Deferred]:
    """`packing.to_torch(leaves)`. Each tensor brings only its own layer to the host."""
    leaves = [leaf if isinstance(leaf, jax.Array) else np.asarray(leaf) for leaf in leaves]
    for leaf in leaves:
        _check_readable(leaf)
    dtype = np.result_type(*(leaf.dtype for leaf in leaves))
    shapes = packing.part_shapes()
    tensors = []
    for layer in np.ndindex(packing.stack):
        for part, shape in enumerate(shapes):
            make = functools.partial(_tensor, packing, leaves, layer, part)
            tensors.append(Deferred(shape, dtype, make))
    return tensors


def _check_readable(leaf: object) -> None:
    """Now, and not when some of a run's files are written already."""
    if not isinstance(leaf, jax.Array):
        return
    if leaf.is_deleted():
        raise ValueError("the state was donated. Export the state that the step returned.")
    if not (leaf.is_fully_addressable or leaf.is_fully_replicated):
        raise ValueError(
            "the state is split over several hosts, and one process must reach all of it. Save it "
            "with checkpoint.save, and export from a process that loads that checkpoint."
        )


def _leaf(
    packing: Packing, tensors: Sequence[HostArray | Deferred], number: int, dtype: DTypeLike
) -> HostArray:
    stacked = None
    for index, layer_tensors in enumerate(packing.by_layer(tensors)):
        arrays = [np.asarray(tensor) for tensor in layer_tensors]
        layer = np.asarray(packing.layer_from_torch(arrays)[number])
        if packing.stack:
            if stacked is None:
                stacked = _empty_stack(math.prod(packing.stack), layer, dtype)
            stacked[index] = layer
        else:
            layer = np.asarray(layer, dtype)
        for array in arrays:
            if packing.stack or not np.may_share_memory(array, layer):
                release(array)
    return layer if stacked is None else stacked.reshape(*packing.stack, *layer.shape)


def _empty_stack(count: int, layer: HostArray, dtype: DTypeLike) -> HostArray:
    """Each layer lies in memory as `layer` does, since JAX transposes faster than numpy."""
    axes = np.argsort([-abs(stride) for stride in layer.strides], kind="stable")
    memory = np.empty((count, *(layer.shape[axis] for axis in axes)), dtype)
    return memory.transpose(0, *(1 + np.argsort(axes)))


def _tensor(packing: Packing, leaves: Sequence[Any], layer: Shape, part: int) -> Any:
    return packing.layer_to_torch([_layer_on_host(leaf, layer) for leaf in leaves])[part]


def _layer_on_host(leaf: jax.Array | HostArray, layer: Shape) -> HostArray:
    if not layer or not isinstance(leaf, jax.Array) or not leaf.is_fully_addressable:
        return np.asarray(to_host(leaf)[layer])
    values = np.empty(leaf.shape[len(layer) :], leaf.dtype)
    for shard in leaf.addressable_shards:
        spans = [range(*span.indices(n)) for span, n in zip(shard.index, leaf.shape, strict=True)]
        held = list(zip(layer, spans, strict=False))
        if shard.replica_id == 0 and all(index in span for index, span in held):
            # On a CPU numpy sees the shard in place, and no slice has to be compiled.
            data = np.asarray(shard.data) if shard.device.platform == "cpu" else shard.data
            with jax.set_mesh(None):  # a shard lies on one device
                piece = data[tuple(span.index(index) for index, span in held)]
            values[shard.index[len(layer) :]] = piece
    return values
