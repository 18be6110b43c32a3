"""Whether a rule sees the same tensors as the mapping by which its state is handed over."""

import numpy as np

from functrain._core.leaves import Leaves, quoted, refuse
from functrain._core.types import Shape
from functrain._mapping.link import Link
from functrain._mapping.packing import Packing, slots_follow_leaf
from functrain._mapping.translation import Translation
from functrain.optim.stages.rule import Rule
from functrain.optim.stages.stage import Part
from functrain.optim.stages.tensor_view import TensorView, slot_shapes, views_of


def check_rule_sees_tensors(part: Part, translation: Translation) -> None:
    """Refuse to hand a state over if the part's rule takes its steps on other tensors.

    On import, call it after `states_from_torch`, from which `translation` learns the file's sizes.
    """
    rule = part.rule
    if rule is None or part.stage.needs_loss:
        return
    views = views_of(rule, part.params)
    problems = []
    for name, view in views.items():
        link = translation.links[name]
        if view.packing is None:
            problems += _unshared_slots(rule, view, link, part.params)
        elif not _groups_alike(view.leaves, view.packing, link):
            problems.append(f"{quoted(name)} holds {link.torch_label}")
        elif _has_slots_in_other_layout(rule, view, link, np.shape(part.params[name])):
            problems.append(f"{quoted(name)} has another layout as {link.torch_label}")
        elif rule.reads_axes and _matrix_axes(view.packing) != _matrix_axes(link.packing):
            shape = translation.torch_shape(name)
            problems.append(f"{quoted(name)} is seen with other axes than torch's {shape}")
    remedy = f"Give {rule.name} the same mapping="
    summary = f"{rule.name} would not update the tensors that torch does. {remedy}"
    refuse(summary, problems)


def _groups_alike(leaves: tuple[str, ...], packing: Packing, link: Link) -> bool:
    """Whether the same elements form each tensor. Sizes count only if `link` knows them."""
    theirs = link.packing
    if (leaves, packing.stack, packing.parts) != (link.leaves, theirs.stack, theirs.parts):
        return False
    return theirs.lacks_sizes or packing.sizes == theirs.sizes


def _has_slots_in_other_layout(rule: Rule, view: TensorView, link: Link, shape: Shape) -> bool:
    """Whether the state holds rows or columns that the hand-over could not move to torch's."""
    if view.packing is None or view.packing.layouts == link.packing.layouts:
        return False
    if slots_follow_leaf(view.packing) and slots_follow_leaf(link.packing):
        return False
    shapes = slot_shapes(rule, view, view.leaves[0], shape).values()
    return any(len(slot) > len(link.packing.stack) + 1 and slot != shape for slot in shapes)


def _matrix_axes(packing: Packing) -> Shape:
    """The last two axes of the joined tensor, unless it is a vector."""
    shape = packing.joined_shape()
    return shape[-2:] if sum(size > 1 for size in shape) > 1 else ()


def _unshared_slots(rule: Rule, view: TensorView, link: Link, params: Leaves) -> list[str]:
    """A slot of a leaf can go to several tensors only if it is a scalar or shaped like the leaf."""
    if link.packing.is_one_to_one:
        return []
    (name,) = view.leaves
    shape = np.shape(params[name])
    return [
        f"{field} has shape {found} for all of {link.torch_label}, which needs whole_tensor=True"
        for field, found in slot_shapes(rule, view, name, shape).items()
        if found not in ((), shape)
    ]
