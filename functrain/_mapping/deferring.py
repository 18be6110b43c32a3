"""A link's conversions, put off until the result is used, and then made for one array alone."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import DTypeLike

from functrain._core.mapped import release
from functrain._core.types import HostArray, Shape
from functrain._io.deferred import Deferred
from functrain._io.streaming import to_host
from functrain._mapping.packing import Packing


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
            with jax.set_mesh(None):  # a shard lies on one device
                piece = shard.data[tuple(span.index(index) for index, span in held)]
            values[shard.index[len(layer) :]] = piece
    return values
