"""Batches on their way to the devices."""

import collections
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from functrain._base import checks
from functrain._trees.leaves import shown
from functrain.devices._put import map_arrays, put


def split_batch(batch: Any, mesh: Mesh, *, axis: str = "data") -> Any:
    """One global batch, split by rows over `axis`, from this process's own part of it.

    Each process gives the same number of rows, as from torch's `DistributedSampler`. It takes the
    same nests as `put`; an array without axes is replicated.

    >>> from functrain.devices import make_mesh
    >>> split_batch({"x": np.ones((64, 3))}, make_mesh())["x"].sharding.spec == jax.P("data")
    True
    """
    checks.one_of("axis", axis, mesh.axis_names)
    pieces = mesh.local_mesh.shape[axis]

    def split(name: str, array: Any) -> Any:
        if array.ndim and len(array) % pieces:
            raise ValueError(
                f"{shown(name)} has {len(array)} rows, which do not divide among this "
                f"process's {pieces} devices along {axis!r}"
            )
        sharding = NamedSharding(mesh, PartitionSpec(axis) if array.ndim else PartitionSpec())
        return jax.make_array_from_process_local_data(sharding, array)

    return map_arrays(split, batch)


def prefetch(
    batches: Iterable[Any], *, size: int = 2, place: Callable[[Any], Any] = put
) -> Iterator[Any]:
    """`place(batch)` for each batch, started `size` batches ahead so that copies overlap steps.

    It replaces torch's `pin_memory` with `non_blocking=True`. For several devices, give
    `place=lambda batch: split_batch(batch, mesh)`.

    >>> list(prefetch([np.arange(2)]))
    [Array([0, 1], dtype=int32)]
    """
    return _ahead(map(place, batches), checks.integer("size", size))


def _ahead(placed: Iterator[Any], size: int) -> Iterator[Any]:
    queue: collections.deque[Any] = collections.deque()
    while True:
        try:
            queue.append(next(placed))
        except Exception as stop:
            yield from queue  # the batches before an error are still good
            if isinstance(stop, StopIteration):
                return
            raise
        if len(queue) > size:
            yield queue.popleft()
