"""Leaves as their rule sees them, and one update of such a view.

A rule takes a leaf as it lies. One on whole tensors gets each of torch's that the leaves hold.
"""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from functrain._core import layers
from functrain._core.layers import is_kernel
from functrain._core.leaves import Leaves, quoted, refuse
from functrain._core.tracing import is_traced
from functrain._core.types import Arrays, Shape
from functrain._mapping.layouts import NAMED, SAME, torch_shape
from functrain._mapping.linking import Linker
from functrain._mapping.packing import Packing, slot_from_torch, slot_to_torch
from functrain.optim.stages.rule import Options, Rule, Slot, Updated


class TensorView(NamedTuple):
    """Leaves that are updated together: just one, unless a tensor is split over several."""

    leaves: tuple[str, ...]
    packing: Packing | None
    """`None` if the rule takes the leaf as it lies."""


def views_of(rule: Rule, params: Leaves) -> dict[str, TensorView]:
    """Each leaf's view."""
    if not rule.whole_tensor:
        return {name: TensorView((name,), None) for name in params}
    if rule.mapping is None or not params:
        return {name: _view_by_name(name, np.shape(param)) for name, param in params.items()}
    linker = Linker.of(params, rule.mapping)
    views: dict[str, TensorView] = {}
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
        views |= dict.fromkeys(link.leaves, TensorView(link.leaves, link.checked_packing()))
    return views


def slot_shapes(rule: Rule, view: TensorView, name: str, shape: Shape) -> dict[str, Shape]:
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


def _view_by_name(name: str, shape: Shape) -> TensorView:
    is_transposed = is_kernel(name) and len(shape) > 1
    layout = NAMED["conv"] if is_transposed else SAME  # for a matrix, "conv" is a Linear's layout
    return TensorView((name,), Packing((), (shape,), (layout,)))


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


def refuse_hidden_tensors(rule: Rule, params: Leaves) -> None:
    """Raise if a rule on whole tensors lacks the mapping that the leaves show it to need."""
    if not rule.whole_tensor or not params:
        return
    if rule.mapping is not None:
        linker = Linker.of(params, rule.mapping)
        for name in params:
            linker.patterns(name)
        refuse("the mapping has entries that do nothing", linker.overruled_entries())
        return
    suspects = [name for name, param in params.items() if np.ndim(param) > 2]
    modules = layers.modules(params.merge({})) if suspects else {}
    for name in suspects:
        layer = name.rpartition(".")[0]
        arguments = layer, params.source.leaves, modules.get(layer)
        if layers.stacked_axes(*arguments):
            what = "is a stack of layers"
            remedy = "the model's mapping=, with a '#' where torch numbers the layers"
        elif rule.reads_axes and layers.input_axes(*arguments) is not None:
            what = "has an axis for the heads"
            remedy = "the model's mapping=, or mapping={} if it needs no entries"
        else:
            continue
        raise ValueError(
            f"{quoted(name)} {what}, so {rule.name} would not take torch's step for each matrix. "
            f"Give {rule.name} {remedy}. To update such leaves as whole tensors, give them "
            "layouts in the mapping: 'conv' for a kernel, and 'same' for a bias."
        )


class ViewValues(NamedTuple):
    """What an update replaces, for each leaf of a view."""

    params: list[jax.Array]
    slots: list[Arrays]


def apply_rule(
    rule: Rule,
    packing: Packing | None,
    old: ViewValues,
    grads: list[jax.Array],
    options: Options,
    step: jax.Array,
) -> ViewValues:
    axes = None
    if rule.any_axis_order and packing is not None:
        packing, axes = _without_transposing(packing)

    def update(
        old: ViewValues, grads: list[jax.Array], options: Options, step: jax.Array
    ) -> ViewValues:
        if axes is not None:
            options = Options(**vars(options), axes=axes)

        def update_tensor(param: jax.Array, grad: jax.Array, slots: Arrays) -> Updated:
            assert rule.update is not None
            result = rule.update(param, grad, dict(slots), options, step)
            return _conformed(rule, result, param, slots)

        if packing is None:
            param, slots = update_tensor(old.params[0], grads[0], old.slots[0])
            return ViewValues([param], [slots])
        update_layers = functools.partial(_update_layer, update_tensor, packing)
        return _over_layers(update_layers, len(packing.stack))(old, grads)

    is_rearranged = packing is not None and not packing.only_moves_axes
    if is_rearranged and jax.typeof(old.params[0]).sharding.mesh.explicit_axes:
        return _with_free_sharding(update, old, grads, options, step)
    return update(old, grads, options, step)


