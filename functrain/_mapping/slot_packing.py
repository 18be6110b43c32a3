"""Where a state keeps the slots of one layer that are not shaped like their tensors.

Adafactor's row and column averages are such slots. If the layer is one leaf and one tensor, the
slot takes the leaf's layout where it can. Otherwise it keeps torch's: the slots of several parts
are joined if they have a row for each output, and else stacked, and each leaf has a copy.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from functrain._core.types import Shape
from functrain._mapping.layouts import SAME, Layout, our_shape, torch_shape
from functrain._mapping.packing import Packing, concatenated, cut, with_length


def slot_from_torch(packing: Packing, slots: Sequence[Any]) -> Any:
    """The slots of one layer's tensors, as one array."""
    if packing.parts == 1:
        return _layout(packing, np.ndim(slots[0])).from_torch(slots[0])
    if all(map(functools.partial(_has_rows, packing), slots, packing.sizes or ())):
        return concatenated(slots, packing.axis)
    return jnp.stack(slots) if isinstance(slots[0], jax.Array) else np.stack(slots)


def slot_to_torch(packing: Packing, slot: Any) -> list[Any]:
    """The inverse of `slot_from_torch`."""
    if packing.parts == 1:
        return [_layout(packing, np.ndim(slot)).to_torch(slot)]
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


def _layout(packing: Packing, rank: int) -> Layout:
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
