"""Leaves as their rule sees them: as they lie, or, for a rule on whole tensors, as torch's."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from functrain._core.layers import is_kernel
from functrain._core.leaves import Leaves, quoted
from functrain._core.types import Shape
from functrain._mapping.layouts import NAMED, SAME
from functrain._mapping.linking import Linker
from functrain._mapping.packing import Packing
from functrain._mapping.slot_packing import slot_from_torch, slot_to_torch
from functrain.optim.stages.rule import Rule, Slot


class View(NamedTuple):
    """Leaves that are updated together: just one, unless a tensor is split over several."""

    leaves: tuple[str, ...]
    packing: Packing | None
    """`None` if the rule takes the leaf as it lies."""


def views_of(rule: Rule, params: Leaves) -> dict[str, View]:
    """Each leaf's view."""
    if not rule.whole_tensor:
        return {name: View((name,), None) for name in params}
    if rule.mapping is None or not params:
        return {name: _view_by_name(name, np.shape(param)) for name, param in params.items()}
    linker = Linker.of(params, rule.mapping)
    views: dict[str, View] = {}
    for name in params:
        if name in views:
            continue
        link = linker.link(name)
        elsewhere = [leaf for leaf in link.leaves if leaf not in params]
        if elsewhere:
            raise ValueError(
                f"{rule.name} updates {link.torch_label} as a whole, so it needs {elsewhere} "
                f"as well as {quoted(name)}. Put them in one group, and freeze all or none."
            )
        views |= dict.fromkeys(link.leaves, View(link.leaves, link.checked_packing()))
    return views


def slot_shapes(rule: Rule, view: View, name: str, shape: Shape) -> dict[str, Shape]:
    """The slots that the leaf has, each with the shape in which the state holds it."""
    shapes = {}
    for field, slot in rule.slots.items():
        if slot is None:
            continue
        if view.packing is None:
            slot_shape = slot._shape_for(name, shape)
        else:
            slot_shape = _slot_shape(field, slot, view.leaves[0], view.packing, shape)
        if slot_shape is not None:
            shapes[field] = tuple(slot_shape)
    return shapes


def _view_by_name(name: str, shape: Shape) -> View:
    is_transposed = is_kernel(name) and len(shape) > 1
    layout = NAMED["conv"] if is_transposed else SAME  # for a matrix, "conv" is a Linear's layout
    return View((name,), Packing((), (shape,), (layout,)))


def _slot_shape(field: str, slot: Slot, name: str, packing: Packing, shape: Shape) -> Shape | None:
    tensors = packing.part_shapes()
    found = [slot._shape_for(name, tensor) for tensor in tensors]
    wanted = [tuple(one) for one in found if one is not None]
    if not wanted:
        return None
    if wanted == tensors:
        return shape
    slot_shape = _packed_shape(packing, wanted) if len(wanted) == len(tensors) else None
    # A slot that had the leaf's shape would be taken for one with a value for each weight.
    if slot_shape is None or (slot_shape,) == packing.shapes:
        raise ValueError(
            f"{field} of {quoted(name)} cannot be kept in one array: for tensors of the shapes "
            f"{tensors}, it has the shapes {found}"
        )
    return (*packing.stack, *slot_shape)


def _packed_shape(packing: Packing, shapes: Sequence[Shape]) -> Shape | None:
    """The shape of one layer's slots as one array, if they can be taken apart again."""
    try:
        packed = slot_from_torch(packing, [np.broadcast_to(False, shape) for shape in shapes])
    except ValueError:  # they can be neither joined nor stacked
        return None
    if [np.shape(slot) for slot in slot_to_torch(packing, packed)] != list(shapes):
        return None
    return tuple(np.shape(packed))
