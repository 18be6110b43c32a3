"""Any nest of arrays, tensors and plain values, on a device."""

import copy
import dataclasses
from collections import defaultdict
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np

from functrain._core.leaves import is_instance, path_name, quoted
from functrain._core.tensors import is_tensor, to_numpy
from functrain._core.types import DType, HostArray, PyTree


def put(t: PyTree, device: jax.Device | jax.sharding.Sharding | None = None) -> PyTree:
    """`t` with every JAX array, numpy array and torch tensor on `device`.

    Like `.to(device)` for a whole batch. Containers keep their type and order, and plain values
    stay. A mapping that JAX does not know, such as a tokenizer's output, becomes a dict. Without
    `jax_enable_x64`, 64-bit values become 32-bit ones; a value that does not fit is an error.

    Args:
        t: An array, or any nest of dicts, lists, tuples, dataclasses and pytrees.
        device: A JAX device or a sharding. Without one, JAX arrays stay where they are, and the
            others go to the default device.

    >>> put({"ids": np.arange(2), "meta": ("cat", [])})
    {'ids': Array([0, 1], dtype=int32), 'meta': ('cat', [])}
    """
    if isinstance(device, str | int) or is_instance(device, "torch", "device"):
        raise TypeError(
            f"device must be a JAX device such as jax.devices()[0], or a sharding, got {device!r}"
        )

    def move(name: str, array: jax.Array | HostArray) -> object:
        try:
            return jax.device_put(array, device)
        except ValueError as error:
            raise ValueError(f"cannot place {quoted(name)}: {error}") from error

    return map_arrays(move, t)


def map_arrays(
    move: Callable[[str, jax.Array | HostArray], object],
    node: PyTree,
    path: tuple[object, ...] = (),
) -> PyTree:
    """Call `move(name, array)` on each array of a nest. Host arrays arrive as private copies."""
    if isinstance(node, jax.Array):
        return move(path_name(path), node)
    if is_tensor(node):
        name = path_name(path)
        return move(name, host_copy(name, to_numpy(node)))
    if isinstance(node, np.ndarray) and _is_numeric(node.dtype):
        name = path_name(path)
        return move(name, host_copy(name, node))

    def visit(key: object, child: PyTree) -> PyTree:
        return map_arrays(move, child, (*path, key))

    is_pytree_node = not jax.tree_util.all_leaves([node])
    # JAX's own walk would sort a dict's keys, and fail on keys of mixed types.
    if type(node) is dict or (isinstance(node, Mapping) and not is_pytree_node):
        return {key: visit(key, child) for key, child in node.items()}
    if type(node) is defaultdict:
        return defaultdict(node.default_factory, map_arrays(move, dict(node), path))
    if is_pytree_node:
        children, treedef = jax.tree_util.tree_flatten_with_path(node, lambda x: x is not node)
        return jax.tree.unflatten(treedef, [visit(key, child) for (key,), child in children])
    if isinstance(node, list):  # a subclass, which JAX takes for a leaf
        items = copy.copy(node)
        items[:] = map_arrays(move, list(node), path)
        return items
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        moved = copy.copy(node)
        for field in dataclasses.fields(node):
            object.__setattr__(moved, field.name, visit(field.name, getattr(node, field.name)))
        return moved
    return node


def _is_numeric(dtype: DType) -> bool:
    return dtype.kind in "biufc" or bool(jnp.issubdtype(dtype, jnp.floating))


def host_copy(name: str, array: HostArray) -> HostArray:
    """JAX may keep or read host memory after the call, while a data loader reuses it."""
    dtype = np.dtype(jax.dtypes.canonicalize_dtype(array.dtype.newbyteorder("=")))
    with np.errstate(over="ignore"):
        narrowed = array.astype(dtype, order="C")
    if dtype.itemsize < array.dtype.itemsize:
        if dtype.kind in "iu":
            lost = narrowed != array
        else:
            lost = np.isinf(narrowed) & np.isfinite(array)
        if lost.any():
            raise OverflowError(
                f"{quoted(name)} holds {array[lost].flat[0]}, which does not fit in {dtype}. "
                "Convert it yourself, or turn on jax_enable_x64."
            )
    return narrowed
