"""Batches on their way to the devices."""

import collections
from collections.abc import Callable, Iterable, Iterator

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from functrain._core import checks
from functrain._core.leaves import quoted
from functrain._core.types import HostArray, PyTree
from functrain.devices._put import map_arrays, put


def split_batch(batch: PyTree, mesh: Mesh, *, axis: str = "data") -> PyTree:
    """One global batch, split by rows over `axis`, from this process's own part of it.

    Each process gives the same number of rows, as from torch's `DistributedSampler`. It takes the
    same nests as `put`; an array without axes is replicated.

    Args:
        batch: This process's rows. Their number must divide among its devices along `axis`.
        mesh: The mesh of all processes' devices.
        axis: The name of the mesh's axis to split over.

    >>> from functrain.devices import make_mesh
    >>> split_batch({"x": np.ones((64, 3))}, make_mesh())["x"].sharding.spec == jax.P("data")
    True
    """
    checks.one_of("axis", axis, mesh.axis_names)
    pieces = mesh.local_mesh.shape[axis]

    def split(name: str, array: jax.Array | HostArray) -> jax.Array:
        if array.ndim and len(array) % pieces:
            raise ValueError(
                f"{quoted(name)} has {len(array)} rows, which do not divide among this "
                f"process's {pieces} devices along {axis!r}"
            )
        spec = PartitionSpec(axis) if array.ndim else PartitionSpec()
        whole: jax.Array = jax.make_array_from_process_local_data(NamedSharding(mesh, spec), array)
        return whole

    return map_arrays(split, batch)


def prefetch(
    batches: Iterable[PyTree], *, size: int = 2, place: Callable[[PyTree], PyTree] = put
) -> Iterator[PyTree]:
    """`place(batch)` for each batch, started `size` batches ahead so that copies overlap steps.

    It replaces torch's `pin_memory` with `non_blocking=True`. For several devices, give
    `place=lambda batch: split_batch(batch, mesh)`.

    Args:
        batches: Any iterable, such as a torch `DataLoader`.
        size: How many batches to place before they are asked for.
        place: Puts one batch on its devices.

    >>> list(prefetch([np.arange(2)]))
    [Array([0, 1], dtype=int32)]
    """
    return _read_ahead(map(place, batches), checks.integer("size", size))


def _read_ahead(placed: Iterator[PyTree], size: int) -> Iterator[PyTree]:
    queue: collections.deque[PyTree] = collections.deque()
    while True:
        try:
            queue.append(next(placed))
        except StopIteration:
            yield from queue
            return
        except Exception:
            yield from queue  # the batches before an error are still good
            raise
        if len(queue) > size:
            yield queue.popleft()
