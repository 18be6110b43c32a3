"""A mesh, and state laid out on it."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from functrain._base import checks
from functrain._base.types import PyTree
from functrain._numerics.placement import copy
from functrain._trees.leaves import path_name
from functrain._trees.records import Record
from functrain.devices._put import host_copy


def make_mesh(
    axes: Mapping[str, int] | None = None,
    *,
    devices: Sequence[Any] | None = None,
    explicit: bool = False,
) -> Mesh:
    """A mesh of all devices of all processes: torch's `init_device_mesh`.

    `axes` gives each axis's size, of which one may be -1; by default there is the one axis
    `"data"`. The compiler chooses how results are split, unless the axes are `explicit`.

    >>> make_mesh({"data": -1, "model": 1}).axis_names
    ('data', 'model')
    """
    devices = jax.devices() if devices is None else devices
    axes = {"data": -1} if axes is None else axes
    given = [
        -1 if n == -1 else checks.integer(f"axes[{a!r}]", n, at_least=1) for a, n in axes.items()
    ]
    sizes = [len(devices) // abs(math.prod(given)) if size == -1 else size for size in given]
    if given.count(-1) > 1 or math.prod(sizes) != len(devices):
        raise ValueError(f"axes={dict(axes)} do not make up the {len(devices)} devices")
    kinds = (AxisType.Explicit if explicit else AxisType.Auto,) * len(sizes)
    return jax.make_mesh(sizes, tuple(axes), kinds, devices=devices)


def replicate(t: PyTree, mesh: Mesh) -> PyTree:
    """A whole copy of `t` on each device, as under DistributedDataParallel.

    Every process must give the same values.

    >>> replicate({"w": jnp.ones(2)}, make_mesh())["w"].is_fully_replicated
    True
    """
    return _placed(t, mesh, lambda array: PartitionSpec())


def shard(t: PyTree, mesh: Mesh, *, axis: str = "data") -> PyTree:
    """`t` with each floating array split over `axis`, as under FullyShardedDataParallel.

    An array is split along the longest of its axes that divides evenly, and replicated if none
    does. Shard the weights and then make the state, which follows them; it is never whole on one
    device that way. Every process must give the same values.

    >>> shard({"w": jnp.ones((3, 64))}, make_mesh())["w"].sharding.spec == jax.P(None, "data")
    True
    """
    checks.one_of("axis", axis, mesh.axis_names)

    def split(array: Any) -> PartitionSpec:
        even = [i for i, size in enumerate(array.shape) if size % mesh.shape[axis] == 0]
        if not even or not jnp.issubdtype(array.dtype, jnp.floating):
            return PartitionSpec()
        return PartitionSpec(*[None] * max(even, key=lambda i: array.shape[i]), axis)

    return _placed(t, mesh, split)


def _placed(t: PyTree, mesh: Mesh, spec_of: Callable[[Any], PartitionSpec]) -> PyTree:
    def place(path: tuple[Any, ...], leaf: Any) -> Any:
        if isinstance(leaf, Record):  # loss scales and the like, which every device reads whole
            return jax.tree.map(lambda array: replicate(array, mesh), leaf)
        if isinstance(leaf, jax.ShapeDtypeStruct):
            return leaf.update(sharding=NamedSharding(mesh, spec_of(leaf)))
        if not isinstance(leaf, jax.Array | np.ndarray):
            return leaf
        # The result may be donated, so it must not share the source's buffer.
        owned = copy(leaf) if isinstance(leaf, jax.Array) else host_copy(path_name(path), leaf)
        return jax.device_put(owned, NamedSharding(mesh, spec_of(leaf)))

    return jax.tree.map_with_path(place, t, is_leaf=lambda node: isinstance(node, Record))
