"""An array's bytes a block at a time: from a device, a mapped file, or a deferred computation."""

import gc
import math
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import jax
import numpy as np
from numpy.typing import DTypeLike

from functrain._core.transfer import release
from functrain._core.types import HostArray, Shape
from functrain._io.checksums import crc32

BLOCK_BYTES = 8 << 20
_COLUMNS_AT_ONCE = 64


class Deferred:
    """It stands in a state for an array, so that the host need not hold all of them at once.

    `np.asarray` calls `make` each time, and the result is not kept. No public function returns one.
    """

    def __init__(self, shape: Shape, dtype: DTypeLike, make: Callable[[], Any]) -> None:
        self.shape, self.dtype, self.make = tuple(shape), np.dtype(dtype), make
        self.ndim, self.size = len(shape), math.prod(shape)
        self.nbytes = self.size * self.dtype.itemsize

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> HostArray:
        values = np.asarray(self.make(), self.dtype)
        if values.shape != self.shape:
            raise ValueError(f"a layout gave the shape {values.shape} in place of {self.shape}")
        return np.asarray(values, dtype, copy=copy)


AnyArray: TypeAlias = HostArray | np.generic | jax.Array | Deferred


def unless_deferred(convert: Callable[[Any], HostArray], value: Any) -> HostArray | Deferred:
    return value if isinstance(value, Deferred) else convert(value)


def to_host(array: AnyArray) -> HostArray:
    """`np.asarray`, which leaves no copy on the host behind once its result is dropped."""
    if isinstance(array, jax.Array):
        if array.size == 0:
            return np.empty(array.shape, array.dtype)
        if {device.platform for device in array.devices()} != {"cpu"} or len(array.devices()) > 1:
            # JAX lets go of earlier copies only when the collector runs, however briefly.
            gc.collect(0)
            # An array keeps its host copy for as long as it lives, so ask a short-lived twin.
            shards = [shard.data for shard in array.addressable_shards]
            array = jax.make_array_from_single_device_arrays(array.shape, array.sharding, shards)
    return np.asarray(array)


def blocks(array: AnyArray) -> Iterator[memoryview]:
    """The bytes in row-major order. A mapped file's pages are given back on the way."""
    values = to_host(array)
    if values.flags.c_contiguous and values.dtype.isnative:
        data = values.reshape(-1).view(np.uint8)
        for start in range(0, data.size, BLOCK_BYTES):
            block = data[start : start + BLOCK_BYTES]
            yield block.data
            release(block)
    else:
        for rows in _row_blocks(values):
            yield row_major(rows).reshape(-1).view(np.uint8).data
        release(values)


def checksum(array: AnyArray) -> int:
    crc = 0
    for block in blocks(array):
        crc = crc32(block, crc)
    return crc


def row_major(array: HostArray) -> HostArray:
    """A contiguous, writable copy in the machine's byte order."""
    copy = np.empty(array.shape, array.dtype.newbyteorder("="))
    if array.ndim < 2 or array.strides[-1] == array.itemsize:
        copy[...] = array
        return copy
    # In one go, numpy would miss the cache for every element of a transposed matrix.
    for start in range(0, array.shape[-1], _COLUMNS_AT_ONCE):
        columns = slice(start, start + _COLUMNS_AT_ONCE)
        copy[..., columns] = array[..., columns]
    return copy


def _row_blocks(array: HostArray) -> Iterator[HostArray]:
    if array.nbytes <= BLOCK_BYTES:
        yield array
        return
    count = BLOCK_BYTES * len(array) // array.nbytes
    if count:
        yield from (array[start : start + count] for start in range(0, len(array), count))
    else:
        for row in array:
            yield from _row_blocks(row)
