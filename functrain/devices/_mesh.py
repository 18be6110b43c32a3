"""A mesh, and state laid out on it."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from functrain._core import checks
from functrain._core.leaves import path_name
from functrain._core.placement import copy
from functrain._core.records import Record
from functrain._core.types import HostArray, PyTree
from functrain.devices._put import host_copy

_Shaped: TypeAlias = jax.Array | HostArray | jax.ShapeDtypeStruct


def make_mesh(
    axes: Mapping[str, int] | None = None,
    *,
    devices: Sequence[jax.Device] | None = None,
    explicit: bool = False,
) -> Mesh:
    """A mesh of all devices of all processes: torch's `init_device_mesh`.

    On several hosts, the first axes span the hosts and the last stay inside one as far as they
    fit. So put the axis with the most traffic last, as in `{"data": -1, "model": 8}`.

    Args:
        axes: Each axis's size by its name. One size may be -1, for the devices that remain. By
            default there is the one axis `"data"`.
        devices: The devices to use, if not all.
        explicit: Whether the axes are explicit, so that each result's sharding is part of its type.
            Otherwise the compiler chooses how results are split.

    >>> make_mesh({"data": -1, "model": 1}).axis_names
    ('data', 'model')
    """
    if devices is None:
        devices = jax.devices()
    if axes is None:
        axes = {"data": -1}
    fixed = {}
    for name, size in axes.items():
        if size != -1:
            fixed[name] = checks.integer(f"axes[{name!r}]", size, at_least=1)
    remaining = len(devices) // math.prod(fixed.values())
    sizes = [fixed.get(name, remaining) for name in axes]
    if len(axes) - len(fixed) > 1 or math.prod(sizes) != len(devices):
        raise ValueError(f"axes={dict(axes)} do not make up the {len(devices)} devices")
    axis_type = AxisType.Explicit if explicit else AxisType.Auto
    axis_types = (axis_type,) * len(sizes)
    if len({_slice_of(device) for device in devices}) == 1:
        return jax.make_mesh(sizes, tuple(axes), axis_types, devices=devices)
    return Mesh(_across_slices(sizes, devices), tuple(axes), axis_types=axis_types)


def _slice_of(device: jax.Device) -> int:
    """A slice is a group of devices with fast links: one GPU host, or one TPU slice."""
    return getattr(device, "slice_index", 0)


def _across_slices(sizes: Sequence[int], devices: Sequence[jax.Device]) -> np.ndarray:
    """The devices of several slices as a grid, which `jax.make_mesh` refuses to make."""
    slice_sizes = Counter(map(_slice_of, devices))
    if len(set(slice_sizes.values())) > 1:
        in_order = sorted(devices, key=lambda device: (_slice_of(device), device.id))
        return np.array(in_order).reshape(sizes)
    across, inside = [], []
    slices_left = len(slice_sizes)
    for size in sizes:
        spanned = math.gcd(size, slices_left)
        across.append(spanned)
        inside.append(size // spanned)
        slices_left //= spanned
    return mesh_utils.create_hybrid_device_mesh(
        inside, across, devices, allow_split_physical_axes=True
    )


def replicate(t: PyTree, mesh: Mesh) -> PyTree:
    """A whole copy of `t` on each device, as under DistributedDataParallel.

    Every process must give the same values.

    Args:
        t: A tree of arrays or of `jax.ShapeDtypeStruct`s. Other leaves stay as they are.
        mesh: The devices, as from `make_mesh`.

    >>> replicate({"w": jnp.ones(2)}, make_mesh())["w"].is_fully_replicated
    True
    """
    return _placed(t, mesh, lambda array: PartitionSpec())


def shard(t: PyTree, mesh: Mesh, *, axis: str = "data") -> PyTree:
    """`t` with each floating array split over `axis`, as under FullyShardedDataParallel.

    An array is split along the longest of its axes that divides evenly, and replicated if none
    does. Shard the weights and then make the state, which follows them; it is never whole on one
    device that way. Every process must give the same values.

    Args:
        t: A tree of arrays or of `jax.ShapeDtypeStruct`s. Other leaves stay as they are.
        mesh: The devices, as from `make_mesh`.
        axis: The name of the mesh's axis to split over.

    >>> shard({"w": jnp.ones((3, 64))}, make_mesh())["w"].sharding.spec == jax.P(None, "data")
    True
    """
    checks.one_of("axis", axis, mesh.axis_names)

    def split(array: _Shaped) -> PartitionSpec:
        divisible = [i for i, size in enumerate(array.shape) if size % mesh.shape[axis] == 0]
        if not divisible or not jnp.issubdtype(array.dtype, jnp.floating):
            return PartitionSpec()
        longest = max(divisible, key=lambda i: array.shape[i])
        unsplit = [None] * longest
        return PartitionSpec(*unsplit, axis)

    return _placed(t, mesh, split)


def _placed(t: PyTree, mesh: Mesh, spec_of: Callable[[_Shaped], PartitionSpec]) -> PyTree:
    def place(path: jax.tree_util.KeyPath[Any], leaf: object) -> object:
        if isinstance(leaf, Record):  # loss scales and the like, which every device reads whole
            return jax.tree.map(lambda array: replicate(array, mesh), leaf)
        if isinstance(leaf, jax.ShapeDtypeStruct):
            return leaf.update(sharding=NamedSharding(mesh, spec_of(leaf)))
        if not isinstance(leaf, jax.Array | np.ndarray):
            return leaf
        # The result may be donated, so it must not share the source's buffer.
        if isinstance(leaf, jax.Array):
            owned = copy(leaf)
        else:
            owned = host_copy(path_name(path), leaf)
        return jax.device_put(owned, NamedSharding(mesh, spec_of(leaf)))

    return jax.tree.map_with_path(place, t, is_leaf=lambda node: isinstance(node, Record))
