"""Deferred arrays as real ones, also where they do not all fit in memory."""

import errno
import os
import tempfile
from collections.abc import Mapping

import numpy as np

from functrain._core.mapped import map_file
from functrain._core.progress import Progress
from functrain._io.deferred import Deferred
from functrain._io.streaming import blocks
from functrain.interop.files.dtypes import Array

_ALIGNMENT = 64


def made(arrays: Mapping[str, Deferred]) -> dict[str, Array]:
    """Writable arrays. If they would take over half of the memory, a temporary file holds them."""
    total, memory = sum(array.nbytes for array in arrays.values()), memory_size()
    if memory is None or total <= memory // 2:
        return {name: np.asarray(array) for name, array in arrays.items()}
    try:
        return _in_temporary_file(arrays, total)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise OSError(
            error.errno,
            f"the joined tensors take {total:,} bytes, too many for memory and for the disk of "
            f"{tempfile.gettempdir()}. Set TMPDIR to a folder with more room.",
        ) from error


def memory_size() -> int | None:
    if not hasattr(os, "sysconf"):
        return None
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def _in_temporary_file(arrays: Mapping[str, Deferred], total: int) -> dict[str, Array]:
    """The file has no name, and is gone with the last of the arrays."""
    starts = {}
    with Progress("joining shards", total) as progress, tempfile.TemporaryFile() as file:
        for name, array in arrays.items():
            file.write(bytes(-file.tell() % _ALIGNMENT))
            starts[name] = file.tell()
            for block in blocks(array):
                progress.advance(file.write(block))
        file.flush()
        data = np.frombuffer(map_file(file, writable=True), np.uint8)
    return {
        name: np.ndarray(array.shape, array.dtype, data, starts[name])
        for name, array in arrays.items()
    }
