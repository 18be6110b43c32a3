"""One update by a rule, of a leaf or of each of torch's tensors that some leaves hold."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from functrain._core.tracing import is_traced
from functrain._core.types import Arrays
from functrain._mapping.layouts import SAME, torch_shape
from functrain._mapping.packing import Packing
from functrain._mapping.slot_packing import slot_from_torch, slot_to_torch
from functrain.optim.stages.rule import Options, Rule, Updated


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
