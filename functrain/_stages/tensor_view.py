"""A leaf as its rule sees it: as it lies, or, for a rule on whole tensors, with torch's axes."""

import jax
import jax.numpy as jnp
import numpy as np

from functrain._base.types import Arrays, Shape
from functrain._frameworks.layers import is_kernel
from functrain._mapping.layouts import NAMED, SAME, Layout, our_shape, torch_shape
from functrain._stages.rule import Options, Rule, Updated


def layout_for(rule: Rule, name: str, shape: Shape) -> Layout:
    if rule.whole_tensor and is_kernel(name) and len(shape) > 1:
        return NAMED["conv"]  # which for a matrix is a Linear's
    return SAME


def slot_shapes(rule: Rule, name: str, shape: Shape) -> dict[str, Shape]:
    """The slots that the leaf has, each with the shape in which the state holds it."""
    layout = layout_for(rule, name, shape)
    shapes = {}
    for field, slot in rule.slots.items():
        seen = None if slot is None else slot._shape_for(name, torch_shape(layout, shape))
        if seen is not None:
            shapes[field] = our_shape(layout, seen) if len(seen) == len(shape) else tuple(seen)
    return shapes


def apply_rule(
    rule: Rule,
    layout: Layout,
    param: jax.Array,
    grad: jax.Array,
    slots: Arrays,
    options: Options,
    step: jax.Array,
) -> Updated:
    def to_torch(array: jax.Array) -> jax.Array:
        return layout.to_torch(array) if array.ndim == param.ndim else array

    def from_torch(array: jax.Array) -> jax.Array:
        return layout.from_torch(array) if array.ndim == param.ndim else array

    seen_param, seen_grad, seen_slots = jax.tree.map(to_torch, (param, grad, slots))
    result = rule.update(seen_param, seen_grad, dict(seen_slots), options, step)
    updated: Updated = jax.tree.map(from_torch, _conformed(rule, result, seen_param, seen_slots))
    return updated


def _conformed(rule: Rule, result: Updated, param: jax.Array, slots: Arrays) -> Updated:
    """The rule's result in the dtypes that it was given, since a state's dtypes never change."""
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
        raise TypeError(f"the rule {rule.name} must return the new weight and a dict of its slots")
    new_param, new_slots = result
    if new_slots.keys() != slots.keys():
        raise ValueError(
            f"the rule {rule.name} was given the slots {sorted(slots)}, "
            f"but returned {sorted(new_slots)}"
        )

    def like(old: jax.Array, new: jax.Array, what: str) -> jax.Array:
        if np.shape(new) != old.shape:
            raise ValueError(
                f"the rule {rule.name} was given {what} of shape {old.shape}, "
                f"but returned shape {np.shape(new)}"
            )
        return jnp.asarray(new, old.dtype)

    conformed = {field: like(old, new_slots[field], repr(field)) for field, old in slots.items()}
    return like(param, new_param, "a weight"), conformed