def _without_transposing(packing: Packing) -> tuple[Packing, tuple[int, ...]]:
    """A packing that leaves the axes in place if it can, and where torch's axes then are."""
    rank = len(packing.joined_shape())
    if not replace(packing, stack=()).only_moves_axes:
        return packing, tuple(range(rank))
    sizes = tuple(range(1, rank + 1))  # each axis is known by its size
    axes = tuple(size - 1 for size in torch_shape(packing.layouts[0], sizes))
    return replace(packing, layouts=(SAME,)), axes


def _over_layers(function: Callable[..., ViewValues], depth: int) -> Callable[..., ViewValues]:
    for _ in range(depth):
        function = jax.vmap(function)
    return function


def _update_layer(
    update_tensor: Callable[..., Updated], packing: Packing, old: ViewValues, grads: list[jax.Array]
) -> ViewValues:
    elementwise = []
    their_slots: list[Arrays] = [{} for _ in range(packing.parts)]
    for field in old.slots[0]:
        arrays = [slots[field] for slots in old.slots]
        if tuple(array.shape for array in arrays) == packing.shapes:
            elementwise.append(field)
            converted = packing.layer_to_torch(arrays)
        else:
            converted = slot_to_torch(packing, arrays[0])
        for slots, array in zip(their_slots, converted, strict=True):
            slots[field] = array

    tensors, their_grads = packing.layer_to_torch(old.params), packing.layer_to_torch(grads)
    results = list(map(update_tensor, tensors, their_grads, their_slots))

    new = ViewValues(
        packing.layer_from_torch([tensor for tensor, _ in results]), [{} for _ in grads]
    )
    for field in old.slots[0]:
        arrays = [slots[field] for _, slots in results]
        if field in elementwise:
            converted = packing.layer_from_torch(arrays)
        else:
            converted = [slot_from_torch(packing, arrays)] * len(grads)
        for slots, array in zip(new.slots, converted, strict=True):
            slots[field] = array
    return new


def _with_free_sharding(
    update: Callable[..., ViewValues],
    old: ViewValues,
    grads: list[jax.Array],
    options: Options,
    step: jax.Array,
) -> ViewValues:
    """Along explicit mesh axes, JAX will not cut or reshape a split axis. So the compiler gets to
    place what lies between the leaves and their results."""
    # An array that the function closed over would keep its explicit axes.
    values, structure = jax.tree.flatten(vars(options))
    arrays = {index: value for index, value in enumerate(values) if isinstance(value, jax.Array)}

    def of_arrays(
        old: ViewValues, grads: list[jax.Array], given: dict[int, jax.Array], step: jax.Array
    ) -> ViewValues:
        merged = [given.get(index, value) for index, value in enumerate(values)]
        return update(old, grads, Options(**jax.tree.unflatten(structure, merged)), step)

    param: Any = old.params[0]
    mesh = jax.typeof(param).sharding.mesh
    specs = jax.tree.map(lambda array: jax.typeof(array).sharding.spec, old)
    free = jax.sharding.auto_axes(of_arrays, axes=mesh.explicit_axes, out_sharding=specs)
    in_mesh: AbstractContextManager[object]
    if is_traced((old, grads, arrays, step)):
        in_mesh = jax.sharding.use_abstract_mesh(mesh)
    else:
        in_mesh = jax.set_mesh(param.sharding.mesh)
    with in_mesh:
        new: ViewValues = free(old, grads, arrays, step)
    return new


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
