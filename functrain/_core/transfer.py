"""Large arrays from the host to their devices, a few at a time."""

import contextlib
import os
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax.sharding import AbstractMesh, NamedSharding, Sharding
from numpy.lib.array_utils import byte_bounds

from functrain._core.progress import Progress
from functrain._core.threads import submit
from functrain._core.types import HostArray

LARGE_BYTES = 1 << 18
"""Below this size, handing an array to a thread costs more than copying it."""
MOST_AT_ONCE = 4

_Key = TypeVar("_Key")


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
