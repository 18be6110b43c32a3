"""An optimizer's state for each leaf, under torch's names and layouts, and back.

Both sides are as `optim.read_state` gives them: for each name, its slots and its `step`.
"""

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from functrain._mapping.layouts import SAME, Layout, torch_shape
from functrain._mapping.translation import Translation
from functrain._trees.leaves import refuse

States: TypeAlias = Mapping[str, Mapping[str, Any]]


def states_to_torch(translation: Translation, ours: States) -> dict[str, dict[str, Any]]:
    """By the first of each tensor's names in torch. The arrays are on the host."""
    theirs = {}
    for name, state in ours.items():
        converted = dict(state)
        for field in state.keys() - {"step"}:
            layout = _layout_of_slot(translation, name, state[field])
            converted[field] = layout.to_torch(np.asarray(state[field]))
        theirs[translation.links[name].names[0]] = converted
    return theirs


def states_from_torch(
    translation: Translation, theirs: States, fresh: States
) -> dict[str, dict[str, Any]]:
    """The state of each leaf of `fresh`. A tensor's has the same slots, or none as yet."""
    ours, problems = {}, []
    for name, fresh_state in fresh.items():
        torch_name = translation.links[name].names[0]
        converted = dict(theirs[torch_name])
        for field in converted.keys() - {"step"}:
            layout = _layout_of_slot(translation, name, fresh_state[field])
            expected, found = torch_shape(layout, fresh_state[field].shape), converted[field].shape
            if found == expected:
                converted[field] = layout.from_torch(converted[field])
            else:
                shapes = f"expected shape {expected}, found {found}"
                problems.append(f"{field} of {torch_name!r}: {shapes}. Is order right?")
        ours[name] = converted
    refuse("the saved state does not fit this optimizer", sorted(problems))
    return ours


def _layout_of_slot(translation: Translation, name: str, slot: Any) -> Layout:
    """A slot with other axes than its leaf, such as a scalar, is kept as torch keeps it."""
    follows_leaf = np.ndim(slot) == np.ndim(translation.leaves[name])
    return translation.links[name].layout if follows_leaf else SAME
