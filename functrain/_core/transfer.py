"""Large arrays on their way from files to the host, and from there to their devices."""

import contextlib
import mmap
import os
import platform
import sys
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, BinaryIO, NamedTuple, TypeVar

import jax
import numpy as np
from jax.sharding import AbstractMesh, NamedSharding, Sharding
from numpy.lib.array_utils import byte_bounds

from functrain._core.progress import Progress
from functrain._core.types import HostArray

LARGE_BYTES = 1 << 18
"""Below this size, handing an array to a thread costs more than copying it."""
MOST_AT_ONCE = 4

_Key = TypeVar("_Key")

_NORESERVE_BY_MACHINE = {"x86_64": 0x4000, "aarch64": 0x4000, "ppc64le": 0x40}
_MAPPED_AROUND_A_READ = 2 << 20  # the most that Linux maps beside the page that was asked for
# Bits of an entry in /proc/self/pagemap.
_PRESENT, _SWAPPED, _FROM_FILE = np.uint64(1 << 63), np.uint64(1 << 62), np.uint64(1 << 61)

Result = TypeVar("Result")


class Job(NamedTuple):
    nbytes: int
    run: Callable[[], Any]


def sharding_of(template: object) -> Sharding | None:
    """Where `template` is bound to lie, or `None` if JAX may move it."""
    if isinstance(template, jax.core.Tracer):
        return None
    if isinstance(template, jax.Array):
        return template.sharding if template.committed else None
    sharding: Sharding | None = getattr(template, "sharding", None)
    if isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, AbstractMesh):
        # `eval_shape` knows a mesh's axes but not its devices.
        mesh = jax.sharding.get_mesh()
        return None if mesh.empty else NamedSharding(mesh, sharding.spec)
    return sharding


def put(values: HostArray, sharding: Sharding | None) -> jax.Array:
    """A copy of `values` that a step can donate. Each device gets its own part and no more.

    The caller may change or drop `values` as soon as this returns.
    """
    if values.nbytes < LARGE_BYTES:
        copy = np.ndarray(values.shape, values.dtype, staging_buffer(values.nbytes))
        copy[...] = values
        return start_put(copy, sharding)
    if min(values.strides) <= 0 or not values.flags.aligned:
        values = np.array(values, order="C")
    placed = start_put(values, sharding)
    if isinstance(placed, jax.core.Tracer):  # the program keeps its constants
        return start_put(np.array(values), sharding)
    if lies_in(placed, values):
        placed = _own_copy(placed)
    return placed.block_until_ready()


def staging_buffer(size: int) -> HostArray:
    """Bytes on their way to a device. They are aligned so that JAX copies them, and adopts none."""
    spare = np.empty(size + 16, np.uint8)
    return spare[(8 - spare.ctypes.data) % 16 :][:size]


def run_jobs(jobs: Mapping[_Key, Job], activity: str) -> dict[_Key, Any]:
    """Each job's result. The large ones run on a few threads.

    The largest go first: where the devices' memory is the host's, the most is free at the start.
    """
    large = [key for key, job in jobs.items() if job.nbytes >= LARGE_BYTES]
    large.sort(key=lambda key: -jobs[key].nbytes)
    results = {}
    pool = ThreadPoolExecutor(min(MOST_AT_ONCE, os.cpu_count() or 1))
    try:
        with Progress(activity, sum(job.nbytes for job in jobs.values())) as progress:
            pending = {key: submit(pool, _under_our_settings(jobs[key].run)) for key in large}
            for key, job in jobs.items():
                if key not in pending:
                    results[key] = job.run()
                    progress.advance(job.nbytes)
            for key, future in pending.items():
                results[key] = future.result()
                progress.advance(jobs[key].nbytes)
    finally:
        pool.shutdown(cancel_futures=True)
    return {key: results[key] for key in jobs}


def start_put(values: HostArray, sharding: Sharding | None) -> jax.Array:
    """`put` without the wait. JAX may go on reading `values`, or keep them as its own."""
    if sharding is not None and not sharding.is_fully_addressable:
        # `device_put` would read all of the values on every host, and send them around to compare.
        return jax.make_array_from_callback(values.shape, sharding, values.__getitem__)
    placed: jax.Array = jax.device_put(values, sharding)
    return placed


