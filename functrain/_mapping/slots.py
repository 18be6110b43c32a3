"""An optimizer's state for each leaf, as the state of each of torch's tensors, and back.

Both sides are as `optim.read_state` gives them: for each name, its slots and its `step`.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from functrain._core.arithmetic import dtype_of
from functrain._core.leaves import refuse
from functrain._core.types import DType, HostArray, Shape
from functrain._io.streaming import Deferred, to_host, unless_deferred
from functrain._mapping.link import Link
from functrain._mapping.packing import (
    deferred_leaf,
    deferred_tensors,
    slot_from_torch,
    slot_to_torch,
)
from functrain._mapping.translation import Translation, check_complete

States: TypeAlias = Mapping[str, Mapping[str, Any]]
_Slot: TypeAlias = HostArray | Deferred


def states_to_torch(
    translation: Translation, ours: States, *, deferred: bool = False
) -> dict[str, dict[str, Any]]:
    """By the first of each tensor's names in torch. The arrays are on the host.

    With `deferred`, the slots that are shaped like their leaves are `Deferred` instead.
    """
    theirs: dict[str, dict[str, Any]] = {}
    for link in translation.links_of(translation.without_aliases(ours)):
        check_complete(link.torch_label, link.leaves, ours)
        states = [ours[name] for name in link.leaves]
        summary = f"{link.torch_label} has one state in torch, but its leaves differ"
        refuse(summary, _differences(link.leaves, states))
        theirs |= {name: {} for name in link.first_names}
        for field, value in states[0].items():
            values = [value] * len(link.tensors)
            if field != "step":
                slots = [state[field] for state in states]
                is_elementwise = _is_elementwise(link, link.leaves, list(map(np.shape, slots)))
                if is_elementwise and deferred:
                    values = deferred_tensors(link.checked_packing(), slots)
                else:
                    slots = list(map(to_host, slots))
                    if not is_elementwise:
                        refuse(summary, _different_values(field, link.leaves, slots))
                    values = _slots_to_torch(link, slots)
            for name, converted in zip(link.first_names, values, strict=True):
                theirs[name][field] = converted
    return theirs


def states_from_torch(
    translation: Translation, theirs: States, fresh: States
) -> dict[str, dict[str, Any]]:
    """The state of each leaf of `fresh`. A tensor's has the same slots, or none as yet.

    The slots that are shaped like their leaves are `Deferred`.
    """
    translation.learn(_tensor_shapes(theirs))
    ours: dict[str, dict[str, Any]] = {}
    problems = []
    for link in translation.links_of(fresh):
        trained = [name for name in link.leaves if name in fresh]
        states = [theirs[name] for name in link.first_names]
        ours |= {name: dict(states[0]) for name in trained}
        found = _differences(link.first_names, states)
        if found:
            problems += [f"{link.our_label} has one state here, but {line}" for line in found]
            continue
        for field in states[0].keys() - {"step"}:
            slots = [unless_deferred(np.asarray, state[field]) for state in states]
            shapes = {name: np.shape(fresh[name][field]) for name in trained}
            found = _slot_problems(link, field, slots, shapes)
            problems += found
            if not found:
                dtype = np.result_type(*(dtype_of(fresh[name][field]) for name in trained))
                for name, slot in _slots_from_torch(link, slots, shapes, dtype).items():
                    ours[name][field] = slot
    refuse("the saved state does not fit this optimizer", sorted(problems))
    return {name: ours[name] for name in fresh}


def shapes_with_all_axes(state: Mapping[str, Any]) -> list[Shape]:
    """The shapes of a state's arrays. transformers' Adafactor drops the axis that it averages
    over, which gets a length of 1 here."""
    shapes = []
    for field, slot in state.items():
        if field == "step" or not hasattr(slot, "shape"):
            continue
        shape = tuple(slot.shape)
        if field == "exp_avg_sq_row":
            shape = (*shape, 1)
        elif field == "exp_avg_sq_col":
            shape = (*shape[:-1], 1, *shape[-1:])
        shapes.append(shape)
    return shapes


def _tensor_shapes(states: States) -> dict[str, Shape]:
    """The shape of each tensor whose slots tell it. A row and a column tell it together."""
    shapes = {}
    for name, state in states.items():
        found = [shape for shape in shapes_with_all_axes(state) if shape]
        if len({len(shape) for shape in found}) == 1:
            shapes[name] = tuple(map(max, zip(*found, strict=True)))
    return shapes


def _differences(names: Sequence[str], states: Sequence[Mapping[str, Any]]) -> list[str]:
    """How the first state that differs from the first of all does so, in its slots or its step."""
    first = states[0]
    for name, state in zip(names, states, strict=True):
        if state.keys() != first.keys():
            return [f"{names[0]!r} has {_slot_names(first)} and {name!r} has {_slot_names(state)}"]
        if state.get("step") != first.get("step"):
            return [f"{names[0]!r} is at step {first['step']} and {name!r} at {state['step']}"]
    return []


def _slot_names(state: Mapping[str, Any]) -> str:
    fields = sorted(state.keys() - {"step"})
    return str(fields) if fields else "no state"


def _different_values(field: str, names: Sequence[str], slots: Sequence[_Slot]) -> list[str]:
    for name, slot in zip(names[1:], slots[1:], strict=True):
        if not np.array_equal(slot, slots[0], equal_nan=True):
            return [f"{names[0]!r} and {name!r} have different values of {field}"]
    return []


def _is_elementwise(link: Link, leaves: Sequence[str], shapes: Sequence[Shape]) -> bool:
    """Whether a slot that has `shapes` for `leaves` is shaped like them."""
    packing = link.packing
    layer_shapes = dict(zip(link.leaves, packing.shapes, strict=True))
    return list(shapes) == [(*packing.stack, *layer_shapes[name]) for name in leaves]


def _slots_to_torch(link: Link, slots: Sequence[HostArray]) -> list[HostArray]:
    if _is_elementwise(link, link.leaves, [slot.shape for slot in slots]):
        return link.checked_packing().to_torch(slots)
    if slots[0].ndim == 0:
        return [slots[0]] * len(link.tensors)
    packing = link.checked_packing()
    tensors = []
    if slots[0].shape[: len(packing.stack)] == packing.stack:
        for layer in packing.layers(slots[0]):
            tensors += slot_to_torch(packing, layer)
    if len(tensors) != len(link.tensors):
        raise ValueError(
            f"a slot of shape {slots[0].shape} cannot be shared out among {link.torch_label}. "
            f"Give the optimizer of {link.our_label} the same mapping=."
        )
    return tensors


def _slot_problems(
    link: Link, field: str, slots: Sequence[_Slot], shapes: Mapping[str, Shape]
) -> list[str]:
    """`shapes` has the shape of the slot for each of the link's leaves that is trained."""
    names, found = link.first_names, [slot.shape for slot in slots]
    shape = next(iter(shapes.values()))
    is_elementwise = _is_elementwise(link, list(shapes), list(shapes.values()))
    if link.doubt or (link.packing.lacks_sizes and shape):
        return [f"{field} of {line}. Is order right?" for line in link.shape_problems(names, found)]
    if is_elementwise:
        expected = link.packing.part_shapes() * math.prod(link.packing.stack)
    else:
        placeholder = np.broadcast_to(np.float32(0), shape)
        expected = [np.shape(slot) for slot in _slots_to_torch(link, [placeholder])]
    problems = [
        f"{field} of {name!r}: expected shape {wanted}, found {actual}. Is order right?"
        for name, wanted, actual in zip(names, expected, found, strict=True)
        if wanted != actual
    ]
    if not problems and not shape:
        differing = _different_values(field, names, slots)
        return [f"{link.our_label} has one state here, but {line}" for line in differing]
    return problems


def _slots_from_torch(
    link: Link, slots: Sequence[_Slot], shapes: Mapping[str, Shape], dtype: DType
) -> Mapping[str, _Slot]:
    packing = link.packing
    if _is_elementwise(link, list(shapes), list(shapes.values())):
        return {n: deferred_leaf(packing, slots, link.leaves.index(n), dtype) for n in shapes}
    if not next(iter(shapes.values())):
        return dict.fromkeys(shapes, slots[0])
    by_layer = packing.by_layer([np.asarray(slot) for slot in slots])
    layers = [slot_from_torch(packing, layer) for layer in by_layer]
    return dict.fromkeys(shapes, packing.stacked(layers))