def lies_in(placed: jax.Array, values: HostArray) -> bool:
    """JAX on CPU adopts a well-aligned buffer, whatever `may_alias` says, and cannot donate it."""
    if any(device.platform != "cpu" for device in placed.devices()):
        return False
    start, stop = byte_bounds(values)
    shards = map(placed.addressable_data, range(len(placed.sharding.addressable_devices)))
    return any(start <= shard.unsafe_buffer_pointer() < stop for shard in shards)


def _own_copy(array: jax.Array) -> jax.Array:
    if array.is_fully_addressable:
        copy: jax.Array = jax.device_put(array, may_alias=False)
        return copy
    shards = [jax.device_put(s.data, s.device, may_alias=False) for s in array.addressable_shards]
    return jax.make_array_from_single_device_arrays(array.shape, array.sharding, shards)


def _under_our_settings(function: Callable[[], Any]) -> Callable[[], Any]:
    """JAX's context managers hold only for the thread that entered them."""
    x64, device = jax.enable_x64.value, jax.default_device.value
    mesh = None if jax.sharding.get_abstract_mesh().empty else jax.sharding.get_mesh()

    def run() -> Any:
        on_mesh = contextlib.nullcontext() if mesh is None else jax.set_mesh(mesh)
        with jax.enable_x64(x64), jax.default_device(device), on_mesh:
            return function()

    return run


class _Mapping(mmap.mmap):
    """One that we made. `release` leaves all others alone."""


def map_file(file: BinaryIO, *, writable: bool) -> memoryview:
    """The file's bytes. Writing to them leaves the file alone."""
    if not writable:
        return memoryview(_Mapping(file.fileno(), 0, access=mmap.ACCESS_READ))
    if sys.platform != "linux":
        return memoryview(_Mapping(file.fileno(), 0, access=mmap.ACCESS_COPY))
    # Without this flag, Linux refuses a file unless it has the memory for a copy of every page.
    no_reserve = getattr(mmap, "MAP_NORESERVE", _NORESERVE_BY_MACHINE.get(platform.machine(), 0))
    return memoryview(_Mapping(file.fileno(), 0, flags=mmap.MAP_PRIVATE | no_reserve))


def release(array: object) -> None:
    """If `array` lies in a mapped file, stop holding its pages. Its values stay the same."""
    if not isinstance(array, np.ndarray) or not array.size or not hasattr(mmap, "MADV_DONTNEED"):
        return
    mapping = _mapping_of(array)
    if mapping is None:
        return
    whole = np.frombuffer(mapping, np.uint8)
    origin = whole.ctypes.data
    start, stop = (address - origin for address in byte_bounds(array))
    if whole.flags.writeable:
        # Dropping a page would undo any write to it. So take only pages that are this array's
        # alone, and only if none of them has been written to.
        start, stop = start + -start % mmap.PAGESIZE, stop - stop % mmap.PAGESIZE
        if stop <= start or not _is_unchanged(origin + start, stop - start):
            return
    else:
        start = max(0, start - start % mmap.PAGESIZE - _MAPPED_AROUND_A_READ)
        stop = min(len(mapping), stop + _MAPPED_AROUND_A_READ)
    with contextlib.suppress(OSError):  # as for a process whose memory is locked
        mapping.madvise(mmap.MADV_DONTNEED, start, stop - start)


def _mapping_of(array: HostArray) -> _Mapping | None:
    owner: object = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    return owner if isinstance(owner, _Mapping) else None


def _is_unchanged(address: int, size: int) -> bool:
    """Whether Linux says that these pages are still the file's own. False if it does not tell."""
    entries = np.empty(size // mmap.PAGESIZE, np.uint64)
    try:
        with open("/proc/self/pagemap", "rb", buffering=0) as pagemap:
            pagemap.seek(address // mmap.PAGESIZE * entries.itemsize)
            if pagemap.readinto(entries.data) != entries.nbytes:
                return False
    except OSError:
        return False
    in_use = entries[entries & (_PRESENT | _SWAPPED) != 0]
    return bool(in_use.size and (in_use & _FROM_FILE).all())


def submit(
    pool: ThreadPoolExecutor, function: Callable[..., Result], *args: object
) -> Future[Result]:
    """`pool.submit`, which runs `function` right here once the program has begun to exit.

    Pools take no work from then on, but the last background save, or one from `atexit`, must end.
    """
    try:
        return pool.submit(function, *args)
    except RuntimeError as error:
        if "shutdown" not in str(error):
            raise
    future: Future[Result] = Future()
    try:
        future.set_result(function(*args))
    except Exception as error:
        future.set_exception(error)
    return future
